"""Whether the layers of a search's step compute each hypothesis on its own.

If so, a fused step may leave out the hypotheses that have ended. Both tests err on the side of no.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.tensor import Dim, Template

_SPREADING_LAYERS = "constant", "length", "range_in_axis", "expand_dims", "transpose", "random"
_ARITHMETIC = re.compile(r"(source|[\d\s.+\-*/()])*")


def region_is_independent(nodes: Iterable[Node], rows: Collection[Dim]) -> bool:
    """For layers that name each axis that they work along by its dim. `rows` are the sequences and the beam."""
    return not any(
        node.spec.name == "assert" or any(_runs_code(leaf) or _is_among(leaf, rows) for leaf in _leaves(node.given))
        for node in nodes
        if node.spec.name not in _SPREADING_LAYERS
    )


def unit_is_independent(nodes: Iterable[Node], templates: Mapping[Ref, Template]) -> bool:
    """For the layers of a `rec` unit, with the `templates` of their outputs. Only choices may compare hypotheses."""
    return not any(_may_mix(node, templates) for node in nodes if node.role is Role.LAYER)


def _may_mix(node: Node, templates: Mapping[Ref, Template]) -> bool:
    code = node.options.get("eval")
    runs_code = any(map(_runs_code, _leaves(node.given))) or (code and not _ARITHMETIC.fullmatch(str(code)))
    is_ours = node.spec.function.__module__.startswith("returnn_tf.layers.") or node.spec.name == "input"
    has_statistics = node.common.batch_norm or node.spec.name == "batch_norm"
    output, inputs = templates.get(Ref(node)), filter(None, map(templates.get, node.needs))
    loses_beam = any(x.beam_dim for x in inputs) and not (output and output.beam_dim)
    return bool(
        runs_code or not is_ours or has_statistics or loses_beam or not unit_is_independent(node.body, templates)
    )


def _runs_code(leaf: Any) -> bool:
    return callable(leaf) or (isinstance(leaf, str) and "tf." in leaf)


def _is_among(leaf: Any, dims: Collection[Dim]) -> bool:
    return isinstance(leaf, Dim) and leaf in dims


def _leaves(value: Any) -> Iterator[Any]:
    """Those of nested options, and the keys of their dicts. A dict may contain itself."""
    seen, pending = set(), [value]
    while pending:
        each = pending.pop()
        if not isinstance(each, Mapping | list | tuple | set):
            yield each
        elif id(each) not in seen:
            seen.add(id(each))
            pending += [*each, *each.values()] if isinstance(each, Mapping) else each
