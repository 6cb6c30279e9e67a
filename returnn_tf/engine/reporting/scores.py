"""Add up the losses of a pass over a dataset, and name the results as upstream does."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping

import tensorflow as tf

from returnn_tf.base.settings import NET_DICT
from returnn_tf.tensor import LossValue, RunContext

__all__ = ["Scores", "batch_means", "format_scores", "loss_sums"]

_Key = tuple[str, str]
"""A quantity ("score", "error", "count", or the name of a counter), and the loss that it belongs to."""
_MOST_UNREAD_STEPS = 100


def loss_sums(losses: Mapping[str, LossValue]) -> dict[_Key, tf.Tensor]:
    """What a step has to return for `Scores.add`."""
    return {
        (quantity, name): value
        for name, loss in losses.items()
        for quantity, value in {"score": loss.score, "error": loss.error, "count": loss.count, **loss.counters}.items()
        if value is not None
    }


def batch_means(run: RunContext) -> dict[_Key, tf.Tensor]:
    """Like `loss_sums` for `backend = "tensorflow"`, where each batch counts the same. The loss "" is the objective."""
    sums = loss_sums(run.losses) | {("score", ""): run.objective(), ("count", ""): tf.constant(1.0)}
    for name, loss in run.losses.items():
        sums |= {
            (kind, name): tf.math.divide_no_nan(sums[kind, name], loss.count)
            for kind in ("score", "error")
            if (kind, name) in sums
        }
        sums["count", name] = tf.sign(loss.count)
    return sums


class Scores:
    """With `exp`, each score also appears as its exponential, which for cross entropy is the perplexity.

    The names follow the `backend`. To read a step's sums makes the host wait for the card, so that is put off until
    somebody asks for a score.
    """

    def __init__(self, *, exp: bool = False, backend: str = NET_DICT) -> None:
        self._exp, self._backend = exp, backend
        self._read: dict[_Key, float] = collections.defaultdict(float)
        self._unread: collections.deque[Mapping[_Key, tf.Tensor]] = collections.deque()

    def add(self, sums: Mapping[_Key, tf.Tensor]) -> None:
        self._unread.append(sums)
        if len(self._unread) >= _MOST_UNREAD_STEPS:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._unread:
            for key, value in self._unread.popleft().items():
                self._read[key] += float(value.numpy())

    @property
    def _sums(self) -> dict[_Key, float]:
        self._catch_up()
        return self._read

    @property
    def entries(self) -> list[tuple[str, str, float]]:
        """The sums so far, in a form that JSON can hold."""
        return [(*key, total) for key, total in self._sums.items()]

    def add_entries(self, entries: Iterable[tuple[str, str, float]]) -> None:
        for quantity, name, total in entries:
            self._sums[quantity, name] += total

    def means(self, quantity: str) -> dict[str, float]:
        """The "score" or the "error" of each loss that has one. It is infinite for a loss that has scored nothing."""
        means = {
            name: total / (self._sums["count", name] or 1) if self.has_scored(name) else math.inf
            for (kind, name), total in self._sums.items()
            if kind == quantity
        }
        if self._exp and quantity == "score":
            means |= {f"{name}:exp": math.inf if mean > 700 else math.exp(mean) for name, mean in means.items()}
        return means

    def has_scored(self, name: str) -> bool:
        """Whether any sequence has counted in the loss `name`."""
        return any(self._sums.get((quantity, name)) for quantity in ("count", "score", "error"))

    def named(self, prefix: str = "") -> dict[str, float]:
        """A lone score or error is `<prefix>score` or `<prefix>error`; several get the names of their losses.

        With "torch" each is `<prefix>loss_<name>`, and with "tensorflow" `<prefix>loss:<name>`.
        """
        if self._backend != NET_DICT:
            start = f"{prefix}loss_" if self._backend == "torch" else f"{prefix}loss:"
            means = self.means("score") | self.means("error")
            return {start + name if name else f"{prefix}loss": mean for name, mean in means.items()}
        named: dict[str, float] = {}
        for quantity in ("score", "error"):
            means = self.means(quantity)
            named |= {prefix + quantity + (f"_{name}" if len(means) > 1 else ""): mean for name, mean in means.items()}
        return named

    def counters(self) -> list[str]:
        """A phrase for each counter that is not zero."""
        counted = ((key, total) for key, total in self._sums.items() if key[0] not in ("score", "error", "count"))
        return [f"{counter} in {name!r}: {total:.0f}" for (counter, name), total in counted if total]

    def __str__(self) -> str:
        return format_scores(self.named())


def format_scores(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {value:.4f}" for key, value in scores.items())
