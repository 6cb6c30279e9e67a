"""Rewrites the body of a loop so that no integer has to come back from the GPU.

TensorFlow takes int32 for the type of shapes. So its "GPU" kernels add, compare and reshape int32 in host memory, while
others, such as those that gather or find the top k, leave their int32 on the GPU. Each step from the second kind to the
first is a read-back. There are two ways around it:

- What follows from shapes and counters alone is computed by the CPU all the way.
- What depends on values of the GPU is computed there all the way, in int64.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from returnn_tf.tensor import tf_internals

_SHAPE_OPS = {"Rank", "Shape", "ShapeN", "Size"}
# These never look at values, and take the bits as float32. The graph optimizer would move them in front of a cast.
_VIEWS = {*_SHAPE_OPS, "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"}
_ARITHMETIC = {"Abs", "Add", "AddN", "AddV2", "FloorDiv", "Mul", "Neg", "Pow", "Prod", "Square", "Sub", "Sum"}


def known_to_host(ops: Sequence[tf.Operation], on_gpu: Collection[object]) -> set[object]:
    """The `ref()` of each tensor that depends on no value of the GPU. `on_gpu` has those of int32 inputs that do."""
    known: set[object] = set()
    for op in ops:
        if op.type == "Placeholder":
            is_known = op.outputs[0].dtype == tf.int32 and op.outputs[0].ref() not in on_gpu
        else:
            is_plain = not tf_internals.is_stateful(op) and all(x.dtype != tf.variant for x in op.outputs)
            is_known = op.type in _SHAPE_OPS or (is_plain and all(x.ref() in known for x in op.inputs))
        if is_known:
            known.update(x.ref() for x in op.outputs)
    return known


class Rewrite:
    """Changes the graph that is being traced. `known` is the result of `known_to_host`."""

    def __init__(self, known: Collection[object]) -> None:
        self._known = set(known)
        self._new: dict[object, tf.Tensor] = {}
        self._wide: dict[object, tf.Tensor] = {}
        self._settled: set[tf.Operation] = set()

    def __getitem__(self, x: tf.Tensor) -> tf.Tensor:
        """What stands for `x` now."""
        return self._new.get(x.ref(), x)

    def replace(self, old: tf.Tensor, wide: tf.Tensor, *, may_overflow: bool = False) -> None:
        """Let `wide`, of a wider type, stand for `old`. If it `may_overflow`, it wraps around as `old` would."""
        wide.set_shape(old.shape)
        new = self._new[old.ref()] = tf.cast(wide, old.dtype)
        if wide.dtype == tf.int64 and not may_overflow:
            self._wide[new.ref()] = wide

    def widened(self, x: tf.Tensor) -> tf.Tensor:
        """`x` in int64."""
        if x.ref() not in self._wide:
            self._wide[x.ref()] = tf.cast(x, tf.int64)
        return self._wide[x.ref()]

    def visit(self, op: tf.Operation) -> None:
        """Call it for all ops, in the order in which they were made."""
        for index, x in enumerate(list(op.inputs)):
            if self[x] is not x:
                tf_internals.replace_input(op, index, self[x])
                if x.ref() in self._known:
                    self._known.add(self[x].ref())
        inputs, on_host = list(op.inputs), _host_inputs(op)
        waits = [index for index in on_host if inputs[index].ref() not in self._known and _is_on_gpu(inputs[index])]
        if not (waits and self._widen(op, waits)):
            for index in on_host:
                self.keep_on_host(inputs[index])

    def keep_on_host(self, x: tf.Tensor) -> None:
        """If the host knows all that `x` depends on, let it not make the round trip."""
        pending = [x] if x.ref() in self._known else []
        while pending:
            op = pending.pop().op
            if op in self._settled or op.type in _SHAPE_OPS or op.type == "Placeholder":
                continue
            self._settled.add(op)
            if any(map(_is_on_gpu, op.outputs)) or len(_host_inputs(op)) < len(op.inputs):
                tf_internals.set_device(op, "/device:CPU:0")
            pending += op.inputs

    def _widen(self, op: tf.Operation, waits: Sequence[int]) -> bool:
        """Replace `op` by one of a type whose kernel finds the inputs at `waits` on the GPU, if there is one."""
        arguments = _per_tensor(op, op.op_def.input_arg)
        attrs = {arguments[index].type_attr for index in waits}
        if op.device or tf_internals.is_stateful(op) or "" in attrs:
            return False
        if any(op.inputs[index].dtype not in (tf.int32, tf.bool) for index in waits):
            return False
        is_view = op.type in _VIEWS and op.inputs[0].dtype == tf.int32
        # Some ops have no kernel for int64. float64 holds each int32 too.
        dtype = tf.float32 if is_view else tf.float64 if op.type in ("Min", "Pad", "PadV2", "Unpack") else tf.int64
        types = dict.fromkeys(attrs, dtype)
        names = _host_arguments(op, types)
        if names is None or any(arguments[index].name in names for index in waits):
            return False

        def converted(x: tf.Tensor) -> tf.Tensor:
            return tf.bitcast(x, dtype) if is_view else tf.cast(self.widened(x), dtype)

        pairs = zip(op.inputs, arguments, strict=True)
        inputs = [converted(x) if argument.type_attr in attrs else x for x, argument in pairs]
        with tf.control_dependencies(op.control_inputs):
            copy = tf_internals.copy_op(op, inputs, types)
        for old, new in zip(op.outputs, copy.outputs, strict=True):
            if new.dtype == old.dtype or is_view:
                self._new[old.ref()] = new if new.dtype == old.dtype else tf.bitcast(new, old.dtype)
            else:
                self.replace(old, new, may_overflow=op.type in _ARITHMETIC)
        for index in _host_inputs(copy):
            self.keep_on_host(inputs[index])
        return True


def move_constants_off_cpu(body: tf.Graph) -> None:
    """A constant in a loop's `body` waits for the start of each step. On the CPU, that signal is a copy from the GPU.

    So the ops that run on the CPU get their integers from outside the loop, and messages lie in the GPU's host memory.
    """
    outer, moved = tf_internals.outer_graph(body), dict[tf.Operation, tf.Tensor]()
    assert outer

    def substitute(constant: tf.Operation) -> tf.Tensor:
        if constant.outputs[0].dtype == tf.string:
            return tf_internals.host_constant(constant)
        with outer.as_default():
            outside = tf_internals.copy_op(constant, []).outputs[0]
        return body.capture(outside)

    for op in body.get_operations():
        dtypes = (tf.string, tf.int32) if _host_arguments(op, {}) is None else (tf.string,)
        for index, x in enumerate(list(op.inputs)):
            if x.op.type == "Const" and x.dtype in dtypes:
                if x.op not in moved:
                    moved[x.op] = substitute(x.op)
                tf_internals.replace_input(op, index, moved[x.op])


def _is_on_gpu(x: tf.Tensor) -> bool:
    if x.op.type in ("Const", "Placeholder"):
        return x.dtype not in (tf.int32, tf.string)
    names = _host_arguments(x.op, {})
    return names is not None and _per_tensor(x.op, x.op.op_def.output_arg)[x.value_index].name not in names


def _host_inputs(op: tf.Operation) -> list[int]:
    """The inputs that `op` reads in host memory."""
    names, arguments = _host_arguments(op, {}), _per_tensor(op, op.op_def.input_arg)
    return [index for index, argument in enumerate(arguments) if names is None or argument.name in names]


def _host_arguments(op: tf.Operation, types: Mapping[str, tf.DType]) -> Collection[str] | None:
    """What the GPU kernel of `op`, with these `types` in place of its own, keeps on the host. None without a kernel."""
    if "CPU" in op.device:
        return None
    for constraints, names in tf_internals.gpu_kernels(op.type):
        given = {name: types.get(name) or op.get_attr(name) for name in constraints}
        if all(set(tf.nest.flatten(given[name])) <= allowed for name, allowed in constraints.items()):
            return names
    return None


def _per_tensor(op: tf.Operation, arguments: Sequence[tf_internals.ArgDef]) -> list[tf_internals.ArgDef]:
    """`arguments`, with one that is a list repeated for each of its tensors."""

    def count(argument: tf_internals.ArgDef) -> int:
        if argument.number_attr:
            return op.get_attr(argument.number_attr)
        return len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else 1

    return [argument for argument in arguments for _ in range(count(argument))]
