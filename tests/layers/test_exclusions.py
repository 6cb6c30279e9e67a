"""A sequence that cannot be aligned counts as if it were not in the batch. A diverged model never looks like one."""

import numpy as np
import pytest
import tensorflow as tf
from nets import Net, assert_close, sequences

from returnn_tf import native_ops
from returnn_tf.layers.alignment import path_losses
from returnn_tf.tensor import current_run

GOOD = sequences((5, 7))
BAD = sequences((2,))[0] | {"classes": np.int32([1, 2, 1, 2, 0])}

LAYERS = {
    "logits": {"class": "linear", "from": "data", "n_out": 4},
    "output": {"class": "activation", "from": "logits", "activation": "softmax"},
    "other": {"class": "softmax", "from": "data", "n_out": 4},
    "cost": {"class": "ctc_loss", "logits": "logits", "targets": "data:classes"},
    "labels": {"class": "length", "from": "data:classes"},
    "all_labels": {"class": "reduce", "from": "labels", "mode": "sum", "axis": "B"},
    "sum": {"class": "reduce", "from": "cost", "mode": "sum", "axis": "B"},
    "soft": {"class": "fast_bw", "from": "output", "align_target": "ctc", "target": "classes", "input_type": "prob"},
    "hard": {
        "class": "forced_align",
        "from": "output",
        "align_target": "data:classes",
        "topology": "ctc",
        "input_type": "prob",
    },
    "no": {"class": "compare", "from": "all_labels", "value": 0},
    "zeros": {"class": "eval", "from": "labels", "eval": "tf.zeros_like(source(0), 'float32')"},
    "path": {"class": "ctc_best_path", "logits": "logits", "targets": "data:classes"},
}


def on(source, loss="as_is", target=None, **options):
    return {"class": "copy", "from": source, "loss": loss, "target": target, "loss_opts": options}


def per_label(self, **_):
    return 1 / tf.reduce_sum(current_run().sizes(self.target.time_dim).raw)


LOSSES = {
    "ctc": on("output", "ctc", "classes"),
    "viterbi": on("output", "ctc", "classes", use_viterbi=True, beam_width=1),
    "count_by_function": on("output", "ctc", "classes", beam_width=1, custom_norm_factor=per_label),
    "layer": on("cost"),
    "count_by_layer": on("cost", custom_inv_norm_factor="labels"),
    "summed": on("sum", custom_inv_norm_factor="all_labels"),
    "mean": {"class": "reduce", "from": "cost", "mode": "mean", "axis": "B", "loss": "as_is"},
    "ratio": {
        "class": "eval",
        "from": ["sum", "all_labels"],
        "eval": "1 + source(0) / tf.cast(source(1), 'float32')",
        "loss": "as_is",
    },
    "shifted": {"class": "eval", "from": "cost", "eval": "0.5 * source(0) + 1", "loss": "as_is"},
    "as_layer": {"class": "loss", "from": "output", "loss_": "ctc", "target_": "classes", "loss": "as_is"},
    "in_branch": {"class": "cond", "condition": "no", "true_layer": "zeros", "false_layer": LAYERS["cost"]}
    | {"loss": "as_is"},
    "full_sum": on("output", "via_layer", align_layer="soft", loss_wrt_to_act_in="softmax"),
    "soft_targets": on("other", "ce", "layer:soft"),
    "hard_targets": on("other", "ce", "layer:hard"),
    "path_targets": on("other", "ce", "layer:path"),
}


@pytest.fixture(scope="module")
def net():
    normalized = {
        name: layer | {"loss_opts": layer.get("loss_opts", {}) | {"use_normalized_loss": True}}
        for name, layer in LOSSES.items()
    }
    unrelated = {"class": "softmax", "from": "data", "loss": "ce", "target": "frames", "loss_scale": 0}
    return Net(LAYERS | normalized | {"unrelated": unrelated}, gradients=True)


def test_every_loss_is_that_of_the_other_sequences(net):
    wanted, found = net(GOOD), net([GOOD[0], BAD, GOOD[1]], padding=50.0)
    assert (wanted.losses.pop("unrelated")["count"], found.losses.pop("unrelated")["count"]) == (12, 14)
    assert found.losses.keys() == LOSSES.keys()
    for name, loss in found.losses.items():
        assert_close({name: loss}, {name: wanted.losses[name] | {"unalignable sequences": 1}})
    assert_close([found.objective, found.gradients], [wanted.objective, wanted.gradients])
    counts = {name: wanted.losses[name]["count"] for name in ("ctc", "layer", "summed", "mean", "full_sum")}
    assert counts == {"ctc": 5, "layer": 2, "summed": 5, "mean": 1, "full_sum": 12}


def test_a_batch_of_nothing_else_counts_nothing(net):
    found = net([BAD, BAD])
    for name in LOSSES:
        loss = found.losses[name]
        assert (name, loss["score"], loss["error"] or 0, loss["count"]) == (name, 0, 0, 0)
    assert found.objective == 0
    assert not any(gradient.any() for gradient in found.gradients.values())


@pytest.mark.parametrize("bias", [-np.inf, np.inf, np.nan])
def test_a_diverged_model_has_no_finite_loss(net, bias):
    variable = net.store.variables["logits/b"]
    intact = variable.numpy()
    variable.assign([bias, 0, 0, 0])  # Each target has the label 0.
    try:
        losses = net(GOOD).losses
    finally:
        variable.assign(intact)
    assert [
        name for name in LOSSES if np.isfinite(losses[name]["score"]) or losses[name]["unalignable sequences"]
    ] == []


def test_labels_of_no_alignment_are_refused_where_they_cannot_be_left_out():
    packed = {f"packed_{name}": {"class": "flatten_batch", "from": name} for name in ("other", "hard")}
    net = Net(LAYERS | packed | {"it": on("packed_other", "ce", "layer:packed_hard")})
    assert net(GOOD).losses["it"]["count"] == 12
    with pytest.raises(tf.errors.InvalidArgumentError, match="has no alignment, and cannot be left out"):
        net([*GOOD, BAD])


@pytest.mark.parametrize("fallbacks", [False, True])
@pytest.mark.parametrize("kind", ["ctc", "ctc_best_path", "full_sum", "transducer"])
def test_the_meanings_of_a_loss_of_zero_are_told_apart(kind, fallbacks):
    never = -np.inf
    rows = [
        ([0, never], 1, 0.0, False),  # certain
        ([never, 0], 1, np.inf, False),  # impossible by the scores
        ([0, 0], 2, 0.0, True),  # too many labels
        ([never, 0], 2, 0.0, True),
        ([np.nan, np.nan], 2, np.nan, False),
        ([np.nan, np.nan], 1, np.nan, False),
    ]
    logits, counts, losses, unalignable = zip(*rows, strict=True)
    scores, lengths = tf.constant([logits], tf.float32), tf.ones([6], tf.int32)
    labels = tf.zeros([6, 2], tf.int32), tf.constant(counts)
    with native_ops.twins_only(fallbacks):
        if kind == "full_sum":
            found = path_losses.full_sum(scores, lengths, native_ops.ctc_automata(*labels, 1))[::2]
        elif kind == "transducer":
            nodes = tf.tile(scores[0, :, None, None], [1, 1, 3, 1])
            found = path_losses.transducer(nodes, lengths, *labels, 1, monotonic=True)
        else:
            found = getattr(path_losses, kind)(scores, lengths, *labels, 1, label_loop=True, logits_normalized=False)
    np.testing.assert_allclose(found[0], losses, atol=1e-6)
    assert tuple(found[1].numpy()) == unalignable
