"""Which options a dataset class takes, and checks of the values that a config gives for them."""

from __future__ import annotations

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike

__all__ = [
    "at_least",
    "constructor_options",
    "dims_and_ranks",
    "file_names",
    "refuse_if_set",
    "takes_keyword",
    "whole_number",
]


def refuse_if_set(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise UserError(f"the dataset option {name!r} is not implemented.", "Remove it.")


def whole_number(option: str, value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**32:
        raise UserError(f"{option!r} must be a whole number from 0 to 2**32 - 1, not {value!r}.")
    return int(value)


def at_least(minimum: int, option: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UserError(f"{option!r} must be a whole number from {minimum} up, not {value!r}.")
    return int(value)


def file_names(files: object, option: str = "files") -> list[PathLike]:
    """A list of file names. A single name stands for a list of one."""
    names = list(files) if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    paths = [name for name in names if isinstance(name, str | os.PathLike)]
    if not paths or len(paths) < len(names):
        raise UserError(f"{option!r} must be a list of one or more file names, not {files!r:.80}.")
    return paths


def dims_and_ranks(dims: int | Mapping[str, Any] | None) -> dict[str, tuple[int, int]]:
    """`num_outputs` from its short forms. A bare dim is sparse except for "data"; one without a key is "classes"."""
    result = {}
    for key, value in dims.items() if isinstance(dims, Mapping) else [("classes", dims)] * (dims is not None):
        match value:
            case numbers.Integral():
                result[key] = int(value), 2 if key == "data" else 1
            case (numbers.Integral() as dim, numbers.Integral() as rank):
                result[key] = int(dim), int(rank)
            case _:
                raise UserError(f"expected a dim, or a pair of dim and rank, for {key!r}, not {value!r}.")
    return result


@functools.cache
def takes_keyword(function: Callable[..., object], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def constructor_options(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of the constructor, and through `**kwargs` those of the base classes."""
    options: dict[str, inspect.Parameter] = {}
    constructors = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    for constructor in constructors:
        _, *parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                # What a base class requires, the subclass may supply itself.
                is_own = constructor is constructors[0]
                options.setdefault(parameter.name, parameter if is_own else parameter.replace(default=None))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return options
