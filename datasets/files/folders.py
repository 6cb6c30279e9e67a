"""The files in a folder, as a user sees them."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path

from returnn_tf.base.errors import UserError

__all__ = ["is_hidden", "visible_files"]


def is_hidden(name: str) -> bool:
    """Whether a part of this relative path is hidden, as "._x.wav" and "__MACOSX" are, which macOS leaves behind."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def visible_files(root: Path) -> list[Path]:
    """The files at any depth, sorted and relative to `root`.

    A folder that is reached in several ways counts once, if possible by its own name. A link to a folder further up
    is not followed: it would lead in a circle, and to the neighbours of `root`.
    """
    files: list[Path] = []
    real_root, seen, pending = root.resolve(), set[Path](), deque([Path()])
    while pending:
        folder = pending.popleft()
        if (real := (root / folder).resolve()) in seen:
            continue
        seen.add(real)
        for entry in _entries(root / folder):
            if not os.path.isdir(entry):
                files.append(folder / entry.name)
            elif not entry.is_symlink():
                pending.appendleft(folder / entry.name)
            elif Path(entry).resolve() not in (*real.parents, *real_root.parents):
                pending.append(folder / entry.name)
    return sorted(files)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = sorted((entry for entry in os.scandir(folder) if not is_hidden(entry.name)), key=os.fspath)
    except OSError as error:
        raise UserError(f"cannot list it: {error.strerror}.", where=f"folder {str(folder)!r}") from error
    for entry in entries:
        # Without an extension it most likely stood for a folder, whose clips would be missed.
        if entry.is_symlink() and not Path(entry).suffix and not os.path.exists(entry):
            message = f"it points to {os.readlink(entry)!r}, which does not exist."
            raise UserError(message, "Mend or remove it.", f"link {entry.path!r}")
    return entries
