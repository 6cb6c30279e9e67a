import re
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasr_files
from audio_files import RAW, encoded, signal, write_files

from returnn_tf.cli.tools.bliss_to_ogg_zip import main
from returnn_tf.datasets import init_dataset

TOOL = Path(__file__).parents[3] / "tools" / "bliss-to-ogg-zip.py"
CORPUS = """<corpus name="c">
  <recording name="two" audio="two.wav">
    <segment name="left" start="0.1" end="0.4" track="0"><orth>it's "ü"</orth></segment>
    <segment name="right" start="0.25" end="0.5" track="1"><orth>b</orth></segment>
  </recording>
  <recording name="one" audio="one.ogg"><segment><orth>c</orth></segment></recording>
</corpus>"""


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    stereo = np.stack([signal(4000), -signal(4000)], axis=1)
    write_files(tmp_path, {"c.xml": CORPUS, "two.wav": encoded(stereo), "one.ogg": encoded(signal(), "OGG")})
    monkeypatch.chdir(tmp_path)


def run(*flags, only=None):
    if only:
        Path("subset").write_text(only)
    return main(["c.xml", "--output", "out.ogg.zip", *flags, *["--subset_segment_file=subset"] * bool(only)])


def read(audio=RAW):
    dataset = init_dataset({"class": "OggZipDataset", "path": "out.ogg.zip", "audio": audio, "targets": None})
    return {seq.seq_tag: seq.features for seq in dataset.sequences()}


def similarity(data, expected):
    return np.corrcoef(data["data"][:, 0], expected)[0, 1]


def test_the_script_cuts_segments_and_never_overwrites(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(TOOL), "c.xml", "--output", "out.ogg.zip"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(TOOL), run_name="__main__")
    sequences = read()
    assert [data["raw"].item() for data in sequences.values()] == ['it\'s "ü"', "b", "c"]
    assert similarity(sequences["c/two/left"], signal(4000)[800:3200]) > 0.95
    assert similarity(sequences["c/two/right"], -signal(4000)[2000:]) > 0.95
    assert similarity(sequences["c/one/1"], signal()) > 0.95
    assert run() == 2
    assert "exists already" in capsys.readouterr().err


def test_the_output_is_replaced_only_if_it_is_empty_or_on_request():
    Path("out.ogg.zip").touch()
    assert (run("--no_ogg"), run(), run("--overwrite")) == (0, 2, 0)
    assert len(read()) == 3


def test_a_segment_must_lie_within_its_recording(capsys):
    Path("c.xml").write_text(CORPUS.replace('end="0.5"', 'end="0.9"'))
    assert run() == 2
    assert "ends at 0.9 s, but its recording at 0.50 s" in capsys.readouterr().err


def test_the_list_alone():
    run("--no_ogg")
    with zipfile.ZipFile("out.ogg.zip") as archive:
        assert archive.namelist() == ["out.ogg.txt"]
        assert b"'seq_name': 'c/two/left', 'duration': 0.3}" in archive.read("out.ogg.txt")
    assert len(read(audio=None)) == 3


def test_copying():
    run("--no_conversion", only="c/one/1")
    with zipfile.ZipFile("out.ogg.zip") as archive:
        assert archive.read("out.ogg/0/0.ogg") == Path("one.ogg").read_bytes()


def test_more_channels():
    run("--number_of_channels=2", only="c/one/1")
    assert read(RAW | {"num_channels": 2})["c/one/1"]["data"].shape == (2000, 2, 1)


def test_only_the_audio_under_cached_frames_is_kept():
    times = [(0.1 + t / 100, 0.125 + t / 100) for t in [*range(5), *range(15, 25)]]
    Path("f.cache").write_bytes(rasr_files.archive({"c/two/left": rasr_files.features([[0]] * 15, times)}))
    run("--sprint_cache=*.cache", only="c/two/left")
    whole = signal(4000)[860:]
    assert similarity(read()["c/two/left"], np.concatenate([whole[:400], whole[1200:2000]])) > 0.8


@pytest.mark.parametrize(
    ("flags", "only", "message"),
    [
        (["--no_conversion"], None, r"segment 'c/two/left', file 'two\.wav':\n.*needs Ogg"),
        (["--ffmpeg_acodec=x"], None, "not implemented"),
        ([], "c/two/middle", "lacks 1 of its segments: 'c/two/middle'"),
        ([], None, r"segment 'c/one/1', file 'one\.ogg':\n.*cut off"),
    ],
)
def test_a_failure_leaves_no_zip(flags, only, message, capsys):
    Path("one.ogg").write_bytes(Path("one.ogg").read_bytes()[:-9])
    assert run(*flags, only=only) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not list(Path().glob("*zip*"))
