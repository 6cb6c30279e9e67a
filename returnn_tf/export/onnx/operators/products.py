"""Matrix products. An einsum becomes a MatMul too, for which ONNX Runtime packs constant weights."""

from __future__ import annotations

import string
from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.export.onnx.conversion import Translator, rank_of, translates
from returnn_tf.export.onnx.graph import Value
from returnn_tf.export.onnx.weights import matmul

_SPARE_LETTERS = [chr(code) for code in range(0x3B1, 0x3C9)]  # for the axes that "..." stands for


@translates("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(g: Translator, op: tf.Operation, *factors: Value) -> Value:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    operands = list(factors)
    for index, flag in enumerate(flags):
        if op.get_attr(flag):
            rank = rank_of(op.inputs[index])
            operands[index] = g.transpose(factors[index], [*range(rank - 2), rank - 1, rank - 2])
    return matmul(g, *operands)


@translates("Einsum")
def _einsum(g: Translator, op: tf.Operation, *factors: Value) -> Value:
    equation = op.get_attr("equation").decode()
    terms = equation.replace("->", ",").split(",")
    *inputs, result = (_spelt_out(term, rank_of(x)) for term, x in zip(terms, [*op.inputs, *op.outputs], strict=True))
    is_product = len(inputs) == 2 and all(len(set(term)) == len(term) for term in inputs)
    if not is_product or not set(inputs[0]) ^ set(inputs[1]) <= set(result):
        letters = dict(zip(dict.fromkeys("".join(inputs)), string.ascii_lowercase, strict=False))
        renamed = f"{','.join(inputs)}->{result}".translate(str.maketrans(letters))
        return g.op("Einsum", *factors, equation=renamed)
    (a, b), (left, right) = factors, inputs
    if a.array is not None and b.array is None:
        (b, a), (right, left) = factors, inputs
    shared = [axis for axis in left if axis in right and axis in result]
    summed = [axis for axis in left if axis in right and axis not in result]
    rows, columns = [axis for axis in left if axis not in right], [axis for axis in right if axis not in left]
    sizes = {axis: g.size(x, n) for x, term in [(b, right), (a, left)] for n, axis in enumerate(term)}
    for tensor, term in zip(op.inputs, inputs, strict=True):
        sizes |= {
            axis: g.constant(n, "int64") for axis, n in zip(term, tensor.shape, strict=True) if n not in (None, 1)
        }
    # Without shared axes, MatMul itself takes all leading axes of the first factor as rows.
    row_groups = [rows] if shared or not rows else [[axis] for axis in rows]
    a = _grouped(g, a, left, shared, [*row_groups, summed], sizes)
    b = _grouped(g, b, right, shared, [summed, columns], sizes)
    y, order = matmul(g, a, b), [*shared, *rows, *columns]
    if any(len(group) != 1 for group in [*row_groups, columns]):
        y = g.reshape(y, g.vector(g.op("Shape", y, end=len(shared)), *(sizes[axis] for axis in [*rows, *columns])))
    return g.transpose(y, map(order.index, result))


def _spelt_out(term: str, rank: int) -> str:
    return term.replace("...", "".join(reversed(_SPARE_LETTERS[: max(rank - len(term) + 3, 0)])))


def _grouped(
    g: Translator, x: Value, term: str, shared: list[str], groups: Sequence[list[str]], sizes: dict[str, Value]
) -> Value:
    """`x`, whose axes are `term`, with the `shared` axes first, which may broadcast, and then one for each group."""
    x = g.transpose(x, [term.index(axis) for group in [shared, *groups] for axis in group])
    if all(len(group) == 1 for group in groups):
        return x
    if x.array is not None:
        lengths = iter(x.array.shape[len(shared) :])
        merged = [tf.TensorShape([next(lengths) for _ in group]).num_elements() for group in groups]
        return g.reshape(x, [*x.array.shape[: len(shared)], *merged])
    products = [g.op("ReduceProd", g.vector(1, *(sizes[axis] for axis in group))) for group in groups]
    return g.reshape(x, g.vector(g.op("Shape", x, end=len(shared)), *products))
