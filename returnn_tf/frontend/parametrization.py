"""Parametrizations: a module's attribute becomes a function of its parameter, as weight dropout needs it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, suggest
from returnn_tf.frontend.module import Module, with_attribute
from returnn_tf.frontend.parameter import Parameter
from returnn_tf.frontend.tensor import Tensor

__all__ = [
    "WeightDropout",
    "WeightNoise",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrization",
    "weight_dropout",
    "weight_noise",
]


@dataclasses.dataclass(frozen=True)
class _Parametrized:
    """Stands for the attribute `name` in a class. The stored value keeps its place, and so its name in checkpoints."""

    name: str

    def __get__(self, module: Module | None, owner: type) -> Any:
        if module is None:
            return self
        steps = _steps(module).get(self.name, ())
        return functools.reduce(lambda value, step: step(value), steps, vars(module)[self.name])

    def __set__(self, module: Module, value: Any) -> None:
        if self.name not in _steps(module):
            vars(module)[self.name] = value
        elif hasattr(stored := vars(module)[self.name], "assign"):
            stored.assign(value)
        else:
            raise UserError(f"the parametrization of {self.name!r} has no method `assign`, so it cannot be set.")


def _steps(module: Module) -> dict[str, list[Callable[[Any], Tensor]]]:
    """For each attribute, the functions that lead from what is stored to what is read."""
    return vars(module).get("_parametrizations", {})


def _result_of(function: Callable[[], Tensor]) -> Tensor:
    return function()


def register_parametrization(
    module: Module, param_name: str, parametrization: Callable[..., Tensor], *, keep_existing_param: bool = True
) -> Module:
    """From now on, compute a parameter's attribute each time it is read. Several on one parameter apply in turn.

    Args:
        module: It is changed, and returned.
        param_name: The attribute that holds the parameter.
        parametrization: A function of the parameter, which stays in the checkpoint under its name.
        keep_existing_param: If false, `parametrization` is a module that replaces the parameter, and is called without
            arguments. If it has a method `assign`, that gets the old value.

    Example:
        >>> norm = rf.LayerNorm(rf.Dim(2, name="features"))
        >>> rf.register_parametrization(norm, "scale", lambda scale: 3 * scale).scale.raw_tensor.tolist()
        [3.0, 3.0]
    """
    stored, earlier = vars(module).get(param_name), _steps(module).get(param_name, [])
    if not (isinstance(stored, Parameter) or earlier):
        own = [name for name, _ in module.named_parameters(recurse=False)]
        raise UserError(f"{module} has no parameter {param_name!r}.", suggest(param_name, own))
    steps: list[Callable[[Any], Tensor]]
    if not keep_existing_param:
        if hasattr(parametrization, "assign"):
            parametrization.assign(getattr(module, param_name))
        vars(module)[param_name], steps = parametrization, [_result_of]
    elif isinstance(parametrization, Module) and parametrization.has_parameters:
        raise UserError(f"{parametrization} has parameters of its own.", "Pass keep_existing_param=False.")
    else:
        steps = [*earlier, functools.partial(parametrization)]  # As a module, it would count as a part of this one.
    vars(module)["_parametrizations"] = {**_steps(module), param_name: steps}
    if not isinstance(getattr(type(module), param_name, None), _Parametrized):
        module.__class__ = with_attribute(type(module), param_name, _Parametrized(param_name))
    return module


def remove_parametrization(module: Module, param_name: str) -> Module:
    """Make `param_name` of `module` a plain parameter again. One that was replaced starts from the present value.

    Example:
        >>> norm = rf.register_parametrization(rf.LayerNorm(rf.Dim(2, name="features")), "scale", rf.exp)
        >>> rf.remove_parametrization(norm, "scale").scale.raw_tensor.tolist()
        [1.0, 1.0]
    """
    if not is_parametrized(module, param_name):
        raise UserError(f"{param_name!r} of {module} has no parametrization.")
    if not isinstance(vars(module)[param_name], Parameter):
        vars(module)[param_name] = Parameter(vars(module)[param_name]())
    vars(module)["_parametrizations"] = {name: each for name, each in _steps(module).items() if name != param_name}
    return module


def is_parametrized(module: Module, param_name: str | None = None) -> bool:
    """Whether `param_name` of `module` has a parametrization. Without a name, whether any of its own parameters has.

    Example:
        >>> norm = rf.weight_noise(rf.LayerNorm(rf.Dim(2, name="features")), "scale", std=0.1)
        >>> rf.is_parametrized(norm), rf.is_parametrized(norm, "bias")
        (True, False)
    """
    return bool(_steps(module)) if param_name is None else param_name in _steps(module)


class WeightDropout:
    """The parametrization of `weight_dropout`, which drops the share `drop_prob` in training.

    Example:
        >>> rf.init_train_step_run_ctx()
        >>> sorted(set(rf.WeightDropout(0.5)(rf.ones([rf.Dim(100, name="weights")])).raw_tensor.tolist()))
        [0.0, 2.0]
    """

    def __init__(self, drop_prob: float) -> None:
        self.drop_prob = drop_prob

    def __call__(self, param: Tensor) -> Tensor:
        is_training = rf.get_run_ctx().is_train_flag_enabled(func=WeightDropout.__call__)
        return rf.dropout(param, self.drop_prob, on_forward=True) if is_training else param


class WeightNoise:
    """The parametrization of `weight_noise`, which adds normal noise with the standard deviation `std` in training.

    Example:
        >>> rf.init_train_step_run_ctx()
        >>> round(float(rf.WeightNoise(2.0)(rf.ones([rf.Dim(10_000, name="weights")])).raw_tensor.std()))
        2
    """

    def __init__(self, std: float) -> None:
        self.std = std

    def __call__(self, param: Tensor) -> Tensor:
        is_training = rf.get_run_ctx().is_train_flag_enabled(func=WeightNoise.__call__)
        return param + rf.random_normal(param.dims, stddev=self.std, dtype=param.dtype) if is_training else param


def weight_dropout(module: Module, param_name: str, *, drop_prob: float) -> Module:
    """DropConnect (Wan et al., 2013): in training, each read of a parameter drops the share `drop_prob` of its values.

    The parameter is the attribute `param_name` of `module`.

    Example:
        >>> norm = rf.weight_dropout(rf.LayerNorm(rf.Dim(100, name="features")), "scale", drop_prob=0.5)
        >>> rf.init_train_step_run_ctx()
        >>> sorted(set(norm.scale.raw_tensor.tolist()))
        [0.0, 2.0]
    """
    return register_parametrization(module, param_name, WeightDropout(drop_prob))


def weight_noise(module: Module, param_name: str, *, std: float) -> Module:
    """Variational noise (Graves, 2011): in training, each read of a parameter adds normal noise with this `std`.

    The parameter is the attribute `param_name` of `module`.

    Example:
        >>> norm = rf.weight_noise(rf.LayerNorm(rf.Dim(10_000, name="features")), "bias", std=2.0)
        >>> rf.init_train_step_run_ctx()
        >>> round(float(norm.bias.raw_tensor.std()))
        2
    """
    return register_parametrization(module, param_name, WeightNoise(std))
