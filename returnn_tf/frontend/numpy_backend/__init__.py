"""The NumPy back end: each primitive as a plain function. It computes at once, and has no gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.frontend.numpy_backend import (
    arithmetic,
    arrays,
    creation,
    ctc,
    ctc_prefixes,
    nn,
    search,
    sequences,
    shapes,
    transducer,
    windows,
)
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.frontend.backend import SearchProblem, TransducerProblem
    from returnn_tf.frontend.parameter import Parameter

__all__ = ["EAGER"]

_PRIMITIVES = {
    name.rstrip("_"): getattr(module, name)
    for module in (arithmetic, creation, ctc, ctc_prefixes, nn, sequences, shapes, windows)
    for name in module.__all__
}


class _Eager:
    owns_hypotheses = True
    is_eager = True

    def apply(
        self, kind: str, sources: Sequence[Tensor], options: dict[str, Any], parts: Sequence[str]
    ) -> list[Tensor]:
        # Padding may hold anything, so warnings about its values would be noise.
        with np.errstate(all="ignore"):
            result = _PRIMITIVES[kind](*sources, **options)
        return list(result) if parts else [result]

    def tensor_of(self, raw: Any) -> Tensor:
        raise UserError("the raw_tensor belongs to a step that has ended.")

    def knows(self, dim: Dim) -> bool:
        return arrays.is_known(dim)

    def length(self, dim: Dim, with_padding: bool) -> Tensor:
        return arrays.made(np.int32(arrays.width(dim)), []) if with_padding else arrays.sizes(dim).copy()

    def value_of(self, parameter: Parameter) -> np.ndarray:
        return parameter.array()

    def assign(self, parameter: Parameter, value: Tensor) -> None:
        parameter.raw_tensor = arrays.values(value)

    def watch(self, x: Tensor) -> None:
        pass

    def gradient(self, y: Tensor, x: Tensor) -> Tensor:
        raise UserError("NumPy has no gradients.", "Call rf.gradient in a step function, or under rf.compile.")

    def cond(self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return if_true() if arrays.values(condition) else if_false()

    def while_loop(self, condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any) -> Any:
        state = initial
        while arrays.values(condition(state)):
            state = body(state)
        return state

    def beam_search(self, problem: SearchProblem) -> tuple[Tensor, Tensor, Dim]:
        return search.beam_search(problem)

    def transducer_search(self, problem: TransducerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor, Dim]:
        return transducer.transducer_search(problem)

    def place(self) -> None:
        return None

    def at(self, place: Any) -> AbstractContextManager[None]:
        return nullcontext()


EAGER = _Eager()
