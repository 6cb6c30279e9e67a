"""Whole models as ONNX files, and the files for RASR. Each export's own check compares them with the model."""

import configparser
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from audio_files import RATE, encoded, signal, write_files
from onnx_exports import exported
from rasr_models import (
    CTC,
    CTC_HEAD,
    DECODERS,
    LABELS,
    LANGUAGE_MODELS,
    SELF_ATTENTION,
    TRANSDUCER,
    cheap_checks,
    features,
)

import returnn_tf
from returnn_tf.base import UserError
from returnn_tf.export import verification
from returnn_tf.export.onnx.replay import Session
from returnn_tf.export.rasr.config_text import label_names, path_text

FRESH = verification.run_fresh


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cheap_checks(monkeypatch):
        yield


def rasr_config(name):
    """Its options by their full names, once it is sure that the files and tensors that it names exist."""
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(Path("out/rasr", name).read_text())
    [folder] = parser["*"].values()
    options = {f"{section}.{key}"[2:]: value for section in parser.sections() for key, value in parser[section].items()}
    for key, value in options.items():
        if key.endswith("file"):
            assert Path(folder, value.rpartition("/")[2]).is_file()
        if ".io-map." in key:
            graph = onnx.load(Path(folder, options[key.partition("io-map")[0] + "session.file"].split("/")[1])).graph
            assert value in [each.name for each in (*graph.input, *graph.output)]
    return options


def operators(name):
    return {node.op_type for node in onnx.load(f"out/{name}.onnx").graph.node}


def test_ctc_with_int8_weights_in_a_fresh_process(monkeypatch):
    monkeypatch.setattr(verification, "run_fresh", FRESH)
    model, sequences = exported(LABELS + CTC, weights="int8"), features(5, 11)
    assert {"LSTM", "LayerNormalization", "MatMulInteger"} <= operators("model")
    assert "Loop" not in operators("model")
    session, batch = Session(Path("out/model.onnx")), np.stack([np.resize(sequences[0], (11, 4)), sequences[1]])
    outputs = session({"data": batch, "data_lengths": np.int32([5, 11])})
    for row, expected in zip(outputs["output"], model.forward(data=sequences), strict=True):
        np.testing.assert_allclose(row[: len(expected)], expected, atol=0.02)
    with pytest.raises(Exception, match="data_lengths needs a length for each row"):
        session({"data": batch, "data_lengths": np.int32([5, 12])})
    assert rasr_config("ctc.config")["search-algorithm.blank-label-index"] == "3"
    assert Path("out/rasr/ctc_labels.txt").read_text().split("\n") == ["a", "b<U+0020>c", "#", "<blank>", "4", ""]


@pytest.mark.parametrize("kind", ["transformer", "rf"])
def test_label_synchronous_decoders(kind):
    model, [x] = exported(DECODERS[kind]), features(6)
    found = Session(Path("out/search.onnx"))({"data": x[None], "data_lengths": np.int32([6])})
    best = model.search(data=[x])[0][0]
    assert found["output"][0, 0, : found["output_lengths"][0, 0]].tolist() == best.labels
    options = rasr_config("attention.config")
    assert options["search-algorithm.sentence-end-label-index"] == "0"
    assert options["label-scorer.decoder.type"] == "state-managed-onnx"
    [frames] = onnx.load("out/rasr/encoder.onnx").graph.output
    assert not frames.type.tensor_type.shape.dim[1].HasField("dim_value")

    decoder, ones = Session(Path("out/rasr/decoder.onnx")), np.int32([1, 1])
    frames = Session(Path("out/rasr/encoder.onnx"))({"features": x[None], "features_size": np.int32([6])})["outputs"]
    given = {name: np.zeros([2, *(size or 1 for size in shape[1:])], "f") for name, shape in decoder.shapes.items()}
    given |= {"encoder_states": frames, "token": ones[:, None], "token_length": ones}
    for lengths in ([1, 0], [2, 2]):  # padded, and cut by max-history
        with pytest.raises(Exception, match="hypotheses of one length, with their whole history"):
            decoder(given | {"prefix_length": np.int32(lengths)})

    given = Session(Path("out/encode.onnx"))({"data": np.stack([x, x]), "data_lengths": np.int32([6, 6])})
    step = Session(Path("out/step.onnx"))
    given = {name: value for name, value in (given | {"labels": ones}).items() if name in step.shapes}
    with pytest.raises(Exception, match="all rows at the same step"):
        step(given | {"state_step": np.int32([0, 1])})


def test_joint_search_with_a_state_that_rasr_cannot_manage():
    """Beside a KV cache, this decoder sums its attention weights for each of the encoder's frames."""
    exported(DECODERS["attention"] + SELF_ATTENTION + CTC_HEAD, signatures=["forward", "step"])
    options = rasr_config("attention_ctc.config")
    assert options["label-scorer.decoder.scorer-1.type"] == "stateful-onnx"
    assert options["label-scorer.decoder.scorer-2.blank-label-index"] == "5"
    for state in onnx.load("out/rasr/state_initializer.onnx").graph.output:
        assert state.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.INT32)
        assert state.type.tensor_type.shape.dim


def test_transducer_of_limited_context():
    exported(LABELS + TRANSDUCER, signatures=["step"])
    options = rasr_config("transducer.config")
    assert options["label-scorer.decoder.history-length"] == "1"
    assert options["label-scorer.decoder.blank-updates-history"] == "false"
    assert options["search-algorithm.blank-label-index"] == "4"


def test_transducer_of_full_context():
    exported(DECODERS["transducer"], signatures=["step"])
    assert rasr_config("transducer.config")["label-scorer.type"] == "onnx-transducer"


@pytest.mark.parametrize("kind", ["lstm", "transformer", "rf transformer"])
def test_language_models(kind):
    exported(LANGUAGE_MODELS[kind])
    assert rasr_config("lm.config")["lm.state-manager.type"] == kind.split()[-1]
    assert Path("out/rasr/lm_vocabulary.txt").read_text().endswith("4 4\n</s> 0\n<s> 0\n<unk> 5\n")


def test_hybrid_model_from_audio():
    write_files(Path("clips"), {"a.wav": encoded(signal(2000, 0), "WAV")})
    audio = {"features": "mfcc", "num_feature_filters": 2, "with_delta": 1, "norm_mean": "per_seq"}
    config = f"""dev = {{"class": "AudioFileDataset", "path": "clips", "audio": {audio}}}
network = {{"output": {{"class": "softmax", "from": "data", "loss": "ce"}}}}"""
    exported(LABELS + config, from_audio=True)
    assert Session(Path("out/model.onnx")).metadata == {"data_sample_rate": str(RATE)}
    assert json.loads(Path("out/assets/data.audio.json").read_text()) == {"sample_rate": RATE}
    assert rasr_config("hybrid.config")["onnx-fwd.io-map.output"] == "output"


def test_refusals():
    network = 'network = {"odd": {"class": "activation", "from": "data", "activation": "digamma"},'
    with pytest.raises(UserError, match=r"(?s)layer 'odd'.*ONNX cannot express the op Digamma"):
        exported(LABELS + network + '"output": linear("odd", 2)}')
    with pytest.raises(UserError, match="the format 'onnx' has no option 'native_ops'"):
        exported(LABELS + CTC, native_ops=True)
    assert not Path("out").exists()


def test_users_text_stays_text_in_rasr_files():
    assert path_text(Path("/a/$(b)/c")) == path_text(Path("/a\ninclude x")) == "."
    vocabulary = returnn_tf.datasets.Vocabulary.create_vocab_from_labels(["1", "", "\n"])
    assert label_names(vocabulary, 3) == ["1", "1<1>", "<U+000A>"]
