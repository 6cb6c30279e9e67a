"""The signature `stream`, used as the manual shows."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from audio_files import encoded, write_files
from rasr_models import cheap_checks
from stream_models import AUDIO, RATE, TRANSDUCER, of_layers, pieces_of, sound

from returnn_tf import UserError
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.export.signatures.selection import Contents
from returnn_tf.export.verification import Mismatch
from returnn_tf.streaming.timing import Window

GUIDE = (Path(__file__).parents[2] / "docs/guide/streaming.md").read_text()
NETWORK = {"encoder": {"class": "conv", "from": "data", "filter_size": [3], "padding": "same", "n_out": 4}}


@pytest.fixture(autouse=True)
def _cheap_checks(monkeypatch):
    with cheap_checks(monkeypatch):
        yield


def labels_by_the_manual(pieces):
    [code] = [block for block in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL) if "onnxruntime" in block]
    exec(code, names := {"pieces": pieces})
    return names["labels"]


def test_a_transducer_in_onnx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rng = of_layers(TRANSDUCER), np.random.default_rng(0)
    assert model.export("exported", format="onnx", signatures=["stream"]) < 1e-3
    frames = np.float32(rng.normal(size=(31, 4)))
    assert labels_by_the_manual(pieces_of(frames, rng, 9)) == model.search(data=[frames])[0][0].labels != []


def test_ctc_from_audio_in_a_saved_model(tmp_path):
    clip = sound(1500)
    write_files(tmp_path / "dev", {"a.wav": encoded(clip, rate=RATE), "a.txt": "a"})
    model = of_layers(NETWORK, dev={"class": "AudioFileDataset", "path": str(tmp_path / "dev"), "audio": AUDIO})
    model.export(tmp_path / "saved", signatures=["stream"], from_audio=True)
    step = (loaded := tf.saved_model.load(str(tmp_path / "saved"))).signatures["stream"]
    specs = {name: x for name, x in step.structured_input_signature[1].items() if name.startswith("state_")}
    state, labels = {name: tf.zeros([size or 0 for size in x.shape], x.dtype) for name, x in specs.items()}, []
    for start in range(0, 1500, 300):
        outputs = step(data=tf.constant(clip[start : start + 300]), is_last=tf.constant(start == 1200), **state)
        state, labels = {name: outputs[name] for name in state}, labels + outputs["labels"].numpy().tolist()
    [[best]] = model.search(data=[ExtractAudioFeatures(**AUDIO).get_audio_features(clip, RATE)])
    assert list(loaded.signatures) == ["stream"] and labels == best.labels != []


def test_an_export_has_it_only_if_the_model_streams(tmp_path):
    backwards = of_layers({"encoder": {"class": "cumsum", "from": "data", "reverse": True}})
    for model, more in (of_layers(NETWORK), ["stream"]), (backwards, []):
        with model._scope.entered():
            assert list(Contents(model._runtime, None, None, "stock", False).signatures) == ["forward", "search", *more]
    with pytest.raises(UserError, match=r"(?s)signature 'stream', layer 'encoder'.*backwards"):
        backwards.export(tmp_path / "asked", signatures=["stream"])


def test_the_check_finds_a_lost_context(tmp_path, monkeypatch):
    monkeypatch.setattr(Window, "first", lambda self, done, given: done)
    with pytest.raises(Mismatch, match="signature 'stream'"):
        of_layers(NETWORK).export(tmp_path / "saved", format="onnx", signatures=["stream"])
