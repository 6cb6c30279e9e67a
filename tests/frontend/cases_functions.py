"""rf's functions. Unless a case has `expected` values, its results and their gradient must be upstream's."""

import itertools

import numpy as np
from rf_cases import Case

CASES = {}
TESTED_ELSEWHERE = {
    "test_basics.py": """Functional Module Parameter State TensorDict assert_ behavior_version build_dict
        build_from_dict copy_to_device dropout_broadcast_default get_default_array_index_dtype
        get_default_device get_default_dim_size_device get_default_float_dtype get_default_int_dtype
        get_selected_backend have_edit_distance init.Glorot init.He init.HeUniform init.Normal
        init.VarianceScaling init_forward_step_run_ctx init_train_step_run_ctx is_executing_eagerly
        is_float_dtype reset_run_ctx select_backend set_default_device set_default_device_ctx set_default_float_dtype
        set_default_float_dtype_ctx set_random_seed use_config use_mask_default""",
    "test_parameters.py": "init.HeNormal is_parametrized remove_parametrization set_parameter_copy_behavior_ctx",
    "test_eager.py": "gradient set_requires_gradient stop_gradient_scope",
    "test_surroundings.py": """AmpPolicy amp_cast_compute amp_cast_float32 get_amp_policy set_amp_policy
        set_amp_policy_ctx get_random_state set_random_state get_static_step_based_seed reset_step_random_state
        setup_post_hook_on_method""",
    "test_graphs.py": "compile control_flow_ctx get_current_control_flow_ctx",
}


def case(*versions, expected=None, **options):
    def register(function):
        for version in versions or [30]:
            name = function.__name__ + f"-v{version}" * bool(versions)
            sees_padding = options.get("sees_padding", version < 25)
            make = lambda rf, _: (None, lambda d: function(rf, d))  # noqa: E731
            settings = {**options, "sees_padding": sees_padding, "recorded": expected is None}
            CASES[name] = Case(make, version, expected=expected, **settings)

    return register


def array(rf, *dims):
    values = np.random.RandomState(len(dims)).randn(*(dim.dimension for dim in dims))
    return rf.convert_to_tensor(values.astype("float32"), dims=dims)


def rows(tensor, dim):
    return [row[:size] for row, size in zip(tensor.raw_tensor, dim.dyn_size, strict=True)]


def all_true(count):
    return lambda d: [np.True_] * count


@case()
def unary(rf, d):
    signed = """abs ceil cos elu exp expm1 floor gelu identity is_finite log_sigmoid neg relu relu_square round selu
        sigmoid silu sin square stop_gradient swish tanh copy zeros_like ones_like"""
    positive = "log log1p reciprocal rsqrt safe_log sqrt"
    x = rf.clip_by_value(d.x, -1.5, 1.5)
    return [getattr(rf, name)(x) for name in signed.split()] + [getattr(rf, name)(x + 2) for name in positive.split()]


@case(expected=lambda d: [np.logaddexp(0, d.w.raw_tensor), d.w.raw_tensor <= 0, d.w.raw_tensor <= 0])
def infinities(rf, d):
    logs = rf.log(rf.relu(d.w))
    return rf.softplus(d.w), rf.is_infinite(logs), rf.is_neg_infinite(logs)


@case()
def binary(rf, d):
    names = """add sub mul true_divide floor_divide mod squared_difference maximum minimum log_add_exp equal not_equal
        less less_equal greater greater_equal"""
    other = rf.abs(array(rf, d.f)) + 0.5
    x = d.x
    results = [getattr(rf, name)(rf.stop_gradient(x) if name == "floor_divide" else x, other) for name in names.split()]
    return [*results, rf.pow(other, rf.tanh(x)), 2 - x, 1 / (x * x + 1), -x, rf.lerp(x, other, 0.3)]


@case()
def integers_and_logic(rf, d):
    n, a, b = d.frames - 3, d.frames > 1, d.frames % 2 == 0
    logic = [rf.logical_and(a, b), rf.logical_or(a, b), rf.logical_not(a), rf.opt_logical_or(False, a), ~a | b]
    numbers = [n // 2, n % 4, rf.ceil_divide(n, 2), rf.cast(n, "float32"), rf.where(a, n, 7), rf.maximum(n, 0, n * -2)]
    return [*logic, rf.opt_logical_and(a, True), *numbers]


@case()
def broadcasting(rf, d):
    short = d.t.ceildiv_right(4)
    return [
        rf.combine_bc(d.x, "*", d.y),
        rf.combine(d.x, "sub", d.w, allow_broadcast_all_sources=True),
        rf.compare_bc(d.frames, "<", d.labels),
        rf.compare(rf.range_over_dim(d.t), ">=", rf.range_over_dim(short), allow_broadcast_all_sources=True),
        rf.where(d.labels > 1, d.x, 0.5, allow_broadcast_all_sources=True),
    ]


@case(sees_padding=True)  # It reads no input, and the step differs from call to call.
def creation(rf, d):
    return [
        rf.zeros([d.batch, d.t]),
        rf.ones([d.f], dtype="int32"),
        rf.full(dims=[d.batch, d.u], fill_value=True),
        rf.constant(2.5, dims=[d.v]),
        rf.range_over_dim(d.t),
        rf.range_over_dim_strided(d.t, stride=2)[0],
        rf.range_over_merged_dims([d.f, d.v]),
        rf.linspace_over_dim(d.v, 1.0, 3.0),
        rf.get_run_ctx().get_step_tensor(),
    ]


@case()
def reductions(rf, d):
    names = ["sum", "mean", "max", "min", "logsumexp", "logmeanexp", "argmax", "argmin"]
    results = [getattr(rf, f"reduce_{name}")(d.x, axis=d.t) for name in names]
    results += [rf.reduce(d.x, mode=mode, axis=[d.batch, d.t]) for mode in ("mean", "sum")]
    results += [rf.reduce_any(d.x > 1, axis=d.t), rf.reduce_all(d.x < 1, axis=d.t), rf.cumsum(d.x, spatial_dim=d.t)]
    return [*results, rf.reduce_out(d.x, mode="max", num_pieces=2), rf.reduce_mean(d.x, axis=[d.t, d.f])]


@case(sees_padding=True)
def unmasked(rf, d):
    return [
        rf.reduce_mean(d.x, axis=d.t, use_mask=False),
        rf.softmax(d.x, axis=d.t, use_mask=False),
        rf.masked_fraction_of_shape([d.batch, d.t]),
        rf.reverse_sequence(d.x, axis=d.t, handle_dynamic_dims=False),
    ]


@case()
def normalization(rf, d):
    mean, variance = rf.moments(d.x, [d.batch, d.t], correction=1)
    soft = [rf.softmax(d.x, axis=d.t), rf.log_softmax(d.x, axis=d.t), rf.softmax(d.x, axis=d.f)]
    return [mean, variance, rf.normalize(d.x, axis=d.t), rf.gating(d.x)[0], *soft]


@case()
def products(rf, d):
    square = rf.convert_to_tensor(
        np.float32(np.arange(16).reshape(4, 4) / 9), dims=[rf.dim_match_priority_when_needed(d.f, d.f), d.f]
    )
    energies = rf.dot(d.x, d.y, reduce=d.f)
    return rf.matmul(d.x, d.w, reduce=d.f), rf.matmul(d.x, square, reduce=d.f), rf.tanh(energies)


@case(expected=lambda d: [np.tanh(d.w.raw_tensor)])
def checkpoint_scope(rf, d):
    with rf.gradient_checkpoint_scope():
        return [rf.tanh(d.w)]


@case()
def gradients(rf, d):
    logs = rf.log_softmax(d.x, axis=d.f)
    return [
        rf.scaled_gradient(d.x, -0.5),
        rf.scaled_gradient_ext(d.x * 2, scale=2.0, shift=0.1, scale_shift_by_sum_over_axis=d.f),
        rf.label_smoothed_log_prob_gradient(logs, 0.1, axis=d.f, exclude_labels=[1]),
    ]


@case()
def ranking(rf, d):
    scores = rf.matmul(d.x, d.w, reduce=d.f)
    best, (frame, label), _ = rf.top_k(rf.combine_bc(d.x, "*", d.w), axis=[d.f, d.v], k=2)
    ordered, order, dim = rf.sort(scores, axis=d.v)
    probs = rf.softmax(scores, axis=d.v)
    masks = [rf.top_k_mask(scores, axis=d.v, k=2), rf.top_p_mask(probs, axis=d.v, p=0.7)]
    found = rf.search_sorted(ordered, rf.stop_gradient(d.x), axis=dim)
    return [best, frame, label, *rf.top_k(d.x, axis=d.t, k=2)[:2], ordered, order, *masks, found]


@case()
def lengths(rf, d):
    renamed, _ = rf.replace_dim(d.x, in_dim=d.t)
    return [
        rf.sequence_mask([d.batch, d.t]),
        rf.num_elements_of_shape([d.batch, d.t, d.f]),
        rf.num_elements_of_shape([d.t]),
        rf.last_frame_position_of_dim(d.t),
        rf.set_sparse_dim(d.labels, d.t),
        renamed,
        rf.replace_dim_v2(d.x, in_dim=d.f, out_dim=d.v),
        rf.replace_dim_v2(d.x.copy_masked(0), in_dim=d.t, out_dim=d.u),
        rf.calc_conv_out_length(d.t.get_size_tensor(), filter_size=3, stride=2, padding="valid"),
    ]


@case()
def reshaping(rf, d):
    one, two, other = rf.Dim(1, name="one"), rf.Dim(2, name="two"), rf.Dim(2, name="other")
    merged, dim = rf.merge_dims(d.x, dims=[d.t, d.f])
    halves = rf.split_dims(d.x, axis=d.f, dims=[two, other])
    return [
        merged,
        rf.split_dims(merged, axis=dim, dims=[d.t, d.f]),
        rf.reshape(halves, [other, two], [d.f]),
        rf.squeeze(rf.expand_dims(d.x, [one, d.v]), one),
        rf.expand_dim(d.y, d.t),
        *rf.split(d.x, axis=d.f, out_dims=[one, rf.Dim(3, name="three")])[:1],
        rf.stack(rf.unstack(d.x, axis=d.f)[:0:-2])[0],
    ]


def merged_by_hand(d):
    merged = np.zeros([3, 4 * 9], "float32")
    for row, x in zip(merged, rows(d.x, d.t), strict=True):
        row[: x.size] = x.T.ravel()
    return merged, d.x.copy_masked(0).raw_tensor.transpose(0, 2, 1)


@case(expected=merged_by_hand)
def merging_closes_gaps(rf, d):
    merged, dim = rf.merge_dims(d.x, dims=[d.f, d.t])
    return merged, rf.split_dims(merged, axis=dim, dims=[d.f, d.t])


def ragged_by_hand(d):
    xs, ys = rows(d.x, d.t), rows(d.y, d.u)
    x = d.x.copy_masked(0).raw_tensor
    return [
        np.pad(x, [(0, 0), (0, 1), (0, 0)]).reshape(3, 5, 2, 4).transpose(0, 2, 3, 1),
        x[:, ::2].transpose(0, 2, 1),
        np.array([np.pad(a @ b.T @ b, [(0, 9 - len(a)), (0, 0)]).T for a, b in zip(xs, ys, strict=True)]),
        np.concatenate(xs).max(0),
        np.array([np.argsort(-each.ravel())[:2] // 4 for each in xs]),
    ]


@case(expected=ragged_by_hand)
def along_time(rf, d):
    return [
        rf.split_dims(d.x, axis=d.t, dims=[rf.Dim(None, name="pairs"), rf.Dim(2, name="two")]),
        rf.slice(d.x, axis=d.t, step=2)[0],
        rf.matmul(rf.matmul(d.x, d.y, reduce=d.f), d.y, reduce=d.u),
        rf.reduce_max(d.x, axis=[d.batch, d.t]),
        rf.top_k(d.x, axis=[d.t, d.f], k=2)[1][0],
    ]


@case()
def joining(rf, d):
    two = rf.Dim(2, name="two")
    return [
        rf.concat((d.x, d.t), (d.y, d.u))[0],
        rf.concat((array(rf, two, d.f), two), (d.x, d.t), (array(rf, d.v, d.f), d.v), allow_broadcast=True)[0],
        rf.concat_features(d.x, d.x * 2),
        rf.cum_concat_step(rf.reduce_max(d.y, axis=d.u), prev_accum=d.x, axis=d.t)[0],
    ]


@case()
def slices(rf, d):
    size = d.u.get_size_tensor()
    options = [{"start": 1}, {"start": 1, "end": -1}, {"size": 2}, {"start": size // 2, "size": 2}]
    results = [rf.slice(d.x, axis=d.t, **each)[0] for each in [*options, {"end": size}]]
    shifted = [shift(d.x, axis=d.t, pad_value=2.0, amount=2) for shift in (rf.shift_right, rf.shift_left)]
    updated = rf.slice_update(d.x, rf.reduce_max(d.y, axis=d.u), axis=d.t, start=rf.convert_to_tensor(2))
    return [*results, rf.slice(d.x, axis=d.f, start=2)[0], *shifted, rf.reverse_sequence(d.x, axis=d.t), updated]


def padded_by_hand(d):
    def padded(**options):
        ends = [np.pad(x, [(2, 3), (0, 0)], **options) for x in rows(d.x, d.t)]
        return np.array([np.pad(x, [(0, 14 - len(x)), (0, 0)]).T for x in ends])

    return [*(padded(mode=mode) for mode in ("edge", "reflect", "wrap")), np.array([x[-2:] for x in rows(d.x, d.t)])]


@case(expected=padded_by_hand)
def sequence_ends(rf, d):
    modes = ("replicate", "reflect", "circular")
    padded = [rf.pad(d.x, axes=[d.t], padding=[(2, 3)], mode=mode)[0] for mode in modes]
    return [*padded, rf.slice(d.x, axis=d.t, start=-2)[0]]


@case(20, 30)
def padding_and_windows(rf, d):
    window = rf.Dim(2, name="window")
    return [
        rf.pad(d.x, axes=[d.t, d.f], padding=[(1, 2), (0, 1)], value=3.0)[0],
        rf.pad(d.labels, axes=[d.u], padding=[(1, 0)], value=5)[0],
        rf.window(d.x, spatial_dim=d.t, window_dim=window)[0],
        rf.window(d.x, spatial_dim=d.t, window_dim=d.v, window_left=4, stride=2)[0],
        rf.window(d.x, spatial_dim=d.t, window_dim=window, padding="valid")[0],
    ]


@case()
def gathering(rf, d):
    return [
        rf.gather(d.w, indices=d.frames),
        rf.gather(d.x, indices=d.labels + 2, axis=d.t, clip_to_valid=True),
        rf.gather(d.x, indices=1, axis=d.f),
        rf.one_hot(d.frames),
        rf.sparse_to_dense(d.labels, label_value=2.0, other_value=-1.0),
        rf.repeat(d.x, in_spatial_dim=d.t, repeats=d.frames % 3)[0],
    ]


@case(22, 24, 30)
def scattering(rf, d):
    where = {"indices": d.frames, "indices_dim": d.t}
    return rf.scatter(d.x, **where), rf.scatter(d.x, mode="max", fill_value=-9.0, **where)


@case()
def scattered_statistics(rf, d):
    where, x = {"indices": d.frames, "indices_dim": d.t}, rf.stop_gradient(d.x)
    return [
        rf.scatter_count(**where),
        rf.scatter_mean(d.x, **where),
        rf.maximum(rf.scatter_logsumexp(x, **where), -9.0),
        rf.where(rf.scatter_count(**where) > 0, rf.scatter_logmeanexp(x, **where), 0.0),
        rf.scatter(d.x, indices=d.frames, indices_dim=[d.batch, d.t]),
    ]


def argmax_by_hand(d):
    pairs = list(zip(rows(d.x, d.t), rows(d.frames, d.t), strict=True))
    best = [
        [np.where((n == v)[:, None], x, -np.inf).argmax(0) if v in n else [-1] * 4 for v in range(6)] for x, n in pairs
    ]
    return np.transpose(best, [0, 2, 1])


@case(expected=argmax_by_hand)
def scattered_argmax(rf, d):
    return rf.scatter_argmax(d.x, indices=d.frames, indices_dim=d.t)


@case()
def selecting(rf, d):
    mask = (d.frames > 1) & rf.sequence_mask([d.t])
    selected, dim = rf.masked_select(d.x, mask=mask, dims=[d.t])
    packed, packed_dim = rf.pack_padded(d.x, dims=[d.batch, d.t])
    return [
        selected,
        rf.masked_scatter(selected * 2, d.x, mask=mask, dims=[d.t], in_dim=dim),
        rf.masked_select(d.x, mask=mask, dims=[d.batch, d.t])[0],
        packed,
        rf.pad_packed(packed + 1, in_dim=packed_dim, dims=[d.batch, d.t]),
    ]


@case(22, 30)
def convolution(rf, d):
    def conv(size, groups=1, **options):
        taps, inputs = rf.Dim(size, name="taps"), d.f // groups
        weights = {"filter": array(rf, wide, inputs, taps), "filter_size": [taps], "bias": array(rf, wide)}
        return rf.conv(d.x, in_dim=d.f, out_dim=wide, in_spatial_dims=[d.t], groups=groups, **weights, **options)[0]

    wide = rf.Dim(12, name="wide")
    return [
        conv(3, padding="same"),
        conv(4, padding="same", groups=4),
        conv(2, padding="valid", dilation_rate=[2], groups=2),
        conv(3, padding="same", strides=[2]),
        conv(4, padding="same", strides=[3]),
        conv(3, padding=[2], strides=[2]),
        rf.range_over_dim(*rf.make_conv_out_spatial_dims([d.t], filter_size=3, padding="valid", strides=2)),
    ]


@case(22, 30)
def images(rf, d):
    two, rows_, columns, out = (rf.Dim(size, name=f"n{index}") for index, size in enumerate([2, 3, 2, 11]))
    image = rf.combine_bc(d.x, "*", array(rf, two))
    weights = {"filter": array(rf, out, two, rows_, columns), "filter_size": [rows_, columns]}
    return [
        rf.conv(image, in_dim=two, out_dim=out, in_spatial_dims=[d.t, d.f], padding="same", **weights)[0],
        rf.pool2d(image, mode="max", pool_size=(2, 1), padding="same", in_spatial_dims=[d.t, d.f])[0],
        rf.pool3d(image, mode="avg", pool_size=(2, 4, 1), in_spatial_dims=[d.t, d.f, two])[0],
    ]


@case(22, 30)
def pooling(rf, d):
    return [
        rf.pool(d.x, mode="avg", pool_size=[3], strides=[1], in_spatial_dims=[d.t])[0],
        rf.max_pool(d.x, pool_size=[3], strides=[2], padding="same", in_spatial_dims=[d.t])[0],
        rf.max_pool1d(d.x, pool_size=2, strides=1, dilation_rate=2, in_spatial_dim=d.t)[0],
        rf.pool1d(d.x, mode="max", pool_size=4, in_spatial_dim=d.t)[0],
    ]


@case()
def transposed_convolution(rf, d):
    taps = rf.Dim(3, name="taps")
    options = {"in_dim": d.f, "out_dim": d.v, "in_spatial_dims": [d.t], "filter_size": [taps], "padding": "valid"}
    weights = array(rf, d.f, d.v, taps)
    return [rf.transposed_conv(d.x, filter=weights, strides=[stride], **options)[0] for stride in (1, 2, 3)]


@case()
def cross_entropies(rf, d):
    logits = rf.matmul(d.x, d.w, reduce=d.f)
    probs, smooth = rf.softmax(logits, axis=d.v), rf.label_smoothing(d.frames, 0.1)
    return [
        rf.cross_entropy(estimated=logits, target=d.frames, axis=d.v, estimated_type="logits"),
        rf.cross_entropy(estimated=probs, target=smooth, axis=d.v, estimated_type="probs"),
        rf.cross_entropy(estimated=logits, target=d.frames, axis=d.v, estimated_type="log-probs"),
        rf.label_smoothing(probs, 0.2, axis=d.v),
        rf.smooth_one_hot(d.labels, label_prob=0.7),
    ]


def ctc_arguments(rf, d):
    logits = rf.matmul(d.x, d.w, reduce=d.f)
    logits.feature_dim = d.v
    return {
        "logits": logits,
        "targets": d.labels,
        "input_spatial_dim": d.t,
        "targets_spatial_dim": d.u,
        "blank_index": 5,
    }


@case()
def ctc(rf, d):
    arguments = ctc_arguments(rf, d)
    decoded, _ = rf.ctc_greedy_decode(arguments["logits"], in_spatial_dim=d.t, blank_index=5)
    return rf.ctc_loss(**arguments), rf.ctc_loss(use_native_op=False, **arguments), decoded


def ctc_by_brute_force(d):
    """Over all paths that emit the target, which use only its labels and the blank."""
    results = np.zeros([3, 3], "float32"), np.zeros([3, 9], "int32")
    for row, (x, target) in enumerate(zip(rows(d.x, d.t), rows(d.labels, d.u), strict=True)):
        logs = x @ d.w.raw_tensor
        logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
        paths = list(itertools.product({*target, 5}, repeat=len(x)))
        looped = [p for p in paths if [k for k, _ in itertools.groupby(p) if k != 5] == list(target)]
        plain = [p for p in paths if [k for k in p if k != 5] == list(target)]
        scores, plain_scores = ([logs[range(len(x)), p].sum() for p in each] for each in (looped, plain))
        results[0][:, row] = -max(scores), -np.logaddexp.reduce(plain_scores), -np.logaddexp.reduce(scores) - len(x)
        results[1][row, : len(x)] = looped[np.argmax(scores)]
    return *results[0], results[1]


@case(expected=ctc_by_brute_force)
def ctc_variants(rf, d):
    arguments = ctc_arguments(rf, d)
    shifted = arguments | {"logits": rf.log_softmax(arguments["logits"], axis=d.v) + 1}
    return [
        rf.ctc_loss(max_approx=True, **arguments),
        rf.ctc_loss(label_loop=False, **arguments),
        rf.ctc_loss(logits_normalized=True, **shifted),
        rf.ctc_best_path(**arguments),
    ]


def distances_by_recursion(d):
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(distance(a[1:], b[1:]) + (a[0] != b[0]), distance(a[1:], b) + 1, distance(a, b[1:]) + 1)

    return np.array([distance(list(a), list(b)) for a, b in zip(rows(d.frames, d.t), rows(d.labels, d.u), strict=True)])


@case(expected=distances_by_recursion)
def edit_distance(rf, d):
    return rf.edit_distance(d.frames, d.t, d.labels, d.u)


@case()
def lstm(rf, d):
    hidden, gates = rf.Dim(2, name="hidden"), rf.Dim(8, name="gates")
    weights = {"ff_weight": array(rf, gates, d.f), "rec_weight": array(rf, gates, hidden), "bias": array(rf, gates)}
    state = rf.expand_dim(array(rf, hidden), d.batch)
    options = {"state_h": state, "state_c": state * 2, "in_dim": d.f, "out_dim": hidden, **weights}
    y, last = rf.lstm(d.x, spatial_dim=d.t, **options)
    return [y, *last, rf.lstm(rf.reduce_max(d.x, axis=d.t), spatial_dim=rf.single_step_dim, **options)[0]]


@case()
def spectra(rf, d):
    audio, samples = rf.merge_dims(d.x, dims=[d.t, d.f])
    audio.feature_dim = None
    options = {"in_spatial_dim": samples, "frame_step": 2, "frame_length": 7, "fft_length": 10}
    spectrum, _, bins = rf.stft(audio, **options)
    centred = rf.stft(audio, align_window_left=False, window_enforce_even=False, **options)[0]
    mels = {"out_dim": rf.Dim(2, name="mel"), "sampling_rate": 1000}
    logs, _ = rf.audio.log_mel_filterbank_from_raw(
        audio, in_spatial_dim=samples, window_len=0.012, step_len=0.003, **mels
    )
    return (
        rf.stop_gradient(spectrum),
        rf.abs(centred),
        rf.audio.mel_filterbank(rf.abs(spectrum), in_dim=bins, **mels),
        logs,
    )


@case()
def branches(rf, d):
    yes = rf.reduce_sum(d.u.get_size_tensor(), axis=d.batch) > 0
    never = rf.cond(~yes, lambda: rf.gather(d.x, indices=99, axis=d.f), lambda: rf.reduce_max(d.x, axis=d.f))
    return [*rf.cond(yes, lambda: (d.x * 2, d.frames), lambda: (rf.tanh(d.x), d.frames + 1)), never]


@case()
def scans(rf, d):
    def step(x, state):
        return (new := rf.tanh(x + state)), new

    def count(_, state):
        return state, state + 1

    frame = rf.Tensor("frame", [d.batch, d.f], "float32", feature_dim=d.f)
    ys, last, _ = rf.scan(
        spatial_dim=d.t, xs=d.x, initial=rf.zeros([d.batch, d.f], feature_dim=d.f), ys=frame, body=step
    )
    options = {"cond_dims": [d.batch], "initial": d.u.get_size_tensor(), "ys": rf.Tensor("n", [d.batch], "int32")}
    counts, end, _ = rf.scan(body=count, cond=lambda _, state: state < 6, max_seq_len=4, **options)
    return ys, last, counts, end


@case()
def loop_with_a_history(rf, d):
    def body(state):
        index, history, dim, array = state
        frame = rf.gather(d.x, indices=index, axis=d.t) + rf.reduce_sum(history, axis=dim)
        history, dim = rf.cum_concat_step(rf.tanh(frame), prev_accum=history, axis=dim)
        history.feature_dim = None
        return index + 1, history, dim, array.push_back(frame)

    first = d.y.copy()
    first.feature_dim = None
    start = (
        rf.convert_to_tensor(0),
        first,
        d.u,
        rf.TensorArray(rf.Tensor("frame", [d.batch, d.f], "float32", feature_dim=d.f)),
    )
    _, history, _, array = rf.while_loop(lambda state: state[0] < 2, body, start)
    return history, array.stack(axis=rf.Dim(2, name="steps"))


@case()
def nests(rf, d):
    keep = d.u.get_size_tensor() > 1
    mixed, _ = rf.nested.mask_nested((d.x, d.t), mask=keep, mask_value=(d.y, d.u))
    two = rf.Dim(2, name="two")
    indices = rf.convert_to_tensor(np.int32([3, 1]), dims=[two], sparse_dim=d.f)
    return mixed, *rf.nested.gather_nested([d.x, d.frames], indices=indices)


def is_near(rf, x, value, tolerance=0.05):
    return rf.abs(rf.reduce_mean(rf.cast(x, "float32"), axis=x.dims) - value) < tolerance


@case(expected=all_true(8))
def random_numbers(rf, d):
    many = [rf.Dim(20_000, name="many")]
    normal, cut = rf.random_normal(many, mean=1.0, stddev=0.5), rf.random_truncated_normal(many)
    logs = rf.log(rf.convert_to_tensor(np.float32([0.7, 0.1, 0.1, 0.1]), dims=[d.f]))
    drawn = rf.random_choice_without_replacement(
        log_probs=rf.expand_dims(logs, many), axis=d.f, num_samples_dim=rf.Dim(1)
    )
    return [
        is_near(rf, rf.random_uniform(many, minval=2.0, maxval=3.0), 2.5),
        is_near(rf, rf.random(many, distribution="uniform", sparse_dim=d.f), 1.5),
        is_near(rf, normal, 1),
        is_near(rf, (normal - 1) ** 2, 0.25),
        is_near(rf, rf.abs(cut) <= 2, 1, 1e-6),
        is_near(rf, cut**2, 0.774),
        is_near(rf, rf.random_uniform(many) < rf.random_uniform(many), 0.5),
        is_near(rf, drawn == 0, 0.7),
    ]


@case(expected=all_true(8), train=True)
def augmentation(rf, d):
    many, time, bins = rf.Dim(3000, name="many"), rf.Dim(40, name="time"), rf.Dim(10, name="bins")
    ones = rf.ones([many, time, bins])
    dropped = rf.dropout(ones, 0.25, axis=many)
    options = {"mask_axis": time, "broadcast_axis": bins, "min_num": 1, "max_num": 1, "max_dims": 3}
    masked = rf.audio.random_mask(ones, **options)
    augmented = rf.audio.specaugment(
        ones, spatial_dim=time, max_consecutive_feature_dims=0, max_consecutive_spatial_dims=1
    )
    late = rf.audio.specaugment(
        ones, spatial_dim=time, max_consecutive_feature_dims=1, num_spatial_mask_factor=0, steps=(0, 0, 0)
    )
    with rf.get_run_ctx().train_flag_ctx(False):
        untouched = rf.dropout(rf.audio.specaugment(ones, spatial_dim=time), 0.5)
    return [
        is_near(rf, dropped, 1),
        is_near(rf, dropped == 0, 0.25),
        is_near(rf, rf.reduce_max(dropped, axis=time) == rf.reduce_min(dropped, axis=time), 1, 1e-6),
        is_near(rf, rf.reduce_sum(1 - masked, axis=time), 2, 0.1),
        is_near(rf, rf.reduce_sum(1 - augmented, axis=time), 1, 0.1),  # 0 to 2 frames at first
        is_near(rf, rf.reduce_sum(1 - late, axis=bins), 3.5, 0.1),  # 2 to 5 features in the end
        is_near(rf, rf.reduce_max(masked, axis=bins) == rf.reduce_min(masked, axis=bins), 1, 1e-6),
        is_near(rf, untouched == 1, 1, 1e-6),
    ]


@case(expected=all_true(4), train=True)
def warping(rf, d):
    """A warped ramp shows the shifts. Away from the ends, their mean size is that of uniform(0, 3) * sin(phase)."""
    many, time, bins = rf.Dim(3000, name="many"), rf.Dim(12, name="time"), rf.Dim(2, name="bins")
    ramp = rf.ones([many, time, bins]) * rf.cast(rf.range_over_dim(time), "float32")
    warped = rf.audio.random_warp(ramp, axis=time, broadcast_axis=bins, max_shift=3)
    shift = rf.gather(warped - ramp, indices=6, axis=time)
    return [
        is_near(rf, shift, 0, 0.1),
        is_near(rf, rf.abs(shift), 3 / np.pi, 0.05),
        is_near(rf, (warped >= 0) & (warped <= 11), 1, 1e-6),
        is_near(rf, rf.reduce_max(warped, axis=bins) == rf.reduce_min(warped, axis=bins), 1, 1e-6),
    ]


@case()
def masked_nests(rf, d):
    """One step of a search whose history grows only where a new label came."""
    beam = rf.Dim(2, name="beam")
    shift = rf.range_over_dim(beam, dtype="float32")
    lengths = rf.expand_dim(d.t.get_size_tensor(), beam) - rf.range_over_dim(beam) * 2
    history = rf.Dim(rf.set_sparse_dim(lengths, None), name="history")
    frames = rf.replace_dim_v2(rf.combine_bc(d.x, "+", shift), in_dim=d.t, out_dim=history)
    state = {"frames": frames, "dim": history, "score": rf.reduce_sum(frames, axis=[history, d.f]), "none": None}
    where = {"mask": lengths % 3 != 1, "mask_cpu": lengths % 3 != 1, "dims": [d.batch, beam]}
    some, selected, dim_map = rf.nested.masked_select_nested(state, **where)
    longer, [grown] = rf.pad(some["frames"], axes=[some["dim"]], padding=[(1, 0)], value=3.0)
    new = {"frames": longer, "dim": grown, "score": some["score"] * 2, "none": None}
    merged = rf.nested.masked_scatter_nested(new, state, **where, in_dim=selected, masked_select_dim_map=dim_map)
    [either] = rf.nested.where_nested([merged["score"]], [-state["score"]], condition=lengths > 4)
    return [some["score"], merged["frames"], merged["score"], either]


@case()
def durations(rf, d):
    path = {"path": d.frames % 3, "path_spatial_dim": d.t, "blank_index": 0}
    return [
        rf.ctc_durations_from_path(**path)[0],
        rf.ctc_no_label_loop_blank_durations_from_path(**path)[0],
        rf.limit_repeats(rf.set_sparse_dim(d.frames, None), in_spatial_dim=d.t, max_len_factor=2),
        rf.repeat(d.x, in_spatial_dim=d.t, repeats=rf.set_sparse_dim(d.frames, None), max_len_factor=2)[0],
    ]


@case()
def odds_and_ends(rf, d):
    pair, three = rf.Dim(2, name="pair"), rf.Dim(3, name="three")
    numbers = rf.real_as_complex(array(rf, three, pair), pair_dim=pair)
    lengths = [
        rf.calc_transposed_conv_out_length(d.t.get_size_tensor(), filter_size=4, padding=mode, **options)
        for mode in ("same", "valid")
        for options in ({}, {"stride": 2}, {"stride": 3, "output_padding": 1})
    ]
    [wide] = rf.make_transposed_conv_out_spatial_dims([d.f], filter_size=3, strides=2, padding="valid")
    return [
        rf.complex_as_real(numbers * rf.make_complex(array(rf, three), array(rf, three) + 1))[0],
        rf.expand_make_non_empty(d.x, axis=d.t)[0],
        rf.fill(dims=[wide], fill_value=2.0),
        rf.audio.mask(d.x, mask_axis=d.t, pos=d.u.get_size_tensor(), max_amount=1),
        *lengths,
    ]


def schedules(rf, _):
    x = rf.convert_to_tensor([-5, 0, 1, 2, 3, 4, 9])
    curves = rf.PiecewiseLinear({4: -2.0, 0: 1.0, 2: 3.0}), rf.PiecewiseLinear({1: 7.0})
    ramp = rf.PiecewiseLinearStepwiseScheduler({-1: 0.0, 3: 1.0})
    module = rf.ModuleList(*curves, ramp)
    return module, lambda d: [curves[0](x), curves[1](rf.convert_to_tensor(0.0)), ramp(), rf.get_run_ctx_step()]


SCHEDULED = [np.float32([1, 1, 2, 3, 0.5, -2, -2]), np.float32(7), np.float32(0.25), np.int64(0)]
CASES["schedules"] = Case(schedules, expected=lambda d: SCHEDULED, sees_padding=True)


def transducer_by_enumeration(d, monotonic):
    """Over all orders of blanks and labels."""
    losses = []
    for x, labels in zip(rows(d.x, d.t), rows(d.labels, d.u), strict=True):
        logits = (x @ d.w.raw_tensor)[:, None] * np.arange(1, len(labels) + 2)[:, None] / 4
        probs, total = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), 0.0
        steps = len(x) if monotonic else len(x) + len(labels)
        for emitting in itertools.combinations(range(steps if monotonic else steps - 1), len(labels)):
            counts = [sum(at < step for at in emitting) for step in range(steps)]
            total += np.prod(
                [
                    float(probs[step if monotonic else step - count, count, labels[count] if step in emitting else 5])
                    for step, count in enumerate(counts)
                ]
            )
        losses.append(-np.log(total))
    return np.float32(losses)


@case(expected=lambda d: [transducer_by_enumeration(d, monotonic) for monotonic in (False, True)])
def transducer(rf, d):
    factors = (rf.range_over_dim(1 + d.u, dtype="float32") + 1) / 4
    logits = rf.combine_bc(rf.matmul(d.x, d.w, reduce=d.f), "*", factors)
    options = {"targets": d.labels, "input_spatial_dim": d.t, "targets_spatial_dim": d.u, "blank_index": -1}
    return [rf.rnnt_loss(logits=logits, monotonic=monotonic, **options) for monotonic in (False, True)]


def weight_regularizers(rf, _):
    many = rf.Dim(20_000, name="many")
    norm = rf.weight_noise(rf.weight_dropout(rf.LayerNorm(many), "scale", drop_prob=0.25), "bias", std=0.5)

    def call(d):
        with rf.get_run_ctx().train_flag_ctx(False):
            untouched = rf.WeightNoise(1.0)(rf.WeightDropout(0.5)(norm.scale)) + norm.bias
        probs = rf.convert_to_tensor([2.0, 0.0, 6.0])
        drawn = rf.random_choice_with_replacement([many], probs=probs, axis=probs.dims[0])
        return [
            is_near(rf, norm.scale, 1),
            is_near(rf, norm.scale == 0, 0.25),
            is_near(rf, norm.bias**2, 0.25),
            is_near(rf, untouched == 1, 1, 1e-6),
            is_near(rf, drawn == 2, 0.75),
            is_near(rf, drawn == 1, 0, 1e-6),
        ]

    return norm, call


CASES["weight_regularizers"] = Case(weight_regularizers, train=True, expected=all_true(6))
