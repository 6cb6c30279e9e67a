"""A pretrained model's tokenizer.json as a vocabulary."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import read_text
from returnn_tf.datasets import Vocabulary
from returnn_tf.pretrained.hub import INSTALL_HINT

__all__ = ["PretrainedTokenizer"]


class PretrainedTokenizer(Vocabulary):
    """The tokenizer in `folder`. It needs only the package `tokenizers`, which starts far faster than `transformers`.

    Args:
        folder: Has the file tokenizer.json.
        size: The number of the model's labels, which may be more than the tokenizer has.
    """

    unit = "subwords"

    def __init__(self, folder: Path, size: int = 0) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise UserError("its tokenizer needs the package tokenizers.", INSTALL_HINT) from error
        content = read_text(path := folder / "tokenizer.json")
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(content)
            # From version 1 of the package on, only a compiled tokenizer encodes.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # It raises nothing more specific.
            raise UserError(f"this is no tokenizer: {error}.", where=f"file {str(path)!r}") from error
        tokens = _tokens(json.loads(content))
        count = max(size, max(tokens, default=0) + 1)
        super().__init__(labels=[tokens.get(idx, f"<unused-{idx}>") for idx in range(count)], unknown_label=None)

    def get_seq(self, sentence: str) -> list[int]:
        return self._tokenizer.encode(sentence).ids

    def get_seq_labels(self, seq: ArrayLike) -> str:
        """The text, without special labels."""
        return self._tokenizer.decode(np.asarray(seq, int).tolist())

    def get_seq_words(self, seq: ArrayLike) -> str:
        return self.get_seq_labels(seq)


def _tokens(description: dict[str, Any]) -> dict[int, str]:
    """By their ids. Not every version of the package lists them. A unigram model has pairs of a token and its score."""
    vocab = description["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {token: idx for idx, (token, _) in enumerate(vocab)}
    added = {each["id"]: each["content"] for each in description.get("added_tokens") or ()}
    return {idx: token for token, idx in ids.items()} | added
