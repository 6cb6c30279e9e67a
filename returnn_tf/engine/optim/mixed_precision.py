"""`tf_amp` and `torch_amp`: products in 16 bits, and the loss scaling that float16 needs."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.network import VariableStore

__all__ = ["LossScale", "ScaleOptions", "compute_dtype", "fastest_dtype"]

_FIRST_SCALE, _STEPS_TO_GROW = 2.0**15, 2000  # those of `tf_amp`
_LARGEST_SCALE = 2.0**24


def compute_dtype(config: Config) -> tf.DType | None:
    """The type in which training multiplies and convolves, if it is not float32."""
    given = _torch_amp_dtype(config) or config.settings.tf_amp
    name = given["dtype"] if isinstance(given, Mapping) and given.keys() == {"dtype"} else given
    if given and name not in ("bfloat16", "float16"):
        expected = "expected 'bfloat16', 'float16', or a dict with one of them as its 'dtype' and nothing else"
        raise UserError(f"{expected}, got {given!r:.60}.", where="config key 'tf_amp'")
    return tf.as_dtype(name) if given else None


def fastest_dtype(config: Config) -> tf.DType | None:
    """`compute_dtype`, but None for bfloat16 on a CPU that would emulate it, which is slower than float32."""
    dtype = compute_dtype(config)
    if dtype == tf.bfloat16 and not tf.config.get_visible_devices("GPU") and not _cpu_multiplies_bfloat16():
        log.info("this CPU has no fast bfloat16 products, so they stay in float32.")
        return None
    return dtype


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    """TensorFlow uses the instructions of AVX-512 BF16 and AMX through oneDNN, which is on where there are any."""
    cpu_info = Path("/proc/cpuinfo")
    flags = cpu_info.read_text().split() if cpu_info.is_file() else []
    has_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() not in ("0", "false")
    return has_onednn and ("avx512_bf16" in flags or "amx_bf16" in flags)


def _torch_amp_dtype(config: Config) -> str | None:
    if config.settings.backend != "torch":
        return None
    if (given := config.settings.torch_amp) is None:
        return "bfloat16" if config.settings.default_float_dtype == "bfloat16" else None
    with located("config key 'torch_amp'"):
        if isinstance(given, Mapping):
            check_options(given, {}, also=["dtype", "grad_scaler"])
            given = given.get("dtype") or ("float16" if tf.config.get_visible_devices("GPU") else "bfloat16")
        if (name := str(given).removeprefix("torch.")) not in ("bfloat16", "float16", "float32"):
            raise UserError(
                f"expected 'bfloat16', 'float16', or a dict with one of them as its 'dtype', got {given!r:.60}."
            )
    return None if name == "float32" else name


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    """The options of `grad_scaler`, with PyTorch's defaults."""

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True

    @classmethod
    def from_config(cls, config: Config) -> ScaleOptions | None:
        """None if the loss is not scaled."""
        settings = config.settings
        amp = settings.torch_amp if settings.backend == "torch" else None
        if settings.backend != "torch" or (amp is None and settings.grad_scaler is None):
            return (
                cls(init_scale=_FIRST_SCALE, growth_interval=_STEPS_TO_GROW)
                if compute_dtype(config) == tf.float16
                else None
            )
        given = settings.grad_scaler if "grad_scaler" in settings else {}
        if (given := amp.get("grad_scaler", given) if isinstance(amp, Mapping) else given) is None:
            return None
        with located("config key 'grad_scaler'"):
            if not isinstance(given, Mapping):
                raise UserError(f"expected None or a dict of options, got {given!r:.60}.")
            check_options(given, keyword_options(cls))
            options = cls(**given)
            are_numbers = all(isinstance(value, numbers.Real) for value in given.values())
            if not (are_numbers and options.init_scale > 0 and 0 < options.backoff_factor < 1 < options.growth_factor):
                raise UserError("expected numbers, with init_scale > 0 and 0 < backoff_factor < 1 < growth_factor.")
        return options if options.enabled else None


class LossScale:
    """Keeps small gradients from vanishing in float16 (Micikevicius et al., 2018).

    The scale shrinks when a gradient overflows, and grows after a long run of steps in which none has.
    """

    def __init__(self, store: VariableStore, options: ScaleOptions) -> None:
        self._options = options

        def scalar(name: str, value: float) -> tf.Variable:
            return store.get(f"loss_scale/{name}", [], lambda *_: np.array(value, "float32"), False)

        self.value = scalar("value", options.init_scale)
        self.skipped_steps = scalar("skipped_steps", 0)
        self._good_steps = scalar("good_steps", 0)

    def gradients(self, objective: tf.Tensor, params: list[tf.Variable]) -> list[Gradient | None]:
        scale = self.value.read_value()

        def unscaled(gradient: Gradient) -> Gradient:
            if isinstance(gradient, tf.IndexedSlices):
                return tf.IndexedSlices(gradient.values / scale, gradient.indices, gradient.dense_shape)
            return gradient / scale

        return [None if each is None else unscaled(each) for each in tf.gradients(objective * scale, params)]

    def adjust(self, gradients: Mapping[str, Gradient]) -> tf.Tensor:
        """Returns whether the gradients can be used."""
        is_finite = tf.math.is_finite(native_ops.global_norm(list(gradients.values())))
        good_steps = tf.where(is_finite, self._good_steps + 1, 0.0)
        grows = good_steps >= self._options.growth_interval
        growth, backoff = float(self._options.growth_factor), float(self._options.backoff_factor)
        factor = tf.where(is_finite, tf.where(grows, growth, 1.0), backoff)
        self.value.assign(tf.clip_by_value(self.value * factor, 1 / _LARGEST_SCALE, _LARGEST_SCALE))
        self._good_steps.assign(tf.where(grows, 0.0, good_steps))
        self.skipped_steps.assign_add(tf.where(is_finite, 0.0, 1.0))
        return is_finite
