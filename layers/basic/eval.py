"""Run the config's own TensorFlow code on the sources of a layer."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.blame import is_mistake
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext
from returnn_tf.network.callbacks import Call, call_type, folded, unfolded
from returnn_tf.network.declared import declared_template, fitted
from returnn_tf.nn.pointwise import undo_fusions
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, current_run, ops
from returnn_tf.tensor.ops.activations import safe_exp, safe_log, with_identity_gradient

HELPERS: dict[str, Any] = {
    "safe_log": safe_log,
    "safe_exp": safe_exp,
    "where_bc": tf.where,
    "identity": tf.identity,
    "log_sigmoid": tf.math.log_sigmoid,
    "swish": tf.nn.swish,
    "gelu": functools.partial(tf.nn.gelu, approximate=True),
    "to_float32": functools.partial(tf.cast, dtype=tf.float32),
    "maximum_with_identity_grad": lambda x, y: with_identity_gradient(tf.maximum(x, y), x),
    "minimum_with_identity_grad": lambda x, y: with_identity_gradient(tf.minimum(x, y), x),
    "clip_by_value_with_identity_grad": lambda x, low, high: with_identity_gradient(tf.clip_by_value(x, low, high), x),
    "scale_gradient": lambda x, scale: x * scale + tf.stop_gradient(x - x * scale),
}
_ELEMENTWISE = {
    *HELPERS,
    *("source", "abs", "add", "cast", "clip_by_value", "cos", "equal", "exp", "greater", "greater_equal"),
    *("less", "less_equal", "log", "log1p", "logical_and", "logical_not", "logical_or", "maximum", "minimum"),
    *("multiply", "not_equal", "pow", "relu", "rsqrt", "sigmoid", "sin", "softplus", "sqrt", "square"),
    *("stop_gradient", "subtract", "tanh", "to_float", "where"),
}


@dataclasses.dataclass(frozen=True)
class _Described:
    """Code, with the function that gives the template of its result."""

    code: str | Callable[..., tf.Tensor]
    out_type: Callable[..., Any]


def with_described_code(options: dict[str, Any]) -> dict[str, Any]:
    """For a layer's `plan`: an `out_type` that is a function belongs to the code, and is called with it."""
    if not callable(options.get("out_type")) or options.get("eval") is None:
        return options
    return options | {"eval": _Described(options["eval"], options["out_type"]), "out_type": None}


def evaluate(
    ctx: LayerContext, sources: Sequence[Tensor], code: str | Callable[..., tf.Tensor], names: Mapping[str, Any]
) -> Tensor:
    """Code that may look at axes sees the layout it was written for: the beam is folded into the batch."""
    if not _is_elementwise(code):
        ctx.run.padding.note_read()
        for x in sources:
            undo_fusions(x)  # The code may take a gradient for it.
    beam_dim = None if _is_elementwise(code) else next((x.beam_dim for x in sources if x.beam_dim), None)
    sources = [folded(x, beam_dim) for x in sources]
    with call_type(ctx.run.config)(ctx, beam_dim) as call:
        if isinstance(code, _Described):
            out = fitted(call.describe(code.out_type, names), sources)
            return unfolded(as_described(call.take(_run(call, sources, out, code.code, names)), out))
        declared = declared_template(ctx.node, sources)
        out = declared or ops.common_template(sources or [Template([], "float32")])

        def result(lines_up: bool) -> Tensor:
            return unfolded(_as_inferred(ctx, call.take(_run(call, sources, out, code, names, lines_up)), out))

        may_add_axes = declared and any(len(x.dims) < len(out.dims) for x in sources)
        return _lined_up_or_not(result) if may_add_axes else result(True)


def _lined_up_or_not(result: Callable[[bool], Tensor]) -> Tensor:
    """Code from before 2019 adds the output's axes itself, and later code counts on sources that have them already.

    Nothing in a config tells the two apart, so the code itself has to show it.
    """
    failures = []
    for lines_up in (True, False):
        try:
            return result(lines_up)
        except (UserError, ValueError) as error:
            if not is_mistake(error):
                raise
            failures.append(error)
    raise failures[0]


def _run(
    call: Call,
    sources: Sequence[Tensor],
    out: Template,
    code: str | Callable[..., tf.Tensor],
    names: Mapping[str, Any],
    lines_up: bool = True,
) -> Any:
    logarithms: dict[Any, Callable[[], tf.Tensor]] = {}

    def source(
        i: int,
        auto_convert: bool = lines_up,
        enforce_batch_major: bool = False,
        as_data: bool = False,
        as_layer: bool = False,
    ) -> Any:
        if not 0 <= i < len(sources):
            raise UserError(f"the code asks for source({i}), but 'from' names {len(sources)}.")
        if as_layer:
            return call.layer(call.ctx.node.sources[i])
        x = sources[i]
        dims = x.dims
        if auto_convert and set((adapted := ops.adapt(x, out)).dims) <= set(out.dims):
            x, dims = adapted, out.dims
        elif auto_convert and x.feature_dim:
            # Only code from before 2019 asks this of a source that does not fit, and then features came last.
            dims = (*x.dims_without(x.feature_dim), x.feature_dim)
        if enforce_batch_major:
            dims = tuple(sorted(dims, key=lambda dim: not dim.is_batch))
        if as_data:
            return call.show(ops.expand_to(x, [dim for dim in dims if call.ctx.run.is_bound(dim) or dim in x.dims]))
        raw = x.raw_as(dims)
        if x.activated:
            logarithms[raw.ref()] = lambda: ops.log_of(x).raw_as(dims)
        return raw

    arguments = {"source": source, "self": call.layer(output=out), **names}
    if callable(code):
        return code(**arguments)
    helpers = {**HELPERS, **call.names()}

    def exact_log(x: tf.Tensor, *arguments: Any, **options: Any) -> tf.Tensor:
        is_known = tf.is_tensor(x) and x.ref() in logarithms and not arguments and not options
        return logarithms[x.ref()]() if is_known else helpers["safe_log"](x, *arguments, **options)

    scope = {**helpers, "safe_log": exact_log, **arguments}
    try:
        return eval(code.strip(), scope)
    except NameError as error:
        if error.__traceback__ and error.__traceback__.tb_next and error.__traceback__.tb_next.tb_next:
            raise  # from a function that the expression calls
        raise unknown("name", error.name, scope) from error


def as_described(result: Any, out: Template) -> Tensor:
    """What config code has computed, with the dims that it has announced."""
    if isinstance(result, Tensor):
        return result
    raw = tf.convert_to_tensor(result)
    return _laid_out(raw, _kept_dims(raw, out), out, out.sparse_dim)


def _kept_dims(raw: tf.Tensor, out: Template) -> list[Dim]:
    """Code that was moved out of a loop may sum over its steps, as a transducer's loss does."""
    others = [dim for dim in out.dims if dim.kind is not DimKind.STEP]
    return others if raw.shape.rank == len(others) else list(out.dims)


def _as_inferred(ctx: LayerContext, result: Any, out: Template) -> Tensor:
    """The result has the dims of the sources, but perhaps other features."""
    if isinstance(result, Tensor):
        return result
    raw, options = tf.convert_to_tensor(result), ctx.common.out_type or {}
    dims = _kept_dims(raw, out) if "shape" in options else list(out.dims)
    sparse = options.get("sparse", bool(options.get("sparse_dim") or (out.sparse_dim and raw.dtype.is_integer)))
    sparse_dim = (options.get("sparse_dim") or ctx.out_dim(out.sparse_dim or ctx.new_dim("labels"))) if sparse else None
    if raw.shape.rank == len(dims) - 1 and out.feature_dim and (sparse or options.get("dim", 0) is None):
        dims.remove(out.feature_dim)
    elif raw.shape.rank == len(dims) + 1 and not out.feature_dim and ctx.common.size:
        dims.append(ctx.out_dim())
    elif out.feature_dim and ctx.common.size not in (None, out.feature_dim.size) and not sparse:
        dims = out.dims_replacing(out.feature_dim, [ctx.out_dim()])
    if raw.dtype.is_integer and options.get("dtype") == "float32" and not options.get("sparse"):
        raw, sparse_dim = tf.cast(raw, tf.float32), None
    if options.get("dtype", raw.dtype.name) != raw.dtype.name:
        raise UserError(f"the code gives {raw.dtype.name}, but 'out_type' says {options['dtype']}.")
    return _with_declared_time(_laid_out(raw, dims, out, sparse_dim), options)


def _with_declared_time(y: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Without a `shape`, `time_dim_axis` counts the axes of the result, with the batch where `batch_dim_axis` says."""
    axis, batch_axis = options.get("time_dim_axis"), options.get("batch_dim_axis")
    if not isinstance(axis, int) or options.keys() & {"shape", "dims", "dim_tags"}:
        return y
    dims = list(ops.find_dims(y, "*"))
    if batch_dim in dims and isinstance(batch_axis, int):
        dims.remove(batch_dim)
        dims.insert(batch_axis, batch_dim)
    # At the batch's place, it is the time axis of a time-major layout that upstream has and we need not have.
    return y.with_time_dim(dims[axis]) if 0 <= axis < len(dims) and not dims[axis].is_batch else y


def _laid_out(raw: tf.Tensor, dims: Sequence[Dim], like: Template, sparse_dim: Dim | None) -> Tensor:
    """An axis that the code left at size 1 is broadcast. One whose lengths nothing has given has no padding."""
    if raw.shape.rank not in (None, len(dims)):
        raise UserError(f"the code gives the shape {raw.shape}, not the dims {list(dims)}.", "Set 'out_type' to fit.")
    for axis, dim in enumerate(dims):
        if not current_run().is_bound(dim):
            current_run().bind(dim, Tensor(width := tf.shape(raw)[axis]), width)
    stretched = [axis for axis, dim in enumerate(dims) if raw.shape[axis] == 1 and dim.size != 1]
    kept = [dim for axis, dim in enumerate(dims) if axis not in stretched]
    y = ops.expand_to(Tensor(tf.squeeze(raw, stretched) if stretched else raw, kept), dims)
    return Tensor(y.raw, dims, sparse_dim=sparse_dim, time_dim=like.time_dim, feature_dim=like.feature_dim)


def _is_elementwise(code: object) -> bool:
    """Whether an expression is plain arithmetic, for which the beam is one more axis to broadcast along."""
    if not isinstance(code, str):
        return False
    for node in ast.walk(ast.parse(code.strip(), mode="eval")):
        if isinstance(node, ast.Subscript | ast.MatMult | ast.List | ast.Tuple):
            return False
        if isinstance(node, ast.Call) and (node.keywords or ast.unparse(node.func).split(".")[-1] not in _ELEMENTWISE):
            return False
    return True
