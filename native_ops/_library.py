"""Loads the compiled library, and decides between an op and its fallback."""

from __future__ import annotations

import ctypes
import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf.base.cpus import num_threads
from returnn_tf.base.exporting import is_exporting
from returnn_tf.native_ops.gpu.build import KERNELS
from returnn_tf.native_ops.gpu.placement import Gpu

_PATH = Path(__file__).with_name("libreturnn_tf_ops.so")

_enabled = True
_fallbacks_only = ContextVar("fallbacks only", default=False)
_ignores_gpu = ContextVar("ignores GPU", default=False)
_loading = threading.Lock()


class _Library(NamedTuple):
    ops: Any  # TensorFlow's generated wrappers
    kernels: ctypes.CDLL  # the C ABI of kernels/api.h
    gpu: Gpu


def set_enabled(enabled: bool) -> bool:
    """Choose the native ops or their fallbacks for all later calls and traces. Returns the previous choice.

    Example:
        >>> from returnn_tf import native_ops
        >>> previous = native_ops.set_enabled(False)
        >>> native_ops.set_enabled(previous)
        False
    """
    global _enabled
    previous, _enabled = _enabled, enabled
    return previous


def is_enabled() -> bool:
    """Whether float32 work that has no CUDA kernel runs on our ops now, and not on their fallbacks.

    Example:
        >>> from returnn_tf import native_ops
        >>> with native_ops.twins_only():
        ...     print(native_ops.is_enabled())
        False
    """
    return bool(ops_for(tf.float32))


@contextmanager
def twins_only(condition: bool = True) -> Iterator[None]:
    """If `condition` holds, the block's calls take the fallbacks.

    Example:
        >>> from returnn_tf import native_ops
        >>> with native_ops.twins_only():
        ...     native_ops.is_enabled()
        False
    """
    token = _fallbacks_only.set(_fallbacks_only.get() or condition)
    try:
        yield
    finally:
        _fallbacks_only.reset(token)


@contextmanager
def sharing_threads() -> Iterator[None]:
    """While several of these blocks run at once, each call of a native op takes only its share of the threads.

    Example:
        >>> from returnn_tf import native_ops
        >>> with native_ops.sharing_threads():
        ...     native_ops.best_labels(tf.constant([0.0, 3.0]), 1)[1].numpy().tolist()
        [1]
    """
    library = _library()
    if library:
        library.kernels.rtf_add_thread_sharers(1)
    try:
        yield
    finally:
        if library:
            library.kernels.rtf_add_thread_sharers(-1)


def is_set_up() -> bool:
    """Whether the library is there and loads. Call it before importing a graph that holds native ops.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.is_set_up() == (native_ops.library_path() is not None)
        True
    """
    return _library() is not None


def library_path() -> Path | None:
    """The one file that another program must load to run our ops, or None if it was not built.

    Example:
        >>> from returnn_tf import native_ops
        >>> path = native_ops.library_path()
        >>> path is None or path.name == "libreturnn_tf_ops.so"
        True
    """
    return _PATH if _PATH.is_file() else None


def ops_for(dtype: tf.DType, cuda_kernel: str | None = None, *, units: int | None = None) -> Any:
    """The native ops, or None if the fallback has to serve. A function that has a CUDA kernel passes its own name.

    An LSTM also passes its number of `units`, which decides between our kernel and cuDNN's.
    """
    if _fallbacks_only.get() or not (_enabled and is_set_up()):
        return None
    on_cpu = ops() if dtype in (tf.float32, tf.int32) else None
    return card.ops_for(cuda_kernel, dtype, on_cpu, units) if (card := gpu()) else on_cpu


def cpu_ops_for(dtype: tf.DType) -> Any:
    """Like `ops_for`, for an op whose fallback would keep a GPU waiting for longer than a copy to the CPU does."""
    is_allowed = not _fallbacks_only.get() and _enabled and is_set_up()
    return ops() if is_allowed and dtype == tf.float32 else None


def is_for_gpu() -> bool:
    """Whether a call may take a form that is made for the GPU of this machine."""
    is_allowed = _enabled and not _fallbacks_only.get() and not is_exporting()
    return is_allowed and _sees_gpu()


def gpu() -> Gpu | None:
    """The CUDA side of the ops, if TensorFlow sees a GPU."""
    library = _library()
    return library.gpu if library and _sees_gpu() else None


@contextmanager
def gpu_ignored() -> Iterator[None]:
    """The block's calls take the ops that they would on a machine without a GPU."""
    token = _ignores_gpu.set(True)
    try:
        yield
    finally:
        _ignores_gpu.reset(token)


def _sees_gpu() -> bool:
    return not _ignores_gpu.get() and bool(tf.config.get_visible_devices("GPU"))


def instruction_set() -> str:
    """The one that the CPU kernels use, such as "avx2"."""
    library = _library()
    assert library is not None
    library.kernels.rtf_isa.restype = ctypes.c_char_p
    return (library.kernels.rtf_isa() or b"no instruction set that this CPU has: see RETURNN_TF_ISA").decode()


def ops() -> Any:
    """The native ops, enabled or not: one that is in a graph needs its native gradient."""
    library = _library()
    assert library is not None
    library.kernels.rtf_set_num_threads(tf.config.threading.get_intra_op_parallelism_threads() or num_threads())
    return library.ops


def kernels() -> ctypes.CDLL:
    """The C ABI. The library must be there."""
    library = _library()
    assert library is not None
    return library.kernels


def _library() -> _Library | None:
    with _loading:
        return _load_once()


@functools.cache
def _load_once() -> _Library | None:
    reason = "were not built (that takes a C++17 compiler at install time)"
    if _PATH.is_file():
        try:
            return _load()
        except (OSError, tf.errors.OpError) as error:
            reason = f"do not load ({error})"
    logging.getLogger("returnn_tf").warning(
        f"The native ops {reason}, so slower stock TensorFlow ops stand in. "
        "To get them, install g++ or clang++ and then reinstall returnn-tf."
    )
    return None


def _load() -> _Library:
    wrappers = tf.load_op_library(str(_PATH))
    if not hasattr(wrappers, "returnn_lstm"):
        raise OSError(f"{_PATH} registered no op with TensorFlow {tf.__version__}")
    kernels = ctypes.CDLL(str(_PATH))
    return _Library(wrappers, kernels, Gpu(wrappers, kernels, _PATH.with_name(KERNELS)))
