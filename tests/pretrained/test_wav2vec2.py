import json

import numpy as np
import pytest
import tiny_wav2vec2 as tiny
from tiny_wav2vec2 import POSITIONS, POST_NORM, PRE_NORM

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.engine.checkpoints.torch_archive import write_archive

# Its second convolution and that for the positions are large enough for packed filters.
WIDE = POST_NORM | {"conv_dim": [128, 176], "hidden_size": 48, "num_conv_pos_embeddings": 58}
WEIGHTS = tiny.random_weights(POST_NORM)
RANDOM = np.random.default_rng(3)
CLIPS = [np.float32(RANDOM.normal(0.2, 0.1, length)) for length in (173, 20, 96)]  # One frame takes 20 samples.
SHORT = [CLIPS[0][:length] for length in (19, 3, 0)]


def on_numpy(function, clip):
    time = rf.Dim(len(clip), name="time")
    y, frames = function(rf.convert_to_tensor(clip, dims=[time]), in_spatial_dim=time)
    return y.copy_transpose([frames, *y.remaining_dims(frames)]).raw_tensor


@pytest.mark.parametrize("config", [WIDE, PRE_NORM], ids=["post-norm", "pre-norm"])
def test_each_clip_of_a_batch_gets_its_own_logits(tmp_path, config):
    weights = tiny.random_weights(config)
    model = returnn_tf.load(tiny.write(tmp_path, config, weights))
    found = model.forward(data=CLIPS + SHORT)
    for clip, logits in zip(CLIPS, found, strict=False):
        np.testing.assert_allclose(logits, tiny.logits(config, weights, clip), atol=5e-4)
    assert {logits.shape for logits in found[len(CLIPS) :] + model.forward(data=SHORT[1:])} == {(0, 6)}


def test_a_pytorch_file_without_a_head_and_with_the_newer_weight_norm(tmp_path):
    config = POST_NORM | {"conv_bias": True}
    weights = tiny.random_weights(config)
    stored = {name.removeprefix("wav2vec2."): values for name, values in weights.items() if "lm_head" not in name}
    at = POSITIONS.removeprefix("wav2vec2.")
    for index, part in enumerate("gv"):
        stored[f"{at}.parametrizations.weight.original{index}"] = stored.pop(f"{at}.weight_{part}")
    stored |= {"quantizer.codevectors": np.ones(3, "float32"), "masked_spec_embed": np.ones(12, "float32")}
    (tiny.write(tmp_path, config, {}, do_normalize=False) / "model.safetensors").unlink()
    write_archive(tmp_path / "pytorch_model.bin", stored)
    model = rf.load_wav2vec2(tmp_path)
    expected = tiny.encoding(config, weights, CLIPS[0], normalize=False)
    np.testing.assert_allclose(on_numpy(model.encode, CLIPS[0]), expected, atol=1e-4)
    with pytest.raises(UserError, match="has no head for CTC"):
        on_numpy(model, CLIPS[0])
    (tmp_path / "pytorch_model.bin").write_bytes(b"cut off")
    with pytest.raises(UserError, match=r"cannot read pytorch_model\.bin"):
        rf.load_wav2vec2(tmp_path)


def test_the_vocabulary_has_spaces_and_one_case(tmp_path):
    vocab = rf.load_wav2vec2(tiny.write(tmp_path, POST_NORM, WEIGHTS)).vocab
    assert vocab.get_seq(" ab  C'a") == [0, 3, 2, 4, 5, 0]
    assert vocab.get_seq_words([2, 0, 2, 2, 3, 2]) == "A B"
    with pytest.raises(UserError, match="'D'"):
        vocab.get_seq("bad")
    settings = {"do_lower_case": True, "pad_token": {"content": "C"}, "word_delimiter_token": "'"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model = rf.load_wav2vec2(tmp_path)
    assert (model.blank_index, model.vocab.get_seq_words([0, 5, 3]), model.vocab.get_seq("A")) == (4, "a b", [0])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config", {"add_adapter": True}, "add_adapter = True"),
        ("config", {"adapter_attn_dim": 16}, "adapter_attn_dim = 16"),
        ("config", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("config", {"conv_stride": [5]}, "lists of one length"),
        ("config", {"conv_kernel": [10, 0]}, "a list of positive integers as 'conv_kernel'"),
        ("config", {"num_hidden_layers": 1}, "no use for its tensor 'encoder.layers.1"),
        ("config", {"conv_bias": True}, "lack the tensor 'feature_extractor.conv_layers.0.conv.bias'"),
        ("preprocessor_config", {"feature_size": 80}, "preprocessor_config.json has feature_size = 80"),
        ("tokenizer_config", {"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer"}, "tokenizer_class = 'Wav2Vec2Phon"),
        ("tokenizer_config", {"pad_token": "[PAD]"}, r"the blank '\[PAD\]' is not among"),
        ("vocab", {"eng": {"a": 0}}, "needs an id for each token"),
    ],
)
def test_refuses_by_name(tmp_path, file, change, message):
    path = tiny.write(tmp_path, POST_NORM, WEIGHTS) / f"{file}.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    with pytest.raises(UserError, match=message):
        rf.load_wav2vec2(tmp_path)
