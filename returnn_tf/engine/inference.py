"""Compute some layers for each sequence of a dataset. Forwarding, search and the Python API all go through this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.decoding.words import lexicon_of
from returnn_tf.engine.data import Source
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.nan_check import find_nan, refuse_nan
from returnn_tf.engine.outputs import batch_major
from returnn_tf.engine.parallel_batches import ParallelRunner
from returnn_tf.engine.reporting.scores import Scores
from returnn_tf.network import Graph, Network
from returnn_tf.tensor import Dim, RunContext, Tensor, batch_dim

__all__ = ["BatchOutput", "Inference", "fetch_hypotheses"]


class BatchOutput(NamedTuple):
    """One layer's output for a batch: tensors while it is traced, and NumPy arrays after a step."""

    values: Any
    """[batch, (beam,) dynamic dims..., static dims...], with padding."""
    lengths: Sequence[Any]
    """[batch, (beam)] for each dynamic dim."""
    scores: Any = ()
    """[batch, beam] for a beam, [batch] for the hypothesis that a `decide` layer has taken from one, or else empty."""

    @property
    def has_scores(self) -> bool:
        return not isinstance(self.scores, tuple)

    @property
    def has_beam(self) -> bool:
        return self.has_scores and len(self.scores.shape) == 2

    def unpadded(self, *index: int) -> np.ndarray:
        """The values of one row of the batch or, with a beam, of one row and hypothesis."""
        return np.asarray(self.values[index][tuple(slice(each[index]) for each in self.lengths)])

    def best(self, row: int) -> np.ndarray:
        """The values of a row: with a beam, those of its hypothesis with the highest score."""
        return self.unpadded(row, self.scores[row].argmax()) if self.has_beam else self.unpadded(row)


def fetch_hypotheses(run: RunContext, network: Network, graph: Graph, layer: str) -> BatchOutput:
    """While tracing: the output of `layer`, with its scores if a search has made it."""
    output = network[layer]
    beam, scores = _beam_of(network, layer)
    values, lengths = batch_major(run, output, layer, beam)
    if beam and scores:
        return BatchOutput(values, lengths, scores.raw_as([batch_dim, beam]))
    is_decision = any(node.path == layer and node.spec.name == "decide" for node in graph.nodes)
    has_score = is_decision and f"{layer}/scores" in network  # Without a beam, it has decided nothing.
    return BatchOutput(values, lengths, network[f"{layer}/scores"].raw if has_score else ())


def _beam_of(network: Network, layer: str) -> tuple[Dim | None, Tensor | None]:
    output = network[layer]
    if not output.beam_dim and output.sparse_dim and len(output.own_dims) == 2 and "scores" in network.layers:
        # rf has no beams of its own: there, the beam is the dim that the output "scores" has besides the batch.
        scores = network["scores"]
        return next((dim for dim in output.own_dims if {batch_dim, dim} == set(scores.dims)), None), scores
    return output.beam_dim, network.scores(layer)


class Inference:
    """One trace of `graph`, which gives `layers` for batches of any size.

    With `search`, the layers must be hypotheses or their scores. Otherwise they may be anything without a beam.
    Batches also hold the data keys in `more_keys`. If the step runs eagerly, `sizes` and `label_layers` are filled
    in by the first batch. `more` is called in the trace, and gives further outputs.
    """

    def __init__(
        self,
        model: ModelRuntime,
        graph: Graph,
        layers: Sequence[str],
        *,
        search: bool = False,
        more_keys: Iterable[str] = (),
        more: Callable[[RunContext, Network], Mapping[str, BatchOutput]] = lambda run, network: {},
    ) -> None:
        self.graph, self._more = graph, more
        self.sizes: dict[str, int | None] = {}
        """For each layer, the number of its classes or features."""
        self.label_layers: set[str] = set()
        """In a search, the layers that give one label, or one sequence of labels, for each hypothesis."""
        self.lexicons: dict[str, Vocabulary] = {}
        """For the layers that give words of a lexicon in place of their target's labels, those words."""
        self._model, self._layers, self._search = model, layers, search
        self.step = model.prepare(graph, self._fetch, more_keys=more_keys, target=inference_target(model.config, graph))

    def run(
        self, source: Source, title: str | None, on_batch: Callable[[Batch, Mapping[str, BatchOutput]], None]
    ) -> Scores:
        """Call `on_batch` for each batch, and return the losses. With a `title`, progress is shown under it."""

        def check_and_pass_on(batch: Batch, fetched: Any) -> None:
            outputs, has_nan = fetched
            refuse_nan(has_nan)
            on_batch(batch, outputs)

        runner = ParallelRunner(self._model, self.step, source, self.graph)
        runner.run(self._model.loaded_epoch, title, check_and_pass_on)
        return runner.scores

    def _fetch(self, run: RunContext, network: Network) -> Any:
        outputs = dict(self._more(run, network))
        for layer in self._layers:
            output = network[layer]
            dim = output.sparse_dim or output.feature_dim
            self.sizes[layer] = dim.size if dim else None
            if lexicon := lexicon_of(output.sparse_dim):
                self.lexicons[layer] = lexicon
            if self._search:
                _refuse_features(layer, output)
                beam, _ = _beam_of(network, layer)
                if output.sparse_dim and sum(dim is not beam for dim in output.own_dims) <= 1:
                    self.label_layers.add(layer)
                outputs[layer] = fetch_hypotheses(run, network, self.graph, layer)
            elif output.beam_dim:
                hint = "Name a 'decide' layer, or use a search."
                raise UserError("it has a beam, which forwarding cannot give.", hint, f"layer {layer!r}")
            else:
                outputs[layer] = BatchOutput(*batch_major(run, output, layer))
        watched = [*self._layers, "scores"] if self._search else self._layers
        return outputs, find_nan(network, self.graph.nodes, watched)


def _refuse_features(layer: str, output: Tensor) -> None:
    """One number for each hypothesis or label, such as a score, is a result. A number for each class is not."""
    dims = output.own_dims
    is_score = len(dims) <= 1 and (layer == "scores" or all(dim.is_dynamic or dim.size == 1 for dim in dims))
    if output.raw.dtype.is_floating and not is_score:
        raise UserError(
            f"a search writes labels, but this layer gives {output}.",
            "Set 'search_output_layer' to a layer of labels, such as a 'decide', a 'choice' or a 'reduce' with the "
            "mode 'argmax'.\nFor CTC without its loss, set 'ctc_blank_index'. For probabilities, use task = 'forward'.",
            f"layer {layer!r}",
        )
