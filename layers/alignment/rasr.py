"""RASR in a running graph: the automata and the criterion that the option `sprint_opts` stands for."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets.rasr.criterion import Automaton, Criterion
from returnn_tf.native_ops import Automata
from returnn_tf.network import LayerContext
from returnn_tf.tensor import Dim, ops
from returnn_tf.tensor.host import call_python

__all__ = ["TAGS", "automata", "loss_and_signal"]

TAGS = "data:seq_tag"
"""What a layer or loss must mention to use this module."""

# All layers and traces with the same options share the programs, which end with the last graph that uses them.
_criteria: weakref.WeakValueDictionary[str, Criterion] = weakref.WeakValueDictionary()


def automata(ctx: LayerContext, sprint_opts: Mapping[str, Any], rows: Sequence[Dim], tdp_scale: float) -> Automata:
    """Each sequence's automaton, with its transition scores scaled by `tdp_scale`."""
    criterion = _criterion(ctx, sprint_opts)

    def fetch() -> Automata:
        ints, floats = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, None], tf.float32)
        specs = Automata(tf.TensorSpec([None, None, 3], tf.int32), floats, ints, floats, floats)
        tags = ops.flatten(ctx.layer(TAGS), [rows])
        return Automata(*call_python(lambda tags: _padded(criterion.automata(_names(tags))), [tags], specs, where))

    where = ctx.node.where
    found = ctx.run.memo(("automata", criterion, tuple(rows)), fetch)
    return found._replace(weights=tdp_scale * found.weights if tdp_scale else tf.zeros_like(found.weights))


def loss_and_signal(
    ctx: LayerContext,
    sprint_opts: Mapping[str, Any],
    rows: Sequence[Dim],
    log_posteriors: tf.Tensor,
    lengths: tf.Tensor,
) -> list[tf.Tensor]:
    """For [N, T, V]: the losses [N], their gradients before the softmax, and which sequences RASR has skipped."""
    criterion = _criterion(ctx, sprint_opts)

    def ask(tags: np.ndarray, scores: np.ndarray, lengths: np.ndarray) -> list[Any]:
        results = criterion.losses(_names(tags), [each[:length] for each, length in zip(scores, lengths, strict=True)])
        losses, signals = np.zeros(len(tags)), np.zeros_like(scores)
        for row, result in enumerate(results):
            if result:
                losses[row], signals[row, : lengths[row]] = result
        return [losses, signals, [result is None for result in results]]

    specs = [tf.TensorSpec([None]), tf.TensorSpec(log_posteriors.shape), tf.TensorSpec([None], tf.bool)]
    return call_python(ask, [ops.flatten(ctx.layer(TAGS), [rows]), log_posteriors, lengths], specs, ctx.node.where)


def _criterion(ctx: LayerContext, sprint_opts: Mapping[str, Any]) -> Criterion:
    with located(ctx.node.where), located("option 'sprint_opts'"):
        if not isinstance(sprint_opts, Mapping):
            raise UserError(f"a dict with 'sprintExecPath' is needed, not {sprint_opts!r:.80}.")
        check_options(sprint_opts, keyword_options(Criterion))
        options, arguments = dict(sprint_opts), sprint_opts.get("sprintConfigStr")
        if isinstance(arguments, str) and arguments.startswith("config:"):
            if not ctx.run.config.has(key := arguments.removeprefix("config:")):
                raise UserError(f"'sprintConfigStr' is {arguments!r}, but the config has no {key!r}.")
            options["sprintConfigStr"] = ctx.run.config.typed_value(key)
        return _criteria.setdefault(repr(sorted(options.items())), Criterion(**options))


def _names(tags: np.ndarray) -> list[str]:
    return [tag.decode() for tag in tags]


def _padded(found: Sequence[Automaton]) -> Automata:
    counts, states = [len(each.arcs) for each in found], max((each.states for each in found), default=1)
    arcs = np.zeros((len(found), max(counts, default=0), 3), np.int32)
    weights, (initial, final) = np.zeros(arcs.shape[:2]), np.full((2, len(found), states), -np.inf)
    for row, (each, count) in enumerate(zip(found, counts, strict=True)):
        arcs[row, :count], weights[row, :count] = each.arcs, -each.costs
        initial[row, 0] = final[row, each.states - 1] = 0
    return Automata(arcs, weights, counts, initial, final)
