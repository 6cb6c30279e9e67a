"""`use_last_best_model`: go back to an earlier epoch's parameters if that had the better score."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.engine.optim.learning_rate import LearningRateControl

__all__ = ["LastBestModel"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LastBestModel:
    """docs/guide/training.md explains the fields."""

    modulo: int = 1
    first_epoch: int | None = None
    only_last_epochs: int | None = None
    filter_score: float = math.inf
    only_last_n: int = -1
    min_score_dist: float = 0.0

    @classmethod
    def from_config(cls, config: Config) -> LastBestModel | None:
        if not (value := config.settings.use_last_best_model):
            return None
        options = {key: x for key, x in value.items() if x is not None} if isinstance(value, Mapping) else {}
        with located("config key 'use_last_best_model'"):
            check_options(options, keyword_options(cls))
            for key, number in options.items():
                is_score = key in ("filter_score", "min_score_dist")
                if not isinstance(number, numbers.Real if is_score else int) or (key == "modulo" and number < 1):
                    raise UserError(f"{number!r:.60} is no fitting number for {key!r}.")
            return cls(**options)

    def better_epoch(self, control: LearningRateControl, epoch: int, num_pretrain_epochs: int) -> int | None:
        """The epoch that `epoch` should start from, if that is not the one before it."""
        first = max(num_pretrain_epochs, 1) if self.first_epoch is None else self.first_epoch
        first = max(first, epoch - self.only_last_epochs) if self.only_last_epochs else first
        measured = {past: score for past in range(first, epoch) if (score := control.deciding_score(past))}
        if not measured or epoch <= num_pretrain_epochs:
            return None
        key, latest = measured[max(measured)]
        has_failed = epoch - 1 in measured and latest > self.filter_score
        if epoch % self.modulo and not has_failed:
            return None
        candidates = [(x, past) for past, (name, x) in measured.items() if name == key and x <= self.filter_score]
        candidates = candidates[-self.only_last_n :] if self.only_last_n >= 1 else candidates
        better = [(score, past) for score, past in candidates if score + self.min_score_dist < latest]
        return min(better)[1] if better else None
