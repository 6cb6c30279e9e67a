"""Many layers of a decoder's step in one op. This file writes the program that tf/fused_step_op.cc reads."""

from __future__ import annotations

import copy
import enum
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._packed_matrix import ACTIVATIONS, GATINGS
from returnn_tf.native_ops.fallbacks import fused_step as fallback
from returnn_tf.native_ops.step_values import (
    Activation,
    Attention,
    Columns,
    Combination,
    NewCache,
    Norm,
    Product,
    Rows,
    Value,
    Vector,
    in_order,
)


@tf.autograph.experimental.do_not_convert
def fused_step(
    wanted: Sequence[Value], is_active: tf.Tensor, known: Mapping[Value, tf.Tensor] | None = None
) -> list[tf.Tensor]:
    """Compute values of `native_ops.step_values` by one op. It has no gradient.

    Args:
        wanted: The values.
        is_active: int32 [B, K]. A hypothesis with 0 costs nothing, gets rows of zeros, and leaves the caches alone.
        known: The rows [B, K, ...] of values that an earlier call has computed.

    Returns:
        [B, K, width] for each of `wanted`. A `NewCache` takes over the old one's memory if it has the same capacity
        and nothing else refers to that.

    Example:
        >>> from returnn_tf import native_ops
        >>> from returnn_tf.native_ops import step_values
        >>> x = step_values.Rows(2, tf.constant([[[3.0, -1.0], [5.0, 5.0]]]))
        >>> y = step_values.Combination(2, x, step_values.Activation(2, x, "relu"), "add")
        >>> native_ops.fused_step([y], is_active=[[1, 0]])[0].numpy().tolist()
        [[[6.0, -1.0], [0.0, 0.0]]]
    """
    is_active = tf.convert_to_tensor(is_active, tf.int32)
    values = in_order(wanted, known or {})
    given: dict[Value, tf.Tensor] = {value: value.tensor for value in values if isinstance(value, Rows)}
    given |= {value: known[value] for value in values if known and value in known}
    ops = _library.ops_for(next(iter(given.values())).dtype)
    if not ops or any(isinstance(value, Product) and value.matrix.words is None for value in values):
        return fallback.fused_step(values, wanted, given, is_active)
    program = _Program(_with_epilogues(values, wanted, given), wanted)
    outputs = ops.returnn_fused_step([tf.constant(program.code), is_active, *program.inputs], program.num_outputs)
    for value in wanted:
        outputs[program.output_of(value)].set_shape(_shape(value, is_active.shape))
    return [outputs[program.output_of(value)] for value in wanted]


def _shape(value: Value, rows: tf.TensorShape) -> list[int | None]:
    if not isinstance(value, NewCache):
        return [*rows, value.width]
    heads = value.attention.heads
    return [rows[0], None, rows[1], heads.num_heads, heads.value_size if value.part else heads.key_size]


def _with_epilogues(
    values: Sequence[Value], wanted: Sequence[Value], given: Mapping[Value, tf.Tensor]
) -> dict[Value, Value]:
    """How to compute each value. A product takes in the activation, gate and sum that are its only readers."""
    plan = {value: Rows(value.width, given[value]) if value in given else value for value in values}
    readers = Counter([*wanted, *(operand for how in plan.values() for operand in how.operands)])

    def product_behind(value: Value, reads: int = 1) -> Product | None:
        how = plan[value]
        return how if isinstance(how, Product) and readers[value] == reads and not how.residual else None

    def bare_product_behind(value: Value, reads: int = 1) -> Product | None:
        how = product_behind(value, reads)
        return how if how and not (how.activation or how.gating) else None

    def fold(value: Value, product: Product, absorbed: Sequence[Value], **changes: object) -> bool:
        plan[value] = copy.copy(product)
        vars(plan[value]).update(changes, width=value.width)
        for each in absorbed:
            del plan[each]
        return True

    def fold_gate(value: Value, activated: Value, factor: Value) -> bool:
        if not isinstance(activation := plan[activated], Activation):
            return False
        first, second = plan[activation.x], plan[factor]
        if not (isinstance(first, Columns) and isinstance(second, Columns) and first.x is second.x):
            return False
        product, absorbed = bare_product_behind(first.x, reads=2), [activated, activation.x, factor]
        if not product or product.width != 2 * value.width or {first.start, second.start} != {0, value.width}:
            return False
        gating = "second" if first.start else "first"
        is_private = all(readers[each] == 1 for each in absorbed)
        return is_private and fold(value, product, [*absorbed, first.x], activation=activation.name, gating=gating)

    def fold_sum(value: Value, term: Value, residual: Value) -> bool:
        product = product_behind(term)
        return product is not None and fold(value, product, [term], residual=residual)

    for value in values:
        how = plan[value]
        if isinstance(how, Activation) and (product := bare_product_behind(how.x)):
            fold(value, product, [how.x], activation=how.name)
        elif isinstance(how, Combination):
            fold_pair = fold_sum if how.kind == "add" else fold_gate
            if not fold_pair(value, how.other, how.x):
                fold_pair(value, how.x, how.other)
    return plan


class _Operation(enum.IntEnum):
    """`RtfStepOperation` of kernels/search_api.h."""

    GATHER, SCATTER, NORM, PRODUCT, ACTIVATE, ADD, MULTIPLY, ATTEND = range(8)


_NOWHERE, _SCRATCH, _RESULT, _ONE_ROW_FOR_ALL = range(4)


class _Location(NamedTuple):
    """Rows, as the program names them."""

    place: int = _NOWHERE
    position: int = 0
    column: int = 0
    stride: int = 0


class _Scratch:
    """Hands out columns of the scratch memory. Reusing them at once keeps a step's values in the CPU's cache."""

    def __init__(self) -> None:
        self.width = 0
        self._taken: dict[int, int] = {}  # the end for each start

    def take(self, width: int) -> _Location:
        # An odd number of cache lines puts neighbouring rows into different sets of the cache.
        start, stride = 0, (-(-width // 16) | 1) * 16
        for other in sorted(self._taken):
            if start + stride > other:
                start = self._taken[other]
        self._taken[start] = start + stride
        self.width = max(self.width, start + stride)
        return _Location(_SCRATCH, start, 0, stride)

    def release(self, location: _Location) -> None:
        if location.place == _SCRATCH:
            del self._taken[location.position]


class _Program:
    """`code` and the `inputs` that follow it and `is_active`, for a plan from `_with_epilogues`."""

    def __init__(self, plan: Mapping[Value, Value], wanted: Sequence[Value]) -> None:
        self.inputs: list[tf.Tensor] = []
        self._plan, self._scratch = plan, _Scratch()
        self._instructions: list[int] = []
        self._input_numbers: dict[int, int] = {}
        self._locations: dict[Value, _Location] = {}
        results = list(dict.fromkeys(value for value in wanted if not isinstance(value, NewCache)))
        self._outputs = {value: index for index, value in enumerate(results)}
        self._first_cache_outputs: dict[Value, int] = {}
        self.num_outputs = len(results)

        last_readers = {self._owner(operand): value for value, how in plan.items() for operand in how.operands}
        for value, how in plan.items():
            self._compute(value, how)
            for owner in dict.fromkeys(map(self._owner, [*how.operands, value])):
                if last_readers.get(owner, owner) is value and owner in self._locations:
                    self._scratch.release(self._locations[owner])
        for value in results:
            self._write(_Operation.SCATTER, value.width, value, [])
        self.code = [self._scratch.width, len(results), *(value.width for value in results), *self._instructions]

    def output_of(self, value: Value) -> int:
        if isinstance(value, NewCache):
            return self._first_cache_outputs[value.attention] + value.part
        return self._outputs[value]

    def _owner(self, value: Value) -> Value:
        """The value whose memory holds this one."""
        how = self._plan[value]
        return self._owner(how.x) if isinstance(how, Columns) and value not in self._outputs else value

    def _compute(self, value: Value, how: Value) -> None:
        at = self._locations
        if isinstance(how, Columns | Vector):
            view = self._vector(how.tensor) if isinstance(how, Vector) else _shifted(at[how.x], how.start)
            if value in self._outputs:
                self._write(_Operation.ACTIVATE, how.width, value, [*view, ACTIVATIONS.index(None)])
            else:
                at[value] = view
        elif isinstance(how, Rows):
            self._write(_Operation.GATHER, how.width, value, [self._input(how.tensor)])
        elif isinstance(how, Norm):
            options = [*self._vector(how.scale), self._input(how.bias), _bits(how.epsilon), int(how.rms)]
            self._write(_Operation.NORM, how.x.width, value, [*at[how.x], *options])
        elif isinstance(how, Product):
            options = [self._input(how.matrix.words), ACTIVATIONS.index(how.activation), GATINGS.index(how.gating)]
            options += [self._input(how.bias), *(at[how.residual] if how.residual else _Location())]
            self._write(_Operation.PRODUCT, how.x.width, value, [*at[how.x], *options])
        elif isinstance(how, Activation):
            self._write(_Operation.ACTIVATE, how.x.width, value, [*at[how.x], ACTIVATIONS.index(how.name)])
        elif isinstance(how, Combination):
            self._write(_Operation[how.kind.upper()], how.x.width, value, [*at[how.x], *at[how.other]])
        elif isinstance(how, Attention):
            self._write(_Operation.ATTEND, how.x.width, value, [*at[how.x], *self._attention_options(how)])

    def _attention_options(self, how: Attention) -> list[int]:
        options = [*how.heads, _bits(how.scale), self._input(how.frequencies)]
        for tensors in (how.shared, how.cache):
            options += [1, *map(self._input, tensors)] if tensors else [0]
        if how.cache:
            self._first_cache_outputs[how] = self.num_outputs
            self.num_outputs += 2
        return [*options, self._input(how.bias)]

    def _write(self, operation: _Operation, input_width: int, value: Value, operands: Sequence[int]) -> None:
        if value in self._outputs:
            self._locations[value] = _Location(_RESULT, self._outputs[value], 0, value.width)
        else:
            self._locations[value] = self._scratch.take(value.width)
        self._instructions += [int(operation), input_width, value.width, *self._locations[value], *operands]

    def _vector(self, tensor: tf.Tensor) -> _Location:
        return _Location(_ONE_ROW_FOR_ALL, self._input(tensor), 0, tensor.shape[0])

    def _input(self, tensor: tf.Tensor | None) -> int:
        if tensor is None:
            return -1
        if id(tensor) not in self._input_numbers:
            self._input_numbers[id(tensor)] = 2 + len(self.inputs)
            self.inputs.append(tensor)
        return self._input_numbers[id(tensor)]


def _shifted(location: _Location, columns: int) -> _Location:
    return location._replace(column=location.column + columns)


def _bits(number: float) -> int:
    return struct.unpack("i", struct.pack("f", number))[0]
