"""How the labels of a vocabulary spell words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from returnn_tf.base.errors import UserError
from returnn_tf.base.text import SPACES

if TYPE_CHECKING:
    from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["SEPARATORS", "Spelling"]

SEPARATORS = " ", "|", "<space>"
"""The labels that may stand between words."""
_TO_SPACE = bytes.maketrans(SPACES.encode(), b" " * len(SPACES))


class Spelling:
    """What each label adds to a text, in which a space ends a word.

    Attributes:
        of_labels: The bytes of each label.
        separator: Among letters or phonemes, the label that stands between words.
        has_letters: Whether the labels are letters with a separator.
        lacks_spaces: Whether they are characters without one, as in Chinese. Each then counts as a word.
        gives_words: Whether the vocabulary's own text of some labels shows the words that they spell.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.is_reversed:
            raise UserError("words cannot be searched with a vocabulary that reverses its labels.")
        labels, is_bytes = vocabulary.labels, vocabulary.unit == "bytes"
        are_letters = 2 * sum(len(label) == 1 for label in labels) > len(labels) and not vocabulary.has_subwords
        are_letters |= vocabulary.unit == "characters" and not vocabulary.has_subwords
        marks = [label for label in SEPARATORS if label in vocabulary.ids and not vocabulary.has_subwords]
        self.separator = vocabulary.ids[marks[0]] if marks else None
        self.has_letters = are_letters and bool(marks)
        has_whole_words = not (self.has_letters or vocabulary.has_subwords)
        self.lacks_spaces = has_whole_words and not vocabulary.separator
        if vocabulary.piece_spellings:
            spelt = vocabulary.piece_spellings
        elif self.has_letters:
            encoding = "latin-1" if is_bytes else "utf-8"
            spelt = [(" " if label == marks[0] else label).encode(encoding) for label in labels]
        elif hasattr(vocabulary, "tokenizer"):
            raise UserError("of Hugging Face's tokenizers, only those of letters and SentencePiece can spell words.")
        else:
            spelt = [(label[:-2] if label[1:].endswith("@@") else label + " ").encode() for label in labels]
        self.of_labels = [each.translate(_TO_SPACE) for each in spelt]
        is_joined = not vocabulary.separator or is_bytes
        shows_words = is_joined and marks[0] == " " if self.has_letters else not is_joined
        self.gives_words = shows_words or bool(vocabulary.piece_spellings) or hasattr(vocabulary, "tokenizer")
        plain = b" ".join(each for each in self.of_labels if not each.startswith((b"<", b"["))).decode(errors="ignore")
        self._in_own_case = str.upper if plain.isupper() else str.lower if plain.islower() else str
        self._are_words = has_whole_words and not self.lacks_spaces
        self._words, self._characters = set(labels), set(b"".join(self.of_labels).decode(errors="ignore"))
        self._spells_all = is_bytes or "<0xC3>" in vocabulary.ids

    def of(self, word: str) -> str | None:
        """`word` in the letter case of the labels, if they have only one. None if they cannot spell it."""
        if self._are_words:
            return next((each for each in (word, self._in_own_case(word)) if each in self._words), None)
        spelt = self._in_own_case(word)
        return spelt if self._spells_all or self._characters.issuperset(spelt) else None
