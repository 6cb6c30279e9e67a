"""Error rates by jiwer, their confidence intervals, and BLEU by sacrebleu."""

from __future__ import annotations

import importlib
import itertools
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError

__all__ = ["MAX_CHARACTERS", "RESAMPLES", "Counts", "Step", "align", "bleu", "character_counts", "confidence_interval"]

MAX_CHARACTERS = 500_000
"""Of one text: about ten hours of speech. The time of an alignment grows with the square of that."""

RESAMPLES = 10_000

Step = tuple[str | None, str | None]
"""A token of the reference and one of the hypothesis. None is the gap of an insertion or a deletion."""


class Counts(NamedTuple):
    """`total` are the tokens of the reference."""

    total: int
    substitutions: int
    deletions: int
    insertions: int

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @classmethod
    def of(cls, alignment: Sequence[Step]) -> Counts:
        insertions = sum(expected is None for expected, _ in alignment)
        deletions = sum(found is None for _, found in alignment)
        errors = sum(expected != found for expected, found in alignment)
        return cls(len(alignment) - insertions, errors - insertions - deletions, deletions, insertions)


def align(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Step]:
    """An alignment with the fewest edits."""
    return [
        step
        for chunk in _edits(reference, hypothesis).alignments[0]
        for step in itertools.zip_longest(
            reference[chunk.ref_start_idx : chunk.ref_end_idx], hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
        )
    ]


def character_counts(reference: str, hypothesis: str) -> Counts:
    edits = _edits(reference, hypothesis)
    return Counts(len(reference), edits.substitutions, edits.deletions, edits.insertions)


def _edits(reference: Sequence[str], hypothesis: Sequence[str]) -> Any:
    # The tokens are ours: jiwer's own transforms would split at other white space.
    return _library("jiwer").process_words([list(reference)], [list(hypothesis)], list, list)


def confidence_interval(counts: Sequence[Counts], seed: int) -> tuple[float, float] | None:
    """The middle 95% of the error rates, in percent, of test sets that are drawn from the utterances with replacement.

    This is the bootstrap of Bisani and Ney (2004). A single utterance has none.
    """
    if len(counts) < 2:
        return None
    # Utterances with equal counts are drawn as one kind, so the time does not grow with their number.
    kinds = Counter((each.errors, each.total) for each in counts)
    values, shares = np.array(sorted(kinds)), np.array([kinds[kind] for kind in sorted(kinds)]) / len(counts)
    random = np.random.default_rng(seed)
    sums = [random.multinomial(len(counts), shares, 100) @ values for _ in range(RESAMPLES // 100)]
    errors, totals = np.concatenate(sums).T
    low, high = np.percentile(100 * errors[totals > 0] / totals[totals > 0], [2.5, 97.5])
    return float(low), float(high)


def bleu(references: Sequence[str], hypotheses: Sequence[str], tokenizer: str) -> dict[str, Any]:
    metric = _library("sacrebleu").BLEU(tokenize=tokenizer, force=True)
    result = metric.corpus_score(hypotheses, [references])
    return {
        "score": result.score,
        "precisions": result.precisions,
        "brevity_penalty": result.bp,
        "signature": str(metric.get_signature()),
    }


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"scoring needs {name}.", "pip install 'returnn-tf[score]'") from error
