"""`cleanup_old_models`: delete the checkpoints that are neither recent, nor good, nor milestones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.optim.learning_rate_file import History, RateSource

__all__ = ["Cleanup"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cleanup:
    """Keeps the last epochs, the best by each score, and those in `keep` (by default ever sparser milestones)."""

    keep_last_n: int = 2
    keep_best_n: int = 4
    keep: Collection[int] | None = None

    @classmethod
    def from_config(cls, config: Config) -> Cleanup | None:
        if not (value := config.settings.cleanup_old_models):
            return None
        options = value if isinstance(value, Mapping) else {}
        with located("config key 'cleanup_old_models'"):
            check_options(options, keyword_options(cls))
            cleanup = cls(**options)
            if cleanup.keep_last_n < 1 or cleanup.keep_best_n < 0:
                raise UserError("keep_last_n must be 1 or more, and keep_best_n 0 or more.")
        return cleanup

    def __call__(
        self, checkpoints: Mapping[int, Checkpoint], history: History, is_loaded: Callable[[Checkpoint], bool]
    ) -> None:
        """`is_loaded` says whether the config reads a checkpoint, which then stays."""
        for epoch in self.epochs_to_delete(sorted(checkpoints), history):
            if not is_loaded(checkpoints[epoch]):
                log.info("deleting %s", checkpoints[epoch].prefix)
                checkpoints[epoch].delete()

    def epochs_to_delete(self, epochs: Sequence[int], history: History) -> list[int]:
        if len(epochs) <= max(self.keep_last_n, self.keep_best_n):
            return []
        scores = {epoch: history[epoch].scores for epoch in epochs if epoch in history and history[epoch].scores}
        kept = {*epochs[-self.keep_last_n :], *(_milestones(epochs[-1]) if self.keep is None else self.keep)}
        for key in set().union(*scores.values()):
            ranked = sorted(
                (row[key], epoch) for epoch, row in scores.items() if not math.isnan(row.get(key, math.nan))
            )
            if ranked and ranked[0][0] != ranked[-1][0]:
                kept.update(epoch for _, epoch in ranked[: self.keep_best_n])
        # An epoch whose scores are lost may be the best one, even if an evaluation has since added some.
        kept.update(epoch for epoch in scores if history[epoch].rate_source == RateSource.ASSUMED)
        return [epoch for epoch in scores if epoch not in kept]


def _milestones(last: int) -> set[int]:
    """Upstream's choice: the multiples of one number and the doublings of another, both growing with the run."""
    sparsest = 80 * 2 ** (last // 240).bit_length(), 20
    interval, first = (4, 5) if last <= 10 else (20, 5) if last <= 50 else (40, 10) if last <= 100 else sparsest
    return {*range(interval, last + 1, interval), *(first * 2**power for power in range(last.bit_length()))}
