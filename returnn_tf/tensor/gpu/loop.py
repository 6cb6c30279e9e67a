"""A `tf.while_loop` for a GPU. A step reads back only whether to go on, and not even that if the host can tell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.tensor import tf_internals
from returnn_tf.tensor.gpu import index_checks
from returnn_tf.tensor.gpu.residence import Rewrite, known_to_host, move_constants_off_cpu

_Tensors = list[tf.Tensor]
_MOST_NUMBERS = 16  # in a tensor that is taken for a shape or a counter


def while_loop(
    condition: Callable[..., tf.Tensor], body: Callable[..., Any], initial: Sequence[Any], shapes: Sequence[Any]
) -> Any:
    """`tf.while_loop(condition, body, initial, shapes)`.

    A loop keeps int32 in host memory. Only the trace of the body shows whether such a variable depends on the GPU's
    values. So each has an int64 companion, and one of the two just passes through.
    """
    flat, flat_shapes = list(map(tf.convert_to_tensor, tf.nest.flatten(initial))), tf.nest.flatten(shapes)
    integers = [index for index, x in enumerate(flat) if x.dtype == tf.int32]
    on_gpu: set[int] = set()
    faults: _Tensors = []

    def goes_on(values: _Tensors) -> tf.Tensor:
        return tf.cast(tf.reshape(condition(*tf.nest.pack_sequence_as(initial, values)), []), tf.int32)

    def step(_: tf.Tensor, fault: tf.Tensor, old: _Tensors, companions: dict[int, tf.Tensor]) -> tuple[Any, ...]:
        with index_checks.faults_collected() as found:
            new = list(map(tf.convert_to_tensor, tf.nest.flatten(body(*tf.nest.pack_sequence_as(initial, old)))))
            flag = goes_on(new)
        faults.extend(found)
        for each in found:
            fault = tf.maximum(fault, each)
        ops = flag.graph.get_operations()
        known = known_to_host(ops, ())
        while more := {index for index in integers if not _is_known(new[index], known)} - on_gpu:
            on_gpu.update(more)
            known = known_to_host(ops, {old[index].ref() for index in on_gpu})
        rewrite = Rewrite(known)
        for index in sorted(on_gpu):
            rewrite.replace(old[index], companions[index])
        for op in ops:
            rewrite.visit(op)
        for x in [flag, *(new[index] for index in integers)]:
            rewrite.keep_on_host(x)
        move_constants_off_cpu(flag.graph)
        companions = companions | {index: rewrite.widened(rewrite[new[index]]) for index in sorted(on_gpu)}
        return rewrite[flag], fault, [old[i] if i in on_gpu else rewrite[x] for i, x in enumerate(new)], companions

    scalar = tf.TensorShape([])
    flag, fault, last, companions = tf.while_loop(
        lambda flag, *_: flag > 0,
        step,
        (goes_on(flat), tf.constant(0, tf.int64), flat, {index: tf.cast(flat[index], tf.int64) for index in integers}),
        (scalar, scalar, flat_shapes, {index: flat_shapes[index] for index in integers}),
    )
    loop = flag.op
    while loop.type == "Identity":
        loop = loop.inputs[0].op
    for index, x in enumerate(list(loop.inputs)):
        # An input passes through each step on the device that it comes from, and an argument may come from the CPU.
        if ("CPU" in x.device or x.op.type == "Placeholder") and x.dtype not in (tf.resource, tf.variant):
            tf_internals.replace_input(loop, index, tf.identity(x))
    tf_internals.keep_for_gradient(loop, _as_shape)
    last = [tf.cast(companions[index], tf.int32) if index in on_gpu else x for index, x in enumerate(last)]
    if faults:
        with tf.control_dependencies(index_checks.report(fault)):
            last = [x if x.dtype == tf.variant else tf.identity(x) for x in last]
    return tf.nest.pack_sequence_as(initial, last)


def _is_known(x: tf.Tensor, known: set[object]) -> bool:
    """An int32 from outside the loop enters it in host memory."""
    return x.graph is not tf.compat.v1.get_default_graph() or x.ref() in known


def _as_shape(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]] | None:
    """For the gradient, each step puts its shapes and counters in lists on the GPU, whence they would be read back.

    The shape of a tensor in such a list stays with the host. So this gives an empty tensor whose shape holds the
    numbers of `x`, and the function that recovers them.
    """
    count = x.shape.num_elements()
    if x.dtype != tf.int32 or not count or count > _MOST_NUMBERS:
        return None
    numbers, is_signed = tf.reshape(x, [count]), x.op.type not in ("Shape", "Size")
    sizes = [tf.maximum(numbers, 0), tf.maximum(0 - numbers, 0)] if is_signed else [numbers]

    def recovered(empty: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(empty)
        return tf.reshape(shape[1 : count + 1] - shape[count + 1 :] if is_signed else shape[1:], x.shape)

    return tf.reshape(tf.constant([], tf.float32), tf.concat([[0], *sizes], 0)), recovered
