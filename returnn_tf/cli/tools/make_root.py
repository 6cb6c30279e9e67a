"""Make a folder that job managers such as Sisyphus can use as `returnn_root`. A checkout is one already."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import returnn_tf
from returnn_tf.base import UserError
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import write_errors_reported, write_text
from returnn_tf.cli.tools import SCRIPTS
from returnn_tf.cli.tools.common import run

__all__ = ["main"]

_HEADER = "#!/usr/bin/env python3\n# Written by `returnn-tf make-root`.\n"


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, or one from an earlier call, to bring up to date")
    return run(parser, _make_root, words)


def _make_root(arguments: argparse.Namespace) -> None:
    files = {arguments.folder / name: text for name, text in _contents().items()}
    for path in files:
        if path.exists() and not (path.is_file() and path.read_bytes().startswith(_HEADER.encode())):
            raise UserError("it exists, and is not from this command.", "Choose another folder.", f"file {str(path)!r}")
    for path, text in files.items():
        with write_errors_reported(path, any_cause=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, _HEADER + text)
            path.chmod(path.stat().st_mode | (path.stat().st_mode & 0o444) >> 2)
    log.log(RESULT, "wrote %s. Give it as returnn_root, and this Python as returnn_python_exe.", arguments.folder)


def _contents() -> dict[str, str]:
    handover = str(Path(returnn_tf.__file__).resolve().parent / "compat/handover.py")
    return {
        "rnn.py": _script([]),
        **{f"tools/{script}": _script([tool]) for script, tool in SCRIPTS.items()},
        "tools/_setup_returnn_env.py": "import pathlib, sys\n\n"
        "sys.path.append(str(pathlib.Path(__file__).resolve().parents[1]))\n",
        "returnn/__init__.py": f"import runpy\n\nrunpy.run_path({handover!r})['hand_over'](__file__)\n",
    }


def _script(first_words: list[str]) -> str:
    return f"import sys\n\nfrom returnn_tf.cli import main\n\nsys.exit(main({first_words!r} + sys.argv[1:]))\n"
