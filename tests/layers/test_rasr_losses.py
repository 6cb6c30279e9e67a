"""The layer and the losses that ask RASR, with a stand-in for it."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from experiment import Experiment
from layer_cases import softmax
from nets import Net, RandomStore, assert_close, assert_gradients_match_differences, sequences

from returnn_tf.base import UserError
from returnn_tf.datasets.rasr.criterion import Criterion
from returnn_tf.tensor.host import user_errors_restored

PROGRAM = [sys.executable, str(Path(__file__).with_name("stand_in_criterion.py"))]
LABELS = 1, 2, 9
BATCH = [s | {"seq_tag": f"{len(s['data'])}-{label}"} for s, label in zip(sequences(), LABELS, strict=True)]


class TaggedNet(Net):
    def _padded(self, batch, padding):
        templates, self.templates = self.templates, {k: v for k, v in self.templates.items() if k != "seq_tag"}
        tensors, self.templates = super()._padded(batch, padding), templates
        return tensors | {"seq_tag": tf.constant([sequence["seq_tag"] for sequence in batch])}


def opts(arguments="", **more):
    return {"sprintExecPath": PROGRAM, "sprintConfigStr": arguments, **more}


def loss_opts(arguments=""):
    return opts(f"--mode=segments {arguments}")


def network(loss, options, **settings):
    layer = {"class": "softmax", "n_out": 3, "loss": loss, "loss_opts": options, **settings.pop("layer", {})}
    return TaggedNet({"output": layer, **settings.pop("others", {})}, gradients=True, **settings)


def log_probs(net):
    return [np.log(softmax(s["data"] @ net.params["output/W"] + net.params["output/b"])) for s in BATCH]


def full_sum(x, label, scale):
    scores = [x[:n, label].sum() + x[n:, 0].sum() - scale * (n - 0.5 + (len(x) - n - 1) / 4) for n in range(1, len(x))]
    return -np.logaddexp.reduce(scores)


@pytest.mark.parametrize("scale", [0.5, 0])
def test_full_sum_as_a_loss_and_through_a_layer(scale):
    store, options = RandomStore(), {"sprint_opts": opts("config:words", numInstances=2), "tdp_scale": scale}
    settings = {"store": store, "config": {"words": lambda: ["--mode=loop"]}}
    net = network("fast_bw", options, **settings)
    result = net(BATCH, padding=50.0)
    score = sum(full_sum(x, label, scale) for x, label in zip(log_probs(net), LABELS[:2], strict=False))
    assert_close(result.losses["output"], {"score": score, "error": None, "count": 12, "unalignable sequences": 1})
    assert_gradients_match_differences(net, BATCH)

    soft = {"class": "fast_bw", "from": "output", "align_target": "sprint", "input_type": "prob", **options}
    via = {"align_layer": "soft", "loss_wrt_to_act_in": "softmax"}
    other = network("via_layer", via, others={"soft": soft}, **settings)(BATCH, padding=50.0)
    assert_close([other.losses, other.gradients], [result.losses, result.gradients])


@pytest.mark.parametrize("mode", ["segments", "network"])
def test_the_criterion_in_each_way_that_rasr_can_call(mode):
    net = network("sprint", {"sprint_opts": opts(f"--mode={mode}")}, layer={"target": "frames", "loss_scale": 0.5})
    scores = log_probs(net)
    errors = sum((x.argmax(1) != s["frames"]).sum() for x, s in zip(scores, BATCH[:2], strict=False))
    wanted = {"score": -scores[0][:, 1].sum() - scores[1][:, 2].sum(), "error": errors, "count": 12}
    assert_close(net(BATCH, padding=50.0).losses["output"], wanted | {"sequences that RASR skipped": 1})
    assert_gradients_match_differences(net, BATCH)


@pytest.mark.parametrize("value", ["inf", "3.4028235e38"])
def test_an_infinite_loss_from_rasr_is_no_skipped_sequence(value):
    found = network("sprint", {"sprint_opts": loss_opts(f"--loss={value}")})(BATCH).losses["output"]
    assert (found["score"], found["sequences that RASR skipped"]) == (np.inf, 1)


def test_a_segment_that_is_skipped_for_broken_scores_is_a_divergence():
    results = Criterion(**loss_opts()).losses(
        ["1-9"] * 3, [np.float32([[0, -9, each]]) for each in (-9, -np.inf, np.nan)]
    )
    np.testing.assert_equal([result and result[0] for result in results], [None, np.inf, np.nan])


def test_rasr_starts_with_the_first_step_and_ends_with_the_graph(tmp_path):
    record = tmp_path / "record"
    net = network("sprint", {"sprint_opts": loss_opts(f"--record={record}")})
    assert not record.exists()
    net(BATCH), net(BATCH)
    [pid] = record.read_text().split()
    del net
    gc.collect()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("sprint", loss_opts("--fault=crash"), "killed by signal 9 .* for the loss of sequence '7-2'"),
        ("sprint", loss_opts("--fault=shape"), r"error signal of shape \(4, 3\)"),
        ("fast_bw", opts("--fault=unknown"), "cannot give the automaton of sequence '7-2': 'no such segment'"),
        ("fast_bw", opts("--mode=segments"), "only in its control loop"),
        ("fast_bw", opts(minPythonControlVersion=6), "has version 5"),
        ("sprint", opts("--mode=network --estimator=dummy"), "passes no error signal"),
        ("sprint", opts(), "control loop has no alignments"),
        ("sprint", loss_opts("--extract-alignments=false"), "no alignment of sequence '5-1'"),
        ("sprint", loss_opts("--training-criterion=none"), "neither a loss nor"),
        ("fast_bw", {"sprintExecPath": "absent/nn-trainer", "sprintConfigStr": lambda: 1 / 0}, "RASR .* not found"),
    ],
)
def test_failures_reach_the_caller(loss, options, message):
    net = network(loss, {"sprint_opts": options})
    with pytest.raises(UserError, match=f"(?s)loss '{loss}' of layer 'output'.*{message}"), user_errors_restored():
        net(BATCH)


@pytest.mark.parametrize("name", ["3-1", "4-3"])
def test_an_alignment_that_does_not_fit_never_reaches_the_criterion(name):
    with pytest.raises(UserError, match="but the network gives 4 frames of 3 classes"):
        Criterion(**loss_opts()).losses([name], [np.zeros((4, 3), np.float32)])


def test_a_stalled_rasr_is_ended_and_replaced():
    criterion, scores = (
        Criterion(**loss_opts("--fault=stall")),
        np.zeros((40_000, 3), np.float32),
    )  # more than a pipe holds
    assert criterion.losses(["40000-1"], [scores])[0][1].shape == scores.shape
    criterion._idle.queue[0]._timeout = 0.3  # only now, because starting Python on a busy machine takes longer
    with pytest.raises(UserError, match=r"sent nothing for 0\.3 s, when RASR was asked for the loss of sequence '4-2'"):
        criterion.losses(["4-2", "4-1"], [scores] * 2)
    assert criterion.losses(["4-1"], [scores[:4]])[0][0] == 0


def test_training_without_rasr_ends_with_a_short_error(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    config = "network['output'].update(loss='sprint', loss_opts={'sprint_opts': {'sprintExecPath': 'absent'}})"
    message = Experiment(capfd).error(config)
    assert "loss 'sprint' of layer 'output':\n  the RASR program 'absent' was not found" in message
