"""The base class from which configs derive losses of their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.compat.helpers.numerics import OutputWithActivation
from returnn_tf.compat.helpers.sequences import flatten_with_seq_len_mask
from returnn_tf.compat.objects.call import ShellCall
from returnn_tf.compat.objects.custom_layers import ANY_OPTIONS
from returnn_tf.compat.objects.data import Data
from returnn_tf.network import LayerContext, LossTerms
from returnn_tf.network.exclusions import exclusions_behind
from returnn_tf.network.spec import LOSSES, LossSpec
from returnn_tf.tensor import Tensor


class Loss:
    """A subclass with a `class_name` is a loss by that name. It gives the sum over the batch in `get_value`.

    The attributes that end in "flat" hold the real frames of all sequences, one after the other.
    """

    class_name: Any = None
    recurrent = False
    need_target = True
    _usual_norm_factor: tf.Tensor | None = None

    def __init_subclass__(cls) -> None:
        if vars(cls).get("class_name"):
            register_loss_class(cls)

    def __init__(self, base_network: Any) -> None:
        self.base_network = base_network

    def init(
        self,
        output: Data,
        output_with_activation: OutputWithActivation | None = None,
        target: Data | None = None,
        layer: Any = None,
    ) -> None:
        self.layer, self.target, self.output_with_activation = layer, target, output_with_activation
        self.output = output.copy_with_feature_last() if output.have_feature_axis() else output
        self.output_flat = self._flatten_or_merge(self.output)
        self.output_before_softmax_flat = None
        if output_with_activation and output_with_activation.is_softmax_act_func():
            self.output_before_softmax_flat = self._flatten_or_merge(output.with_values(output_with_activation.x))
        self.target_flat = None if target is None else self._flatten_or_merge(target)
        self.output_seq_lens, self.target_seq_lens = _lengths(output), _lengths(target)
        frames = self.output_flat if target is None else self.target_flat
        self.loss_norm_factor = 1 / tf.cast(tf.shape(frames)[0] if output.have_batch_axis() else 1, tf.float32)
        self._usual_norm_factor = self.loss_norm_factor
        self._check_init()

    def get_value(self) -> tf.Tensor | None:
        raise UserError(f"the loss {self.class_name!r} has no method get_value.")

    def get_error(self) -> tf.Tensor | None:
        """By default the number of frames whose best label is not the target's."""
        if self.target is None:
            return None
        wanted = self.target_flat if self.target.sparse else tf.argmax(self.target_flat, -1)
        is_wrong = tf.not_equal(tf.argmax(self.output_flat, -1), tf.cast(wanted, tf.int64))
        return self.reduce_func(tf.cast(is_wrong, tf.float32))

    def reduce_func(self, loss: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(loss)

    def get_normalization_factor(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.loss_norm_factor)

    @classmethod
    def get_auto_output_layer_dim(cls, target_dim: Any) -> Any:
        return target_dim

    def _check_init(self) -> None:
        """For a subclass to look at its inputs."""

    def _flatten_or_merge(self, x: Any, seq_lens: Any = None, time_major: bool = False) -> tf.Tensor:
        """`x` is a `Data` or, as in older configs, a tensor with its lengths."""
        if not isinstance(x, Data):
            return flatten_with_seq_len_mask(x, seq_lens, time_major=time_major)
        return x.placeholder if _lengths(x) is None else x.get_placeholder_time_flattened()


def register_loss_class(cls: type[Loss], name: str | None = None) -> None:
    def compute(ctx: LayerContext, output: Tensor, target: Tensor | None = None, **options: Any) -> LossTerms:
        with ShellCall(ctx, ctx.beam_dim) as call:
            layer, *targets = map(call.layer, ctx.node.sources)
            loss = cls(base_network=layer.network, **options)
            given = {"output_with_activation": layer.output_before_activation, "layer": layer}
            loss.init(output=layer.output, target=targets[0].output if targets else None, **given)
            values, factor = [loss.get_value(), loss.get_error()], loss.get_normalization_factor()
        score, error = (None if raw is None else Tensor(tf.reduce_sum(raw)) for raw in values)
        # The usual count is the network's too, which knows each sequence's part of it.
        is_usual = factor is loss._usual_norm_factor and exclusions_behind(score, error)
        return LossTerms(score, error, count=None if is_usual else Tensor(tf.reduce_sum(tf.round(1 / factor))))

    def extra_labels(options: Mapping[str, Any]) -> int:
        return cls.get_auto_output_layer_dim(1) - 1

    spec = LossSpec(compute, cls.recurrent, extra_labels)
    spec.options, spec.needs_target = ANY_OPTIONS, cls.need_target
    LOSSES.add_for_config(name or cls.class_name, spec)


def _lengths(x: Data | None) -> tf.Tensor | None:
    return x.get_sequence_lengths() if x and x.have_time_axis() and x.have_batch_axis() else None
