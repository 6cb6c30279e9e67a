"""Fast CPU ops for sequences, each with a fallback made of stock TensorFlow ops. See docs/internals/native-ops.md."""

from returnn_tf.native_ops._affine import affine
from returnn_tf.native_ops._attention import additive_energy, beam_product, cached_attention
from returnn_tf.native_ops._automata import Automata, baum_welch, ctc_automata, viterbi
from returnn_tf.native_ops._ctc import ctc_alignable, ctc_beam_search, ctc_best_path, ctc_greedy_decode, ctc_loss
from returnn_tf.native_ops._ctc_prefix_search import ctc_prefix_search
from returnn_tf.native_ops._depthwise_conv import depthwise_conv
from returnn_tf.native_ops._edit_distance import edit_distance
from returnn_tf.native_ops._fused_step import fused_step
from returnn_tf.native_ops._layer_norm import layer_norm
from returnn_tf.native_ops._library import is_enabled, is_set_up, library_path, set_enabled, sharing_threads, twins_only
from returnn_tf.native_ops._linear import LoopedLinear, linear
from returnn_tf.native_ops._lstm import lstm, lstm_layer, lstm_step
from returnn_tf.native_ops._norms import batch_norm, frame_norm
from returnn_tf.native_ops._packed_linear import PackedLinear
from returnn_tf.native_ops._packed_matrix import EmbeddingTable, MatrixForm, PackedMatrix, WeightsDtype, packed_lstm
from returnn_tf.native_ops._pointwise import gate, pointwise
from returnn_tf.native_ops._prune_beam import prune_beam
from returnn_tf.native_ops._rnnt import rnnt_best_path, rnnt_loss
from returnn_tf.native_ops._sequence_attention import attention
from returnn_tf.native_ops._softmax import best_labels, checked_labels, cross_entropy
from returnn_tf.native_ops._update import UpdateRule, global_norm, update_parameters
from returnn_tf.native_ops._windows import Windows, conv, max_pool, packed_conv

__all__ = [
    "Automata",
    "EmbeddingTable",
    "LoopedLinear",
    "MatrixForm",
    "PackedLinear",
    "PackedMatrix",
    "UpdateRule",
    "WeightsDtype",
    "Windows",
    "additive_energy",
    "affine",
    "attention",
    "batch_norm",
    "baum_welch",
    "beam_product",
    "best_labels",
    "cached_attention",
    "checked_labels",
    "conv",
    "cross_entropy",
    "ctc_alignable",
    "ctc_automata",
    "ctc_beam_search",
    "ctc_best_path",
    "ctc_greedy_decode",
    "ctc_loss",
    "ctc_prefix_search",
    "depthwise_conv",
    "edit_distance",
    "frame_norm",
    "fused_step",
    "gate",
    "global_norm",
    "is_enabled",
    "is_set_up",
    "layer_norm",
    "library_path",
    "linear",
    "lstm",
    "lstm_layer",
    "lstm_step",
    "max_pool",
    "packed_conv",
    "packed_lstm",
    "pointwise",
    "prune_beam",
    "rnnt_best_path",
    "rnnt_loss",
    "set_enabled",
    "sharing_threads",
    "twins_only",
    "update_parameters",
    "viterbi",
]
