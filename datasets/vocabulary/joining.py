"""From subwords back to words, by the marks in the labels: "@@" behind a piece, or SentencePiece's "▁" for a space."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from returnn_tf.base.text import split_words

__all__ = ["CONTINUATION", "SPACE_MARK", "are_sentence_pieces", "join_bpe", "join_sentence_pieces", "spell_piece"]

CONTINUATION = "@@( |$)"
"""A pattern for what `join_bpe` removes."""
SPACE_MARK = "▁"

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_CONTROL_PIECES = "<s>", "</s>", "<pad>"


def join_bpe(text: str) -> str:
    """Turns "lo@@ w" into "low"."""
    return re.sub(CONTINUATION, "", text)


def spell_piece(piece: str) -> bytes:
    """What a label of SentencePiece adds to the text. "<0xC3>" is one byte of a character that has no piece."""
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return b"" if piece in _CONTROL_PIECES else piece.replace(SPACE_MARK, " ").encode()


def join_sentence_pieces(spellings: Iterable[bytes]) -> str:
    """The words, with one space between them. A model may emit bytes that are not UTF-8; they show as U+FFFD."""
    return " ".join(split_words(b"".join(spellings).decode(errors="replace")))


def are_sentence_pieces(labels: Sequence[str]) -> bool:
    """Whether a bare list of labels, as in an HDF file, is that of SentencePiece, not words with a stray "▁"."""
    pieces = [label for label in labels if not _BYTE_PIECE.fullmatch(label)]
    if 10 * sum(SPACE_MARK in piece for piece in pieces) > len(pieces):
        return True
    return SPACE_MARK in pieces and 2 * sum(len(piece) == 1 for piece in pieces) >= len(pieces)
