"""Turns an op's arguments into tensors and checks what is known of their shapes before the op runs."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import after, is_step_on_gpu, on_host


class Arguments:
    """The arguments of one call. A layout such as "T L+1 4H 3" names the axes; equal names must have equal sizes.

    A first axis "*" stands for any number of axes, the same in all arguments.
    """

    def __init__(self, op: str, dtype: tf.DType | None = None, **known_sizes: int) -> None:
        self._op = op
        self.dtype = dtype
        self._sizes = {"": 1, **known_sizes}
        self._leading: list[str] | None = None
        self._seen: list[tuple[str, tf.Tensor, str]] = []

    def floats(self, name: str, value: Any, layout: str) -> tf.Tensor:
        """A float tensor. The first one sets the dtype for all."""
        tensor = tf.convert_to_tensor(value, dtype_hint=self.dtype)
        self.dtype = self.dtype or tensor.dtype
        if not tensor.dtype.is_floating or tensor.dtype != self.dtype:
            wanted = self.dtype.name if self.dtype.is_floating else "a float type"
            raise TypeError(f"{self._op}: {name} is {tensor.dtype.name}, but must be {wanted}")
        return self._add(name, tensor, layout)

    def floats_or_zeros(self, name: str, value: Any, layout: str) -> tf.Tensor:
        """Like `floats`, with zeros for None. Earlier arguments must have named the axes."""
        if value is None:
            value = tf.zeros([self._size(axis) for axis in self._axes(layout)], self.dtype)
        return self.floats(name, value, layout)

    def floats_or_empty(self, name: str, value: Any, layout: str) -> tf.Tensor:
        """Like `floats`, with an empty vector for None. An earlier argument must have set the dtype."""
        return tf.constant([], self.dtype) if value is None else self.floats(name, value, layout)

    def ints_or_empty(self, name: str, value: Any, layout: str) -> tf.Tensor:
        """Like `ints`, with an empty vector for None."""
        return tf.constant([], tf.int32) if value is None else self.ints(name, value, layout)

    def ints(self, name: str, value: Any, layout: str) -> tf.Tensor:
        """An int32 tensor."""
        tensor = tf.convert_to_tensor(value, dtype_hint=tf.int32)
        if tensor.dtype != tf.int32:
            raise TypeError(f"{self._op}: {name} is {tensor.dtype.name}, but must be int32")
        return self._add(name, tensor, layout)

    def alignment(
        self, layout: str, logits: Any, logit_lengths: Any, targets: Any, target_lengths: Any, blank_index: Any
    ) -> tuple[tf.Tensor, ...]:
        """The five arguments of an op that aligns logits of the given `layout` with targets."""
        return (
            self.floats("logits", logits, layout),
            self.ints("logit_lengths", logit_lengths, "B"),
            self.ints("targets", targets, "B L"),
            self.ints("target_lengths", target_lengths, "B"),
            self.ints("blank_index", blank_index, ""),
        )

    def shaped(self, tensor: tf.Tensor, layout: str) -> tf.Tensor:
        """`tensor`, a result, with all the static sizes that the arguments reveal."""
        tensor.set_shape([self._static_size(axis) for axis in self._axes(layout)])
        return tensor

    def checked(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """`tensors`, behind run-time checks of the sizes that are not static. Else a fallback would broadcast."""
        if is_step_on_gpu():
            return list(tensors)
        asserts = []
        for name, tensor, layout in self._seen:
            if not tensor.shape.is_fully_defined():
                shape, wanted = tf.shape(tensor), [self._size(axis) for axis in self._axes(layout)]
                message = [f"{self._op}: {name} has shape", shape, f"but must be {_show(layout)} =", wanted]
                with on_host():
                    asserts.append(tf.debugging.Assert(tf.reduce_all(tf.equal(shape, wanted)), message))
        return after(asserts, *tensors)

    def _add(self, name: str, tensor: tf.Tensor, layout: str) -> tf.Tensor:
        if layout.startswith("*") and self._leading is None:
            if tensor.shape.rank is None:
                raise ValueError(f"{self._op}: {name} must have a known number of axes")
            self._leading = [f"*{index}" for index in range(tensor.shape.rank + 1 - len(layout.split()))]
        axes = self._axes(layout)
        if tensor.shape.rank is None:
            tensor = tf.ensure_shape(tensor, [None] * len(axes))
        fits = tensor.shape.rank == len(axes)
        for axis, size in zip(axes, tensor.shape, strict=False):
            if fits and size is not None:
                factor, letter, offset = _split(axis)
                fits = factor * self._sizes.setdefault(letter, max(size - offset, 0) // factor) + offset == size
        if not fits:
            known = "".join(f", {key} = {size}" for key, size in self._sizes.items() if key and key in layout)
            raise ValueError(
                f"{self._op}: {name} has shape {tensor.shape.as_list()}, but must be {_show(layout)}{known}"
            )
        self._seen.append((name, tensor, layout))
        return tensor

    def _axes(self, layout: str) -> list[str]:
        return [*(self._leading or []), *layout.split()[1:]] if layout.startswith("*") else layout.split()

    def _static_size(self, axis: str) -> int | None:
        factor, letter, offset = _split(axis)
        return factor * self._sizes[letter] + offset if letter in self._sizes else None

    def _size(self, axis: str) -> int | tf.Tensor:
        if (size := self._static_size(axis)) is not None:
            return size
        factor, letter, offset = _split(axis)
        return next(
            tf.maximum(tf.shape(tensor)[index] - _split(other)[2], 0) // _split(other)[0] * factor + offset
            for _, tensor, layout in self._seen
            for index, other in enumerate(self._axes(layout))
            if _split(other)[1] == letter
        )


def input_gradients(op: tf.Operation, *gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
    """`gradients`, one for each input of `op`, with the static shapes of those inputs."""
    for gradient, tensor in zip(gradients, op.inputs, strict=True):
        if gradient is not None:
            gradient.set_shape(tensor.shape)
    return list(gradients)


def _split(axis: str) -> tuple[int, str, int]:
    """The factor, the name and the offset of an axis: 4, "H" and 1 for "4H+1"."""
    term, _, offset = axis.partition("+")
    factor, letter = (int(term[0]), term[1:]) if term[0].isdigit() else (1, term)
    return factor, letter, int(offset or 0)


def _show(layout: str) -> str:
    return f"[{', '.join(layout.split())}]"
