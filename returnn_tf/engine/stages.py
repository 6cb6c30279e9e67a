"""Which layer dict each epoch has, by `network`, `pretrain` or `get_network`, and which settings go with it."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import unknown
from returnn_tf.base.log import log
from returnn_tf.base.settings import Settings
from returnn_tf.engine.checkpoints.files import Checkpoint, newest_checkpoint, stated_num_epochs
from returnn_tf.engine.pretraining import COPY_MODES, Pretrain
from returnn_tf.tensor import Dim

__all__ = ["Stage", "Stages", "config_layers", "epoch_of_checkpoint", "final_epoch"]

_UNSET = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """The network of one epoch. `copy_mode` and `keeps_outputs` say how it takes over an earlier one's parameters."""

    layers: Mapping[str, Any]
    is_pretraining: bool = False
    copy_mode: str | None = None
    keeps_outputs: bool = True

    @property
    def settings(self) -> dict[str, Any]:
        """The config keys that it overrides. The learning rate is not among them."""
        return {key: value for key, value in self.layers.get("#config", {}).items() if key != "learning_rate"}

    def has_network_of(self, other: Stage) -> bool:
        return _same(self.layers, other.layers)

    def has_settings_of(self, other: Stage) -> bool:
        return _same(self.settings, other.settings)


class Stages:
    """`stages[epoch]` only looks; `enter` also puts that epoch's "#config" into the config."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._get_network = config.settings.get_network
        self._replaced: dict[str, Any] = {}
        self._last: tuple[int, Stage] | None = None
        self._pretrain = None
        if config.settings.pretrain:
            self._pretrain = Pretrain.from_config(config, dict(config_layers(config, "network")))
        self.num_pretrain_epochs = self._pretrain.num_epochs if self._pretrain else 0

    def __getitem__(self, epoch: int) -> Stage:
        if not self._last or self._last[0] != epoch:
            self._last = epoch, self._stage(epoch)
        return self._last[1]

    def enter(self, epoch: int) -> Stage:
        values = self._config.typed_dict
        for key, value in self._replaced.items():
            if value is _UNSET:
                values.pop(key, None)
            else:
                values[key] = value
        stage = self[epoch]
        self._replaced = {key: values.get(key, _UNSET) for key in stage.settings}
        if new := [key for key in stage.settings if key not in values]:
            log.warning("'#config' of epoch %d sets keys that the config lacks: %s.", epoch, ", ".join(new))
        values.update(stage.settings)
        return stage

    def learning_rate(self, epoch: int) -> float | None:
        """The rate that the stage demands, if it does not leave that to the learning-rate control."""
        config, last = self._config, self.num_pretrain_epochs
        if (rate := self[epoch].layers.get("#config", {}).get("learning_rate")) is not None:
            return float(rate)
        if not last or epoch > last + 1 or config.settings.use_learning_rate_control_always:
            return None
        rate = config.settings.learning_rate
        pretraining_rate = config.settings.pretrain_learning_rate
        return pretraining_rate if epoch <= last and pretraining_rate is not None else rate

    def _stage(self, epoch: int) -> Stage:
        pretrain = self._pretrain
        if pretrain and epoch <= pretrain.num_epochs:
            stage = Stage(pretrain.network(epoch), True, pretrain.copy_param_mode, pretrain.copy_output_layer)
        elif self._get_network:
            stage = Stage(_checked(self._get_network(epoch=epoch), f"get_network(epoch={epoch})"))
        else:
            given = pretrain.network(epoch) if pretrain else self._config.settings.network
            stage = Stage(given if isinstance(given, Mapping) else {})
        mode = stage.layers.get("#copy_param_mode", stage.copy_mode)
        if mode not in COPY_MODES:
            raise unknown("'#copy_param_mode'", mode, filter(None, COPY_MODES))
        return dataclasses.replace(stage, copy_mode=mode)


def final_epoch(config: Config) -> int:
    """The epoch whose network the finished model has, for commands that build it without loading a checkpoint.

    Where `num_epochs` does not say, the checkpoint that the other tasks would load does, and else training's default.
    """
    if last := stated_num_epochs(config):
        return last
    newest = newest_checkpoint(config)
    known = Checkpoint.at(config.settings.load or "").epoch_through_links or max(config.settings.load_epoch, 0)
    if epoch := known or (newest and newest.epoch):
        return epoch
    if last == 0 and config.settings.get_network:
        raise UserError("training has no last epoch, so it is open which network is meant.", "Give --epoch.")
    return Settings.num_epochs.default


def epoch_of_checkpoint(config: Config, checkpoint: Checkpoint | None) -> int:
    """The epoch whose network `checkpoint` is for. One that has no epoch in its name is taken for the last one's."""
    if checkpoint and not config.settings.has_net_dict_rules:
        stated = max(config.settings.load_epoch, 0)
        return stated or checkpoint.epoch_through_links or checkpoint.stored_epoch() or 1
    if not checkpoint or checkpoint.epoch is not None:
        return (checkpoint and checkpoint.epoch) or 1
    if not (config.settings.get_network or config.settings.pretrain):
        return 1
    stated = max(config.settings.load_epoch, config.settings.epoch, 0)
    return checkpoint.epoch_through_links or stated or max(final_epoch(config), Stages(config).num_pretrain_epochs + 1)


def config_layers(config: Config, key: str) -> Mapping[str, Any]:
    return _checked(config.settings[key], f"config key {key!r}")


def _checked(layers: object, where: str) -> Mapping[str, Any]:
    if not isinstance(layers, Mapping) or not layers:
        hint = "For example: network = {'output': {'class': 'softmax', 'from': 'data', 'loss': 'ce'}}"
        raise UserError(f"expected a dict of layers, got {layers!r:.60}.", hint, where)
    return layers


def _same(a: Any, b: Any) -> bool:
    """Whether two parts of a network mean the same. `get_network` makes its dims and functions anew in each call."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, Dim):
        return (a.name, a.size) == (b.name, b.size)
    if isinstance(a, types.FunctionType):
        return a.__code__ is b.__code__ and _same(_bound_values(a), _bound_values(b))
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def _bound_values(function: types.FunctionType) -> list[Any]:
    """Local functions stand as their code, since they may refer to each other in a circle."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__defaults__, function.__kwdefaults__, *(getattr(value, "__code__", value) for value in cells)]
