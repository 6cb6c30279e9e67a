"""The updater for each value of the config key `backend`."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base import Config
from returnn_tf.engine.module_layout import module_parameters
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.engine.optim.torch_updater import TorchUpdater
from returnn_tf.engine.optim.updater import BaseUpdater, Updater
from returnn_tf.engine.optim.weight_decay import DECAY_OPTIONS, decayed_parameters
from returnn_tf.network.graph import Node
from returnn_tf.tensor import RunContext

__all__ = ["updater_for"]


def updater_for(config: Config, module: rf.Module | None) -> BaseUpdater:
    """`module` is the model, if that is written in rf."""
    if config.settings.has_net_dict_rules or module is None:
        return Updater(config)
    if config.settings.backend == "torch":
        return TorchUpdater(config, module)
    return _TensorFlowUpdater(config, module)


class _TensorFlowUpdater(Updater):
    """For `backend = "tensorflow"`: "adamw" is Adam, after which the weights decay, but for biases and a blacklist."""

    def __init__(self, config: Config, module: rf.Module) -> None:
        options, self._decay, self._decayed = config.settings.optimizer, 0.0, set[str]()
        options = {"class": options} if isinstance(options, str) else options
        if isinstance(options, Mapping) and str(options.get("class")).lower() == "adamw":
            self._decay = Config(options).float("weight_decay", 0.0)
            self._decayed = {each.variable for each in decayed_parameters(module_parameters(module), options)}
            rest = {key: value for key, value in options.items() if key not in ("weight_decay", *DECAY_OPTIONS)}
            options = rest | {"class": "adam"}
        super().__init__(config.copy(optimizer=options, dynamic_learning_rate=None))

    def apply(
        self,
        run: RunContext,
        params: Mapping[str, tf.Variable],
        gradients: Mapping[str, Gradient],
        owners: Mapping[str, Node] | None = None,
        only_if: tf.Tensor | None = None,
    ) -> None:
        super().apply(run, params, gradients, owners, only_if)
        if self._decay:
            kept = 1 - self._rate * self._decay
            for name in sorted(self._decayed & params.keys()):
                params[name].assign(kept * params[name], read_value=False)
