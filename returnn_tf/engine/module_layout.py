"""An rf model's parameters as PyTorch sees them: in its order, and under all their names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import returnn_tf.frontend as rf
from returnn_tf.frontend.lowering.backend import variable_name

__all__ = ["ModuleParameter", "module_parameters"]


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleParameter:
    """A parameter, the name of its `variable`, and its `paths` of attributes, of which a shared one has several.

    The first path is its name in optimizer files, and ends in the module `owner`.
    """

    parameter: rf.Parameter
    variable: str
    owner: rf.Module
    paths: list[str]

    @property
    def attribute(self) -> str:
        return self.paths[0].rpartition(".")[2]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size or 0 for dim in self.parameter.dims)


def module_parameters(model: rf.Module) -> list[ModuleParameter]:
    """Each parameter once, depth first: a module's own come before those of its children."""
    variables = {id(parameter): variable_name(path) for path, parameter in model.named_parameters()}
    found: dict[int, ModuleParameter] = {}
    for prefix, module in _depth_first(model, "", ()):
        for name, parameter in module.named_parameters(recurse=False):
            entry = ModuleParameter(parameter, variables[id(parameter)], module, [])
            found.setdefault(id(parameter), entry).paths.append(prefix + name)
    return list(found.values())


def _depth_first(module: rf.Module, prefix: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, rf.Module]]:
    yield prefix, module
    ancestors += (id(module),)
    for name, child in module.named_children():
        if id(child) not in ancestors:
            yield from _depth_first(child, f"{prefix}{name}.", ancestors)
