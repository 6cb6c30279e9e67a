"""The learning-rate file: each epoch's rate and scores, in upstream's format."""

from __future__ import annotations

import copy
import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from returnn_tf.base import UserError
from returnn_tf.base.files import read_text
from returnn_tf.base.literals import parse_literal
from returnn_tf.base.outputs import reserved, write_text

__all__ = ["EpochData", "History", "RateSource"]

_META = ":meta:"
_LOCK_WAIT_SECONDS = 120


class RateSource(str, enum.Enum):
    """Where an epoch's rate came from."""

    CONFIG = "config"
    FILE = "file"
    ASSUMED = "assumed"
    """The epoch was only scored here, and the config's rate stands in for the one that it was trained with."""


@dataclasses.dataclass
class EpochData:
    """`scores` has keys such as "dev_score"; `meta` has facts that measure no quality, such as the time taken."""

    learning_rate: float
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def rate_source(self) -> str | None:
        """A value of `RateSource`, or None if the user or another program has written the entry."""
        return self.meta.get("learning_rate_source")

    @rate_source.setter
    def rate_source(self, source: str) -> None:
        self.meta["learning_rate_source"] = RateSource(source).value

    @property
    def is_rate_by_hand(self) -> bool:
        """For a trained epoch: whether the user wrote its rate into the file, before the training or after it."""
        # In the entries of RETURNN's PyTorch engine, the effective rate is that after `dynamic_learning_rate`.
        effective = None if "torch" in self.meta else self.meta.get("effective_learning_rate")
        used = self.meta.get("base_learning_rate", effective)
        is_edited = isinstance(used, numbers.Real) and not math.isclose(used, self.learning_rate, rel_tol=1e-6)
        return is_edited or self.rate_source == RateSource.FILE


class History(dict[int, EpochData]):
    """The data of each epoch, as read from `path` if that file exists. Without a path it lives in memory only.

    Others may write the file meanwhile: an evaluation beside the training, or the user. So what is saved is only what
    has changed here since the file was last read, and their changes are taken in.
    """

    def __init__(self, path: str | None = None) -> None:
        super().__init__()
        self.path, self.where = path, f"learning-rate file {path!r}"
        self.is_read_only = False
        self._stored: dict[int, EpochData] = {}
        self._stored_text = ""
        self._take_in_file()

    def save(self) -> None:
        with self.changing():
            pass

    @contextmanager
    def changing(self) -> Iterator[None]:
        """During the block this is up to date and no other job writes the file, and after it the file is written."""
        if not self.path or self.is_read_only:
            yield
            return
        with reserved(self.path, _LOCK_WAIT_SECONDS):
            self._take_in_file()
            yield
            write_text(self.path, text := self.text())
            self._stored, self._stored_text = _copied(self._to_store()), text

    def text(self) -> str:
        """The content of the file."""
        return "".join(["{\n", *(_format(epoch, data) for epoch, data in sorted(self._to_store().items())), "}\n"])

    def note_checkpoint(self, epoch: int, prefix: str) -> None:
        """Say which checkpoint the epoch's scores are of, so that a run of another model leaves them alone."""
        if self.path:
            place = os.path.join(os.path.realpath(os.path.dirname(prefix)), os.path.basename(prefix))
            self[epoch].meta["checkpoint"] = os.path.relpath(place, self._folder)

    def checkpoint_of(self, data: EpochData) -> str | None:
        """The prefix that `note_checkpoint` was given for an entry."""
        prefix = data.meta.get("checkpoint")
        return os.path.normpath(os.path.join(self._folder, prefix)) if isinstance(prefix, str) else None

    @property
    def _folder(self) -> str:
        return os.path.realpath(os.path.dirname(self.path or ""))

    def _to_store(self) -> dict[int, EpochData]:
        """A rate without scores is stored only if the user put it there, so a later run can tell whose it is."""
        return {epoch: data for epoch, data in self.items() if data.scores or epoch in self._stored}

    def _take_in_file(self) -> None:
        text = read_text(self.path) if self.path and os.path.exists(self.path) else ""
        # A file that is gone or empty, as while an editor writes it, is no reason to forget anything.
        if text == self._stored_text or not text.strip():
            return
        theirs, base = _parse(text, self.where), self._stored
        for epoch in theirs.keys() | base.keys():
            old, ours, new = base.get(epoch), self.get(epoch), theirs.get(epoch)
            if ours and new:
                _merge(ours, old, new)
            elif new and not old:
                self[epoch] = copy.deepcopy(new)
            elif ours and not ours.scores and not ours.meta:  # The user has withdrawn a rate. Scores are never lost.
                del self[epoch]
        self._stored, self._stored_text = theirs, text


def _merge(ours: EpochData, old: EpochData | None, theirs: EpochData) -> None:
    """Bring into `ours` what has changed from `old` to `theirs`. Where both have changed a value, ours stays."""
    if old and ours.learning_rate == old.learning_rate:
        ours.learning_rate = theirs.learning_rate
    old = old or EpochData(math.nan)
    for mine, before, others in [(ours.scores, old.scores, theirs.scores), (ours.meta, old.meta, theirs.meta)]:
        mine.update({key: value for key, value in others.items() if mine.get(key) == before.get(key)})


def _copied(epochs: Mapping[int, EpochData]) -> dict[int, EpochData]:
    return {epoch: EpochData(data.learning_rate, {**data.scores}, {**data.meta}) for epoch, data in epochs.items()}


def _format(epoch: int, data: EpochData) -> str:
    entries = data.scores | {_META + key: value for key, value in data.meta.items()}
    lines = "".join(f"{key!r}: {entries[key]!r},\n" for key in sorted(entries))
    return f"{epoch}: EpochData(learningRate={data.learning_rate!r}, error={{\n{lines}}}),\n"


def _parse(text: str, where: str) -> dict[int, EpochData]:
    epochs = parse_literal(text, where, {"EpochData": _epoch_data})
    if not isinstance(epochs, dict) or not all(type(k) is int and isinstance(v, EpochData) for k, v in epochs.items()):
        raise UserError("expected {epoch: EpochData(learningRate=..., error={...}), ...}.", where=where)
    return epochs


def _epoch_data(learningRate: Any = None, error: Any = None, *, learning_rate: Any = None, meta: Any = ()) -> EpochData:
    rate = learning_rate if learningRate is None else learningRate
    entries = {"old_format_score": error} if isinstance(error, float) else dict(error or {})
    scores = {key: value for key, value in entries.items() if not str(key).startswith(_META)}
    for name, value in [("learningRate", rate), *scores.items()]:
        if not isinstance(value, numbers.Real):
            raise ValueError(f"{name} is {value!r}, not a number")
    facts = {key.removeprefix(_META): value for key, value in entries.items() if key not in scores}
    return EpochData(float(rate), {str(key): float(value) for key, value in scores.items()}, dict(meta) | facts)
