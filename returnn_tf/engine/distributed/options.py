"""The config key `tf_distribute`, and Horovod's keys and `torch_distributed` in its terms."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Mapping
from typing import Any

from returnn_tf.base import Config, Settings, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.registry import check_options, keyword_options

__all__ = ["Options"]

_DATA_SPLITS = "batches", "sequences", "seeds"
_ALWAYS_ON = "sync_complete_frac", "sync_at_epoch_end"
_TORCH_OPTIONS = (
    *("reduce_type", "param_sync_step", "dataset_distribution", "sync", "class", "sync_optimizer_state"),
    *_ALWAYS_ON,
    *("backend", "options", "timeout_sec", "sync_on_cpu"),  # without effect
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """docs/guide/clusters.md explains the fields. Among the numbers, 0 means off or automatic."""

    devices: int = 0
    data: str = "batches"
    average_steps: int = 0
    average_seconds: float = 0
    mean_gradients: bool = False
    own_normalization: bool = False
    scale_learning_rate: bool = False
    port: int = 0
    join_timeout: float = 600
    timeout: float = 60
    key_folder: str | os.PathLike[str] = ""
    trusted_network: bool = False
    nccl: bool | None = None

    def __post_init__(self) -> None:
        if self.data not in _DATA_SPLITS:
            raise unknown("way to split the 'data'", self.data, _DATA_SPLITS)
        for name in ("devices", "average_steps", "port", "average_seconds", "join_timeout", "timeout"):
            value, is_time = getattr(self, name), name.endswith(("seconds", "timeout"))
            least = 1 if name.endswith("timeout") else 0
            if not (isinstance(value, numbers.Real if is_time else int) and float(value) >= least):
                raise UserError(
                    f"expected a {'' if is_time else 'whole '}number from {least} up for {name!r}, got {value!r}."
                )
        for name in ("mean_gradients", "own_normalization", "scale_learning_rate", "trusted_network", "nccl"):
            if (value := getattr(self, name)) not in (True, False, None):  # The text "False" would count as true.
                raise UserError(f"expected True or False for {name!r}, got {value!r}.")
        if not isinstance(self.key_folder, str | os.PathLike):
            raise UserError(f"expected a path for 'key_folder', got {self.key_folder!r}.")

    @property
    def averages_parameters(self) -> bool:
        return bool(self.average_steps or self.average_seconds)

    @classmethod
    def from_config(cls, config: Config) -> Options | None:
        """None if the config does not ask for more than one device."""
        implied = _from_torch(config) or (_from_horovod(config) if config.settings.use_horovod else None)
        given = config.settings.tf_distribute
        if not isinstance(given, Mapping):
            if not _is_switched_on(given) and not implied:
                return None
            given = {}
        with located("config key 'tf_distribute'"):
            check_options(given, keyword_options(cls))
            return cls(**{**(implied or {}), **given})


def _is_switched_on(given: object) -> bool:
    if (text := str(given).lower()) in ("true", "yes", "on", "1"):
        return True
    if text in ("none", "false", "no", "off", "0"):
        return False
    raise UserError(f"expected True, False or a dict of options, got {given!r}.", where="config key 'tf_distribute'")


def _from_torch(config: Config) -> dict[str, Any] | None:
    """Each worker has one device, and the gradient is the mean of what each would get alone."""
    if (given := config.settings.torch_distributed) is None:
        return None
    with located("config key 'torch_distributed'"):
        if not isinstance(given, Mapping):
            raise UserError(f"expected None or a dict of options, got {given!r:.60}.")
        for key in filter(given.get, ("sync", "class", "sync_optimizer_state")):
            raise UserError(f"the option {key!r} is not supported.")
        for key in (key for key in _ALWAYS_ON if given.get(key) not in (None, True)):
            raise UserError(f"the option {key!r} cannot be switched off.")
        check_options(given, {}, also=_TORCH_OPTIONS)
        splits = {"random_seed_offset": "seeds", "shard": "sequences"}
        if (split := given.get("dataset_distribution", "random_seed_offset")) not in splits:
            raise unknown("'dataset_distribution'", split, splits)
        if (kind := given.get("reduce_type") or "grad") not in (kinds := ("grad", "grad_explicit", "param")):
            raise unknown("'reduce_type'", kind, kinds)
        options = {"devices": 1, "data": splits[split], "own_normalization": True}
        if kind != "param":
            return options
        if not isinstance(updates := given.get("param_sync_step"), int) or updates < 1:
            raise UserError(f"expected a whole number from 1 up for 'param_sync_step', got {updates!r}.")
        if callable(config.settings.given(Settings.accum_grad_multiple_step)):
            raise UserError("the 'reduce_type' 'param' needs a fixed accum_grad_multiple_step.")
    return options | {"average_steps": updates * max(config.settings.accum_grad_multiple_step, 1)}


def _from_horovod(config: Config) -> dict[str, Any]:
    def choice(key: str, meanings: dict[str, Any]) -> Any:
        if (value := config.settings[key]) not in meanings:
            with located(f"config key {key!r}"):
                raise unknown("value", value, meanings)
        return meanings[value]

    options = {
        "devices": 1,
        "data": choice("horovod_dataset_distribution", {"shard": "batches", "random_seed_offset": "seeds"}),
        "mean_gradients": config.settings.horovod_avg_grad,
        "scale_learning_rate": config.settings.horovod_scale_lr,
    }
    if choice("horovod_reduce_type", {"grad": False, "param": True}):
        seconds = config.settings.horovod_param_sync_time_diff
        options |= (
            {"average_seconds": seconds}
            if seconds
            else {"average_steps": max(config.settings.horovod_param_sync_step, 1)}
        )
    return options
