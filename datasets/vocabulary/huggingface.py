"""The tokenizer of a Hugging Face model as a vocabulary."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["HuggingFaceTokenizer"]


class HuggingFaceTokenizer(Vocabulary):
    """A tokenizer of the package `transformers`. It gives the special labels, and adds them to a text as it sees fit.

    Args:
        huggingface_repo_dir: The folder of a model, or its name on the hub. Code in it is never run.
        tokenizer: In place of that, a tokenizer that is loaded already.
        map_bos_to_eos: Whether sequences begin with the label that ends them.
        text_preprocessing: A function that is applied to each text first.
        bpe_dropout: The probability of skipping a merge. The library draws these, and no seed repeats them.
        add_special_tokens: Further labels, which are never split.
    """

    unit = "subwords"

    def __init__(
        self,
        *,
        huggingface_repo_dir: PathLike | None = None,
        tokenizer: Any = None,
        map_bos_to_eos: bool = False,
        text_preprocessing: Callable[[str], str] | None = None,
        bpe_dropout: float = 0.0,
        add_special_tokens: Sequence[str] | None = None,
    ) -> None:
        if (huggingface_repo_dir is None) == (tokenizer is None):
            raise UserError("give one of 'huggingface_repo_dir' and 'tokenizer'.", where="vocabulary")
        if huggingface_repo_dir is not None:
            tokenizer = _load(os.fspath(huggingface_repo_dir))
        elif bpe_dropout or add_special_tokens:
            tokenizer = copy.deepcopy(tokenizer)  # The dev set may have the same one, without dropout.
        if bpe_dropout:
            model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
            if model is None or not hasattr(model, "dropout"):
                raise UserError("'bpe_dropout' needs a BPE tokenizer.", where="vocabulary")
            model.dropout = bpe_dropout
        if add_special_tokens:
            tokenizer.add_tokens(list(add_special_tokens), special_tokens=True)
        self.tokenizer, self.text_preprocessing = tokenizer, text_preprocessing
        tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        super().__init__(
            labels=[f"<unused-{idx}>" if token is None else token for idx, token in enumerate(tokens)],
            unknown_label=tokenizer.unk_token_id,
            bos_label=tokenizer.eos_token_id if map_bos_to_eos else tokenizer.bos_token_id,
            eos_label=tokenizer.eos_token_id,
            pad_label=tokenizer.pad_token_id,
        )

    def get_seq(self, sentence: str) -> list[int]:
        return self.tokenizer(self.text_preprocessing(sentence) if self.text_preprocessing else sentence)["input_ids"]

    def get_seq_labels(self, seq: ArrayLike) -> str:
        """The text, without special labels."""
        return self.tokenizer.decode(self._checked(np.asarray(seq)), skip_special_tokens=True)

    def get_seq_words(self, seq: ArrayLike) -> str:
        return self.get_seq_labels(seq)


def _load(source: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise UserError("HuggingFaceTokenizer needs transformers.", "pip install 'returnn-tf[huggingface]'") from error
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        hint = "For one that has code of its own, load it in the config and give it as 'tokenizer'."
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load a tokenizer from {source!r}: {reason:.200}", hint, "vocabulary") from error
