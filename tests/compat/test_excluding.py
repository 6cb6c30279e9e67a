"""The loss functions that config code calls leave out the sequences that they cannot align."""

import numpy as np
from nets import assert_close, sequences

CONFIG = """
    import tensorflow as tf
    from returnn.extern.WarpRna import rna_loss
    from returnn.tf.layers.base import Loss
    from returnn.tf.native_op import ctc_loss
    from returnn.tf.util.basic import sparse_labels
    from returnn.tf.util.data import Data

    def ctc(scores, labels):
        frames = scores.get_placeholder_as_batch_major(), scores.get_sequence_lengths(), False
        return ctc_loss(*frames, labels.placeholder, labels.get_sequence_lengths())

    def stock(scores, labels):
        wanted = sparse_labels(labels.placeholder, labels.get_sequence_lengths())
        frames = scores.get_placeholder_as_time_major(), scores.get_sequence_lengths()
        return tf.nn.ctc_loss(wanted, *frames, ignore_longer_outputs_than_inputs=True)

    def rna(scores, labels):
        log_probs = tf.nn.log_softmax(scores.get_placeholder_as_batch_major())[:, :, None]
        nodes = tf.repeat(log_probs, tf.shape(labels.placeholder)[1] + 1, 2)
        return rna_loss(nodes, labels.placeholder, scores.get_sequence_lengths(), labels.get_sequence_lengths(), 3)

    def layer(function):
        def code(source, **_):
            return function(*(source(n, as_data=True, auto_convert=False) for n in range(2)))

        out_type = lambda **_: Data("cost", shape=())
        sources = ["output", "data:classes"]
        return {"class": "eval", "from": sources, "eval": code, "out_type": out_type, "loss": "as_is"}

    class OwnCtc(Loss):
        class_name = "own_ctc"

        def get_value(self):
            return self.reduce_func(ctc(self.output, self.target))

        def get_error(self):
            return None

    class MeanCtc(OwnCtc):
        class_name = "mean_ctc"

        def get_value(self):
            return tf.reduce_mean(ctc(self.output, self.target))

        def get_normalization_factor(self):
            return tf.constant(1.0)

    network = {
        "output": {"class": "linear", "from": "data", "n_out": 4, "loss": "own_ctc", "target": "classes"},
        "ctc": layer(ctc),
        "rna": layer(rna),
        "stock": layer(stock),
        "mean": {"class": "copy", "from": "output", "loss": "mean_ctc", "target": "classes"},
    }
"""


def test_scores_are_those_of_the_other_sequences(build):
    net, good = build(CONFIG), sequences((5, 7))
    wanted, found = net(good).losses, net([*good, sequences((2,))[0] | {"classes": np.int32([1, 2, 1, 0])}]).losses
    counts = {name: loss["count"] for name, loss in wanted.items()}
    assert counts == {"output": 5, "ctc": 2, "rna": 2, "stock": 2, "mean": 1}
    for name, loss in found.items():
        assert loss["unalignable sequences"] == 1
        assert_close(loss["score"] / loss["count"], wanted[name]["score"] / wanted[name]["count"])
