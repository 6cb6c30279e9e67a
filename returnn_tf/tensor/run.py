"""The run context: the owner of everything that belongs to one graph."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import weakref
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Any, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.dim import OPERATORS, Dim, Formula
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.padding_switch import PaddingSwitch
from returnn_tf.tensor.target import Site, Target
from returnn_tf.tensor.tensor import Tensor

T = TypeVar("T")
Initializer = Callable[[Sequence[int], np.random.Generator], np.ndarray]

_MAX_EAGER_MEMOS = 512
_STEPS_PER_BATCH_NUMBER = 2**32

_current: ContextVar[RunContext] = ContextVar("run")


@dataclasses.dataclass(frozen=True)
class TypedInitializer:
    """The initializer of a parameter that holds integers or bools. All others are float32."""

    draw: Initializer
    dtype: str

    def __call__(self, shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
        return np.asarray(self.draw(shape, generator)).astype(self.dtype)


def dtype_of(initializer: Initializer) -> tf.DType:
    """The dtype of the parameter that `initializer` is for."""
    return tf.as_dtype(initializer.dtype) if isinstance(initializer, TypedInitializer) else tf.float32


class AttentionWatcher(Protocol):
    """Is shown attention weights while a graph is built. Word times are found that way."""

    def wants(self, axis: Dim, dims: Iterable[Dim]) -> bool:
        """Whether it takes the weights over `axis` of queries that have `dims`."""

    def note(self, weights: Tensor, axis: Dim) -> None:
        """Take weights that it wants."""


class ParameterStore(Protocol):
    """Where a run gets its parameters, by their names in the checkpoint."""

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable: ...

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Variable:
        """A variable [rows, *size], at first empty, that carries state from batch to batch."""


@dataclasses.dataclass(frozen=True)
class LossValue:
    """One loss on one batch. An epoch reports its summed `score` and `error` over its summed `count`."""

    score: tf.Tensor | None
    error: tf.Tensor | None
    count: tf.Tensor
    scale: float = 1.0
    normalized: bool = False
    counters: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _Extent:
    sizes: Tensor
    width: int | tf.Tensor


class RunContext:
    """The state of one trace: dynamic sizes, masks, the train flag, the step, random seeds and losses.

    Use it as a context manager; dim-aware operations find it through `current_run()`. With `exact_dims`, they
    never take two different dims for one axis. With `mask_padding`, layers treat each sequence as if it were alone,
    whatever their options say. The `target` says which kernels and which precision the graph is for.
    Outside training the `step` stands still, and so `batch_number` gives each batch random numbers of its own.
    """

    def __init__(
        self,
        params: ParameterStore,
        *,
        train: bool = False,
        step: int | tf.Tensor = 0,
        seed: int = 1,
        replica: int = 0,
        batch_number: tf.Tensor | None = None,
        behavior_version: int = 0,
        mask_padding: bool = True,
        exact_dims: bool = False,
        config: Any = None,
        target: Target | None = None,
    ) -> None:
        self.params = params
        self.train = train
        self.step = tf.identity(tf.cast(step, tf.int64))
        self.seed = seed
        self.replica = replica
        self.num_replicas = 1
        self.sum_over_replicas: Callable[[tf.Tensor], tf.Tensor] = lambda x: x
        self.behavior_version = behavior_version
        self.mask_padding = mask_padding
        self.exact_dims = exact_dims
        self.config = config
        self.target = target or Target()
        self.site = Site()
        self.attention_watcher: AttentionWatcher | None = None
        self.intermittent: set[str] = set()  # parameters that some steps do not use; their gradient is then zeros
        self.padding = PaddingSwitch(self.step)
        self.losses: dict[str, LossValue] = {}
        self.penalties: list[tf.Tensor] = []
        self.updates: list[tuple[tf.Variable, tf.Tensor]] = []
        self.kept: list[tuple[tf.Tensor, tf.Tensor]] = []  # for a `Stepper`: each given state, and its next value
        self.checkpoint_scopes: list[list[tf.Operation]] = []  # see recomputation.py
        self.axis_names: dict[Dim, list[str]] = {}  # by which configs find a derived dim; see `LayerContext.name_axis`
        self._extents: ChainMap[Dim, _Extent] = ChainMap()
        self._memo: ChainMap[Hashable, Any] = ChainMap()
        self._batch_counter = self.step if batch_number is None else self.step + batch_number * _STEPS_PER_BATCH_NUMBER
        self._iteration = self._batch_counter
        self._values: dict[str, tf.Tensor] = {}
        self._tokens: list[Token[RunContext]] = []

    def __enter__(self) -> RunContext:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens.pop())

    def objective(self) -> tf.Tensor:
        """What training minimises: the scaled losses and the penalties."""
        terms = [
            loss.scale * (tf.math.divide_no_nan(loss.score, loss.count) if loss.normalized else loss.score)
            for loss in self.losses.values()
            if loss.score is not None and loss.scale
        ]
        return tf.add_n([tf.constant(0.0), *terms, *self.penalties])

    def read(self, name: str, variable: tf.Variable) -> tf.Tensor:
        """The value of a parameter at the start of the step. It is read once, outside all loops."""
        if name not in self._values:
            with hoisted(self.step):
                self._values[name] = tf.convert_to_tensor(variable)
        return self._values[name]

    def keep(self, state: tf.Variable | tf.Tensor, value: tf.Tensor) -> None:
        """Make `value` what the next batch finds in `state`, which has come from `params.state`."""
        if isinstance(state, tf.Variable):
            state.assign(value)
        elif not self.site.is_scratch:
            self.kept.append((state, value))

    def bind(self, dim: Dim, sizes: Tensor, width: int | tf.Tensor | None = None) -> None:
        """Give `dim` its lengths, and the size of its axis with padding (by default the greatest length)."""
        if width is None:
            width = tf.maximum(tf.reduce_max(sizes.raw), 0)
        self._extents[dim] = _Extent(sizes, width)

    def is_bound(self, dim: Dim) -> bool:
        """Whether the lengths of `dim` are known here."""
        if dim.size is not None or dim in self._extents:
            return True
        return dim.formula is not None and all(map(self.is_bound, _operand_dims(dim.formula)))

    def sizes(self, dim: Dim) -> Tensor:
        """The lengths along `dim`: int32, over the dims that they depend on (the batch, perhaps a beam, or none)."""
        return self._extent(dim).sizes

    def width(self, dim: Dim) -> int | tf.Tensor:
        """The size of the axis `dim`, padding included."""
        return self._extent(dim).width if dim.size is None else dim.size

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, once for each `key`. What is computed in a scope is forgotten when the scope ends."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def keep_only_living_dims(self) -> None:
        """For a step that runs eagerly, and makes new dims without end: let their lengths go when they do."""
        self._extents = ChainMap(weakref.WeakKeyDictionary(self._extents))

    def blank(self, iteration: tf.Tensor) -> RunContext:
        """A context with the same settings, for another trace: it knows no lengths. `iteration` seeds its draws."""
        run = copy.copy(self)
        run._iteration = run._batch_counter = iteration
        run._extents, run._memo, run._values, run._tokens = ChainMap(), ChainMap(), {}, []
        return run

    def trim_memo(self) -> None:
        """For a step that runs eagerly: forget what `memo` holds, once that is much."""
        if len(self._memo.maps[0]) > _MAX_EAGER_MEMOS:
            self._memo.clear()

    @contextmanager
    def scope(
        self, iteration: tf.Tensor | None = None, *, restrict: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[None]:
        """Enter the body of a loop or branch. Sizes and masks made in it stay in it.

        `iteration` makes random numbers differ between the steps of a loop. If the body works on a part of the
        batch, `restrict` cuts the lengths down to that part.
        """
        saved = self._extents, self._memo, self._iteration
        self._extents, self._memo = self._extents.new_child(), self._memo.new_child()
        if restrict:
            self._memo = ChainMap()
            self._extents.update({dim: _Extent(restrict(e.sizes), e.width) for dim, e in saved[0].items()})
        if iteration is not None:
            self._iteration = self._iteration * 1_000_003 + tf.cast(iteration, tf.int64)
        try:
            yield
        finally:
            self._extents, self._memo, self._iteration = saved

    @contextmanager
    def at(self, site: Site) -> Iterator[None]:
        """Build the block at `site`."""
        saved, self.site = self.site, site
        try:
            yield
        finally:
            self.site = saved

    @property
    def iteration(self) -> tf.Tensor:
        """A number that grows from each step of a loop to the next."""
        return self._iteration

    def random_seed(self, name: str, *, per_iteration: bool = True) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`: a function of the seed, step, batch and replica, and of `name`."""
        digest = hashlib.blake2b(f"{self.seed} {self.replica} {name}".encode(), digest_size=7).digest()
        counter = self._iteration if per_iteration else self._batch_counter
        with hoisted(counter):
            return tf.stack([tf.constant(int.from_bytes(digest, "little"), tf.int64), counter])

    def _extent(self, dim: Dim) -> _Extent:
        if dim in self._extents:
            return self._extents[dim]
        if dim.size is not None:
            return _Extent(Tensor(tf.constant(dim.size)), dim.size)
        if (formula := dim.formula) is None:
            raise UserError(f"the lengths of the dim {dim} are not known here.", "No input or earlier layer has it.")
        return self.memo(dim, lambda: self._evaluate(formula))

    def _evaluate(self, formula: Formula) -> _Extent:
        extents = {dim: self._extent(dim) for dim in _operand_dims(formula) if dim.size is None}
        dims = list(dict.fromkeys(dim for extent in extents.values() for dim in extent.sizes.dims))

        def fold(values: dict[Dim, Any]) -> tf.Tensor:
            operands = [values.get(op, op.size) if isinstance(op, Dim) else op for op in formula.operands]
            with hoisted(*operands):
                return tf.maximum(functools.reduce(OPERATORS[formula.symbol], operands), 0)

        sizes = fold({dim: extent.sizes.raw_as(dims) for dim, extent in extents.items()})
        return _Extent(Tensor(sizes, dims), fold({dim: extent.width for dim, extent in extents.items()}))


def current_run() -> RunContext:
    """The run context that was entered last."""
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError("this needs a RunContext: use `with RunContext(...):`") from None


def axis_names(dim: Dim) -> list[str]:
    """The names that the layers of the current run, if there is one, have given to `dim`."""
    return run.axis_names.get(dim, []) if (run := _current.get(None)) else []


def _operand_dims(formula: Formula) -> list[Dim]:
    return [operand for operand in formula.operands if isinstance(operand, Dim)]
