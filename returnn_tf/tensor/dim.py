"""Dims: the identities of tensor axes, and arithmetic on them."""

from __future__ import annotations

import enum
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, SupportsIndex

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.length_source import length_source


class DimKind(enum.Enum):
    """What an axis is for.

    The entries of a BATCH, BEAM or STEP axis are independent of each other, and axis descriptors count only BATCH.
    BEAM holds the hypotheses of a search, and STEP the frames of a loop for a layer that was moved out of it.
    """

    BATCH = "batch"
    BEAM = "beam"
    STEP = "step"
    SPATIAL = "spatial"
    FEATURE = "feature"
    # As configs spell them.
    Batch, Spatial, Time, Feature = BATCH, SPATIAL, SPATIAL, FEATURE


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "ceildiv": lambda a, b: (a + b - 1) // b,
}


class Formula(NamedTuple):
    """How a derived dim's size follows from others: `operands` folded from the left by a key of OPERATORS."""

    symbol: str
    operands: tuple[Dim | int, ...]


class Flag(int):
    """A truth value that may also be called, because rf code writes `dim.is_dynamic()`."""

    def __call__(self) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))


class Dim:
    """One axis of any number of tensors. Two dims are equal only if they are the same object.

    A static dim has a `size`. A dynamic one has none: the run context knows its length for each sequence.
    Arithmetic is memoised, so `a + b` is one dim however often it is written. Order matters: `b + a` is another.

    Args:
        dimension: The size of a static dim; None for a dynamic one; or an rf tensor with each sequence's length.
        name: The name that messages show.
        kind: One of `Dim.Types`, for layers that find axes by kind.
        description: Another word for `name`.
        vocab: The vocabulary, if the dim counts labels.
        dyn_size_ext: Another way to give the tensor of lengths.
        capacity: Has no effect, like `bounded_by`. Both serve back ends that need an upper bound on the lengths.

    Example:
        >>> time, mels = rf.Dim(None, name="time"), rf.Dim(40, name="mels")
        >>> time.dimension, (2 * mels).dimension, mels == rf.Dim(40, name="mels")
        (None, 80, False)
    """

    Types = DimKind

    def __init__(
        self,
        dimension: Any = None,
        *,
        name: str | None = None,
        kind: DimKind | None = None,
        description: str | None = None,
        vocab: Any = None,
        dyn_size_ext: Any = None,
        capacity: int | None = None,
        bounded_by: Dim | None = None,
    ) -> None:
        dimension = dyn_size_ext if dimension is None else dimension
        has_lengths = hasattr(dimension, "dims")
        self.size = None if has_lengths or dimension is None else _checked_size(dimension)
        self.name = name or description or getattr(dimension, "name", "unnamed")
        self.kind = kind or (DimKind.SPATIAL if self.size is None else DimKind.FEATURE)
        self.vocab, self.capacity = vocab, capacity
        self.stands_for: Dim | None = None
        self.match_priority = 0
        self.formula: Formula | None = None
        self.is_generated = False
        if has_lengths:
            self.dyn_size_ext = dimension

    @staticmethod
    def generated(name: str, size: int | None = None, kind: DimKind | None = None) -> Dim:
        """The dim that a layer makes where the user gave none. The same arguments give the same dim in every trace."""
        dim = _intern((name, size, kind), lambda: Dim(size, name=name, kind=kind))
        dim.is_generated = True
        return dim

    @staticmethod
    def derived(symbol: str, operands: Sequence[Dim | int]) -> Dim:
        """The dim with exactly this `Formula`."""
        return _derive(symbol, operands)

    @property
    def is_batch(self) -> bool:
        return self.kind is DimKind.BATCH

    @property
    def is_batch_like(self) -> bool:
        return self.kind in (DimKind.BATCH, DimKind.BEAM, DimKind.STEP)

    @property
    def is_dynamic(self) -> Flag:
        """Whether sequences have their own lengths along this dim, and so may be padded."""
        return _FLAGS[self.size is None and not self.is_batch]

    def __repr__(self) -> str:
        return self.name if self.size is None else f"{self.name}={self.size}"

    def __copy__(self) -> Dim:
        return self

    def __deepcopy__(self, memo: object) -> Dim:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """The batch dim, and a derived dim whose operands are the same, come out of a pickle as themselves."""
        if self is batch_dim:
            return "batch_dim"
        return (Dim.derived, tuple(self.formula)) if self.formula else super().__reduce_ex__(protocol)

    def __add__(self, other: Dim | int) -> Dim:
        return _as_dim(_sum([*_parts(self, "+"), *_parts(other, "+")]))

    def __radd__(self, other: int) -> Dim:
        return _as_dim(_sum([other, *_parts(self, "+")]))

    def __sub__(self, other: Dim | int) -> Dim:
        return self if other == 0 else _undo("+", self, other) or _derive("-", [self, other])

    def __mul__(self, other: Dim | int) -> Dim:
        return _as_dim(_sum([_product([*_parts(term, "*"), *_parts(other, "*")]) for term in _parts(self, "+")]))

    def __rmul__(self, other: int) -> Dim:
        return _as_dim(_product([other, *_parts(self, "*")]))

    def __floordiv__(self, other: Dim | int) -> Dim:
        return _divide("//", self, other)

    def ceildiv(self, other: Dim | int) -> Dim:
        """Division that rounds up."""
        return _divide("ceildiv", self, other)

    def without_first(self, symbol: str, first: Dim | int) -> Dim | None:
        """The `x` for which this dim was made as `first + x` (or `first * x`), if there is one."""
        parts, head = _parts(self, symbol), _parts(first, symbol)
        if len(parts) <= len(head) or parts[: len(head)] != head:
            return None
        return _as_dim((_sum if symbol == "+" else _product)(parts[len(head) :]))

    # The names by which configs and rf code use a dim. The framework itself needs none of them.

    @property
    def dimension(self) -> Any:
        return self.size

    @property
    def description(self) -> str:
        return self.name

    def short_repr(self) -> str:
        return repr(self)

    def get_same_base(self) -> Dim:
        return self

    def is_static(self) -> bool:
        return self.size is not None

    def is_batch_dim(self) -> bool:
        return self.is_batch

    def is_feature_dim(self) -> bool:
        return self.kind is DimKind.FEATURE

    def is_spatial_dim(self) -> bool:
        return self.kind is DimKind.SPATIAL

    def copy(
        self,
        same_as_self: bool = True,
        description: str | None = None,
        kind: Any = None,
        match_priority: int | None = None,
    ) -> Dim:
        """Another dim of the same lengths. With a `match_priority` it stands in for this one; see `Tensor.find_dim`."""
        if same_as_self and not match_priority:
            return self
        other = Dim(self.size, name=description or self.name, kind=kind or self.kind)
        other.vocab = self.vocab
        if same_as_self and match_priority:
            other.stands_for, other.match_priority = self, match_priority
        if self.size is None:
            length_source().share(self, other)
        return other

    def declare_same_as(self, other: Dim) -> None:
        """In a layer's config code, the one of two dynamic dims that has no lengths yet gets those of the other."""
        if other is not self and not length_source().tie(self, other):
            hint = "Use one dim for both, or rename it with rf.replace_dim(x, in_dim=..., out_dim=...)."
            raise UserError(f"declare_same_as is not implemented: {self} and {other} stay two dims.", hint)

    def sub_right(self, other: Dim | int) -> Dim:
        return self - other

    def sub_left(self, other: Dim | int) -> Dim:
        return self.without_first("+", other) or self - other

    def div_right(self, other: Dim | int) -> Dim:
        divisor = other if isinstance(other, int) else other.size
        if self.size is not None and divisor and self.size % divisor:
            raise UserError(f"{self} is not divisible by {other}.")
        return self // other

    __truediv__ = div_right

    def div_left(self, other: Dim | int) -> Dim:
        return self.without_first("*", other) or self.div_right(other)

    def ceildiv_right(self, other: Dim | int) -> Dim:
        return self.ceildiv(other)

    def ceildiv_left(self, other: Dim | int) -> Dim:
        return self.without_first("*", other) or self.ceildiv(other)

    # Lengths. A dim holds no tensors, so it asks the `LengthSource` of the code that is running.

    @property
    def dyn_size_ext(self) -> Any:
        """The lengths as an rf tensor. None if the dim is static, or if they are not known."""
        return None if self.size is not None else length_source().find(self)

    @dyn_size_ext.setter
    def dyn_size_ext(self, sizes: Any) -> None:
        length_source().declare(self, sizes)

    @property
    def dyn_size(self) -> Any:
        return None if self.dyn_size_ext is None else self.dyn_size_ext.raw_tensor

    @dyn_size.setter
    def dyn_size(self, sizes: Any) -> None:
        length_source().bind(self, sizes)

    def set_tag_on_size_tensor(self, x: Any, batch: Any = None, same_as_before: bool = False) -> Dim:
        self.dyn_size = x
        return self

    @staticmethod
    def get_tag_from_size_tensor(x: Any) -> Dim | None:
        return length_source().dim_of(x)

    def reset_eager(self) -> None:
        """Drop the lengths that it was given as an array."""
        length_source().forget(self)

    reset_raw = reset_batch_and_raw = reset_eager

    def is_dim_known(self) -> bool:
        return self.size is not None or length_source().is_known(self)

    def get_size_tensor(self, *, device: str | None = None) -> Any:
        return length_source().sizes(self)

    def get_dyn_size_ext_for_device(self, device: str | None) -> Any:
        return length_source().sizes(self)

    def get_size_tensor_or_int(self, *, device: str | None = None) -> Any:
        return length_source().sizes(self) if self.size is None else self.size

    def get_dim_value_tensor(self) -> Any:
        """The size of the axis, padding included: an int, or a scalar tensor."""
        return length_source().width(self) if self.size is None else self.size

    def get_dim_value(self) -> Any:
        """Like `get_dim_value_tensor`, but an int in eager mode, and TensorFlow's tensor in a layer's config code."""
        return length_source().raw_width(self) if self.size is None else self.size

    def need_masking(self) -> bool:
        """Whether sequences can differ in length along this dim."""
        return self.size is None and length_source().is_padded(self)

    def is_dynamic_seq_length(self) -> bool:
        return self.need_masking()

    def get_mask(self, *, dim_order: Any = None, device: str | None = None) -> Any:
        return length_source().mask(self)


def _checked_size(size: Any) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise UserError(f"the size of a dim is a whole number from 0, None or a tensor of lengths, not {size!r}.")
    return int(size)


_FLAGS = Flag(False), Flag(True)

batch_dim = Dim(name="batch", kind=DimKind.BATCH)

_interned: weakref.WeakValueDictionary[Hashable, Dim] = weakref.WeakValueDictionary()


def _intern(key: Hashable, make: Callable[[], Dim]) -> Dim:
    dim = _interned.get(key)
    if dim is None:
        dim = _interned[key] = make()
    return dim


def _derive(symbol: str, operands: Sequence[Dim | int]) -> Dim:
    formula = Formula(symbol, tuple(operands))
    dim = _intern(formula, lambda: _from_formula(formula))
    if dim.size is None and all(not isinstance(each, Dim) or each.size is not None for each in operands):
        dim.size = _from_formula(formula).size  # An operand has got its size since; see `ops.alias_dim`.
    return dim


def _from_formula(formula: Formula) -> Dim:
    dims = [operand for operand in formula.operands if isinstance(operand, Dim)]
    sizes = [operand.size if isinstance(operand, Dim) else operand for operand in formula.operands]
    names = [operand.name if isinstance(operand, Dim) else str(operand) for operand in formula.operands]
    name = f"({f' {formula.symbol} '.join(names)})"
    size = None if None in sizes else functools.reduce(OPERATORS[formula.symbol], sizes)
    if size is not None and size < 0:
        raise UserError(f"the dim {name} would have the negative size {size}.")
    kinds = {dim.kind for dim in dims}
    order = [DimKind.BATCH, DimKind.STEP, DimKind.FEATURE if size is not None else DimKind.SPATIAL]
    kind = next((kind for kind in order if kind in kinds), DimKind.SPATIAL)
    # Names would double in length with each layer of a densely connected network.
    dim = Dim(size, name=name if len(name) <= 200 else f"{name[:100]}...{name[-97:]}", kind=kind)
    dim.formula = formula
    dim.is_generated = any(dim.is_generated for dim in dims)
    return dim


def _as_dim(value: Dim | int) -> Dim:
    return value if isinstance(value, Dim) else Dim.generated("constant", value)


def _parts(value: Dim | int, symbol: str) -> list[Dim | int]:
    """The terms (for "+") or the factors (for "*") of `value`."""
    if isinstance(value, Dim) and value.formula and value.formula.symbol == symbol:
        return list(value.formula.operands)
    return [value]


def _sum(terms: Sequence[Dim | int]) -> Dim | int:
    """The sum in its normal form: without zeros, and with neighbouring multiples of one dim joined."""
    joined: list[Dim | int] = []
    for term in (term for term in terms if term != 0):
        count, factors = _as_multiple(term)
        last_count, last_factors = _as_multiple(joined[-1] if joined else 0)
        if factors and factors == last_factors:
            joined[-1] = _product([last_count + count, *factors])
        else:
            joined.append(term)
    return _derive("+", joined) if len(joined) > 1 else next(iter(joined), 0)


def _as_multiple(term: Dim | int) -> tuple[int, list[Dim | int]]:
    first, *rest = _parts(term, "*")
    return (first, rest) if isinstance(first, int) else (1, [first, *rest])


def _product(factors: Sequence[Dim | int]) -> Dim | int:
    """The product in its normal form: without ones, and with neighbouring numbers multiplied."""
    joined: list[Dim | int] = []
    for factor in (factor for factor in factors if factor != 1):
        if joined and isinstance(factor, int) and isinstance(joined[-1], int):
            joined[-1] *= factor
        else:
            joined.append(factor)
    return _derive("*", joined) if len(joined) > 1 else next(iter(joined), 1)


def _undo(symbol: str, whole: Dim, last: Dim | int) -> Dim | None:
    """The `x` for which `whole` was made as `x + last` (or `x * last`), if there is one."""
    parts, tail = _parts(whole, symbol), _parts(last, symbol)
    if len(parts) <= len(tail) or parts[-len(tail) :] != tail:
        return None
    return _as_dim((_sum if symbol == "+" else _product)(parts[: -len(tail)]))


def _divide(symbol: str, dim: Dim, divisor: Dim | int) -> Dim:
    if divisor == 1:
        return dim
    if isinstance(divisor, int) and dim.formula and dim.formula.symbol == symbol:
        base, earlier = dim.formula.operands
        if isinstance(earlier, int):
            return _derive(symbol, [base, earlier * divisor])
    return _undo("*", dim, divisor) or _derive(symbol, [dim, divisor])
