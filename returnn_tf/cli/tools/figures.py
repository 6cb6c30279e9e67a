"""Pictures for the tools, through matplotlib and without a display."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from returnn_tf.base import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import atomic_path

__all__ = ["figure"]


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator[Any]:
    """A figure of this size in inches, written when the block ends. The suffix of `path` gives the format."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UserError("pictures need matplotlib.", "pip install 'returnn-tf[plots]'") from error
    # Labels and tags are shown as they are, also with a $ in them.
    with matplotlib.rc_context({"text.parse_math": False}):
        picture, kind = Figure((width, height), layout="constrained"), Path(path).suffix.lower()[1:]
        if kind not in picture.canvas.get_supported_filetypes():
            raise UserError(f"the name {str(path)!r} gives no picture format.", "End it in .png, .svg or .pdf.")
        yield picture
        with atomic_path(path) as partial:
            picture.savefig(partial, format=kind)
