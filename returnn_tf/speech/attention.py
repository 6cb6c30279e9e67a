"""Labels with times from an attention decoder: where it looks while it is made to read them (teacher forcing)."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.decoding.ctc import log_probs_of
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.network import Graph, Mode, Network, build
from returnn_tf.network.graph import Ref, Role
from returnn_tf.speech.dtw import label_spans
from returnn_tf.speech.features import Features
from returnn_tf.speech.labels import TimedLabels
from returnn_tf.speech.runner import run_rows
from returnn_tf.tensor import Dim, RunContext, Tensor, batch_dim, current_run, lengths_key, ops
from returnn_tf.tensor.tf_internals import is_loop

__all__ = ["AttentionAligner", "attended_spans"]

_MOST_HEADS = 6
_TAIL = 0.2  # the share of a step's weights that is left out at each end of its span
_READ_NO_VALUE = "Shape", "ShapeN", "Size", "Rank"


class AttentionAligner:
    """Runs the network of training, without its dropout, with the labels as the target."""

    def __init__(self, runtime: ModelRuntime, features: Features, target: str) -> None:
        self._features, self._target = features, target
        self._watcher = _CrossAttentions()
        self._trained, self._scores_layer = _teacher_forced(runtime, target)
        graph = dataclasses.replace(self._trained, program=self._build)
        self._inference = Inference(runtime, graph, [], more=functools.partial(self._fetch, graph))

    def align(self, inputs: Sequence[np.ndarray], targets: Sequence[Sequence[int]]) -> list[TimedLabels]:
        """The times of each clip's labels."""
        results = [TimedLabels(labels, np.zeros((0, 2)), np.zeros(0)) for labels in targets]
        wanted = [index for index, labels in enumerate(targets) if len(labels)]
        columns = {
            self._features.key: [inputs[index] for index in wanted],
            self._target: [np.array(targets[index], np.int32) for index in wanted],
        }
        self._watcher.take()  # what a batch that failed has left
        rows = run_rows(self._inference, columns, self._features.batch_options, self._watcher.take)
        for index, (outputs, row) in zip(wanted, rows, strict=True):
            labels, names = targets[index], outputs.keys() - {"log_probs"}
            heads = [head for name in sorted(names) for head in np.moveaxis(outputs[name].unpadded(row), -1, 0)]
            count = len(labels)
            spans = attended_spans([head[: count + 1] for head in heads])[:count]
            results[index] = TimedLabels(labels, spans, np.exp(outputs["log_probs"].unpadded(row)[:count]))
        return results

    def _build(self, graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
        self._batch, self._watcher.label_lengths = batch, batch[lengths_key(self._target)]
        current_run().attention_watcher = self._watcher
        program = self._trained.program
        network = program(graph, batch) if program else build(graph, graph.extern_data.bind(batch))
        if not self._watcher.count:
            raise Unavailable("its decoder has no attention over the frames.")
        self._labels = graph.extern_data.bind(batch, [self._target])[self._target]
        return network

    def _fetch(self, graph: Graph, run: RunContext, network: Network) -> dict[str, BatchOutput]:
        run.losses.clear()
        scores = network[self._scores_layer] if self._scores_layer else self._find_logits(graph, network)
        (steps,) = (dim for dim in scores.dims_without(batch_dim) if dim.size is None)
        (classes,) = scores.dims_without(batch_dim, steps)
        log_probs = log_probs_of((ops.logits_of(scores) or scores).raw_as([batch_dim, steps, classes]), "auto")
        labels = tf.cast(self._labels.raw_as([batch_dim, self._labels.require_time_dim()]), tf.int32)
        chosen = tf.gather(log_probs[:, : tf.shape(labels)[1]], labels, batch_dims=2)
        return {"log_probs": BatchOutput(chosen, [self._watcher.label_lengths])}

    def _find_logits(self, graph: Graph, network: Network) -> Tensor:
        """rf has many ways to write a cross entropy. All start from a score for each step and label."""
        outputs = [network[node.path] for node in graph.order if node.path in network]
        label_dims = {x.sparse_dim for x in outputs}
        for x in outputs:
            dims = sorted(x.dims_without(batch_dim), key=lambda dim: dim.size is not None)
            is_like = len(dims) == 2 and dims[1] in label_dims and self._watcher.counts_labels(dims[0])
            if is_like and x.raw.dtype.is_floating and _is_computed_from(x.raw, self._batch[self._features.key]):
                return x
        raise Unavailable("'train_step' computes no logits for the labels of the target.")


def attended_spans(heads: Sequence[np.ndarray]) -> np.ndarray:
    """[steps, 2]: where each step starts and ends, from 0 to 1, by the weights [steps, frames] of some heads.

    Many heads do not follow the speech. Those count whose steps and frames pair off most sharply.
    """

    def sharpness(weights: np.ndarray) -> float:
        return np.linalg.norm(weights, axis=0).sum() + np.linalg.norm(weights, axis=1).sum()

    ranked = sorted(heads, key=sharpness, reverse=True)
    best = [head for head in ranked if head.shape == ranked[0].shape][: min(-(-len(heads) // 3), _MOST_HEADS)]
    weights = np.mean(best, axis=0)
    # A frame belongs to the step that looks at it most, however little that is.
    shares = weights / (weights.sum(axis=0) + 1e-3)
    spans = label_spans(shares - 1 / len(shares))
    for span, row in zip(spans, weights, strict=True):  # Pauses are nobody's.
        if len(mass := np.cumsum(row[span[0] : span[1]])) and mass[-1] > 0:
            span[:] = span[0] + np.searchsorted(mass, mass[-1] * np.array([_TAIL, 1 - _TAIL])) + [0, 1]
    return spans / max(weights.shape[1], 1)


class _CrossAttentions:
    """An `AttentionWatcher` that keeps the weights of steps over frames. They leave even a loop by a call of Python."""

    def __init__(self) -> None:
        self.label_lengths: tf.Tensor = None
        self.count = 0
        self._calls: list[tuple[int, int, np.ndarray, np.ndarray]] = []

    def counts_labels(self, dim: Dim) -> bool:
        """Whether the lengths of `dim` follow from those of the labels, or grow in a loop."""
        if dim.size is not None or dim is batch_dim:
            return False
        sizes = current_run().sizes(dim).raw
        return sizes.graph is not self.label_lengths.graph or _is_computed_from(sizes, self.label_lengths)

    def wants(self, axis: Dim, dims: Iterable[Dim]) -> bool:
        if axis.size is not None or current_run().site.is_scratch or self.counts_labels(axis):
            return False
        varying = [dim for dim in dims if dim.size is None and dim not in (axis, batch_dim)]
        if is_loop(tf.compat.v1.get_default_graph()):
            return not varying
        return len(varying) == 1 and self.counts_labels(varying[0])

    def note(self, weights: Tensor, axis: Dim) -> None:
        run, number = current_run(), self.count
        steps = [dim for dim in weights.dims_without(batch_dim, axis) if dim.size is None]
        heads = weights.dims_without(batch_dim, axis, *steps)
        values = tf.cast(ops.flatten(weights, [[batch_dim], steps, [axis], heads]), tf.float32)

        def keep(iteration: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> None:
            self._calls.append((number, int(iteration), values.copy(), sizes.copy()))

        tf.numpy_function(keep, [run.iteration, values, ops.expand_to(run.sizes(axis), [batch_dim]).raw], [])
        self.count += 1

    def take(self) -> dict[str, BatchOutput]:
        """For each attention the weights [batch, steps, frames, heads] of the latest batch."""
        calls, self._calls = sorted(self._calls, key=lambda call: call[:2]), []
        outputs = {}
        for number, group in itertools.groupby(calls, lambda call: call[0]):
            _, _, parts, sizes = zip(*group, strict=True)
            values = np.concatenate(parts, axis=1)
            outputs[f"attention {number}"] = BatchOutput(values, [np.full(len(values), values.shape[1]), sizes[0]])
        return outputs


def _teacher_forced(runtime: ModelRuntime, target: str) -> tuple[Graph, str | None]:
    """The graph and, for a layer dict, its layer that scores the next label."""
    if runtime.module is not None or runtime.config.settings.compiled_from_rf:
        return runtime.resolve(Mode(losses=False)), None
    graph = runtime.resolve(Mode(losses=True))
    for node in reversed(graph.nodes):
        is_trained = node.role is Role.LAYER and node.common.loss == "ce"
        if is_trained and target_of(dataclasses.replace(graph, refs={node.path: Ref(node)}), node.path) == target:
            return runtime.resolve(Mode(losses=True), [node.path]), node.path
    raise Unavailable(f"no layer has the loss 'ce' for {target!r}.")


def _is_computed_from(x: tf.Tensor, source: tf.Tensor) -> bool:
    waiting, seen = [x.op], {x.op}
    while waiting:
        if (op := waiting.pop()) is source.op:
            return True
        new = set() if op.type in _READ_NO_VALUE else {each.op for each in op.inputs} - seen
        waiting += new
        seen |= new
    return False
