"""Fine-tuning, decoding and exporting wav2vec 2.0."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tiny_wav2vec2 as tiny
from tiny_wav2vec2 import POST_NORM

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.export import verification

SMALL = POST_NORM | {"num_hidden_layers": 1}
RANDOM = np.random.default_rng(3)
CLIPS = [np.float32(RANDOM.normal(0.2, 0.1, length)) for length in (173, 96)]


def one_step(folder, **options):
    """The parameters after a step of plain gradient descent on the sum of the squared logits."""
    time = rf.Dim(None, name="time")

    def train_step(*, model, extern_data, **_):
        logits, _ = model(extern_data["data"], in_spatial_dim=time)
        rf.reduce_sum(rf.square(logits), axis=model.vocab_dim).mark_as_loss("squares")

    config = {
        "behavior_version": 30,
        "extern_data": {"data": {"dims": [rf.batch_dim, time, rf.Dim(1)]}},
        "train": {"class": "StaticDataset", "data": [{"data": clip[:, None]} for clip in CLIPS]},
        "get_model": lambda **_: rf.load_wav2vec2(folder, **options),
        "train_step": train_step,
        "optimizer": {"class": "sgd"},
    }
    return returnn_tf.train(
        config, model=str(folder / "model"), learning_rate=1, batch_size=999, num_epochs=1
    ).parameters


def test_gradients_reach_the_first_convolution(tmp_path):
    weights = {name: np.float64(values) for name, values in tiny.random_weights(SMALL).items()}
    tiny.write(tmp_path, SMALL, {name: np.float32(values) for name, values in weights.items()})
    trained = one_step(tmp_path, train_convolutions=True, dropout=0, time_mask_share=0)
    for ours, theirs in [("conv/filter", "conv.weight"), ("scale", "layer_norm.weight"), ("bias", "layer_norm.bias")]:
        name = f"wav2vec2.feature_extractor.conv_layers.0.{theirs}"
        direction = RANDOM.normal(size=weights[name].shape)
        moved = [weights | {name: weights[name] + step * direction} for step in (1e-6, -1e-6)]
        above, below = (sum(np.sum(tiny.logits(SMALL, each, clip) ** 2) for clip in CLIPS) for each in moved)
        gradient = weights[name] - trained[f"convolutions/0/{ours}/param"]
        assert np.sum(gradient * direction) == pytest.approx((above - below) / 2e-6, rel=2e-3)


def test_frozen_blocks_and_a_new_head(tmp_path):
    tiny.write(tmp_path, POST_NORM, tiny.random_weights(POST_NORM))
    model = rf.load_wav2vec2(tmp_path, frozen_blocks=1, new_head=rf.Dim(3))
    trained = [path.split(".") for path, parameter in model.named_parameters() if parameter.trainable is not False]
    assert {".".join(path[:2]) for path in trained} == {"blocks.1", "head.weight", "head.bias"}
    assert (model.vocab_dim.dimension, model.blank_index) == (4, 3)
    with pytest.raises(UserError, match="'frozen_blocks' is a number from 0 to 2, not 3"):
        rf.load_wav2vec2(tmp_path, frozen_blocks=3)


@pytest.mark.slow
def test_a_saved_model_gives_the_text_and_an_onnx_file_the_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "run_fresh", lambda function, *arguments: function(*arguments))
    weights = tiny.random_weights(SMALL)
    model = returnn_tf.load(tiny.write(tmp_path, SMALL, weights))
    expected = [tiny.logits(SMALL, weights, clip) for clip in CLIPS]
    padded = np.stack([np.pad(clip, [0, 173 - len(clip)], constant_values=9) for clip in CLIPS])
    inputs = {"data": padded, "data_lengths": np.int32([173, 96])}

    model.export(tmp_path / "saved", signatures=["search"])
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    texts = loaded.signatures["search_text"](**inputs)["text"].numpy()
    assert [text.decode() for text in texts.flat] == [tiny.greedy_text(each) for each in expected]

    model.export(tmp_path / "onnx", format="onnx", signatures=["forward"], rasr=False)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    [found] = session.run(["output"], inputs)
    for logits, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(logits[: len(wanted)], wanted, atol=1e-4)
    [found] = session.run(["output"], {"data": padded[:1, :19], "data_lengths": np.int32([19])})
    assert found.shape == (1, 0, 6)
