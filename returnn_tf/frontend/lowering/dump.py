"""Layer dicts as the text of a config."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from returnn_tf.network.initializers import StoredValues
from returnn_tf.tensor import Dim, Template, batch_dim

__all__ = ["ConfigWriter"]

_HEAD = """import numpy

from returnn_tf.tensor import Dim, batch_dim
"""


class ConfigWriter:
    """Collects assignments. Each dim in them becomes a variable."""

    def __init__(self) -> None:
        self._dims: dict[Dim, str] = {batch_dim: "batch_dim"}
        self._definitions: list[str] = []
        self._assignments: list[str] = []

    def assign(self, key: str, value: Any) -> bool:
        """Returns False, and adds nothing, if `value` holds more than data and dims."""
        try:
            self._assignments.append(f"{key} = {self._text(value)}")
        except TypeError:
            return False
        return True

    def assign_layers(self, key: str, layers: Mapping[str, Any]) -> None:
        self._assignments.append(f"\n{key} = {self._layers(layers, '')}")

    def __str__(self) -> str:
        return "\n".join([_HEAD, *self._definitions, "", *self._assignments])

    def _layers(self, layers: Mapping[str, Any], indent: str) -> str:
        """One line for each layer, in bodies too."""

        def option(value: Any) -> str:
            is_body = isinstance(value, dict) and any(isinstance(x, dict) and "class" in x for x in value.values())
            return self._layers(value, f"{indent}    ") if is_body else self._text(value)

        def line(name: str, options: Mapping[str, Any]) -> str:
            return f"{indent}    {name!r}: {{{', '.join(f'{key!r}: {option(x)}' for key, x in options.items())}}},\n"

        return f"{{\n{''.join(line(*item) for item in layers.items())}{indent}}}"

    def _text(self, value: Any) -> str:
        if isinstance(value, Dim):
            return self._dims.get(value) or self._define(value)
        if isinstance(value, Template):
            marks = {"sparse_dim": value.sparse_dim, "feature_dim": value.feature_dim}
            return self._text({"dims": list(value.dims), "dtype": value.dtype, **marks})
        if isinstance(value, StoredValues):
            return self._text(value.read())
        if isinstance(value, np.ndarray):
            return f"numpy.array({self._text(value.tolist())}, {value.dtype.name!r}).reshape({value.shape})"
        if isinstance(value, np.generic):
            return self._text(value.item())
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{self._text(key)}: {self._text(item)}' for key, item in value.items())}}}"
        if isinstance(value, list | tuple | set):
            items = ", ".join(map(self._text, value))
            return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, str | bytes | int | float | range | None):
            return repr(value)
        raise TypeError(f"{value!r} cannot be written to a config")

    def _define(self, dim: Dim) -> str:
        if dim.formula and dim.size is None:
            text = f"Dim.derived({dim.formula.symbol!r}, {self._text(list(dim.formula.operands))})"
        else:
            text = f"Dim({dim.size}, name={dim.name!r}, kind=Dim.Types.{dim.kind.name})"
        self._dims[dim] = f"dim{len(self._dims)}"
        self._definitions.append(f"{self._dims[dim]} = {text}")
        return self._dims[dim]
