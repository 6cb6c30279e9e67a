"""The verifier of all formats: a fresh process runs what was written, and must get the model's own results."""

from __future__ import annotations

import dataclasses
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.errors import located
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.base.log import log
from returnn_tf.engine.model import explain
from returnn_tf.export.samples import random_batch
from returnn_tf.tensor import Template, feed_spec

__all__ = ["Arrays", "Draft", "Mismatch", "Trial", "real_parts", "trials_on_batches", "verify"]

T = TypeVar("T")
Arrays = dict[str, np.ndarray]

LENGTHS = (9,), (21, 34, 13), (17, 12)
"""The lengths of the sequences in each batch that an export is tried on."""
STRETCHES = 1, 20, 512
"""Factors on those, to try in turn. A network with strides, or on raw samples, needs long sequences."""

_ABSOLUTE, _RELATIVE = 2e-5, 1e-3
_RELATIVE_IN_BFLOAT16 = 2e-2  # Some CPUs round the inputs of products too, which magnifies any tiny difference.
_IMPOSSIBLE = 1e19  # Beyond this, a number only says that a hypothesis or a label is ruled out.

# The pickles pass between two processes of ours, in a private folder.
_CALL = """
import pathlib, pickle, runpy, sys
file = pathlib.Path("exchange")
result = runpy.run_path(sys.argv[1])[sys.argv[2]](*pickle.loads(file.read_bytes()))
assert "returnn_tf" not in sys.modules, "the check has imported returnn_tf"
file.write_bytes(pickle.dumps(result))
"""


class Mismatch(UserError):
    """What was exported does not run, or gives other results than the model."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """One use of an export, with the model's own answer.

    Attributes:
        subject: What is tried, for messages.
        function: The name of a function in the format's replay.
        arguments: Its keyword arguments.
        expected: What the model gives.
        view: Turns the function's results into what is compared with `expected`, for example by dropping padding.
        hint: What the user can do about a mismatch.
        before_saving: Computes the results in this process, with the export's ops. It tells a near tie from a fault.
        tolerance: How far floats may be off, as a share of the largest expected value, if not by rounding alone.
    """

    subject: str
    function: str
    arguments: dict[str, Any]
    expected: Arrays
    view: Callable[[Arrays], Arrays] = dict
    hint: str | None = None
    before_saving: Callable[[], Arrays] | None = None
    tolerance: float | None = None


class Draft(NamedTuple):
    """An export that is written, but not yet checked.

    `replay(files, calls)` loads it as its users would, and gives the results of each call, which is a trial's function
    and arguments. It runs in a fresh process, so its file must not import this package.
    """

    replay: Callable[[Mapping[str, Any], Sequence[tuple[str, dict[str, Any]]]], list[Arrays]]
    files: Mapping[str, Any]
    trials: Sequence[Trial]
    weights_dtype: str = "auto"


def verify(draft: Draft) -> float:
    """The largest difference between the export and the model in all trials, or else a `Mismatch`."""
    with located("the export, which is not written"):
        results = run_fresh(draft.replay, draft.files, [(trial.function, trial.arguments) for trial in draft.trials])
    by_subject: dict[str, list[tuple[Trial, Arrays]]] = {}
    for trial, result in zip(draft.trials, results, strict=True):
        by_subject.setdefault(trial.subject, []).append((trial, trial.view(result)))
    relative = _RELATIVE_IN_BFLOAT16 if draft.weights_dtype == "bfloat16" else _RELATIVE
    return max(_verdict(subject, outcomes, relative) for subject, outcomes in by_subject.items())


def _verdict(subject: str, outcomes: Sequence[tuple[Trial, Arrays]], relative: float) -> float:
    """Our ops and their fallbacks round differently, which can tip a near tie of two hypotheses the other way.

    A batch with other labels is put down to that if the fallbacks give these labels here too, and other batches agree.
    """
    differences, ties = [], []
    with located(subject):
        for trial, actual in outcomes:
            try:
                differences.append(largest_difference(trial.expected, actual, trial.tolerance or relative))
            except Mismatch as mismatch:
                mismatch.hint = trial.hint
                if not trial.before_saving or _same_labels(trial.expected, actual):
                    raise
                largest_difference(trial.before_saving(), actual, relative)
                ties.append(mismatch)
        if not differences:
            raise ties[0]
    if ties:
        message = "%s: in %d of %d batches, rounding made the stock ops choose other labels."
        log.warning(message, subject, len(ties), len(outcomes))
    return max(differences)


def _same_labels(expected: Arrays, actual: Arrays) -> bool:
    return all(np.array_equal(x, actual.get(key, ())) for key, x in expected.items() if x.dtype.kind in "iu")


def trials_on_batches(
    make: Callable[[Arrays], list[Trial]], templates: Mapping[str, Template], given: Iterable[Arrays] = ()
) -> list[Trial]:
    """The trials that `make` gives for the `given` batches and for random ones, of the data keys in `templates`.

    `make` runs the model. A batch is left out if the model fails on it, or has nothing to compare.
    """
    keys, failure = feed_spec(templates).keys(), "its outputs are empty or NaN."
    found = []
    for stretch in STRETCHES:
        randoms = [random_batch(templates, [stretch * n for n in lengths]) for lengths in LENGTHS]
        for batch in (batch for batch in (*given, *randoms) if keys <= batch.keys()):
            try:
                trials = make({key: np.asarray(batch[key]) for key in keys})
            except (tf.errors.OpError, UserError) as error:
                failure = (error if isinstance(error, UserError) else explain(error)).message
                continue
            if trials and all(_is_telling(trial.expected) for trial in trials):
                found.append(trials)
        if len(found) >= max(len(LENGTHS) - 1, 1):
            break
        given = ()
    if not found:
        hint = "The command 'export' also tries it on the first sequences of 'dev', if the config defines that."
        raise UserError(f"there is nothing to check it with, as the model fails on random data: {failure:.300}", hint)
    return [trial for trials in found for trial in trials]


def _is_telling(outputs: Arrays) -> bool:
    floats = [values for values in outputs.values() if values.dtype.kind == "f"]
    return any(values.size for values in floats or outputs.values()) and not any(np.isnan(x).any() for x in floats)


def real_parts(masks: Arrays, names: Iterable[str]) -> Callable[[Arrays], Arrays]:
    """A view for a trial: the arrays `names` and, of those that have `masks`, only the values that are no padding."""
    wanted = set(names)

    def view(arrays: Arrays) -> Arrays:
        fitting = {name: mask for name, mask in masks.items() if np.shape(arrays.get(name, ())) == mask.shape}
        return {name: x[fitting[name]] if name in fitting else x for name, x in arrays.items() if name in wanted}

    return view


def run_fresh(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in a new process, which has another working directory.

    The function's file is run as a script, and must not import this package. Pass plain data and NumPy arrays.
    """
    with scratch_folder() as folder:
        exchange = folder / "exchange"
        exchange.write_bytes(pickle.dumps(arguments))
        command = [sys.executable, "-c", _CALL, os.path.abspath(inspect.getfile(function)), function.__name__]
        environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Mismatch(f"it does not run in a fresh process: {_cause(done.stderr, done.returncode)}")
        return pickle.loads(exchange.read_bytes())


def _cause(stderr: str, status: int) -> str:
    _, is_traceback, rest = stderr.rpartition("Traceback (most recent call last):")
    lines = [line for line in rest.splitlines() if line[:1].strip()]
    return " ".join(lines)[:500] if is_traceback else f"it ended with the status {status}."


def largest_difference(expected: Mapping[str, Any], actual: Mapping[str, Any], relative: float = _RELATIVE) -> float:
    """The largest absolute difference between arrays of one name. More than rounding explains is a `Mismatch`.

    That is any difference in integers and strings, and in floats one of over `relative` times the largest value.
    """
    if expected.keys() != actual.keys():
        raise Mismatch(f"it gives {sorted(actual)}, but the model {sorted(expected)}.")
    return max(
        (_difference(name, np.asarray(expected[name]), np.asarray(actual[name]), relative) for name in actual),
        default=0,
    )


def _difference(name: str, expected: np.ndarray, actual: np.ndarray, relative: float) -> float:
    if expected.shape != actual.shape:
        raise Mismatch(f"its {name!r} has the shape {actual.shape}, but the model's {expected.shape}.")
    if expected.dtype.kind != "f":
        if count := np.count_nonzero(expected != actual):
            raise Mismatch(f"its {name!r} differs from the model's in {count} of {expected.size} values.")
        return 0.0
    if np.isnan(expected).any():
        raise Mismatch(f"the model's {name!r} holds NaN, so nothing can be compared with it.")
    expected, actual = (np.clip(array.astype(float), -_IMPOSSIBLE, _IMPOSSIBLE) for array in (expected, actual))
    difference = float(np.abs(expected - actual).max(initial=0))
    size = np.abs(expected).max(initial=0, where=np.abs(expected) < _IMPOSSIBLE)
    if not difference <= _ABSOLUTE + relative * size:
        raise Mismatch(f"its {name!r} is off by {difference:.3g}, where the model's values reach {size:.3g}.")
    return difference
