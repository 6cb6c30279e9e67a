"""Labels with times from a transducer: the frames that emit them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from returnn_tf.base.errors import Unavailable
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime, lowered
from returnn_tf.engine.networks import untrained_outputs
from returnn_tf.engine.outputs import batch_major
from returnn_tf.frontend.lowering.steps import RULES
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import Graph, Mode, Network, resolve
from returnn_tf.speech.features import Features
from returnn_tf.speech.labels import TimedLabels
from returnn_tf.speech.runner import run_rows
from returnn_tf.tensor import RunContext, batch_dim, ops

__all__ = ["TransducerAligner", "emission_score", "emitted_labels", "fetch_emissions"]

_LABELS, _FRAMES, _LOG_PROBS, _NUM_FRAMES = (f"transducer {each}" for each in ("labels", "frames", "log_probs", "size"))


def fetch_emissions(graph: Graph, run: RunContext, network: Network) -> dict[str, BatchOutput]:
    """While tracing: what `emitted_labels` needs, or nothing if the search of `graph` is not a transducer's."""
    if not (node := find_transducer_search(graph)):
        return {}
    scores, encoder = network[f"{node.path}/scores"], network[repr(node.sources[0])]
    (beam,) = scores.dims_without(batch_dim)
    names = {_LABELS: node.path, _FRAMES: f"{node.path}/frames", _LOG_PROBS: f"{node.path}/log_probs"}
    outputs = {
        key: BatchOutput(*batch_major(run, network[name], name, beam), scores.raw_as([batch_dim, beam]))
        for key, name in names.items()
    }
    sizes = run.sizes(ops.find_dim(encoder, node.options.get("axis", "T")))
    return outputs | {_NUM_FRAMES: BatchOutput(ops.expand_to(sizes, [batch_dim]).raw, [])}


def emitted_labels(outputs: Mapping[str, BatchOutput], row: int, labels: Sequence[int]) -> TimedLabels | None:
    """`labels` with their frames, if they are one of the hypotheses of a transducer's search in that row."""
    if _LABELS not in outputs:
        return None
    for rank in np.argsort(-outputs[_LABELS].scores[row]):
        if outputs[_LABELS].unpadded(row, rank).tolist() == list(labels):
            frames, log_probs = (outputs[key].unpadded(row, rank) for key in (_FRAMES, _LOG_PROBS))
            return _timed(labels, frames, log_probs, outputs[_NUM_FRAMES].values[row])
    return None


def emission_score(outputs: Mapping[str, BatchOutput], row: int) -> float:
    """That of the best hypothesis of a transducer's search in that row."""
    return float(outputs[_LABELS].scores[row].max())


class TransducerAligner:
    """Aligns labels along their best path through the lattice of the model's transducer loss."""

    def __init__(self, runtime: ModelRuntime, features: Features, target: str) -> None:
        self._features, self._target = features, target
        trained = lowered(runtime.config, runtime.resolve(Mode(losses=False), untrained_outputs(runtime.config)))
        losses = [node for node in trained.order if node.spec.name in ("rnnt_loss", "transducer")]
        if not losses or losses[-1].mode.search:
            raise Unavailable("the model has no transducer loss.")
        self._is_monotonic = bool(losses[-1].options.get("monotonic"))
        self._names = [f"{losses[-1].path}/{part}" for part in ("best_path", "frames", "log_probs")]
        if runtime.module is None and not runtime.config.settings.compiled_from_rf:
            graph = runtime.resolve(Mode(losses=False), self._names)
        else:
            graph = resolve(trained.as_net_dict(), runtime.extern_data, Mode(losses=False), self._names)
            graph.rules, graph.has_named_layers = RULES, False
        self._inference = Inference(runtime, graph, self._names)

    def align(self, inputs: Sequence[np.ndarray], targets: Sequence[Sequence[int]]) -> list[TimedLabels]:
        """The times of each clip's labels."""
        columns = {self._features.key: inputs, self._target: [np.array(each, np.int32) for each in targets]}
        rows, results = run_rows(self._inference, columns, self._features.batch_options), []
        for labels, (outputs, row) in zip(targets, rows, strict=True):
            path, frames, log_probs = (outputs[name].unpadded(row) for name in self._names)
            num_frames = len(path) - (0 if self._is_monotonic else len(labels))
            results.append(_timed(labels, frames, log_probs, num_frames)._replace(fits=bool((frames >= 0).all())))
        return results


def _timed(labels: Sequence[int], frames: np.ndarray, log_probs: np.ndarray, num_frames: int) -> TimedLabels:
    return TimedLabels(labels, np.stack([frames, frames + 1], axis=1) / max(num_frames, 1), np.exp(log_probs))
