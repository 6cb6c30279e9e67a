"""The steps here are plain functions, so that a test can see how they overlap."""

import dataclasses
import threading

import pytest
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.engine.data import inference_source
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.parallel_batches import ParallelRunner
from returnn_tf.network import Mode
from returnn_tf.tensor.tf_internals import only_reads


def runner_with(before_step, **settings):
    """Runs the sequences [0], [1], ..., [6] one by one. Gives what it has passed on."""
    data = {
        "class": "StaticDataset",
        "data": [{"data": [[float(n)]]} for n in range(7)],
        "output_dim": {"data": (1, 2)},
    }
    network = {"output": {"class": "copy", "from": "data"}}
    settings = {"extern_data": {"data": {"dim": 1}}, "network": network, "forward_data": data, "max_seqs": 1} | settings
    model = ModelRuntime(config := Config(settings), None)
    graph = model.resolve(Mode(losses=False), ["output"])
    step = model.compile(graph, lambda run, network: network["output"].raw)

    def on_devices(batches, *numbers):
        before_step(int(batches[0]["data"][0, 0, 0]))
        return step.on_devices(batches, *numbers)

    source = inference_source(config, "forward_data", 1)
    return ParallelRunner(model, dataclasses.replace(step, on_devices=on_devices), source, graph)


def test_batches_overlap_up_to_the_limit_and_keep_their_order():
    together, begun, seen = threading.Barrier(3, timeout=60), [], []

    def before_step(number):
        begun.append(number)
        if number:
            together.wait()

    def on_batch(batch, values):
        seen.append(int(values.item()))
        assert max(begun) < len(seen) + 2

    runner_with(before_step, parallel_batches=3).run(1, None, on_batch)
    assert seen == list(range(7))


def test_an_error_names_its_own_batch_and_comes_after_the_earlier_results():
    def before_step(number):
        if number == 3:
            raise tf.errors.InvalidArgumentError(None, None, "broken")

    seen = []
    with pytest.raises(UserError, match=r"(?s)'seq-3'.*broken"):
        runner_with(before_step, parallel_batches=4).run(1, None, lambda batch, values: seen.append(values.item()))
    assert seen == [0, 1, 2]


def test_a_step_that_prints_runs_alone():
    threads = set()
    network = {"output": {"class": "copy", "from": "data", "debug_print_layer_output": True}}
    runner_with(lambda _: threads.add(threading.current_thread()), parallel_batches=2, network=network).run(1, None)
    assert threads == {threading.current_thread()}


def test_effects_are_found_inside_loops():
    variable = tf.Variable(1)

    def graph_of(body):
        return (
            tf.function(lambda: tf.while_loop(lambda n: n < 3, body, [0]), autograph=False)
            .get_concrete_function()
            .graph
        )

    assert only_reads(graph_of(lambda n: [n + variable]))
    assert not only_reads(graph_of(lambda n: [n + variable.assign_add(1)]))
    assert not only_reads(
        graph_of(lambda n: [tf.reshape(tf.numpy_function(abs, [n + 1], tf.int32, stateful=False), [])])
    )


def test_refuses_a_count_below_one():
    with pytest.raises(UserError, match=r"(?s)'parallel_batches'.*at least 1, not 0"):
        runner_with(print, parallel_batches=0)
