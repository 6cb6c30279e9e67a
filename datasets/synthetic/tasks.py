"""Toy tasks that test a model's memory. The order of the random draws is part of each definition."""

from __future__ import annotations

import string
from typing import Any, ClassVar

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.synthetic.generating import GeneratingDataset

__all__ = [
    "CopyTaskDataset",
    "Task12AXDataset",
    "TaskEpisodicCopyDataset",
    "TaskNumberBaseConvertDataset",
    "TaskVariableAssignmentDataset",
    "TaskXmlModelingDataset",
]

_LETTERS = "abcdefgh"
_DIGITS = string.digits + string.ascii_lowercase


class _CharacterTask(GeneratingDataset):
    """One-hot characters in, and a character out for each."""

    inputs: ClassVar[str]
    outputs: ClassVar[str]

    def __init__(self, **options: Any) -> None:
        super().__init__(len(self.inputs), len(self.outputs), **options)

    def _question_and_answer(self) -> tuple[str, str]:
        raise NotImplementedError

    def generate_seq(self, seq_idx: int) -> DatasetSeq:
        question, answer = self._question_and_answer()
        one_hot = np.eye(len(self.inputs), dtype=np.float32)[list(map(self.inputs.index, question))]
        return DatasetSeq(seq_idx, one_hot, np.array(list(map(self.outputs.index, answer)), np.int32))

    def _pick(self, choices: str | list[str]) -> str:
        return choices[self.random.randint(len(choices))]

    def _word(self, alphabet: str, shortest: int, longest: int) -> str:
        return "".join(self._pick(alphabet) for _ in range(self.random.randint(shortest, longest + 1)))


class Task12AXDataset(_CharacterTask):
    """Answer R to an X after A if the last digit of 1 and 2 was 1, and to a Y after B if it was 2; otherwise L."""

    inputs, outputs = "123ABCXYZ", "LR"

    def _question_and_answer(self) -> tuple[str, str]:
        length, chance = self.random.randint(10, 100), self.random.random_sample
        text = self._pick(["", "1", "2"])
        while len(text) < length:
            text += self._pick("12") if chance() < 0.5 else ""
            text += self._pick(["AX", "BY"]) if chance() < 0.9 else ""
            while chance() < 0.5:
                text += self._pick(self.inputs)
        answer = digit = cue = ""
        for character in text[:length]:
            answer += "R" if digit + cue + character in ("1AX", "2BY") else "L"
            digit = character if character in "12" else digit
            cue = character if character in "AB" else "" if character in "XY" else cue
        return text[:length], answer


class TaskEpisodicCopyDataset(_CharacterTask):
    """Repeat some digits after a long pause, once dots begin."""

    inputs = outputs = " .01234567"

    def _question_and_answer(self) -> tuple[str, str]:
        digits = self._word("01234567", 1, 9)
        prompt = digits + " " * self.random.randint(1, 100) + "."
        return prompt + "." * (len(digits) + 1), " " * len(prompt) + digits + "."


class TaskXmlModelingDataset(_CharacterTask):
    """Predict the next character of nested tags wherever it is certain."""

    inputs = outputs = " <>/" + _LETTERS

    def __init__(self, limit_stack_depth: int = 4, **options: Any) -> None:
        super().__init__(**options)
        self.limit_stack_depth = limit_stack_depth

    def _question_and_answer(self) -> tuple[str, str]:
        text, answer = " ", "<"
        open_tags: list[str] = []
        while open_tags or text == " " or self.random.rand() <= 0.2:
            if not open_tags or (len(open_tags) < self.limit_stack_depth and self.random.rand() > 0.6):
                open_tags.append(tag := self._word(_LETTERS, 1, 9))
                text, answer = f"{text}<{tag}>", f"{answer} {' ' * len(tag)}<"
            else:
                tag = open_tags.pop()
                text, answer = f"{text}</{tag}>", f"{answer} {tag}><"
        return text, answer


class TaskVariableAssignmentDataset(_CharacterTask):
    """After some "S(name,value)", answer a "Q(name)"."""

    inputs = outputs = " ,.SQ()" + _LETTERS

    def _question_and_answer(self) -> tuple[str, str]:
        values: dict[str, str] = {}
        count = self.random.randint(1, 5)
        while len(values) < count:
            values[self._word(_LETTERS, 2, 4)] = self._pick(_LETTERS)
        asked = self._pick(list(values))
        prompt = "".join(f"S({name},{value})," for name, value in values.items()) + f"Q({asked}"
        return f"{prompt}){values[asked]}.", f"{' ' * len(prompt)}{values[asked]}. "


class TaskNumberBaseConvertDataset(GeneratingDataset):
    """Write a number in another base."""

    def __init__(
        self,
        input_base: int = 8,
        output_base: int = 2,
        min_input_seq_len: int = 1,
        max_input_seq_len: int = 8,
        **options: Any,
    ) -> None:
        if not all(2 <= base <= len(_DIGITS) for base in (input_base, output_base)):
            raise UserError(f"the bases must be from 2 to {len(_DIGITS)}, not {input_base} and {output_base}.")
        super().__init__(input_base, {"data": (input_base, 1), "classes": (output_base, 1)}, **options)
        self.labels = {"data": list(_DIGITS[:input_base]), "classes": list(_DIGITS[:output_base])}
        self._bases, self._length_range = (input_base, output_base), (min_input_seq_len, max_input_seq_len)

    def generate_seq(self, seq_idx: int) -> DatasetSeq:
        input_base, output_base = self._bases
        digits = _random_labels(self.random, input_base, *self._length_range)
        number = int("".join(_DIGITS[digit] for digit in digits), input_base)
        converted = [int(digit, output_base) for digit in np.base_repr(number, output_base)]
        return DatasetSeq(seq_idx, digits, np.array(converted, np.int32))


class CopyTaskDataset(GeneratingDataset):
    """Repeat random labels. The limits on their number grow with the epoch by the two factors."""

    def __init__(
        self,
        nsymbols: int,
        minlen: int = 0,
        maxlen: int = 0,
        minlen_epoch_factor: float = 0,
        maxlen_epoch_factor: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(nsymbols, dict.fromkeys(["data", "classes"], (nsymbols, 1)), **options)
        self._limits = (minlen, minlen_epoch_factor), (maxlen, maxlen_epoch_factor)

    def generate_seq(self, seq_idx: int) -> DatasetSeq:
        shortest, longest = (int(limit + factor * (self.epoch or 1)) for limit, factor in self._limits)
        labels = _random_labels(self.random, self.num_inputs, shortest, longest)
        return DatasetSeq(seq_idx, labels, labels)


def _random_labels(random: np.random.RandomState, num_labels: int, shortest: int, longest: int) -> np.ndarray:
    if not 0 < shortest <= longest:
        raise UserError(f"sequences cannot be from {shortest} to {longest} labels long.", "Lengths start at 1.")
    return random.randint(num_labels, size=random.randint(shortest, longest + 1)).astype(np.int32)
