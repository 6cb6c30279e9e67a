"""Lists of modules and of parameters. An entry's position, or its key in a dict, is its name in the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError

__all__ = ["ModuleList", "ParameterList", "Sequential", "sequential"]

T = TypeVar("T")


class _List(rf.Module, Generic[T]):
    """Keeps its entries as attributes, which is where the search for parameters looks."""

    _entry_type: ClassVar[type]

    def __init__(self, *entries: Any) -> None:
        super().__init__()
        given = entries[0] if len(entries) == 1 and not isinstance(entries[0], rf.Tensor) else entries
        if isinstance(given, Mapping | _List):
            self._fill(given.items())
        else:
            self._fill(_unnamed(given if isinstance(given, Iterable) else entries))

    def items(self) -> list[tuple[str, T]]:
        """The entries with their names."""
        return [(name, entry) for name, entry in vars(self).items() if isinstance(entry, self._entry_type)]  # type: ignore[misc]

    def append(self, entry: Any) -> _List[T]:
        """Add `entry` at the end."""
        return self.extend([entry])

    def extend(self, entries: Iterable[Any]) -> _List[T]:
        """Add `entries` at the end."""
        self._fill([*self.items(), *_unnamed(entries)])
        return self

    def __len__(self) -> int:
        return len(self.items())

    def __iter__(self) -> Iterator[T]:
        return (entry for _, entry in self.items())

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return type(self)(dict(self.items()[key]))
        return dict(self.items())[self._name(key)]

    def __setitem__(self, key: int | str | slice, value: Any) -> None:
        if isinstance(key, slice):
            items: list[Any] = self.items()
            items[key] = _unnamed(value)
            self._fill(items)
        else:
            setattr(self, self._name(key), self._as_entry(value))

    def __delitem__(self, key: int | slice) -> None:
        items = self.items()
        del items[key]
        self._fill(items)

    def _name(self, key: int | str) -> str:
        return key if isinstance(key, str) else self.items()[key][0]

    def _fill(self, items: Iterable[tuple[str, Any]]) -> None:
        """Replace all entries. Those whose name is a number are numbered anew."""
        entries = [(str(name), self._as_entry(entry)) for name, entry in items]
        for name, _ in self.items():
            delattr(self, name)
        for position, (name, entry) in enumerate(entries):
            setattr(self, str(position) if name.isdigit() else name, entry)

    def _as_entry(self, value: Any) -> Any:
        if isinstance(value, self._entry_type):
            return value
        if self._entry_type is rf.Module and callable(value) and not isinstance(value, type):
            return rf.Functional(value)
        raise UserError(f"{type(self).__name__} holds instances of rf.{self._entry_type.__name__}, but got {value!r}.")


class ParameterList(_List[rf.Parameter]):
    """A list of parameters. The `entries` are given one by one, as an iterable or as a dict.

    Example:
        >>> scales = rf.ParameterList(rf.Parameter([], initial=1.0) for _ in range(2))
        >>> [name for name, _ in scales.named_parameters()]
        ['0', '1']
    """

    _entry_type = rf.Parameter


class ModuleList(_List[T]):
    """A list of modules or functions. The `entries` are given one by one, as an iterable or as a dict.

    An entry's position, or its key, is its name in the checkpoint.

    Example:
        >>> features = rf.Dim(4, name="features")
        >>> norms = rf.ModuleList(rf.RMSNorm(features) for _ in range(2))
        >>> [name for name, _ in norms.named_parameters()]
        ['0.scale', '1.scale']
    """

    _entry_type = rf.Module


class Sequential(ModuleList[Any]):
    """A `ModuleList` that calls its `entries` in turn, each on the result of the one before.

    Example:
        >>> rf.Sequential(rf.relu, rf.square)(rf.convert_to_tensor([-2, 3])).raw_tensor.tolist()
        [0, 9]
    """

    def __call__(self, inp: Any, *, collected_outputs: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        """Pass `inp` through the modules. Each gets the `kwargs`, and `collected_outputs` takes each result by name."""
        results = {} if collected_outputs is None else collected_outputs
        for name, module in self.items():
            inp = results[name] = module(inp, **kwargs)
        return inp


def sequential(source: rf.Tensor, *modules: Callable[[rf.Tensor], rf.Tensor]) -> rf.Tensor:
    """`source` passed through `modules` in turn.

    Example:
        >>> rf.sequential(rf.convert_to_tensor([-2, 3]), rf.relu, rf.square).raw_tensor.tolist()
        [0, 9]
    """
    return Sequential(*modules)(source)


def _unnamed(entries: Iterable[Any]) -> list[tuple[str, Any]]:
    return [("0", entry) for entry in entries]
