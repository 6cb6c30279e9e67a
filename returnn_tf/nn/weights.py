"""Weights in the packed form that products without a gradient read."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.nn import kernels
from returnn_tf.tensor import current_run
from returnn_tf.tensor.hoisting import hoisted

_LARGE_EMBEDDING = 2**16


class GradientOfPackedWeights(UserError):
    """A network asks for the gradient of weights that it has packed. The engine then traces it without packing."""


def packed(weights: tf.Tensor, *, transposed: bool = False) -> native_ops.PackedMatrix:
    """`weights` [inputs, outputs] or, if `transposed`, [outputs, inputs], packed outside of all loops that allow it.

    Parameters take the target's type of weights, and are packed again only when they have changed. Any other matrix
    keeps its values, and is packed in each run.
    """
    run = current_run()

    def pack() -> native_ops.PackedMatrix:
        is_parameter = _is_made_of_parameters(weights)
        dtype = run.target.weights if is_parameter else "float32"
        with hoisted(weights), kernels.target_ops():
            return native_ops.PackedMatrix(weights, dtype, transposed=transposed, keep=is_parameter and not run.train)

    return run.memo(("packed", weights.ref(), transposed), pack)


def should_pack(weights: tf.Tensor) -> bool:
    """Whether a product with the matrix `weights`, at the place that is being built, takes it `packed`."""
    run = current_run()
    if run.site.is_scratch or run.train or weights.dtype != tf.float32 or not weights.shape.is_fully_defined():
        return False
    if tf.executing_eagerly():  # There, nothing is kept from batch to batch.
        return run.target.rounds_weights
    return kernels.is_searching_on_cpu() or (run.target.keeps_packed_weights and _is_made_of_parameters(weights))


def refuse_if_packed(x: tf.Tensor) -> None:
    """Before a gradient for `x` is taken. It would lack the share of all products that read `x` in a packed form."""
    seen, stack = set(), x.consumers() if tf.is_symbolic_tensor(x) else []
    while stack:
        if native_ops.MatrixForm.made_by(op := stack.pop()):
            hint = "Remove the key 'weights_dtype'." if current_run().target.rounds_weights else None
            raise GradientOfPackedWeights("weights that are packed for inference have no gradient.", hint)
        if op not in seen:
            seen.add(op)
            stack += [reader for y in op.outputs if y.dtype.is_floating for reader in y.consumers()]


def is_embedding(weights: tf.Tensor, labels: tf.Tensor) -> bool:
    """Whether to take the rows of `weights` by `embedded`. That lets a large parameter stay packed for products."""
    run = current_run()
    if run.site.is_scratch or run.train or not run.target.keeps_packed_weights or run.target.rounds_weights:
        return False
    is_parameter = tf.is_symbolic_tensor(weights) and weights.op.type == "ReadVariableOp"
    is_large = weights.shape.rank == 2 and (weights.shape.num_elements() or 0) >= _LARGE_EMBEDDING
    has_types = (weights.dtype, labels.dtype) == (tf.float32, tf.int32)
    return is_parameter and is_large and has_types and kernels.may_use_optional_ops()


def embedded(weights: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """`tf.gather(weights, labels)`, if `is_embedding`."""
    with hoisted(weights):
        table = native_ops.EmbeddingTable(weights)
    with hoisted(weights, labels):
        return table.rows(labels)


def _is_made_of_parameters(weights: tf.Tensor) -> bool:
    """Whether it depends on variables, and otherwise only on constants. A value that is no graph's counts as such."""
    if not tf.is_symbolic_tensor(weights):
        return True
    seen, stack, has_variable = set(), [weights], False
    while stack:
        op = (tensor := stack.pop()).op
        if tensor.dtype == tf.resource:
            has_variable = True
        elif op.type.startswith("Placeholder"):
            outer = next((outer for outer, inner in getattr(op.graph, "captures", ()) if inner is tensor), None)
            if not tf.is_symbolic_tensor(outer):
                return False
            stack.append(outer)
        elif op not in seen:
            seen.add(op)
            stack += op.inputs
    return has_variable
