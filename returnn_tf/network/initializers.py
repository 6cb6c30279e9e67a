"""Initial values of parameters, as configs describe them: with the names and formulas of TensorFlow 1."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.tensor.run import Initializer

InitSpec = str | float | np.ndarray | Mapping[str, Any]

_TRUNCATED_STDDEV = 0.8796256610342398  # of a standard normal cut off at 2


@dataclasses.dataclass(frozen=True)
class StoredValues:
    """An initializer that reads a pretrained parameter from its file. `read` gives the same float32 array each time."""

    read: Callable[[], np.ndarray]

    def __call__(self, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        return self.read()


def parse_initializer(spec: InitSpec) -> Initializer:
    """From a number, an array, a name ("glorot_uniform"), a call ("random_normal(stddev=0.1)") or a dict of both."""
    if isinstance(spec, Mapping):
        return _call(spec.get("class", ""), {key: value for key, value in spec.items() if key != "class"})
    if isinstance(spec, str) and spec.isidentifier():
        return _call(spec, {})
    if isinstance(spec, str):
        try:
            spec = eval(spec, {**vars(math), "numpy": np, "np": np, "tf": tf, **_FACTORIES})
        except NameError as error:
            raise unknown("initializer", error.name, _FACTORIES) from None
    return spec if callable(spec) else _constant(spec)


def is_built_in(initializer: Initializer) -> bool:
    """Whether it is one of this file's, which need nothing but NumPy and so may run in any thread."""
    return getattr(initializer, "__module__", None) == __name__


def _call(name: str, options: dict[str, Any]) -> Initializer:
    if name not in _FACTORIES:
        raise unknown("initializer", name, _FACTORIES)
    return _FACTORIES[name](**options)


@dataclasses.dataclass(frozen=True)
class Filled:
    """The initializer for one `value` everywhere. A store can fill a variable without calling it."""

    value: float

    def __call__(self, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        return np.full(shape, self.value, np.float32)


def _constant(value: Any = 0) -> Initializer:
    if isinstance(value, int | float):
        return Filled(float(value))

    def initialize(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        array = np.asarray(value, np.float32)
        if array.size not in (1, math.prod(shape)):
            raise UserError(f"an initial value of shape {array.shape} does not fit a parameter of shape {shape}.")
        return np.broadcast_to(array.reshape(shape if array.size > 1 else ()), shape).copy()

    return initialize


def _scaled(values: np.ndarray, factor: float, shift: float) -> np.ndarray:
    """In place: for a large model, two more copies would take longer than drawing the numbers."""
    values *= factor
    values += shift
    return values


def _random_uniform(minval: float = 0.0, maxval: float = 1.0) -> Initializer:
    return lambda shape, rng: _scaled(rng.random(shape, np.float32), maxval - minval, minval)


def _random_normal(mean: float = 0.0, stddev: float = 1.0) -> Initializer:
    return lambda shape, rng: _scaled(rng.standard_normal(shape, np.float32), stddev, mean)


def _truncated_normal(mean: float = 0.0, stddev: float = 1.0) -> Initializer:
    def initialize(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32)
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(int(outside.sum()), np.float32)
        return _scaled(values, stddev, mean)

    return initialize


def _variance_scaling(scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal") -> Initializer:
    shares = {"fan_in": 1.0, "fan_out": 0.0, "fan_avg": 0.5}
    draws: dict[str, Callable[[float], Initializer]] = {
        "uniform": lambda stddev: _random_uniform(-math.sqrt(3) * stddev, math.sqrt(3) * stddev),
        "normal": lambda stddev: _truncated_normal(0, stddev / _TRUNCATED_STDDEV),
        "truncated_normal": lambda stddev: _truncated_normal(0, stddev / _TRUNCATED_STDDEV),
        "untruncated_normal": lambda stddev: _random_normal(0, stddev),
    }
    if mode not in shares:
        raise unknown("mode", mode, shares)
    if distribution.lower() not in draws:
        raise unknown("distribution", distribution, draws)

    def initialize(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        *window, inputs, outputs = shape if len(shape) > 1 else [math.prod(shape)] * 2
        fan = math.prod(window) * (shares[mode] * inputs + (1 - shares[mode]) * outputs)
        return draws[distribution.lower()](math.sqrt(scale / max(fan, 1)))(shape, rng)

    return initialize


def _orthogonal(gain: float = 1.0) -> Initializer:
    def initialize(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= np.sign(np.diag(r))
        return (gain * (q.T if rows < columns else q)).reshape(shape).astype(np.float32)

    return initialize


def _identity(gain: float = 1.0) -> Initializer:
    return lambda shape, rng: gain * np.eye(shape[0], shape[1], dtype=np.float32)


def _uniform_unit_scaling(factor: float = 1.0) -> Initializer:
    return lambda shape, rng: (
        factor * _variance_scaling(1.0, "fan_in", "uniform")([math.prod(shape[:-1]), shape[-1]], rng).reshape(shape)
    )


def _text_file(filename: str) -> Initializer:
    """One number in each line. The file is read only if the parameter is made."""
    return lambda shape, rng: _constant(np.loadtxt(filename, np.float32))(shape, rng)


def _seedable(factory: Callable[..., Initializer]) -> Callable[..., Initializer]:
    def make(*arguments: Any, seed: int | None = None, dtype: object = None, **options: Any) -> Initializer:
        if dtype is not None and tf.as_dtype(dtype) != tf.float32:
            raise UserError(f"parameters are float32, not {dtype}.")
        initializer = factory(*arguments, **options)
        return initializer if seed is None else lambda shape, rng: initializer(shape, np.random.default_rng(seed))

    return make


_BY_NAME: dict[str, Callable[..., Initializer]] = {
    "zeros": lambda: _constant(0),
    "ones": lambda: _constant(1),
    "constant": _constant,
    "random_uniform": _random_uniform,
    "random_normal": _random_normal,
    "truncated_normal": _truncated_normal,
    "variance_scaling": _variance_scaling,
    "orthogonal": _orthogonal,
    "identity": _identity,
    "uniform_unit_scaling": _uniform_unit_scaling,
    "random_uniform_abs": lambda limit: _random_uniform(-limit, limit),
    "load_txt_file": _text_file,
    "xavier": lambda uniform=True: _variance_scaling(1.0, "fan_avg", "uniform" if uniform else "normal"),
    **{
        f"{name}_{distribution}": functools.partial(_variance_scaling, scale, mode, distribution)
        for name, scale, mode in [("glorot", 1.0, "fan_avg"), ("he", 2.0, "fan_in"), ("lecun", 1.0, "fan_in")]
        for distribution in ("uniform", "normal")
    },
}
_FACTORIES = {
    spelling: _seedable(factory)
    for name, factory in _BY_NAME.items()
    for spelling in (name, f"{name}_initializer", name.title().replace("_", ""))
}
