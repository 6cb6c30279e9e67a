"""Every use of TensorFlow's private API. A new release of TensorFlow may break this file, and should break no other."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import kernels, op_callbacks, op_def_registry
from tensorflow.python.framework.ops import gradient_registry
from tensorflow.python.ops import while_v2
from tensorflow.python.ops.cond_v2 import get_func_graphs
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph, WhileCondFuncGraph
from tensorflow.python.ops.gen_dataset_ops import iterator_get_next
from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable

__all__ = [
    "ArgDef",
    "ResourceVariable",
    "VariableDef",
    "branches_of",
    "call_flat",
    "called_graph",
    "copy_op",
    "custom_gradients_released",
    "eager_device",
    "enclosing_graphs",
    "flat_elements",
    "gpu_kernels",
    "host_constant",
    "is_loop",
    "is_stateful",
    "keep_for_gradient",
    "lighter_optimization",
    "new_variable",
    "note_of",
    "only_reads",
    "op_callback",
    "op_runner",
    "outer_graph",
    "owned_by_graph",
    "replace_eager_execution",
    "replace_input",
    "scratch_graph",
    "set_attribute",
    "set_device",
    "set_note",
    "small_ops_shared",
    "xla_clustering",
]

ArgDef = OpDef.ArgDef

_PLAIN_ATTRS = {each for kind in ("bool", "int", "float", "string", "type") for each in (kind, f"list({kind})")}
_NUMBERS = [dtype.as_datatype_enum for dtype in (tf.int32, tf.int64, tf.float32)]


def scratch_graph(name: str = "scratch") -> AbstractContextManager[tf.Graph]:
    """Trace a block in a graph that is thrown away. The block may use the tensors of the graphs around it."""
    return tf.__internal__.FuncGraph(name).as_default()


def outer_graph(graph: tf.Graph) -> tf.Graph | None:
    """The graph in which the function, loop body or branch `graph` is traced. None for a plain graph."""
    return graph.outer_graph if graph.building_function else None


def enclosing_graphs() -> Iterator[tf.Graph]:
    """The graph that is being traced, and then each graph around it."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        yield graph
        graph = outer_graph(graph)


def is_loop(graph: tf.Graph) -> bool:
    """Whether `graph` is the body or the condition of a `tf.while_loop`."""
    return isinstance(graph, WhileBodyFuncGraph | WhileCondFuncGraph)


def branches_of(op: tf.Operation) -> Sequence[tf.Graph]:
    """Those of an `If`. Their inputs are the op's, without the condition."""
    cached = getattr(op, "_true_graph", None), getattr(op, "_false_graph", None)
    return cached if all(cached) else get_func_graphs(op)


def call_flat(function: Any, arguments: list[tf.Tensor]) -> Any:
    """Call a concrete function on its flat list of tensors, without matching them against its signature."""
    return function._call_flat(arguments, function.captured_inputs)


_HARMLESS_OPS = {"Assert", "Case", "If", "ReadVariableOp", "ResourceGather", "StatefulPartitionedCall", "While"}


def only_reads(graph: tf.Graph) -> bool:
    """Whether no op of `graph`, or of the functions that it calls, changes any state or calls Python."""
    types = {op.type for op in graph.get_operations()}
    types |= {node.op for function in graph._functions.values() for node in function.cached_definition.node_def}
    types -= _HARMLESS_OPS | graph._functions.keys()
    return not any("PyFunc" in name or op_def_registry.get(name).is_stateful for name in types)


def copy_op(op: tf.Operation, inputs: list[tf.Tensor], types: Mapping[str, tf.DType] | None = None) -> tf.Operation:
    """An op like `op` in the current graph, on other `inputs` and `types`. The functions that it calls come along."""
    graph = tf.compat.v1.get_default_graph()
    attrs = {key: value for key, value in op.node_def.attr.items() if key != "_class"}  # That names ops to lie with.
    attrs |= {key: tf.compat.v1.AttrValue(type=dtype.as_datatype_enum) for key, dtype in (types or {}).items()}
    called = [function.name for value in attrs.values() for function in (value.func, *value.list.func)]
    for name in filter(op.graph._is_function, [op.type, *called]):
        graph._add_function_recursive(op.graph._get_function(name))
    copy = graph._create_op_internal(op.type, inputs, [x.dtype for x in op.outputs], name=op.name, attrs=attrs)
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
    return copy


def called_graph(op: tf.Operation, attribute: str) -> Any:
    """The graph of the function that an attribute of `op` names, such as the "body" of a loop."""
    return op.graph._get_function(op.get_attr(attribute).name).graph


def set_note(op: tf.Operation, key: str, text: str) -> None:
    """Attach a text to `op`. It changes no result, and goes along with a copy."""
    op._set_attr(f"_note_{key}", tf.compat.v1.AttrValue(s=text.encode()))


def note_of(op: tf.Operation, key: str) -> str | None:
    try:
        return op.get_attr(f"_note_{key}").decode()
    except ValueError:
        return None


def is_stateful(op: tf.Operation) -> bool:
    """Whether a second run of `op` may have an effect, or give another result."""
    return op._is_stateful


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Let `op` read `tensor`, which may have been made after it."""
    op._update_input(index, tensor)


def set_attribute(op: tf.Operation, name: str, value: tf.compat.v1.AttrValue) -> None:
    """Change an op of a graph that has not run yet."""
    op._set_attr(name, value)


def host_constant(constant: tf.Operation) -> tf.Tensor:
    """The value of a `Const` op, from an op of the GPU that keeps it in host memory. That may be of any type."""
    attrs = {key: constant.node_def.attr[key] for key in ("dtype", "value")}
    op = constant.graph._create_op_internal("HostConst", [], [constant.outputs[0].dtype], attrs=attrs)
    set_device(op, "/device:GPU:*")
    return op.outputs[0]


def set_device(op: tf.Operation, device: str) -> None:
    """Place an op of a graph that has not run yet."""
    op._set_device(device)


@functools.cache
def gpu_kernels(op_type: str) -> list[tuple[dict[str, set[tf.DType]], set[str]]]:
    """For each kernel that a GPU may take, by preference: the types that it allows, and its arguments on the host."""
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [
        (
            {x.name: set(map(tf.as_dtype, x.allowed_values.list.type)) for x in each.constraint},
            set(each.host_memory_arg),
        )
        for device in ("GPU", "DEFAULT")
        for each in found
        if each.device_type == device and not each.label
    ]


def keep_for_gradient(loop: tf.Operation, encode: Callable[[tf.Tensor], Any]) -> None:
    """Choose how `loop` keeps those tensors of each step that its gradient needs.

    `encode(tensor)` gives what to keep in its place and a function that recovers it, or None to keep it as it is.
    """
    graph_class = while_v2._WhileBodyGradFuncGraph
    recovered: dict[object, tf.Tensor] = {}

    def capture(usual: Callable[..., tf.Tensor], graph: Any, tensor: tf.Tensor, name: str) -> tf.Tensor:
        forward, source = graph._forward_graph, tensor
        while source.graph is forward and source.op.type == "Identity":
            source = source.op.inputs[0]
        is_kept = source.graph is forward and source.op.type != "Const"
        if not is_kept or while_v2._is_loop_invariant(source, forward.inputs, forward.outputs):
            return usual(graph, tensor, name)
        if (key := (graph, source.ref())) not in recovered:
            with forward.as_default():
                kept, decode = encode(source) or (source, lambda x: x)
            recovered[key] = decode(usual(graph, kept, name))
        return recovered[key]

    def gradient(op: tf.Operation, *gradients: tf.Tensor) -> Any:
        usual = graph_class._capture_helper
        graph_class._capture_helper = lambda *arguments: capture(usual, *arguments)
        try:
            return while_v2._WhileGrad(op, *gradients)
        finally:
            graph_class._capture_helper = usual

    loop._gradient_function = gradient


def op_runner(op: tf.Operation) -> Callable[[list[tf.Tensor]], Any] | None:
    """A function that runs an op like `op` at once, with no Python in between. None for one that calls functions."""
    attrs: list[Any] = []
    for attr in op.op_def.attr:
        if attr.type not in _PLAIN_ATTRS:
            return None
        attrs += attr.name, op.get_attr(attr.name)
    eager, name, flat_attrs, count = context.context(), op.type, tuple(attrs), len(op.outputs)

    def run(inputs: list[tf.Tensor]) -> Any:
        try:
            return pywrap_tfe.TFE_Py_Execute(eager._handle, eager.device_name, name, inputs, flat_attrs, count)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None

    return run


def new_variable(name: str, shape: Sequence[int], dtype: tf.DType, trainable: bool) -> tf.Variable:
    """A variable that has no value yet, also from within a trace.

    `tf.Variable` would tell the enclosing `tf.function`, which then traces everything a second time. And a name that
    is given to the constructor costs a new kernel, which takes longer than all the rest.
    """
    with tf.init_scope():
        variable = UninitializedVariable(trainable, shape=shape, dtype=dtype, name="parameter/")
    variable._handle_name = variable.handle._name = f"{name}:0"
    return variable


def eager_device(device: str) -> AbstractContextManager[object]:
    """Place what a block makes outside the graph that is being traced, such as variables."""
    return context.device(device)


@contextmanager
def op_callback(callback: Callable[..., Any]) -> Iterator[None]:
    """Call `callback(op_type, inputs, attrs, outputs, op_name=, graph=)` for each op that the block makes."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def owned_by_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for `tf.numpy_function`, freed with the trace. TensorFlow 2.16 would keep it until the exit."""
    if not tf.inside_function():
        return function
    for graph in enclosing_graphs():
        if graph.building_function:
            graph._returnn_tf_callbacks = [*getattr(graph, "_returnn_tf_callbacks", []), function]
    proxy = weakref.proxy(function)
    return lambda *arguments: proxy(*arguments)


@contextmanager
def custom_gradients_released() -> Iterator[None]:
    """Forget the custom gradients that the block traces. So it must also take all gradients that it needs.

    `tf.custom_gradient`, which is inside `tf.nn.silu` too, registers a function for each call, for good. That keeps
    the graph alive, and with it all parameters of, say, an earlier stage of pretraining.
    """
    known = set(gradient_registry.list())
    try:
        yield
    finally:
        for name in set(gradient_registry.list()) - known:
            if name.startswith("CustomGradient-"):
                del gradient_registry._registry[name]


@contextmanager
def small_ops_shared() -> Iterator[None]:
    """In the graph that is being traced, make one op for equal number arguments, and one for a tensor's shape.

    These are a third of all ops. The graph optimizer would merge them too, but only after they have cost their time.
    A constant that code makes by itself stays its own, since it may stand for something else than its value.
    """
    graph = tf.compat.v1.get_default_graph()
    create, known = graph._create_op_internal, dict[object, tf.Operation]()

    def create_once(op_type: str, inputs: Any, *arguments: Any, **options: Any) -> tf.Operation:
        __tracebackhide__ = True  # An op that TensorFlow refuses is the fault of whoever asked for it.
        key: object = None
        if op_type == "Shape":
            key = inputs[0].ref(), options["attrs"]["out_type"].type
        elif op_type == "Const" and options.get("name") not in (None, "Const"):
            value = options["attrs"]["value"]
            key = value.SerializeToString() if value.tensor.dtype in _NUMBERS and value.ByteSize() < 1024 else None
        if not key or graph._colocation_stack:
            return create(op_type, inputs, *arguments, **options)
        key = key, *graph._control_dependencies_stack, *graph._device_function_stack.peek_objs()
        if key not in known:
            known[key] = create(op_type, inputs, *arguments, **options)
        return known[key]

    graph._create_op_internal = create_once
    try:
        yield
    finally:
        del graph._create_op_internal


@contextmanager
def lighter_optimization() -> Iterator[None]:
    """Call functions without the graph optimizer's passes that, on a CPU, change nothing but take half its time."""
    eager = context.context()
    usual = eager.function_call_options
    eager.function_call_options = _lighter(usual.executor_type, usual.config_proto_serialized)
    try:
        yield
    finally:
        eager.function_call_options = usual


@functools.cache
def _lighter(executor_type: str, serialized: bytes) -> context.FunctionCallOptions:
    config = ConfigProto.FromString(serialized)
    if not config.device_count.get("GPU"):
        passes = config.graph_options.rewrite_options
        passes.meta_optimizer_iterations = passes.ONE
        passes.layout_optimizer, passes.memory_optimization = passes.OFF, passes.NO_MEM_OPT
    return context.FunctionCallOptions(executor_type, config)


@contextmanager
def xla_clustering(*, on_cpu: bool) -> Iterator[None]:
    """Call functions with all ops that XLA can compile, but those marked `_XlaCompile = False`, in its clusters.

    Without `on_cpu`, that is only for the ops on a GPU.
    """
    eager = context.context()
    usual = eager.function_call_options
    eager.function_call_options = _clustering(usual.executor_type, usual.config_proto_serialized, on_cpu)
    # By default XLA takes over only after a while, and a resumed run would round differently from a straight one.
    was_lazy = pywrap_tfe.TF_SetXlaEnableLazyCompilation(False)
    try:
        yield
    finally:
        pywrap_tfe.TF_SetXlaEnableLazyCompilation(was_lazy)
        eager.function_call_options = usual


@functools.cache
def _clustering(executor_type: str, serialized: bytes, on_cpu: bool) -> context.FunctionCallOptions:
    config = ConfigProto.FromString(serialized)
    options = config.graph_options.optimizer_options
    options.global_jit_level, options.cpu_global_jit = options.ON_2, on_cpu
    return context.FunctionCallOptions(executor_type, config)


def flat_elements(dataset: tf.data.Dataset) -> Iterator[list[tf.Tensor]]:
    """The elements of a dataset of tuples of tensors. Its own iterator takes twice as long for each."""
    iterator, specs = iter(dataset), dataset.element_spec
    types, shapes = [spec.dtype.as_datatype_enum for spec in specs], [spec.shape.as_list() for spec in specs]
    while True:
        try:
            element = iterator_get_next(iterator._iterator_resource, types, shapes)
        except tf.errors.OutOfRangeError:
            return
        yield element


def replace_eager_execution(function: Callable[..., Any]) -> None:
    """From now on, call `function` in place of running any op in this process."""
    vars(pywrap_tfe).update(TFE_Py_Execute=function, TFE_Py_FastPathExecute=function)
