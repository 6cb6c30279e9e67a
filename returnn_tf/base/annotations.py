"""Whether a value that the user gave fits a type annotation. This explains a failure; it refuses nothing itself."""

from __future__ import annotations

import inspect
import numbers
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

__all__ = ["fits", "misfit", "type_name"]

_NUMBERS: dict[Any, type] = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}
_UNIONS = typing.Union, types.UnionType


def fits(value: object, hint: Any, stand_ins: Mapping[type, Any] | None = None) -> bool:
    """Whether `value` is of the type `hint`, by the habits of configs: a list does for a tuple, and 1 for True.

    `stand_ins` gives, for a class, the further classes that do for it. What cannot be checked fits.
    """
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in _UNIONS:
        return any(fits(value, each, stand_ins) for each in arguments)
    if kind is Literal:
        return isinstance(value, str | int | None) and value in arguments
    if kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False):
        return True
    if kind in (dict, Mapping):
        items = value.values() if isinstance(value, Mapping) else None
        return items is not None and all(fits(item, each, stand_ins) for item in items for each in arguments[1:])
    if kind in (list, tuple, Sequence, Collection, Iterable):
        if not isinstance(value, list | tuple | set | frozenset):
            return isinstance(value, kind) and not isinstance(value, str | Mapping)
        allowed = [each for each in arguments if each is not ...] or [Any]
        return all(any(fits(item, each, stand_ins) for each in allowed) for item in value)
    return isinstance(value, (_NUMBERS.get(kind, kind), (stand_ins or {}).get(kind, ())))


def type_name(hint: Any) -> str:
    """`hint` without the paths of modules, such as "int or list of int"."""
    kind, arguments = typing.get_origin(hint) or hint, [each for each in typing.get_args(hint) if each is not ...]
    if kind in _UNIONS:
        return " or ".join(dict.fromkeys(map(type_name, arguments)))
    if kind is Literal:
        return " or ".join(map(repr, arguments))
    if kind in (dict, Mapping):
        return "dict"
    if kind is Callable:
        return "function"
    if arguments and issubclass(kind, Iterable):
        items = " or ".join(dict.fromkeys(map(type_name, arguments)))
        return f"list of ({items})" if " " in items else f"list of {items}"
    return "None" if kind is type(None) else getattr(kind, "__name__", str(kind))


def misfit(values: Mapping[str, Any], owner: Any, stand_ins: Mapping[type, Any] | None = None) -> str | None:
    """A sentence on the first of `values` that does not fit its annotation in `owner`, a function or a dataclass."""
    names = vars(inspect.getmodule(owner) or typing)
    parameters = inspect.signature(owner).parameters
    for name, value in values.items():
        if name not in parameters or parameters[name].kind.name.startswith("VAR_") or value is parameters[name].default:
            continue
        hint = parameters[name].annotation
        try:
            hint = eval(hint, names) if isinstance(hint, str) else hint
        except NameError:  # It names a class that only type checkers import.
            continue
        if hint is not inspect.Parameter.empty and not fits(value, hint, stand_ins):
            return f"{name!r} takes {type_name(hint)}, not {value!r:.60}."
    return None
