"""Make a parameter from stored values that have another name, layout or size."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.network.params import other_names

__all__ = ["Arrays", "dotted_name", "find_value", "overlaid", "under_present_names"]

Arrays = Mapping[str, np.ndarray]

_CELL = r"(?:rnn/)?(?:basic_lstm_cell|lstm_cell|lstm_fused_cell|lstm_block_wrapper)"
_OLD_LEAVES = {"kernel": "kernel|weights", "bias": "bias|biases"}


def dotted_name(name: str) -> str:
    """The name under which the back ends "torch" and "tensorflow" save an rf variable. Other names stay."""
    return name.removesuffix("/param").replace("/", ".") if name.endswith("/param") else name


def find_value(name: str, shape: Sequence[int], stored: Arrays) -> np.ndarray | None:
    """The value of the parameter `name`, also if it was saved by another LSTM unit or version of batch norm."""
    if found := [each for each in (name, *other_names(name), dotted_name(name)) if each in stored]:
        return stored[found[0]]
    if match := re.fullmatch(rf"(.*?/){_CELL}/(kernel|bias)", name):
        return _for_cell(match[1], match[2], stored)
    if match := re.fullmatch(r"(.*rec/)(W|W_re|b)", name):
        return _for_native_lstm(match[1], match[2], stored)
    if match := re.fullmatch(r"(.*/batch_norm/)(?:[^/]*_)?(mean|variance|gamma|beta)", name):
        value = _only_match(rf"{re.escape(match[1])}([^/]*_)?{match[2]}", stored)
        return value.reshape(shape) if value is not None and value.size == np.prod(shape) else value
    return None


def under_present_names(stored: Arrays, former_names: Mapping[str, str], wanted: Collection[str]) -> Arrays:
    """`stored`, in which an array under a parameter's former name is also found under its present one.

    `wanted` are the names that the network asks for today. A former name among them is no sign of an old checkpoint.
    """
    found = {name: former for name, former in former_names.items() if former in stored}
    for name, former in found.items():
        if name in stored and former not in wanted:
            hint = f"Give the branch of the 'cond' layer an absolute 'name_scope', so that it reads {former!r} or not."
            raise UserError(f"the checkpoint has the parameter {name!r} twice: once more as {former!r}.", hint)
    renamed = {name: stored[former] for name, former in found.items() if name not in stored}
    return ChainMap(renamed, stored) if renamed else stored  # type: ignore[arg-type]


def overlaid(new: np.ndarray, old: np.ndarray, parts: Sequence[Sequence[int]]) -> np.ndarray:
    """`new` with as much of `old` as fits. `parts` has the sizes of each axis's sections, which are copied singly."""
    result = new.copy()
    for sections in itertools.product(*map(_overlaps, parts, _old_parts(parts, old.shape))):
        targets, sources = zip(*sections, strict=True)
        result[targets] = old[sources]
    return result


def _for_cell(scope: str, leaf: str, stored: Arrays) -> np.ndarray | None:
    if (value := _cell_value(scope, leaf, stored)) is not None:
        return value
    names = [scope + each for each in (["W", "W_re"] if leaf == "kernel" else ["b"])]
    return _swap_gates(np.concatenate([stored[name] for name in names])) if set(names) <= stored.keys() else None


def _for_native_lstm(scope: str, leaf: str, stored: Arrays) -> np.ndarray | None:
    if (value := _cell_value(scope, "bias" if leaf == "b" else "kernel", stored)) is None:
        return None
    size = value.shape[-1] // 4
    return _swap_gates({"b": value, "W": value[:-size], "W_re": value[-size:]}[leaf])


def _cell_value(scope: str, leaf: str, stored: Arrays) -> np.ndarray | None:
    return _only_match(rf"{re.escape(scope)}{_CELL}/({_OLD_LEAVES[leaf]})", stored)


def _only_match(pattern: str, stored: Arrays) -> np.ndarray | None:
    names = list(filter(re.compile(pattern).fullmatch, stored))
    return stored[names[0]] if len(names) == 1 else None


def _swap_gates(value: np.ndarray) -> np.ndarray:
    """The native LSTM has the candidate first and then the input gate; TensorFlow's cells have them the other way."""
    first, second, *rest = np.array_split(value, 4, -1)
    return np.concatenate([second, first, *rest], -1)


def _old_parts(parts: Sequence[Sequence[int]], old_shape: Sequence[int]) -> list[list[int]]:
    """A checkpoint has no sections, so guess: equal ones were equal, and others grew as those of their size did."""
    axes = list(zip(parts, old_shape, strict=True))
    was = {each[0]: total // len(each) for each, total in axes if len(set(each)) == 1 and total % len(each) == 0}
    result = []
    for sizes, total in axes:
        guess = [was.get(size, size) for size in sizes]
        takes_rest = max((index for index, size in enumerate(sizes) if size not in was), default=0)
        guess[takes_rest] += total - sum(guess)
        result.append(guess if guess[takes_rest] >= 0 else np.diff([0, *np.cumsum(sizes).clip(max=total)]).tolist())
    return result


def _overlaps(new: Sequence[int], old: Sequence[int]) -> list[tuple[slice, slice]]:
    starts = zip(itertools.accumulate([0, *new]), itertools.accumulate([0, *old]), map(min, new, old), strict=False)
    return [(slice(target, target + size), slice(source, source + size)) for target, source, size in starts]
