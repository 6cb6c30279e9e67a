"""Losses for large vocabularies that look at the true label and a sample of the others."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.base.files import read_text
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.base.text import split_lines
from returnn_tf.layers.basic.linear import linear, softmax
from returnn_tf.layers.losses.frames import cross_entropy
from returnn_tf.layers.losses.pairing import frame_errors, lined_up, real_frames
from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.tensor import Tensor, ops

__all__ = ["sampling_loss"]

_SAMPLERS = "log_uniform", "uniform", "learned_unigram", "fixed_unigram"


@loss("sampling_loss", mentions=["input"])
def sampling_loss(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor,
    *,
    num_sampled: int = 128,
    num_splits: int = 1,
    sampler: str = "log_uniform",
    sampler_args: Mapping[str, Any] | None = None,
    nce_loss: bool = False,
    nce_log_norm_term: float = 0.0,
    remove_accidental_hits: bool | None = None,
    use_full_softmax: bool = False,
) -> LossTerms:
    """On a `softmax` or `linear` layer: the sampled softmax (Jean et al., 2015), or noise-contrastive estimation.

    The frames of a batch fall into `num_splits` parts, and each part draws `num_sampled` different classes.
    By default, a drawn class that is the true one is removed for the softmax, but not for NCE.
    """
    if sampler not in _SAMPLERS:
        raise unknown("sampler", sampler, _SAMPLERS)
    if use_full_softmax:
        return cross_entropy(ctx, output, target)
    if not target.sparse_dim:
        raise UserError(f"the target must hold labels, but is {target}.")
    scores, target = lined_up(ops.logits_of(output) or output, target)
    size = scores.dims[-1].size or 0
    if not 1 <= num_sampled <= size or num_splits < 1:
        raise UserError(f"cannot draw {num_splits} times {num_sampled} different classes out of {size}.")
    weights, bias = _parameters(ctx, size)
    inputs, labels = real_frames(ctx.layer("input"), target.dims), real_frames(target, target.dims)[:, 0]
    probabilities = _probabilities(ctx, sampler, size, labels, num_sampled, sampler_args or {})
    removes_hits = not nce_loss if remove_accidental_hits is None else remove_accidental_hits

    def total(x: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
        drawn, log_chances = draw_classes(probabilities, num_sampled, ctx.random_seed())
        offsets = bias - log_chances - nce_log_norm_term
        right = tf.reduce_sum(x * tf.gather(weights, true), 1) + tf.gather(offsets, true)
        wrong = tf.matmul(x, tf.gather(weights, drawn), transpose_b=True) + tf.gather(offsets, drawn)
        if removes_hits:
            wrong = tf.where(tf.equal(true[:, None], drawn), wrong.dtype.min, wrong)
        if nce_loss:
            return tf.reduce_sum(tf.nn.softplus(-right)) + tf.reduce_sum(tf.nn.softplus(wrong))
        logits = tf.concat([right[:, None], wrong], 1)
        return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.zeros_like(true), logits))

    bounds = [tf.size(labels) // num_splits * part for part in range(num_splits)] + [tf.size(labels)]
    totals = [total(inputs[start:end], labels[start:end]) for start, end in itertools.pairwise(bounds)]
    return LossTerms(Tensor(tf.add_n(totals)), frame_errors(scores, target))


def draw_classes(probabilities: tf.Tensor, count: int, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`count` classes without replacement, and for every class the log of its chance to be among them.

    Each class arrives after an exponential time at its own rate, and the first `count` are drawn. The chance is that of
    arriving before the first one that is left out, so that dividing by it gives sums without bias.
    """
    uniform = tf.random.stateless_uniform(probabilities.shape, seed, 1e-30, 1.0, tf.float64)
    first = tf.math.top_k(tf.concat([tf.math.log(uniform) / probabilities, [-np.inf]], 0), count + 1)
    return first.indices[:count], tf.cast(tf.math.log(-tf.math.expm1(probabilities * first.values[-1])), tf.float32)


def _parameters(ctx: LayerContext, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The layer's weights [V, I] and bias."""
    node, x = ctx.node.sources[0].node, ctx.layer("input")
    if node.spec.function not in (linear, softmax) or x.sparse_dim:
        raise UserError("this loss belongs on a 'softmax' or 'linear' layer with a dense input.")
    owner, inputs = LayerContext(ctx.builder, node), x.require_feature_dim()
    if node.options.get("use_transposed_weights"):
        weights = owner.param("W", [size, inputs])
    else:
        weights = tf.transpose(owner.param("W", [inputs, size]))
    return weights, owner.param("b", [size]) if node.options.get("with_bias", True) else tf.zeros([size])


def _probabilities(
    ctx: LayerContext, sampler: str, size: int, labels: tf.Tensor, num_sampled: int, options: Mapping[str, Any]
) -> tf.Tensor:
    check_options(options, keyword_options(_fixed_counts) if sampler == "fixed_unigram" else {})
    if sampler == "fixed_unigram":
        counts = _fixed_counts(**options)
        if len(counts) != size or not (counts >= 0).all() or np.count_nonzero(counts) < num_sampled:
            raise UserError(f"'sampler_args' must give {size} counts, none below 0 and at least {num_sampled} above.")
    elif sampler == "learned_unigram":
        seen = ctx.run.params.state(f"{ctx.node.path}/labels", size, per_epoch=False)
        counts = tf.reduce_sum(seen, 0)
        if ctx.run.train:
            ctx.assign(seen, tf.tensor_scatter_nd_add(counts, labels[:, None], tf.ones_like(labels, tf.float32))[None])
        counts += 1
    else:
        counts = np.ones(size) if sampler == "uniform" else np.log1p(1 / np.arange(1, size + 1))
    counts = tf.cast(counts, tf.float64)
    return counts / tf.reduce_sum(counts)


def _fixed_counts(
    *, unigrams: Sequence[float] = (), vocab_file: str = "", distortion: float = 1.0, num_reserved_ids: int = 0
) -> np.ndarray:
    """Each line of the file ends with a comma and a count."""
    if vocab_file:
        try:
            rows = csv.reader(split_lines(read_text(vocab_file)), quoting=csv.QUOTE_NONE)
            unigrams = [float(row[-1]) for row in rows if row]
        except (ValueError, csv.Error) as error:
            raise UserError(f"a line of {vocab_file!r} does not end with a count: {error}.") from error
    return np.concatenate([np.zeros(num_reserved_ids), np.array(unigrams, float) ** distortion])
