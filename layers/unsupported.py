"""The layer classes and units that are not supported, each with its reason. docs/reference/upstream.md lists them."""

from returnn_tf.layers.rec.cells import CELLS
from returnn_tf.network.spec import LAYERS

_REASONS = {
    "it exists only for Theano": ["associative_lstm", "downsample", "upsample"],
    "current upstream lacks it too, so the config must define it": [
        "addonehot",
        "fast_bw_factored",
        "gauss_weighting",
        "hmm_factorization",
        "name_axis",
        "reverse_sequence",
        "sampled_logits",
        "sampling",
        "self_attention_share_kv",
    ],
    "its computation is in the outside package tfSi6Proc": [
        "mask_based_gevbeamforming",
        "mask_based_mvdrbeamforming",
        "parametric_wiener_filter",
    ],
    "it belongs to the old segmental models, whose input layers upstream no longer builds": [
        "apply_length_distribution",
        "classes_to_length_distribution",
        "classes_to_length_distribution_global",
        "classes_to_segments",
        "flatten_time",
        "normalize_length_scores",
        "segment_alignment",
        "segment_input",
        "swap_time_feature",
        "unsegment_input",
    ],
    "it adds a loss while gradients are computed, and here the objective is fixed before that": [
        "synthetic_gradient",
        "tikhonov_regularization",
    ],
    "layers write nothing to TensorBoard; 'hdf_dump' saves any layer's output": [
        "framewise_statistics",
        "image_summary",
    ],
    "random numbers have no state here; the 'random' layer takes a 'seed'": ["random_state_init"],
}

for _reason, _names in _REASONS.items():
    LAYERS.refuse(_names, _reason)

CELLS.refuse(["nativelstm2storestates"], "it comes from a fork of upstream")
CELLS.refuse(
    ["blocksparselstm", "blocksparsemultiplicativemultisteplstm"], "its kernels are in the outside package blocksparse"
)
