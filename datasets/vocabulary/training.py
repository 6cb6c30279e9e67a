"""Make a vocabulary from sentences."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from random import Random

from returnn_tf.base.errors import UserError
from returnn_tf.base.text import split_words
from returnn_tf.datasets.vocabulary.joining import SPACE_MARK

__all__ = ["MAX_SIZE", "SPECIAL_LABELS", "TrainingText", "character_labels", "train_sentence_pieces", "word_labels"]

SPECIAL_LABELS = "</s>", "<s>", "<unk>"
"""The first labels of each vocabulary. The end has the id 0, at which the decoders of layer dicts usually stop."""

MAX_SIZE = 1_000_000
_MAX_SENTENCES = 2_000_000
_MAX_WORD_LENGTH = 10_000  # SentencePiece ends the process at a word of 65,536 characters.
_WORDS_PER_SENTENCE = 200
_RESERVED = "\u2585"  # SentencePiece skips a sentence that holds it.


class TrainingText:
    """The counts of all words, and a seeded sample of the sentences, so that the text need not fit into memory."""

    def __init__(self) -> None:
        self.words: Counter[str] = Counter()
        self.sentences: list[str] = []
        self._num_sentences, self._random = 0, Random(0)

    def add(self, text: str) -> None:
        words = split_words(text)
        if "\0" in text:
            raise UserError("this is not text: it holds null characters.", "Save it as UTF-8.")
        if len(text) > _MAX_WORD_LENGTH and max(map(len, words), default=0) > _MAX_WORD_LENGTH:
            raise UserError(f"it has more than {_MAX_WORD_LENGTH:,} characters without a space.", "Split the line.")
        self.words.update(words)
        for start in range(0, len(words), _WORDS_PER_SENTENCE):
            sentence = " ".join(words[start : start + _WORDS_PER_SENTENCE])
            self._num_sentences += 1
            if len(self.sentences) < _MAX_SENTENCES:
                self.sentences.append(sentence)
            elif (slot := self._random.randrange(self._num_sentences)) < _MAX_SENTENCES:
                self.sentences[slot] = sentence

    def characters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for word, count in self.words.items():
            for character in word:
                counts[character] += count
        return counts


def character_labels(text: TrainingText, size: int | None) -> list[str]:
    """The special labels, the space and the characters, or with `size` the commonest of them."""
    return _commonest([*SPECIAL_LABELS, " "], text.characters(), size)


def word_labels(text: TrainingText, size: int | None, symbols: Sequence[str]) -> list[str]:
    """The special labels, the `symbols` and the words, or with `size` the commonest of them."""
    return _commonest([*SPECIAL_LABELS, *symbols], text.words, size)


def _commonest(fixed: list[str], counts: Counter[str], size: int | None) -> list[str]:
    others = sorted(counts.keys() - fixed, key=lambda label: (-counts[label], label))
    if size is not None:
        _check_size(size, len(fixed) + 1, "the special labels and one more")
        if size > len(fixed) + len(others):
            raise _too_large(size, len(fixed) + len(others))
        del others[size - len(fixed) :]
    return fixed + sorted(others)


def train_sentence_pieces(text: TrainingText, kind: str, size: int, symbols: Sequence[str]) -> bytes:
    """A "bpe" or "unigram" model with a piece for each character, which leaves the text as it is spelled."""
    try:
        import sentencepiece
    except ImportError as error:
        raise UserError("subwords need sentencepiece.", "pip install 'returnn-tf[text]'") from error
    characters = {*_characters_outside(text.words, symbols), SPACE_MARK} - {_RESERVED, *symbols}
    _check_size(size, len(characters) + len(SPECIAL_LABELS) + len(symbols), "each character and the special labels")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            # The characters come as a sentence too: the sample may lack some, and so may a text with "<unk>" in it.
            sentence_iterator=(each.replace(_RESERVED, " ") for each in [*text.sentences, *sorted(characters)]),
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**30,
            user_defined_symbols=list(symbols),
            eos_id=SPECIAL_LABELS.index("</s>"),
            bos_id=SPECIAL_LABELS.index("<s>"),
            unk_id=SPECIAL_LABELS.index("<unk>"),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"SentencePiece cannot train on this text: {error!s:.300}") from error
    if (reached := sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size()) < size:
        raise _too_large(size, reached)
    return model.getvalue()


def _characters_outside(words: Iterable[str], symbols: Sequence[str]) -> set[str]:
    text = " ".join(words)
    for symbol in sorted(symbols, key=len, reverse=True):
        text = text.replace(symbol, " ")
    return set(text) - {" "}


def _check_size(size: int, fewest: int, content: str) -> None:
    if size < fewest:
        raise UserError(f"{size} labels are too few: {content} take {fewest}.", f"Use --size {fewest} or more.")
    if size > MAX_SIZE:
        raise UserError(f"a vocabulary has at most {MAX_SIZE:,} labels, not {size:,}.")


def _too_large(size: int, most: int) -> UserError:
    return UserError(f"this text gives only {most} labels, not {size}.", f"Use --size {most} or less, or add text.")
