"""An n-gram model's file, opened by KenLM for the native search."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import sys
from pathlib import Path

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.decoding.arpa import is_kenlm_binary, rewrite_for_kenlm
from returnn_tf.native_ops.word_tables import NgramModel

__all__ = ["kenlm_library", "open_ngram_model", "version_of"]

_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)


def kenlm_library() -> Path:
    """The shared library that KenLM's package installs beside its module."""
    spec, name = importlib.util.find_spec("kenlm"), "libkenlm.dylib" if sys.platform == "darwin" else "libkenlm.so"
    if not (spec and spec.origin and Path(spec.origin).with_name(name).is_file()):
        raise UserError("a search with an n-gram model needs KenLM.", "pip install 'returnn-tf[kenlm]'")
    return Path(spec.origin).with_name(name)


def version_of(path: PathLike) -> tuple[str, int, int]:
    """Tells a file from others, and from itself before a change."""
    status = require_file(path).stat()
    return os.path.abspath(path), status.st_size, status.st_ctime_ns


def open_ngram_model(path: PathLike) -> NgramModel:
    """An ARPA file that KenLM is too strict for is opened through a copy, which lasts as long as the process."""
    version, library = version_of(path), kenlm_library()
    ctypes.CDLL(str(library))  # Our op takes the one that is loaded.
    return _opened(version)


@functools.lru_cache(maxsize=1)
def _opened(version: tuple[str, int, int]) -> NgramModel:
    path = version[0]
    try:
        try:
            return NgramModel(path)
        except ValueError:
            if is_kenlm_binary(path):
                raise
        return NgramModel(_copy(version))
    except ValueError as error:
        cause = re.sub(r"^.*? threw \w+( because `.*?')?\.\s*", "", " ".join(str(error).split()))
        raise UserError(f"KenLM cannot read it: {cause:.300}", where=f"file {path!r}") from error


@functools.cache
def _copy(version: tuple[str, int, int]) -> str:
    copy = _until_exit.enter_context(scratch_folder()) / "lm.arpa"
    rewrite_for_kenlm(version[0], copy)
    return str(copy)
