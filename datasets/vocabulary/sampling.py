"""Random splits of a text into the pieces of a SentencePiece model: subword regularisation and BPE dropout.

The library can draw these too, but no seed repeats them: its generator is shared by all threads, and salted anew in
each process. So the library only normalises and splits the text, and each word is split again here, with the same odds.
"""

from __future__ import annotations

import bisect
import heapq
import importlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

from returnn_tf.base.errors import UserError

__all__ = ["Sampler", "make_sampler"]

Sampler = Callable[[str, Random], list[int]]
"""The ids of a text, without the labels for its beginning and end."""

_REMEMBERED = 2**17
_MAX_N_BEST = 512
_LONGEST_REMEMBERED = 24  # characters
_Pieces = Mapping[str, tuple[int, float]]
"""The id and the score of each ordinary piece."""
_WordSampler = Callable[[str, list[int], Random], Sequence[int]]
"""Takes a word, and the ids that it has without sampling."""
_Node = tuple[tuple[tuple[int, Any], ...], tuple[float, ...], float]
"""The ways to split the rest of a word, in three parts: for each piece that can come next, its id and the node after
it; the bounds between these choices' shares of the range from 0 to 1; and the log of the summed odds of all ways."""


def make_sampler(processor: Any, alpha: float, nbest_size: int) -> Sampler:
    """`processor` is a `SentencePieceProcessor` with default options. The other arguments mean what they mean to it."""
    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    if nbest_size in (None, 0, 1) or nbest_size > _MAX_N_BEST or alpha is None:
        raise UserError(f"'enable_sampling' needs an 'alpha', and an 'nbest_size' of -1, or from 2 to {_MAX_N_BEST}.")
    model = messages.ModelProto.FromString(processor.serialized_model_proto())
    pieces = {each.piece: (idx, each.score) for idx, each in enumerate(model.pieces) if each.type == each.NORMAL}
    if model.trainer_spec.model_type == messages.TrainerSpec.BPE:
        return _PerWordSampler(processor, pieces, _BpeDropout(pieces, alpha, processor.unk_id()))
    if model.trainer_spec.model_type != messages.TrainerSpec.UNIGRAM:
        raise UserError("'enable_sampling' needs a unigram or a BPE model.")
    if nbest_size > 1:
        return _NBestSampler(processor, pieces, alpha, nbest_size)
    return _PerWordSampler(processor, pieces, _LatticeSampler(pieces, alpha))


class _PerWordSampler:
    """Splits each word anew by `sample_word`. Unknown characters, bytes and user-defined symbols stay as they are."""

    def __init__(self, processor: Any, pieces: _Pieces, sample_word: _WordSampler) -> None:
        self._processor, self._sample_word = processor, sample_word
        self._spellings = {idx: piece for piece, (idx, _) in pieces.items()}
        # A word reaches as far as a piece can. Most models have the mark of a space in front, and some behind.
        patterns = map(re.compile, ["▁*[^▁]+|▁+", "[^▁]+▁*|▁+", "(?s).+"])
        self._word = next(pattern for pattern in patterns if all(map(pattern.fullmatch, pieces)))

    def __call__(self, text: str, random: Random) -> list[int]:
        ids: list[int] = []
        for is_ordinary, run in itertools.groupby(self._processor.encode(text), self._spellings.__contains__):
            if not is_ordinary:
                ids += run
                continue
            usual = list(run)
            spellings = list(map(self._spellings.__getitem__, usual))
            ends, first, position = list(itertools.accumulate(map(len, spellings))), 0, 0
            for word in self._word.findall("".join(spellings)):
                position += len(word)
                stop = ends.index(position, first) + 1
                ids += self._sample_word(word, usual[first:stop], random)
                first = stop
        return ids


class _NBestSampler:
    """One of the `size` best splits of the text, with odds of its probability to the power of `alpha`."""

    def __init__(self, processor: Any, pieces: _Pieces, alpha: float, size: int) -> None:
        self._processor, self._size = processor, size
        self._scores = [0.0] * processor.vocab_size()
        for idx, score in pieces.values():
            self._scores[idx] = alpha * score

    def __call__(self, text: str, random: Random) -> list[int]:
        splits = self._processor.nbest_encode_as_ids(text, self._size) or [[]]
        scores = [sum(map(self._scores.__getitem__, ids)) for ids in splits]
        best = max(scores)
        return random.choices(splits, [math.exp(score - best) for score in scores])[0]


class _LatticeSampler:
    """Any split of a word, with odds of its probability to the power of `alpha` (Kudo, 2018)."""

    def __init__(self, pieces: _Pieces, alpha: float) -> None:
        self._pieces = {piece: (idx, alpha * score) for piece, (idx, score) in pieces.items()}
        self._beginnings = {piece[:size] for piece in pieces for size in range(1, len(piece) + 1)}
        self._nodes: dict[str, _Node] = {}  # by the rest of the word, so that words share their endings

    def __call__(self, word: str, usual: list[int], random: Random) -> list[int]:
        ids, (choices, bounds, _) = [], self._nodes.get(word) or self._lattice(word)
        while choices:
            idx, (choices, bounds, _) = choices[bisect.bisect(bounds, random.random())] if bounds else choices[0]
            ids.append(idx)
        return ids

    def _lattice(self, word: str) -> _Node:
        if len(self._nodes) > _REMEMBERED:
            self._nodes.clear()
        nodes: list[_Node] = [((), (), 0.0)] * (len(word) + 1)
        for start in reversed(range(len(word))):
            if len(word) - start > _LONGEST_REMEMBERED:
                nodes[start] = self._node(word, start, nodes)
            elif node := self._nodes.get(word[start:]):
                nodes[start] = node
            else:
                nodes[start] = self._nodes[word[start:]] = self._node(word, start, nodes)
        return nodes[0]

    def _node(self, word: str, start: int, nodes: Sequence[_Node]) -> _Node:
        """The node at `start`, given those after it."""
        choices, scores = [], []
        for end in range(start + 1, len(word) + 1):
            if (beginning := word[start:end]) not in self._beginnings:
                break
            if (piece := self._pieces.get(beginning)) and (log_total := nodes[end][2]) > -math.inf:
                choices.append((piece[0], nodes[end]))
                scores.append(piece[1] + log_total)
        if len(choices) < 2:
            return tuple(choices), (), scores[0] if scores else -math.inf
        best = max(scores)
        *sums, total = itertools.accumulate([math.exp(score - best) for score in scores])
        return tuple(choices), tuple([each / total for each in sums]), best + math.log(total)


class _BpeDropout:
    """Byte-pair encoding of a word that skips each merge with the probability `alpha` (Provilkov et al., 2020)."""

    def __init__(self, pieces: _Pieces, alpha: float, unknown_id: int) -> None:
        self._pieces, self._alpha, self._unknown_id = pieces, alpha, unknown_id
        self._outcomes: dict[tuple[str, tuple[int, ...]], tuple[Sequence[int], int]] = {}

    def __call__(self, word: str, usual: list[int], random: Random) -> Sequence[int]:
        if len(word) > _LONGEST_REMEMBERED:
            return self._merged(word, lambda: random.random() < self._alpha)
        # Most words lose no merge, or are frequent and lose few. So the outcome of each choice of skips is kept.
        ids: Sequence[int] = usual
        skipped: tuple[int, ...] = ()
        merge, num_merges = 0, len(word) - len(usual)
        while merge < num_merges:
            if random.random() < self._alpha:
                skipped += (merge,)
                ids, num_merges = self._outcomes.get((word, skipped)) or self._outcome(word, skipped)
            merge += 1
        return ids

    def _outcome(self, word: str, skipped: tuple[int, ...]) -> tuple[Sequence[int], int]:
        """The ids if the merges with these numbers are skipped, and how many merges come up then."""
        if len(self._outcomes) > _REMEMBERED:
            self._outcomes.clear()
        numbers = itertools.count()
        outcome = self._outcomes[word, skipped] = self._merged(word, lambda: next(numbers) in skipped), next(numbers)
        return outcome

    def _merged(self, word: str, skips: Callable[[], bool]) -> Sequence[int]:
        """Pairs come up by their score, and from the left. A skipped one comes up again only if a part has grown."""
        ends = {start: start + 1 for start in range(len(word))}  # of the symbol that begins at each place
        starts = {end: start for start, end in ends.items()}
        pairs: list[tuple[float, int, int, int]] = []

        def offer_pair_at(middle: int) -> None:
            if middle in starts and middle in ends and (piece := self._pieces.get(word[starts[middle] : ends[middle]])):
                heapq.heappush(pairs, (-piece[1], starts[middle], middle, ends[middle]))

        for middle in range(1, len(word)):
            offer_pair_at(middle)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if ends.get(start) == middle and ends.get(middle) == end and not skips():
                del starts[middle], ends[middle]
                starts[end], ends[start] = start, end
                offer_pair_at(start)
                offer_pair_at(end)
        return tuple(self._pieces.get(word[start:end], (self._unknown_id,))[0] for start, end in ends.items())
