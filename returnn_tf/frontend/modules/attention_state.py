"""The state of causal self-attention, and the KV cache that stands in for it in a beam search.

A search would copy and reorder that state in each step. In a graph it carries a KV cache instead, which stays in
place. The step function still gets the usual state, whose tensors are computed from the cache only if it reads them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tree

import returnn_tf.frontend as rf
from returnn_tf.frontend.backend import primitive, primitive_with_parts
from returnn_tf.frontend.functions.shapes import laid_out

_Path = tuple[Any, ...]


class CausalSelfAttentionState(rf.State):
    """The keys `k_accum` and the values `v_accum` of the frames so far, along `accum_axis`.

    Example:
        >>> width = rf.Dim(4, name="width")
        >>> attention = rf.CausalSelfAttention(width, width, key_dim_total=width, value_dim_total=width, num_heads=2)
        >>> sorted(attention.default_initial_state(batch_dims=[]))
        ['accum_axis', 'k_accum', 'v_accum']
    """


class Prompt(NamedTuple):
    """The keys and values along `dim` with which a search starts. All hypotheses of a sequence share them."""

    keys: rf.Tensor
    values: rf.Tensor
    dim: rf.Dim


class _Stored(NamedTuple):
    """One layer's part of the loop's state: `keys` and `values` [batch, capacity, slots, heads, size]."""

    keys: rf.Tensor
    values: rf.Tensor


class _Steps(NamedTuple):
    """The part that all layers share: each hypothesis's `slots` [batch, beam, steps], and the dims that grow."""

    slots: rf.Tensor
    steps_dim: rf.Dim
    capacity_dim: rf.Dim


@dataclasses.dataclass(eq=False)
class KVCache:
    """One layer's cache while a step is traced. `next_capacity_dims` is the same dict in all layers."""

    stored: _Stored
    steps: _Steps
    prompt: Prompt | None
    next_capacity_dims: Mapping[rf.Dim, rf.Dim]

    @property
    def row_dims(self) -> Sequence[rf.Dim]:
        """The batch and the beam."""
        return self.steps.slots.dims[:2]

    @functools.cached_property
    def history_dim(self) -> rf.Dim:
        """The prompt's frames and the steps so far."""
        return self._history(self.steps.steps_dim)

    @property
    def next_history_dim(self) -> rf.Dim:
        return self._history(self.steps.steps_dim + 1)

    def _history(self, steps_dim: rf.Dim) -> rf.Dim:
        return self.prompt.dim + steps_dim if self.prompt else steps_dim

    def holds(self, head_dim: rf.Dim, key_dim: rf.Dim, value_dim: rf.Dim, dtype: str) -> bool:
        """Whether it is for such keys and values."""
        pairs = zip(self.stored, (key_dim, value_dim), strict=True)
        return all((x.dims[3:], x.dtype) == ((head_dim, dim), dtype) for x, dim in pairs)

    def attend(self, x: rf.Tensor, **options: Any) -> tuple[rf.Tensor, KVCache]:
        """One step of the layer `cached_attention` with these `options`, and the cache with that step in it."""
        steps_dim, capacity_dim = self.steps.steps_dim + 1, self.next_capacity_dims[self.steps.capacity_dim]
        parts = {**self.stored._asdict(), "slots": self.steps.slots}
        if self.prompt:
            options |= {f"prompt_{name}": value for name, value in self.prompt._asdict().items()}
        y, keys, values, slots = primitive_with_parts(
            "cached_attention", list(parts), x, capacity_dim=capacity_dim, history_dim=steps_dim, **parts, **options
        )
        steps = _Steps(slots, steps_dim, capacity_dim)
        return y, KVCache(_Stored(keys, values), steps, self.prompt, self.next_capacity_dims)

    def as_state(self) -> CausalSelfAttentionState:
        keys, values = _CachedFrames(self, 0), _CachedFrames(self, 1)
        return CausalSelfAttentionState(k_accum=keys, v_accum=values, accum_axis=self.history_dim)

    def frames(self, part: int) -> rf.Tensor:
        """Each hypothesis's keys (`part` 0) or values (1) along `history_dim`."""
        own = primitive("read_kv_cache", self.stored[part], slots=self.steps.slots)
        if not self.prompt:
            return own
        pieces = (self.prompt.values if part else self.prompt.keys, self.prompt.dim), (own, self.steps.steps_dim)
        return rf.concat(*pieces, allow_broadcast=True, handle_dynamic_dims=True, out_dim=self.history_dim)[0]


class _CachedFrames(rf.Tensor):
    """`cache.frames(part)`, which adds no entry to the graph before it is used."""

    def __init__(self, cache: KVCache, part: int) -> None:
        head_dim, size_dim = cache.stored[part].dims[3:]
        super().__init__("accum", [*cache.row_dims, head_dim, cache.history_dim, size_dim], cache.stored[part].dtype)
        self.cache, self.part = cache, part
        del self._raw

    @functools.cached_property
    def _raw(self) -> Any:
        with rf.control_flow_ctx(None):  # A branch may be the first to ask, and not the last.
            return laid_out(self.cache.frames(self.part), self.dims).raw_tensor


def cache_of(state: Any) -> KVCache | None:
    """The cache that `state` shows, if it is just what `KVCache.as_state` gave."""
    if not isinstance(state, Mapping) or len(state) != 3:
        return None
    keys, values = state.get("k_accum"), state.get("v_accum")
    if not (isinstance(keys, _CachedFrames) and isinstance(values, _CachedFrames) and keys.cache is values.cache):
        return None
    return keys.cache if (keys.part, values.part) == (0, 1) and state["accum_axis"] is keys.cache.history_dim else None


class CacheLost(Exception):
    """A step function gave back states of attention that are not its caches, all after the same number of steps."""


class CachedState:
    """The state of a search in two forms: as the loop carries it, with KV caches, and as a step function sees it.

    `state` is the first one, before each hypothesis has got a copy.
    """

    def __init__(self, state: Any, batch_dim: rf.Dim, beam_dim: rf.Dim) -> None:
        capacity_dim = rf.Dim(0, name="capacity")
        self.growing_dims = rf.Dim(0, name="steps"), capacity_dim
        self._prompts: dict[_Path, Prompt | None] = {}
        slot_dim = rf.Dim(beam_dim.size, name="slots")

        @functools.cache
        def empty(head_dim: rf.Dim, size_dim: rf.Dim, dtype: str) -> rf.Tensor:
            return rf.zeros([batch_dim, capacity_dim, slot_dim, head_dim, size_dim], dtype=dtype)

        def stored(path: _Path, part: Any) -> _Stored | None:
            if not (dims := _head_and_size_dims(part, batch_dim, beam_dim)):
                return None
            prompt = Prompt(part.k_accum, part.v_accum, part.accum_axis)
            self._prompts[path] = None if prompt.dim.size == 0 else prompt
            return _Stored(empty(*dims[0], prompt.keys.dtype), empty(*dims[1], prompt.values.dtype))

        self._first = tree.traverse_with_path(stored, state)
        self._row_dims = batch_dim, beam_dim

    @property
    def has_caches(self) -> bool:
        return bool(self._prompts)

    def first(self, spread: Callable[[rf.Tensor], rf.Tensor]) -> tuple[_Steps, Any]:
        """The loop's first state. `spread` gives each hypothesis a copy of any other leaf."""

        def copied(part: Any) -> Any:
            return part if isinstance(part, _Stored) else spread(part) if isinstance(part, rf.Tensor) else None

        slots = rf.zeros([*self._row_dims, self.growing_dims[0]], dtype="int32")
        return _Steps(slots, *self.growing_dims), tree.traverse(copied, self._first)

    def shown(self, carried: tuple[_Steps, Any]) -> Any:
        """The state as a step function expects it."""
        steps, state = carried
        next_capacity_dims: dict[rf.Dim, rf.Dim] = defaultdict(lambda: rf.Dim(None, name="capacity"))

        def as_state(path: _Path, part: Any) -> Any:
            is_cache = isinstance(part, _Stored)
            return KVCache(part, steps, self._prompts[path], next_capacity_dims).as_state() if is_cache else None

        return tree.traverse_with_path(as_state, state)

    def carried(self, state: Any) -> tuple[_Steps, Any]:
        """The state that a step function gave back, as the loop carries it.

        Raises:
            CacheLost: If the step has made the state of an attention by other means.
        """
        caches: dict[_Path, KVCache] = {}

        def stored(path: _Path, part: Any) -> _Stored | None:
            return caches.setdefault(path, cache).stored if (cache := cache_of(part)) else None

        state = tree.traverse_with_path(stored, state)
        if (
            caches.keys() != self._prompts.keys()
            or any(cache.prompt is not self._prompts[path] for path, cache in caches.items())
            or len({cache.steps.steps_dim for cache in caches.values()}) > 1
        ):
            raise CacheLost
        return next(iter(caches.values())).steps, state


def _head_and_size_dims(part: Any, batch_dim: rf.Dim, beam_dim: rf.Dim) -> list[list[rf.Dim]] | None:
    """Those of the keys and of the values, if `part` is a state of attention that a cache can stand in for."""
    if not isinstance(part, CausalSelfAttentionState) or part.keys() != {"k_accum", "v_accum", "accum_axis"}:
        return None
    axis, frames = part.accum_axis, (part.k_accum, part.v_accum)
    dims = [[dim for dim in x.dims if dim not in (batch_dim, beam_dim, axis)] for x in frames]
    if any(axis not in x.dims or len(own) != 2 or not all(dim.size for dim in own) for x, own in zip(frames, dims)):  # noqa: B905
        return None
    if axis.size != 0 and (any(beam_dim in x.dims for x in frames) or axis.get_size_tensor().dims_set - {batch_dim}):
        return None
    return dims if dims[0][0] is dims[1][0] else None
