"""Whisper's tokenizer, and the special tokens that tell its decoder what to do."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError
from returnn_tf.datasets import Vocabulary
from returnn_tf.pretrained.tokenizer import PretrainedTokenizer

__all__ = ["SECONDS_PER_TIMESTAMP", "SpecialTokens", "WhisperTokenizer"]

SECONDS_PER_TIMESTAMP = 0.02

_BYTE_OF = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))
"""In tokenizer.json a byte is its character in Latin-1. Those that do not print take the code points from 256 on."""


@dataclasses.dataclass(frozen=True)
class SpecialTokens:
    """Their ids. All below `end` are text, and all above `no_timestamps` are time stamps."""

    end: int
    start: int
    previous: int
    """Stands before a prompt, which the model takes for the text of the window before."""
    no_timestamps: int
    languages: Mapping[str, int]
    """By their codes. A model for English only has none, and no tasks."""
    tasks: Mapping[str, int]

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def seconds(self, timestamp: int) -> float:
        return (timestamp - self.first_timestamp) * SECONDS_PER_TIMESTAMP


class WhisperTokenizer(PretrainedTokenizer):
    """Turns transcripts into tokens as the model writes them: after a space, and without start and end tokens.

    Args:
        folder: Has the file tokenizer.json.
        size: The number of the model's labels.
        is_multilingual: Whether the model reads tokens for the language and the task.
    """

    def __init__(self, folder: Path, size: int, *, is_multilingual: bool) -> None:
        super().__init__(folder, size)
        if self.num_labels != size:
            raise UserError(f"tokenizer.json has {self.num_labels} tokens, but the model has {size}.")
        names = "endoftext", "startoftranscript", "startofprev", "notimestamps", "translate", "transcribe"
        if missing := [name for name in names if f"<|{name}|>" not in self.ids]:
            raise UserError(f"tokenizer.json lacks the token <|{missing[0]}|>.")
        end, start, previous, no_timestamps, translate, transcribe = (self.ids[f"<|{name}|>"] for name in names)
        languages = {self.labels[token].strip("<|>"): token for token in range(start + 1, translate)}
        tasks = {"transcribe": transcribe, "translate": translate}
        self.special = SpecialTokens(
            end, start, previous, no_timestamps, languages if is_multilingual else {}, tasks if is_multilingual else {}
        )

    def get_seq(self, sentence: str) -> list[int]:
        """Special tokens may be written out, as in "<|startoftranscript|><|en|><|transcribe|><|notimestamps|> Hi"."""
        sentence = sentence.strip()
        return self._encoded(sentence if sentence.startswith("<|") or not sentence else f" {sentence}")

    def text_tokens(self, text: str) -> list[int]:
        """The tokens of `text` as it stands. What looks like a special token is text too."""
        return [token for part in re.split(r"(?<=<)(?=\|)", text) for token in self._encoded(part)]

    # Exports spell a text from `piece_spellings`, as these do.
    get_seq_labels, get_seq_words = Vocabulary.get_seq_labels, Vocabulary.get_seq_words

    @functools.cached_property
    def piece_spellings(self) -> list[bytes]:
        """The bytes of each token. Of the special ones, only time stamps show."""
        special, times = self.special, range(self.special.first_timestamp, self.num_labels)
        texts = [label.translate(_BYTE_OF).encode("latin-1", "replace") for label in self.labels[: special.end]]
        stamps = [f"<|{special.seconds(token):.2f}|>".encode() for token in times]
        return texts + [b""] * (special.first_timestamp - special.end) + stamps

    def text(self, seq: ArrayLike) -> str:
        """What the text tokens spell, with any space at its start."""
        return self._tokenizer.decode([token for token in np.asarray(seq, int).tolist() if token < self.special.end])

    def _encoded(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
