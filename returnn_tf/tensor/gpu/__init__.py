"""Forms of loops and checks that keep the host from waiting for a GPU. See docs/internals/gpu.md."""

from __future__ import annotations

from returnn_tf.base.exporting import is_exporting
from returnn_tf.tensor.run import current_run


def builds_for_gpu() -> bool:
    """Whether the ops that are being made will run on a GPU of this machine."""
    run = current_run()
    return run.target.device == "gpu" and not run.site.is_scratch and not is_exporting()
