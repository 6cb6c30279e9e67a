"""One output layer of the task "search": its entries in the output file, and its error rate."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.log import RESULT, log
from returnn_tf.base.text import split_words
from returnn_tf.datasets import Vocabulary
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.engine.vocabularies import as_text, fitting, is_merged
from returnn_tf.tensor import lengths_key

__all__ = ["SearchOutput"]


class SearchOutput:
    """Turns the labels of the layer `name` into text, and counts their errors against the data key `target`.

    `merge` is `search_output_merge_bpe`, if that is set. Errors in subwords are counted in words in any case.
    """

    def __init__(
        self, inference: Inference, name: str, target: str, vocabulary: Vocabulary | None, merge: bool | None
    ) -> None:
        self.target = target
        self._name = name
        self._inference, self._given_vocabulary = inference, vocabulary
        self._merge = merge
        self._num_errors: Counter[str] = Counter()  # by unit: "words" or "labels"
        self._num_tokens: Counter[str] = Counter()

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary | None:
        lexicon = self._inference.lexicons.get(self._name)
        return lexicon or fitting(self._given_vocabulary, self._inference.sizes.get(self._name))

    @property
    def _has_labels(self) -> bool:
        return self._name in self._inference.label_layers

    def entry(self, output: BatchOutput, row: int, is_for_text_file: bool) -> Any:
        """A sequence's text, or its n-best list of (score, text).

        A CTC search that the config does not spell out has no 'decide' layer. It gives lists where they have a use.
        """
        if not output.has_beam:
            return self._written(output.unpadded(row))
        if self._name in self._inference.graph.ctc_targets and (is_for_text_file or output.scores.shape[1] == 1):
            return self._written(output.best(row))
        return [(score, self._written(output.unpadded(row, k))) for k, score in enumerate(output.scores[row].tolist())]

    def _written(self, values: np.ndarray) -> Any:
        if not self._has_labels:
            return values.tolist()
        ids = np.atleast_1d(values)
        return as_text(self._vocabulary, ids, self._merge) if self._vocabulary else " ".join(map(str, ids))

    def count_errors(self, output: BatchOutput, batch: Mapping[str, Any]) -> None:
        values, key = batch[self.target].numpy(), lengths_key(self.target)
        if not self._has_labels or values.dtype.kind not in "iu" or values.ndim > 2:
            return
        if self._name in self._inference.lexicons:
            return  # The references are phonemes, say, which do not tell their words.
        targets = BatchOutput(values, [batch[key].numpy()] if key in batch else [])
        references = [self._without_end(targets.unpadded(row)) for row in range(len(values))]
        hypotheses = [self._without_end(output.best(row)) for row in range(len(values))]
        for unit, tokens in self._units().items():
            expected = list(map(tokens, references))
            self._num_errors[unit] += int(edit_distances(list(map(tokens, hypotheses)), expected).sum())
            self._num_tokens[unit] += sum(map(len, expected))

    def _units(self) -> dict[str, Callable[[np.ndarray], list[Any]]]:
        """What errors are counted in, each with the function that makes it from ids."""
        units: dict[str, Callable[[np.ndarray], list[Any]]] = {}
        vocabulary = self._vocabulary
        if vocabulary and (vocabulary.has_subwords or self._merge or " " in vocabulary.ids):
            units["words"] = lambda ids: split_words(as_text(vocabulary, ids, merge=True))
        if not (vocabulary and is_merged(vocabulary, self._merge)):
            units["labels"] = np.ndarray.tolist
        return units

    def report(self) -> None:
        if self._has_labels and not self._vocabulary:
            log.warning("the results of %r are label ids: %r has no vocabulary of its size.", self._name, self.target)
        if self._name in self._inference.lexicons:
            log.info("%r gives words, unlike %r. `returnn-tf score` counts their errors.", self._name, self.target)
        for unit, total in (+self._num_tokens).items():
            errors = self._num_errors[unit]
            message = "%s: error rate %.2f%% (%d errors in %d %s)"
            log.log(RESULT, message, self._name, 100 * errors / total, errors, total, unit)

    def _without_end(self, ids: np.ndarray) -> np.ndarray:
        """Targets usually end with the end label, and hypotheses usually lack it. That is no error."""
        ids = np.atleast_1d(ids)
        if not self._vocabulary or not len(ids):
            return ids
        end = self._vocabulary.eos_label_id
        return ids[:-1] if ids[-1] == (self._vocabulary.label_to_id("</s>", None) if end is None else end) else ids
