"""Compares random small networks with upstream RETURNN, on the same weights. Needs the `bench` extra.

For each network:
  training   one step on a padded batch with `mask_padding = False`: the names of the parameters, the outputs, the
             losses, the objective, the gradients, and the statistics that the step updates.
  inference  our defaults on a batch, and upstream on each sequence alone: the outputs, and the losses or the n-best
             lists. So no result may depend on its batch mates.

Networks that upstream refuses do not count. Upstream's results are kept in `--cache`, so a second run costs only our
side. `--seeds N --show` prints one network. The exit status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import dataclasses
import hashlib
import importlib.metadata
import itertools
import os
import pickle
import pprint
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
import tensorflow as tf
import tree
from random_networks import Case, extern_data, generate, padded, sequences, weights
from timing import print_table

from returnn_tf.compat.config import ShellConfig
from returnn_tf.engine.model import trace
from returnn_tf.network import SEARCH, ExternData, Mode, Network, VariableStore, resolve
from returnn_tf.tensor import Dim, RunContext, batch_dim, lengths_key, ops

Batch = list[dict[str, np.ndarray]]
TOLERANCE = 1e-3
UPSTREAM = Path(__file__).with_name("upstream_networks.py")
_LOSS_OPTIONS = ("loss", "loss_opts", "loss_scale", "only_on_eval")

DOCUMENTED = {
    "dropped": "upstream drops a loss or L2 of a sub-network in a loop or under a mask, and the L2 of a branch "
    "(docs/guide/layers.md). It was given them in a place where it keeps them.",
    "padding": "`norm` and `slice_nd` leave the padding out, where upstream reads it (docs/guide/layers.md). "
    "The training batch had no padding.",
    "search": "the length limit and the length normalisation of a search in training are each sequence's own "
    "(docs/guide/search.md), and upstream's depend on the batch. The training batch had one length.",
}
"""No mismatch is ever excused. Where the manual states a difference, both sides get input on which it must vanish."""


def training_batch(case: Case) -> Batch:
    return sequences(case.seed, same_length=bool(case.differences))


def spelled_for_upstream(layers: Mapping[str, Any], in_loop: bool = False) -> dict[str, Any]:
    """The same network, with the losses and penalties that upstream would drop in places where it keeps them.

    In the name of a loss that was moved, "__" stands for "/".
    """
    layers = copy.deepcopy(dict(layers))
    for name, layer in list(layers.items()):
        is_masked = layer["class"] == "masked_computation"
        holder = layer["unit"] if is_masked else layer
        if isinstance(layer.get("unit"), Mapping) and not is_masked:
            layer["unit"] = spelled_for_upstream(layer["unit"], in_loop=True)
        elif "subnetwork" in holder:
            holder["subnetwork"] = spelled_for_upstream(holder["subnetwork"], in_loop)
        for inner, options in holder.get("subnetwork", {}).items():
            if options.get("loss") and (in_loop or is_masked):
                moved = {key: options.pop(key) for key in _LOSS_OPTIONS if key in options}
                moved |= {"target": options["target"]} if "target" in options else {}
                options["is_output_layer"] = True
                layers[f"{name}{'__unit' * is_masked}__{inner}"] = {"class": "copy", "from": f"{name}/{inner}", **moved}
        if in_loop and "subnetwork" in layer and (factor := layer.pop("L2", 0)):
            for options in layer["subnetwork"].values():
                if options.get("name_scope") not in layer["subnetwork"]:  # or it has the parameters of that layer
                    options["L2"] = options.get("L2", 0) + factor
        for branch in ("true_layer", "false_layer"):
            if "L2" in layer.get(branch, ()):  # The generator gives parameters to only one of the two.
                layer["L2"] = layer.get("L2", 0) + layer[branch].pop("L2")
    return layers


def upstream_results(cases: Sequence[Case], cache: Path) -> Iterator[dict[str, Any]]:
    """One process runs upstream on the cases that are not in the `cache`, while the caller works on the first ones."""
    cache.mkdir(parents=True, exist_ok=True)
    jobs = []
    for case in cases:
        batch = training_batch(case)
        case = dataclasses.replace(case, network=spelled_for_upstream(case.network))
        described = importlib.metadata.version("returnn"), case.version, case.network, case.outputs, case.search, batch
        jobs.append((case, batch, cache / f"{case.seed}-{hashlib.sha256(repr(described).encode()).hexdigest()[:16]}"))
    with contextlib.ExitStack() as stack:
        if missing := [job for job in jobs if not job[2].exists()]:
            file = stack.enter_context(tempfile.NamedTemporaryFile())
            Path(file.name).write_bytes(pickle.dumps(missing))
            process = stack.enter_context(subprocess.Popen([sys.executable, UPSTREAM, file.name]))
            stack.callback(process.terminate)
        for case, _, path in jobs:
            while not path.exists() and process.poll() is None:
                time.sleep(0.1)
            if not path.exists():
                raise SystemExit(f"upstream ended with the status {process.returncode} at seed {case.seed}.")
            yield pickle.loads(path.read_bytes())


class GivenWeights(VariableStore):
    def get(self, name: str, shape: Sequence[int], initializer: Any, trainable: bool) -> tf.Variable:
        return super().get(name, shape, lambda shape, rng: weights(name, shape), trainable)


def our_results(case: Case, batch: Batch, *, train: bool) -> dict[str, Any]:
    """In the form of upstream's."""
    config = ShellConfig({"behavior_version": case.version, **({"mask_padding": False} if train else {})})
    data, store = ExternData(extern_data(Dim(name="time"))), GivenWeights()
    searches = case.search and not train
    graph = resolve(case.network, data, SEARCH if searches else Mode(), case.outputs if searches else None)

    def fetch(run: RunContext, network: Network) -> dict[str, Any]:
        fetched: dict[str, Any] = {"outputs": {name: _output(run, network, name) for name in case.outputs}}
        if not searches:
            parts = {name: {"score": v.score, "error": v.error, "count": v.count} for name, v in run.losses.items()}
            fetched["losses"] = {name: {k: v for k, v in it.items() if v is not None} for name, it in parts.items()}
        if train:
            fetched["objective"], trained = run.objective(), store.trainable
            found = tf.gradients(fetched["objective"], list(trained.values()), unconnected_gradients="zero")
            fetched["gradients"] = dict(zip(trained, map(tf.convert_to_tensor, found), strict=True))
        for variable, value in run.updates:
            variable.assign(value)
        return fetched

    step = trace(config, graph, store, fetch, train=train, more_keys=["data"])
    feed = {}
    for key, template in step.templates.items():
        feed[key], lengths = padded(batch, key)
        feed |= {lengths_key(key, 0): lengths} if template.time_dim else {}
    _, fetched = step.function(tree.map_structure(tf.constant, feed), tf.constant(0, tf.int64))
    return tree.map_structure(np.asarray, fetched | ({"parameters": dict(store.variables)} if train else {}))


def _output(run: RunContext, network: Network, name: str) -> dict[str, tf.Tensor]:
    x = network[name]
    rows = [batch_dim, *filter(None, [x.beam_dim])]
    own = sorted(x.own_dims, key=lambda dim: not dim.is_dynamic)
    fetched = {"values": ops.flatten(ops.expand_to(x, [*rows, *own]), [rows, *([dim] for dim in own)])}
    if own and own[0].is_dynamic:
        fetched["lengths"] = tf.reshape(ops.expand_to(run.sizes(own[0]), rows).raw, [-1])
    if x.beam_dim:
        fetched["scores"] = ops.expand_to(network.scores(name), rows).raw
    return fetched


def _rows(output: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Each sequence or hypothesis without its padding."""
    rows = [{"values": row} for row in output["values"]]
    for row, length in zip(rows, output.get("lengths", ()), strict=False):
        row["values"] = row["values"][:length]
    for row, score in zip(rows, np.ravel(output.get("scores", ())), strict=False):
        row["score"] = score
    return rows


def _joined(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The results of several batches as those of one."""
    names = results[0]["outputs"]
    rows = {name: [row for each in results for row in _rows(each["outputs"][name])] for name in names}
    joined = {**results[0], "outputs": {name: dict(enumerate(each)) for name, each in rows.items()}}
    if "losses" in joined:
        joined["losses"] = tree.map_structure(lambda *terms: sum(terms), *(each["losses"] for each in results))
    return joined


def differences(ours: Any, theirs: Any, place: str) -> Iterator[str]:
    """Compare nested dicts of arrays."""
    if isinstance(theirs, Mapping):
        if ours.keys() != theirs.keys():
            only_ours, only_theirs = sorted(ours.keys() - theirs.keys()), sorted(theirs.keys() - ours.keys())
            yield f"{place}: only we have {only_ours}, only upstream has {only_theirs}"
        for key in theirs:
            yield from differences(ours[key], theirs[key], f"{place} {key}") if key in ours else ()
    elif np.shape(ours) != np.shape(theirs):
        yield f"{place}: our shape is {np.shape(ours)}, upstream's {np.shape(theirs)}"
    elif np.size(theirs):
        ours, theirs = np.float64(ours), np.float64(theirs)
        if not np.abs(ours - theirs).max() <= TOLERANCE * max(1, np.abs(theirs).max()):
            at = np.argmax(np.abs(ours - theirs))
            yield f"{place}: we have {np.ravel(ours)[at]:.5g}, upstream has {np.ravel(theirs)[at]:.5g}"


def compare(case: Case, theirs: Mapping[str, Any]) -> list[str]:
    """All that differs."""
    found = []
    passes = {
        "training": (training_batch(case), [theirs["training"]]),
        "inference": (sequences(case.seed), theirs["alone"]),
    }
    for place, (batch, results) in passes.items():
        try:
            ours = our_results(case, batch, train=place == "training")
        except Exception as error:
            found.append(f"{place}: we fail with {type(error).__name__}: {' '.join(str(error).split())[:400]}")
        else:
            found += differences(_joined([ours]), _joined(results), place)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=500, help="how many networks, of those that upstream runs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--show", action="store_true", help="print each network, and why upstream refuses it")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[2] / "build" / "random-networks")
    args = parser.parse_args()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    seeds, counts = iter(args.seeds or itertools.count(args.first)), collections.Counter[str]()
    while cases := list(map(generate, itertools.islice(seeds, args.count - counts["agree"] - counts["differ"]))):
        for case, theirs in zip(cases, upstream_results(cases, args.cache), strict=True):
            if args.show:
                pprint.pprint(case, width=160, sort_dicts=False)
                print(theirs.get("refused", ""))
            if "refused" in theirs:
                counts["upstream refuses"] += 1
                continue
            found = compare(case, theirs)
            is_respelled = spelled_for_upstream(case.network) != case.network
            counts.update(["differ" if found else "agree", *case.differences, *(["dropped"] if is_respelled else [])])
            for line in found[:5]:
                print(f"seed {case.seed}, {line}", flush=True)
    rows = [[name, str(counts[name])] for name in ("agree", "differ", "upstream refuses")]
    print_table(["networks", "count"], rows)
    print("\nThe manual states these differences, so they were kept out of the comparison:")
    for topic, reason in DOCUMENTED.items():
        print(f"- In {counts[topic]} networks: {reason}")
    return int(counts["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
