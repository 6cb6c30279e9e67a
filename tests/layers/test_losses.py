"""The losses against NumPy, and what training does differently: dropout and batch statistics."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from layer_cases import softmax
from nets import Net, assert_close, assert_gradients_match_differences, sequences

BATCH = sequences((5, 6, 2))
FRAMES = 13


def run(layer, batch=BATCH, **settings):
    """The result, and each sequence's outputs before the layer's activation."""
    net = Net({"output": {"class": "softmax", **layer}}, gradients=True, **settings)
    assert_gradients_match_differences(net, batch)
    return net(batch, padding=50.0), [s["data"] @ net.params["output/W"] + net.params["output/b"] for s in batch]


def joined(key):
    return np.concatenate([sequence[key] for sequence in BATCH])


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ({}, {}),
        ({}, {"label_smoothing": 0.2}),
        ({}, {"focal_loss_factor": 2.0, "use_normalized_loss": True, "scale": 3.0}),
        ({"class": "linear"}, {"input_type": "logits"}),
        ({"class": "linear", "activation": "tf.nn.softmax(x)"}, {"label_smoothing": 0.1, "focal_loss_factor": 1.0}),
    ],
)
def test_cross_entropy(layer, options):
    result, logits = run({"loss": "ce", "target": "frames", "loss_opts": options, **layer})
    probs, is_true = softmax(np.vstack(logits)), np.eye(3, dtype=bool)[joined("frames")]
    smoothing = options.get("label_smoothing", 0)
    wanted = np.where(is_true, 1 - smoothing, smoothing / 2)
    divergence = (wanted * np.log(np.maximum(wanted, 1e-30) / probs)).sum(-1)
    score = divergence @ (1 - probs[is_true]) ** options.get("focal_loss_factor", 0)
    error = (probs.argmax(-1) != joined("frames")).sum()
    assert_close(result.losses["output"], {"score": score, "error": error, "count": FRAMES})
    assert_close(result.objective, score * options.get("scale", 1) / (FRAMES if "scale" in options else 1))


def test_cross_entropy_with_a_distribution_from_a_layer():
    teacher = {"class": "activation", "from": "data", "activation": "softmax"}
    net = Net({"teacher": teacher, "output": {"class": "softmax", "loss": "ce", "target": "teacher"}})
    result = net(BATCH)
    assert_close(result.objective, -(softmax(joined("data")) * np.log(np.vstack(result.output))).sum())


def test_mean_squared_error():
    result, outputs = run({"class": "linear", "loss": "mse", "target": "data"})
    assert_close(result.objective, ((np.vstack(outputs) - joined("data")) ** 2).mean(-1).sum())


def collapse(path, label_loop=True):
    return [label for label in ([k for k, _ in itertools.groupby(path)] if label_loop else path) if label != 3]


@pytest.mark.parametrize(
    "options",
    [{}, {"use_viterbi": True}, {"ctc_opts": {"ctc_merge_repeated": False}}, {"target_collapse_repeated": True}],
)
def test_ctc_against_all_paths(options):
    too_long = {"data": BATCH[2]["data"], "classes": np.int32([1, 2, 0])}
    batch = [BATCH[0] | {"classes": np.int32([1, 1, 0])}, BATCH[2] | {"classes": np.int32([])}, too_long]
    result, logits = run({"loss": "ctc", "loss_opts": options}, batch)
    score = 0
    for sequence, log_probs in zip(batch[:2], (np.log(softmax(each)) for each in logits), strict=False):
        target = collapse(sequence["classes"], options.get("target_collapse_repeated", False))
        paths = itertools.product(range(4), repeat=len(log_probs))
        values = [
            log_probs[range(len(path)), path].sum()
            for path in paths
            if collapse(path, "ctc_opts" not in options) == target
        ]
        score -= max(values) if options.get("use_viterbi") else np.logaddexp.reduce(values)
    found = result.losses["output"]
    assert_close([found["score"], found["count"], found["unalignable sequences"]], [score, 3, 1])


def test_edit_distance_after_mapping_labels():
    batch = [
        {"frames": np.int32([1, 0, 2, 2]), "classes": np.int32([2, 1, 0])},
        {"frames": np.int32([0]), "classes": np.int32([1, 0])},
    ]
    for label_map, distance in [(None, 3 + 1), ({0: None, 2: 1}, 1 + 1)]:
        layer = {"class": "copy", "from": "data:frames", "loss": "edit_distance", "loss_opts": {"label_map": label_map}}
        assert Net({"output": layer})(batch).losses["output"] == {"score": None, "error": distance, "count": 5}


def test_a_target_of_another_length_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be equal"):
        Net({"output": {"class": "softmax", "loss": "ce", "target": "classes"}})(BATCH)


def dropout_masks(step=0, **options):
    layers = {name: {"class": "dropout", "dropout": 0.25, **options} for name in ("output", "twin")}
    batch = [{"data": np.ones((20, 400), "float32")}] * 2
    result = Net(layers, outputs=list(layers), extern_data={"data": {"dim": 400}}, train=True)(batch, step=step)
    assert_close(result.outputs["twin"], result.output)
    return np.array(result.output)


def test_dropout_varies_over_the_features_alone_by_default():
    masks = dropout_masks()
    assert_close(np.unique(masks), np.array([0, 4 / 3]))
    assert (masks == masks[0, 0]).all()
    assert (masks == dropout_masks()).all()
    assert (masks != dropout_masks(step=1)).any()


@pytest.mark.parametrize(
    ("options", "axes"), [({"dropout_noise_shape": {"*": None}}, [0, 1, 2]), ({"dropout_axis": "T"}, [1])]
)
def test_dropout_over_other_axes(options, axes):
    masks = dropout_masks(**options)
    assert [axis for axis in range(3) if masks.std(axis).max() > 1e-3] == axes
    assert abs(masks.mean() - 1) < (0.02 if len(axes) == 3 else 0.4)


def test_batch_norm_in_training_counts_real_frames_alone():
    net = Net({"output": {"class": "batch_norm", "masked_time": True}}, behavior_version=12, train=True)
    result, x = net(BATCH, padding=50.0), joined("data")
    p = {name.removeprefix("output/batch_norm/v2_"): value for name, value in net.params.items()}
    assert_close(np.vstack(result.output), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) * p["gamma"] + p["beta"])
    assert_close(
        list(result.updates.values()), [0.9 * p["mean"] + 0.1 * x.mean(0), 0.9 * p["variance"] + 0.1 * x.var(0)]
    )


def test_without_mask_padding_a_window_reads_padded_frames():
    pool = {"output": {"class": "pool", "mode": "max", "pool_size": (2,), "padding": "same"}}
    assert (Net(pool, mask_padding=False)(BATCH, padding=50.0).output[0][-1] == 50).all()
