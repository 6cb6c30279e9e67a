"""From a text as a search or a person wrote it to the words that are compared."""

from __future__ import annotations

import sys
import unicodedata

from returnn_tf.base.log import log
from returnn_tf.base.text import split_words, trim
from returnn_tf.datasets.vocabulary.joining import SPACE_MARK, join_bpe, join_sentence_pieces, spell_piece

__all__ = ["as_words", "normalized"]

_APOSTROPHES = "'\u2019"


def as_words(texts: list[str], name: str) -> list[list[str]]:
    """The words of each text, without an end label. The texts together tell which kind of subwords they have."""
    if 2 * sum(SPACE_MARK in text for text in texts) >= max(sum(map(bool, texts)), 1):
        log.info("The %s are SentencePiece's pieces, which are joined into words.", name)
        texts = [join_sentence_pieces(map(spell_piece, split_words(text))) for text in texts]
    elif any(word.endswith("@@") and word != "@@" for text in texts if "@@" in text for word in split_words(text)):
        log.info("The %s have pieces that end in @@, which are joined into words.", name)
        texts = [join_bpe(" ".join(_words(text))) for text in texts]
    return list(map(_words, texts))


def _words(text: str) -> list[str]:
    """A vocabulary of characters puts no space before the end label."""
    return list(map(sys.intern, split_words(trim(text).removesuffix("</s>"))))


def normalized(words: list[str], *, ignore_case: bool, ignore_punctuation: bool) -> list[str]:
    """The words in Unicode's composed form, so that an accent counts alike however it is encoded."""
    text = " ".join(words)
    text = unicodedata.normalize("NFC", text.casefold() if ignore_case else text)
    return split_words(_without_punctuation(text) if ignore_punctuation else text)


def _without_punctuation(text: str) -> str:
    """A mark becomes a space, but for an apostrophe between letters, and a point or comma between digits."""
    characters = list(text)
    for index, character in enumerate(text):
        if unicodedata.category(character).startswith("P"):
            around = text[index - 1 : index + 2 : 2] if 0 < index < len(text) - 1 else ""
            if character in _APOSTROPHES and around.isalpha():
                characters[index] = "'"
            elif not (character in ".," and around.isdigit()):
                characters[index] = " "
    return "".join(characters)
