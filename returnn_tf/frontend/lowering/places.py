"""Where an entry is: at the top level of a graph, or in the body of a loop or branch."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from returnn_tf.frontend.backend import needs_eager
from returnn_tf.frontend.eager.values import HOST
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim, current_run


class Place:
    """The entries of one dict, and what has been worked out for them."""

    def __init__(self, outer: Place | None) -> None:
        self.depth: int = outer.depth + 1 if outer else 0
        self.is_open = True
        self.layers: dict[str, dict[str, Any]] = {}
        self.effects: list[Entry] = []  # must run even if nothing reads them
        self.captured: dict[str, Entry] = {}  # from the places around it
        self.definers: dict[Dim, Entry] = {}  # where each dim got its lengths
        self.memo: dict[Hashable, Any] = {}
        self._graph = tf.compat.v1.get_default_graph()
        # A copy keeps seeing the lengths and masks of this place while a body inside it is being built.
        self.run = copy.copy(current_run())

    @contextmanager
    def entered(self) -> Iterator[None]:
        is_current = tf.compat.v1.get_default_graph() is self._graph
        with nullcontext() if is_current else self._graph.as_default(), self.run:
            yield

    def close(self) -> None:
        """Let go of the graph, because user code may keep tensors of it."""
        self.is_open = False
        del self._graph, self.run, self.memo, self.definers


@dataclasses.dataclass(frozen=True, eq=False)
class Entry(np.lib.mixins.NDArrayOperatorsMixin):
    """The `raw_tensor` of a tensor in a graph: the name of a layer.

    It has no value yet, so Python code that tries to read one ends the trace with `EagerOnly`.
    """

    name: str
    place: Place

    device = HOST

    def like(self, template: Tensor) -> Tensor:
        tensor = template.copy_template(self.name)
        tensor._raw = self
        return tensor

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise needs_eager("a tensor is part of a graph, so Python cannot read its value.")

    __bool__ = __int__ = __float__ = __index__ = __array__ = __array_ufunc__ = __str__ = __format__ = _refuse
    __len__ = __iter__ = __getitem__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __eq__(self, other: object) -> bool:
        if self is not other and isinstance(other, Entry | numbers.Number | str | np.generic | np.ndarray):
            self._refuse()
        return self is other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = object.__hash__
