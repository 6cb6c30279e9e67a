"""`jit_compile`, on the CPU."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from experiment import CONFIG

from returnn_tf.datasets import BatchOptions
from returnn_tf.datasets.batching.planner import BatchPlanner
from returnn_tf.engine.xla.clusters import exclude_varying_ops, inner_graphs_excluded

NETWORK = """
dev, max_seqs, optimizer = None, 2, {"class": "GradientDescent"}
network = {
    "att": {"class": "self_attention", "from": "data", "n_out": 4, "num_heads": 2, "total_key_dim": 4},
    "output": {"class": "softmax", "from": "att", "loss": "ce", "target": "classes"},
    "ctc": {"class": "softmax", "from": "att", "loss": "ctc", "target": "classes"},
}
"""
# The mean is over the padding too.
READS_PADDING = """
dev, max_seqs = None, 2
network["mean"] = {"class": "eval", "from": "data", "eval": "source(0) + tf.reduce_mean(tf.abs(source(0)))"}
network["output"]["from"] = "mean"
"""


def assert_same_weights(experiment, tolerance):
    plain, compiled = experiment.weights("plain.001"), experiment.weights("model.001")
    for name, values in plain.items():
        np.testing.assert_allclose(compiled[name], values, atol=tolerance, err_msg=name)


def train_plainly(experiment, config):
    experiment.run(config + "model, learning_rate_file = 'plain', None")


@pytest.mark.slow
def test_the_weights_are_the_plain_steps_with_one_compilation_for_each_bucket(experiment):
    rng = np.random.default_rng(0)
    lengths = [5, 3, 20, 4, 7, 11, 9, 23, 16, 1]  # The batches are padded to 16, 24, 16, 24 and 16 frames.
    labels = [np.arange(length, dtype="int32") % 4 for length in lengths]
    sequences = [{"data": rng.normal(size=(len(y), 3)).astype("float32"), "classes": y} for y in labels]
    os.remove("train.hdf")
    experiment.write("train", sequences)
    train_plainly(experiment, NETWORK)
    Path("my.config").write_text(CONFIG + NETWORK + "jit_compile = True")
    environment = os.environ | {"XLA_FLAGS": "--xla_dump_to=dump --xla_dump_hlo_as_text"}  # read once by a process
    done = subprocess.run([sys.executable, "-m", "returnn_tf", "my.config"], env=environment, capture_output=True)
    assert done.returncode == 0 and b"warning" not in done.stderr, done.stderr
    assert_same_weights(experiment, 1e-5)
    dumps = Path("dump").glob("*cluster*before_optimizations.txt")
    compilations = collections.Counter(re.search(r"cluster_\d+", path.name)[0] for path in dumps)
    assert max(compilations.values()) == 2 == done.stdout.count(b"for bucket")


def test_a_network_that_reads_padding_gets_none_and_buckets_are_bounded(experiment):
    train_plainly(experiment, READS_PADDING)
    _, out, err = experiment.run(READS_PADDING + "jit_compile, jit_max_buckets = True, 1")
    assert "more padding changes the loss 'output'" in err
    assert out.count("for bucket") == err.count("batches of other shapes run without it") == 1
    assert_same_weights(experiment, 1e-4)


def test_a_nan_still_stops_the_step_before_its_update(experiment):
    os.remove("train.hdf")
    experiment.write("train", [{"data": np.full((16, 3), np.nan, "float32"), "classes": np.ones(16, "int32")}])
    assert "the loss of layer 'output' is nan in step 1" in experiment.error("dev, jit_compile = None, True")
    assert np.isfinite(experiment.weights("model.001.nan")["output/W"]).all()


def test_ops_whose_shapes_follow_the_values_stay_outside():
    def step(x, lengths):
        tf.sin(tf.zeros(tf.shape(x)), "by_shape")
        tf.sin(x[: tf.reduce_max(lengths)], "by_length")
        places = tf.where(x > 0)
        chosen = tf.sin(tf.gather_nd(x, places), "chosen")
        tf.sin(tf.scatter_nd(places, chosen, tf.shape(x, tf.int64)), "put_back")
        tf.sin(tf.reduce_sum(chosen), "summed")
        tf.sin(tf.cond(x[0] > 0, lambda: x, lambda: -x), "same_branches")
        tf.sin(tf.cond(x[0] > 0, lambda: x, lambda: x[: lengths[0]]), "other_branches")
        tf.while_loop(lambda y: y < x[0], lambda y: [tf.sin(y, "in_loop")], [0.0])
        exclude_varying_ops(tf.compat.v1.get_default_graph())

    specs = tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32)
    with inner_graphs_excluded():
        graph = tf.function(step, autograph=False).get_concrete_function(*specs).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    outside = {node.name.split("/")[-1] for node in nodes if node.op == "Sin" and "_XlaCompile" in node.attr}
    assert outside == {"by_length", "chosen", "other_branches", "in_loop"}


@pytest.mark.parametrize("block", [3, 100])
def test_rounded_batches_have_few_sizes_and_all_sequences(block):
    lengths = np.repeat([1, 2, 3, 4], [26, 16, 12, 7])
    planner = BatchPlanner(BatchOptions(22, 13, round_num_seqs=True), keys=["data"], timed_keys=["data"])
    batches = list(planner.plan({"data": lengths[at : at + block]} for at in range(0, len(lengths), block)))
    assert [len(batch) for batch in batches] == [13, 13, 8, 8, 6, 6, 4, 3]
    assert np.concatenate([batch.seqs for batch in batches]).tolist() == list(range(len(lengths)))
