"""Look up classes and functions by the names that configs use, and check options against their signatures."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from returnn_tf.base.config import global_config
from returnn_tf.base.errors import UserError, unknown

T = TypeVar("T")


class Registry(Generic[T]):
    """Things of one `kind` by name. Look-up ignores letter case, and a miss is a UserError with a suggestion."""

    def __init__(self, kind: str, entries: Mapping[str, T] | None = None) -> None:
        self._kind = kind
        self._entries: dict[str, tuple[str, T]] = {}
        self._names_in_configs: set[str] = set()
        self.refused: dict[str, str] = {}
        for name, entry in (entries or {}).items():
            self[name] = entry

    def __setitem__(self, name: str, entry: T) -> None:
        self._entries[name.lower()] = name, entry

    def __getitem__(self, name: object) -> T:
        key = self._kind, str(name).lower()
        if key[1] in self._names_in_configs and (config := global_config()) and key in config.definitions:
            return config.definitions[key]
        if name in self:
            return self._entries[str(name).lower()][1]
        if reason := self.refused.get(str(name).lower()):
            raise UserError(f"the {self._kind} {name!r} is not implemented: {reason}.")
        raise unknown(self._kind, name, self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.lower() in self._entries

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._entries.values())

    def add_for_config(self, name: str, entry: T) -> None:
        """Add what the global config defines. Look-up prefers it to our own entries, but for that config alone."""
        if not (config := global_config()):
            raise UserError(f"the {self._kind} {name!r} can only be registered by a config, and none is loaded.")
        self._names_in_configs.add(name.lower())
        config.definitions[self._kind, name.lower()] = entry

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Have the error for these names give the `reason` why they are missing. A config may still define them."""
        self.refused |= dict.fromkeys(map(str.lower, names), reason)


def keyword_options(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The keyword-only parameters of a function or class: the options that a config may give it."""
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}


def check_options(given: Collection[str], accepted: Mapping[str, inspect.Parameter], also: Iterable[str] = ()) -> None:
    """Refuse an option that is neither `accepted` nor in `also`, and a missing one that has no default."""
    known = {*accepted, *also}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return
    for name in given:
        if name not in known:
            raise unknown("option", name, known)
    for name, parameter in accepted.items():
        if parameter.default is parameter.empty and name not in given:
            raise UserError(f"the option {name!r} is missing.")
