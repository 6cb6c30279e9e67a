"""The commands `transcribe` and `align`."""

import json
import re

import numpy as np
import pytest
import tone_models
from audio_files import encoded, encoded_by_ffmpeg, write_files
from tone_models import speak

import returnn_tf
from returnn_tf.cli import main

CONFIG = "import tone_models\nglobals().update(tone_models.dict_ctc())\nprint('noise of the config')\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    stereo = np.stack([speak(["re", "mi"], [0.3, 0.2, 0.3], 44100)[0]] * 2, axis=1)
    files = {
        "my.config": CONFIG,
        "in/a.flac": encoded(stereo, "FLAC", rate=44100),
        "in/a.txt": "\ufeffRe,\r\nmi.\r\n",
        "in/sub/a.mp3": encoded_by_ffmpeg(speak(["do"], [0.4, 0.4])[0], "mp3", "mp3"),
        "other/a.flac": "no audio",
        "call.wav": encoded(speak(["do", "re", "mi"], [0.5, 1.26, 0.26, 0.5])[0]),
        "bad.wav": "no audio",
        "kaldi/wav.scp": "../../call call.wav\n",
        "kaldi/segments": "utt1 ../../call 0 1.2\nutt2 ../../call 1.5 3.2\n",
        "kaldi/text": "utt1 do\nutt2 re mi\n",
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    return tmp_path


def run(capsys, line, status=0):
    command, *rest = line.split()
    assert main([command, "my.config", *rest]) == status
    return capsys.readouterr()


def test_stdout_has_a_line_for_each_file_and_nothing_else(capsys):
    out, err = run(capsys, "transcribe in/a.flac bad.wav in/sub/a.mp3 kaldi", status=2)
    assert out == "re mi\n\ndo\ndo\nre mi\n"
    assert "error in file 'bad.wav'" in err and "1 of 5 have failed" in err


def test_a_file_for_each_recording(capsys, folder):
    run(capsys, "transcribe in kaldi --format srt --output-dir out")
    assert sorted(str(path) for path in folder.glob("out/**/*.*")) == [
        str(folder / "out" / name) for name in ("a.srt", "call.srt", "sub/a.srt")
    ]
    expected = r"1\n00:00:00,500 --> 00:00:01,500\ndo\n\n2\n00:00:02,000 --> 00:00:02,7[45]0\nre mi\n\n"
    assert re.fullmatch(expected, (folder / "out/call.srt").read_text())


def test_align(capsys, folder):
    rows = [line.split() for line in run(capsys, "align in/a.flac kaldi").out.splitlines()]
    assert [(row[0], row[4]) for row in rows] == [
        ("a", "Re,"),
        ("a", "mi."),
        *(("../../call", w) for w in tone_models.PITCHES),
    ]
    np.testing.assert_allclose([float(row[2]) for row in rows], [0.3, 0.74, 0.5, 2.0, 2.5], atol=0.02)
    (folder / "old.json").write_text("old")
    run(capsys, "align in/sub/a.mp3 --text Do --output old.json --overwrite")
    assert json.loads((folder / "old.json").read_text())[0]["text"] == "Do"


def test_a_failure_keeps_the_older_output(capsys, folder):
    run(capsys, "transcribe bad.wav --output in/a.txt --overwrite", status=2)
    assert "mi." in (folder / "in/a.txt").read_text()


def test_corpora_in_python():
    model = returnn_tf.load(tone_models.dict_ctc())
    assert {tag: each.text for tag, each in model.transcribe_corpus("in").items()} == {
        "a.flac": "re mi",
        "sub/a.mp3": "do",
    }
    assert model.align_corpus("kaldi")["utt2"].words[0].start == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("transcribe call.wav cal.wav", "Did you mean 'call.wav'?"),
        ("transcribe in --format srt", "Add --output-dir"),
        ("transcribe in --output-dir in", "'in/a.txt':\n  it exists already"),
        ("transcribe call.wav --output in/a.txt", "it exists already"),
        ("transcribe call.wav --output call.wav --overwrite", "it is also an input"),
        ("transcribe kaldi --output kaldi/text --overwrite", "it is also an input"),
        ("align in/a.flac --output in/a.txt --overwrite", "it is also an input"),
        ("transcribe in/a.flac in/sub/a.mp3 --format ctm", "would both be named 'a'"),
        ("transcribe in other --format json", "would both have the id 'a.flac'"),
        ("transcribe call.wav --output call.vtt", "no format has the extension '.vtt'"),
        ("align call.wav", "it has no transcript 'call.txt' beside it"),
        ("align kaldi --text do", "go with one audio file"),
    ],
)
def test_refused_before_the_model_is_loaded(capsys, line, message):
    out, err = run(capsys, line, status=2)
    assert message in err and "noise of the config" not in err and not out


def test_commands_of_a_corpus_run_only_if_allowed(capsys, folder):
    (folder / "kaldi/wav.scp").write_text("../../call touch ran && cat call.wav |\n")
    assert "--allow-commands" in run(capsys, "transcribe kaldi", status=2).err and not (folder / "ran").exists()
    assert run(capsys, "transcribe kaldi --allow-commands --format kaldi").out == "utt1 do\nutt2 re mi\n"
