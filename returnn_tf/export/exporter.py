"""The interface of a format's exporter, and the order of every export: reserve, write, verify, publish."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from returnn_tf.base import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import partial_folder, write_errors_reported
from returnn_tf.engine.devices import exact_float32
from returnn_tf.export.verification import Draft, verify

__all__ = ["Exporter", "OutputFolder", "run_export"]


class Exporter(Protocol):
    """Writes one model in one format. Only `publish` touches the paths that the user has named."""

    def reserve(self) -> AbstractContextManager[Path]:
        """Refuse outputs that may not be replaced, and give a scratch folder, which is removed after the block."""

    def write(self, scratch: Path) -> Draft:
        """Write the export into `scratch`, and say how to check it."""

    def publish(self, scratch: Path) -> None:
        """Put what has been written in its place."""


def run_export(exporter: Exporter) -> float:
    """Export, and return the largest difference from the model. After a `Mismatch`, nothing is left behind."""
    with exporter.reserve() as scratch, exact_float32():  # The verifier runs on a CPU.
        difference = verify(exporter.write(scratch))
        exporter.publish(scratch)
    return difference


class OutputFolder:
    """`reserve` and `publish` for a format that fills one folder.

    Args:
        path: A new or empty folder.
        parts: The names that an export of this format may have in its folder.
        overwrite: Whether the folder may hold an earlier export. Anything else is never replaced.
    """

    def __init__(self, path: PathLike, parts: Collection[str], overwrite: bool) -> None:
        self._path, self._parts, self._overwrite = Path(path), parts, overwrite
        self._target = self._path.resolve()

    @contextmanager
    def reserve(self) -> Iterator[Path]:
        """A scratch folder on the same file system. If the block fails, the parents that were made are removed."""
        missing_parents = [parent for parent in self._target.parents if not parent.exists()]
        try:
            with partial_folder(self._target) as scratch:
                self._require_replaceable()
                yield scratch
        except BaseException:
            with suppress(OSError):
                for parent in missing_parents:
                    parent.rmdir()
            raise

    def publish(self, written: Path) -> None:
        """Rename `written`, a folder inside the scratch folder."""
        self._require_replaceable()
        with write_errors_reported(self._path, any_cause=True):
            if self._overwrite and self._target.exists():
                self._target.rename(written.with_name(f"{written.name}.old"))
            written.rename(self._target)  # This fails if someone has put anything there meanwhile.

    def _require_replaceable(self) -> None:
        folder, where = self._path, f"output folder {str(self._path)!r}"
        if not folder.exists():
            return
        if not folder.is_dir() or {*os.listdir(folder)}.difference(self._parts):
            raise UserError("it exists already, and holds more than an export.", "Choose another name.", where)
        if os.listdir(folder) and not self._overwrite:
            raise UserError("it exists already.", "Choose another name, or add --overwrite to replace it.", where)
