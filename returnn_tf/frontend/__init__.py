"""Models as Python calls: `import returnn_tf.frontend as rf`. See docs/guide/rf.md."""

# ruff: noqa: F403, F405
from returnn_tf.frontend import audio, init, nested
from returnn_tf.frontend.audio import stft
from returnn_tf.frontend.backend import *
from returnn_tf.frontend.containers import *
from returnn_tf.frontend.functions.activations import *
from returnn_tf.frontend.functions.arithmetic import *
from returnn_tf.frontend.functions.building import *
from returnn_tf.frontend.functions.complex_numbers import *
from returnn_tf.frontend.functions.control import *
from returnn_tf.frontend.functions.convolution import *
from returnn_tf.frontend.functions.creation import *
from returnn_tf.frontend.functions.dims import *
from returnn_tf.frontend.functions.durations import *
from returnn_tf.frontend.functions.gradients import *
from returnn_tf.frontend.functions.indexing import *
from returnn_tf.frontend.functions.losses import *
from returnn_tf.frontend.functions.randomness import *
from returnn_tf.frontend.functions.recomputation import *
from returnn_tf.frontend.functions.recurrence import *
from returnn_tf.frontend.functions.reduction import *
from returnn_tf.frontend.functions.shapes import *
from returnn_tf.frontend.functions.slicing import *
from returnn_tf.frontend.lowering.compiled import *
from returnn_tf.frontend.module import *
from returnn_tf.frontend.parameter import *
from returnn_tf.frontend.parametrization import *
from returnn_tf.frontend.precision import *
from returnn_tf.frontend.run_context import *
from returnn_tf.frontend.settings import *
from returnn_tf.frontend.tensor import *
from returnn_tf.frontend.tensor_array import *
from returnn_tf.network import single_step_dim
from returnn_tf.tensor import Dim, batch_dim

# isort: split
# The modules are written with all of the above.
from returnn_tf.frontend.cache import *
from returnn_tf.frontend.debug import *
from returnn_tf.frontend.functions.dependencies import *
from returnn_tf.frontend.modules import *
from returnn_tf.frontend.pretrained import *

# The reference lists the names under these headings.
# fmt: off
__all__ = [  # noqa: RUF022
    # Tensors and dims
    "Tensor", "Dim", "batch_dim", "single_step_dim", "State", "TensorDict", "TensorArray",
    # Making tensors
    "cast", "constant", "convert_to_tensor", "copy", "full", "linspace_over_dim", "ones", "ones_like", "range_over_dim",
    "range_over_dim_strided", "range_over_merged_dims", "zeros", "zeros_like", "fill",
    # Arithmetic
    "add", "ceil_divide", "clip_by_value", "combine", "combine_bc", "compare", "compare_bc", "equal", "floor_divide",
    "greater", "greater_equal", "lerp", "less", "less_equal", "log_add_exp", "logical_and", "logical_or", "maximum",
    "minimum", "mod", "mul", "not_equal", "opt_logical_and", "opt_logical_or", "pow", "squared_difference", "sub",
    "true_divide", "where", "complex_as_real", "make_complex", "real_as_complex",
    # Activations
    "abs", "ceil", "cos", "elu", "exp", "expm1", "floor", "gating", "gelu", "identity", "is_finite", "is_infinite",
    "is_neg_infinite", "log", "log1p", "log_sigmoid", "log_softmax", "logical_not", "neg", "reciprocal", "relu",
    "relu_square", "round", "rsqrt", "safe_log", "scaled_gradient", "scaled_gradient_ext", "selu", "sigmoid", "silu",
    "sin", "softmax", "softplus", "sqrt", "square", "stop_gradient", "swish", "tanh",
    # Reductions and products
    "cumsum", "dot", "matmul", "moments", "normalize", "reduce", "reduce_all", "reduce_any", "reduce_argmax",
    "reduce_argmin", "reduce_logmeanexp", "reduce_logsumexp", "reduce_max", "reduce_mean", "reduce_min", "reduce_out",
    "reduce_sum", "search_sorted", "sort", "top_k", "top_k_mask", "top_p_mask",
    # Lengths and masks
    "dim_match_priority_when_needed", "last_frame_position_of_dim", "masked_fraction_of_shape", "num_elements_of_shape",
    "replace_dim", "replace_dim_v2", "sequence_mask", "set_sparse_dim",
    # Shapes and slices
    "concat", "concat_features", "cum_concat_step", "expand_dim", "expand_dims", "merge_dims", "reshape", "split",
    "split_dims", "squeeze", "stack", "unstack", "pad", "reverse_sequence", "shift_left", "shift_right", "slice",
    "slice_update", "window", "expand_make_non_empty",
    # Indexing
    "gather", "masked_scatter", "masked_select", "one_hot", "pack_padded", "pad_packed", "repeat", "scatter",
    "scatter_argmax", "scatter_count", "scatter_logmeanexp", "scatter_logsumexp", "scatter_mean", "sparse_to_dense",
    # Random numbers
    "dropout", "dropout_broadcast_default", "random", "random_choice_without_replacement", "random_normal",
    "random_truncated_normal", "random_uniform", "set_random_seed", "random_choice_with_replacement",
    "get_random_state", "set_random_state", "get_static_step_based_seed", "reset_step_random_state",
    # Losses
    "cross_entropy", "ctc_best_path", "ctc_greedy_decode", "ctc_loss", "edit_distance", "have_edit_distance",
    "label_smoothed_log_prob_gradient", "label_smoothing", "smooth_one_hot", "rnnt_loss",
    # Durations
    "ctc_durations_from_path", "ctc_no_label_loop_blank_durations_from_path", "limit_repeats",
    # Gradients
    "gradient", "set_requires_gradient", "stop_gradient_scope", "gradient_checkpoint_scope",
    # Loops and branches
    "assert_", "cond", "control_flow_ctx", "get_current_control_flow_ctx", "scan", "while_loop",
    # Modules and parameters
    "Functional", "Module", "Parameter", "init", "ModuleList", "ParameterList", "Sequential", "sequential", "IEncoder",
    "ISeqDownsamplingEncoder", "ISeqFramewiseEncoder", "build_dict", "build_from_dict",
    "set_parameter_copy_behavior_ctx", "setup_post_hook_on_method",
    # Parametrizations
    "weight_dropout", "weight_noise", "WeightDropout", "WeightNoise", "is_parametrized", "register_parametrization",
    "remove_parametrization",
    # Schedules and running means
    "PiecewiseLinear", "PiecewiseLinearStepwiseScheduler", "RunningMean",
    # Linear maps and norms
    "Embedding", "Linear", "FeedForward", "FeedForwardGated", "BatchNorm", "GroupNorm", "GroupNormSpatial", "LayerNorm",
    "Normalize", "RMSNorm",
    # Convolution and pooling
    "Conv1d", "Conv2d", "Conv3d", "TransposedConv1d", "TransposedConv2d", "TransposedConv3d", "calc_conv_out_length",
    "conv", "make_conv_out_spatial_dims", "max_pool", "max_pool1d", "pool", "pool1d", "pool2d", "pool3d",
    "transposed_conv", "calc_transposed_conv_out_length", "make_transposed_conv_out_spatial_dims",
    # LSTMs
    "LSTM", "LstmState", "ZoneoutLSTM", "lstm",
    # Attention
    "CausalSelfAttention", "CausalSelfAttentionState", "CrossAttention", "SelfAttention", "SelfAttentionBase",
    "dot_attention", "RelPosCausalSelfAttention", "RelPosSelfAttention", "RotaryPosCausalSelfAttention",
    "RotaryPosSelfAttention", "LearnedRelativePositionalEncoding", "relative_positional_encoding",
    "sinusoidal_encoding", "sinusoidal_positional_encoding",
    # Transformers and Conformers
    "TransformerDecoder", "TransformerEncoder", "TransformerDecoderLayer", "TransformerEncoderLayer",
    "ConformerConvBlock", "ConformerConvSubsample", "ConformerEncoder", "ConformerEncoderLayer",
    "ConformerPositionwiseFeedForward", "ConformerEncoderV2", "ConformerFrontend", "EBranchformerLayer",
    "EBranchformerMerge", "FeedForwardConvGated", "llama_folder", "load_llama", "load_wav2vec2", "load_whisper",
    # Transducers
    "Transducer", "LstmPredictionNetwork", "ContextPredictionNetwork", "JointNetwork", "TransducerResult",
    "transducer_search",
    # Search and state
    "ShallowFusion", "CtcPrefixScorer",
    "SearchResult", "beam_search", "ctc_search", "with_kept_state", "nested",
    # Audio
    "stft", "audio",
    # Running a step
    "RunCtx", "get_run_ctx", "init_forward_step_run_ctx", "init_train_step_run_ctx", "reset_run_ctx", "compile",
    "get_selected_backend", "is_executing_eagerly", "select_backend", "Cache", "Loss", "get_run_ctx_step",
    # Mixed precision
    "AmpPolicy", "amp_cast_compute", "amp_cast_float32", "get_amp_policy", "set_amp_policy", "set_amp_policy_ctx",
    # Defaults
    "behavior_version", "copy_to_device", "get_default_array_index_dtype", "get_default_device",
    "get_default_dim_size_device", "get_default_float_dtype", "get_default_int_dtype", "is_float_dtype",
    "set_default_device", "set_default_device_ctx", "set_default_float_dtype", "set_default_float_dtype_ctx",
    "use_config", "use_mask_default",
    # Debugging
    "PyTracer", "check_py_traces_rf_to_pt_equal", "compare_traces", "get_tensor_consumers", "get_tensor_dependencies",
    "walk_tensor_consumers",
]
# fmt: on
