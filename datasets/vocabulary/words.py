"""Vocabularies of whole words, characters and bytes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.registry import Registry, check_options
from returnn_tf.base.text import split_words
from returnn_tf.datasets.core.options import constructor_options
from returnn_tf.datasets.vocabulary.files import number_labels, read_labels, read_special_symbols
from returnn_tf.datasets.vocabulary.joining import are_sentence_pieces, join_bpe, join_sentence_pieces, spell_piece

__all__ = ["CharacterTargets", "Utf8ByteTargets", "Vocabulary", "as_vocabulary"]

_Label = str | int | None
_BYTES = [chr(byte) for byte in range(256)]
_NOT_GIVEN: Any = object()


class Vocabulary:
    """Maps the words of a text to label ids, and back. `labels` is the label of each id, and `ids` the reverse.

    A special label is given as a label or as an id.

    Args:
        vocab_file: A file with one label on each line, perhaps beside a count or an id, or with a Python dict of label
            to id. That dict may also be a pickle (`.pkl`).
        labels: In place of the file, a list of the labels or a function that returns one.
        unknown_label: What words outside the vocabulary become, by default "UNK". With None they are an error.
        bos_label: The label that begins a sequence.
        eos_label: The label that ends a sequence.
        pad_label: The label of padding.
        control_symbols: Further special labels by name, whose ids go to `control_symbol_ids`.
        user_defined_symbols: Likewise, for `user_defined_symbol_ids`.
        num_labels: If given, it is checked.
        seq_postfix: The ids that `get_seq` appends to each text.
        special_symbols_via_file: A file with a Python dict of the options that name special labels.
        single_whitespace_split: Whether labels may contain spaces.

    Example:
        >>> from returnn_tf.datasets import Vocabulary
        >>> vocab = Vocabulary(labels=["<unk>", "the", "cat"], unknown_label="<unk>")
        >>> vocab.get_seq("the cat sat")
        [1, 2, 0]
        >>> vocab.get_seq_labels([1, 2])
        'the cat'
    """

    separator = " "
    unit = "words"
    is_random = False
    """Whether `get_seq` samples how it splits a text."""
    has_single_spaces = False
    """Whether the text of some labels has one space between words, and none at its ends, whatever they spell."""
    is_reversed = False
    """Whether `get_seq` gives the labels from the last to the first."""
    _subclasses: ClassVar[Registry[type[Vocabulary]]] = Registry("vocabulary class")

    def __init_subclass__(cls) -> None:
        cls._subclasses[cls.__name__] = cls

    def __init__(
        self,
        vocab_file: PathLike | None = None,
        *,
        labels: Sequence[str] | Callable[[], Sequence[str]] | None = None,
        unknown_label: _Label = _NOT_GIVEN,
        bos_label: _Label = None,
        eos_label: _Label = None,
        pad_label: _Label = None,
        control_symbols: Mapping[str, str | int] | None = None,
        user_defined_symbols: Mapping[str, str | int] | None = None,
        num_labels: int | None = None,
        seq_postfix: Sequence[int] | None = None,
        special_symbols_via_file: PathLike | None = None,
        single_whitespace_split: bool = False,
    ) -> None:
        self.vocab_file = vocab_file
        self._where = f"file {str(vocab_file)!r}" if labels is None and vocab_file else "vocabulary"
        with located(self._where):
            if labels is not None:
                self.labels, self.ids = number_labels(labels() if callable(labels) else labels)
            elif vocab_file:
                self.labels, self.ids = read_labels(vocab_file, single_whitespace_split)
            else:
                raise UserError("the option 'vocab_file' is missing.", "Give it, or a list as 'labels'.")
            self.num_labels = len(self.labels)
            if num_labels not in (None, self.num_labels):
                raise UserError(f"it has {self.num_labels} labels, but 'num_labels' is {num_labels}.")
            filed = read_special_symbols(special_symbols_via_file) if special_symbols_via_file else {}
            if unknown_label is _NOT_GIVEN:
                unknown_label = filed.get("unknown_label", "UNK")
            self.unknown_label_id = self._special_id("unknown_label", unknown_label)
            self.unknown_label = None if self.unknown_label_id is None else self.labels[self.unknown_label_id]
            given = {"bos_label": bos_label, "eos_label": eos_label, "pad_label": pad_label}
            self.bos_label_id, self.eos_label_id, self.pad_label_id = (
                self._special_id(option, filed.get(option) if label is None else label)
                for option, label in given.items()
            )
            self.control_symbol_ids = self._special_ids(filed.get("control_symbols"), control_symbols)
            self.user_defined_symbol_ids = self._special_ids(filed.get("user_defined_symbols"), user_defined_symbols)
            self.seq_postfix = list(seq_postfix or ())
            self.labels_have_spaces = single_whitespace_split

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.num_labels} labels>"

    @classmethod
    def create_vocab(cls, **opts: Any) -> Vocabulary:
        """The vocabulary that a config's dict describes; "class" may name a subclass, and "bpe_file" implies one."""
        name = opts.pop("class", "BytePairEncoding" if "bpe_file" in opts and cls is Vocabulary else None)
        vocab_class = cls if name is None else Vocabulary if name == "Vocabulary" else cls._subclasses[name]
        with located("vocabulary"):
            check_options(opts, constructor_options(vocab_class))
        return vocab_class(**opts)

    @staticmethod
    def create_vocab_from_labels(labels: Sequence[str], **opts: Any) -> Vocabulary:
        """A vocabulary of words, or of characters if the labels show that.

        They do if they are fewer than 1000 of one character each, or if one is the space and only the likes of "<unk>"
        are longer.
        """
        if list(labels[:257]) == _BYTES:
            return Utf8ByteTargets(**opts)
        longer = [label for label in labels if len(label) != 1]
        has_only_special = all(label.startswith("<") and label.endswith(">") for label in longer)
        is_characters = has_only_special if " " in labels else len(labels) < 1000 and not longer
        opts.setdefault("unknown_label", None)
        return (CharacterTargets if is_characters else Vocabulary)(labels=labels, **opts)

    def _special_id(self, option: str, label: _Label) -> int | None:
        if label is None or label == -1:
            return None
        if isinstance(label, str) and label in self.ids:
            return self.ids[label]
        if isinstance(label, int) and self.is_id_valid(label):
            return label
        raise UserError(
            f"its {self.num_labels} labels do not include the {option} {label!r}.",
            f"Set {option!r} to one of the labels, or to None.",
        )

    def _special_ids(self, *sources: Mapping[str, str | int] | None) -> dict[str, int | None]:
        return {name: self._special_id(name, label) for symbols in sources for name, label in (symbols or {}).items()}

    def set_random_seed(self, seed: int) -> None:
        """For a vocabulary that samples. Datasets call this in each epoch and, if it `is_random`, for each text."""

    def is_id_valid(self, idx: int) -> bool:
        """Whether a label has the id `idx`."""
        return 0 <= idx < self.num_labels

    def label_to_id(self, label: str, default: Any = KeyError) -> int:
        """Like a dict look-up: a miss gives `default`, or without one raises KeyError."""
        return self.ids[label] if default is KeyError else self.ids.get(label, default)

    def id_to_label(self, idx: int, default: Any = KeyError) -> str:
        """Like a dict look-up: a miss gives `default`, or without one raises KeyError."""
        if self.is_id_valid(idx):
            return self.labels[idx]
        if default is KeyError:
            raise KeyError(idx)
        return default

    def get_seq(self, sentence: str) -> list[int]:
        """The ids of a text, followed by `seq_postfix`."""
        return self.get_seq_indices(self.split(sentence)) + self.seq_postfix

    def split(self, sentence: str) -> Sequence[str]:
        """The labels that a text consists of, known or not."""
        return self._phrases(sentence) if self.labels_have_spaces else split_words(sentence)

    def words(self, sentence: str) -> Sequence[str]:
        """The words of a text, before any is cut into smaller labels. A label with spaces is one word."""
        return Vocabulary.split(self, sentence)

    def _phrases(self, sentence: str) -> list[str]:
        """Of the labels that fit at a place, the one with the lowest id is taken."""
        parts, labels, start = sentence.split(" "), [], 0
        while start < len(parts):
            sizes = self._phrase_sizes.get(parts[start], ())
            phrases = [phrase for size in sizes if (phrase := " ".join(parts[start : start + size])) in self.ids]
            if phrases := [phrase for phrase in phrases if phrase]:
                labels.append(min(phrases, key=self.ids.__getitem__))
                start += labels[-1].count(" ") + 1
            else:
                labels += split_words(parts[start])
                start += 1
        return labels

    @cached_property
    def _phrase_sizes(self) -> dict[str, set[int]]:
        """For each first word of a label with spaces, the numbers of words that labels with this beginning have."""
        sizes: dict[str, set[int]] = {}
        for label in self.ids:
            if " " in label:
                sizes.setdefault(label.partition(" ")[0], {1}).add(label.count(" ") + 1)
        return sizes

    def get_seq_indices(self, seq: Iterable[str]) -> list[int]:
        """The id of each label in `seq`."""
        if self.unknown_label_id is not None:
            return list(map(self.ids.get, seq, itertools.repeat(self.unknown_label_id)))
        try:
            return [self.ids[label] for label in seq]
        except KeyError as error:
            with located(self._where):
                raise unknown("label", error.args[0], self.ids) from None

    def get_seq_labels(self, seq: ArrayLike) -> str:
        """The labels of the ids in `seq`, joined into a text."""
        text = self.separator.join(self._labels_of(np.asarray(seq)))
        return " ".join(split_words(text)) if self.has_single_spaces else text

    def get_seq_words(self, seq: ArrayLike) -> str:
        """Like `get_seq_labels`, with subwords joined into words."""
        if not self.piece_spellings:
            return join_bpe(self.get_seq_labels(seq))
        ids = self._checked(np.asarray(seq))
        return join_sentence_pieces(map(self.piece_spellings.__getitem__, ids[::-1] if self.is_reversed else ids))

    @cached_property
    def piece_spellings(self) -> list[bytes] | None:
        """If the labels are those of SentencePiece, what each adds to a text."""
        return list(map(spell_piece, self.labels)) if are_sentence_pieces(self.labels) else None

    @cached_property
    def has_subwords(self) -> bool:
        """Whether some labels are pieces of words, by the marks of BPE or SentencePiece."""
        return bool(self.piece_spellings) or any(label.endswith("@@") and label != "@@" for label in self.labels)

    def serialize_labels(self, data: ArrayLike) -> str:
        """Ids as text. More than one axis reads "[a,b],[c,d]"."""
        ids = np.atleast_1d(data)
        return self.get_seq_labels(ids) if ids.ndim == 1 else self._nested(ids)

    def _nested(self, ids: np.ndarray) -> str:
        return ",".join(self._labels_of(ids) if ids.ndim == 1 else (f"[{self._nested(row)}]" for row in ids))

    def _labels_of(self, ids: np.ndarray) -> list[str]:
        return list(map(self.labels.__getitem__, self._checked(ids)))

    def _checked(self, ids: np.ndarray) -> list[int]:
        if len(outside := ids[(ids < 0) | (ids >= self.num_labels)]):
            raise UserError(f"no label has the id {outside[0]}; there are {self.num_labels}.", where=self._where)
        return ids.tolist()


class CharacterTargets(Vocabulary):
    """A vocabulary in which each character of a text is a label, spaces too.

    Args:
        vocab_file: As for `Vocabulary`.
        unknown_label: What other characters become. With None they are an error.
        **options: Those of `Vocabulary`, such as `labels`.

    Example:
        >>> from returnn_tf.datasets import CharacterTargets
        >>> CharacterTargets(labels=["@", " ", "a", "b"]).get_seq("ab c")
        [2, 3, 1, 0]
    """

    separator = ""
    unit = "characters"

    def __init__(self, vocab_file: PathLike | None = None, *, unknown_label: _Label = "@", **options: Any) -> None:
        super().__init__(vocab_file, unknown_label=unknown_label, **options)

    def split(self, sentence: str) -> Sequence[str]:
        return sentence


class Utf8ByteTargets(Vocabulary):
    """Each of the 256 bytes is a label."""

    unit = "bytes"

    def __init__(self, **options: Any) -> None:
        options.setdefault("unknown_label", None)
        super().__init__(labels=_BYTES, **options)

    def get_seq(self, sentence: str) -> list[int]:
        return [*sentence.encode(), *self.seq_postfix]

    def get_seq_labels(self, seq: ArrayLike) -> str:
        """A model may emit bytes that are not UTF-8. They show as U+FFFD."""
        return "".join(self._labels_of(np.asarray(seq))).encode("latin-1").decode(errors="replace")


def as_vocabulary(option: object) -> Vocabulary:
    """What a dataset's option gives: a `Vocabulary`, or a dict that describes one."""
    if isinstance(option, Mapping):
        return Vocabulary.create_vocab(**option)
    if not isinstance(option, Vocabulary):
        raise UserError(f"expected a vocabulary, not {option!r:.60}.", "For example: {'vocab_file': 'words.txt'}")
    return option
