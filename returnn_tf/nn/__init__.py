"""Coarse, dim-aware operations that dict layers and rf both call. They choose kernels by the run's `Target`."""

from returnn_tf.nn.attention import attention, dot
from returnn_tf.nn.beam_pruning import beam_step
from returnn_tf.nn.conv import conv, transposed_conv
from returnn_tf.nn.kv_cache import cached_attention
from returnn_tf.nn.linear import linear
from returnn_tf.nn.losses import cross_entropy
from returnn_tf.nn.norm import batch_norm, layer_norm, rms_norm
from returnn_tf.nn.pointwise import activate, add, dropout, gate
from returnn_tf.nn.recurrent import lstm, lstm_cell, lstm_step
from returnn_tf.nn.weights import embedded, is_embedding, packed, should_pack

__all__ = [
    "activate",
    "add",
    "attention",
    "batch_norm",
    "beam_step",
    "cached_attention",
    "conv",
    "cross_entropy",
    "dot",
    "dropout",
    "embedded",
    "gate",
    "is_embedding",
    "layer_norm",
    "linear",
    "lstm",
    "lstm_cell",
    "lstm_step",
    "packed",
    "rms_norm",
    "should_pack",
    "transposed_conv",
]
