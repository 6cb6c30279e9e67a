"""The formats that `Model.export` writes."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from returnn_tf.base import UserError
from returnn_tf.base.errors import unknown
from returnn_tf.export.exporter import Exporter
from returnn_tf.export.saved_model import SavedModelExporter

__all__ = ["exporter_for"]

_OWN_OPTIONS = {"saved_model": ["native_ops"], "onnx": ["weights", "rasr"]}


def exporter_for(name: str, options: Mapping[str, Any]) -> Callable[..., Exporter]:
    """The class for the format `name`, with those `options` set that not all formats have."""
    if name not in _OWN_OPTIONS:
        raise unknown("format", name, _OWN_OPTIONS)
    for option in sorted(options.keys() - _OWN_OPTIONS[name]):
        raise UserError(f"the format {name!r} has no option {option!r}.")
    if name == "saved_model":
        return functools.partial(SavedModelExporter, native=options.get("native_ops", False))
    for package in ("onnx", "onnxruntime"):
        if not importlib.util.find_spec(package):
            raise UserError(f"the format 'onnx' needs the package {package}.", "pip install 'returnn-tf[onnx]'")
    from returnn_tf.export.onnx import OnnxExporter

    return functools.partial(OnnxExporter, **options)
