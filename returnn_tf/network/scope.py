"""Scopes: what a name means at one place in a network dict."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from returnn_tf.base.errors import Unavailable, UserError, suggest
from returnn_tf.base.registry import check_options
from returnn_tf.network.extern_data import ExternData
from returnn_tf.network.failures import blamed_on
from returnn_tf.network.graph import Node, Ref, Role, extra_prefix
from returnn_tf.network.options import CommonOptions, InputOptions, as_list, field_names, take_fields
from returnn_tf.network.spec import LAYERS, Inputs, Mode, Unit

MAX_NESTING = 50
_WRAPPED_NAME = "unit"
_TRANSPARENT = Unit.Kind.WRAPPED, Unit.Kind.BRANCHES


class Scope:
    """The layers of one dict. Looking a name up makes its node; `Resolver` decides which nodes are used.

    "extra.NAME:x" is the layer `x` built once more, with the same parameters, from an entry of that full name if there
    is one. Such layers see the dict through a scope with that `prefix`, in which entries with the prefix come first.
    """

    def __init__(
        self,
        layers: Mapping[str, Any],
        mode: Mode,
        extern_data: ExternData,
        container: Node | None = None,
        outer: Scope | None = None,
    ) -> None:
        if not isinstance(layers, Mapping):
            raise UserError(f"a network is a dict of layers, not a {type(layers).__name__}.")
        self.layers = {name: options for name, options in layers.items() if not str(name).startswith("#")}
        self.mode = mode
        self.extern_data = extern_data
        self.container = container
        self.outer = outer
        self.unit = container.plan.unit if container else None
        self.kind = self.unit.kind if self.unit else None
        self.owner = container.owner if container and self.kind is Unit.Kind.INLINE else container
        self.depth: int = outer.depth + 1 if outer else 0
        if self.depth > MAX_NESTING:
            raise UserError(f"networks are nested more than {MAX_NESTING} deep.", "Does a dict contain itself?")
        # Shared by all scopes of a network: where each node was made, the scope of each unit, and the layers that
        # were named as "extra.NAME:a/b".
        self.homes: dict[Node, Scope] = outer.homes if outer else {}
        self.inner: dict[Node, Scope] = outer.inner if outer else {}
        self.read_by_path: set[Node] = outer.read_by_path if outer else set()
        self.prefix = ""
        self._main = self
        self._nodes: dict[str, Node] = {}

    def lookup(self, name: object) -> Ref:
        """What `name` means in a layer of this scope."""
        if not isinstance(name, str):
            raise UserError(f"expected the name of a layer, not {name!r}.")
        if self.kind is Unit.Kind.WRAPPED and name == "data":
            return Ref(self._made("data", Role.SOURCE))
        if self.kind in _TRANSPARENT:
            return self._outer(name).lookup(name)
        head, _, rest = name.partition("/")
        if self.prefix + head in self.layers:
            head = self.prefix + head
        if head in self.layers or head.removeprefix(extra_prefix(head)) in self.layers:
            ref = self._descend(self.layer(head), rest)
            self.read_by_path.update([ref.node] if rest and extra_prefix(head) else [])
            return ref
        if extra_prefix(name):  # Data is the same in all networks, and anything else is an error.
            return self.lookup(name.removeprefix(extra_prefix(name)))
        prefix, _, tail = name.partition(":")
        if prefix == "base":
            return self._outer(name).lookup(tail)
        if prefix == "prev":
            return self._previous(self.lookup(tail), name)
        if name == ":i":
            return Ref(self._loop(name)._made(name, Role.INDEX))
        if prefix == "data":
            return self.data(tail)
        outside = [f"base:{other}" for other in self.outer.layers] if self.outer else []
        if f"base:{name}" in outside:
            raise Unavailable(f"unknown layer {name!r}.", f"Did you mean 'base:{name}'?")
        raise Unavailable(f"unknown layer {head!r}.", suggest(head, ["data", *self.layers, *outside]))

    def output(self) -> Ref:
        """The result of a unit."""
        if self.unit and self.kind is Unit.Kind.WRAPPED:
            return Ref(self.layer(_WRAPPED_NAME, self.unit.layers["output"]))
        if "output" not in self.layers:
            raise UserError("the network has no layer 'output'.", "Give that name to the layer with its result.")
        return self.lookup("output")

    def data(self, key: str, *, framed: bool = True) -> Ref:
        """What "data:key" means here, or "data" for an empty key. In a loop that is one frame, if `framed`."""
        if not self.container or not self.unit:
            return self._extern(key or self.extern_data.default_input)
        outer, sources = self._outer("data"), as_list(self.container.plan.options.get("from"))
        if self.kind is Unit.Kind.INLINE:
            if not key and self.unit.concat_sources and sources:
                return Ref(self._input())
            if not self.unit.concat_sources and (key in sources or (key.isdigit() and int(key) < len(sources))):
                return outer.lookup(key if key in sources else sources[int(key)])
        if self.kind is not Unit.Kind.LOOP or not framed:
            return outer.data(key, framed=framed)
        if key == "source" and sources:
            return Ref(self._made("data:source", Role.SOURCE))
        is_target = key in self._loop_targets()
        return self._frame(f"data:{key}".rstrip(":"), outer.target(key) if is_target else outer.data(key))

    def target(self, name: str, *, framed: bool = True) -> Ref:
        """What `name` means as a "target": a layer if there is one, and otherwise a data key."""
        if name.startswith("data:") and not self._has(name):
            return self.data(name.removeprefix("data:"), framed=framed)
        if name in self._loop_targets() and name not in self.layers:
            return self.data(name) if framed else self._outer(name).target(name, framed=False)
        if name.startswith("layer:") or self._has(name):
            return self.lookup(name.removeprefix("layer:"))
        return self.data(self.extern_data.default_input if name == "data" else name, framed=framed)

    def layer(self, name: str, options: Any = None) -> Node:
        """The node of the layer `name`."""
        if name not in self._nodes:
            home = self._main._with_prefix(extra_prefix(name))
            node = self._made(name, Role.LAYER)
            node.mode, self.homes[node] = home.mode, home
            plain = name.removeprefix(home.prefix)
            with blamed_on(node):
                home._describe(node, plain, options or self.layers.get(name, self.layers.get(plain)))
        return self._nodes[name]

    def given(self, name: str, role: Role = Role.SOURCE) -> Node:
        """A node for a value that comes from outside the dict, and is then found by `name` like a layer."""
        self.layers[name] = None
        return self._made(name, role)

    def only_repeats(self, layer: Node) -> bool:
        """Whether a layer of this scope is in an extra network, and has no entry of its own there."""
        return bool(self.prefix) and self.prefix + layer.name not in self.layers

    def _loop_targets(self) -> list[str]:
        return as_list(self.container.common.target) if self.container and self.kind is Unit.Kind.LOOP else []

    def _has(self, name: str) -> bool:
        """Whether `name` is a layer of this dict, or a part of one."""
        head = name.partition("/")[0]
        return any(each in self.layers for each in (head, self.prefix + head, head.removeprefix(extra_prefix(head))))

    def _with_prefix(self, prefix: str) -> Scope:
        """This scope as an extra network sees it. That network searches if, and only if, its name has ".search"."""
        if not prefix:
            return self
        extra, search = copy.copy(self), ".search" in prefix
        is_side_search = search and (self.mode.is_side_search or not self.mode.search)
        extra.prefix, extra.mode = prefix, dataclasses.replace(self.mode, search=search, is_side_search=is_side_search)
        return extra

    def _describe(self, node: Node, name: str, given: Any) -> None:
        if not isinstance(given, Mapping) or "class" not in given:
            raise UserError(f"a layer is a dict with a 'class', not {given!r:.80}.")
        node.given = given
        node.spec = spec = LAYERS[given["class"]]
        common = ["class", *field_names(CommonOptions)]
        common += ["from", *field_names(InputOptions)] if spec.inputs is Inputs.JOINED else ["from"]
        if spec.inputs is Inputs.JOINED and "mask" not in spec.options:
            given = _without_dropout_mask(given)
        check_options(given, spec.options, also=common)
        if given.get("from") in ("none", ["none"]):
            given = {**given, "from": []}
        node.plan = spec.plan({"from": [] if spec.inputs is Inputs.NONE else ["data"], **given}, node.mode)
        node.options = {key: value for key, value in node.plan.options.items() if key not in ("class", "from")}
        node.common = take_fields(CommonOptions, node.options)
        node.input_options = take_fields(InputOptions, node.options)
        node.param_scope = self._param_scope(name, node.common.name_scope)
        node.former_param_scope = self._param_scope(name, node.common.name_scope, former=True)
        if node.plan.unit:
            self.inner[node] = Scope(node.plan.unit.layers, node.mode, self.extern_data, node, self)

    def _param_scope(self, name: str, given: str | None, *, former: bool = False) -> str:
        """Where the parameters of the layer `name` lie, which has `given` as its `name_scope`."""
        container, unit = self.container, self.unit
        if self.kind is Unit.Kind.BRANCHES and container and self.outer and not former:
            # A branch stands in the place of its `cond` layer, whose own `name_scope` does not count.
            return self.outer._param_scope(container.name, given)
        if given is None:
            given = "" if self.kind in _TRANSPARENT else re.sub(r"""[:\-+*,(){}&'" ]""", "__", name)
        if given.startswith("/") or not container or not unit:
            return given.strip("/")
        outer = container.former_param_scope if former else container.param_scope
        return "/".join(filter(None, [outer, unit.param_scope, given]))

    def _made(self, name: str, role: Role) -> Node:
        if name not in self._nodes:
            path = f"{self.container.path}/{name}" if self.container else name
            self._nodes[name] = Node(path, role, self._main.mode, self.container, self.owner)
            self.homes[self._nodes[name]] = self._main
        return self._nodes[name]

    def _descend(self, node: Node, rest: str) -> Ref:
        inner = self.inner.get(node)
        if not rest or not inner or inner.kind is Unit.Kind.BRANCHES or rest in node.plan.own_parts:
            node.parts |= {Ref(node, rest)} if rest else set()
            return Ref(node, rest)
        if inner.kind is Unit.Kind.WRAPPED:
            return inner._descend(inner.output().node, rest)
        return inner.lookup(rest)

    def _outer(self, name: str) -> Scope:
        if not self.outer:
            raise Unavailable(f"{name!r} has no meaning at the top level of a network.", "Remove the 'base:'.")
        return self.outer

    def _loop(self, name: str) -> Scope:
        """The innermost scope that runs step by step."""
        if self.kind is Unit.Kind.LOOP:
            return self
        if not self.outer:
            raise UserError(f"{name!r} has a meaning only for a layer in the unit of a 'rec' layer.")
        return self.outer._loop(name)

    def _previous(self, origin: Ref, name: str) -> Ref:
        home = self.homes[origin.node]
        if home._loop(name).container not in [self.owner, *(self.owner.owners() if self.owner else [])]:
            raise UserError(f"{name!r} is in a loop that this layer is not in.")
        # Within a loop, what an inner loop exports has one value a step: make the node beside the outermost of them.
        while home.owner and self.owner and home.owner not in self.owner.owners():
            home = self.homes[home.owner]
        prefix = f"{home.container.path}/" if home.container else ""
        node = home._made(f"prev:{repr(origin).removeprefix(prefix)}", Role.PREVIOUS)
        node.origin = origin
        return Ref(node)

    def _frame(self, name: str, sequence: Ref) -> Ref:
        node = self._made(name, Role.FRAME)
        node.sources = [sequence]
        return Ref(node)

    def _input(self) -> Node:
        """The concatenated sources of a sub-network."""
        assert self.container and self.outer
        if "data" not in self._nodes:
            node = self._made("data", Role.LAYER)
            node.input_options = self.container.input_options
            node.sources = [self.outer.lookup(name) for name in as_list(self.container.plan.options["from"])]
        return self._nodes["data"]

    def _extern(self, key: str) -> Ref:
        for name, options in self.layers.items():
            if isinstance(options, Mapping) and options.get("register_as_extern_data") == key:
                return self.lookup(name)
        self.extern_data.require(key)
        return Ref(self._made(f"data:{key}", Role.DATA))


def _without_dropout_mask(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The oldest configs say by "mask" once more whether a layer has dropout."""
    if options.get("mask") not in (None, "dropout" if options.get("dropout") else "unity"):
        raise UserError(f"the option 'mask' is {options['mask']!r}, which does not fit 'dropout'.", "Remove it.")
    return {key: value for key, value in options.items() if key != "mask"}
