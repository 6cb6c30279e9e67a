"""What a step function changes in Python. A graph makes such a change once, and PyTorch for each batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import numbers
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from returnn_tf.base.blame import CONFIG_CODE
from returnn_tf.frontend.module import Module

__all__ = ["PythonState"]

_MAX_DEPTH = 3
_MAX_ENTRIES = 1000
"""A larger list or dict is data, such as a vocabulary."""


class _Saved(NamedTuple):
    name: str
    live: Any
    before: Any


class PythonState:
    """A snapshot of the modules' attributes, of the globals of the user's code, and of the random generators in them.

    It follows small lists and dicts, the closures and defaults of the user's functions, and objects of their classes.
    """

    def __init__(self, model: Module, step_function: Callable[..., Any]) -> None:
        self._containers: list[_Saved] = []
        self._generators: list[_Saved] = []
        self._cells: list[_Saved] = []
        self._seen: set[int] = set()
        functions = [
            step_function,
            inspect.unwrap(step_function),
            *(type(module).__call__ for module in model.modules()),
        ]
        everyones = (getattr(getattr(function, "func", function), "__globals__", {}) for function in functions)
        self._namespaces = {id(names): names for names in everyones if not _is_ours(names.get("__name__"))}
        for name, generator in {"random": random, "numpy.random": np.random}.items():
            self._generators.append(_Saved(name, generator, _state_of(generator)))
        for path, module in model.named_modules():
            self._add(f"model.{path}".rstrip("."), vars(module), 0)
        for function in functions:
            self._add("", function, 0)
        for names in self._namespaces.values():
            self._add("", names, 0)

    def _add(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self._seen.add(id(value))
            if not isinstance(value, random.SystemRandom):  # It has no state.
                self._generators.append(_Saved(name, value, _state_of(value)))
        elif isinstance(value, dict | list) and (not depth or (depth <= _MAX_DEPTH and len(value) <= _MAX_ENTRIES)):
            self._seen.add(id(value))
            self._containers.append(_Saved(name, value, dict(_entries(value))))
            for key, item in _entries(value):
                if not str(key).startswith("__"):
                    self._add(f"{name}.{key}".lstrip("."), item, depth + 1)
        elif depth <= _MAX_DEPTH and not isinstance(value, Module | numbers.Number | str | dict | list):
            self._seen.add(id(value))
            self._add_held_by(name, value, depth)

    def _add_held_by(self, name: str, value: Any, depth: int) -> None:
        if self._is_users_function(value):
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # The variable has no value yet.
                    self._cells.append(_Saved(variable, cell, cell.cell_contents))
                    self._add(variable, cell.cell_contents, depth + 1)
            held = [*(value.__defaults__ or ()), value.__kwdefaults__, vars(value)]
        elif isinstance(value, functools.partial):
            held = [value.func, *value.args, value.keywords]
        elif isinstance(value, types.MethodType):
            held = [value.__self__]
        elif self._is_users_class(type(value)):
            held = [getattr(value, "__dict__", None)]
        else:
            return
        for each in held:
            self._add(name, each, depth)

    def _is_users_function(self, value: Any) -> bool:
        names = value.__globals__ if isinstance(value, types.FunctionType) else {}
        return id(names) in self._namespaces or CONFIG_CODE in names

    def _is_users_class(self, cls: type) -> bool:
        is_record = cls is types.SimpleNamespace or (dataclasses.is_dataclass(cls) and not _is_ours(cls.__module__))
        return is_record or any(map(self._is_users_function, vars(cls).values()))

    def first_change(self) -> str | None:
        """In words, a generator that was drawn from or number that was changed. A new entry is only a cache."""
        for name, generator, before in self._generators:
            if pickle.dumps(_state_of(generator)) != pickle.dumps(before):
                return f"the step draws from Python's or NumPy's random numbers ({name})"
        for name, container, before in self._containers:
            for key, now in _entries(container):
                if _number_changed(before.get(key), now):
                    return f"the step changes the Python value {f'{name}.{key}'.lstrip('.')!r}"
        for name, cell, before in self._cells:
            if _number_changed(before, cell.cell_contents):
                return f"the step changes the Python value {name!r}"
        return None

    def restore(self) -> None:
        """Undo an attempt to trace, so that the first batch finds what it would have found without that."""
        for _, generator, before in self._generators:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = before
            else:
                (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(before)
        for _, cell, before in self._cells:
            cell.cell_contents = before
        for _, container, before in self._containers:
            if isinstance(container, list):
                container[:] = before.values()
            else:
                for key in container.keys() - before.keys():
                    del container[key]
                for key in [key for key, old in before.items() if key not in container or container[key] is not old]:
                    container[key] = before[key]


def _entries(container: dict[Any, Any] | list[Any]) -> Iterator[tuple[Any, Any]]:
    return iter(list(container.items() if isinstance(container, dict) else enumerate(container)))


def _is_ours(module_name: Any) -> bool:
    return str(module_name).startswith("returnn_tf.")


def _number_changed(old: Any, now: Any) -> bool:
    return now is not old and _is_number(old) and (not _is_number(now) or now != old)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
