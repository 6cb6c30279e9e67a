"""`task = "hyper_param_tuning"`: an evolutionary search for the values that a config leaves open."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets import Dataset
from returnn_tf.datasets.core.options import at_least
from returnn_tf.engine.data import train_source
from returnn_tf.engine.tasks.train import Training

__all__ = ["HyperParam", "Tuning"]

_SMALLEST = 1e-16  # stands for a lower bound of 0 on a logarithmic scale
_MUTATION = 0.1  # the standard deviation, as a share of a parameter's range

_Point = tuple[float, ...]
"""For each open parameter, a position from 0 to 1 in its range."""


class HyperParam:
    """Stands in a config for a value that is to be tuned.

    Args:
        dtype: float, int or bool, or a list of the values to choose from.
        bounds: For a number, the least and the greatest value.
        classes: Another way to give the list of values.
        log: Whether numbers are drawn on a logarithmic scale.
        default: The value that is tried first; by default the middle of the range.
    """

    def __init__(
        self,
        dtype: Any = None,
        bounds: Sequence[float] | None = None,
        classes: Sequence[Any] | None = None,
        log: bool = False,
        default: Any = None,
    ) -> None:
        kind = getattr(dtype, "__name__", dtype)
        self.classes = dtype if isinstance(dtype, list | tuple) else [False, True] if kind == "bool" else classes
        has_range = kind in ("float", "int") and bounds is not None and len(bounds) == 2 and bounds[0] < bounds[1]
        if not self.classes and not (has_range and bounds and (not log or bounds[0] >= 0)):
            raise UserError("a HyperParam needs a list of values, bool, or float or int with bounds [low, high].")
        self.bounds, self.is_whole, self.is_log, self.default = bounds or (0, 1), kind == "int", log, default

    def at(self, position: float) -> Any:
        """The value at a position from 0 to 1 in its range."""
        if self.classes:
            return self.classes[min(int(position * len(self.classes)), len(self.classes) - 1)]
        low, high = self._scaled(self.bounds[0]), self._scaled(self.bounds[1])
        value = low + position * (high - low)
        if self.is_log:
            value = math.exp(value) if position else self.bounds[0]
        return round(value) if self.is_whole else float(f"{value:.6g}")

    @property
    def first_position(self) -> float:
        if self.default is None:
            return 0.5
        if self.classes:
            return (list(self.classes).index(self.default) + 0.5) / len(self.classes)
        low, high = self._scaled(self.bounds[0]), self._scaled(self.bounds[1])
        return (self._scaled(self.default) - low) / (high - low)

    def _scaled(self, value: float) -> float:
        return math.log(max(value, _SMALLEST)) if self.is_log else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    num_tune_iterations: int
    num_individuals: int
    num_kill_individuals: int | None = None
    num_train_steps: int = 100  # counts sequences, whatever the name says
    num_best: int = 10
    # These concern only how RETURNN schedules the trials. Ours run one after the other.
    num_threads: int = 1
    dry_run_first_individual: bool = True


class Tuning:
    """Scores each setting by the training loss of one pass over the first sequences of `train`, and logs the best."""

    def __init__(self, config: Config) -> None:
        self._config, given = config, config.settings.hyper_param_tuning or {}
        with located("config key 'hyper_param_tuning'"):
            check_options(given, keyword_options(_Options))
            self._options = options = _Options(**given)
            for name in ("num_tune_iterations", "num_individuals", "num_train_steps", "num_best"):
                at_least(1, name, getattr(options, name))
        self._open = {key: value for key, value in config.typed_dict.items() if any(_places(value, key))}
        self._params: dict[HyperParam, str] = {}
        for param, place in itertools.chain(*(_places(value, key) for key, value in self._open.items())):
            self._params.setdefault(param, place)
        if not self._params:
            raise UserError("the config has no HyperParam to tune.", where="config key 'task'")
        self._costs: dict[_Point, float] = {}

    def run(self) -> None:
        options, rng = self._options, np.random.default_rng(self._config.settings.random_seed)
        first = tuple(param.first_position for param in self._params)
        with self._config.temporarily(**self._filled_in(first)):
            self._data = _first_sequences(train_source(self._config).dataset, options.num_train_steps)
        num_replaced = options.num_kill_individuals or options.num_individuals // 2
        population = [first, *map(tuple, rng.random((options.num_individuals - 1, len(first))))]
        for iteration in range(1, options.num_tune_iterations + 1):
            population.sort(key=self._cost)
            log.log(RESULT, "iteration %d: the best score is %.4f", iteration, self._cost(population[0]))
            parents = population[: max(len(population) - num_replaced, 1)]
            population = parents + [_child(parents, rng) for _ in population[len(parents) :]]
        for point in sorted(self._costs, key=self._cost)[: options.num_best]:
            log.log(RESULT, "score %.4f: %s", self._cost(point), self._described(point))

    def _cost(self, point: _Point) -> float:
        if point not in self._costs:
            try:
                cost = self._trial(point)
            except UserError as error:
                if not self._costs:
                    raise
                log.warning("%s failed: %s", self._described(point), error.message)
                cost = math.inf
            self._costs[point] = cost if math.isfinite(cost) else math.inf
            log.info("tried %s: score %.4f", self._described(point), cost)
        return self._costs[point]

    def _trial(self, point: _Point) -> float:
        unused = dict.fromkeys(["model", "learning_rate_file", "dev", "eval", "eval_datasets", "tf_log_dir"])
        keys = self._filled_in(point) | unused | {"task": "train", "train": self._data, "num_epochs": 1}
        level = log.level
        log.setLevel(logging.ERROR)
        try:
            with self._config.temporarily(**keys, stop_on_nonfinite_train_score=False):
                training = Training(self._config, handles_signals=False)
                training.run()
        finally:
            log.setLevel(level)
        scores = training.scores_of(1)
        return sum(score for name, score in scores.items() if name.startswith(("train_score", "train_loss")))

    def _values(self, point: _Point) -> dict[HyperParam, Any]:
        return {param: param.at(position) for param, position in zip(self._params, point, strict=True)}

    def _filled_in(self, point: _Point) -> dict[str, Any]:
        return _replaced(self._open, self._values(point).__getitem__)

    def _described(self, point: _Point) -> str:
        return ", ".join(f"{self._params[param]} = {value!r}" for param, value in self._values(point).items())


def _child(parents: Sequence[_Point], rng: np.random.Generator) -> _Point:
    """Each position from one of two parents, moved a little."""
    mother, father = np.array(parents)[rng.integers(len(parents), size=2)]
    mixed = np.where(rng.random(len(mother)) < 0.5, mother, father)
    return tuple(np.clip(mixed + rng.normal(0, _MUTATION, len(mixed)), 0, 1))


def _first_sequences(dataset: Dataset, count: int) -> dict[str, Any]:
    dataset.init_seq_order(epoch=1)
    sequences = itertools.islice(Dataset.sequences(dataset), count)
    data = [{key: np.array(value) for key, value in seq.features.items()} for seq in sequences]
    dataset.finish_epoch(free_resources=True)
    return {"class": "StaticDataset", "data": data, "output_dim": dataset.num_outputs, "seq_ordering": "default"}


def _places(value: Any, place: str) -> Iterator[tuple[HyperParam, str]]:
    if isinstance(value, HyperParam):
        yield value, place
    elif type(value) in (dict, list, tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _places(item, f"{place}[{key!r}]")


def _replaced(value: Any, choose: Callable[[HyperParam], Any]) -> Any:
    if type(value) is dict:
        return {key: _replaced(item, choose) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, choose) for item in value)
    return choose(value) if isinstance(value, HyperParam) else value
