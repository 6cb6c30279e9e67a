"""The layers that search with a transducer, and how other code finds and runs their search."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from returnn_tf.layers.search.transducer_regions import RegionNetworks
from returnn_tf.network import Graph, LayerContext, Mode, layer
from returnn_tf.network.builder import arguments_of
from returnn_tf.network.graph import Node, Region
from returnn_tf.network.spec import Plan, RegionPlan
from returnn_tf.nn.transducer_search import Hypotheses, Rules, TransducerSearch
from returnn_tf.tensor import Dim, Tensor, ops

__all__ = ["find_transducer_search", "provide_result", "search_of"]


def find_transducer_search(graph: Graph) -> Node | None:
    """The first top-level node that searches with a transducer, in a graph that has its nodes."""
    return next((node for node in graph.order if node.spec.function is transducer_beam_search), None)


def search_of(ctx: LayerContext) -> TransducerSearch:
    """The search of such a node, for a caller that passes the frames itself."""
    sources, options = arguments_of(ctx)
    return ctx.node.spec.function.__wrapped__(ctx, *sources, **options)  # type: ignore[attr-defined]


def provide_result(ctx: LayerContext, search: TransducerSearch, found: Hypotheses) -> Tensor:
    """The output of such a node for what its `search` has `found`. This provides its parts too."""
    dims, options = search.networks.dims, ctx.node.options
    spatial_dim = options.get("out_spatial_dim") or ctx.new_dim("hypothesis")
    ctx.run.bind(spatial_dim, Tensor(found.lengths, dims))
    ctx.provide("scores", Tensor(found.scores, dims))
    ctx.provide("frames", Tensor(found.frames, [*dims, spatial_dim], time_dim=spatial_dim))
    ctx.provide("log_probs", Tensor(found.log_probs, [*dims, spatial_dim], time_dim=spatial_dim))
    return Tensor(found.labels, [*dims, spatial_dim], sparse_dim=search.networks.label_dim, time_dim=spatial_dim)


def frames_of(ctx: LayerContext, search: TransducerSearch) -> tuple[Any, Any]:
    """The input of such a node as `advance` takes it: [batch, time, features], and the lengths."""
    [x], options = arguments_of(ctx)
    time, (rows, features) = ops.find_dim(x, options.get("axis", "T")), search.networks.frame_dims
    return x.raw_as([rows, time, features]), ops.expand_to(ctx.run.sizes(time), [rows]).raw


def _over_all_frames(make: Callable[..., TransducerSearch]) -> Callable[..., Tensor]:
    """The layer that runs the search which `make` sets up."""

    @functools.wraps(make)
    def run(ctx: LayerContext, *sources: Tensor, **options: Any) -> Tensor:
        search = make(ctx, *sources, **options)
        state = search.advance(search.initial_state(), *frames_of(ctx, search))
        return provide_result(ctx, search, search.result(state))

    return run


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
    """What `rf.transducer_search` becomes: `transducer_search` along `axis`, with closed bodies in place of a unit.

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
