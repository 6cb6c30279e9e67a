"""Decides what serves an op on a machine with a GPU: its CUDA kernel, its CPU kernel or its fallback."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.base.exporting import is_exporting
from returnn_tf.native_ops.gpu import build, guard
from returnn_tf.native_ops.gpu.columns import ColumnOps
from returnn_tf.native_ops.gpu.ops import GpuOps

_FLOATS = (tf.float32, tf.float16, tf.bfloat16)

# The functions that have CUDA kernels, and the types that those take.
DTYPES = {
    "lstm": _FLOATS,
    "ctc_loss": _FLOATS,
    "ctc_best_path": _FLOATS,
    "rnnt_loss": _FLOATS,
    "rnnt_best_path": _FLOATS,
    "baum_welch": (tf.float32,),
    "viterbi": (tf.float32,),
    "edit_distance": (tf.int32,),
}
_GRADIENT_OPS = {"lstm": "ReturnnLstmGateGrad", "ctc_loss": "ReturnnCtcLossGrad", "rnnt_loss": "ReturnnRnntLossGrad"}
# An estimate: from here on, the blocks of our LSTM exchange so much through the L2 cache that cuDNN's is faster.
_LSTM_UNITS = 1024


def wanted_kernels() -> set[str]:
    """The functions for which RETURNN_TF_CUDA switches the CUDA kernels on."""
    setting = os.environ.get("RETURNN_TF_CUDA", "").strip()
    if setting == "1":
        return set(DTYPES)
    names = set(setting.replace(",", " ").split()) - {"0"}
    for name in sorted(names - set(DTYPES)):
        hint = suggest(name, ["0", "1", *DTYPES])
        raise UserError(f"{name!r} has no CUDA kernel.", hint, "environment variable RETURNN_TF_CUDA")
    return names


def _lstm_units_limit() -> int:
    setting = os.environ.get("RETURNN_TF_CUDA_LSTM_UNITS", "").strip() or str(_LSTM_UNITS)
    if not setting.isdecimal():
        raise UserError(f"expected a number, got {setting!r}.", where="environment variable RETURNN_TF_CUDA_LSTM_UNITS")
    return int(setting)


class Gpu:
    """The CUDA kernels for the native `ops`, whose C ABI is `library`. Tests pass emulated `kernels` and the CPU."""

    def __init__(self, ops: Any, library: ctypes.CDLL, kernels: Path, device: str = "GPU") -> None:
        self._ops, self._library, self._kernels, self._device = ops, library, kernels, device
        self._lock = threading.Lock()
        self._faults: dict[tuple[str, tf.DType, int | None], str | None] = {}
        self._lstm_choices: set[str] = set()
        self.registered: set[str] = set()

    def ops_for(self, name: str | None, dtype: tf.DType, on_cpu: Any, units: int | None = None) -> Any:
        """The ops for the function `name`: the GPU's, those `on_cpu`, or None for the fallback."""
        # TensorFlow puts an op on the GPU once it has a kernel there, whatever the setting is by then.
        if name and (name in wanted_kernels() or name in self.registered):
            if dtype not in DTYPES[name] or (units and not self._lstm_wins(units, dtype)):
                return None
            return None if self.fault(name, dtype, units) else GpuOps(self._ops)
        # Matrix products and the steps of a loop stay on the card. The recursions of losses go to the CPU.
        if name in (None, "lstm") or not on_cpu:
            return None
        return on_cpu if is_exporting() else ColumnOps(on_cpu)

    def _lstm_wins(self, units: int, dtype: tf.DType) -> bool:
        """Whether to take our LSTM and not cuDNN's. Each choice is logged once."""
        if isinstance(self._libraries, Exception):
            return True  # `fault` says what is wrong.
        is_persistent, ask = ctypes.c_bool(), self._libraries[0].rtf_cuda_lstm_is_persistent
        ask.restype = ctypes.c_char_p
        if error := ask(units, _FLOATS.index(dtype), ctypes.byref(is_persistent)):
            obstacle = f"the card cannot be asked for its size ({error.decode()})"
        elif not is_persistent:
            obstacle = "its weights do not fit this card's shared memory, so ours would take a launch for each frame"
        elif units >= (limit := _lstm_units_limit()):
            obstacle = f"ours is expected to be slower from {limit} units on"
        else:
            obstacle = None
        choice = f"TensorFlow's kernel: {obstacle}" if obstacle else "our persistent CUDA kernel"
        if (message := f"an LSTM of {units} units in {dtype.name} takes {choice}.") not in self._lstm_choices:
            self._lstm_choices.add(message)
            logging.getLogger("returnn_tf").info(message)
        return not obstacle

    def fault(self, name: str, dtype: tf.DType, units: int | None = None) -> str | None:
        """Why the CUDA kernel of `name` cannot be used, or None. The first call finds that out, and warns.

        An LSTM is checked for each number of `units`, since that decides how its work is dealt out.
        """
        with self._lock:
            if (name, dtype, units) not in self._faults:
                # A new thread runs eagerly, outside the caller's graph, tape and device scope.
                with ThreadPoolExecutor(1) as thread:
                    error = thread.submit(self._set_up, name, dtype, units).exception()
                self._faults[name, dtype, units] = reason = (str(error).strip() or repr(error)) if error else None
                if reason:
                    logging.getLogger("returnn_tf").warning(
                        f"Slower stock TensorFlow ops stand in for the CUDA kernel of {name} ({dtype.name}): {reason}"
                    )
            return self._faults[name, dtype, units]

    def _set_up(self, name: str, dtype: tf.DType, units: int | None) -> None:
        if name not in self.registered:
            self._register(f"Returnn{name.title().replace('_', '')}", name)
            self.registered.add(name)
            if name in _GRADIENT_OPS:
                self._register(_GRADIENT_OPS[name], f"{name}_grad")
        guard.check(name, GpuOps(self._ops), dtype, self._device, units)

    def _register(self, op: str, function: str) -> None:
        if isinstance(self._libraries, Exception):
            raise self._libraries
        kernels, glue = self._libraries
        parts = getattr(kernels, f"rtf_cuda_{function}"), glue.rtf_stream_of, glue.rtf_allows_tf32
        kernel = (ctypes.c_void_p * 3)(*(ctypes.cast(part, ctypes.c_void_p) for part in parts))  # tf/op.h: CudaKernel
        register = self._library.rtf_register_cuda_kernel
        register.restype = ctypes.c_bool
        if not register(op.encode(), self._device.encode(), kernel):
            raise OSError(f"TensorFlow took no kernel for {op}")

    @functools.cached_property
    def _libraries(self) -> tuple[ctypes.CDLL, ctypes.CDLL] | Exception:
        """The kernels and the glue. A failure is kept too, so that no op tries the slow build again."""
        if not self._kernels.is_file():
            return OSError("the kernels were not built. That takes nvcc at install time; reinstall with pip install -v")
        try:
            flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
            glue = build.cached_glue(f"{tf.version.VERSION} {tf.version.GIT_VERSION}", flags)
            return ctypes.CDLL(str(self._kernels)), ctypes.CDLL(str(glue))
        except (OSError, build.BuildError) as error:
            return error
