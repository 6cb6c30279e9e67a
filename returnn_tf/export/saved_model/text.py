"""Strings in and out: what a `Vocabulary` does, in stock ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from returnn_tf.base.log import log
from returnn_tf.base.text import SPACES
from returnn_tf.datasets.vocabulary import (
    BytePairEncoding,
    CharacterTargets,
    SentencePieces,
    Utf8ByteTargets,
    Vocabulary,
)
from returnn_tf.datasets.vocabulary.joining import CONTINUATION
from returnn_tf.engine.vocabularies import BLANK, as_text, is_merged
from returnn_tf.export.saved_model.bpe import Subwords, lookup_table
from returnn_tf.export.saved_model.sentence_pieces import PieceTokenizer
from returnn_tf.export.signatures.network import output_key
from returnn_tf.export.signatures.signature import Signature, Tensors
from returnn_tf.export.verification import Arrays
from returnn_tf.tensor import lengths_key

__all__ = ["Tokenizer", "spelt", "spelt_words", "text_signatures", "with_text"]


class Tokenizer(tf.Module):
    """`vocabulary.get_seq` for a batch of strings."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._kind = type(vocabulary)
        self._postfix = np.array(vocabulary.seq_postfix, np.int32)
        unknown = vocabulary.unknown_label_id
        self._ids = lookup_table(vocabulary.ids, -1 if unknown is None else unknown)
        self._subwords = Subwords(vocabulary) if isinstance(vocabulary, BytePairEncoding) else None
        self._pieces = PieceTokenizer(vocabulary) if isinstance(vocabulary, SentencePieces) else None

    @staticmethod
    def fits(vocabulary: Vocabulary) -> bool:
        """A subclass in a config is Python."""
        if type(vocabulary) is SentencePieces:
            return not vocabulary.is_random and PieceTokenizer.fits(vocabulary)
        is_known = type(vocabulary) in (Vocabulary, BytePairEncoding, CharacterTargets, Utf8ByteTargets)
        return is_known and not vocabulary.labels_have_spaces

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        if self._pieces:
            return self._pieces(texts)
        if self._kind is Utf8ByteTargets:
            pieces = tf.strings.bytes_split(texts)
            ids = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(pieces.values), tf.uint8), tf.int32)
        else:
            pieces = self._split(texts)
            ids = tf.cast(self._ids.lookup(pieces.values), tf.int32)
            message = ["the vocabulary has no unknown label, and lacks", tf.boolean_mask(pieces.values, ids < 0)]
            with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(ids >= 0), message)]):
                ids = tf.identity(ids)
        if not len(self._postfix):
            return pieces.with_values(ids)
        return tf.concat([pieces.with_values(ids), tf.tile(self._postfix[None], [tf.size(texts), 1])], axis=1)

    def _split(self, texts: tf.Tensor) -> tf.RaggedTensor:
        if self._kind is CharacterTargets:
            return tf.strings.unicode_split(texts, "UTF-8")
        words = tf.strings.split(texts)  # at the same spaces as `split_words`
        return self._subwords(words) if self._subwords else words


def spelt(vocabulary: Vocabulary, ids: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
    """`vocabulary.get_seq_labels` along the last axis or, without `lengths`, for each single label."""
    is_bytes = isinstance(vocabulary, Utf8ByteTargets)
    labels = np.array([label.encode("latin-1" if is_bytes else "utf-8") for label in vocabulary.labels], object)
    texts = tf.gather(labels, tf.cast(ids, tf.int32))
    if lengths is not None:
        width = tf.shape(ids)[-1]
        separators = tf.where(tf.range(width) > 0, vocabulary.separator * (not is_bytes), "")
        separated = tf.where(tf.sequence_mask(lengths, width), separators + texts, "")
        texts = tf.strings.reduce_join(separated, axis=-1)
    texts = _with_single_spaces(texts) if vocabulary.has_single_spaces else texts
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8") if is_bytes else texts


def spelt_words(vocabulary: Vocabulary, ids: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
    """Like `spelt`, for `vocabulary.get_seq_words`."""
    if not vocabulary.piece_spellings:
        return tf.strings.regex_replace(spelt(vocabulary, ids, lengths), CONTINUATION, "")
    texts = tf.gather(np.array(vocabulary.piece_spellings, object), tf.cast(ids, tf.int32))
    if lengths is not None:
        texts = tf.where(tf.sequence_mask(lengths, tf.shape(ids)[-1]), texts, "")
        texts = tf.strings.reduce_join(tf.reverse(texts, [-1]) if vocabulary.is_reversed else texts, axis=-1)
    return _with_single_spaces(tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8"))


def _with_single_spaces(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(texts, f"[{SPACES}]+", " "))


def _with_spellable_outputs(signature: Signature) -> Signature:
    """Without the vocabularies that make their texts by Python code of their own, as Hugging Face's tokenizers do."""
    known, spellable = (Vocabulary.get_seq_labels, Utf8ByteTargets.get_seq_labels), {}
    for name, vocabulary in signature.vocabularies.items():
        if type(vocabulary).get_seq_labels in known:
            spellable[name] = vocabulary
        else:
            log.warning("the output %r has ids only: stock ops cannot spell text as %s does.", name, vocabulary)
    return dataclasses.replace(signature, vocabularies=spellable)


def text_signatures(
    signatures: Mapping[str, Signature], vocabularies: Mapping[str, Vocabulary], merge_bpe: bool | None
) -> dict[str, Signature]:
    """A variant of each signature that takes or gives labels with a vocabulary."""
    templates = {key: each for signature in signatures.values() for key, each in signature.templates.items()}
    readers = {}
    for key, vocabulary in vocabularies.items():
        if key in templates and templates[key].shape == [None, None]:
            if Tokenizer.fits(vocabulary):
                readers[key] = vocabulary, Tokenizer(vocabulary)
            else:
                log.warning("the input %r takes ids only: stock ops cannot split text as %s does.", key, vocabulary)
    signatures = {name: _with_spellable_outputs(signature) for name, signature in signatures.items()}
    return {
        f"{name}_text": with_text(signature, readers, merge_bpe)
        for name, signature in signatures.items()
        if not signature.takes_pieces and (signature.vocabularies or readers.keys() & signature.inputs.keys())
    }


def _text_of(vocabulary: Vocabulary, ids: tf.Tensor, lengths: tf.Tensor | None, merge: bool | None) -> tf.Tensor:
    """`as_text`: a sequence that holds the blank, the label after the vocabulary's last, is spelt label by label."""
    ids = tf.cast(ids, tf.int32)
    spell = spelt_words if is_merged(vocabulary, merge) else spelt
    text = spell(vocabulary, tf.minimum(ids, vocabulary.num_labels - 1), lengths)
    names = tf.gather(np.array([label.encode() for label in (*vocabulary.labels, BLANK)], object), ids)
    is_blank = tf.equal(ids, vocabulary.num_labels)
    if lengths is None:
        return tf.where(is_blank, names, text)
    is_real = tf.sequence_mask(lengths, tf.shape(ids)[-1])
    separated = tf.where(is_real, tf.where(tf.range(tf.shape(ids)[-1]) > 0, " ", "") + names, "")
    return tf.where(tf.reduce_any(is_blank & is_real, -1), tf.strings.reduce_join(separated, axis=-1), text)


def with_text(
    signature: Signature, readers: Mapping[str, tuple[Vocabulary, Tokenizer]], merge: bool | None
) -> Signature:
    """`signature` with a string for each data key in `readers`, and with the text of each output of labels.

    `merge` is `search_output_merge_bpe`, if that is set.
    """
    readers = {key: reader for key, reader in readers.items() if key in signature.inputs}
    inputs = {name: spec for name, spec in signature.inputs.items() if name not in map(lengths_key, readers)}

    def function(given: Tensors) -> Tensors:
        batch = dict(given)
        for key, (_, tokenizer) in readers.items():
            ids = tokenizer(given[key])
            batch[key] = tf.cast(ids.to_tensor(), signature.inputs[key].dtype)
            batch[lengths_key(key)] = tf.cast(ids.row_lengths(), tf.int32)
        outputs = dict(signature.function(batch))
        for name, vocabulary in signature.vocabularies.items():
            outputs[output_key(name, "text")] = _text_of(
                vocabulary, outputs[name], outputs.get(lengths_key(name)), merge
            )
        return outputs

    def reference(given: Arrays) -> Arrays:
        batch = dict(given)
        for key, (vocabulary, _) in readers.items():
            rows = [vocabulary.get_seq(text.decode()) for text in given[key]]
            batch[lengths_key(key)] = lengths = np.array([len(row) for row in rows], np.int32)
            padded = [row + [0] * (lengths.max() - len(row)) for row in rows]
            batch[key] = np.array(padded, signature.inputs[key].dtype.name)
        assert signature.reference
        outputs = signature.reference(batch)
        for name, vocabulary in signature.vocabularies.items():
            outputs[output_key(name, "text")] = _texts(
                vocabulary, outputs[name], outputs.get(lengths_key(name)), is_merged(vocabulary, merge)
            )
        return outputs

    def example(batch: Arrays) -> Arrays:
        given = signature.example(batch)
        for key, (vocabulary, _) in readers.items():
            lengths = np.maximum(given.pop(lengths_key(key)) - len(vocabulary.seq_postfix), 0)
            given[key] = _texts(
                vocabulary, given[key], lengths, isinstance(vocabulary, BytePairEncoding | SentencePieces)
            )
        return given

    return dataclasses.replace(
        signature,
        inputs=inputs | dict.fromkeys(readers, tf.TensorSpec([None], tf.string)),
        function=function,
        reference=reference,
        example=example,
        resources=[*signature.resources, *(tokenizer for _, tokenizer in readers.values())],
    )


def _texts(vocabulary: Vocabulary, ids: np.ndarray, lengths: np.ndarray | None, in_words: bool) -> np.ndarray:
    if lengths is None:
        ids, lengths = ids[..., None], np.ones(ids.shape, int)
    texts = np.empty(lengths.shape, object)
    for index, length in np.ndenumerate(lengths):
        texts[index] = as_text(vocabulary, ids[index][:length], in_words).encode()
    return texts
