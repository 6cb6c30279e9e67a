"""SentencePiece's normalisation, and its unigram and BPE models, in stock ops (Kudo and Richardson, 2018)."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.datasets.vocabulary import SentencePieces
from returnn_tf.export.saved_model.bpe import lookup_table

__all__ = ["PieceTokenizer"]

_SPACE = "\u2581"
_NORMAL, _USER_DEFINED, _UNUSED = 1, 4, 5  # types of pieces
_BPE, _WORD = 2, 3  # types of models
_UNKNOWN_PENALTY = 10.0


class PieceTokenizer(tf.Module):
    """`vocabulary.get_seq` for a batch of strings, without sampling."""

    def __init__(self, vocabulary: SentencePieces) -> None:
        super().__init__()
        model = _model_of(vocabulary)
        self._spec, self._trainer = model.normalizer_spec, model.trainer_spec
        pieces = {x.piece: index for index, x in enumerate(model.pieces) if x.type in (_NORMAL, _USER_DEFINED)}
        own = {x.piece: x.piece for x in model.pieces if x.type == _USER_DEFINED}
        self._rules = _Replacements(_normalization_rules(self._spec.precompiled_charsmap), own)
        self._own = _Replacements({}, own)
        self._ids, self._longest = lookup_table(pieces, -1), max(map(len, pieces))
        self._is_own = np.array([x.type == _USER_DEFINED for x in model.pieces] + [False])
        normal = [x.score for x in model.pieces if x.type == _NORMAL]
        bonus = max(*normal, 0.0)  # A user's symbol beats any other way to spell it.
        scores = [len(x.piece.encode()) * bonus - 0.1 if x.type == _USER_DEFINED else x.score for x in model.pieces]
        self._scores, self._unknown_score = np.array([*scores, -np.inf], "float32"), min(normal) - _UNKNOWN_PENALTY
        self._unknown = vocabulary.sp.unk_id()
        self._bytes = np.array([vocabulary.sp.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)], "int32")
        self._ends, self._is_reversed = vocabulary.added_ids, vocabulary.is_reversed

    @staticmethod
    def fits(vocabulary: SentencePieces) -> bool:
        model = _model_of(vocabulary)
        return model.trainer_spec.model_type != _WORD and all(x.type != _UNUSED for x in model.pieces)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        spec = tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)
        return tf.map_fn(self._encode, tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8"), fn_output_signature=spec)

    def _encode(self, text: tf.Tensor) -> tf.Tensor:
        text = self._normalized(text)
        pieces = self._by_merging(text) if self._trainer.model_type == _BPE else self._by_viterbi(text)
        ids = self._ids_of(pieces)
        if self._trainer.byte_fallback:
            spelt = tf.strings.bytes_split(tf.where(ids < 0, pieces, "."))
            values = tf.io.decode_raw(tf.strings.reduce_join(spelt.values), tf.uint8)
            byte_ids = tf.gather(self._bytes, tf.cast(values, tf.int32))
            ids = tf.gather(ids, spelt.value_rowids())
            ids = tf.where(ids < 0, byte_ids, ids)
        else:  # Unknown characters in a row are one label.
            ids = tf.boolean_mask(ids, (ids >= 0) | (tf.pad(ids, [[1, 0]])[:-1] >= 0))
            ids = tf.where(ids < 0, self._unknown, ids)
        first, last = (tf.constant(each, tf.int32, [len(each)]) for each in self._ends)
        return tf.ensure_shape(tf.concat([first, ids[::-1] if self._is_reversed else ids, last], 0), [None])

    def _normalized(self, given: tf.Tensor) -> tf.Tensor:
        spec, text = self._spec, tf.strings.reduce_join(self._rules(given))
        space = _SPACE if spec.escape_whitespaces else " "
        if spec.remove_extra_whitespaces:
            given = text = tf.strings.regex_replace(tf.strings.regex_replace(text, " +", " "), f"^ |[ {space}]+$", "")
        if spec.add_dummy_prefix:
            marked = text + " " if self._trainer.treat_whitespace_as_suffix else " " + text
            text = tf.where(tf.equal(given, ""), text, marked)
        return tf.strings.regex_replace(text, " ", space)

    def _by_viterbi(self, text: tf.Tensor) -> tf.Tensor:
        """The pieces with the best sum of scores. Of equally good ones, the last piece is the longest."""
        characters, longest = _characters(text), self._longest
        count, sizes = tf.size(characters), tf.range(longest, 0, -1)
        starts = tf.range(1, count + 1)[:, None] - sizes  # of the pieces that end at each character
        pieces = _substrings(text, characters, tf.maximum(starts, 0), starts + sizes)
        ids = self._ids_of(pieces)
        scores = tf.where((ids < 0) & tf.equal(sizes, 1), self._unknown_score, self._scores_of(ids))

        def advance(end: tf.Tensor, best: tf.Tensor, choices: tf.TensorArray) -> tuple[Any, ...]:
            totals = best + scores[end]
            best = tf.ensure_shape(tf.concat([best[1:], tf.reduce_max(totals, keepdims=True)], 0), [longest])
            return end + 1, best, choices.write(end, tf.argmax(totals, output_type=tf.int32))

        first = 0, tf.one_hot(longest - 1, longest, 0.0, -np.inf), tf.TensorArray(tf.int32, count, element_shape=[])
        choices = tf.while_loop(lambda end, *_: end < count, advance, first)[2].stack()
        ends = _walk(count - 1, lambda end: end >= 0, tf.range(count) - (longest - choices))[::-1]
        return tf.gather(tf.gather(pieces, choices, batch_dims=1), ends)

    def _by_merging(self, text: tf.Tensor) -> tf.Tensor:
        """Join the first of the best pairs, for as long as any pair is a piece. A user's symbol joins nothing."""

        def pair_scores(pieces: tf.Tensor) -> tf.Tensor:
            is_own = tf.gather(self._is_own, self._ids_of(pieces) % len(self._is_own))
            scores = self._scores_of(self._ids_of(pieces[:-1] + pieces[1:]))
            return tf.where(is_own[:-1] | is_own[1:], -np.inf, scores)

        def merge(pieces: tf.Tensor, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            at = tf.argmax(scores, output_type=tf.int32)
            pieces = tf.concat([pieces[:at], [pieces[at] + pieces[at + 1]], pieces[at + 2 :]], 0)
            return pieces, pair_scores(pieces)

        pieces = self._own(text)
        return tf.while_loop(
            lambda _, scores: tf.reduce_any(scores > -np.inf),
            merge,
            (pieces, pair_scores(pieces)),
            shape_invariants=(tf.TensorShape([None]),) * 2,
        )[0]

    def _ids_of(self, pieces: tf.Tensor) -> tf.Tensor:
        """-1 for what is no piece."""
        return tf.cast(self._ids.lookup(pieces), tf.int32)

    def _scores_of(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._scores, ids % len(self._scores))


class _Replacements(tf.Module):
    """Cuts a text into parts, from the left, and replaces each. A part is the longest match, or else one character.

    A match among the `preferred` rules beats any among the others.
    """

    def __init__(self, rules: dict[str, str], preferred: dict[str, str]) -> None:
        super().__init__()
        joined = {"": ""} | rules | preferred
        self._longest = max(1, *map(len, joined))
        self._numbers = lookup_table({key: number for number, key in enumerate(joined)}, 0)
        self._values = np.array([value.encode() for value in joined.values()], object)
        self._ranks = np.array([len(key) + self._longest * (key in preferred) for key in joined])

    def __call__(self, text: tf.Tensor) -> tf.Tensor:
        characters = _characters(text)
        count, starts = tf.size(characters), tf.range(tf.size(characters))[:, None]
        ends = tf.minimum(starts + tf.range(1, self._longest + 1), count)
        numbers = self._numbers.lookup(_substrings(text, characters, starts, ends))
        best = tf.argmax(tf.gather(self._ranks, numbers), 1, tf.int32)
        number = tf.gather(numbers, best, batch_dims=1)
        parts = tf.where(number > 0, tf.gather(self._values, number), characters)
        return tf.gather(parts, _walk(0, lambda start: start < count, starts[:, 0] + best + 1))


def _characters(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_split(text[None], "UTF-8").values


def _substrings(text: tf.Tensor, characters: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """[characters, sizes]: those between the positions of characters `starts` and `ends`."""
    offsets = tf.pad(tf.cumsum(tf.strings.length(characters)), [[1, 0]])
    first, last = tf.gather(offsets, tf.broadcast_to(starts, tf.shape(ends))), tf.gather(offsets, ends)
    return tf.strings.substr(tf.fill(tf.shape(ends), text), first, last - first)


def _walk(start: Any, goes_on: Any, following: tf.Tensor) -> tf.Tensor:
    """The positions that are visited from `start`, where `following` has the next one for each."""

    def visit(at: tf.Tensor, visited: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        return following[at], visited.write(visited.size(), at)

    empty = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[])
    return tf.while_loop(lambda at, _: goes_on(at), visit, (start, empty))[1].stack()


def _model_of(vocabulary: SentencePieces) -> Any:
    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    return messages.ModelProto.FromString(vocabulary.sp.serialized_model_proto())


def _normalization_rules(charsmap: bytes) -> dict[str, str]:
    """Unpack a model's rules: the size of a double-array trie, that trie, and the replacements, each ended by 0."""
    if not charsmap:
        return {}
    size = int.from_bytes(charsmap[:4], "little")
    units, replacements = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64), charsmap[4 + size :]
    bases, letters = np.arange(len(units)) ^ (units >> 10 << (units >> 6 & 8)), units & 0x800000FF
    children: dict[int, list[int]] = {}
    for unit in np.flatnonzero((letters > 0) & (letters < 256)).tolist():
        children.setdefault(unit ^ int(letters[unit]), []).append(unit)

    @functools.cache
    def below(base: int, has_value: bool) -> list[tuple[bytes, int]]:
        found = [(b"", int(units[base]) & 0x7FFFFFFF)] if has_value else []
        for unit in children.get(base, ()):
            letter = bytes([letters[unit]])
            found += [(letter + rest, at) for rest, at in below(int(bases[unit]), bool(units[unit] >> 8 & 1))]
        return found

    rules = below(int(bases[0]), False)
    return {key.decode(): replacements[at : replacements.index(0, at)].decode() for key, at in rules}
