"""Small models that stream, and ways to cut their input into pieces."""

import numpy as np
import pytest
import tensorflow as tf

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.streaming.stepper import StreamModel, StreamStepper

RATE = 8000
LETTERS = {"vocab_file": None, "labels": ["a", "b", "c", " "], "unknown_label": None}
AUDIO = {"features": "db_mel_filterbank", "num_feature_filters": 4, "sample_rate": RATE, "peak_normalization": False}
AUDIO |= {"window_len": 0.008, "step_len": 0.004, "norm_mean": -60, "norm_std_dev": 20}
TIME, BANDS, WIDTH, VOCAB = rf.Dim(None, name="time"), rf.Dim(4, name="bands"), rf.Dim(8, name="width"), rf.Dim(4)
_NETWORKS = {
    "prediction": {"output": {"class": "linear", "from": "data", "n_out": 3}},
    "joint": {"output": {"class": "linear", "from": "data", "n_out": 5, "forward_weights_init": "he_normal"}},
}
_CHUNKS = {"chunk_size": 2, "left_context": 3}
TRANSDUCER = {
    "encoder": {"class": "self_attention", "from": "data", "n_out": 4, "num_heads": 1, "total_key_dim": 2, **_CHUNKS},
    "output": {"class": "transducer", "from": "encoder", "target": "classes", "beam_size": 1, **_NETWORKS},
}


@pytest.fixture(scope="module", autouse=True)
def unoptimized():
    """The optimizer would take longer than all the runs of these graphs."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def of_layers(network, size=4, **keys):
    """A CTC model on the layer "encoder", unless `network` has an "output"."""
    extern_data = {"data": {"dim": size}, "classes": {"dim": 4, "sparse": True, "vocab": LETTERS}}
    output = {"class": "softmax", "from": "encoder", "loss": "ctc"}
    output["forward_weights_init"] = "random_normal_initializer(stddev=2.0)"
    config = {"extern_data": extern_data, "network": {"output": output} | network, "behavior_version": 21}
    return returnn_tf.load(config | {"allow_random_model_init": True} | keys)


def of_module(make, forward, dims=(BANDS,), **keys):
    """`forward(model, data)` marks the outputs. Scores of the frames make it a CTC model."""
    labels = {"dims": [rf.batch_dim, rf.Dim(None, name="labels")], "sparse_dim": VOCAB, "vocab": LETTERS}
    config = {"extern_data": {"data": {"dims": [rf.batch_dim, TIME, *dims]}, "classes": labels}, "behavior_version": 24}
    config |= {"get_model": lambda **_: make(), "allow_random_model_init": True}
    config["forward_step"] = lambda *, model, extern_data: forward(model, extern_data["data"])
    return returnn_tf.load(config | keys)


class ChunkedTransducer(rf.Module):
    def __init__(self):
        super().__init__()
        front = rf.ConformerConvSubsample(BANDS, out_dims=[2], filter_sizes=[3], strides=[2])
        sizes = {"num_layers": 1, "num_heads": 2, "ff_dim": 8, "conv_kernel_size": 3}
        streaming = {"chunk_size": 3, "left_context": 4, "causal_conv": True}
        self.encoder = rf.ConformerEncoder(BANDS, WIDTH, input_layer=front, **sizes, **streaming)
        self.transducer = rf.Transducer(WIDTH, VOCAB, prediction_dim=4, joint_dim=8)

    def search(self, data):
        frames, time = self.encoder(data, in_spatial_dim=TIME)
        found = self.transducer.search(
            frames * 3, in_spatial_dim=time, beam_size=2, max_labels_per_frame=1, label_bonus=1.0
        )
        found.labels.mark_as_default_output()
        found.scores.mark_as_output("scores")


def stepper_of(model, features=None, searches=False):
    with model._scope.entered():
        stream = StreamModel(model._runtime, features)
        return StreamStepper(stream, decoder=stream.ctc_decoder(None) if searches else None)


def pieces_of(whole, rng, largest):
    """Of random sizes, of which many are 0 or 1."""
    sizes = rng.choice([0, 1, 1, *rng.integers(largest + 1, size=5)], 4 * len(whole) + 1)
    cuts = np.cumsum(sizes)
    return np.split(whole, cuts[: np.searchsorted(cuts, len(whole)) + rng.integers(2)])


def run(stepper, pieces):
    """The outputs of each step, and the number of values in the state after it."""
    state, steps = stepper.start({})[1], []
    for number, piece in enumerate(pieces, 1):
        inputs = {"data": tf.constant(piece), "is_last": tf.constant(number == len(pieces))}
        outputs, state = stepper.step({}, state, inputs)
        size = sum(x.shape.num_elements() for x in state.values())
        steps.append({name: x.numpy() for name, x in outputs.items()} | {"state": size})
    return steps


def joined(steps, name):
    return np.concatenate([step[name] for step in steps])


def sound(length, seed=0):
    """Noise that swells and fades."""
    noise = np.random.default_rng(seed).uniform(-1, 1, length)
    return (noise * np.sin(np.arange(length) / 90) ** 4).astype("float32")
