"""The values that `fused_step` computes in one step of a search, for B sequences with K hypotheses each.

A value has one row of `width` floats for each hypothesis. It only says how it is made from other values, so that
together they form a graph. Nothing is computed before `fused_step` is asked for some of them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Iterable
from typing import Literal, NamedTuple

import tensorflow as tf

from returnn_tf.native_ops._packed_matrix import Gating, PackedMatrix

_numbers = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """`number` is greater than those of the values that it is made from."""

    width: int
    number: int = dataclasses.field(init=False, default_factory=_numbers.__next__)

    @property
    def operands(self) -> list[Value]:
        return [each for each in vars(self).values() if isinstance(each, Value)]


@dataclasses.dataclass(eq=False, repr=False)
class Rows(Value):
    """A tensor [B, K, ...]."""

    tensor: tf.Tensor


@dataclasses.dataclass(eq=False, repr=False)
class Vector(Value):
    """A tensor [width]: the same row for all hypotheses."""

    tensor: tf.Tensor


@dataclasses.dataclass(eq=False, repr=False)
class Columns(Value):
    """`x[..., start : start + width]`"""

    x: Value
    start: int


@dataclasses.dataclass(eq=False, repr=False)
class Norm(Value):
    """Layer normalisation. With `rms`, the mean is not subtracted."""

    x: Value
    scale: tf.Tensor
    bias: tf.Tensor | None
    epsilon: float
    rms: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Product(Value):
    """`matrix.multiply(x, ...)`"""

    x: Value
    matrix: PackedMatrix
    bias: tf.Tensor | None = None
    activation: str | None = None
    gating: Gating = None
    residual: Value | None = None


@dataclasses.dataclass(eq=False, repr=False)
class Activation(Value):
    """One of the activations of `PackedMatrix.multiply`."""

    x: Value
    name: str | None


@dataclasses.dataclass(eq=False, repr=False)
class Combination(Value):
    """The sum or the product of two values of the same width."""

    x: Value
    other: Value
    kind: Literal["add", "multiply"]


class Heads(NamedTuple):
    """H heads of keys and values, of the sizes D and V. Each serves a `group` of G queries."""

    num_heads: int
    group: int
    key_size: int
    value_size: int


class SharedFrames(NamedTuple):
    """`keys` [B, H, P, D] and `values` [B, H, P, V] that all hypotheses see, up to `lengths` [B]."""

    keys: tf.Tensor
    values: tf.Tensor
    lengths: tf.Tensor


class Cache(NamedTuple):
    """The `keys` [B, C, K, H, D] and the `values` [B, C, K, H, V] of earlier steps.

    `slots` [B, K, T] says which of the K entries of each step, this one included, belongs to a hypothesis. Hypothesis
    k writes entry k. Afterwards, the cache has room for `capacity` steps.
    """

    keys: tf.Tensor
    values: tf.Tensor
    slots: tf.Tensor
    capacity: tf.Tensor


@dataclasses.dataclass(eq=False, repr=False)
class Attention(Value):
    """Attention [H, G, V] to the `shared` frames, such as an encoder's or a prompt's, and then to those in `cache`.

    For each head, a row of `x` has its G queries and, with a `cache`, this step's key and value. With `frequencies`
    [D / 2], features 2i and 2i + 1 of those queries and keys are turned by `frequencies[i]` times their position.
    `bias` [B, K, H, G, P + T] is added to the energies; in it, a sequence's steps directly follow its shared frames.
    """

    x: Value
    heads: Heads
    scale: float
    shared: SharedFrames | None = None
    cache: Cache | None = None
    frequencies: tf.Tensor | None = None
    bias: tf.Tensor | None = None


@dataclasses.dataclass(eq=False, repr=False)
class NewCache(Value):
    """The keys (`part` 0) or the values (1) of a cache with the step of `attention` in it. They are no rows."""

    attention: Attention
    part: int


def in_order(wanted: Iterable[Value], known: Container[Value]) -> list[Value]:
    """The values that `wanted` need, each after its operands. What is `known` needs none."""
    found, pending = set(), list(wanted)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += [] if value in known else value.operands
    return sorted(found, key=lambda value: value.number)
