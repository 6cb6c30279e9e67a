"""Runs a test on the fallbacks and on each instruction set that this CPU has."""

import ctypes

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops


def _kernels():
    kernels = ctypes.CDLL(str(native_ops.library_path()))
    kernels.rtf_isa.restype = ctypes.c_char_p
    return kernels


def _instruction_sets():
    if not native_ops.is_set_up():
        return []
    kernels = _kernels()
    default = kernels.rtf_isa()
    names = [name for name in ("plain", "avx2", "avx512", "neon") if kernels.rtf_set_isa(name.encode()) == 0]
    kernels.rtf_set_isa(default)
    return names


INSTRUCTION_SETS = _instruction_sets()


def _use(name):
    was_enabled = native_ops.set_enabled(name != "fallback")
    if name in INSTRUCTION_SETS:
        kernels = _kernels()
        default = kernels.rtf_isa()
        kernels.rtf_set_isa(name.encode())
    yield name
    if name in INSTRUCTION_SETS:
        kernels.rtf_set_isa(default)
    native_ops.set_enabled(was_enabled)


@pytest.fixture(params=["fallback", *INSTRUCTION_SETS])
def variant(request):
    """For tests of the arithmetic."""
    yield from _use(request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def kernel(request):
    """For tests of what only the kernels have, such as blocks and threads."""
    yield from _use(request.param)


@pytest.fixture(params=["fallback", *(["native"] if INSTRUCTION_SETS else [])])
def backend(request):
    """For tests that no instruction set has a bearing on."""
    yield from _use(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def value_and_gradients():
    """Gives `function(*arrays)` and its gradients for `arrays`, with `weights` on its outputs, all as NumPy arrays."""

    def run(function, arrays, weights):
        tensors = [tf.constant(array, tf.float32) for array in arrays]
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            outputs = function(*tensors)
        weights = tf.nest.map_structure(lambda weight: tf.constant(weight, tf.float32), weights)
        return tf.nest.map_structure(np.asarray, (outputs, tape.gradient(outputs, tensors, weights)))

    return run
