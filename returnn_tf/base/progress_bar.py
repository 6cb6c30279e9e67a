"""The bar that shows progress on a terminal."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

__all__ = ["SECONDS_PER_LINE", "SECONDS_PER_REDRAW", "progress_bar"]

SECONDS_PER_REDRAW = 0.2
SECONDS_PER_LINE = 30.0
"""Without a terminal, a line takes the place of the bar."""


def progress_bar(*, stderr: bool = False) -> rich.progress.Progress:
    """On stdout, or else on stderr. Its one task has the field "status"."""
    import rich.console  # late, because a job that writes to a file has no use for it
    import rich.progress

    # Layer and dataset names are the user's text, not markup. Redrawing by hand saves a thread.
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        console=rich.console.Console(stderr=stderr, markup=False, emoji=False, highlight=False),
        auto_refresh=False,
        transient=True,
        redirect_stdout=not stderr or sys.stdout.isatty(),
        redirect_stderr=sys.stderr.isatty(),
    )
