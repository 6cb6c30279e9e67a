"""A PyTorch optimizer's state for each parameter, and its layout in a `.opt.pt` file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base import Config
from returnn_tf.base.log import log
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.checkpoints.formats import OPTIMIZER_PT, Damaged, torch_file
from returnn_tf.engine.checkpoints.torch_archive import Archive
from returnn_tf.engine.checkpoints.torch_pickle import TensorView
from returnn_tf.engine.module_layout import ModuleParameter, module_parameters
from returnn_tf.engine.optim.parameter_groups import ParameterGroup, parameter_groups
from returnn_tf.engine.optim.torch_optimizers import SGD
from returnn_tf.network import VariableStore
from returnn_tf.network.initializers import parse_initializer

__all__ = ["TorchState"]

_OURS = "returnn_tf"
"""The file's key for what PyTorch does not save: the loss scale, and gradients that wait for their update."""


class _Misfit(Exception):
    """The file is for another model or optimizer."""


class TorchState:
    """`groups` has each parameter's rule, by the name of its variable. `counts` has how often each was updated."""

    def __init__(self, config: Config, module: rf.Module, store: VariableStore) -> None:
        self._store = store
        self._groups = parameter_groups(config, module)
        self.optimizer = self._groups[0].optimizer
        grouped = {each.variable for group in self._groups for each in group.parameters}
        # These are not updated, but their gradients count in the norm that is clipped.
        rest = [x for x in module_parameters(module) if not (x.variable in grouped or x.parameter.auxiliary)]
        groups = [*self._groups, ParameterGroup(SGD(), rest, rate_factor=0.0)]
        self.parameters = {each.variable: each for group in groups for each in group.parameters}
        self.groups = {each.variable: group for group in groups for each in group.parameters}
        self.positions = {name: position for position, name in enumerate(self.parameters)}
        self.counts = tf.Variable(tf.zeros([len(self.parameters)], tf.float64), trainable=False)

    def slots(self, name: str) -> dict[str, tf.Variable]:
        """The state of the parameter whose variable is `name`. It is made when it is first asked for."""
        shape = self.parameters[name].shape
        return {
            kind: self._store.get(f"{kind}/{name}", shape, parse_initializer(value), False)
            for kind, value in self.groups[name].optimizer.slots.items()
        }

    def to_save(self, rate: float, extras: Mapping[str, tf.Variable]) -> dict[str, Any]:
        """The content of the file, from which RETURNN's PyTorch engine can go on too."""
        state = {}
        for name, count in zip(self.parameters, self.counts.numpy(), strict=True):
            if self.parameters[name].parameter.is_trained and (slots := self.slots(name)):
                scalars = self.groups[name].optimizer.scalar_state(round(count))
                state[self.positions[name]] = {key: np.array(x, "float32") for key, x in scalars.items()} | slots
        groups = [
            optimizer.group_options()
            | {"lr": rate * factor, "params": [self.positions[each.variable] for each in members]}
            for optimizer, members, factor in self._groups
        ]
        return {
            "optimizer": {"state": state, "param_groups": groups},
            "optimizer_class_name": type(self.optimizer).__name__,
            "param_names": [each.paths[0] for each in self.parameters.values()],
            "effective_learning_rate": rate,
            _OURS: {"counts": self.counts, **extras},
        }

    def restore(self, checkpoint: Checkpoint, extras: Mapping[str, tf.Variable]) -> None:
        """Go on from the file beside `checkpoint`. If that is missing, damaged or does not fit, say so."""
        path = checkpoint.prefix + OPTIMIZER_PT
        if not os.path.exists(path):
            log.warning("%s has no optimizer state, so the optimizer starts afresh.", checkpoint.name)
            return
        try:
            with torch_file(path) as archive:
                if archive.content.get("step", step := checkpoint.step()) != step:
                    raise _Misfit("it is of another step")
                values = self._values_in(archive, extras)
                self._compare_options(archive.content, path)
        except (Damaged, _Misfit) as error:
            cause = error.message.rstrip(".") if isinstance(error, Damaged) else error
            log.warning("cannot use %r: %s. The parameters are kept, and the optimizer starts afresh.", path, cause)
            return
        for variable, value in values:
            variable.assign(value.astype(variable.dtype.as_numpy_dtype))

    def _values_in(self, archive: Archive, extras: Mapping[str, tf.Variable]) -> list[tuple[tf.Variable, np.ndarray]]:
        """All is read before anything is assigned, so that damage leaves no half of a state."""
        saved, counts, values = self._by_parameter(archive.content), np.zeros(len(self.parameters)), []
        for name, entry in saved.items():
            for kind, slot in self.slots(name).items():
                if not _fits(entry.get(kind), slot):
                    raise _Misfit(f"it has no fitting {kind!r} for {self.parameters[name].paths[0]!r}")
                values.append((slot, archive.array(entry[kind])))
            count = entry.get("step", 1)
            count = archive.array(count).sum() if isinstance(count, TensorView) else count
            if not (isinstance(count, int | float | np.number) and 0 <= count < 2**53):
                raise _Misfit("its 'step' is no count")
            counts[self.positions[name]] = count
        values.append((self.counts, counts))
        ours = _dict(archive.content.get(_OURS))
        if archive.content.get("param_names") == [each.paths[0] for each in self.parameters.values()]:
            extras = {"counts": self.counts, **extras}  # PyTorch's are in float32, and SGD has none.
        return values + [(x, archive.array(ours[key])) for key, x in extras.items() if _fits(ours.get(key), x)]

    def _by_parameter(self, content: dict[Any, Any]) -> dict[str, dict[Any, Any]]:
        """The file's state of each trained parameter that has some."""
        kind, own = content.get("optimizer_class_name"), type(self.optimizer).__name__
        if isinstance(kind, str) and kind.removesuffix("W") != own.removesuffix("W"):
            raise _Misfit(f"it is of the optimizer {kind:.40}")
        state = _dict(_dict(content.get("optimizer", content)).get("state"))
        paths = content.get("param_names") or [each.paths[0] for each in self.parameters.values()]
        if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
            raise _Misfit("its 'param_names' are no names")
        positions, found = {path: position for position, path in enumerate(paths)}, {}
        for name, each in self.parameters.items():
            has_state = each.parameter.is_trained and self.groups[name].optimizer.slots
            if has_state and (entry := _dict(state.get(_position(each, positions)))):
                found[name] = entry
        if self.optimizer.slots and not found:
            raise _Misfit("it has no state for any parameter")
        return found

    def _compare_options(self, content: dict[Any, Any], path: str) -> None:
        """PyTorch would go on with the file's options, whatever the config says by now."""
        groups = _dict(content.get("optimizer", content)).get("param_groups")
        saved = _dict(groups[0]) if isinstance(groups, list) and groups else {}
        options = dataclasses.asdict(self.optimizer)
        if changed := [key for key, value in options.items() if _differs(saved.get(key, value), value)]:
            log.warning("the config's %s of the optimizer replace those in %r.", ", ".join(changed), path)


def _differs(saved: Any, value: Any) -> bool:
    return (tuple(saved) if isinstance(saved, list) else saved) != value


def _position(parameter: ModuleParameter, positions: Mapping[str, int]) -> int:
    for path in parameter.paths:
        if path in positions:
            return positions[path]
    raise _Misfit(f"it lacks the parameter {parameter.paths[0]!r}")


def _dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _fits(view: Any, variable: tf.Variable) -> bool:
    return isinstance(view, TensorView) and view.shape == tuple(variable.shape)
