"""What rf code takes from its surroundings: the config, the default dtypes and the default device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from returnn_tf.base import Config, Settings, UserError

if TYPE_CHECKING:
    from returnn_tf.frontend.tensor import Tensor

__all__ = [
    "behavior_version",
    "copy_to_device",
    "get_default_array_index_dtype",
    "get_default_device",
    "get_default_dim_size_device",
    "get_default_float_dtype",
    "get_default_int_dtype",
    "is_float_dtype",
    "set_default_device",
    "set_default_device_ctx",
    "set_default_float_dtype",
    "set_default_float_dtype_ctx",
    "use_config",
    "use_mask_default",
]

T = TypeVar("T")
OLDEST_VERSION, LATEST_VERSION = 16, 38

_config: ContextVar[Config | None] = ContextVar("config", default=None)
_device: ContextVar[str | None] = ContextVar("device", default=None)
_float_dtype: ContextVar[str] = ContextVar("float dtype", default="float32")


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give `variable` a value for the duration of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def use_config(config: Config | Mapping[str, Any]) -> AbstractContextManager[None]:
    """Run a block under the `behavior_version`, `mask_padding` and `rf_...` keys of `config`, as the engine does.

    Example:
        >>> with rf.use_config({"behavior_version": 21}):
        ...     rf.behavior_version()
        21
        >>> rf.behavior_version()
        38
    """
    return setting(_config, config if isinstance(config, Config) else Config(config))


def behavior_version() -> int:
    """The behaviour version in force: the config's, which is by default 16. Without a config, the latest.

    Example:
        >>> rf.behavior_version()
        38
    """
    version = current_settings().behavior_version if _config.get() else LATEST_VERSION
    version = OLDEST_VERSION if version is None else version
    if version < OLDEST_VERSION:
        raise UserError(f"rf needs at least {OLDEST_VERSION}, not {version}.", where="config key 'behavior_version'")
    return version


def current_settings() -> Settings:
    """Those of the config in force, or the defaults."""
    return (_config.get() or Config()).settings


def config_flag(key: str, default: Any = None) -> Any:
    """The truth value of a config key, or `default` if it is not set."""
    config = _config.get()
    return default if config is None else config.bool(key, default)


def masks_padding() -> bool:
    """The config key `mask_padding`: whether each sequence gets the result that it would get alone."""
    return current_settings().mask_padding


def use_mask_default(
    *,
    default: bool | None = None,
    default_false_for_behavior_version_up_to: int | None = None,
    func_name: str | None = None,
) -> bool | None:
    """Whether a function masks the padding if its call does not say.

    The first of these decides: the config key `rf_use_mask`; the key `rf_use_mask_<func_name>`; `mask_padding`, if it
    is on, as by default; the arguments.

    Args:
        default: The answer if nothing else decides.
        default_false_for_behavior_version_up_to: Up to this version the answer is false, and not `default`.
        func_name: The function that asks, such as "conv".

    Example:
        >>> rf.use_mask_default(func_name="conv")
        True
    """
    for key in ["rf_use_mask", *([f"rf_use_mask_{func_name}"] if func_name else [])]:
        if (flag := config_flag(key)) is not None:
            return flag
    if masks_padding():
        return True
    return False if behavior_version() <= (default_false_for_behavior_version_up_to or 0) else default


def should_mask(use_mask: bool | None, function: str) -> bool:
    """The `use_mask` of a function that, without `mask_padding`, masks only from behaviour version 23."""
    if use_mask is None:
        use_mask = use_mask_default(default=True, default_false_for_behavior_version_up_to=22, func_name=function)
    return bool(use_mask)


def get_default_float_dtype() -> str:
    """The dtype of new float tensors and parameters.

    Example:
        >>> rf.get_default_float_dtype()
        'float32'
    """
    return _float_dtype.get()


def set_default_float_dtype(dtype: str) -> None:
    """Make `dtype` that of new float tensors and parameters.

    Example:
        >>> rf.set_default_float_dtype("float64")
        >>> rf.zeros([]).dtype
        'float64'
    """
    _float_dtype.set(dtype)


def set_default_float_dtype_ctx(dtype: str) -> AbstractContextManager[None]:
    """Make `dtype` that of new float tensors and parameters, for a `with` block.

    Example:
        >>> with rf.set_default_float_dtype_ctx("float64"):
        ...     x = rf.zeros([])
        >>> x.dtype, rf.zeros([]).dtype
        ('float64', 'float32')
    """
    return setting(_float_dtype, dtype)


def get_default_int_dtype() -> str:
    """The dtype that Python's ints get in a tensor.

    Example:
        >>> rf.get_default_int_dtype()
        'int32'
    """
    return "int32"


def get_default_array_index_dtype() -> str:
    """The dtype of indices and lengths.

    Example:
        >>> rf.get_default_array_index_dtype()
        'int32'
    """
    return "int32"


def is_float_dtype(dtype: str) -> bool:
    """Whether `dtype` names a floating-point type.

    Example:
        >>> rf.is_float_dtype("bfloat16"), rf.is_float_dtype("int32")
        (True, False)
    """
    return dtype.startswith(("float", "bfloat"))


def get_default_device() -> str | None:
    """The device that `set_default_device` named, or None.

    Devices are only remembered: TensorFlow places the ops, and copies between devices where it must.

    Example:
        >>> rf.get_default_device() is None
        True
    """
    return _device.get()


def set_default_device(device: str | None) -> None:
    """Remember `device` as that of new tensors. This moves no computation: TensorFlow places the ops.

    Example:
        >>> rf.set_default_device("cpu")
        >>> rf.get_default_device()
        'cpu'
    """
    _device.set(device)


def set_default_device_ctx(device: str | None) -> AbstractContextManager[None]:
    """Remember `device` as that of new tensors, for a `with` block.

    Example:
        >>> with rf.set_default_device_ctx("cuda"):
        ...     x = rf.zeros([])
        >>> x.device
        'cuda'
    """
    return setting(_device, device)


def get_default_dim_size_device() -> str:
    """The device on which the lengths of dims are said to be.

    Example:
        >>> rf.get_default_dim_size_device()
        'cpu'
    """
    return "cpu"


def copy_to_device(x: Tensor, device: str | None = None) -> Tensor:
    """`x` with `device`, or else the default one, as its `device`. The values are not moved.

    Example:
        >>> rf.copy_to_device(rf.zeros([]), "cuda").device
        'cuda'
    """
    device = device or get_default_device()
    if device is None or device == x.device:
        return x
    moved = x.copy()
    moved.device = device
    return moved
