"""GPUs without a card, from tests/gpu/mock/device.cc. `install` must come before TensorFlow's first op.

`python tests/support/mock_gpu.py ARGUMENTS` is `returnn-tf ARGUMENTS` on two of them, and
`PYTHONPATH=tests/support pytest -p mock_gpu TESTS` runs any tests there.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests/gpu/mock/device.cc"
# The size of their result depends on values, so their GPU kernels read a count back.
WAITING_OPS = {"Where", "Unique", "UniqueV2", "DynamicPartition", "SegmentSum", "CheckNumerics", "Bincount"}


class Event(NamedTuple):
    """`kind` is "kernel", "failure", "upload", "read-back" or "copy". `what` is the op, or the type that is copied."""

    kind: str
    what: str
    name: str
    size: int


class Journal(list):
    """The events on the mock."""

    @property
    def read_backs(self):
        """All that makes the host wait for a card. Even the copy of an empty tensor does."""
        return [x for x in self if x.kind == "read-back" or (x.kind == "kernel" and x.what in WAITING_OPS)]

    def ops(self, kind="kernel"):
        return [event.what for event in self if event.kind == kind]


@functools.cache
def _library():
    flags = ["-std=c++17", "-shared", "-fPIC", "-DNDEBUG", "-w", *tf.sysconfig.get_compile_flags()]
    digest = hashlib.sha256(f"{tf.__version__} {flags} {SOURCE.read_text()}".encode()).hexdigest()
    built = ROOT / "build" / f"mock_gpu_{digest[:12]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            command = [os.environ.get("CXX", "c++"), *flags, SOURCE, *tf.sysconfig.get_link_flags()]
            subprocess.run([*command, "-o", f"{folder}/library"], check=True)
            os.replace(f"{folder}/library", built)
    library = ctypes.CDLL(str(built))
    library.take_journal.restype = ctypes.c_char_p
    return library


def install(count=2):
    _library().install_mock_gpus(count)


def pytest_configure():
    install()


@contextmanager
def recording():
    """A journal, which is filled when the block ends."""
    _library().take_journal()
    journal = Journal()
    try:
        yield journal
    finally:
        lines = (line.split("\t") for line in _library().take_journal().decode().splitlines())
        journal.extend(Event(kind, what, name, int(size)) for kind, what, name, size in lines)


if __name__ == "__main__":
    install()
    from returnn_tf.cli import main

    with recording() as events:
        status = main(sys.argv[1:])
    print(f"mock GPU: {len(events.ops())} kernels, {len(events.read_backs)} read-backs")
    sys.exit(status)
