"""What `import torch` gives config code.

rf code for PyTorch often imports it only for type hints, or for functions that a task never calls. So its names exist
whether or not it is installed, and calling one is the error. Where it is installed, code outside the model's step, such
as a dataset's, gets the real thing. The same names stand in for returnn_common, which setups import in the
modules that also have their rf code.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import linecache
import math
import sys
from collections.abc import Callable
from contextlib import ContextDecorator
from types import ModuleType
from typing import Any, NoReturn

from returnn_tf.base.config_formats import place
from returnn_tf.base.errors import UserError

__all__ = ["is_torch_module", "stand_in", "torch_module"]

_PACKAGES = "torch.", "torchaudio.", "returnn.torch."
_CONSTANTS = {f"torch.{name}": getattr(math, name) for name in ("pi", "e", "inf", "nan")} | {
    "torch.__version__": "0.0.0"
}
_DECORATORS = "torch.compile", "torch.jit.script", "torch.jit.ignore", "torch.jit.unused", "torch.jit.export"
"""These only make a function faster."""

_RF_NAMES = {
    "convert_to_tensor": "tensor as_tensor from_numpy Tensor",
    "concat": "cat concatenate",
    "constant": "full full_like",
    "range_over_dim": "arange",
    "matmul": "einsum bmm mm linear",
    "top_k": "topk",
    "clip_by_value": "clamp clip",
    "random_uniform": "rand rand_like randint",
    "random_normal": "randn randn_like normal",
    "stop_gradient": "detach",
    "stop_gradient_scope": "no_grad inference_mode",
    "expand_dim": "unsqueeze",
    "merge_dims": "flatten",
    "gather": "index_select take_along_dim embedding",
    "reverse_sequence": "flip",
    "cross_entropy": "nll_loss",
    "dot_attention": "scaled_dot_product_attention",
    "conv": "conv1d conv2d conv3d",
    "Module": "Module",
    "custom_gradient": "Function",
}
_TO_RF = {name: ours for ours, names in _RF_NAMES.items() for name in names.split()}


def is_torch_module(name: str) -> bool:
    """Whether `name` is PyTorch's, or that of RETURNN's code on top of it."""
    return f"{name}.".startswith(_PACKAGES)


def torch_module(name: str, *, whole: bool = True) -> Any:
    """What importing `name` gives: that module or, if not `whole`, its top-level package."""
    root = name.partition(".")[0]
    if root == "returnn" or not _is_installed(root):
        return stand_in(name if whole else root)
    module = importlib.import_module(name)
    return _Guarded(module if whole else sys.modules[root])


@functools.cache
def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


class _Guarded(ModuleType):
    """A module of an installed PyTorch. A step would call it only once, while traced, and so gets stand-ins."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        vars(self)["__wrapped__"] = module

    def __getattr__(self, key: str) -> Any:
        value = getattr(self.__wrapped__, key)
        if isinstance(value, ModuleType):
            return _Guarded(value)
        return getattr(stand_in(self.__name__), key) if callable(value) and _run_context().stage != "init" else value

    def __setattr__(self, key: str, value: Any) -> None:
        setattr(self.__wrapped__, key, value)


class _Name(type):
    """One of PyTorch's names. As a class it fits in type hints, in `isinstance` and among base classes."""

    _path: str

    def __getattr__(cls, key: str) -> Any:
        path = f"{cls._path}.{key}"
        if path in _CONSTANTS:
            return _CONSTANTS[path]
        if key.startswith("__") or key in ("_is_protocol", "_abc_impl"):
            raise AttributeError(key)
        if path in _DECORATORS:
            return _unchanged
        if path in _FOR_PARAMETER_GROUPS:
            return _FOR_PARAMETER_GROUPS[path]
        return _NoGradients if path in ("torch.no_grad", "torch.inference_mode") else stand_in(path)

    def __call__(cls, *arguments: Any, **options: Any) -> NoReturn:
        if "_path" in vars(cls):
            library = "returnn_common" if cls._path.startswith("returnn_common") else "PyTorch"
            _refuse(cls._path, f"{cls._path} is a call into {library}")
        _refuse(cls._path, f"the class {cls.__name__} derives from {cls._path}")

    def __getitem__(cls, parameters: Any) -> _Name:
        return cls

    def __repr__(cls) -> str:
        return cls._path if "_path" in vars(cls) else super().__repr__()


@functools.cache
def stand_in(path: str) -> Any:
    """A name that has all attributes, and whose call is an error."""
    module, _, name = path.rpartition(".")
    return _Name(name, (), {"_path": path, "__module__": module, "__init_subclass__": lambda cls, **options: None})


def _unchanged(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    return _unchanged if function is None else function


def _blacklisted_classes(mods: Any) -> tuple[type, ...]:
    from returnn_tf.engine.optim.weight_decay import module_classes

    return module_classes(mods or ())


_FOR_PARAMETER_GROUPS = {
    "returnn.torch.frontend.bridge.wrapped_pt_module_to_rf_module": _unchanged,
    "returnn.torch.updater.wrap_user_blacklist_wd_modules": _blacklisted_classes,
}
"""What a `param_groups_custom` calls. Here its `model` is the rf module itself."""


class _NoGradients(ContextDecorator):
    """`torch.no_grad`. It changes nothing where no gradients are taken, and cannot be followed where they are."""

    def __new__(cls, function: Any = None) -> Any:
        self = super().__new__(cls)
        return self(function) if callable(function) else self

    def __enter__(self) -> None:
        if (context := _run_context()).stage == "train_step" and context.train_flag:
            _refuse("torch.no_grad", "torch.no_grad in a training step is a call into PyTorch")

    def __exit__(self, *exception: object) -> None:
        pass


def _run_context() -> Any:
    return importlib.import_module("returnn_tf.frontend").get_run_ctx()


def _refuse(path: str, what: str) -> NoReturn:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame = frame.f_back
    line = frame.f_code.co_filename, frame.f_lineno
    rf, name = importlib.import_module("returnn_tf.frontend"), path.rpartition(".")[2]
    candidates = _TO_RF.get(name), f"reduce_{name}", name
    ours = next((each for each in candidates if each in rf.__all__), None)
    advice = f"Use rf.{ours}." if ours and not path.startswith("torch.cuda.") else "Write this with rf, or remove it."
    raise UserError(
        f"{what}, which cannot run here.", f"{linecache.getline(*line).strip()}\n{advice}".strip(), place(*line)
    )
