"""Choose each epoch's learning rate: from the file, from `learning_rates`, or by the course of the scores."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Mapping

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, suggest
from returnn_tf.base.log import log
from returnn_tf.base.registry import Registry
from returnn_tf.engine.optim.learning_rate_file import EpochData, History, RateSource

__all__ = ["LearningRateControl"]

_Change = Callable[[float], float]


class LearningRateControl:
    """Gives each epoch its rate, and keeps rates and scores in `history`."""

    def __init__(self, config: Config) -> None:
        self.history = History(config.settings.learning_rate_file)
        self._initial = config.settings.learning_rate
        self._minimum = config.settings.min_learning_rate
        self._hold = config.settings.learning_rate_control_min_num_epochs_per_new_lr
        self._measures = config.settings.learning_rate_control_error_measure
        self._decay, self._growth = _change(config, "decay"), _change(config, "growth")
        self._divide_by_old = config.settings.newbob_relative_error_div_by_old
        self._divide_by_rate = config.settings.learning_rate_control_relative_error_relative_lr
        with located("config key 'learning_rate_control'"):
            self._rule = _RULES[config.settings.learning_rate_control](config)
        self._planned = _planned_rates(config)

    @property
    def reads_scores(self) -> bool:
        return self._rule is not None

    def rate(self, epoch: int) -> float:
        if epoch not in self.history:
            self._choose(epoch, self._planned[epoch] if epoch in self._planned else self._next_rate(epoch))
        return self.history[epoch].learning_rate

    def set_rate(self, epoch: int, rate: float) -> None:
        """Overrule the file and the config."""
        self._choose(epoch, rate)

    def begin_training(self, epoch: int) -> float:
        """The rate to train `epoch` with. Its entry then says whether the file or the config gave that."""
        rate, data = self.rate(epoch), self.history[epoch]
        if data.rate_source == RateSource.ASSUMED:
            data.rate_source = RateSource.CONFIG
        elif data.rate_source is None and not data.scores:
            data.rate_source = RateSource.FILE
        return rate

    def record(self, epoch: int, scores: Mapping[str, float]) -> None:
        """Add scores to an epoch, and write the file."""
        self.rate(epoch)
        self.history[epoch].scores.update(scores)
        self.history.save()

    def deciding_score(self, epoch: int) -> tuple[str, float] | None:
        """The name and the value of the score that the control goes by, if the epoch has any."""
        scores = self.history[epoch].scores if epoch in self.history else {}
        return (key := self._measure(scores), scores[key]) if scores else None

    def check_measure(self, epoch: int) -> None:
        """Warn if the score that the config wants to go by is not among this epoch's."""
        scores = self.history[epoch].scores
        if not (self.reads_scores and self._measures and scores):
            return
        key, wanted = self._measure(scores), self._measures[0]
        if key not in self._measures and key.removesuffix("_output") not in self._measures:
            log.warning("there is no score %r; the learning rate follows %r. %s", wanted, key, suggest(wanted, scores))

    def report_overruled(self, first_epoch: int) -> None:
        """Say so if the file has other rates than the config for epochs that are still to come."""
        wanted = {1: self._initial, **self._planned}
        to_come = [epoch for epoch in sorted(wanted) if epoch >= first_epoch and epoch in self.history]
        if overruled := [epoch for epoch in to_come if not math.isclose(self.rate(epoch), wanted[epoch])]:
            message = "%r overrules the config's learning rate from epoch %d. Delete its entries to change that."
            log.warning(message, self.history.path, overruled[0])

    def _choose(self, epoch: int, rate: float) -> None:
        data = self.history.setdefault(epoch, EpochData(rate))
        data.learning_rate, data.rate_source = float(rate), RateSource.ASSUMED

    def _next_rate(self, epoch: int) -> float:
        earlier = sorted(past for past in {*self.history, *self._planned} if past < epoch)
        if not earlier:
            return self._initial
        for past in earlier:
            self.rate(past)
        rate, rule = self.rate(earlier[-1]), self._rule
        recent = [self.rate(past) for past in earlier[-self._hold :]]
        is_held = self._hold > 1 and recent != [rate] * self._hold
        if rule is None or is_held or (epoch - 1) % rule.interval:
            return rate
        pairs = itertools.pairwise(earlier[-rule.num_pairs - 1 :])
        changes = [self._score_change(self.history[old], self.history[new], rule.relative) for old, new in pairs]
        if not changes or None in changes:
            return rate
        change = statistics.mean(change for change in changes if change is not None)
        if change > rule.decay_above:
            return max(self._decay(rate), self._minimum)
        return self._growth(rate) if change < rule.grow_below else rate

    def _score_change(self, old: EpochData, new: EpochData, relative: bool) -> float | None:
        if not old.scores or not new.scores or (key := self._measure(new.scores)) != self._measure(old.scores):
            return None
        if math.inf in (new.scores[key], old.scores[key]):  # That of a dataset of which nothing could be scored.
            return math.inf if new.scores[key] == math.inf else -1.0
        change = new.scores[key] - old.scores[key]
        if not relative or not change:
            return change
        divisor = abs((old if self._divide_by_old else new).scores[key])
        if self._divide_by_rate and new.learning_rate > 0 and self._initial > 0:
            divisor *= new.learning_rate / self._initial
        return change / divisor if divisor else math.copysign(math.inf, change)

    def _measure(self, scores: Mapping[str, float]) -> str:
        """The key of the score to go by."""
        asked = [name + suffix for name in self._measures for suffix in ("", "_output")]
        keys = sorted(scores)
        prefixes = ["dev_score_output/output_", "dev_score_output/", "dev_"]
        by_prefix = [key for prefix in prefixes for key in keys if key.startswith(prefix)]
        usual = ["dev_score", "dev_score_output", "dev_score_output/output"]
        ranked = [*asked, *usual, *by_prefix, "train_score", "train_score_output", *keys]
        return next(key for key in ranked if key in scores)


class _Newbob:
    """Every `interval` epochs, judge the mean change of the score over the last `num_pairs` pairs of epochs."""

    def __init__(self, config: Config, *, relative: bool = True, multi: bool = False) -> None:
        settings, self.relative = config.settings, relative
        self.decay_above = settings.newbob_relative_error_threshold if relative else settings.newbob_error_threshold
        self.num_pairs, self.interval, self.grow_below = 1, 1, math.inf
        if multi:
            self.num_pairs = config.settings.newbob_multi_num_epochs
            interval, threshold = settings.newbob_multi_update_interval, settings.newbob_relative_error_grow_threshold
            self.interval = self.num_pairs if interval is None else interval
            self.grow_below = self.decay_above if threshold is None else threshold
            if min(self.num_pairs, self.interval) < 1:
                raise UserError("newbob_multi_num_epochs and newbob_multi_update_interval must be 1 or more.")


_RULES = Registry[Callable[[Config], _Newbob | None]](
    "learning-rate control",
    {
        "constant": lambda config: None,
        **dict.fromkeys(["newbob", "newbob_rel", "newbob_relative"], _Newbob),
        "newbob_abs": lambda config: _Newbob(config, relative=False),
        "newbob_multi_epoch": lambda config: _Newbob(config, multi=True),
    },
)


def _change(config: Config, kind: str) -> _Change:
    """The decay or the growth, which a config gives as a factor or as a function of the rate."""
    key = f"learning_rate_{kind}" if f"learning_rate_{kind}" in config.settings else f"newbob_learning_rate_{kind}"
    if callable(value := config.settings[key]):
        return value
    factor = 1.0 if value is None else config.float(key, value)
    return lambda rate: rate * factor


def _planned_rates(config: Config) -> dict[int, float]:
    rates = config.settings.learning_rates
    try:
        pairs = rates.items() if isinstance(rates, Mapping) else enumerate(() if rates is None else rates, start=1)
        return {int(epoch): float(rate) for epoch, rate in pairs}
    except (TypeError, ValueError) as error:
        expected = "expected a list of numbers, or a dict of epoch to number"
        raise UserError(f"{expected}, got {rates!r:.60}.", where="config key 'learning_rates'") from error
