"""Beam search and a training step beside upstream RETURNN, on the same networks, weights and batches.

Each side runs in a process of its own, because upstream switches TensorFlow to its version 1 behaviour.
The weights are random, so no hypothesis ends: both sides take the same number of steps and must find the same labels.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import decoders
import numpy as np
from timing import best_times, format_ms, print_table

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
BEAM, STEPS = 12, 30


class Model(NamedTuple):
    name: str
    network: dict[str, Any]
    data: dict[str, Any]
    labels: int
    frames: int
    targets: dict[str, float]

    @property
    def extern_data(self) -> dict[str, Any]:
        return {"data": self.data, "classes": {"dim": self.labels, "sparse": True}}


MODELS = [
    Model(
        "LSTM attention", decoders.attention(512, 4, BEAM, STEPS), {"dim": 40}, 1000, 400, {"search": 2, "train": 1.5}
    ),
    Model(
        "Transformer",
        decoders.transformer(512, 6, BEAM, STEPS),
        {"dim": 8000, "sparse": True},
        8000,
        STEPS,
        {"search": 2, "train": 1},
    ),
]
BATCH_SIZES = {"search": 8, "train": 16}

_job: Callable[[], Any]


def make_batch(model: Model, task: str) -> dict[str, np.ndarray]:
    """Lengths run from three quarters of the greatest to the greatest."""
    rng, size = np.random.default_rng(0), BATCH_SIZES[task]
    shape = size, model.frames
    sparse = model.data.get("sparse")
    data = rng.integers(0, model.data["dim"], shape) if sparse else rng.normal(size=(*shape, model.data["dim"]))
    return {
        "data": data.astype("int32" if sparse else "float32"),
        "data_lengths": np.linspace(0.75 * model.frames, model.frames, size).astype("int32"),
        "classes": rng.integers(1, model.labels, (size, STEPS)).astype("int32"),
        "classes_lengths": np.linspace(0.75 * STEPS, STEPS, size).astype("int32"),
    }


def set_up_ours(model: Model, task: str) -> dict[str, np.ndarray]:
    """Returns the weights."""
    import tensorflow as tf

    from returnn_tf.base import Config
    from returnn_tf.base.memory import keep_freed_memory
    from returnn_tf.engine.model import ModelRuntime as Engine
    from returnn_tf.engine.optim.updater import Updater
    from returnn_tf.network import Mode

    global _job
    keep_freed_memory()
    config = Config({"network": model.network, "extern_data": model.extern_data, "optimizer": {"class": "adam"}})
    engine, updater = Engine(config, None), Updater(config)

    def fetch(run: Any, network: Any) -> Any:
        if task == "search":
            return network.scores("output").raw
        updater.minimize(run, engine.store.trainable)
        return run.objective()

    graph = engine.resolve(Mode(losses=task == "train", search=task == "search"), ["output"])
    step = engine.compile(graph, fetch, train=task == "train")
    updater.set_learning_rate(1e-6)
    batch = make_batch(model, task)
    tensors = {key: tf.constant(batch[key]) for key in batch if key.removesuffix("_lengths") in step.templates}
    _job = lambda: step.function(tensors, tf.constant(0, tf.int64))[1].numpy()  # noqa: E731
    return {name: variable.numpy() for name, variable in engine.store.variables.items()}


def set_up_upstream(model: Model, task: str, weights: dict[str, np.ndarray]) -> None:
    import tensorflow as tf
    from returnn.config import Config
    from returnn.log import log
    from returnn.tf.network import TFNetwork
    from returnn.tf.updater import Updater

    global _job
    tf.compat.v1.disable_v2_behavior()
    log.initialize(verbosity=[0])
    config, is_training = Config({"extern_data": model.extern_data, "optimizer": {"class": "adam"}}), task == "train"
    session = tf.compat.v1.Session()
    network = TFNetwork(config=config, train_flag=is_training, eval_flag=is_training, search_flag=not is_training)
    network.construct_from_dict(model.network)
    network.initialize_params(session)
    for variable in network.get_params_list():
        variable.load(weights[variable.op.name], session)
    batch, feed = make_batch(model, task), {}
    for key, data in network.extern_data.data.items():
        feed |= {data.placeholder: batch[key], data.get_sequence_lengths(): batch[f"{key}_lengths"]}
    feed[network.extern_data.get_batch_info().dim] = BATCH_SIZES[task]
    if is_training:
        updater = Updater(config=config, network=network)
        updater.set_trainable_vars(network.get_trainable_params())
        updater.set_learning_rate(1e-6, session=session)
        fetches = [network.get_objective(), updater.get_optim_op()]
        updater.init_optimizer_vars(session)
    else:
        output = network.get_layer("output")
        fetches = [output.get_search_choices().beam_scores, output.output.placeholder]
    _job = lambda: session.run(fetches, feed)[0]  # noqa: E731


def run_job() -> Any:
    return _job()


def compare(model: Model, task: str, rounds: int) -> list[str]:
    new_process = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with new_process() as ours, new_process() as upstream:
        upstream.submit(set_up_upstream, model, task, ours.submit(set_up_ours, model, task).result()).result()
        jobs = {"ours": lambda: ours.submit(run_job).result(), "upstream": lambda: upstream.submit(run_job).result()}
        np.testing.assert_allclose(jobs["ours"](), jobs["upstream"](), rtol=2e-3)
        times = best_times(jobs, rounds=rounds)
    ratio, target = times["upstream"] / times["ours"], model.targets[task]
    work = f"{model.name}, {f'beam {BEAM} search' if task == 'search' else 'training step'}"
    verdict = f"{target}x {'met' if ratio >= target else 'MISSED'}"
    return [work, format_ms(times["ours"]), format_ms(times["upstream"]), f"{ratio:.2f}x", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help='such as "LSTM attention search"')
    options = parser.parse_args()
    chosen = [(model, task) for task in BATCH_SIZES for model in MODELS if options.only in f"{model.name} {task}"]
    rows = [compare(model, task, options.rounds) for model, task in chosen]
    print_table(["Work", "Ours (ms)", "Upstream (ms)", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
