"""The sample rate of a model: training records it in each checkpoint, and all audio is converted to it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.datasets import Dataset
from returnn_tf.datasets.core.from_config import config_dataset
from returnn_tf.datasets.core.sample_rates import RateChoice, Rates
from returnn_tf.engine.checkpoints.files import Checkpoint, checkpoint_to_load, newest_checkpoint
from returnn_tf.frontend.module import Module

__all__ = ["RECORD", "ModelRates", "common_record", "impose_rate_of_config"]

RECORD = "returnn_tf/sample_rates"
"""The name of an array beside the parameters. So it goes wherever a checkpoint is copied or linked."""

_TRAINING_SET = "the training set"


class ModelRates:
    """Finds the rate of the model in `checkpoint`, and holds datasets to it.

    That is the rate recorded there and in preloaded checkpoints, or without a record the rate of the training set.
    A new training may depart from what it preloads or imports, by stating a `sample_rate` in its datasets.
    The config key of that name states the rate of the model itself, and holds for all datasets. So does the rate of a
    pretrained module.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint | None) -> None:
        self._config = config
        self._records: dict[Checkpoint, Rates] = {}
        self._pretrained = Rates()
        self._training_set: RateChoice | None = None
        self._is_new_training = False
        self._announced: set[str] = set()
        self.add([checkpoint] if checkpoint else [])

    def add(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Take note of checkpoints that parameters come from."""
        self._records |= {each: _recorded(each) for each in checkpoints if each not in self._records}

    def add_pretrained(self, model: Module | None) -> None:
        """Take note of the `sample_rate` of each module in `model` that has pretrained weights."""
        hearing = [each for each in model.modules() if "sample_rate" in vars(each)] if model is not None else []
        pretrained = [each for each in hearing if any(param.is_pretrained for param in each.parameters())]
        self._pretrained = Rates(frozenset(vars(each)["sample_rate"] for each in pretrained), "the pretrained model")

    def train_on(self, dataset: Dataset, *, resumes: bool) -> None:
        """The first training set with audio counts. Pretraining may bring others."""
        if not (self._training_set and self._training_set.corpora()):
            self._training_set, self._is_new_training = dataset.rate_choice, not resumes

    def impose(self, dataset: Dataset) -> None:
        """From now on `dataset` converts its audio to the model's rate. One that states another is an error."""
        dataset.rate_choice.imposed = self.rates
        with located(f"dataset {dataset.name!r}"):
            rates = {corpus.rate() for corpus in dataset.rate_choice.corpora()}
        if any(rates) and dataset.name not in self._announced:
            self._announced.add(dataset.name)
            chosen = Rates(frozenset(filter(None, rates)))
            origin = model_rates.origin if (model_rates := self.rates()) else "its own audio"
            log.info("the dataset %r is read at %s, the sample rate of %s.", dataset.name, chosen, origin)

    def record(self) -> dict[str, np.ndarray]:
        """What to save beside the parameters. It is empty for a model that has heard no audio."""
        return _record(self.rates())

    def rates(self) -> Rates:
        """Those of the model. There are none if nothing tells them."""
        training_set, records = self._training_set, [each for each in self._records.values() if each]
        if (rate := self._config.settings.sample_rate) is not None:
            return _configured(rate, filter(None, [self._pretrained, *([] if self._is_new_training else records)]))
        if self._pretrained:
            return self._pretrained
        if training_set and self._is_new_training and (stated := training_set.stated_rates(_TRAINING_SET)):
            return stated
        if records:
            hertz = frozenset(rate for each in records for rate in each.hertz)
            return Rates(hertz, " with ".join(each.origin for each in records))
        return training_set.own_rates(_TRAINING_SET) if training_set else self._of_configured_training_set

    @cached_property
    def _of_configured_training_set(self) -> Rates:
        """For checkpoints without a record. A model may be used on a machine that lacks its training set."""
        if not self._config.settings.train:
            return Rates()
        try:
            dataset = config_dataset(self._config, "train")
            rates = dataset.rate_choice.own_rates(_TRAINING_SET)
        except UserError as error:
            log.info("no checkpoint records a sample rate, and the dataset 'train' cannot tell: %s", error.message)
            return Rates()
        dataset.finish_epoch(free_resources=True)
        return rates


def impose_rate_of_config(config: Config, dataset: Dataset) -> None:
    """For tools that read a config's dataset without building its model, which may not have been trained yet."""
    try:
        checkpoint = checkpoint_to_load(config)
    except UserError:
        checkpoint = None
    ModelRates(config, checkpoint or newest_checkpoint(config)).impose(dataset)


def common_record(checkpoints: Iterable[Checkpoint]) -> dict[str, np.ndarray]:
    """The record for an average of `checkpoints`. Those that have one must agree."""
    first, *others = [*filter(None, map(_recorded, checkpoints))] or [Rates()]
    for other in others:
        if other.hertz != first.hertz:
            raise UserError(f"{first.origin} was trained on audio at {first}, but {other.origin} at {other}.")
    return _record(first)


def _configured(rate: int, records: Iterable[Rates]) -> Rates:
    where = "config key 'sample_rate'"
    if rate < 1:
        raise UserError(f"expected a rate in hertz, got {rate}.", where=where)
    for recorded in records:
        if rate not in recorded.hertz:
            raise UserError(f"it is {rate}, but {recorded.origin} was trained on audio at {recorded}.", where=where)
    return Rates(frozenset([rate]), f"the {where}")


def _recorded(checkpoint: Checkpoint) -> Rates:
    with checkpoint.arrays() as stored:
        hertz = np.ravel(stored.get(RECORD, []))
    return Rates(frozenset(map(round, hertz.tolist())), f"the checkpoint {checkpoint.prefix!r}")


def _record(rates: Rates) -> dict[str, np.ndarray]:
    return {RECORD: np.array(sorted(rates.hertz), np.int64)} if rates else {}
