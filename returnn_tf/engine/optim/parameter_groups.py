"""Which parameters share their optimizer's options, under `backend = "torch"`."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.base.blame import user_code
from returnn_tf.base.errors import located
from returnn_tf.engine.module_layout import ModuleParameter, module_parameters
from returnn_tf.engine.optim.torch_optimizers import TorchOptimizer, torch_optimizer, torch_optimizer_class
from returnn_tf.engine.optim.weight_decay import decayed_parameters

__all__ = ["ParameterGroup", "parameter_groups"]

_CUSTOM = "param_groups_custom"


class ParameterGroup(NamedTuple):
    optimizer: TorchOptimizer
    parameters: Sequence[ModuleParameter]
    rate_factor: float = 1.0


def parameter_groups(config: Config, module: rf.Module) -> list[ParameterGroup]:
    """In the order of PyTorch's optimizer files. A parameter that is in none is not updated."""
    given = config.settings.optimizer
    options = dict(given) if isinstance(given, Mapping) else {"class": given}
    parameters = [each for each in module_parameters(module) if not each.parameter.auxiliary]
    with located("config key 'optimizer'"):
        if function := options.pop(_CUSTOM, None):
            with located(repr(_CUSTOM)):
                return _custom_groups(function, module, options, config.settings.learning_rate)
        optimizer = torch_optimizer(options, config.settings.learning_rate)
    if not options.get("weight_decay"):  # AdamW's default decay, in contrast, holds for all parameters.
        return [ParameterGroup(optimizer, parameters)]
    parameters.sort(key=lambda each: each.paths[0])
    decayed = decayed_parameters(parameters, options)
    spared = [each for each in parameters if each not in decayed]
    without_decay = dataclasses.replace(optimizer, weight_decay=0.0)
    return [ParameterGroup(optimizer, decayed), ParameterGroup(without_decay, spared)]


def _custom_groups(function: Any, module: rf.Module, options: dict[str, Any], rate: float) -> list[ParameterGroup]:
    """The function may take options of its own out of `options`."""
    name = options.pop("class", None)
    kind = torch_optimizer_class(name)
    with user_code(f"config key 'optimizer', {_CUSTOM!r}"):
        given = function(model=module, rf_model=module, optimizer_class=kind, optimizer_opts=options)
    given = list(given) if isinstance(given, Iterable) else []
    if not given or not all(isinstance(group, Mapping) and "params" in group for group in given):
        raise UserError("it must return a list of dicts, each with 'params'.")
    free = {id(each.parameter): each for each in module_parameters(module)}
    groups = []
    for own in map(dict, given):
        members, factor = own.pop("params"), own.pop("learning_rate_multiplier", 1.0)
        if not (isinstance(factor, numbers.Real) and float(factor) >= 0):
            raise UserError(f"expected a number from 0 up as 'learning_rate_multiplier', got {factor!r:.60}.")
        taken = []
        for member in [members] if isinstance(members, rf.Tensor) else members:
            if id(member) not in free:
                raise UserError(f"{member!r:.80} is no parameter of the model, or is in two groups.")
            taken.append(free.pop(id(member)))
        groups.append(ParameterGroup(torch_optimizer({"class": name} | options | own, rate), taken, float(factor)))
    return groups
