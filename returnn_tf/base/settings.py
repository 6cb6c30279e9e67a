"""Every config key that the framework knows, declared once. The reference of keys is generated from this file."""

# ruff: noqa: PIE794 (`_key` is set anew for each topic)

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.base.setting_keys import Key, Topic

if TYPE_CHECKING:
    from returnn_tf.base.config import Config

__all__ = [
    "IGNORED_KEYS",
    "KEYS",
    "KNOWN_KEYS",
    "ONLY_VALUES",
    "REFUSED_KEYS",
    "REFUSED_WITH_BACKEND",
    "UNREAD_WITH_BACKEND",
    "Settings",
]

NET_DICT = "tensorflow-net-dict"
BACKENDS = NET_DICT, "tensorflow", "torch"


@dataclasses.dataclass(frozen=True)
class Settings:
    """A typed, read-only view of a config, with an attribute for each key. `config.settings` gives it.

    A value is looked up and converted each time that it is asked for. So the view follows what pretraining stages and
    config code change, and a value of the wrong type is an error only for a task that needs it.

    >>> from returnn_tf.base import Config
    >>> settings = Config({"learning_rate": "1e-3"}).settings
    >>> settings.learning_rate, settings.num_epochs, settings.is_set(Settings.num_epochs)
    (0.001, 5, False)
    """

    config: Config

    _key = Topic("Every task")
    task = _key.text(
        "train", "One of `train`, `eval`, `forward`, `search`, `compute_priors` and `hyper_param_tuning`, in any case"
    )
    backend = _key.text(
        NET_DICT,
        'Whose rules an rf model trains by: `"torch"` and `"tensorflow"` choose those of RETURNN\'s other engines',
    )
    device = _key.text("default", '`"cpu"`, `"gpu"`, or a card such as `"cuda:1"`. By default a GPU, if there is one')
    random_seed = _key.int(1, "Seeds initial values, dropout and gradient noise. Datasets have their own seeds")
    behavior_version = _key.int(None, "Which of RETURNN's rules hold. By default 0 for a layer dict, and 16 for rf")
    mask_padding = _key.bool(
        True, "Give each sequence the result that it would get alone, whatever else is in its batch"
    )
    hyper_param_tuning = _key.any("dict", "The options of the task of this name")
    startup_callback = _key.any("function", "Called with `config` before the task opens its datasets")
    weights_dtype = _key.text(
        "auto",
        'Outside of training, the type of the weights in matrix products on a CPU: `"float32"`, `"bfloat16"` or '
        '`"int8"`. `"auto"` is the smallest that loses nothing',
    )
    overwrite_outputs = _key.bool(False, "Let the task replace its output files, as the flag `--overwrite` does")
    stall_warning_seconds = _key.float(300.0, "Warn when the task has made no progress for this long")

    _key = Topic("Logging")
    log = _key.list("str", (), "Files that the log is appended to. `$date` in a name becomes the time of the start")
    log_verbosity = _key.list(
        "int", (3,), "From 0 (errors) to 5 (each batch). A list has a number for each file, then for the terminal"
    )
    tf_log_dir = _key.any("str or bool", "The folder for TensorBoard's events and for profiles")
    log_grad_norm = _key.flag('Write the global norm of the gradient to TensorBoard and, with "torch", to the scores')
    debug_grad_summaries = _key.flag("Write statistics of each parameter and its gradient to TensorBoard")
    store_tf_profile = _key.flag("Profile some steps with TensorFlow's profiler")

    _key = Topic("Datasets")
    train = _key.any("dataset", "The training set")
    dev = _key.any("dataset", "A dataset that is scored after each epoch")
    eval = _key.any("dataset", "Another one, and the default for forwarding and search")
    eval_datasets = _key.any("dict", "Further datasets that are scored after each epoch, by name")
    need_data = _key.bool(True, "With `False`, `train`, `dev` and `eval` are not loaded")
    batching = _key.text(None, "The default `seq_ordering` of `train`")
    dataset_random_seed_offset = _key.int(None, "The default `random_seed_offset` of all datasets")
    window = _key.int(
        None, "The default `window` of `train`, `dev` and `eval`: how many frames are stacked as features"
    )
    context_window = _key.any(
        "int or dict", "The default `context_window` of those: frames that widen each chunk or sequence"
    )
    lm_dataset_debug_limit_line_count = _key.int(None, "An `LmDataset` reads only this many lines")
    sprint_trainer_exec_path = _key.text(None, 'RASR\'s trainer, for a dataset given as `"sprint:ARGUMENTS"`')

    _key = Topic("Batches")
    batch_size = _key.any("int or dict", "The most frames in a batch, padding included", 1)
    max_seqs = _key.any("int", "The most sequences in a batch")
    max_seq_length = _key.any("int or dict", "Drop longer sequences of `train` and `dev`")
    min_seq_length = _key.any("int or dict", "Drop shorter sequences of `train`")
    chunking = _key.any(
        "str or tuple", '`"SIZE:STEP"`: train on windows of SIZE frames, of which one starts every STEP frames'
    )
    min_chunk_size = _key.any("int or dict", "A chunk after the first starts only while more frames than this are left")

    _key = Topic("The network")
    network = _key.any("dict", "The layers, by name")
    extern_data = _key.any("dict", "The dims and the type of each data key")
    num_inputs = _key.int(None, "The size of the input, for a config without `extern_data`")
    num_outputs = _key.any(
        "int or dict", "The number of classes, or the size of each data key, for a config without `extern_data`"
    )
    sparse_input = _key.bool(False, "`num_inputs` is a number of labels, not of features")
    default_input = _key.text("data", "The key of `extern_data` that the name `data` stands for in a network")
    target = _key.text("classes", "The data key that losses compare with, where a layer names none")
    param_dropout = _key.float(0.0, "Dropout on the parameters of each layer that does not set this itself")
    param_dropout_min_ndim = _key.float(0.0, "Only parameters with at least this many axes get `param_dropout`")
    param_variational_noise = _key.float(
        0.0, "The deviation of noise on the parameters of each layer that does not set this itself"
    )
    optimize_move_layers_out = _key.bool(
        True, "Compute the layers of a loop that need no earlier step for all steps at once"
    )
    search_train_network_layers = _key.list(
        "str", (), "Layers that training also builds in search mode, for minimum risk training"
    )
    tf_native_ctc_zero_infinity = _key.bool(True, "The native CTC loss leaves out a sequence that has no alignment")

    _key = Topic("rf models")
    get_model = _key.any("function", "Returns the model, an `rf.Module`")
    train_step = _key.any("function", "Runs the model on a batch, and marks the losses")
    forward_step = _key.any("function", "Runs the model on a batch, and marks the outputs")
    model_outputs = _key.any("dict", "The dims and the type of each output that `forward_step` marks")
    forward_callback = _key.any(
        "object or function", "Receives the outputs of each sequence, in place of an output file"
    )
    compiled_from_rf = _key.flag("`summary --net-dict` sets it: the layer dicts come from rf, and run by its rules")
    train_network = _key.any("dict", "With `compiled_from_rf`: the layers of a training step")
    eval_network = _key.any("dict", "With `compiled_from_rf`: the layers that score a dataset")

    _key = Topic("rf modules")
    rf_dropout_broadcast = _key.bool(True, "The dropout of rf's modules has one mask for all sequences and frames")
    rf_att_dropout_broadcast = _key.bool(
        None, "The same for attention weights. By default `rf_dropout_broadcast`, or by the version"
    )
    rf_use_mask = _key.bool(
        None, "Whether rf's functions mask padding. They do, but with `mask_padding = False` only from version 23"
    )
    rf_use_mask_conv = _key.bool(None, "The same for `rf.conv` alone. `rf_use_mask` wins over this and the following")
    rf_use_mask_transposed_conv = _key.bool(None, "The same for `rf.transposed_conv`")
    rf_use_mask_pool = _key.bool(None, "The same for `rf.pool`")
    rf_use_mask_window = _key.bool(None, "The same for `rf.window`")
    rf_use_mask_stft = _key.bool(None, "The same for `rf.stft`")
    rf_use_mask_scatter = _key.bool(None, "The same for `rf.scatter`")
    rf_use_mask_BatchNorm = _key.bool(None, "The same for `rf.BatchNorm`, which by default masks in all versions")
    rf_conformer_conv_norm_use_mask = _key.bool(
        None, "Whether the batch norm of a Conformer's convolution block leaves padding out"
    )
    rf_use_consistent_same_padding = _key.bool(
        None, 'Strided `"same"` padding does not depend on the longest sequence of the batch'
    )
    rf_scatter_use_fixed_masking = _key.bool(
        None, "`rf.scatter` leaves padded frames out. With `mask_padding = False`, from version 25"
    )
    rf_specaugment_num_masks_per_seq = _key.bool(
        None, "Time masks go by each sequence's length. With `mask_padding = False`, from version 28"
    )
    rf_batch_norm_distributed = _key.bool(
        False, "The default of `rf.BatchNorm`'s `distributed`, which is an error in training on several devices"
    )
    rf_moments_use_fixed_masking = _key.bool(
        None, "The mean of `rf.moments` obeys `use_mask=False`. With `mask_padding = False`, from version 34"
    )
    rf_moments_float32 = _key.bool(None, "`rf.moments` of a 16-bit tensor are in float32. By default from version 32")

    _key = Topic("Training")
    num_epochs = _key.int(5, "The last epoch. 0 means no end")
    calculate_exp_loss = _key.bool(False, "Also report each score's exponential, the perplexity, as `<score>:exp`")
    tf_amp = _key.any("str or dict", 'Mixed precision: `"bfloat16"` or `"float16"`')
    jit_compile = _key.bool(False, "Compile the training step with XLA, on batches that are padded to a few lengths")
    jit_max_buckets = _key.int(32, "For how many shapes of a batch XLA compiles. Further ones run without it")
    round_num_seqs = _key.bool(
        False, "Close each training batch at 1, 2, 3, 4, 6, 8, 12, 16, ... sequences, so that XLA meets fewer shapes"
    )
    stop_on_nonfinite_train_score = _key.bool(
        True, "Stop at a loss that is NaN or infinite, and save the step for `replay`"
    )
    debug_add_check_numerics_ops = _key.flag("Also stop and save at a gradient that is not finite")

    _key = Topic("Optimizers")
    optimizer = _key.any("str or dict", "The optimizer's name, or a dict of its `class` and options. By default SGD")
    optimizer_epsilon = _key.float(None, "The default `epsilon` of the optimizer")
    adam = _key.flag("Use Adam, if `optimizer` is not set")
    nadam = _key.flag("Use Nadam, if `optimizer` is not set")
    adadelta = _key.flag("Use Adadelta, if `optimizer` is not set")
    adagrad = _key.flag("Use Adagrad, if `optimizer` is not set")
    rmsprop = _key.feature("bool or float", "Use RMSProp, if `optimizer` is not set. A number is its decay")
    momentum = _key.float(0.0, "The default `momentum` of the optimizer. Alone, it selects SGD with momentum")
    decouple_constraints = _key.bool(False, "Apply penalties such as `L2` outside the optimizer, as weight decay")

    _key = Topic("Gradients")
    accum_grad_multiple_step = _key.int(1, "Sum the gradients of this many batches for one update")
    maximize_grad_norm = _key.float(0.0, "Subtract the norm of all gradients, times this, from the loss. It is slow")
    gradient_noise = _key.float(0.0, "Add truncated normal noise of this deviation")
    gradient_clip = _key.float(0.0, "Limit each value")
    gradient_clip_norm = _key.float(0.0, "Limit the norm of each parameter's gradient")
    gradient_clip_avg_norm = _key.float(0.0, "Limit that norm divided by the parameter's size")
    gradient_clip_global_norm = _key.float(0.0, "Scale by this limit / the global norm, if that is below 1")
    gradient_nan_inf_filter = _key.float(0.0, "Replace NaN and inf by 0")
    grad_norm_to_clip_to_zero = _key.float(0.0, "Make the gradient 0 if the global norm is above this")
    global_norm_tag = _key.text(None, "The global norm is that of the parameters with this tag")
    gradient_clip_global_norm_tag = _key.text(None, "The same for `gradient_clip_global_norm` alone")

    _key = Topic("Learning rate")
    learning_rate = _key.float(1.0, "The rate of the first epoch")
    learning_rates = _key.any("list or dict", "The rates of the first epochs, or rates by epoch")
    learning_rate_file = _key.text(None, "The file that keeps the rate and the scores of each epoch")
    dynamic_learning_rate = _key.any(
        "function or dict", "The rate of each step, from the step's number and the epoch's rate"
    )
    learning_rate_control = _key.text(
        "constant", "When the rate decays: `constant`, `newbob`, `newbob_rel`, `newbob_abs` or `newbob_multi_epoch`"
    )
    learning_rate_control_error_measure = _key.list("str", (), "The score to go by. By default `dev_score`")
    learning_rate_control_min_num_epochs_per_new_lr = _key.int(0, "Hold each rate for this many epochs")
    learning_rate_control_relative_error_relative_lr = _key.bool(
        False, "Also divide a relative change by rate / `learning_rate`"
    )
    min_learning_rate = _key.float(0.0, "The floor of the decay")
    newbob_learning_rate_decay = _key.any("float or function", "The factor of a decay, or a function of the rate", 0.5)
    newbob_learning_rate_growth = _key.any("float or function", "The same for an epoch without a decay", 1.0)
    learning_rate_decay = _key.any(
        "float or function", "Another name of `newbob_learning_rate_decay`, which wins over that"
    )
    learning_rate_growth = _key.any(
        "float or function", "Another name of `newbob_learning_rate_growth`, which wins over that"
    )
    newbob_error_threshold = _key.float(-0.01, "`newbob_abs` decays if the score changes by more than this")
    newbob_relative_error_threshold = _key.float(-0.01, "The other rules decay if its relative change is above this")
    newbob_relative_error_grow_threshold = _key.float(
        None, "`newbob_multi_epoch` grows only below this. By default the threshold above"
    )
    newbob_relative_error_div_by_old = _key.bool(False, "A change is relative to the old score, not to the new one")
    newbob_multi_num_epochs = _key.int(5, "`newbob_multi_epoch` takes the mean change over this many epochs")
    newbob_multi_update_interval = _key.int(
        None, "It decides every this many epochs. By default `newbob_multi_num_epochs`"
    )

    _key = Topic("Checkpoints")
    model = _key.text(None, "The path that the names of the run's checkpoints start with")
    load = _key.text(None, "A checkpoint to use, or to start from when the run has none of its own")
    load_epoch = _key.int(0, "Use the run's checkpoint of this epoch. By default the newest")
    epoch = _key.int(0, "The same, for tasks other than training")
    start_epoch = _key.text("auto", "Train from this epoch on, and set later checkpoints aside. By default, resume")
    allow_random_model_init = _key.bool(False, "Let a task other than training run without a checkpoint")
    import_model_train_epoch1 = _key.text(None, "A checkpoint with all parameters, from which a new run starts")
    preload_from_files = _key.any("dict", "Checkpoints that each give some of the parameters")
    load_ignore_missing_vars = _key.bool(False, "Parameters that the checkpoint lacks keep their initial values")
    use_last_best_model = _key.feature(
        "bool or dict", "Start an epoch from the best earlier checkpoint, if the last one's score is worse"
    )
    save_interval = _key.int(1, "Save every this many epochs, and the last")
    save_interval_seconds = _key.float(0.0, "Also save in the middle of an epoch, this long after the last save")
    save_epoch1_initial_model = _key.bool(False, "Save the initial parameters as epoch 0")
    cleanup_old_models = _key.feature(
        "bool or dict", "Delete checkpoints but for `keep_last_n`, `keep_best_n` and the epochs in `keep`"
    )

    _key = Topic("Pretraining")
    get_network = _key.any("function", "Returns the layer dict of the epoch that it is given")
    pretrain = _key.feature("str or dict", 'Grow the network in the first epochs: `"default"`, or a dict of options')
    pretrain_construction_algo = _key.any(
        "str or function", "The option `construction_algo`, where `pretrain` lacks it"
    )
    pretrain_repetitions = _key.any("int, list or dict", "The option `repetitions`, where `pretrain` lacks it")
    pretrain_copy_output_layer = _key.any("bool or str", "The option `copy_output_layer`, where `pretrain` lacks it")
    pretrain_greedy = _key.any("bool", "An error if true: only RETURNN's Theano back end had it")
    pretrain_learning_rate = _key.float(None, "The rate during pretraining. By default `learning_rate`")
    use_learning_rate_control_always = _key.flag("Let `learning_rate_control` choose the rate during pretraining too")

    _key = Topic("Clusters")
    tf_distribute = _key.any("bool or dict", "Train on several devices or machines: `True`, or a dict of options")
    use_horovod = _key.flag("Train on several workers, as the keys for Horovod say")
    horovod_dataset_distribution = _key.text(
        "shard", '`"shard"`: workers share the batches. `"random_seed_offset"`: each has its own order'
    )
    horovod_reduce_type = _key.text("grad", '`"grad"` sums the gradients, and `"param"` averages the parameters')
    horovod_param_sync_step = _key.int(1, "Average the parameters every this many steps")
    horovod_param_sync_time_diff = _key.float(0.0, "Or every this many seconds")
    horovod_avg_grad = _key.flag("Take the mean of the workers' gradients, not their sum")
    horovod_scale_lr = _key.flag("Multiply the learning rate by the number of workers")

    _key = Topic('With `backend = "torch"`')
    torch_amp = _key.any("str or dict", 'Mixed precision: `"bfloat16"` or `"float16"`, or a dict with that `dtype`')
    grad_scaler = _key.any("dict", "The options of loss scaling, which `torch_amp` brings unless this is `None`")
    torch_distributed = _key.any("dict", "Train on several workers, each with its own order of the data")
    default_float_dtype = _key.text(
        "float32", '`"bfloat16"` trains with `torch_amp` in that type. Parameters stay float32'
    )
    online_shuffle_batches = _key.any("int or dict", "Shuffle each run of this many (`buffer_size`) training batches")
    batch_size_train = _key.any("int or dict", "The batch size for training. By default `batch_size`")
    batch_size_dev = _key.any("int or dict", "The batch size for scoring and forwarding. By default `batch_size`")
    packed_batch_size = _key.any("int or dict", "The most frames in a batch, without its padding")
    packed_batch_size_train = _key.any("int or dict", "Replaces `packed_batch_size` in training")
    packed_batch_size_dev = _key.any("int or dict", "Replaces it in scoring and forwarding")
    packed_batch_cost = _key.any("dict", "Functions of a sequence's lengths, whose sums `packed_batch_size` limits")
    packed_batch_cost_train = _key.any("dict", "Replaces `packed_batch_cost` in training")
    packed_batch_cost_dev = _key.any("dict", "Replaces it in scoring and forwarding")
    torch_batching = _key.any("dict", "Length buckets, or limits, in place of all other keys for batches")
    sort_dataset = _key.bool(True, "A `forward_callback` gets the longest sequences first, which saves padding")
    num_allowed_consec_invalid_gradient_steps = _key.int(
        None, "Skip an update whose gradient is not finite, up to this many in a row"
    )
    load_model_post_hooks = _key.any("list", "Functions that get the `model` once its parameters are loaded")
    epoch_start = _key.any(
        "function", "Called before each pass of training, with `epoch`, `step`, `model` and `dataset_name`"
    )
    epoch_end = _key.any("function", "The same after each pass")
    use_tensorboard = _key.flag('Makes `"runs"` the default of `tf_log_dir`')

    _key = Topic('With `backend = "tensorflow"`')
    eval_batch_size = _key.any("int or dict", "The batch size for scoring and forwarding. By default `batch_size`")

    _key = Topic("Transcription")
    sample_rate = _key.int(None, "In hertz, for a model whose input is raw samples. By default the checkpoint's")

    _key = Topic("Scoring and forwarding")
    eval_output_file = _key.text(None, "The file for the scores of the task `eval`")
    forward_data = _key.any(
        "str or dataset", 'What to forward: `"train"`, `"dev"`, `"eval"` (the default) or a dataset'
    )
    forward_output_layer = _key.text("output", "The layer whose output is written")
    forward_batch_size = _key.any("int or dict", "The batch size for forwarding. By default `batch_size`")
    parallel_batches = _key.int(
        None,
        "How many batches forwarding and search work on at once. By default several only for a search on a CPU: one "
        "for each 4 threads, at least 2 for a layer dict, and at most 4",
    )
    forward_use_search = _key.bool(False, "Build the network in search mode")
    forward_override_hdf_output = _key.bool(False, "Acts like `overwrite_outputs`")
    output_file = _key.text(None, "Where forwarding writes its HDF file or RASR cache, and `compute_priors` the priors")
    output_file_format = _key.text(None, '`"hdf"` or `"rasr"`. By default it goes by the file\'s name')
    output_frame_seconds = _key.float(0.01, "How long an output frame lasts, for the times in a RASR cache")

    _key = Topic("Search")
    search_data = _key.any("str or dataset", 'What to search: `"train"`, `"dev"`, `"eval"` (the default) or a dataset')
    search_output_layer = _key.list("str", ("output",), "The layers whose hypotheses are written")
    search_output_file = _key.text(None, "The file for the hypotheses. A name that ends in `.gz` is compressed")
    search_output_file_format = _key.text("txt", '`"txt"` has a line for each sequence, and `"py"` is a dict by tag')
    search_output_merge_bpe = _key.bool(
        None, 'Whether subwords are joined into words. By default only SentencePiece\'s are, in `"txt"`'
    )
    search_do_eval = _key.bool(None, "Report losses and error rates. By default, if the dataset has the target")
    beam_size = _key.int(1, "The beam of CTC, of a transducer (4 if unset), and of a model loaded by its name")
    search_lexicon = _key.any("str or list", "For CTC: the words that may be found, perhaps with pronunciations")
    search_lm = _key.text(None, "For CTC: an n-gram model of words, as an ARPA file or KenLM's binary")
    search_lm_scale = _key.float(0.5, "The factor of its log probabilities")
    search_word_score = _key.float(0.0, "For CTC: added to the score for each word")
    search_boost = _key.any("str, list or dict", "For CTC: phrases to prefer, a dict of phrases to scores, or a file")
    search_neural_lm = _key.any("str or dict", "The config of a neural language model that is fused into the search")
    search_neural_lm_scale = _key.float(0.3, "The factor of that model's log probabilities")
    search_internal_lm_scale = _key.float(0.0, "For a transducer: how much of its internal language model to subtract")
    search_label_bonus = _key.float(0.0, "Added to the score for each label, against the deletions that fusion causes")
    search_ctc_weight = _key.float(None, "For an attention decoder: the share of its CTC output in a joint search")
    ctc_blank_index = _key.int(None, "The blank's class, for a CTC model whose config has no CTC loss that tells it")
    max_new_tokens = _key.int(64, "The most tokens that such a model adds to a prompt")
    transcribe_audio = _key.any("dict", "The audio options for `transcribe` and `align`. By default those of `dev`")
    transcribe_max_seconds = _key.float(
        None, "They cut a longer recording into pieces. By default the longest clip of the training, from 2 to 30"
    )
    whisper_language = _key.text(None, 'The language that Whisper hears, such as `"de"`. By default it detects that')
    whisper_task = _key.text(None, '`"transcribe"`, the default, or `"translate"` into English')
    whisper_prompt = _key.text(None, "Text that Whisper takes for what was said before, such as names to spell")
    whisper_timestamps = _key.bool(False, "Whether a search of Whisper gives the time stamps of its segments too")
    wer_data = _key.any(
        "str or dataset", "The references for the word error rate tool. By default `search_data`, or `eval`"
    )

    del _key

    @property
    def has_net_dict_rules(self) -> bool:
        """Whether `backend` is the default one, and not "torch" or "tensorflow"."""
        return self.backend == NET_DICT

    def given(self, key: Key[Any]) -> Any:
        """The value of `key`, such as `Settings.num_epochs`, as the config has it. None if it has none."""
        return self.config.typed_value(key.name)

    def is_set(self, key: Key[Any]) -> bool:
        """Whether the config gives `key` a value other than None."""
        return self.given(key) is not None

    def __getitem__(self, name: str) -> Any:
        """The value of a key whose name is computed. It must be a declared one."""
        return KEYS[name].__get__(self, Settings)

    def __contains__(self, name: str) -> bool:
        """Whether the config has the declared key `name` at all, if only as None."""
        return self.config.has(KEYS[name].name)

    def check_supported(self, task: str) -> None:
        """Refuse the keys that would change the results of `task` in RETURNN, and that we do not implement."""
        self._check_backend(task)
        lacking = [key for key, tasks in REFUSED_KEYS.items() if task in tasks]
        lacking += REFUSED_WITH_BACKEND.get(self.backend, []) if task == "train" else []
        if refused := [key for key in lacking if self.config.is_true(key)]:
            keys = ", ".join(map(repr, refused))
            raise UserError(f"not supported yet: {keys}.", "Results would differ from RETURNN's.", "the config")
        for key, only in ONLY_VALUES.items():
            if (value := self.config.value(key, only)) != only:
                raise UserError(f"{value!r} is not supported.", f"Use {only!r}.", f"config key {key!r}")

    def _check_backend(self, task: str) -> None:
        backend, where = self.backend, "config key 'backend'"
        if backend not in BACKENDS:
            raise UserError(f"{backend!r} is not supported.", suggest(backend, BACKENDS), where)
        is_dumped = self.compiled_from_rf and task != "train"
        if backend != NET_DICT and not is_dumped and (self.compiled_from_rf or not self.get_model):
            hint = "For a layer dict, remove the key."
            raise UserError(f"{backend!r} is for a model that is written in rf, and has a `get_model`.", hint, where)
        if backend != "torch" and self.is_set(Settings.torch_distributed) and task != "summary":
            raise UserError("it needs backend = 'torch'.", "Use tf_distribute.", "config key 'torch_distributed'")

    def unread_keys(self) -> list[str]:
        """The keys that the config switches on, and that its `backend` does not read."""
        return [key for key in UNREAD_WITH_BACKEND[self.backend] if self.config.is_true(key)]

    def ignored_keys(self) -> list[str]:
        """The keys for debugging or resources that the config switches on, and that have no effect."""
        return [key for key in IGNORED_KEYS if self.config.is_true(key)]


KEYS: dict[str, Key[Any]] = {name: key for name, key in vars(Settings).items() if isinstance(key, Key)}
"""The keys that we act on, in the order of the reference."""

_REFUSED_BY_TASKS = {
    ("train", "eval", "forward", "search", "summary"): "init_new_network_callback",
    ("train", "eval", "forward", "search"): """dataset_pipeline distributed_tf tf_distributed
        use_dummy_datasets dry_run max_pad_size chunking_variance shuffle_frames_of_nseqs
        enforce_min_len1""",
    ("train", "eval", "search"): "train_in_eval",
    ("train", "eval"): "eval_use_train_flag chunk_eval",
    ("train",): """extra_updates inc_seq_length seq_drop shuffle_batches
        reinit_network_each_epoch reset_updater_vars_mod_step init_train_epoch_posthook""",
    ("eval",): "eval_output_file_per_seq",
}
REFUSED_KEYS = {key: tasks for tasks, keys in _REFUSED_BY_TASKS.items() for key in keys.split()}
"""RETURNN's keys that we lack, each with the tasks whose results it would change. There it is an error."""

ONLY_VALUES = {"start_batch": "auto", "on_size_limit": "ignore"}
"""RETURNN's keys of which we have one value. Any other is an error."""

_IGNORED = """debug_add_check_numerics_on_output
    debug_print_layer_output debug_print_layer_output_shape debug_print_layer_output_template debug_save_updater_vars
    debug_shell_in_runner deterministic_train log_batch_size log_format optimizer_use_locking
    stop_for_resubmission_when_low_time_left store_metadata_mod_step tf_jit
    tf_log_memory_usage tf_run_options tf_session_opts use_train_proc_manager watch_memory
    allow_skipping_seqs_in_forward check_learning_rates check_unsupported_device ctc_prior_file
    decouple_constraints_factor ipython patch_atfork restart_after_num_net_reinit share_batches update_batch_size
    wrap_tf_session apply_cleanup_old_models_to_optim_states conv_pad_seq_len_to_power debug_shell_before_train_loop
    file_cache_opts forward_auto_split_batch_on_oom packed_tensors reset_dev_memory_caches sprint_interface_dataset_opts
    tensorboard_opts tf_static_shapes torch_cuda_graph torch_dataloader_opts torch_dataloader_shard_workers
    torch_log_memory_usage torch_optimizer_step torch_profile torch_watch_stall use_lovely_tensors wandb_opts
    packed_fallback_allowed rf_packed_att_fast_paths rf_packed_warn_regap gpu_local_cpu_affinity rf_native_opt
    stop_for_resubmission_safety_factor PYTORCH_CUDA_ALLOC_CONF"""
IGNORED_KEYS = _IGNORED.split()
"""RETURNN's keys that only concern debugging or resources. They get a warning."""

_REFUSED_WITH = {
    "torch": """grad_clip gradient_clip_norm gradient_clip_avg_norm
        global_norm_tag gradient_clip_global_norm_tag grad_norm_to_clip_to_zero gradient_nan_inf_filter
        maximize_grad_norm""",
    "tensorflow": "max_total_num_seqs online_shuffle_batches",
}
REFUSED_WITH_BACKEND = {backend: keys.split() for backend, keys in _REFUSED_WITH.items()}
"""Further keys that are an error in training, by the value of `backend`."""

_OF_TORCH = [name for name, key in KEYS.items() if '"torch"' in key.topic]
UNREAD_WITH_BACKEND = {
    NET_DICT: [*_OF_TORCH, "eval_batch_size", "grad_clip"],
    "tensorflow": [*_OF_TORCH, "use_last_best_model", "load_ignore_missing_vars", "grad_clip"],
    "torch": ["use_last_best_model", "load_ignore_missing_vars", "eval_batch_size", "optimizer_epsilon", "momentum"],
}
"""Keys that RETURNN reads only with other values of `backend`. They get a warning."""

KNOWN_KEYS = frozenset({*KEYS, *REFUSED_KEYS, *ONLY_VALUES, *IGNORED_KEYS}).union(*REFUSED_WITH_BACKEND.values())
