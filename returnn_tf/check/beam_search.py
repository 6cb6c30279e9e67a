"""The check of a `beam_search` layer: its scores against those of its body, run along one hypothesis at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable, UserError
from returnn_tf.check.probe import differ
from returnn_tf.check.report import Outcome, Status
from returnn_tf.engine.model import ModelRuntime, explain, lowered, run_context
from returnn_tf.engine.networks import default_outputs
from returnn_tf.export.samples import Sample, padded, random_batch
from returnn_tf.export.stepping import DecoderStepper
from returnn_tf.export.stepping.beam_search import recording_search
from returnn_tf.network import SEARCH, Network
from returnn_tf.tensor import RunContext

__all__ = ["check_beam_search"]

_STEPS, _HYPOTHESES = 8, 3
_FIX = "Its step must not mix hypotheses, as by reducing over the beam, and must draw no random numbers."


def check_beam_search(model: ModelRuntime, sample: Sample) -> Outcome:
    """In the first steps of a search, each hypothesis must get the scores that it gets alone."""
    if not _has_beam_search(model):
        return Outcome(Status.SKIPPED, "there is no search with a decoder's steps")
    try:
        return _compared(model.stateless(), sample)
    except Unavailable as error:
        return Outcome(Status.SKIPPED, f"the scores of the search are not compared: {error.message}")
    except tf.errors.OpError as error:
        raise explain(error) from error


def _has_beam_search(model: ModelRuntime) -> bool:
    if (outputs := default_outputs(model.config)) is None:
        return False
    try:
        graph = model.resolve(SEARCH, outputs)
    except Unavailable:  # The config is for training alone.
        return False
    return any(node.spec.name == "beam_search" for node in lowered(model.config, graph).nodes)


def _compared(model: ModelRuntime, sample: Sample) -> Outcome:
    graph, node = recording_search(model, _STEPS)

    def fetch(run: RunContext, network: Network) -> Any:
        labels, log_probs = (network[f"{node.path}/{part}"] for part in ("step_labels", "step_log_probs"))
        return labels.raw[0], log_probs.raw[0], run.sizes(labels.dims[-1]).raw[0]

    search = model.compile(graph, fetch)
    batch = padded([sample], {key: like for key, like in search.templates.items() if key in sample})
    if missing := {key: like for key, like in search.templates.items() if key not in sample}:
        batch |= {key: tf.constant(x) for key, x in random_batch(missing, [_STEPS]).items()}
    labels, log_probs, lengths = (x.numpy() for x in model.run(search, batch)[1])
    if not (rows := np.flatnonzero(lengths)[:_HYPOTHESES]).size:
        return Outcome(Status.SKIPPED, "the search runs, but its hypotheses are empty")
    hypotheses = [labels[row, : lengths[row]] for row in rows]
    for row, alone in zip(rows, _scores_alone(model, node.path, batch, hypotheses), strict=True):
        if differ(log_probs[row, : lengths[row]], alone):
            fault = "gives a hypothesis other scores in the beam than alone"
            return Outcome(Status.FINDING, f"{node.where} {fault}", node.path, _FIX)
    return Outcome(Status.OK, f"along {len(rows)} hypotheses of up to {lengths[rows].max()} labels")


def _scores_alone(
    model: ModelRuntime, layer: str, batch: Mapping[str, tf.Tensor], hypotheses: Iterable[np.ndarray]
) -> Iterator[np.ndarray]:
    """For each hypothesis, the log probabilities [steps, labels] from which its labels are chosen."""
    graph = model.resolve(SEARCH, default_outputs(model.config))
    run = functools.partial(run_context, model.config, graph, model.store, step=model.steps_done)
    try:
        stepper = DecoderStepper(graph, layer, run)
    except UserError as error:  # The search itself runs. Its step may count on the dim of the whole beam.
        raise Unavailable(error.message) from error
    context, first = tf.function(stepper.start, autograph=False)(batch)
    specs = [{name: tf.TensorSpec.from_tensor(x) for name, x in context.items()}, stepper.state_spec]
    step = tf.function(stepper.step, [*specs, {"labels": tf.TensorSpec([1], tf.int32)}], autograph=False)
    for labels in hypotheses:
        state, scores = first, []
        for last in [0, *labels[:-1]]:  # The first step ignores its label.
            outputs, state = step(context, state, {"labels": tf.constant([last], tf.int32)})
            scores.append(outputs["log_probs"].numpy()[0])
        yield np.stack(scores)
