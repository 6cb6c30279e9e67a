"""Text generation with an imported Llama model. The config does the work; here is its tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from returnn_tf.base.errors import UserError
from returnn_tf.pretrained.llama import end_tokens
from returnn_tf.pretrained.tokenizer import PretrainedTokenizer
from returnn_tf.recipes.catalogue import Experiment

__all__ = ["Text", "run"]


class Text:
    """From text to the tokens of the model in `folder`, and back."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer, self.end_token = PretrainedTokenizer(folder), end_tokens(folder)[0]

    def encode(self, text: str) -> list[int]:
        if not (tokens := self._tokenizer.get_seq(text)):
            raise UserError("the prompt is empty.")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.get_seq_labels(tokens)


def run(experiment: Experiment) -> None:
    experiment.run()
