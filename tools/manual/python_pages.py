"""The reference of Python names: the API, rf and the dataset classes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from markdown_text import GENERATED, code_block, docstring_blocks, parameter_text, source_link, type_text, wrapped

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf import datasets
from returnn_tf.datasets.core.factory import MODULES
from returnn_tf.datasets.core.options import constructor_options
from returnn_tf.tensor.axis_positions import AxisPositions

CONSTANTS = {
    "rf.batch_dim": "The `Dim` of the sequences in a batch.",
    "rf.single_step_dim": "In place of a spatial dim, it tells a module with state that the input is a single step.",
    "rf.init.ParamInitType": "The type of a parameter's `initial`: a number, an array, a tensor or a `ParamInit`.",
}
"""The public values that cannot have a docstring of their own."""


def api_page() -> str:
    blocks = ["# Python API", f"{GENERATED} [The guide](../guide/python.md) shows how these names work together."]
    for name in returnn_tf.__all__:
        if not name.startswith("_"):
            blocks += _entry(f"returnn_tf.{name}", getattr(returnn_tf, name), level="##")
    return "\n\n".join(blocks) + "\n"


def rf_page() -> str:
    topics = _rf_topics()
    introduction = f"""{GENERATED} [The guide](../guide/rf.md) explains tensors, dims and how a model runs. The examples
        follow `import numpy as np` and `import returnn_tf.frontend as rf`, and compute on NumPy. `Dims` is one `Dim` or
        a list of them, and a `Part` is a class, a dict from `rf.build_dict`, a module or a function."""
    contents = [f"- [{topic}](#{topic.lower().replace(' ', '-')})" for topic in topics]
    blocks = ["# rf", wrapped(" ".join(introduction.split())), "\n".join(contents)]
    for topic, names in topics.items():
        blocks.append(f"## {topic}")
        for name in names:
            blocks += _entry(f"rf.{name}", getattr(rf, name))
    return "\n\n".join(blocks) + "\n"


def _rf_topics() -> dict[str, list[str]]:
    """The names of `rf.__all__`, under the comments that group them there."""
    listing = inspect.getsource(rf).partition("__all__ = [")[2].partition("\n]")[0]
    groups = [group.partition("\n") for group in listing.split("\n    # ")[1:]]
    return {topic: re.findall(r'"(\w+)"', names) for topic, _, names in groups}


def datasets_page() -> str:
    introduction = f"""{GENERATED} A config describes a dataset as a dict of its `"class"` and its options.
        [The guide](../guide/datasets.md) explains them, and the options that all classes share."""
    common = constructor_options(datasets.Dataset)
    blocks = [
        "# Datasets",
        wrapped(" ".join(introduction.split())),
        "## Common options",
        _options(datasets.Dataset, common),
    ]
    blocks.append("## Classes")
    for name in sorted(MODULES):
        dataset_class = datasets.get_dataset_class(name)
        options = constructor_options(dataset_class)
        own = {key: option for key, option in options.items() if key not in common}
        shared = "**common_options" if common.keys() <= options.keys() else None
        blocks += [
            f"### {source_link(name, dataset_class)}",
            _options(dataset_class, own if shared else options, shared),
        ]
        blocks += docstring_blocks(_docstring(name, dataset_class))
    blocks += ["## In Python", "The further names of `returnn_tf.datasets`."]
    for name in datasets.__all__:
        if name not in MODULES:
            blocks += _entry(f"datasets.{name}", getattr(datasets, name))
    return "\n\n".join(blocks) + "\n"


def _options(cls: type, options: dict[str, inspect.Parameter], last: str | None = None) -> str:
    public = [option for option in options.values() if not option.name.startswith("_")]
    items = [parameter_text(option.name, option.annotation, _default(cls, option)) for option in public]
    return code_block(f"{cls.__name__}(", [*items, last] if last else items, ")")


def _default(cls: type, option: inspect.Parameter) -> Any:
    """That of the nearest constructor which has the option. A base's required one is supplied by the subclass."""
    signatures = [inspect.signature(base.__init__).parameters for base in cls.__mro__]
    declared = next(parameters[option.name].default for parameters in signatures if option.name in parameters)
    return option.default if declared is option.empty else declared


def _entry(path: str, value: Any, level: str = "###") -> Iterator[str]:
    """The heading, the signature and the docs of one public name. For a namespace, those of all its names."""
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from _entry(f"{path}.{name}", getattr(value, name), level)
    elif path in CONSTANTS:
        yield from (f"{level} {path}", CONSTANTS[path])
    else:
        yield f"{level} {source_link(path, value)}"
        if value.__name__ != path.rpartition(".")[2]:
            yield f"Another name for `{value.__name__}`."
            return
        yield _signature(path, value)
        yield from docstring_blocks(_docstring(path, value))
        if inspect.isclass(value):
            yield from _members(value)


def _docstring(path: str, value: Any) -> str:
    if not value.__doc__:
        raise SystemExit(f"{path} has no docstring.")
    return value.__doc__


def _signature(name: str, value: Any) -> str:
    if inspect.isclass(value):
        if issubclass(value, tuple) or dataclasses.is_dataclass(value):  # Their constructors are generated.
            bases = reversed(value.__mro__)
            types = {key: kind for base in bases for key, kind in inspect.get_annotations(base).items()}
            fields = inspect.signature(value).parameters.values()
            kinds = {key: getattr(kind, "__forward_arg__", kind) for key, kind in types.items()}
            return code_block(f"{name}(", [parameter_text(f.name, kinds[f.name], f.default) for f in fields], ")")
        if not inspect.isfunction(value.__init__):
            return code_block(f"{name}(", [], ")")
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    items = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(item.startswith("*") for item in items):
            items.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.name not in ("self", "cls") or parameter.annotation is not parameter.empty:
            items.append(parameter_text(stars + parameter.name, parameter.annotation, parameter.default))
    has_result = not inspect.isclass(value) and signature.return_annotation not in (signature.empty, "None")
    return code_block(f"{name}(", items, f") -> {type_text(signature.return_annotation)}" if has_result else ")")


def _members(cls: type) -> Iterator[str]:
    """How a module is called, and the documented methods and properties of `cls` and of its bases without an entry."""
    members: dict[str, Any] = {}
    for base in cls.__mro__:
        if base is cls or base.__name__.startswith("_") or (base is AxisPositions and base in cls.__bases__):
            for name in vars(base):
                members.setdefault(name, inspect.getattr_static(cls, name))
    properties = []
    for name, member in members.items():
        member = getattr(member, "__func__", member)
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(member, property | functools.cached_property) and member.__doc__:
            properties.append(wrapped(f"- `.{name}`: {' '.join(member.__doc__.split())}", indent="  "))
        elif inspect.isfunction(member) and (member.__doc__ or name == "__call__"):
            yield _signature(f"{cls.__name__}.{name}", member)
            yield from docstring_blocks(member.__doc__) if member.__doc__ else []
    if properties:
        yield from ("**Properties:**", "\n".join(properties))
