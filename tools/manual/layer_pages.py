"""The reference of layers, losses and units, from their signatures and docstrings."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from markdown_text import GENERATED, code_block, docstring_blocks, parameter_text, source_link, wrapped

import returnn_tf.layers
from returnn_tf.base.registry import keyword_options
from returnn_tf.layers.rec.cells import CELLS
from returnn_tf.network.options import CommonOptions, InputOptions, LossOptions
from returnn_tf.network.spec import LAYERS, LOSSES

HEAD = f"""# Layers

{GENERATED} [The guide](../guide/layers.md) explains names, axes and the
common options, and [upstream.md](upstream.md) lists what is missing.

In a layer's signature, `x` stands for the layers in `from`, concatenated, and `*sources` for them one by one. A layer
with neither takes no `from`. The options follow; those without a default are required. An option of the type `Tensor`
or `Ref` takes the name of a layer, `AxisSpec` describes axes, and `InitSpec` an initial value.
"""

Function = Callable[..., Any]


def layers_page() -> str:
    layers, losses = ({name: table[name].function for name in table} for table in (LAYERS, LOSSES))
    sections = {"Layers": _ours(layers), "Losses": _ours(losses), "Units": _ours({name: CELLS[name] for name in CELLS})}
    blocks = [HEAD.strip(), "## Common options"]
    for what, options in {
        "Every layer": CommonOptions,
        "A layer with x": InputOptions,
        "loss_opts": LossOptions,
    }.items():
        fields = [parameter_text(field.name, field.type, field.default) for field in dataclasses.fields(options)]
        blocks.append(code_block(f"{what}: ", fields, ""))
    for title, functions in sections.items():
        blocks += [f"## {title}", *_entries(functions, with_inputs=title == "Layers")]
    return "\n\n".join(blocks) + "\n"


def _ours(functions: dict[str, Function]) -> dict[str, Function]:
    return {name: each for name, each in functions.items() if each.__module__.startswith(returnn_tf.layers.__name__)}


def _entries(functions: dict[str, Function], with_inputs: bool) -> Iterator[str]:
    """In alphabetical order. Names of one function share an entry."""
    names: dict[Function, list[str]] = {}
    for name, function in functions.items():
        names.setdefault(function, []).append(name)
    for function, (name, *others) in sorted(names.items(), key=lambda item: item[1][0].lower()):
        positional = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.KEYWORD_ONLY]
        inputs = ["*sources" if p.kind is p.VAR_POSITIONAL else "x" for p in positional[1:] if with_inputs]
        options = [parameter_text(p.name, p.annotation, p.default) for p in keyword_options(function).values()]
        yield f"### {source_link(name, function)}"
        yield code_block(f"{name}(", [*inputs, *options], ")")
        if not (text := inspect.getdoc(function)):
            raise SystemExit(f"{name!r} in {function.__module__} has no docstring.")
        yield from docstring_blocks(text)
        if others:
            yield wrapped(f"Other names: {', '.join(f'`{other}`' for other in others)}.")
