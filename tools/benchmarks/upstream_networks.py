"""Upstream's side of `bench_random_networks.py`: one process that runs many cases, and writes a file for each.

Its argument is a file with a pickled list of jobs: a `Case`, its batch for training, and the path for the result.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import io
import logging
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from random_networks import Case, extern_data, padded, sequences, weights
from returnn.config import Config, global_config_ctx
from returnn.log import log
from returnn.tensor import Dim, batch_dim
from returnn.tf.network import TFNetwork
from returnn.util import BehaviorVersion, basic

Batch = list[dict[str, np.ndarray]]
v1 = tf.compat.v1


class Built:
    """A network in a session, with the generator's weights."""

    def __init__(self, case: Case, network: TFNetwork, session: Any) -> None:
        self.case, self.network, self.session = case, network, session
        self.variables = {v.op.name: v for v in network.get_saveable_params_list() if v.op.name != "global_step"}
        self.shapes = {name: tuple(v.shape) for name, v in self.variables.items()}

    def run(self, fetches: dict[str, Any], batch: Batch, *, train: bool) -> dict[str, Any]:
        initial = {v.initializer.inputs[1]: weights(name, self.shapes[name]) for name, v in self.variables.items()}
        self.session.run([v.initializer for v in self.variables.values()], initial)
        data = self.network.extern_data
        feed = {data.get_batch_info().dim: len(batch)}
        if tf.is_tensor(self.network.train_flag):
            feed[self.network.train_flag] = train
        for key, template in data.data.items():
            if key in batch[0]:
                feed[template.placeholder], lengths = padded(batch, key)
                feed |= dict.fromkeys(template.size_placeholder.values(), lengths)
        return self.session.run(fetches, feed)

    def outputs(self) -> dict[str, Any]:
        """For each output: its values with the rows first and then time, its lengths, and the scores of its beam."""
        fetches = {}
        for name in self.case.outputs:
            layer = self.network.get_layer(name)
            x = layer.output
            dynamic = x.get_dynamic_axes()
            order = [x.batch_dim_axis, *dynamic, *x.get_static_axes()]
            fetches[name] = {"values": tf.transpose(x.placeholder, order)}
            if dynamic:
                fetches[name]["lengths"] = x.dims[dynamic[0]].dyn_size
            if x.beam:
                fetches[name]["scores"] = layer.get_search_choices().beam_scores
        return fetches

    def losses(self, *, train: bool) -> dict[str, Any]:
        self.network.maybe_construct_objective()
        fetches = {}
        for name, loss in self.network.losses_dict.items():
            if train and loss.get_only_on_eval():
                continue
            name = name.replace("__", "/")
            parts = {"score": loss.get_loss_value(), "error": loss.get_error_value()}
            fetches[name] = {key: value for key, value in parts.items() if value is not None}
            fetches[name]["count"] = 1 / tf.cast(loss.get_norm_factor(), tf.float32)
        return fetches


@contextlib.contextmanager
def built(case: Case, *, search: bool) -> Iterator[Built]:
    BehaviorVersion._reset()
    BehaviorVersion.set(case.version)
    batch_dim.reset_batch_and_raw()
    config = Config({"extern_data": extern_data(Dim(None, name="time")), "use_tensorflow": True})
    options = v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    options.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default(), global_config_ctx(config), v1.Session(config=options) as session:
        flag = False if search else v1.placeholder(tf.bool, (), "train_flag")
        network = TFNetwork(config=config, train_flag=flag, eval_flag=not search, search_flag=search)
        network.construct_from_dict(copy.deepcopy(case.network))
        yield Built(case, network, session)


def results_of(case: Case, batch: Batch) -> dict[str, Any]:
    """A training step on `batch`, and inference on each sequence alone."""
    with built(case, search=False) as net:
        fetches = {"outputs": net.outputs(), "losses": net.losses(train=False)}
        objective = tf.convert_to_tensor(net.network.get_objective(), tf.float32)
        trained = {v.op.name: v for v in net.network.get_trainable_params()}
        found = tf.gradients(objective, list(trained.values())) if trained else []
        pairs = zip(trained.items(), found, strict=True)
        gradients = {name: tf.zeros(v.shape) if g is None else tf.convert_to_tensor(g) for (name, v), g in pairs}
        step = {"objective": objective, "gradients": gradients, "updates": net.network.get_post_control_dependencies()}
        training = net.run(fetches | step | {"losses": net.losses(train=True)}, batch, train=True)
        training["parameters"] = net.session.run(net.variables)
        del training["updates"]
        if not case.search:
            return {"training": training, "alone": [net.run(fetches, [s], train=False) for s in sequences(case.seed)]}
    with built(case, search=True) as net:
        fetches = {"outputs": net.outputs()}
        return {"training": training, "alone": [net.run(fetches, [s], train=False) for s in sequences(case.seed)]}


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    tf.debugging.disable_traceback_filtering()
    gc.freeze()
    v1.disable_eager_execution()
    v1.disable_control_flow_v2()
    log.initialize(verbosity=[0])
    basic.BackendEngine.select_engine(engine=basic.BackendEngine.TensorFlowNetDict)
    for case, batch, path in pickle.loads(Path(sys.argv[1]).read_bytes()):
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                results = results_of(case, batch)
        except Exception as error:
            places = [f"{frame.name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[-3:]]
            results = {"refused": f"in {', '.join(places)}: {type(error).__name__}: {str(error)[:600]}"}
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(results))
        partial.replace(path)


if __name__ == "__main__":
    main()
