"""Attention, and the products that it is made of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.nn import frames, kernels
from returnn_tf.tensor import Dim, Tensor, batch_dim, current_run, ops
from returnn_tf.tensor.hoisting import hoisted

# With more, a product of its own is the faster way to project the feedback.
_MAX_FEEDBACK_CHANNELS = 8
_NEVER = -1e30  # an energy that gives no weight


class Dropout(NamedTuple):
    """Dropout on the attention weights. If it is `shared`, all queries, heads and sequences drop the same keys."""

    rate: float
    seed: tf.Tensor
    shared: bool = False


class Distances(NamedTuple):
    """Relative positions: `(query + distance_bias) . keys[j - i + zero]` adds to the energy of query i and key j.

    `keys` lie along `dim`, and an index beyond its ends takes the nearest one (Shaw et al., 2018). The queries meet
    the attention's own keys with `content_bias` added (Dai et al., 2019).
    """

    keys: Tensor
    dim: Dim
    zero: int | tf.Tensor
    content_bias: Tensor | None = None
    distance_bias: Tensor | None = None


class Chunks(NamedTuple):
    """Chunked attention: a query sees the chunk of `size` frames that it lies in, and `left_context` frames before it.

    A `left_context` of None stands for the whole past.
    """

    size: int
    left_context: int | None = None

    @staticmethod
    def of(chunk_size: int | None, left_context: int | None) -> Chunks | None:
        """What a user's options of these names ask for."""
        for name, value, least in [("chunk_size", chunk_size, 1), ("left_context", left_context, 0)]:
            if value is not None and (not isinstance(value, int) or value < least):
                raise UserError(f"{name!r} is a number of frames from {least} up, not {value!r}.")
        if chunk_size is None and left_context is not None:
            raise UserError("'left_context' needs a 'chunk_size'.", "With 1, each frame sees itself and that context.")
        return None if chunk_size is None else Chunks(chunk_size, left_context)


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    key_dim: Dim,
    axis: Dim,
    scale: float = 1.0,
    bias: Tensor | None = None,
    query_dim: Dim | None = None,
    causal: bool = False,
    chunks: Chunks | None = None,
    past: Tensor | None = None,
    distances: Distances | None = None,
    frequencies: np.ndarray | None = None,
    visible: Tensor | None = None,
    use_mask: bool = True,
    dropout: Dropout | None = None,
) -> Tensor:
    """The mean of `values` over `axis`, weighted by softmax(scale * query . keys + bias) (Vaswani et al., 2017).

    Heads and hypotheses are just further dims, which are paired or broadcast. A sequence of queries is one native op,
    which never stores the weights, unless `bias` or `visible` has a value for each of them anyway.

    Args:
        query: The queries.
        keys: The keys.
        values: The values.
        key_dim: The features of queries and keys.
        axis: The frames of keys and values. The queries must not have it.
        scale: The factor of the products.
        bias: A further term of the energies.
        query_dim: The frames of the queries, which `causal`, `chunks` and positions need. By default a dynamic
            dim that only the queries have, if there is one.
        causal: Let no query see a later key.
        chunks: Let a query see only its own chunk and the left context of that.
        past: How many keys come before the first query.
        distances: Relative positions.
        frequencies: Rotary positions: features 2n and 2n + 1 of queries and keys turn by `position * frequencies[n]`.
        visible: Which keys a query may see, where `causal` cannot say it.
        use_mask: Whether to leave out the padding along `axis`.
        dropout: In training, the dropout on the weights.
    """
    query_dim = query_dim or _find_query_dim(query, keys, values)
    if (context := current_run().site.context_frames) is not None and query_dim and not (bias or visible or past):
        same: dict[str, Any] = {"key_dim": key_dim, "axis": axis, "scale": scale, "causal": causal, "chunks": chunks}
        same |= {"frequencies": frequencies, "use_mask": use_mask}
        return _after_context(query, keys, values, query_dim, context, distances, **same)
    lengths: dict[str, Tensor] = {"past": past} if past else {}
    if use_mask and ops.padded_dims([axis]):
        lengths["key_lengths"] = current_run().sizes(axis)
    watcher = None if distances or frequencies is not None else current_run().attention_watcher
    needs_weights = bias or visible or (watcher and watcher.wants(axis, query.dims))
    layout = query_dim and not needs_weights and _layout(query, keys, values, query_dim, axis, key_dim, lengths)
    if layout:
        options: dict[str, Any] = {name: layout.per_sequence(x) for name, x in lengths.items()}
        options |= layout.distance_options(distances) if distances else {}
        options |= {"drop_rate": dropout.rate, "seed": dropout.seed, "shared_drops": dropout.shared} if dropout else {}
        options |= {"chunk_size": chunks.size, "left_context": chunks.left_context} if chunks else {}
        return layout.attend(query, keys, values, scale=scale, causal=causal, frequencies=frequencies, **options)
    if distances or frequencies is not None:
        raise UserError("relative and rotary positions need a sequence of queries, fixed feature dims and no 'bias'.")
    energy = dot(query if scale == 1 else query.with_raw(query.raw * scale), keys, [key_dim])
    if bias:
        energy = ops.elementwise(tf.add, energy, bias)
    masks = [visible] if visible else []
    if query_dim:
        limits = [Chunks(1) if causal else None, chunks]
        masks += [_chunk_mask(query_dim, axis, past, each) for each in limits if each]
    for mask in masks:
        energy = ops.elementwise(tf.add, energy, ops.where(mask, 0.0, _NEVER).cast(energy.dtype))
    weights = ops.softmax(energy, axis, use_mask=use_mask)
    if dropout:
        weights = ops.dropout(weights, dropout.rate, dropout.seed, [axis] if dropout.shared else None)
    # The weights are the larger factor, and already zero in the padding.
    return dot(weights, ops.masked(values, 0, [axis]) if use_mask else values, [axis], use_mask=False)


def _after_context(
    query: Tensor, keys: Tensor, values: Tensor, dim: Dim, context: tf.Tensor, distances: Distances | None, **same: Any
) -> Tensor:
    """`attention` with zeros for the first `context` queries along `dim`, whose results nobody reads."""
    run, new = current_run(), Dim(name="new frames")
    past, sizes = tf.minimum(context, run.width(dim) - 1), run.sizes(dim)
    run.bind(new, sizes.with_raw(tf.maximum(sizes.raw - past, 0)), run.width(dim) - past)
    query = Tensor.of(query.with_renamed({dim: new}), query.raw[(*[slice(None)] * query.axis(dim), slice(past, None))])
    distances = distances and distances._replace(zero=distances.zero - past)
    y = attention(query, keys, values, query_dim=new, past=Tensor(past), distances=distances, **same)
    return ops.pad(y, new, past, 0, dim)


def _find_query_dim(query: Tensor, keys: Tensor, values: Tensor) -> Dim | None:
    own = query.dims_without(*keys.dims, *values.dims, current_run().site.beam_dim)
    return next((dim for dim in reversed(own) if dim.is_dynamic and not dim.is_batch_like), None)


class _Layout(NamedTuple):
    """Which dims make up each axis of `native_ops.attention`. The heads of the queries are `kv_heads` and `group`."""

    sequences: list[Dim]
    query_dim: Dim
    axis: Dim
    kv_heads: list[Dim]
    group: list[Dim]
    key_dim: Dim
    value_dims: list[Dim]

    def per_sequence(self, x: Tensor) -> tf.Tensor:
        return ops.flatten(x, [self.sequences])

    def query_lengths(self) -> tf.Tensor | None:
        """How many queries of each sequence get a result. Padded ones do if a later layer reads them."""
        dims = [*self.sequences, self.query_dim]
        if (needed := frames.needed_rows(dims)) is None:
            return None

        def count() -> tf.Tensor:
            return self.per_sequence(Tensor(tf.reduce_sum(ops.unflatten(needed, dims), -1), self.sequences))

        return current_run().memo(("needed queries", needed.ref()), count)

    def distance_options(self, distances: Distances) -> dict[str, Any]:
        heads, table = [*self.kv_heads, *self.group], distances.keys
        sequences, own_heads = (dims if set(dims) & set(table.dims) else [] for dims in (self.sequences, heads))
        biases = {"content_bias": distances.content_bias, "distance_bias": distances.distance_bias}
        return {
            "distance_keys": ops.flatten(table, [sequences, [distances.dim], own_heads, [self.key_dim]]),
            "zero_distance": distances.zero,
            **{name: ops.flatten(bias, [heads, [self.key_dim]]) for name, bias in biases.items() if bias},
        }

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        for_queries = [self.sequences, [self.query_dim], [*self.kv_heads, *self.group]]
        for_keys = [self.sequences, [self.axis], self.kv_heads]
        with kernels.optional_ops():
            y = kernels.composite(native_ops.attention)(
                ops.flatten(query, [*for_queries, [self.key_dim]]),
                ops.flatten(keys, [*for_keys, [self.key_dim]]),
                ops.flatten(values, [*for_keys, self.value_dims]),
                self.query_lengths(),
                einsum=lambda equation, a, b: ops.autocast(functools.partial(tf.einsum, equation), a, b),
                **options,
            )
        groups = [*for_queries, self.value_dims]
        dims = [dim for group in groups for dim in group]
        if any(len(group) != 1 for group in groups):
            widths = [next((x.width(dim) for x in (query, values) if dim in x.dims), None) for dim in dims]
            y = tf.reshape(y, [current_run().width(d) if w is None else w for d, w in zip(dims, widths, strict=True)])
        return Tensor(y, dims, time_dim=query.time_dim)


def _layout(
    query: Tensor, keys: Tensor, values: Tensor, query_dim: Dim, axis: Dim, key_dim: Dim, lengths: dict[str, Tensor]
) -> _Layout | None:
    """None if the native op cannot express these dims."""
    value_dims = values.dims_without(axis, *query.dims_without(key_dim), *keys.dims_without(key_dim))
    of_keys = {*keys.dims, *values.dims}
    of_lengths = [dim for x in lengths.values() for dim in x.dims]
    if query_dim not in query.dims or query_dim in {*of_keys, *of_lengths} or axis in of_lengths:
        return None
    if any(dim.size is None for dim in [key_dim, *value_dims]) or {key_dim, *value_dims} & set(of_lengths):
        return None
    others = [
        dim for dim in dict.fromkeys([*query.dims, *keys.dims, *of_lengths]) if dim not in (query_dim, axis, key_dim)
    ]
    sequences = [dim for dim in others if dim.size is None or dim in of_lengths]
    heads = [dim for dim in others if dim not in sequences]
    kv_heads, group = [dim for dim in heads if dim in of_keys], [dim for dim in heads if dim not in of_keys]
    return _Layout(sequences, query_dim, axis, kv_heads, group, key_dim, value_dims)


def _chunk_mask(query_dim: Dim, axis: Dim, past: Tensor | None, chunks: Chunks) -> Tensor:
    def is_visible(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        start = query if chunks.size == 1 else query // chunks.size * chunks.size
        is_known = key < start + chunks.size
        return is_known if chunks.left_context is None else is_known & (key >= start - chunks.left_context)

    positions = ops.positions(query_dim)
    return ops.outer(is_visible, ops.outer(tf.add, past, positions) if past else positions, ops.positions(axis))


def dot(a: Tensor, b: Tensor, reduce: Sequence[Dim], *, use_mask: bool = True) -> Tensor:
    """The sum of `a * b` over `reduce`, as by `ops.dot`, though perhaps with the beam in another place.

    In a step of a search, all hypotheses of a sequence multiply with the same encoder, which is then not copied.
    """
    beam_dim = a.beam_dim or b.beam_dim or current_run().site.beam_dim
    x, shared = (a, b) if beam_dim in a.dims else (b, a)
    heads, free = x.dims_without(batch_dim, beam_dim, *reduce), shared.dims_without(*x.dims)
    if not (
        kernels.may_fuse_search()
        and beam_dim
        and beam_dim in x.dims
        and batch_dim in x.dims
        and x.dtype == shared.dtype == "float32"
        and len(heads) <= len(reduce) == len(free) == 1
        and not any(dim.is_batch_like for dim in [*heads, *free])
        and set(shared.dims) == {batch_dim, *heads, *reduce, *free}
        and not (use_mask and ops.padded_dims(reduce) and current_run().sizes(reduce[0]).dims != (batch_dim,))
    ):
        return ops.dot(a, b, reduce, use_mask=use_mask)
    head = heads[0] if heads else Dim(1)
    outer = [batch_dim, beam_dim, head]
    time_dim = a.time_dim if a.time_dim not in (None, *reduce) else b.time_dim
    if use_mask:
        # Weights out of a softmax are finite in the padding too, so the other factor's zeros are enough.
        is_finite = x.activated and x.activated.name == "softmax" and x.activated.input.dims[-1] is reduce[0]
        x, shared = x if is_finite else ops.masked(x, 0, reduce), ops.masked(shared, 0, reduce)
    rows, matrices = x.raw_as([*outer, *reduce]), shared.raw_as([batch_dim, head, *reduce, *free])
    y = Tensor(native_ops.beam_product(rows, matrices), [*outer, *free], time_dim=time_dim)
    return y if heads else ops.squeeze(y, [head])


class Summand(NamedTuple):
    """A term of a sum. If it is a product with weights, `factors()` gives the features and those weights."""

    value: Tensor
    factors: Callable[[], tuple[Tensor, tf.Tensor]] | None = None


def additive_energy(x: Tensor, summands: Iterable[Summand], weights: tf.Tensor, out_dim: Dim) -> Tensor | None:
    """`x @ weights` by one op, where `x` is the tanh of the sum of `summands`.

    None unless that is Bahdanau's energy in a step of a search: of keys, a query and, perhaps, projected feedback.
    """
    if not (kernels.may_fuse_search() and out_dim.size == 1):
        return None
    beam_dim, time_dim, size = x.beam_dim, x.time_dim, weights.shape[0]
    if not (beam_dim and time_dim and x.dtype == "float32"):
        return None
    layouts = {
        "keys": [batch_dim, time_dim],
        "query": [batch_dim, beam_dim],
        "feedback": [batch_dim, beam_dim, time_dim],
    }
    if set(x.dims_without(x.feature_dim)) != set(layouts["feedback"]):
        return None
    terms = {}
    for summand in summands:
        term = summand.value
        frames = set(term.dims_without(term.feature_dim))
        role = next((role for role, dims in layouts.items() if set(dims) == frames), None)
        if not role or role in terms or not term.feature_dim or term.feature_dim.size != size:
            return None
        terms[role] = summand
    if not {"keys", "query"} <= terms.keys():
        return None
    dims = layouts["feedback"]
    if "feedback" not in terms:
        feedback, w_feedback = tf.zeros([*map(current_run().width, dims), 0]), tf.zeros([0, size])
    elif factors := terms["feedback"].factors:
        features, w_feedback = factors()
        if w_feedback.shape[0] > _MAX_FEEDBACK_CHANNELS or set(features.dims) != {*dims, features.feature_dim}:
            return None
        feedback = _in_order(features, dims)
    else:
        return None
    with hoisted(weights):
        w_energy = weights[:, 0]
    keys, query = (_in_order(terms[role].value, layouts[role]) for role in ("keys", "query"))
    raw = native_ops.additive_energy(keys, query, feedback, w_feedback, w_energy)
    return Tensor(tf.expand_dims(raw, -1), [*dims, out_dim], time_dim=time_dim, feature_dim=out_dim)


def _in_order(x: Tensor, dims: Sequence[Dim]) -> tf.Tensor:
    return x.raw_as([*dims, x.require_feature_dim()])
