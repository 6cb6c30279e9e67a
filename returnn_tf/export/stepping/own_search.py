"""What the model's own search finds, as the answer that an exported decoder is checked against.

The exported decoder is forced along the search's hypotheses. Nothing here uses the stepper that it was made from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import Fetch, ModelRuntime, trace
from returnn_tf.export.samples import random_batch
from returnn_tf.export.stepping.beam_search import recording_search
from returnn_tf.export.stepping.units import choices_of
from returnn_tf.export.verification import Arrays, Trial, real_parts
from returnn_tf.layers.search.choice import log_probs_of
from returnn_tf.network import SEARCH, Graph, Network
from returnn_tf.tensor import RunContext, batch_dim, feed_spec, lengths_key, ops
from returnn_tf.tensor.run import ParameterStore

__all__ = ["forced_trial", "own_search"]

_STEPS = 5
_POSSIBLE = -1e20  # A hypothesis with a lower score only fills the beam.
_PRECISE = -30  # Far below this, the logarithm of a stored probability is no longer that of the softmax.


def own_search(model: ModelRuntime, store: ParameterStore, layer: str | None) -> Callable[[Arrays], Arrays]:
    """Trace the first steps of a decoder's search, with the parameters in `store`.

    Args:
        model: The model.
        store: Its parameters.
        layer: A `rec` layer. With any other name, or none, the decoder is the first `beam_search` layer.

    Returns:
        A function from a batch to what `forced_trial` takes. The batch needs only the keys that the decoder reads.
    """
    if layer and layer in model.resolve(SEARCH, [layer]).refs:
        search, fetch = _recording_unit(model, layer)
    else:
        search, fetch = _recording_beam_search(model)
    more_keys = () if search.data_keys else [search.extern_data.default_input]
    step = trace(
        model.config,
        search,
        store,
        fetch,
        train=False,
        more_keys=more_keys,
        target=inference_target(model.config, search),
    )

    def search_batch(batch: Arrays) -> Arrays:
        if missing := {key: like for key, like in step.templates.items() if key not in batch}:  # such as targets
            rows = len(next(iter(batch.values())))
            lengths = next((batch[name] for name in map(lengths_key, batch) if name in batch), [_STEPS] * rows)
            batch = random_batch(missing, list(lengths)) | batch
        fed = {key: tf.constant(batch[key]) for key in feed_spec(step.templates)}
        _, found = step.function(fed, tf.constant(model.steps_done, tf.int64))
        return {name: x.numpy() for name, x in found.items()}

    return search_batch


def forced_trial(
    subject: str, arguments: Mapping[str, Any], found: Arrays, hint: str | None = None, function: str = "forced"
) -> Trial:
    """The trial of an exported decoder against what `own_search` has `found`.

    It calls the `function` of a format's replay, with the `arguments` and with `labels` [choices, batch, beam,
    steps]. That starts the decoder and feeds it those labels. It returns "log_probs_N" [batch, beam, steps, labels] for
    the choice N and, if the decoder can end, "end_flag" [batch, beam, steps] as each step finds it.
    """
    arguments, is_real = {**arguments, "labels": found["labels"]}, found["is_real"]
    expected = {name: x for name, x in found.items() if name.startswith("log_probs_")}
    real = {name: is_real[..., None] & (x > _PRECISE) for name, x in expected.items()}
    if "ends" in found:  # A step learns whether the label of the step before was the last.
        expected["end_flag"], real["end_flag"] = _delayed(found["ends"], False), _delayed(is_real, True)
    view = real_parts(real, expected)
    return Trial(subject, function, arguments, view(expected), view, hint)


def _delayed(x: np.ndarray, first: bool) -> np.ndarray:
    return np.concatenate([np.full_like(x[..., :1], first), x[..., :-1]], -1)


def _recording_unit(model: ModelRuntime, layer: str) -> tuple[Graph, Fetch]:
    """A search of a few steps, and how to fetch each choice's labels and scores along its final hypotheses."""
    loop = model.resolve(SEARCH, [layer]).refs[layer].node
    choices, end = choices_of(loop), loop.roots.get("end")
    names = [name for node in choices for name in (node.path, repr(node.sources[0]))]
    search = model.resolve(SEARCH, [layer, *names, *([repr(end)] if end else [])])
    search.refs[layer].node.options |= {"max_seq_len": _STEPS, "max_seq_len_via": None, "include_eos": True}

    def fetch(run: RunContext, network: Network) -> dict[str, tf.Tensor]:
        last, beam_scores = network[choices[-1].path], network.scores(choices[-1].path)
        assert last.beam_dim and beam_scores
        dims = [batch_dim, last.beam_dim, last.require_time_dim()]
        is_real = ops.outer(lambda step, score: step & (score > _POSSIBLE), ops.sequence_mask(dims[-1]), beam_scores)
        found = {"is_real": ops.expand_to(is_real, dims)}
        if end:
            found["ends"] = ops.expand_to(network[repr(end)], dims)
        for index, node in enumerate(choices):
            scores = log_probs_of(network[repr(node.sources[0])], node.options.get("input_type", "prob"))
            found[f"log_probs_{index}"] = ops.expand_to(scores, [*dims, scores.dims[-1]])
        labels = tf.stack([ops.expand_to(network[node.path], dims).raw for node in choices])
        return {"labels": labels[..., :_STEPS]} | {name: x.raw[:, :, :_STEPS] for name, x in found.items()}

    return search, fetch


def _recording_beam_search(model: ModelRuntime) -> tuple[Graph, Fetch]:
    """Like `_recording_unit`, of a `beam_search` layer."""
    search, node = recording_search(model, _STEPS)

    def fetch(run: RunContext, network: Network) -> dict[str, tf.Tensor]:
        labels, log_probs = (network[f"{node.path}/{part}"] for part in ("step_labels", "step_log_probs"))
        return {
            "labels": labels.raw[None],
            "log_probs_0": log_probs.raw,
            "is_real": ops.sequence_mask(labels.dims[-1]).raw_as(labels.dims),
            "ends": tf.equal(labels.raw, node.options["eos_label"]),
        }

    return search, fetch
