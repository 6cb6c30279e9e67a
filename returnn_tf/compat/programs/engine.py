"""`returnn.tf.engine` and `returnn.engine.base`, as far as a script needs them to train."""

from __future__ import annotations

from typing import NoReturn

from returnn_tf.base import Config
from returnn_tf.base.log import log as logger
from returnn_tf.compat.config import ShellConfig
from returnn_tf.compat.modules.config import get_global_config
from returnn_tf.compat.modules.log import log
from returnn_tf.datasets import Dataset

__all__ = ["Engine", "EngineBase"]


class EngineBase:
    @staticmethod
    def config_get_final_epoch(config: Config) -> int:
        return config.settings.num_epochs


class Engine(EngineBase):
    """Trains as the command does, on datasets that the script has made."""

    def __init__(self, config: Config | None = None) -> None:
        self.config = config or get_global_config(auto_create=True) or ShellConfig()
        self._datasets: dict[str, Dataset] = {}

    def init_train_from_config(
        self,
        config: Config | None = None,
        train_data: Dataset | None = None,
        dev_data: Dataset | None = None,
        eval_data: Dataset | None = None,
    ) -> None:
        self.config = config or self.config
        given = {"train": train_data, "dev": dev_data, "eval": eval_data}
        self._datasets = {key: dataset for key, dataset in given.items() if dataset is not None}

    def train(self) -> None:
        from returnn_tf.engine import run_training

        if not logger.handlers:
            log.init_by_config(self.config)
        with self.config.as_global(), self.config.temporarily(task="train", **self._datasets):
            run_training(self.config)

    def finalize(self) -> None:
        """Close the datasets' files and workers."""
        for dataset in self._datasets.values():
            dataset.finish_epoch(free_resources=True)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"returnn_tf's Engine only trains, and has no {name!r}. Use returnn_tf.load for the rest.")
