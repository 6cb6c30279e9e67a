"""From a network dict to its dependency graph, without TensorFlow doing anything."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from returnn_tf.base.errors import Unavailable, UserError
from returnn_tf.network.extern_data import ExternData
from returnn_tf.network.failures import blamed_on
from returnn_tf.network.graph import (
    OUTPUT_IN_EACH_STEP,
    PASS_THROUGH,
    TARGET_IN_EACH_STEP,
    Graph,
    Node,
    Ref,
    Region,
    Role,
    connect,
    extra_prefix,
    with_regions,
    without_extra_prefixes,
)
from returnn_tf.network.options import InputOptions, as_list, map_leaves, parse_loss
from returnn_tf.network.passes import run_passes
from returnn_tf.network.scope import Scope
from returnn_tf.network.sharing import Reuse
from returnn_tf.network.spec import Inputs, Mode, RegionPlan, Signature, Unit
from returnn_tf.network.state import INITIAL_KEYWORDS
from returnn_tf.tensor import Template, Tensor


def resolve(
    net_dict: Mapping[str, Any], extern_data: ExternData, mode: Mode, outputs: Sequence[str] | None = None
) -> Graph:
    """Find the layers that a network needs, and report unknown names, unknown options and cycles.

    Needed are `outputs` and, if the mode has them, the losses. Without `outputs`: the layers "output" and
    "extra.NAME:output", and all that have a loss or `is_output_layer`.
    """
    return Resolver(Scope(net_dict, mode, extern_data), outputs).run()


class Resolver:
    """Works through a queue of needed nodes, so that no chain of layers is too long for it."""

    def __init__(self, top: Scope, outputs: Sequence[str] | None) -> None:
        self.top = top
        self.outputs = outputs
        self.needed: dict[Node, None] = {}
        self.queue: collections.deque[Node] = collections.deque()
        self.entered: set[Node] = set()  # the sub-networks whose roots are needed
        self.whole_sequences = False

    def run(self) -> Graph:
        roots = sorted(self._roots(self.top), key=lambda ref: ref.node.path != "output")
        refs = {name: self.top.lookup(name) for name in self.outputs or ()} | {ref.node.path: ref for ref in roots}
        if not refs and "output" in self.top.layers and self.outputs is None:
            hint = "Give another layer a loss, or take 'only_on_search' or 'only_on_eval' off 'output'."
            raise Unavailable("the network has no layer for this task.", hint)
        if not refs:
            raise Unavailable("the network has no layer 'output', and none with a loss or 'is_output_layer'.")
        # One more node reads the outputs, so that those inside loops are passed out.
        reader = Node("outputs", Role.LAYER, self.top.mode, None, None)
        self._read(reader, list(refs.values()))
        self._link_queue()
        self._drop_repeated_terms()
        nodes = list(self.needed)
        _shorten_loss_names([node for node in nodes if node.role is Role.LOSS])
        run_passes(nodes)
        order = [node for node in connect([*nodes, reader]) if node is not reader]
        data_keys = sorted(node.name.removeprefix("data:") for node in nodes if node.role is Role.DATA)
        return Graph(self.top.extern_data, with_regions(nodes), order, refs, data_keys, self.whole_sequences)

    def link_from(self, node: Node) -> list[Node]:
        """Link a layer whose inputs are built already. Returns what there is to build: the layer, and its loss."""
        self._need(node)
        return [each for each in self._link_queue() if each.role not in (Role.SOURCE, Role.DATA)]

    def _link_queue(self) -> list[Node]:
        linked = []
        while self.queue:
            linked.append(node := self.queue.popleft())
            with blamed_on(node):
                self._link(node, self.top.homes[node])
        return linked

    def _roots(self, scope: Scope) -> list[Ref]:
        """The layers of a dict that are built for their own sake."""
        mode, everything = scope.mode, self.outputs is None
        # Upstream's checkpoints have no parameters for the losses of a sub-network in a loop or under a mask.
        skips_losses = scope.kind is Unit.Kind.INLINE and scope.owner and not mode.runs_along_targets

        def is_root(name: str, options: Any) -> bool:
            if not isinstance(options, Mapping):
                return False
            if (options.get("only_on_search") and not mode.search) or (options.get("only_on_eval") and not mode.losses):
                return False
            is_output = any(map(options.get, ["is_output_layer", "register_as_extern_data", "need_last"]))
            is_output |= name.removeprefix(extra_prefix(name)) == "output" and (name != "output" or scope is self.top)
            has_loss = bool(options.get("loss")) and not skips_losses
            if everything or not mode.losses:
                return everything and (is_output or has_loss)
            return has_loss or (is_output and not mode.search and _holds_a_loss(options))

        return [scope.lookup(name) for name in sorted(scope.layers) if is_root(name, scope.layers[name])]

    def _need(self, node: Node) -> None:
        if node in self.needed:
            return
        for each in node.owners():
            if each not in self.needed:
                self.needed[each] = None
                self.queue.append(each)
        for container in list(node.lineage())[1:]:
            if container not in self.entered and self.top.inner[container].kind is Unit.Kind.INLINE:
                self._enter(container)

    def _enter(self, subnetwork: Node) -> None:
        """To use one layer of a sub-network is to use the sub-network, with its losses and its other roots.

        Outside loops, upstream then makes the parameters of its output too, and expects them in a checkpoint.
        Of one that an extra network only repeats, just what is read is built: its losses count in the main network.
        """
        self.entered.add(subnetwork)
        if self._is_repeated(subnetwork):
            return
        inner = self.top.inner[subnetwork]
        with blamed_on(subnetwork):
            roots = self._roots(inner)
        for ref in roots:
            self._need(ref.node)
        if isinstance(output := inner.layers.get("output"), Mapping):
            is_whole = self.outputs is None and not subnetwork.owner
            if is_whole or (subnetwork.mode.losses and not subnetwork.mode.search and _holds_a_loss(output)):
                self._need(subnetwork)

    def _is_repeated(self, container: Node) -> bool:
        """Whether it is a sub-network outside all loops, which an extra network builds without an entry of its own."""
        kinds = [self.top.inner[each].kind for each in container.lineage()]
        is_extra = any(self.top.homes[each].only_repeats(each) for each in container.lineage())
        return is_extra and kinds[0] is Unit.Kind.INLINE and Unit.Kind.LOOP not in kinds

    def _drop_repeated_terms(self) -> None:
        """The losses and penalties in a repeated sub-network count once, but for layers that are read by their path."""
        paths = {node.path for node in self.needed}
        for node in self.needed:
            if (plain := without_extra_prefixes(node.path)) != node.path and plain in paths:
                lineage = list(node.lineage())
                node.is_repeat = self.top.read_by_path.isdisjoint(lineage) and any(map(self._is_repeated, lineage[1:]))
        for container in self.entered - self.needed.keys():
            container.is_repeat = self._is_repeated(container) and without_extra_prefixes(container.path) in paths
        for node in list(self.needed):
            if node.role in (Role.LOSS, Role.PENALTY) and node.sources[0].node.is_repeat:
                del self.needed[node]

    def _read(self, node: Node, refs: Sequence[Ref]) -> None:
        node.needs += refs
        for ref in refs:
            self._need(ref.node)

    def _link(self, node: Node, scope: Scope) -> None:
        if node.origin:
            self._need(node.origin.node)
            if node.origin.node.owner is not node.owner:
                _export_to(node.owner, node.origin)
        if node.role is Role.LAYER and node.spec is not PASS_THROUGH:
            self._link_layer(node, scope)
        self._read(node, node.sources)

    def _link_layer(self, node: Node, scope: Scope) -> None:
        plan, common = node.plan, node.common
        self.whole_sequences |= node.spec.whole_sequences or plan.whole_sequences
        if plan.unit and plan.unit.kind is Unit.Kind.INLINE:
            node.sources, node.input_options = [self._link_unit(node, scope.inner[node])], InputOptions()
        else:
            node.sources = [scope.lookup(name) for name in as_list(plan.options["from"])]
            if plan.unit and plan.unit.kind is Unit.Kind.BRANCHES:
                node.roots = {name: Ref(scope.inner[node].layer(name)) for name in plan.unit.layers}
                self._read(node, list(node.roots.values()))
            elif plan.unit:
                self._link_unit(node, scope.inner[node])
        if node.spec.needs_input and not node.sources:
            raise UserError("this layer needs an input.", "Name one in 'from'.")
        if node.spec.inputs is Inputs.NONE and node.sources:
            raise UserError("this layer takes no 'from'.")
        node.options = self._link_options(node, scope, node.spec, node.options)
        for option, region_plan in plan.regions.items():
            node.options[option] = _region(node, node.options[option], region_plan)
        node.initial_output = self._link_names(node, scope, common.initial_output, INITIAL_KEYWORDS)
        node.mentions = {name: _lookup_with_or_without_base(scope, name) for name in plan.mentions}
        if common.size_target:
            sized = scope.target(common.size_target)
            if plan.unit or sized.node.role is not Role.FRAME:  # One frame has no length to give.
                node.mentions["size_target"] = sized
        self._read(node, [*node.mentions.values(), *map(scope.lookup, as_list(common.depends_on))])
        node.collocated = [scope.lookup(name).node for name in as_list(common.collocate_with)]
        self._link_targets(node, scope)
        if common.reuse_params:
            self._link_reuse(node, scope)
        if common.loss:
            self._add_loss(node, scope)
        if (common.darc1 or common.spatial_smoothing) and node.mode.losses:
            penalty = Node(f"{node.path}:penalty", Role.PENALTY, node.mode, None, None, common=common)
            penalty.sources, self.top.homes[penalty] = [Ref(node)], scope
            self._need(penalty)

    def _link_reuse(self, node: Node, scope: Scope) -> None:
        """The owner of the parameters need not be built first: it may itself read this layer."""
        node.reuse = Reuse.parse(node.common.reuse_params, scope.lookup)
        for rule in node.reuse.rules():
            if rule.reuse_layer:
                self._need(rule.reuse_layer.node)
            self._read(node, as_list(rule.layer_output))

    def _link_unit(self, node: Node, inner: Scope) -> Ref:
        node.roots = {"output": inner.output()}
        if inner.kind is Unit.Kind.LOOP and "end" in inner.layers:
            node.roots["end"] = inner.lookup("end")
        if inner.kind is not Unit.Kind.INLINE:
            self._read(node, [node.roots["output"]])
        for ref in [*node.roots.values(), *(self._roots(inner) if inner.kind is Unit.Kind.LOOP else [])]:
            self._need(ref.node)
        return node.roots["output"]

    def _link_options(self, node: Node, scope: Scope, signature: Signature, options: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._link_names(node, scope, value, signature.keywords(name))
            if signature.annotated_with(name, Tensor) or signature.annotated_with(name, Ref)
            else value
            for name, value in options.items()
        }

    def _link_names(self, node: Node, scope: Scope, value: Any, keywords: set[str]) -> Any:
        def link(leaf: Any) -> Any:
            if not isinstance(leaf, str) or leaf in keywords:
                return leaf
            self._read(node, [ref := scope.lookup(leaf)])
            return ref

        return map_leaves(link, value)

    def _target_names(self, node: Node) -> list[str]:
        common = node.common
        wanted = node.plan.needs_target or (common.loss and parse_loss(common.loss, common.loss_opts)[0].needs_target)
        if common.target is None and wanted:
            return [self.top.extern_data.default_target]
        return as_list(common.target)

    def _link_targets(self, node: Node, scope: Scope) -> None:
        """Most layers want only the size of their target. For a data key that needs no data."""
        for name in self._target_names(node):
            try:
                ref = scope.target(name, framed=node.plan.reads_target)
            except Unavailable:
                if node.mode.search and not (node.plan.reads_target or node.common.loss):
                    continue  # Configs for search have such leftovers from the training of a language model.
                raise
            if not node.plan.reads_target and ref.node.role is Role.DATA:
                node.targets.append(self.top.extern_data[ref.node.name.removeprefix("data:")])
            elif node.plan.reads_target or not (node.common.size or node.plan.unit):
                node.targets.append(ref)
        self._read(node, [target for target in node.targets if not isinstance(target, Template)])

    def _take_operands_in_each_step(self, loss: Node, layer: Node) -> None:
        """A target from the same loop goes through the layer, so that both are for the same hypotheses."""
        loss.sources[0] = Ref(layer, OUTPUT_IN_EACH_STEP)
        if len(loss.sources) > 1 and (target := loss.sources[1]).node.owner in layer.owners():
            layer.mentions[TARGET_IN_EACH_STEP] = target
            self._read(layer, [target])
            loss.sources[1] = Ref(layer, TARGET_IN_EACH_STEP)
        layer.parts.update(ref for ref in loss.sources if ref.node is layer)

    def _add_loss(self, layer: Node, scope: Scope) -> None:
        """A loss is a top-level node: it sees whole sequences, wherever its layer is built."""
        common = layer.common
        spec, shared, options = parse_loss(common.loss, common.loss_opts)
        self.whole_sequences |= spec.whole_sequences
        mode = layer.mode
        # The steps of a free search do not line up with the frames of a target.
        lacks_frames = layer.owner and spec.needs_target and not mode.runs_along_targets
        if (
            not mode.losses
            or lacks_frames
            or (common.loss_only_on_non_search if mode.search else common.only_on_search)
        ):
            return
        node = Node(f"{layer.path}:loss", Role.LOSS, mode, None, None, common=common, sources=[Ref(layer)])
        node.loss_name = layer.path
        if spec.needs_target or (spec.takes_target and common.target):
            node.sources.append(scope.target(self._target_names(layer)[0], framed=False))
        node.options = self._link_options(node, scope, spec, options)
        for name in spec.mentions:
            is_input = name == "input"
            node.mentions[name] = Ref(layer, name) if is_input else scope.data(name.removeprefix("data:"), framed=False)
            layer.parts |= {node.mentions[name]} if is_input else set()
        if shared.custom_inv_norm_factor:
            node.mentions["custom_inv_norm_factor"] = scope.lookup(shared.custom_inv_norm_factor)
        self._read(node, list(node.mentions.values()))
        # Any further operand from the loop is traced back from the final hypotheses, so then all must be.
        if mode.search and layer.owner and not spec.whole_sequences and not any(r.node.owner for r in node.needs):
            self._take_operands_in_each_step(node, layer)
        self.top.homes[node] = scope
        self._need(node)


def _region(owner: Node, layers: Mapping[str, Any], plan: RegionPlan) -> Region:
    """Resolve a closed body, and add its nodes to those of `owner`. Each layer may read the earlier ones."""
    scope = Scope({}, Mode(), ExternData({}))
    resolver, given, order = Resolver(scope, ()), {}, []
    for name in plan.given:
        head, _, part = name.partition("/")
        given[name] = Ref(scope.given(head), part)
    for name, options in layers.items():
        scope.layers[name] = options
        order += resolver.link_from(scope.layer(name))
    for node in order:
        node.owner = owner
    owner.body += order
    return Region(given, order, {name: scope.lookup(name) for name in plan.results})


def _holds_a_loss(options: Mapping[str, Any]) -> bool:
    """Whether a layer's options, or the dicts inside them, have a loss. A dict may contain itself."""
    seen, waiting = {id(options)}, [options]
    while waiting:
        if isinstance((each := waiting.pop()).get("loss"), str):
            return True
        inner = [value for value in each.values() if isinstance(value, Mapping) and id(value) not in seen]
        seen.update(map(id, inner))
        waiting += inner
    return False


def _shorten_loss_names(losses: Sequence[Node]) -> None:
    """The name of a loss has the prefix of its extra network only where that tells it from another."""
    counts = collections.Counter(without_extra_prefixes(node.loss_name) for node in losses)
    for node in losses:
        if counts[short := without_extra_prefixes(node.loss_name)] == 1:
            node.loss_name = short


def _export_to(region: Node | None, ref: Ref) -> None:
    """Have `ref` passed out of the layers that hold it, as far as the body of `region`."""
    for owner in ref.node.owners()[1:]:
        if owner is region:
            return
        if ref not in owner.exports:
            owner.exports.append(ref)


def _lookup_with_or_without_base(scope: Scope, name: str) -> Ref:
    """Options of a rec layer are often written as if they stood in its unit."""
    plain = name.removeprefix("base:")
    try:
        return scope.lookup(name)
    except Unavailable:
        return scope.lookup(plain)
