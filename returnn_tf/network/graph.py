"""The dependency graph of a network: which layers there are, what each reads, and in what order to build them."""

from __future__ import annotations

import dataclasses
import enum
import graphlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.network.extern_data import ExternData
from returnn_tf.network.options import CommonOptions, InputOptions
from returnn_tf.network.sharing import Reuse
from returnn_tf.network.spec import Inputs, LayerSpec, Mode, Plan
from returnn_tf.tensor import Template

_EXTRA_PREFIX = re.compile(r"(?:^|(?<=/))extra(?:\.[\w.()]+)?:")


def extra_prefix(name: str) -> str:
    """The "extra:" or "extra.NAME:" with which the name of a layer of an extra network starts, or else ""."""
    return match[0] if (match := _EXTRA_PREFIX.match(name)) else ""


def without_extra_prefixes(path: str) -> str:
    return _EXTRA_PREFIX.sub("", path)


class Role(enum.Enum):
    """What a node stands for. Only a LAYER is written in the config; the others are made for the names that it uses."""

    LAYER = "a layer"
    DATA = "a key of the extern data"
    LOSS = "the loss on a layer"
    PENALTY = "the penalties on the output of a layer"
    SOURCE = "what the enclosing layer passes to its unit"
    FRAME = "this step's frame of a sequence from outside the loop"
    PREVIOUS = "a layer's output one step earlier"
    INDEX = "the number of the step"


@dataclasses.dataclass(frozen=True)
class Ref:
    """The output of a node or, with a `part`, something else that it provides ("split/0")."""

    node: Node
    part: str = ""

    def __repr__(self) -> str:
        return f"{self.node.path}/{self.part}" if self.part else self.node.path


OUTPUT_IN_EACH_STEP, TARGET_IN_EACH_STEP = IN_EACH_STEP = "output-in-each-step", "target-in-each-step"
"""The parts that the loss of a layer in a search reads: for the hypotheses of each step, not for the final ones."""


def _passed_on(ctx: Any, x: Any) -> Any:
    return x


PASS_THROUGH = LayerSpec("input", _passed_on)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One layer of the graph. `parent` is the layer whose unit holds it, and `owner` the layer that builds it."""

    path: str
    role: Role
    mode: Mode
    parent: Node | None
    owner: Node | None
    spec: LayerSpec = PASS_THROUGH
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its entry in the network dict
    plan: Plan = dataclasses.field(default_factory=lambda: Plan({}))
    common: CommonOptions = dataclasses.field(default_factory=CommonOptions)
    input_options: InputOptions = dataclasses.field(default_factory=InputOptions)
    param_scope: str = ""
    former_param_scope: str = ""  # in checkpoints that keep the branches of a `cond` under its `name_scope`
    is_repeat: bool = False  # of a layer in an extra network, whose loss and penalties count only in the main one
    loss_name: str = ""  # of a LOSS node, in reports

    # What it reads. In `options`, a Ref stands where the config names a layer.
    sources: list[Ref] = dataclasses.field(default_factory=list)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    targets: list[Ref | Template] = dataclasses.field(default_factory=list)
    mentions: dict[str, Ref] = dataclasses.field(default_factory=dict)
    initial_output: Any = None
    reuse: Reuse | None = None
    origin: Ref | None = None  # of a PREVIOUS node
    collocated: list[Node] = dataclasses.field(default_factory=list)
    needs: list[Ref] = dataclasses.field(default_factory=list)
    parts: set[Ref] = dataclasses.field(default_factory=set)  # of its own, that others read

    # Of a layer with a unit or regions. `imports` are read in a unit from outside, and `exports` outside from it.
    roots: dict[str, Ref] = dataclasses.field(default_factory=dict)
    body: list[Node] = dataclasses.field(default_factory=list)
    imports: list[Ref] = dataclasses.field(default_factory=list)
    exports: list[Ref] = dataclasses.field(default_factory=list)

    # Set by a pass: a way to the layer's result from earlier nodes. It gives None where it does not apply.
    fusion: Callable[..., Any] | None = None

    # The nodes with the same owner that must be built first.
    after: list[Node] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        """Its name in its own dict. That is the same in an extra network, so that parameters are shared."""
        return without_extra_prefixes(self.path.rpartition("/")[2])

    @property
    def where(self) -> str:
        """The node's place, for an error."""
        if self.role is Role.LOSS:
            return f"the loss {self.common.loss!r} of layer {self.sources[0].node.path!r}"
        if self.role is not Role.LAYER:
            return repr(self.path)
        return f"layer {self.path!r}" if self.spec is PASS_THROUGH else f"layer {self.path!r} ({self.spec.name})"

    @property
    def joins_sources(self) -> bool:
        return self.spec.inputs is Inputs.JOINED

    @property
    def reads_sources_as_they_are(self) -> bool:
        """Whether, outside training, no option changes its input."""
        return not (self.input_options.dropout_on_forward or self.input_options.in_dim)

    @property
    def l2(self) -> float:
        """The factor of the L2 penalty on its parameters, to which the layers around it add."""
        return sum(node.common.L2 or 0 for node in self.lineage())

    def lineage(self) -> Iterator[Node]:
        """The node, its parent, and so on."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def owners(self) -> list[Node]:
        """The node, its owner, and so on."""
        return [self, *self.owner.owners()] if self.owner else [self]


@dataclasses.dataclass(frozen=True)
class Region:
    """A closed body of a loop or branch: its layers are built in their order, and read nothing but what is `given`."""

    given: dict[str, Ref]
    order: list[Node]
    results: dict[str, Ref]


@dataclasses.dataclass(frozen=True)
class Rules:
    """The conventions by which the layers of a graph were written, and so must be built."""

    exact_dims: bool = False  # two different dims are never taken for one axis
    default_behavior_version: int = 0
    masks_are_explicit: bool = False  # each layer's options say what it masks, so `mask_padding` adds nothing


@dataclasses.dataclass(eq=False)
class Graph:
    """A network with its names resolved. `order` lists the top-level nodes; their bodies hold the rest.

    A graph with a `program` gets its nodes while it is built, because the code that adds them needs the dims of the
    earlier ones. Until then it has none, and its `data_keys` are all that there are.
    """

    extern_data: ExternData
    nodes: list[Node]
    order: list[Node]
    refs: dict[str, Ref]  # the outputs that were asked for, by name
    data_keys: list[str]
    needs_whole_sequences: bool
    rules: Rules = Rules()
    has_named_layers: bool = True  # if not, the names are generated, and a user knows only the `marked_outputs`
    marked_outputs: dict[str, Template] = dataclasses.field(default_factory=dict)
    ctc_targets: dict[str, str] = dataclasses.field(default_factory=dict)  # of the outputs that got a CTC search added
    ctc_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # for searching its CTC output "log_probs"
    is_stepwise: bool = False  # its program writes searches for a caller that keeps any number of hypotheses itself
    program: Callable[[Graph, Mapping[str, Any]], Any] | None = None  # fills in the graph on a batch; gives a `Network`

    @property
    def output_names(self) -> list[str]:
        """Those that the model marks, which a `program` has done once it is built, or else those asked for."""
        return list(self.marked_outputs or self.refs)

    @property
    def named_nodes(self) -> list[Node]:
        """The top-level nodes whose names the user has chosen."""
        return self.order if self.has_named_layers else []

    def as_net_dict(self) -> dict[str, Mapping[str, Any]]:
        """The entries of the top-level layers."""
        return {node.path: node.given for node in self.order if node.role is Role.LAYER}


def with_regions(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, each followed by those in its closed regions."""
    return [each for node in nodes for each in (node, *with_regions(node.body if node.plan.regions else ()))]


def connect(nodes: Sequence[Node]) -> list[Node]:
    """Fill in what follows from the nodes' `needs`, and return the top-level nodes in an order fit for building."""
    for node in nodes:
        for ref in node.needs:
            _add_edge(node, ref)
    regions: dict[Node | None, list[Node]] = {}
    for node in nodes:
        regions.setdefault(node.owner, []).append(node)
    for owner, members in regions.items():
        if owner:
            owner.body = _sorted(members)
    return _sorted(regions.get(None, []))


def _add_edge(reader: Node, ref: Ref) -> None:
    """Lift the edge to the innermost region that holds both ends, passing the value through the layers in between."""
    readers, writers = reader.owners(), ref.node.owners()
    while len(readers) > 1 and len(writers) > 1 and readers[-1] is writers[-1]:
        readers.pop()
        writers.pop()
    if readers[-1] is not writers[-1] or len(writers) == 1:
        readers[-1].after.append(writers[-1])
    for values in [owner.imports for owner in readers[1:]] + [owner.exports for owner in writers[1:]]:
        if ref not in values:
            values.append(ref)


def _sorted(nodes: Sequence[Node]) -> list[Node]:
    try:
        return list(graphlib.TopologicalSorter({node: node.after for node in nodes}).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        paths = [node.path for node in cycle]
        shown = paths if len(paths) <= 9 else [*paths[:4], "...", *paths[-4:]]
        hint = "Use 'prev:' for one of them." if cycle[0].owner else "Only a 'rec' layer can feed back, by 'prev:'."
        raise UserError(f"these layers need each other: {' -> '.join(shown)}.", hint, cycle[0].where) from None
