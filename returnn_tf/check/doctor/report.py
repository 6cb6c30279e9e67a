"""What the doctor prints."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import cards
from returnn_tf.base.cpus import num_threads
from returnn_tf.check.doctor.measuring import Measurement, difference, measure
from returnn_tf.check.doctor.workloads import Workload, workloads
from returnn_tf.engine.devices import describe_gpu, why_no_gpu
from returnn_tf.native_ops import _library
from returnn_tf.native_ops.gpu.build import KERNELS
from returnn_tf.native_ops.gpu.placement import DTYPES

__all__ = ["examine"]

_TOLERANCE = 1e-3
_CPU_FEATURES = ("avx2", "fma", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "amx_int8", "asimd")


def examine(write: Callable[[str], None], version: str, *, is_quick: bool = False) -> bool:
    """Whether all is well. Each line is written at once, since a kernel that faults may end the process."""
    for name, fact in [("returnn-tf", version), *_facts()]:
        write(f"{name:<14}{fact}")
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    is_well = native_ops.is_set_up() and (has_gpu or not why_no_gpu().has_card)
    write("\nForward plus backward, in float32:")
    with_kernels = []
    for workload in workloads(is_quick=is_quick):
        write(workload.title)
        with _library.gpu_ignored():
            on_cpu = measure(workload, "CPU:0")
        write(_row("CPU", on_cpu))
        if has_gpu:
            with _environment({"RETURNN_TF_CUDA": "0"}):
                is_well &= _compare(write, workload, on_cpu)
            with_kernels += [(workload, on_cpu)] if workload.cuda_kernel else []
    if has_gpu and _has_cuda_kernels():  # They come last, because TensorFlow keeps a kernel that it has been given.
        with _environment({"RETURNN_TF_CUDA": "1", "RETURNN_TF_CUDA_LSTM_UNITS": str(2**30)}):
            is_well &= _examine_cuda_kernels(write, with_kernels)
    write("\nAll is well." if is_well else "\nThere are faults: see above.")
    return is_well


def _examine_cuda_kernels(write: Callable[[str], None], measured: list[tuple[Workload, Measurement]]) -> bool:
    gpu, is_well = _library.gpu(), True
    assert gpu is not None
    write("\nOur CUDA kernels, which RETURNN_TF_CUDA switches on:")
    for name, dtypes in DTYPES.items():
        for dtype in dtypes:
            fault = gpu.fault(name, dtype)
            write(f"{name:<16}{dtype.name:<10}{f'FAULT: {fault}' if fault else 'agrees with its fallback'}")
            is_well &= not fault
    for workload, on_cpu in measured:
        write(workload.title)
        is_well &= _compare(write, workload, on_cpu)
    return is_well


def _compare(write: Callable[[str], None], workload: Workload, on_cpu: Measurement) -> bool:
    try:
        found = measure(workload, "GPU:0")
    except tf.errors.OpError as error:
        write(f"  GPU  FAULT: {type(error).__name__}: {' '.join(error.message.split())[-300:]}")
        return False
    agrees = (error_share := difference(found, on_cpu)) <= _TOLERANCE
    write(f"{_row('GPU', found)}  {'agrees' if agrees else 'FAULT: differs'}, by {error_share:.1e}")
    return agrees


def _row(place: str, measurement: Measurement) -> str:
    return f"  {place:<5}{', '.join(measurement.kernels) or 'stock ops':<30}{1000 * measurement.seconds:>10.2f} ms"


def _facts() -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.platform()}, with NumPy {np.__version__}"
    yield "TensorFlow", f"{tf.__version__}, built {'with' if tf.test.is_built_with_cuda() else 'without'} CUDA"
    yield "CPU", _describe_cpu()
    if native_ops.is_set_up():
        yield "native ops", f"for {_library.instruction_set()}, on {num_threads()} threads"
    else:
        yield "native ops", "FAULT: not built, or not loadable. Install g++ or clang++, and reinstall."
    yield "CUDA kernels", "built" if _has_cuda_kernels() else "not built; that takes nvcc at install time"
    version = cards.driver().cuda_version
    yield "driver", f"NVIDIA's, for CUDA up to {version}" if version else "none of NVIDIA's"
    for gpu in (gpus := tf.config.get_visible_devices("GPU")):
        capability = tf.config.experimental.get_device_details(gpu).get("compute_capability")
        yield "GPU", describe_gpu(gpu) + (", sm_{}{}".format(*capability) if capability else "")
    if not gpus:
        absence = why_no_gpu()
        yield "GPU", f"{'FAULT' if absence.has_card else 'none'}: {absence.explanation}"


def _describe_cpu() -> str:
    fields: dict[str, str] = {}
    with suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    return ", ".join([fields.get("model name", platform.machine()), *filter(flags.__contains__, _CPU_FEATURES)])


def _has_cuda_kernels() -> bool:
    path = native_ops.library_path()
    return path is not None and native_ops.is_set_up() and path.with_name(KERNELS).is_file()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(saved)
