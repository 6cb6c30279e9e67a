"""The builder: turns a resolved graph into TensorFlow ops. Training, search and export all use this one."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import Unavailable, UserError, suggest
from returnn_tf.base.registry import check_options
from returnn_tf.network.beams import Beams
from returnn_tf.network.callbacks import call_for
from returnn_tf.network.context import LayerContext
from returnn_tf.network.declared import fits_out_shape, in_declared_order
from returnn_tf.network.failures import blamed_on
from returnn_tf.network.fusion import Fusion
from returnn_tf.network.graph import OUTPUT_IN_EACH_STEP, TARGET_IN_EACH_STEP, Graph, Node, Ref, Region, Role
from returnn_tf.network.inputs import joined_input
from returnn_tf.network.losses import summed, with_custom_count
from returnn_tf.network.options import as_list, map_leaves, parse_loss
from returnn_tf.network.params import ShapeStore
from returnn_tf.network.regularizers import penalize_output
from returnn_tf.network.sharing import Declaration
from returnn_tf.network.spec import LAYERS, Mode, Signature, Unit
from returnn_tf.network.state import Step
from returnn_tf.nn.kernels import may_fuse_search, target_ops
from returnn_tf.tensor import Dim, RunContext, Template, Tensor, current_run, feed_spec, ops
from returnn_tf.tensor.run import dtype_of
from returnn_tf.tensor.target import Site
from returnn_tf.tensor.tf_internals import eager_device, scratch_graph

Declarations = dict[tuple[Node, str], Declaration]
"""By the layer that asks for a parameter, and its name. Several layers may ask for the same one."""


class Builder:
    """The values of the layers built so far at one place: the top level, or a pass over the body of a loop."""

    def __init__(self) -> None:
        self.values: ChainMap[Ref, Tensor] = ChainMap()
        self.beams = Beams()
        self.step: Step | None = None
        self.step_dim: Dim | None = None
        self.loop_dim: Dim | None = None  # along which the steps of the innermost loop lie outside it
        self.is_scratch = False
        self.is_in_loop = False
        self.fusion: Fusion | None = None  # in a step of a search
        # Shared by all builders of a network.
        self.layers: dict[str, Template] = {}
        self.layers_in_loops: set[str] = set()
        self.params: dict[str, tuple[Node, tf.Variable]] = {}
        self.looked_up: set[Ref] = set()  # by config code, without the graph knowing
        self.declarations: Declarations = {}
        self.dry_run: Callable[[], Declarations] = dict

    def child(self, *, step: Step | None = None, step_dim: Dim | None = None, scratch: bool = False) -> Builder:
        """A builder for a body, which sees this one's values. A `scratch` builder only finds shapes."""
        child = copy.copy(self)
        child.values, child.beams = self.values.new_child(), self.beams.new_child()
        child.step, child.step_dim, child.is_scratch = step, step_dim, scratch or self.is_scratch
        child.is_in_loop, child.fusion = self.is_in_loop or step is not None, None
        return child

    def get(self, ref: Ref) -> Tensor:
        if ref not in self.values:
            parts = [other.part for other in self.values if other.node is ref.node and other.part]
            raise Unavailable(f"the layer {ref.node.path!r} has no part {ref.part!r}.", suggest(ref.part, parts))
        return self.values[ref]

    def variable(self, declaration: Declaration) -> tf.Variable:
        owner, name, shape, initializer, trainable = declaration
        self.declarations[owner, name] = declaration
        if self.is_scratch:
            return tf.compat.v1.placeholder(dtype_of(initializer), shape)
        with on_param_device(owner):
            variable = current_run().params.get(name, shape, initializer, trainable)
        self.params.setdefault(name, (owner, variable))
        return variable

    def declared_in(self, layer: Node, *, so_far: bool = False) -> list[Declaration]:
        """The parameters of a layer and of those inside it. Unless `so_far`, a dry run finds any that are to come."""
        is_flattened = layer.plan.unit and layer.plan.unit.kind is Unit.Kind.INLINE
        is_built = (layer.path in self.layers or Ref(layer) in self.values) and not is_flattened
        known = self.declarations if is_built or so_far else self.dry_run() | self.declarations
        return [each for each in known.values() if layer in each.owner.lineage()]

    def build(self, node: Node, make: Callable[[LayerContext], Tensor | None] | None = None) -> None:
        """Build one node, by `make` if it is not a layer or a loss. Any failure names the node."""
        scope = tf.name_scope(_scope_name(node.path.rpartition("/")[2]))
        with blamed_on(node, self.values), scope, self._at_site_of(node), target_ops():
            value = (make or _MAKERS.get(node.role, _layer))(LayerContext(self, node))
        if self.fusion:
            self.fusion.passed(node)
        if value:
            self.values[Ref(node)] = value
            if node.role is Role.LAYER and not self.is_scratch:
                self.layers[node.path] = value.with_dims(value.dims)
                self.layers_in_loops.update([node.path] if self.is_in_loop else [])

    def build_region(
        self, region: Region, given: Mapping[str, Tensor], *, is_loop: bool = False, active: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Build a closed body on the values that it is `given`, at the current site, and return its results.

        In a step of a search, `active` may say for which hypotheses the results count.
        """
        inner = Builder()
        inner.values.update({ref: given[name] for name, ref in region.given.items()})
        if may_fuse_search():
            inner.fusion = Fusion(region.order, inner.values, region.results.values(), active)
        for node in region.order:
            inner.build(node)
        if not self.is_scratch:
            self.layers.update({path: x for path, x in inner.layers.items() if path not in self.layers})
            self.layers_in_loops.update(inner.layers if is_loop or self.is_in_loop else inner.layers_in_loops)
        return {name: inner.get(ref) for name, ref in region.results.items()}

    def _at_site_of(self, node: Node) -> contextlib.AbstractContextManager[None]:
        """Outside this builder's own loops, the site stays that of whoever calls it."""
        run, step = current_run(), self.step
        if step:
            return run.at(Site(self.is_scratch, step.count, step.total, node.mode.search))
        return run.at(Site(self.is_scratch) if self.is_in_loop or self.is_scratch else run.site)


class LayerRunner:
    """Calls layer classes one at a time, on given values. It resolves no names and keeps nothing, so it is cheap."""

    def __init__(self) -> None:
        self._builder, self._blank = Builder(), Node("", Role.LAYER, Mode(), None, None)

    def run(
        self, kind: str, name: str, sources: Sequence[Tensor], options: dict[str, Any], parts: Sequence[str]
    ) -> list[Tensor]:
        """The output of the class `kind`, and then its `parts`. `options` are its own, with tensors for layers."""
        node = object.__new__(Node)
        vars(node).update(vars(self._blank), path=name, spec=LAYERS[kind])
        try:
            with blamed_on(node):
                output = node.spec.function(LayerContext(self._builder, node), *sources, **options)
            return [output, *(self._builder.get(Ref(node, part)) for part in parts)]
        finally:
            self._builder.values.clear()


class Network:
    """A built network. `layers` has the template of each layer, those inside loops too, in the order of building."""

    def __init__(self, builder: Builder, refs: Mapping[str, Ref]) -> None:
        self.layers = builder.layers
        self.layers_in_loops = builder.layers_in_loops
        self._builder = builder
        self._refs = {repr(ref): ref for ref in builder.values} | dict(refs)

    def __contains__(self, name: object) -> bool:
        return name in self._refs

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._refs:
            raise Unavailable(f"unknown layer {name!r}.", suggest(name, self._refs))
        return self._builder.get(self._refs[name])

    def context_of(self, node: Node) -> LayerContext:
        """That in which a top-level layer was built. Use it while the run context of the build lasts."""
        return LayerContext(self._builder, node)

    @property
    def owners(self) -> dict[str, Node]:
        """The layer that made each parameter."""
        return {name: node for name, (node, _) in self._builder.params.items()}

    @property
    def former_names(self) -> dict[str, str]:
        """The name that a parameter may have in an older checkpoint, for those where that is another."""
        return {
            name: f"{node.former_param_scope}/{name.removeprefix(node.param_scope).lstrip('/')}".lstrip("/")
            for node, name in self._builder.declarations
            if node.former_param_scope != node.param_scope
        }

    def feature_size(self, ref: Ref) -> int | None:
        """Of a layer's output, also inside a loop, or of extern data."""
        output = self.layers.get(repr(ref)) or self._builder.values.get(ref)
        return output.feature_dim.size if output and output.feature_dim else None

    def scores(self, name: str) -> Tensor | None:
        """The scores, over batch and beam, of the hypotheses in a layer's output. None if it has no beam."""
        beam_dim = self[name].beam_dim
        return self._builder.beams[beam_dim].scores if beam_dim else None


def build(graph: Graph, inputs: Mapping[str, Tensor]) -> Network:
    """Build `graph` on `inputs` (from `ExternData.bind`). Losses and penalties go to the current run context."""
    builder = Builder()
    build_part(builder, graph, graph.order, inputs)
    return finish(builder, graph.refs)


def build_on(graph: Graph, batch: Mapping[str, tf.Tensor], keys: Sequence[str] | None = None) -> Network:
    """Build any graph on a batch as `feed_spec` describes it. `keys` are the data keys in the order of binding."""
    if graph.program:
        return graph.program(graph, batch)
    return build(graph, graph.extern_data.bind(batch, keys))


def build_part(builder: Builder, graph: Graph, nodes: Sequence[Node], inputs: Mapping[str, Tensor]) -> None:
    """Build `nodes`, which are top-level ones of `graph`, in their order."""
    builder.dry_run = functools.cache(functools.partial(_dry_run, graph))
    _build_all(builder, nodes, inputs)


def _build_all(builder: Builder, nodes: Sequence[Node], inputs: Mapping[str, Tensor]) -> None:
    for node in nodes:
        builder.build(node, functools.partial(_data, inputs) if node.role is Role.DATA else None)


def _dry_run(graph: Graph) -> Declarations:
    """All parameters of a network, from a dry run in a graph and a run context of its own."""
    builder, run = Builder().child(scratch=True), current_run()
    specs = feed_spec({key: graph.extern_data[key] for key in graph.data_keys})
    with scratch_graph("dry_run"):
        batch = {key: tf.compat.v1.placeholder(spec.dtype, spec.shape) for key, spec in specs.items()}
        with RunContext(ShapeStore(), behavior_version=run.behavior_version, config=run.config):
            _build_all(builder, graph.order, graph.extern_data.bind(batch))
    return builder.declarations


@contextlib.contextmanager
def on_param_device(node: Node) -> Iterator[None]:
    """Place what the block makes on the `param_device` of a layer, if it has one."""
    if not (device := next(filter(None, (each.common.param_device for each in node.lineage())), None)):
        yield
        return
    device = device if "/" in device else f"/device:{device}" if ":" in device else f"/device:{device}:0"
    with tf.device(device), eager_device(device):  # Variables are made outside the graph that is being traced.
        yield


def finish(builder: Builder, refs: Mapping[str, Ref]) -> Network:
    _add_penalties(builder)
    return Network(builder, refs)


def _data(inputs: Mapping[str, Tensor], ctx: LayerContext) -> Tensor:
    key = ctx.node.name.removeprefix("data:")
    if key not in inputs:
        raise Unavailable(f"the network needs the data key {key!r}, but the batch has only {sorted(inputs)}.")
    return inputs[key]


def arguments_of(ctx: LayerContext) -> tuple[list[Tensor], dict[str, Any]]:
    """The sources and the options with which the function of a layer is called."""
    node = ctx.node
    inputs = [joined_input(ctx)] if node.joins_sources and node.sources else [ctx.get(ref) for ref in node.sources]
    return inputs, _options(ctx, node.spec)


def _layer(ctx: LayerContext) -> Tensor:
    node, fusion = ctx.node, ctx.builder.fusion
    inputs, options = arguments_of(ctx)
    if Ref(node, "input") in node.parts and len(inputs) == 1:
        ctx.provide("input", inputs[0])
    output = (fusion and fusion.layer(ctx, inputs, options)) or node.spec.function(ctx, *inputs, **options)
    if inputs and not output.time_dim and not ctx.run.exact_dims and node.spec.name != "reinterpret_data":
        output = _with_static_time(output, inputs[0])
    if node.common.batch_norm:
        spec = LAYERS["batch_norm"]
        options = dict(node.common.batch_norm) if isinstance(node.common.batch_norm, Mapping) else {}
        check_options(options, spec.options)
        output = spec.function(ctx, output, **options)
    if node.common.copy_output_loss_from_source_idx is not None:
        ctx.pass_on_output_loss(node.common.copy_output_loss_from_source_idx)
    output = _with_effects(ctx, _as_declared(ctx, output))
    if Ref(node, OUTPUT_IN_EACH_STEP) in node.parts:
        ctx.provide(OUTPUT_IN_EACH_STEP, output)
    if TARGET_IN_EACH_STEP in node.mentions:
        ctx.provide(TARGET_IN_EACH_STEP, ctx.layer(TARGET_IN_EACH_STEP))
    return output


def _with_static_time(output: Tensor, source: Tensor) -> Tensor:
    """A time axis of fixed size is only known by its mark, which holds for as long as the axis is there."""
    is_kept = source.time_dim in output.own_dims and source.time_dim is not output.feature_dim
    return output.with_time_dim(source.time_dim) if source.time_dim and is_kept else output


def _with_effects(ctx: LayerContext, output: Tensor) -> Tensor:
    """The output, once the ops that the layer's options ask for have run."""
    common, effects = ctx.common, []
    if common.control_dependencies_on_output:
        ctx.builder.values[Ref(ctx.node)] = output
        with call_for(ctx, output.beam_dim) as call:
            effects += as_list(common.control_dependencies_on_output(call.layer()))
    if shown := common.debug_print_layer_output:
        count = shown.get("summarize", 10) if isinstance(shown, Mapping) else 10
        effects.append(tf.print(f"{ctx.node.path} {output}:", output.raw, summarize=count))
    if not effects:
        return output
    with tf.control_dependencies(effects):
        return output.with_raw(tf.identity(output.raw))


def _options(ctx: LayerContext, signature: Signature) -> dict[str, Any]:
    def load(leaf: Any) -> Any:
        return ctx.get(leaf) if isinstance(leaf, Ref) else leaf

    options = ctx.node.options.items()
    return {name: map_leaves(load, v) if signature.annotated_with(name, Tensor) else v for name, v in options}


def _as_declared(ctx: LayerContext, output: Tensor) -> Tensor:
    """Check the output against what the config says of it."""
    common, dim = ctx.common, output.sparse_dim or output.feature_dim
    if common.out_dim and common.out_dim not in (*output.dims, dim) and output.feature_dim:
        output = ops.alias_dim(output, output.feature_dim, common.out_dim)
    elif common.size and not common.out_dim and dim and dim.size not in (None, common.size):
        raise UserError(f"the output is {output}, but the config gives its size as {common.size}.")
    if "size_target" in ctx.node.mentions and output.time_dim:
        output = ops.with_same_lengths(output, output.time_dim, ctx.layer("size_target").require_time_dim())
    if common.out_shape is not None and not fits_out_shape(output, common.out_shape):
        raise UserError(f"the output is {output}, but 'out_shape' is {common.out_shape}.")
    return in_declared_order(ctx.node, output)


def _loss(ctx: LayerContext) -> None:
    common = ctx.common
    if common.only_on_eval and ctx.run.train:
        return
    spec, shared, _ = parse_loss(common.loss, common.loss_opts)
    operands = [ctx.get(ref) for ref in ctx.node.sources]
    terms = spec.function(ctx, *operands, **_options(ctx, spec))
    terms = with_custom_count(ctx, terms, shared)
    counted = operands[-1].with_dims({**dict.fromkeys(operands[0].batch_dims), **dict.fromkeys(operands[-1].dims)})
    value = summed(terms, counted, common.loss_scale * shared.scale, shared.use_normalized_loss)
    ctx.run.losses[ctx.node.loss_name] = value


_MAKERS: dict[Role, Callable[[LayerContext], Tensor | None]] = {Role.LOSS: _loss, Role.PENALTY: penalize_output}


def _add_penalties(builder: Builder) -> None:
    """A layer's L2 covers its parameters and those of the layers inside it, each once however often it is used."""
    run, factors = current_run(), dict[str, float]()
    for node, name in dict.fromkeys((node, name) for user, name in builder.declarations for node in user.lineage()):
        if node.common.L2 and not node.is_repeat and name in builder.params:
            factors[name] = factors.get(name, 0) + node.common.L2
    for name, factor in factors.items():
        run.penalties.append(2 * factor * tf.nn.l2_loss(run.read(name, builder.params[name][1])))


def _scope_name(name: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in name).lstrip("_") or "layer"
