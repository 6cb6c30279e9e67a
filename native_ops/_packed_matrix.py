"""Weights that are packed for inference, in float32, bfloat16 or int8, and the products with them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments
from returnn_tf.native_ops._lstm import lstm
from returnn_tf.native_ops.fallbacks import packed_matrix as fallback

WeightsDtype = Literal["auto", "float32", "bfloat16", "int8"]
Gating = Literal[None, "first", "second"]

# The kernels know a choice by its place in these lists: see kernels/matrix_api.h.
WEIGHTS_DTYPES = list(get_args(WeightsDtype))
ACTIVATIONS = list(fallback.ACTIVATIONS)
GATINGS = list(get_args(Gating))


class PackedMatrix:
    """A matrix [I, O] in the order, and the type, in which products read it fastest. It gets no gradient.

    `tf.matmul` reorders the weights in every call, which takes long beside a product with few rows. Here that happens
    in the constructor: call it outside of loops. A row of a product depends on that row of the input alone.

    Args:
        weights: [I, O] or, if `transposed`, [O, I], of a static shape. A transposed filter [O, channels, taps] has
            its inputs tap by tap, as `packed_conv` takes them.
        dtype: "auto" takes 16-bit floats if they hold every value exactly, and else float32. "int8" has a scale for
            each output.
        transposed: Whether the outputs come first in `weights`.
        keep: In a graph, whether the packed form is kept from run to run, for as long as the weights stay the same.
            They must come from variables and constants, not from an array that is fed.

    Example:
        >>> from returnn_tf import native_ops
        >>> matrix = native_ops.PackedMatrix(tf.ones([3, 1]), "bfloat16")
        >>> matrix.multiply(tf.ones([2, 3]), bias=[1.0], activation="relu").numpy().tolist()
        [[4.0], [4.0]]
    """

    words: tf.Tensor | None
    """What native ops take as the matrix: int32 [P]. None where the fallback serves."""

    def __init__(
        self, weights: tf.Tensor, dtype: WeightsDtype = "auto", *, transposed: bool = False, keep: bool = False
    ) -> None:
        args = Arguments("PackedMatrix")
        is_filter = transposed and tf.is_tensor(weights) and weights.shape.rank == 3
        weights = args.floats("weights", weights, "O C P" if is_filter else "O I" if transposed else "I O")
        if not weights.shape.is_fully_defined():
            raise ValueError(f"PackedMatrix: weights has shape {weights.shape}, but must have a static one")
        shape = (weights.shape[0], weights.shape[1:].num_elements()) if is_filter else weights.shape
        self.inputs, self.outputs = shape[::-1] if transposed else shape
        self._dtype, self._ops = weights.dtype, _library.ops_for(weights.dtype)
        kind = _number("dtype", dtype, WEIGHTS_DTYPES)
        if self._ops:
            keep = keep and tf.is_symbolic_tensor(weights)  # The kernel of an eager op lives as long as the process.
            self.words = self._ops.returnn_pack_matrix(weights, type=kind, transposed=transposed, keep=keep)
            self.words.set_shape([None])
        else:
            weights = tf.reshape(tf.transpose(weights, [0, 2, 1]), shape) if is_filter else weights
            self.words, self._values = None, fallback.rounded(tf.transpose(weights) if transposed else weights, dtype)

    def values(self) -> tf.Tensor:
        """The weights [I, O] as products see them: rounded to the packed type."""
        if self.words is None:
            return self._values
        values = self._ops.returnn_unpack_matrix(self.words, inputs=self.inputs, outputs=self.outputs)
        values.set_shape([self.inputs, self.outputs])
        return values

    @tf.autograph.experimental.do_not_convert
    def multiply(
        self,
        x: tf.Tensor,
        bias: tf.Tensor | None = None,
        *,
        activation: str | None = None,
        gating: Gating = None,
        residual: tf.Tensor | None = None,
        is_real: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """`residual + activation(x @ weights + bias)`: [..., I] -> [..., O].

        Args:
            x: The rows.
            bias: [O].
            activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or "relu_square".
            gating: Multiply the two halves of the outputs, of which the "first" or the "second" takes the activation.
                The result then has O / 2 features.
            residual: Of the result's shape.
            is_real: An int32 for each row, in one axis. A row with 0 is padding, which may give anything.
        """
        options = {
            "activation": _number("activation", activation, ACTIVATIONS),
            "gating": _number("gating", gating, GATINGS),
        }
        if gating and self.outputs % 2:
            raise ValueError(f"PackedMatrix: gating needs an even number of outputs, not {self.outputs}")
        width = self.outputs // 2 if gating else self.outputs
        args = Arguments("PackedMatrix", self._dtype, I=self.inputs, O=self.outputs, W=width)
        x = args.floats("x", x, "* I")
        bias = None if bias is None else args.floats("bias", bias, "O")
        residual = None if residual is None else args.floats("residual", residual, "* W")
        is_real = None if is_real is None else args.ints("is_real", is_real, "N")
        if self.words is None:
            return args.shaped(fallback.product(x, self._values, bias, activation, gating, residual), "* W")
        optional: list[Any] = [[] if each is None else [each] for each in (bias, residual)]
        optional.append([] if is_real is None else is_real)
        return args.shaped(self._ops.returnn_matrix_product(x, self.words, *optional, outputs=width, **options), "* W")


@tf.autograph.experimental.do_not_convert
def packed_lstm(
    x: tf.Tensor,
    w_recurrent: PackedMatrix,
    lengths: tf.Tensor,
    h0: tf.Tensor | None = None,
    c0: tf.Tensor | None = None,
    reverse: bool = False,
    *,
    bias: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Like `lstm`, on packed recurrent weights, which get no gradient.

    Example:
        >>> from returnn_tf import native_ops
        >>> weights = native_ops.PackedMatrix(tf.ones([8, 32]), "int8")
        >>> native_ops.packed_lstm(tf.ones([5, 2, 32]), weights, lengths=[5, 3])[0].shape.as_list()
        [5, 2, 8]
    """
    if w_recurrent.words is None:
        return lstm(x, w_recurrent.values(), lengths, h0, c0, reverse, bias=bias)
    args = Arguments("packed_lstm", tf.float32, H=w_recurrent.inputs)
    y, h, c, _, _ = _library.ops().returnn_packed_lstm(
        args.floats("x", x, "T B 4H"),
        w_recurrent.words,
        args.floats_or_zeros("bias", bias, "4H"),
        args.ints("lengths", lengths, "B"),
        args.floats_or_zeros("h0", h0, "B H"),
        args.floats_or_zeros("c0", c0, "B H"),
        reverse=reverse,
    )
    return args.shaped(y, "T B H"), args.shaped(h, "B H"), args.shaped(c, "B H")


class EmbeddingTable:
    """A matrix [labels, I] to look rows up in. Its variable may hold it packed, as a `transposed` `PackedMatrix` is.

    So an embedding that is tied to the output matrix is in memory once. Call the constructor outside of loops.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.EmbeddingTable(tf.constant([[1.0, 2.0], [3.0, 4.0]])).rows([1, 1]).numpy().tolist()
        [[3.0, 4.0], [3.0, 4.0]]
    """

    _MARK = "embedding_table"

    def __init__(self, weights: tf.Tensor) -> None:
        weights = Arguments("EmbeddingTable").floats("weights", weights, "O I")
        if not weights.shape.is_fully_defined():
            raise ValueError(f"EmbeddingTable: weights has shape {weights.shape}, but must have a static one")
        self._ops, self._weights = _library.ops_for(weights.dtype), weights
        if self._ops:
            self._weights = tf.identity(weights, self._MARK)  # A loop would hide which ops read the weights.

    @classmethod
    def is_made_by(cls, op: tf.Operation) -> bool:
        """Whether `op` is that of the constructor, whose result only the native op reads."""
        return op.type == "Identity" and bool(re.fullmatch(rf"(.*/)?{cls._MARK}(_\d+)?", op.name))

    def rows(self, labels: tf.Tensor) -> tf.Tensor:
        """int32 [...] -> [..., I]. A label that the matrix does not have is an error."""
        if not self._ops:
            return tf.gather(self._weights, labels)
        labels, (outputs, inputs) = tf.convert_to_tensor(labels, tf.int32), self._weights.shape
        flat = self._ops.returnn_matrix_rows(self._weights, tf.reshape(labels, [-1]), inputs=inputs, outputs=outputs)
        rows = tf.reshape(flat, tf.concat([tf.shape(labels), [inputs]], 0))
        rows.set_shape(labels.shape.concatenate([inputs]))
        return rows


@tf.RegisterGradient("ReturnnMatrixRows")
def _rows_gradient(op: tf.Operation, d_y: tf.Tensor) -> list[tf.Tensor | None]:
    return [tf.math.unsorted_segment_sum(d_y, op.inputs[1], op.get_attr("outputs")), None]


class MatrixForm(NamedTuple):
    """The arguments with which the native op packs a matrix. That op passes on a matrix that is packed already.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.MatrixForm("int8", transposed=False).is_lossless
        False
    """

    dtype: WeightsDtype
    transposed: bool

    @classmethod
    def made_by(cls, op: tf.Operation) -> MatrixForm | None:
        """None for an op that packs no matrix."""
        if op.type != "ReturnnPackMatrix":
            return None
        return cls(WEIGHTS_DTYPES[op.get_attr("type")], op.get_attr("transposed"))

    @property
    def is_lossless(self) -> bool:
        return self.dtype in ("auto", "float32")

    def pack(self, weights: Any) -> tf.Tensor:
        """The `words` of a `PackedMatrix`."""
        kind = WEIGHTS_DTYPES.index(self.dtype)
        return _library.ops().returnn_pack_matrix(weights, type=kind, transposed=self.transposed, keep=False)

    def unpack(self, words: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
        """The reverse of `pack`, for weights of that `shape`."""
        inputs, outputs = shape[::-1] if self.transposed else shape
        values = _library.ops().returnn_unpack_matrix(words, inputs=inputs, outputs=outputs)
        values.set_shape([inputs, outputs])
        return tf.transpose(values) if self.transposed else values


@tf.RegisterGradient("ReturnnMatrixProduct")
def _product_gradient(op: tf.Operation, d_y: tf.Tensor) -> list[tf.Tensor | None]:
    """By the fallback, since it serves only networks that differentiate in a forward pass."""
    x, words, *rest, _ = op.inputs
    x, *rest = map(tf.identity, [x, *rest])  # so that the tape tells `x` from a residual that is the same tensor
    given = [rest.pop(0) if op.get_attr(f"num_{name}") else None for name in ("bias", "residual")]
    activation, gating = ACTIVATIONS[op.get_attr("activation")], GATINGS[op.get_attr("gating")]
    shape = [x.shape[-1], op.get_attr("outputs") * (2 if gating else 1)]
    floats = [each for each in (x, *given) if each is not None]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        weights = MatrixForm("auto", False).unpack(words, shape)
        y = fallback.product(x, weights, given[0], activation, gating, given[1])
    d_x, *others = tape.gradient(y, floats, d_y)
    return [d_x, None, *others, None]


@tf.RegisterGradient("ReturnnPackedLstm")
def _lstm_gradient(op: tf.Operation, *d_outputs: tf.Tensor) -> list[tf.Tensor | None]:
    """Runs the LSTM again, since the op has kept nothing for a gradient."""
    x, words, bias, lengths, h0, c0 = op.inputs
    weights = MatrixForm("auto", False).unpack(words, [x.shape[-1] // 4, x.shape[-1]])
    # Copies, so that the tape tells apart two inputs that are the same tensor.
    x, bias, h0, c0 = floats = [tf.identity(each) for each in (x, bias, h0, c0)]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = lstm(x, weights, lengths, h0, c0, op.get_attr("reverse"), bias=bias)
    d_x, d_bias, d_h0, d_c0 = tape.gradient(outputs, floats, d_outputs[:3])
    return [d_x, None, d_bias, None, d_h0, d_c0]


def _number(name: str, choice: str | None, choices: list) -> int:
    if choice not in choices:
        raise ValueError(f"PackedMatrix: {name} is {choice!r}, but must be one of {choices}")
    return choices.index(choice)
