"""What a step function changes in Python. A graph makes such a change once, and PyTorch for each batch."""

from __future__ import annotations

import inspect
import numbers
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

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

    It follows small lists and dicts, and no other objects.
    """

    def __init__(self, model: Module, step_function: Callable[..., Any]) -> None:
        self._containers: list[_Saved] = []
        self._generators: list[_Saved] = []
        self._seen: set[int] = set()
        for name, generator in {"random": random, "numpy.random": np.random}.items():
            self._generators.append(_Saved(name, generator, _state_of(generator)))
        for path, module in model.named_modules():
            self._add(f"model.{path}".rstrip("."), vars(module), 0)
        for function in (inspect.unwrap(step_function), *(type(module).__call__ for module in model.modules())):
            names = getattr(function, "__globals__", {})
            if not str(names.get("__name__")).startswith("returnn_tf."):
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

    def first_change(self) -> str | None:
        """In words, a generator that was drawn from or number that was changed. A new entry is only a cache."""
        for name, generator, before in self._generators:
            if pickle.dumps(_state_of(generator)) != pickle.dumps(before):
                return f"the step draws from Python's or NumPy's random numbers ({name})"
        for name, container, before in self._containers:
            for key, now in _entries(container):
                old = before.get(key)
                if now is not old and _is_number(old) and (not _is_number(now) or now != old):
                    return f"the step changes the Python value {f'{name}.{key}'.lstrip('.')!r}"
        return None

    def restore(self) -> None:
        """Undo an attempt to trace, so that the first batch finds what it would have found without that."""
        for _, generator, before in self._generators:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = before
            else:
                (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(before)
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


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
