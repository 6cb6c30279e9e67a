"""What NVIDIA's driver says about this machine's cards. It answers even where TensorFlow cannot use them."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

__all__ = ["Card", "Driver", "driver"]

_LIBRARY = "libcuda.so.1"
_NO_CARD = {34, 100}  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


class Card(NamedTuple):
    """`uuid` is the same in each process that sees the card, whatever its number there."""

    name: str
    uuid: str
    memory_bytes: int


class Driver(NamedTuple):
    """`cuda_version` is the newest CUDA that it runs, and None without a driver. `error` says why it does not start."""

    cuda_version: str | None = None
    cards: tuple[Card, ...] = ()
    error: str | None = None


@functools.cache
def driver() -> Driver:
    """The cards are those that CUDA_VISIBLE_DEVICES leaves, in its order."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError:
        return Driver()
    number, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}"
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return Driver(version, error=None if status in _NO_CARD else (name.value or b"error %d" % status).decode())
    return Driver(version, tuple(_card(cuda, index) for index in range(count.value)))


def _card(cuda: ctypes.CDLL, index: int) -> Card:
    device, memory = ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    # Only the second version tells the parts of a card that is split by MIG from each other.
    getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)(uuid, device)
    return Card(name.value.decode(), uuid.raw.hex(), memory.value)
