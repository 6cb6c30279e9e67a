"""The E-Branchformer (Kim et al., 2022): attention and a gated convolution side by side."""

from __future__ import annotations

import returnn_tf.frontend as rf
from returnn_tf.frontend.modules.conformer import ConformerPositionwiseFeedForward
from returnn_tf.frontend.modules.convolution import Conv1d
from returnn_tf.frontend.modules.linear import Linear
from returnn_tf.frontend.modules.normalization import LayerNorm
from returnn_tf.frontend.modules.parts import MODEL_DIM, Block, Part, as_dim, attention_options, build_own, given
from returnn_tf.frontend.modules.positional_attention import RelPosSelfAttention

__all__ = ["EBranchformerLayer", "EBranchformerMerge", "FeedForwardConvGated"]


def _depthwise(dim: rf.Dim, kernel_size: int, with_bias: bool = True) -> Conv1d:
    return Conv1d(dim, dim, kernel_size, padding="same", groups=dim.dimension, with_bias=with_bias)


class FeedForwardConvGated(Block):
    """The convolutional gating MLP (cgMLP): a feed-forward block whose gate is a depthwise convolution over time.

    Args:
        out_dim: The features of the input and the output.
        ff_dim: The size of the gate, and of what it gates; by default 3 * `out_dim`.
        kernel_size: The taps of the convolution.
        dropout: The rate on the gated values.
        activation: Applied to both halves.
        gate_activation: Applied to the gate after the convolution.
        with_bias: Whether the linear maps and the convolution have one.
        norm: Applied to the gate before the convolution.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(4, name="model")
        >>> rf.FeedForwardConvGated(model)(rf.ones([time, model]), spatial_dim=time).dims
        (time=5, model=4)
    """

    def __init__(
        self,
        out_dim: rf.Dim,
        *,
        ff_dim: rf.Dim | int | None = None,
        kernel_size: int = 31,
        dropout: float = 0.1,
        activation: Part = rf.gelu,
        gate_activation: Part = rf.identity,
        with_bias: bool = True,
        norm: Part = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout)
        self.ff_dim = hidden_dim = as_dim(ff_dim or out_dim * 3, "ff_dim")
        self.activation = build_own("activation", activation)
        self.gate_activation = build_own("gate_activation", gate_activation)
        self.linear_ff = Linear(out_dim, 2 * hidden_dim, with_bias=with_bias)
        self.norm = build_own("norm", norm, hidden_dim)
        self.conv = _depthwise(hidden_dim, kernel_size, with_bias)
        self.linear_out = Linear(hidden_dim, out_dim, with_bias=with_bias)

    def __call__(self, x: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        both = self.activation(self.linear_ff(x))
        gates, values = rf.split(both, axis=self.linear_ff.out_dim, out_dims=[self.ff_dim, self.ff_dim])
        gates, _ = self.conv(self.norm(gates), in_spatial_dim=spatial_dim)
        return self.linear_out(self._drop(self.gate_activation(gates) * values, self.ff_dim))


class EBranchformerMerge(rf.Module):
    """Joins two branches: their features side by side, plus a depthwise convolution of those, mapped to `out_dim`.

    The branches have the features `in_dim1` and `in_dim2`, and the convolution has `merge_conv_kernel` taps.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(4, name="model")
        >>> x = rf.ones([time, model])
        >>> rf.EBranchformerMerge(in_dim1=model, in_dim2=model, out_dim=model)(x, x, spatial_dim=time).dims
        (time=5, model=4)
    """

    def __init__(self, *, in_dim1: rf.Dim, in_dim2: rf.Dim, out_dim: rf.Dim, merge_conv_kernel: int = 3) -> None:
        super().__init__()
        self.in_dim1, self.in_dim2, self.out_dim, self.concat_in_dim = in_dim1, in_dim2, out_dim, in_dim1 + in_dim2
        self.depthwise_conv_fusion = _depthwise(self.concat_in_dim, merge_conv_kernel)
        self.merge_proj = Linear(self.concat_in_dim, out_dim)

    def __call__(self, x1: rf.Tensor, x2: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        both, _ = rf.concat((x1, self.in_dim1), (x2, self.in_dim2))
        return self.merge_proj(both + self.depthwise_conv_fusion(both, in_spatial_dim=spatial_dim)[0])


class EBranchformerLayer(Block):
    """One E-Branchformer block, for the `encoder_layer` of a `ConformerEncoder`.

    Between two halves of a feed-forward step, self-attention and a cgMLP read the same input, and are merged.

    Args:
        out_dim: The features of the input and the output.
        ff: The feed-forward blocks; by default `ConformerPositionwiseFeedForward`.
        ff_dim: Their hidden size.
        ff_activation: Their activation.
        dropout: The rate in all parts, and on their outputs.
        num_heads: Of the attention.
        self_att: By default `RelPosSelfAttention`.
        att_dropout: The rate on the attention weights.
        cgmlp: By default `FeedForwardConvGated`.
        cgmlp_ff_dim: Its `ff_dim`.
        cgmlp_conv_kernel: Its `kernel_size`.
        merge_conv_kernel: The taps of the convolution that merges the branches.
        norm: The norm before each part, and at the end.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> rf.EBranchformerLayer(model, num_heads=2)(rf.ones([time, model]), spatial_dim=time).dims
        (time=5, model=8)
    """

    def __init__(
        self,
        out_dim: rf.Dim = MODEL_DIM,
        *,
        ff: Part = ConformerPositionwiseFeedForward,
        ff_dim: rf.Dim | int | None = None,
        ff_activation: Part | None = None,
        dropout: float = 0.1,
        num_heads: int = 4,
        self_att: Part = RelPosSelfAttention,
        att_dropout: float = 0.1,
        cgmlp: Part = FeedForwardConvGated,
        cgmlp_ff_dim: rf.Dim | int | None = None,
        cgmlp_conv_kernel: int = 31,
        merge_conv_kernel: int = 3,
        norm: Part = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout)
        ff_options = given(out_dim=out_dim, ff_dim=ff_dim, activation=ff_activation, dropout=dropout)
        self.ffn1, self.ffn2 = (build_own("ff", ff, **ff_options) for _ in range(2))
        heads = attention_options(out_dim, num_heads, att_dropout)
        self.self_att = build_own("self_att", self_att, in_dim=out_dim, **heads)
        gating = given(ff_dim=cgmlp_ff_dim, kernel_size=cgmlp_conv_kernel, dropout=dropout)
        self.cgmlp = build_own("cgmlp", cgmlp, out_dim, **gating)
        widths = dict.fromkeys(["in_dim1", "in_dim2", "out_dim"], out_dim)
        self.merge = EBranchformerMerge(**widths, merge_conv_kernel=merge_conv_kernel)
        self.ffn1_layer_norm, self.ffn2_layer_norm, self.self_att_layer_norm, self.cgmlp_layer_norm = (
            build_own("norm", norm, out_dim) for _ in range(4)
        )
        self.final_layer_norm = build_own("norm", norm, out_dim)

    def __call__(self, inp: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        x = inp + 0.5 * self._drop(self.ffn1(self.ffn1_layer_norm(inp)))
        attended = self._drop(self.self_att(self.self_att_layer_norm(x), axis=spatial_dim))
        gated = self._drop(self.cgmlp(self.cgmlp_layer_norm(x), spatial_dim=spatial_dim))
        x = x + self._drop(self.merge(attended, gated, spatial_dim=spatial_dim))
        x = x + 0.5 * self._drop(self.ffn2(self.ffn2_layer_norm(x)))
        return self.final_layer_norm(x)
