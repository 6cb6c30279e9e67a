"""`returnn.tf.network`."""

from __future__ import annotations

from typing import Any

from returnn_tf.base import UserError
from returnn_tf.compat.objects.layer_base import LayerBase
from returnn_tf.compat.objects.network import ExternDataView as ExternData
from returnn_tf.compat.objects.network import TFNetwork

__all__ = ["CannotHandleUndefinedSourcesException", "ExternData", "LayerBase", "TFNetwork"]


class CannotHandleUndefinedSourcesException(UserError):
    """Raised by an `out_type` function for a source in a `prev:` cycle whose shape is not known yet."""

    def __init__(self, layer_name: str = "", layer_desc: Any = None, extended_info_str: str | None = None) -> None:
        super().__init__(f"the shapes of the sources of {layer_name!r} are not known.", extended_info_str)
