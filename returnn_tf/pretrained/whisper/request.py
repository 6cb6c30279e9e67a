"""What the config keys `whisper_*` ask of the decoder, as tokens."""

from __future__ import annotations

import dataclasses

from returnn_tf.base import Settings
from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.pretrained.whisper.tokens import WhisperTokenizer

__all__ = ["DETECT", "Request"]

DETECT = -1
"""In place of a language's token: the model is to find the language."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A decoder starts with `context`, then the language and the task if it has those, then perhaps <|notimestamps|>.

    Attributes:
        context: The prompt, if there is one, and <|startoftranscript|>.
        language: Its token, or `DETECT`.
        task: Its token. None for a model that knows only English.
    """

    context: list[int]
    language: int
    task: int | None

    @staticmethod
    def of(
        settings: Settings, tokenizer: WhisperTokenizer, positions: int, defaults: tuple[str | None, str]
    ) -> Request:
        """`positions` is how many tokens the decoder holds. `defaults` are the model's own language and task."""
        special = tokenizer.special
        with located("config key 'whisper_language'"):
            language = settings.whisper_language or defaults[0]
            if not special.languages and language not in (None, "en"):
                raise UserError(f"this model knows only English, not {language!r}.")
            if special.languages and language not in (None, *special.languages):
                raise unknown("language code", language, special.languages)
        with located("config key 'whisper_task'"):
            task = settings.whisper_task or defaults[1]
            if task not in ("transcribe", "translate"):
                raise unknown("task", task, ["transcribe", "translate"])
            if not special.tasks and task == "translate":
                raise UserError("this model knows only English, and cannot translate.")
        text = " ".join((settings.whisper_prompt or "").split())
        prompt = [special.previous, *tokenizer.text_tokens(f" {text}")] if text else []
        if len(prompt) > positions // 2:
            message = f"it has {len(prompt) - 1} tokens, and the model takes at most {positions // 2 - 1}."
            raise UserError(message, where="config key 'whisper_prompt'")
        return Request([*prompt, special.start], special.languages.get(language or "", DETECT), special.tasks.get(task))
