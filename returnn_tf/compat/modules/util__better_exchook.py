"""`better_exchook`."""

import code
import faulthandler
from collections.abc import Mapping
from typing import Any

__all__ = ["debug_shell", "install", "replace_traceback_format_tb", "setup_all"]

_STDERR = 2


def install() -> None:
    """Leaves the exception hooks as they are: the command line reports errors, and logs their tracebacks."""


replace_traceback_format_tb = setup_all = install


def init_faulthandler(*_: object, **__: object) -> None:
    """Show the stacks of all threads after a crash. The command has turned that on already."""
    if not faulthandler.is_enabled():
        faulthandler.enable(_STDERR)


def debug_shell(user_ns: Mapping[str, Any], user_global_ns: Mapping[str, Any]) -> None:
    """An interactive prompt with these variables. Ctrl-D goes on with the program."""
    code.interact(local={**user_global_ns, **user_ns})
