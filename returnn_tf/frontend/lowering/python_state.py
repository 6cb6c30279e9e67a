"""What a step function changes in Python. A graph makes such a change once, and PyTorch for each batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import numbers
import operator
import pickle
import random
import sys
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

    It follows small lists, tuples, dicts and arrays, and the user's own files, functions, classes and objects.
    """

    def __init__(self, model: Module, step_function: Callable[..., Any]) -> None:
        self._containers: list[_Saved] = []
        self._generators: list[_Saved] = []
        self._cells: list[_Saved] = []
        self._arrays: list[_Saved] = []
        self._iterators: list[_Saved] = []
        self._class_values: list[tuple[str, Any, str, Any]] = []  # a name, the class or its object, the key, the value
        self._depths: dict[int, int] = {}
        self._is_users_class = functools.cache(self._comes_from_user)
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
            self._add(name := f"model.{path}".rstrip("."), vars(module), 0)
            self._add_class_values(name, module, 0)
        for function in functions:
            self._add("", function, 0)
        for names in self._namespaces.values():
            self._add("", names, 0)

    def _add(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Module | numbers.Number | str) or self._depths.get(id(value), sys.maxsize) <= depth:
            return
        self._depths[id(value)] = depth  # From a lesser depth, more of it is in reach.
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            if not isinstance(value, random.SystemRandom):  # It has no state.
                self._generators.append(_Saved(name, value, _state_of(value)))
        elif isinstance(value, Iterator) and not self._is_users_class(type(value)):
            self._iterators.append(_Saved(name, value, _position_of(value)))
        elif isinstance(value, np.ndarray):
            if value.size <= _MAX_ENTRIES and value.flags.writeable:
                self._arrays.append(_Saved(name, value, value.copy()))
        elif isinstance(value, dict | list) and (not depth or (depth <= _MAX_DEPTH and len(value) <= _MAX_ENTRIES)):
            self._containers.append(_Saved(name, value, dict(_entries(value))))
            for key, item in _entries(value):
                if not str(key).startswith("__"):
                    self._add(f"{name}.{key}".lstrip("."), item, depth + 1)
        elif depth <= _MAX_DEPTH and not isinstance(value, dict | list):
            self._add_held_by(name, value, depth)

    def _add_held_by(self, name: str, value: Any, depth: int) -> None:
        if self._is_users_function(value):
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # The variable has no value yet.
                    self._cells.append(_Saved(variable, cell, cell.cell_contents))
                    self._add(variable, cell.cell_contents, depth + 1)
            held = [*(value.__defaults__ or ()), value.__kwdefaults__, vars(value)]
            self._add("", value.__globals__, depth)
        elif isinstance(value, types.ModuleType) and CONFIG_CODE in vars(value):
            held = [vars(value)]
        elif isinstance(value, tuple) and len(value) <= _MAX_ENTRIES:
            held = []
            for index, item in enumerate(value):
                self._add(f"{name}.{index}", item, depth + 1)
        elif isinstance(value, type):
            held = []
            self._add_class_values(name, value, depth)
        elif isinstance(value, functools.partial):
            held = [value.func, *value.args, value.keywords]
        elif isinstance(value, types.MethodType):
            held = [value.__self__]
        elif _is_record(type(value)) or any(map(self._is_users_class, type(value).__mro__)):
            held = [getattr(value, "__dict__", None)]
            self._add_class_values(name, value, depth)
        else:
            return
        for each in held:
            self._add(name, each, depth)

    def _add_class_values(self, name: str, owner: Any, depth: int) -> None:
        """What the user's class `owner`, or the class of that object, defines. `self.n += 1` may hide such a number."""
        for cls in filter(self._is_users_class, (owner if isinstance(owner, type) else type(owner)).__mro__):
            for key, value in vars(cls).items():
                if _is_number(value):
                    for each in (cls, owner):
                        self._class_values.append((f"{name}.{key}", each, key, getattr(each, key, None)))
                elif not key.startswith("__"):
                    self._add(f"{name}.{key}", value, depth + 1)

    def _is_users_function(self, value: Any) -> bool:
        names = value.__globals__ if isinstance(value, types.FunctionType) else {}
        return id(names) in self._namespaces or CONFIG_CODE in names

    def _comes_from_user(self, cls: type) -> bool:
        return (
            any(cls.__module__ == names.get("__name__") for names in self._namespaces.values())
            or CONFIG_CODE in getattr(sys.modules.get(cls.__module__), "__dict__", ())
            or any(map(self._is_users_function, vars(cls).values()))
        )

    def first_change(self) -> str | None:
        """In words, a generator that was drawn from, or a number that was changed or is new and so may be a counter."""
        for name, generator, before in self._generators:
            if pickle.dumps(_state_of(generator)) != pickle.dumps(before):
                return f"the step draws from Python's or NumPy's random numbers ({name})"
        for name, container, before in self._containers:
            for key, now in _entries(container):
                is_new = key not in before and _is_number(now) and not isinstance(now, bool | np.bool_)
                if is_new or _number_changed(before.get(key), now):
                    return f"the step changes the Python value {f'{name}.{key}'.lstrip('.')!r}"
        for name, cell, before in self._cells:
            if _number_changed(before, cell.cell_contents):
                return f"the step changes the Python value {name!r}"
        for name, array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                return f"the step changes the Python value {name!r}"
        for name, owner, key, before in self._class_values:
            if _number_changed(before, getattr(owner, key, None)):
                return f"the step changes the Python value {name!r}"
        return None

    def advanced_iterator(self) -> str | None:
        """The name of one that the step has taken from. `restore` cannot undo that."""
        return next((name for name, iterator, before in self._iterators if _position_of(iterator) != before), None)

    def restore(self) -> None:
        """Undo an attempt to trace, so that the first batch finds what it would have found without that."""
        for _, generator, before in self._generators:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = before
            else:
                (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(before)
        for _, cell, before in self._cells:
            cell.cell_contents = before
        for _, array, before in self._arrays:
            array[...] = before
        for _, owner, key, before in self._class_values:
            if isinstance(owner, type) and _number_changed(before, getattr(owner, key, None)):
                setattr(owner, key, before)
        for _, container, before in self._containers:
            if isinstance(container, list):
                container[:] = before.values()
            else:
                for key in container.keys() - before.keys():
                    if not isinstance(container[key], types.ModuleType):  # A second import would not put it back.
                        del container[key]
                for key in [key for key, old in before.items() if key not in container or container[key] is not old]:
                    container[key] = before[key]


def _entries(container: dict[Any, Any] | list[Any]) -> Iterator[tuple[Any, Any]]:
    return iter(list(container.items() if isinstance(container, dict) else enumerate(container)))


def _is_ours(module_name: Any) -> bool:
    return str(module_name).startswith("returnn_tf.")


def _is_record(cls: type) -> bool:
    return cls is types.SimpleNamespace or (dataclasses.is_dataclass(cls) and not _is_ours(cls.__module__))


def _number_changed(old: Any, now: Any) -> bool:
    return now is not old and _is_number(old) and (not _is_number(now) or now != old)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def _position_of(iterator: Iterator[Any]) -> Any:
    """What shows how far an iterator is: a generator's line and numbers, a count's text, or how much is left."""
    if frame := getattr(iterator, "gi_frame", None):
        return frame.f_lasti, repr([value for value in frame.f_locals.values() if _is_number(value)])
    return repr(iterator) if isinstance(iterator, itertools.count) else operator.length_hint(iterator)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
