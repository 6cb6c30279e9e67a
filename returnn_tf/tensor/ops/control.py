"""Loops over tensors with dims."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
import tree

from returnn_tf.tensor.dim import Dim
from returnn_tf.tensor.gpu import builds_for_gpu
from returnn_tf.tensor.gpu import loop as gpu_loop
from returnn_tf.tensor.ops.broadcast import adapt, expand_to
from returnn_tf.tensor.run import current_run
from returnn_tf.tensor.template import Template
from returnn_tf.tensor.tensor import Tensor

State = TypeVar("State")


def while_loop(condition: Callable[[State], tf.Tensor], body: Callable[[State], State], initial: State) -> State:
    """`tf.while_loop` over a nest that may hold `Tensor`s. These keep their dims; dynamic axes may change width."""
    slots = tree.flatten(initial)

    def pack(raws: Any) -> State:
        values = [s.with_raw(raw) if isinstance(s, Tensor) else raw for s, raw in zip(slots, raws, strict=True)]
        return tree.unflatten_as(initial, values)

    def unpack(state: State) -> list[Any]:
        pairs = zip(slots, tree.flatten(state), strict=True)
        return [expand_to(adapt(x, s), s.dims).raw if isinstance(s, Tensor) else x for s, x in pairs]

    final = raw_loop(
        lambda *raws: condition(pack(raws)),
        lambda *raws: unpack(body(pack(raws))),
        [slot.raw if isinstance(slot, Tensor) else slot for slot in slots],
        [tf.TensorShape(slot.shape) for slot in slots],
    )
    return pack(final)


def raw_loop(
    condition: Callable[..., tf.Tensor],
    body: Callable[..., Any],
    initial: Sequence[Any],
    shapes: Sequence[Any] | None = None,
) -> Any:
    """`tf.while_loop`, in the form that suits the target. `shapes` are its shape invariants."""
    if tf.executing_eagerly() or not builds_for_gpu():
        return tf.while_loop(condition, body, initial, shapes)
    shapes = shapes or tf.nest.map_structure(lambda x: tf.convert_to_tensor(x).shape, initial)
    return gpu_loop.while_loop(condition, body, initial, shapes)


def new_stack(template: Template) -> tf.Tensor:
    """An empty list for frames like `template`, to be carried through a loop."""
    shape = tf.constant([-1 if size is None else size for size in template.shape], tf.int32)
    return tf.raw_ops.EmptyTensorList(element_shape=shape, max_num_elements=-1, element_dtype=template.dtype)


def push(stack: tf.Tensor, frame: Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListPushBack(input_handle=stack, tensor=frame.raw)


def stacked(stack: tf.Tensor, template: Template, dim: Dim) -> Tensor:
    """The frames of `stack` along a new first axis `dim`."""
    shape = tf.convert_to_tensor([current_run().width(d) for d in template.dims], tf.int32)
    raw = tf.raw_ops.TensorListStack(input_handle=stack, element_shape=shape, element_dtype=template.dtype)
    return Tensor.of(template, raw, [dim, *template.dims])
