"""The config key `device`: which device a task runs on, and why that is not a GPU."""

from __future__ import annotations

import glob
import importlib.metadata
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base import Config, UserError, cards
from returnn_tf.base.cpus import num_threads
from returnn_tf.base.log import log

__all__ = [
    "card_of",
    "describe_gpu",
    "exact_float32",
    "gpu_in_use",
    "log_device",
    "names_a_card",
    "on_device",
    "select_device",
    "warn_about_unused_gpu",
    "why_no_gpu",
]

_WHERE = "config key 'device'"


class _Wish(NamedTuple):
    kind: str  # "default", "cpu" or "gpu"
    number: int | None = None


class Absence(NamedTuple):
    """Why TensorFlow has no GPU, with the remedy. `has_card`: one is there to be used, so this is a fault."""

    explanation: str
    has_card: bool


def select_device(config: Config) -> None:
    """For a command, which has the process to itself: hide the GPUs that `device` rules out from TensorFlow."""
    wish = _wish(config)
    if wish.kind == "cpu" or (wish.number is not None and tf.config.list_physical_devices("GPU")):
        try:
            tf.config.set_visible_devices([] if wish.kind == "cpu" else [_numbered(wish)], "GPU")
        except RuntimeError:
            message = f"device = {config.settings.device!r} comes too late: the config has already run TensorFlow ops."
            if wish.kind != "cpu":
                raise UserError(message, "Move that code into a function, or use CUDA_VISIBLE_DEVICES.") from None
            log.warning("%s", message)
    warn_about_unused_gpu(config)


def on_device(config: Config) -> AbstractContextManager[object]:
    """For a library call: follow `device` in a block, and leave the process as it is."""
    if not (name := gpu_in_use(config)):
        return tf.device("CPU:0") if tf.config.get_visible_devices("GPU") else nullcontext()
    return nullcontext() if name == "GPU:0" else tf.device(name)


def gpu_in_use(config: Config) -> str | None:
    """TensorFlow's name for the GPU of a task on one device, or None if that runs on the CPU."""
    wish = _wish(config)
    if wish.kind == "cpu" or not (visible := tf.config.get_visible_devices("GPU")):
        return None
    if wish.number is None:
        return "GPU:0"
    if (gpu := _numbered(wish)) not in visible:
        raise UserError(f"this process has hidden GPU {wish.number} from TensorFlow.", where=_WHERE)
    return f"GPU:{visible.index(gpu)}"


def names_a_card(config: Config) -> bool:
    """Whether `device` has a number, as in "cuda:1"."""
    wish = _wish(config)
    return wish.kind == "gpu" and wish.number is not None


def log_device(config: Config, count: int = 1) -> None:
    """Say where the task runs. It uses `count` devices."""
    if not (name := gpu_in_use(config)):
        log.info("running on the CPU, with %d threads.", num_threads())
        return
    first = int(name.removeprefix("GPU:"))
    log.info("running on %s.", ", ".join(map(describe_gpu, tf.config.get_visible_devices("GPU")[first:][:count])))


def describe_gpu(gpu: tf.config.PhysicalDevice) -> str:
    """Its number as `device` counts, with its name and memory."""
    card = card_of(gpu)
    return f"GPU {_number(gpu)}" + (f" ({card.name}, {card.memory_bytes / 2**30:.0f} GiB)" if card else "")


def card_of(gpu: tf.config.PhysicalDevice) -> cards.Card | None:
    """None for a device that is not NVIDIA's."""
    known = cards.driver().cards
    return known[_number(gpu)] if _number(gpu) < len(known) else None


def warn_about_unused_gpu(config: Config) -> None:
    """Warn if the task falls back to the CPU although it has asked for a GPU, or although a card is there."""
    wish = _wish(config)
    if wish.kind == "cpu" or tf.config.get_visible_devices("GPU"):
        return
    absence = why_no_gpu()
    if wish.kind == "gpu":
        log.warning("device = %r, but running on the CPU: %s", config.settings.device, absence.explanation)
    elif absence.has_card:
        log.warning("running on the CPU: %s Or set device = 'cpu'.", absence.explanation)


def why_no_gpu() -> Absence:
    """For a process in which TensorFlow sees no GPU."""
    if tf.config.list_physical_devices("GPU"):
        return Absence("this process has hidden its GPUs from TensorFlow.", False)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return Absence(f"CUDA_VISIBLE_DEVICES={listed!r} hides all cards.", False)
    driver = cards.driver()
    if not driver.cuda_version:
        remedy = "Install it or, in a container, pass it in (docker run --gpus all, apptainer --nv)."
        return Absence(f"NVIDIA's driver was not found. {remedy}", bool(glob.glob("/dev/nvidia[0-9]*")))
    if driver.error:
        return Absence(f"NVIDIA's driver does not start ({driver.error}). See what nvidia-smi says.", True)
    if not driver.cards:
        among = f" for CUDA_VISIBLE_DEVICES={listed}" if listed else ""
        return Absence(f"NVIDIA's driver finds no card{among}.", False)
    card = f"the card {driver.cards[0].name} is there"
    install = f"Install the extra 'gpu' of returnn-tf, or run: pip install 'tensorflow[and-cuda]=={tf.__version__}'."
    if not tf.test.is_built_with_cuda():
        return Absence(f"{card}, but this TensorFlow was built without CUDA. {install}", True)
    if missing := _missing_cuda_packages():
        more = f" and {len(missing) - 2} more" if len(missing) > 2 else ""
        return Absence(f"{card}, but TensorFlow lacks {', '.join(missing[:2])}{more}. {install}", True)
    cause = f"TensorFlow cannot load its CUDA libraries, or the driver (for CUDA {driver.cuda_version}) is too old"
    return Absence(f"{card}, but {cause}. TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_MAX_VLOG_LEVEL=1 shows the cause.", True)


@contextmanager
def exact_float32() -> Iterator[None]:
    """For comparisons. By default a card rounds the factors of a product to TF32, which has three decimal digits."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def _missing_cuda_packages() -> list[str]:
    """Those that TensorFlow's extra `and-cuda` would install."""

    def is_installed(name: str) -> bool:
        return any(importlib.metadata.distributions(name=name))

    required = importlib.metadata.requires("tensorflow") if is_installed("tensorflow") else None
    names = [re.split(r"[^\w.-]", line)[0] for line in required or () if "and-cuda" in line]
    return [name for name in names if not is_installed(name)]


def _wish(config: Config) -> _Wish:
    given = config.settings.device
    if given.lower() == "default":
        return _Wish("default")
    if not (match := re.fullmatch(r"(cpu|gpu|cuda)(?::?(\d+)|x)?", given.lower())):
        raise UserError(f"expected 'cpu', 'gpu' or a card such as 'cuda:1', got {given!r}.", where=_WHERE)
    return _Wish("cpu") if match[1] == "cpu" else _Wish("gpu", int(match[2]) if match[2] else None)


def _numbered(wish: _Wish) -> tf.config.PhysicalDevice:
    gpus = {_number(gpu): gpu for gpu in tf.config.list_physical_devices("GPU")}
    if wish.number not in gpus:
        hint = "Cards count from 0, among those that CUDA_VISIBLE_DEVICES leaves."
        raise UserError(f"there is no GPU {wish.number}: TensorFlow finds {len(gpus)}.", hint, _WHERE)
    return gpus[wish.number]


def _number(gpu: tf.config.PhysicalDevice) -> int:
    return int(gpu.name.rpartition(":")[2])
