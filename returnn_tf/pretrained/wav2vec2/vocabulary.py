"""The characters that a wav2vec 2.0 model's head for CTC gives."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.json_text import read_json_object
from returnn_tf.base.text import split_words
from returnn_tf.datasets import CharacterTargets
from returnn_tf.pretrained.hub import Description

__all__ = ["Wav2Vec2Characters", "read_vocabulary"]


class Wav2Vec2Characters(CharacterTargets):
    """Characters, with one space between words. If all letters among the `labels` have one case, texts are given that.

    Args:
        labels: The label of each id.
        **options: Those of `Vocabulary`.
    """

    has_single_spaces = True

    def __init__(self, labels: Sequence[str], **options: Any) -> None:
        super().__init__(labels=labels, **{"unknown_label": None, **options})
        characters = "".join(label for label in labels if len(label) == 1)
        self._in_own_case = str.upper if characters.isupper() else str.lower if characters.islower() else str

    def split(self, sentence: str) -> Sequence[str]:
        return self._in_own_case(" ".join(split_words(sentence)))


def read_vocabulary(folder: Path, size: int) -> Wav2Vec2Characters | None:
    """The labels of a head with `size` outputs, or None if `folder` has no vocab.json. The pad label is the blank."""
    if not (folder / "vocab.json").exists():
        return None
    settings = Description(_optional(folder / "tokenizer_config.json"), "tokenizer_config.json")
    settings.require({"tokenizer_class": ("Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer", None), "target_lang": (None,)})
    ids = _optional(folder / "added_tokens.json") | read_json_object(folder / "vocab.json")
    if bad := [token for token, idx in ids.items() if not isinstance(idx, int)]:
        raise UserError(f"vocab.json needs an id for each token, but has {ids[bad[0]]!r:.40} for {bad[0]!r}.")
    delimiter, blank = _token(settings.get("word_delimiter_token", "|")), _token(settings.get("pad_token", "<pad>"))
    if not 0 <= ids.get(blank, -1) < size:
        raise UserError(f"the blank {blank!r} is not among the first {size} tokens of vocab.json.")
    spell = str.lower if settings.get("do_lower_case") else str
    labels = {idx: " " if token == delimiter else spell(token) for token, idx in ids.items()}
    return Wav2Vec2Characters([labels.get(idx, f"<unused-{idx}>") for idx in range(size)], pad_label=ids[blank])


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _token(entry: Any) -> str:
    """Some versions write a token as a dict of its properties."""
    return str(entry.get("content") if isinstance(entry, dict) else entry)
