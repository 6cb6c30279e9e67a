"""Checks that compute one thing in two ways."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.check.beam_search import check_beam_search
from returnn_tf.check.probe import Probe, Reading, differ, loops_of
from returnn_tf.check.report import Outcome, Status
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.export.samples import Sample
from returnn_tf.network import SEARCH, Mode
from returnn_tf.network.graph import Node, Role
from returnn_tf.network.options import as_list

__all__ = ["check_batching", "check_loops", "check_search"]

_Pairs = Iterator[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]]
"""Values of layers, by name, that should be equal."""

_MASK = "Remove mask_padding = False. A model that was trained with it then gives other results in batches."
_READERS_OF_PADDING = ["conv", "transposed_conv", "pool", "window", "pad", "stft", "batch_norm"]
_BATCHING_FIXES = {
    **dict.fromkeys(_READERS_OF_PADDING, _MASK),
    **dict.fromkeys(["reduce", "softmax_over_spatial"], "Do not turn its mask off, and do not reduce over the batch."),
    "eval": "Its code must leave out padded frames, by the lengths in source(0, as_data=True), and not mix sequences.",
}
_LOOP_FIXES = {
    "self_attention": "Set 'attention_left_only': True.",
    "window": "Set 'window_right': 0.",
    "batch_norm": "Use layer_norm in a loop.",
}
_LOOKS_AHEAD = "It must compute each step from that step and earlier ones alone, or have 'collocate_with' keep it in."


def check_batching(probe: Probe, samples: Sequence[Sample]) -> Outcome:
    """Each sequence must get in a batch, whatever the padding holds, what it gets alone."""

    def pairs(probe: Probe) -> _Pairs:
        alone = [probe.read([sample]) for sample in samples]
        totals = {f"{name}:loss": np.sum([each.losses[name] for each in alone]) for name in alone[0].losses}
        for junk in (False, True):
            together = probe.read(samples, junk=junk)
            yield from ((_row(one, 0), _row(together, row)) for row, one in enumerate(alone))
            yield totals, {f"{name}:loss": np.asarray(total) for name, total in together.losses.items()}

    if not (node := _first_difference(pairs, probe)):
        return Outcome(Status.OK, f"on {len(samples)} sequences, with zeros and with junk as padding")
    fix = _MASK if node.common.batch_norm else _BATCHING_FIXES.get(node.spec.name, "It must not read padded frames.")
    return _finding(node, "depends on the other sequences of its batch", fix)


def check_loops(probe: Probe, samples: Sequence[Sample]) -> Outcome:
    """Layers that run on all steps at once must give what they give step by step."""
    if not loops_of(probe.graph):
        return Outcome(Status.SKIPPED, "there is no loop of layers")

    def pairs(moved_out: Probe, in_loop: Probe) -> _Pairs:
        yield moved_out.read(samples).layers, in_loop.read(samples).layers

    if not (node := _first_difference(pairs, probe, dataclasses.replace(probe, in_loop=True))):
        return Outcome(Status.OK, "the same with optimize_move_layers_out on and off")
    fix = _LOOP_FIXES.get(node.spec.name, _LOOKS_AHEAD)
    return _finding(node, "gives other values on all steps at once than step by step", fix)


def check_search(model: ModelRuntime, nodes: Sequence[Node], sample: Sample) -> Outcome:
    """The scores along each hypothesis must be those that the network gives with it as the target."""
    if not (choices := [node.path for node in nodes if node.spec.name == "choice" and node.owner]):
        return check_beam_search(model, sample)
    trained = {node.path for node in nodes}
    nodes = [node for node in model.resolve(SEARCH, choices).nodes if node.path in choices]
    outputs = [*choices, *(repr(source) for node in nodes for source in node.sources)]
    searching = Probe(model, SEARCH, outputs)
    found = searching.read([sample])
    targets = {node.path: as_list(node.common.target) for node in nodes}
    if not all(len(keys) == 1 and keys[0] in sample and keys[0] in model.extern_data for keys in targets.values()):
        return Outcome(
            Status.SKIPPED, "the search runs; its scores are not compared, since a choice has no data as target"
        )
    if len({node.owners()[-1] for node in nodes}) > 1:
        return Outcome(Status.SKIPPED, "the search runs; its scores are not compared, since several loops search")
    lengths = found.lengths[choices[0]][0]
    hypotheses = {
        index: sample | {key: found.layers[name][0, index, : lengths[index]] for name, (key,) in targets.items()}
        for index in np.flatnonzero(lengths)[:3]
    }
    if not hypotheses:
        return Outcome(Status.SKIPPED, "the search runs, but its hypotheses are empty")

    def pairs(searching: Probe, forced: Probe) -> _Pairs:
        layers = searching.read([sample]).layers
        for index, hypothesis in hypotheses.items():
            own = {name: x[0, index] for name, x in layers.items() if x.shape[1] > 1 or len(lengths) == 1}
            yield own, {name: x[0] for name, x in _row(forced.read([hypothesis]), 0).items()}

    try:
        node = _first_difference(pairs, searching, _forced(model, outputs, trained))
    except UserError as error:
        return Outcome(Status.SKIPPED, f"the search runs, but a hypothesis cannot be the target: {error.message}")
    if not node:
        return Outcome(Status.OK, f"along {len(hypotheses)} hypotheses of up to {lengths.max()} labels")
    fault = "gives other values in a search than with the hypothesis as the target"
    fix = "It must take earlier labels from the 'choice' layer, not from the data, and must not mix hypotheses."
    return _finding(node, fault, _LOOP_FIXES.get(node.spec.name, fix))


def _forced(model: ModelRuntime, outputs: Sequence[str], trained: Collection[str]) -> Probe:
    """The network that follows a target. Layers that training leaves out were never meant for all steps at once."""
    layers = (node for node in model.resolve(Mode(losses=True), outputs).nodes if node.role is Role.LAYER)
    in_loop = any(node.owner and node.path not in trained for node in layers)
    return Probe(model, Mode(losses=True), outputs, in_loop=in_loop, has_losses=False)


def _finding(node: Node, fault: str, fix: str) -> Outcome:
    if node.input_options.dropout_on_forward:
        fix = "It draws random numbers, because of 'dropout_on_forward'."
    return Outcome(Status.FINDING, f"{node.where} {fault}", node.path, fix)


def _row(reading: Reading, row: int) -> dict[str, np.ndarray]:
    return {name: values[row] for name, values in reading.layers.items()}


def _first_difference(pairs: Callable[..., _Pairs], *probes: Probe) -> Node | None:
    """If the outputs differ, the first of all layers that does."""

    def search(*probes: Probe) -> Node | None:
        names = [name for a, b in pairs(*probes) for name in a if name in b and differ(a[name], b[name])]
        rank = {name: index for index, name in enumerate(probes[0].names)}
        first = min(names, key=lambda name: rank.get(name, math.inf), default=None)
        return probes[0].node(first.removesuffix(":loss")) if first else None

    return (found := search(*probes)) and (search(*(probe.deepened() for probe in probes)) or found)
