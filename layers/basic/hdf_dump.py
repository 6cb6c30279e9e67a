"""The layer that saves its input. The engine does the writing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Tensor


@layer("hdf_dump", whole_sequences=True)
def hdf_dump(
    ctx: LayerContext,
    x: Tensor,
    *,
    filename: str | Callable[..., str],
    extra: Mapping[str, Tensor] | None = None,
    labels: Sequence[str] | None = None,
    extend_existing_file: bool = False,
    dump_per_run: bool = False,
) -> Tensor:
    """`x`, which is also written to a file for `HDFDataset`, with the layers in `extra` as further data keys.

    Give it `is_output_layer` if no other layer reads it. The file gets all passes over all datasets. With
    `dump_per_run` each has its own: `filename` then is a function of `epoch` and `dataset_name`, or has them in braces.
    """
    if ctx.step or ctx.step_dim:
        raise UserError("this layer does not work in a loop.", "Put it outside, and read 'loop/layer'.")
    if callable(filename) and not dump_per_run:
        raise UserError("a function as the 'filename' needs 'dump_per_run'.")
    return x
