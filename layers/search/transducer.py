"""The layers that search with a transducer, and how other code finds and runs their search."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.alignment.native import rnnt_loss
from returnn_tf.layers.rec.unit import export, known_length, run_unit, steps_along
from returnn_tf.layers.search.transducer_regions import RegionNetworks
from returnn_tf.layers.search.transducer_units import UnitNetworks, logits_of_joint, unit_of
from returnn_tf.network import Graph, LayerContext, Mode, layer
from returnn_tf.network.beams import Beam
from returnn_tf.network.builder import arguments_of
from returnn_tf.network.graph import Node, Ref, Region, Role
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan, RegionPlan, Unit
from returnn_tf.nn.shallow_fusion import check_lm_labels
from returnn_tf.nn.transducer_search import Hypotheses, Rules, TransducerSearch, default_beam_size
from returnn_tf.tensor import Dim, DimKind, Tensor, batch_dim, ops

__all__ = ["find_transducer_search", "frames_of", "provide_result", "search_of"]


def find_transducer_search(graph: Graph) -> Node | None:
    """The first top-level node that searches with a transducer, in a graph that has its nodes."""
    return next(filter(_is_search, graph.order), None)


def _is_search(node: Node) -> bool:
    return node.spec.function is transducer_beam_search or (node.spec.function is transducer and node.mode.search)


def search_of(ctx: LayerContext) -> TransducerSearch:
    """The search of such a node, for a caller that passes the frames itself."""
    sources, options = arguments_of(ctx)
    if ctx.node.spec.function is transducer:
        return _search_with_unit(ctx, sources[0], {**(transducer.__kwdefaults__ or {}), **options})
    return ctx.node.spec.function.__wrapped__(ctx, *sources, **options)  # type: ignore[attr-defined]


def provide_result(ctx: LayerContext, search: TransducerSearch, found: Hypotheses) -> Tensor:
    """The output of such a node for what its `search` has `found`. This provides its parts too."""
    networks, options = _networks_of(search), ctx.node.options
    dims = networks.dims
    spatial_dim = options.get("out_spatial_dim") or ctx.new_dim("hypothesis")
    ctx.run.bind(spatial_dim, Tensor(found.lengths, dims))
    ctx.provide("scores", scores := Tensor(found.scores, dims))
    if dims[1].kind is DimKind.BEAM:
        ctx.builder.beams[dims[1]] = Beam(scores)
    ctx.provide("frames", Tensor(found.frames, [*dims, spatial_dim], time_dim=spatial_dim))
    ctx.provide("log_probs", Tensor(found.log_probs, [*dims, spatial_dim], time_dim=spatial_dim))
    return Tensor(found.labels, [*dims, spatial_dim], sparse_dim=networks.label_dim, time_dim=spatial_dim)


def frames_of(ctx: LayerContext, search: TransducerSearch) -> tuple[Any, Any]:
    """The input of such a node as `advance` takes it: [batch, time, features], and the lengths."""
    [x], options = arguments_of(ctx)
    time, (rows, features) = ops.find_dim(x, options.get("axis", "T")), _networks_of(search).frame_dims
    return x.raw_as([rows, time, features]), ops.expand_to(ctx.run.sizes(time), [rows]).raw


def _networks_of(search: TransducerSearch) -> RegionNetworks | UnitNetworks:
    assert isinstance(search.networks, RegionNetworks | UnitNetworks)
    return search.networks


def _over_all_frames(make: Callable[..., TransducerSearch]) -> Callable[..., Tensor]:
    """The layer that runs the search which `make` sets up."""

    @functools.wraps(make)
    def run(ctx: LayerContext, *sources: Tensor, **options: Any) -> Tensor:
        return _searched(ctx, make(ctx, *sources, **options))

    return run


def _searched(ctx: LayerContext, search: TransducerSearch) -> Tensor:
    state = search.advance(search.initial_state(), *frames_of(ctx, search))
    return provide_result(ctx, search, search.result(state))


def _plan_unit(options: dict[str, Any], mode: Mode) -> Plan:
    if len(sources := as_list(options["from"])) != 1:
        raise UserError(f"'from' is one layer, the encoder, not {sources}.")
    for name in "prediction", "joint", *(["lm"] if options.get("lm") else []):
        if not isinstance(options[name], Mapping):
            raise UserError(f"{name!r} is a dict of layers, not {options[name]!r:.60}.")
    return Plan(
        options | {"loss_only_on_non_search": True},
        Unit(Unit.Kind.LOOP, unit_of(options, sources[0], mode.search)),
        reads_target=not mode.search,
        needs_target=True,
        own_parts=("scores", "frames", "log_probs", "best_path"),
    )


@layer("transducer", whole_sequences=True, plan=_plan_unit)
def transducer(
    ctx: LayerContext,
    *sources: Tensor,
    prediction: Mapping[str, Any],
    joint: Mapping[str, Any],
    blank_index: int | None = None,
    monotonic: bool = False,
    axis: ops.AxisSpec = "T",
    beam_size: int | None = None,
    max_labels_per_frame: int = 5,
    label_bonus: float = 0.0,
    internal_lm_scale: float = 0.0,
    lm: Mapping[str, Any] | None = None,
    lm_scale: float = 0.3,
    lm_eos_label: int | None = None,
) -> Tensor:
    """A transducer on the encoder's frames: the loss of each target or, in a search, the best label sequences.

    In the network `prediction`, "data" is the last label, at first the blank. The network `joint` gives the logits of
    the classes from "base:encoder" and "base:prediction", which its "data" concatenates. The blank is one more class
    than the target has, unless `blank_index` makes it one of its labels. `lm` is the network of a language model,
    which reads "data" through `lm_input`. The other options are as for `rf.transducer_search` and `rf.ShallowFusion`.

    The loss has the parts of `rnnt_loss`. Those of a search are "scores" and, for each label, its "frames" and
    "log_probs".
    """
    for node in ctx.node.body:
        if node.role in (Role.INDEX, Role.FRAME):
            raise UserError(f"a transducer's networks cannot read {node.name!r}.")
    if ctx.node.mode.search:
        return _searched(ctx, search_of(ctx))
    class_dim, _, blank = _classes(ctx, blank_index)
    [targets] = ctx.targets()
    label_time, places = targets.require_time_dim(), ctx.new_dim("label-places")
    lengths = ctx.run.sizes(label_time)
    ctx.run.bind(places, lengths.with_raw(lengths.raw + 1), ctx.run.width(label_time) + 1)
    labels = ops.masked(targets, 0, [label_time]).cast(tf.int32).raw_as([batch_dim, label_time])
    labels, step_dim = tf.pad(labels, [[0, 0], [1, 0]], constant_values=blank), steps_along(ctx, places)
    source = Tensor(labels, [batch_dim, step_dim], sparse_dim=class_dim)
    builder = run_unit(ctx, source, step_dim, known_length(ctx, step_dim), time_dim=places)
    export(ctx, builder, step_dim, places)
    time = ops.find_dim(sources[0], axis)
    return rnnt_loss(
        ctx,
        logits=ops.ensure_dims(logits_of_joint(builder.get(ctx.node.roots["output"]), class_dim), time),
        targets=targets,
        input_spatial_dim=time,
        targets_spatial_dim=label_time,
        class_dim=class_dim,
        blank_index=blank,
        monotonic=monotonic,
    )


def _classes(ctx: LayerContext, blank_index: int | None) -> tuple[Dim, Dim, int]:
    """The dims of the classes and of the labels, and the blank."""
    target = next(iter(ctx.node.targets), None)
    like = ctx.get(target) if isinstance(target, Ref) else target
    if not like or not (labels := like.sparse_dim) or not labels.size:
        raise UserError("its 'target' must be a sequence of labels.")
    if blank_index is None:
        return ctx.new_dim("classes", labels.size + 1), labels, labels.size
    if not -labels.size <= blank_index < labels.size:
        hint = "Leave it out to make the blank one more class."
        raise UserError(f"'blank_index' is {blank_index}, which is no label of {labels}.", hint)
    return ctx.new_dim("classes", labels.size), labels, blank_index % labels.size


def _search_with_unit(ctx: LayerContext, x: Tensor, options: Mapping[str, Any]) -> TransducerSearch:
    class_dim, label_dim, blank = _classes(ctx, options["blank_index"])
    features = x.require_feature_dim()
    if set(x.dims) != {batch_dim, ops.find_dim(x, options["axis"]), features}:
        raise UserError(f"the encoder must have a batch, a time and a feature axis, but is {x}.")
    size = default_beam_size(ctx.settings) if options["beam_size"] is None else options["beam_size"]
    names = "max_labels_per_frame", "monotonic", "label_bonus", "lm_scale", "lm_eos_label", "internal_lm_scale"
    rules = Rules(class_dim.size or 0, blank, size, **{name: options[name] for name in names})
    networks = UnitNetworks(ctx, features, class_dim, label_dim, blank, size)
    if networks.lm_dim:
        inputs = (inner for node in ctx.node.body for inner in node.body if inner.spec.name == "lm_input")
        bos = next((inner.options["bos_label"] for inner in inputs), None)
        check_lm_labels(networks.lm_dim.size, label_dim.size or 0, bos, options["lm_eos_label"], blank)
    return TransducerSearch(networks, rules, x.width(batch_dim))


def _plan_regions(options: dict[str, Any], mode: Mode) -> Plan:
    inputs, state, names = options["inputs"], options["state"], options["names"]
    regions = {
        "body": RegionPlan([*inputs, *state], [following for _, following in state.values()]),
        "joint": RegionPlan([*inputs, names["frame"], names["joint_input"]], [names["logits"]]),
    }
    return Plan(options, regions=regions)


@layer("transducer_beam_search", whole_sequences=True, plan=_plan_regions)
@_over_all_frames
def transducer_beam_search(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: Dim,
    initial: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    body: Region,
    state: Mapping[str, tuple[Sequence[Dim], str]],
    joint: Region,
    names: Mapping[str, str],
    class_dim: Dim,
    label_dim: Dim,
    rules: Mapping[str, Any],
    lengths: Mapping[Dim, tuple[str, str]] | None = None,
    out_spatial_dim: Dim | None = None,
) -> TransducerSearch:
    """What `rf.transducer_search` becomes: the search of `transducer`, with closed bodies in place of its networks.

    `initial`, `inputs`, `state` and `lengths` are those of `while_loop`. `body` takes the state past one label, and
    `joint` scores a frame. `names` says which state is the "label", "has_label", the "prediction" and perhaps
    "lm_log_probs", and which layers of `joint` are its "frame", "joint_input" and "logits". `rules` has the numbers.
    """
    rows, beam_dim = initial[names["label"]].dims
    frame_dims = [rows, *x.dims_without(rows, axis)]
    networks = RegionNetworks(
        ctx, frame_dims, initial, inputs, body, state, lengths, joint, names, class_dim, label_dim
    )
    return TransducerSearch(networks, Rules(class_dim.size or 0, beam_size=beam_dim.size or 0, **rules), x.width(rows))
