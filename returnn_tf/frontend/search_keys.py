"""The config keys that add scores to a search, on their way from the engine to the searches that a step calls."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.frontend.settings import setting

__all__ = ["SearchKeys", "given_or_key"]

_offered: ContextVar[SearchKeys | None] = ContextVar("search keys", default=None)

_TAKEN_BY = {
    "search_neural_lm": "rf.beam_search, rf.transducer_search and rf.ctc_search take it, unless they get another.",
    "search_ctc_weight": "Pass ctc=rf.CtcPrefixScorer(...), without a 'weight', to rf.beam_search.",
    "search_internal_lm_scale": "A transducer's search takes it, unless it gets an 'internal_lm_scale'.",
    "search_label_bonus": "A search takes it unless it gets a 'label_bonus'; one of CTC only with a neural LM.",
}


class SearchKeys:
    """The `values` of those keys that the config sets. That of "search_neural_lm" is a `ShallowFusion`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values, self.taken = values, set[str]()

    def offered(self) -> AbstractContextManager[None]:
        return setting(_offered, self)

    def require_taken(self) -> None:
        for key in sorted(self.values.keys() - self.taken):
            raise UserError("the model's search does not use it.", _TAKEN_BY[key], f"config key {key!r}")


def given_or_key(given: Any, key: str, default: Any = None) -> Any:
    """The argument `given` or, if that is None, the value of the config's `key` in the task "search"."""
    if given is not None:
        return given
    if not (keys := _offered.get()) or key not in keys.values:
        return default
    keys.taken.add(key)
    return keys.values[key]
