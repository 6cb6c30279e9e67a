"""Each format through `AudioFileDataset`. The folder `recorded` is what Lhotse and Kaldi's libraries wrote."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
from audio_files import RATE, RAW, WORDS, encoded, signal, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.audio import kaldi_sources
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import is_corpus, read_corpus

RECORDED = Path(__file__).with_name("recorded")
LEFT, RIGHT = signal(RATE, 1), signal(RATE, 2)[::-1]
AUDIO = {"call.wav": encoded(np.stack([LEFT, RIGHT], 1)), "mono.flac": encoded(LEFT, "FLAC")}
KALDI = {"wav.scp": "call call.wav\n", "segments": "u1 call 0 0.5\n", "text": "u1 a\n"}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, AUDIO)


def sequences(path, **options):
    dataset = init_dataset({"class": "AudioFileDataset", "path": path, "audio": RAW, **options})
    dataset.init_seq_order(1)
    return {seq.seq_tag: (seq.features["raw"].item(), seq.features["data"][:, 0]) for seq in dataset.sequences()}


def assert_sequences(found, expected):
    assert [(tag, text) for tag, (text, _) in found.items()] == [(tag, text) for tag, (text, _) in expected.items()]
    for tag, (_, samples) in expected.items():
        np.testing.assert_allclose(found[tag][1], samples, atol=1e-6, err_msg=tag)


def json_lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


# Kaldi


def test_a_kaldi_folder_with_segments_sides_and_channels(folder):
    files = {
        "wav.scp": "a call.wav\r\nb\tcall.wav \r\n\r\nc mono.flac\r\nd call.wav",
        "reco2file_and_channel": "a sw1 A\nb sw1 B\nc sw2 B\nd sw3 mixed\n",
        "segments": "u1 a 0.25 0.5\nu2 b 0.5 -1\nu3 c 0 1.2\nu4 d 0.125 0.25\nu5 d 0.125 -1.0 1\n",
        "text": "\ufeffu2 b  c\nu1\ta\nu3\nu4 a\nu5 c\n",
        "utt2spk": "u1 anna\nu2 bo\n",
    }
    expected = {
        "u1": ("a", LEFT[2000:4000]),
        "u2": ("b c", RIGHT[4000:]),
        "u3": ("", LEFT),
        "u4": ("a", (LEFT + RIGHT)[1000:2000] / 2),
        "u5": ("c", RIGHT[1000:]),
    }
    assert_sequences(sequences(write_files(folder, files), targets=WORDS), expected)
    named = [(each.speaker, *each.ctm_name) for each in read_corpus(folder / "wav.scp")[:3]]
    assert named == [("anna", "sw1", "A"), ("bo", "sw1", "B"), (None, "sw2", "B")]


def test_mixed_rates_become_the_commonest(folder):
    tone = [np.sin(2 * np.pi * 200 * np.arange(rate) / rate) / 2 for rate in (RATE, 22050)]
    files = {"fast.wav": encoded(tone[1], rate=22050), "wav.scp": "a call.wav\nb mono.flac\nc fast.wav\n"}
    found = sequences(write_files(folder, files | {"segments": "u a 0 1\nv b 0 1\nw c 0.5 0.75\n"}))
    np.testing.assert_allclose(found["w"][1][99:-99], tone[0][4099:5901], atol=2e-3)


@pytest.mark.parametrize(
    "files",
    [{"utt2dur": "a 3\nb 1.5\nc 2\n"}, {"reco2dur": "a 3\nb 1.5\nc 2\n"}, {"segments": "a a 0 3\nb b 4 5\nc c 1 3\n"}],
)
def test_orderings_need_no_audio(tmp_path, files):
    write_files(tmp_path, files | {"wav.scp": "a absent.wav\nb absent.wav\nc absent.wav\n"})
    dataset = init_dataset({"class": "AudioFileDataset", "path": tmp_path, "audio": RAW, "seq_ordering": "sorted"})
    dataset.init_seq_order(1)
    assert [dataset.get_tag(index) for index in range(3)] == ["b", "c", "a"]


def test_archives_of_kaldi_and_of_kaldiio(tmp_path, monkeypatch):
    monkeypatch.chdir(RECORDED)
    samples = soundfile.read("third.flac")[0]
    expected = {"first": ("", samples[:300]), "second": ("", samples[300:700]), "third": ("", samples[700:])}
    assert_sequences(sequences("archives"), expected)
    shutil.copy("archives/wav.scp", write_files(tmp_path, {"segments": "u second 0.01 0.02\nv third 0.1 -1\n"}))
    assert_sequences(sequences(tmp_path), {"u": ("", samples[380:460]), "v": ("", samples[1500:])})


def test_a_folder_that_lhotse_exported():
    found = [(each.tag, each.text, each.start, each.end, each.speaker) for each in read_corpus(RECORDED / "exported")]
    assert found == [("fast", "c", 0.03, 0.07, "anna"), ("said", "a", 0.12, 0.17, "bo")]


def test_a_command_runs_only_if_allowed_and_once_for_its_segments(folder, monkeypatch):
    monkeypatch.chdir(folder)
    scp = "a call.wav\nb echo run >> runs; cat mono.flac |\n"
    write_files(folder, {"wav.scp": scp, "segments": "u b 0.5 1\nv a 0 -1 0\nw b 0 0.25\n", "text": "u a\nv b\nw c\n"})
    with pytest.raises(UserError, match=r"""wav\.scp', line 2:\n.*not run: 'echo.*\n.*"allow_commands": True"""):
        sequences(folder)
    with pytest.raises(UserError, match="True or False"):
        sequences(folder, allow_commands="no")
    with pytest.raises(UserError, match="--allow-commands"):
        UtteranceReader().read(read_corpus(folder)[0])
    assert not (folder / "runs").exists()
    found = sequences(folder, allow_commands=True, audio=RAW | {"sample_rate": RATE})
    assert_sequences(found, {"u": ("a", LEFT[4000:]), "v": ("b", LEFT), "w": ("c", LEFT[:2000])})
    assert (folder / "runs").read_text() == "run\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"text": "u1 a\n\nu1 b\n"}, r"text', line 3:\n.*'u1' comes twice, first in line 1"),
        ({"wav.scp": "call call.wav\ncall mono.flac"}, r"wav\.scp', line 2:\n.*comes twice"),
        ({"text": "u1 a\nu2 b\n"}, r"text', line 2:\n.*'u2' has no audio: it is not in 'segments'"),
        ({"utt2spk": "u2 bo\n"}, r"utt2spk', line 1:\n.*'u2' has no audio"),
        ({"text": "u1\u3000a"}, r"text', line 1:\n.*'u1\\u3000a' holds a control character or an unusual space"),
        ({"text": "u1 a\0"}, r"text', line 1:\n.*null character"),
        ({"reco2file_and_channel": ""}, "it lacks 1 recordings of 'wav.scp': 'call'"),
        ({"text": ""}, r"segments', line 1:\n.*'u1' has no transcript"),
        ({"segments": "u1 cell 0 1"}, r"segments', line 1:\n.*'cell' is not in 'wav\.scp'"),
        ({"segments": "u1 call 0,5 1"}, r"line 1:\n.*seconds as the start, such as 1\.25, found '0,5'"),
        ({"segments": "u1 call 0 nan"}, "seconds as the end"),
        ({"segments": "u1 call 0.5 0.5"}, "not after its start"),
        ({"segments": "u1 call 0.5"}, "RECORDING START END"),
        ({"segments": "u1 call 0 1 2"}, r"segments', line 1, file .*call\.wav':\n.*no channel 2: the audio has 2"),
        ({"segments": "\nu1 call 0.5 1.6"}, r"segments', line 2, .*\n.*recording, which ends at 1\.000 s"),
        ({"segments": "u1 call 0 1.6"}, "does not lie within"),
        ({"segments": "u1 call 1.1 -1"}, "from 1.100 s to the end does not lie within"),
        ({"segments": "u1 call 0.5 0.50001"}, "shorter than a sample"),
        ({"segments": "u1 call 1 9", "reco2dur": "call 5"}, r"segments', line 1:\n.*ends at 5\.000 s"),
        ({"wav.scp": "call"}, r"wav\.scp', line 1:\n.*expected an id and then a file"),
        ({"wav.scp": "call https://example.invalid/a.wav"}, "URL, which is not fetched"),
        ({"wav.scp": "call echo broken >&2; exit 3 |"}, "failed with status 3.\n  broken"),
        ({"wav.scp": "call yes |"}, "prints more than 99,999 bytes"),
        ({"wav.scp": "call x.ark:2", "x.ark": b"a PKL" + pickle.dumps(1)}, "byte 2:\n.*no audio file starts there"),
        ({"wav.scp": "call x.ark:2", "x.ark": b"a " + AUDIO["call.wav"][:99]}, "cut off"),
    ],
)
def test_mistakes_in_a_kaldi_folder(folder, files, message, monkeypatch):
    monkeypatch.setattr(kaldi_sources, "MAX_OUTPUT_BYTES", 99999)
    with pytest.raises(UserError, match=message):
        sequences(write_files(folder, KALDI | files), targets=WORDS, allow_commands=True)


def test_a_recording_without_segments_is_reported(folder, caplog):
    read_corpus(write_files(folder, KALDI | {"wav.scp": "call call.wav\nidle mono.flac"}))
    assert "no segment of 1 recordings of wav.scp: 'idle'" in caplog.text


def test_a_relative_name_must_mean_one_file(folder, monkeypatch):
    monkeypatch.chdir(write_files(folder, {"data/wav.scp": "u mono.flac"}))
    assert_sequences(sequences("data"), {"u": ("", LEFT)})
    write_files(folder, {"data/mono.flac": encoded(RIGHT)})
    with pytest.raises(UserError, match=r"line 1:\n.*both in 'data/' and in the working directory"):
        sequences("data")


# Lhotse


@pytest.mark.parametrize(
    ("name", "count"),
    [("cuts.jsonl", 9), ("cuts.json", 1), ("toy_supervisions_dev.jsonl.gz", 5), ("toy_recordings_dev.jsonl.gz", 5)],
)
def test_samples_are_those_that_lhotse_loads(name, count, monkeypatch):
    monkeypatch.chdir(RECORDED)
    loaded, reader, utterances = np.load("loaded.npz"), UtteranceReader(True), read_corpus(name, needs_text=True)
    assert len(utterances) == count
    for utterance in utterances:
        (samples, rate), expected = reader.read(utterance), loaded[utterance.tag].T.squeeze()
        assert (len(expected) / rate, rate) == pytest.approx((utterance.seconds, reader.header(utterance)[0]))
        if "_sp" in utterance.tag or "_rs" in utterance.tag:  # The resamplers differ, most at the edges.
            assert abs(len(samples) - len(expected)) <= 1
            np.testing.assert_allclose(samples[50:600], expected[50:600], atol=0.01)
        else:
            np.testing.assert_allclose(samples, expected, atol=1e-7)
    assert ("right", "grün", "bo") in [(each.tag, each.text, each.speaker) for each in utterances]


def test_a_cut_joins_its_supervisions_and_recordings_stand_alone(tmp_path):
    cuts = read_corpus(RECORDED / "cuts.jsonl")
    assert cuts[-1].text == "a b grün"
    assert [(each.channel, each.ctm_name) for each in cuts if each.tag == "far"] == [(1, ("meeting", "3"))]
    first_line = gzip.decompress((RECORDED / "toy_recordings_dev.jsonl.gz").read_bytes()).splitlines()[0]
    (whole,) = read_corpus(write_files(tmp_path, {"recordings.jsonl": first_line}) / "recordings.jsonl")
    assert (whole.tag, whole.text, whole.channel, whole.seconds) == ("stereo", None, (0, 1), 0.2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mixed.jsonl", "line 1:\n.*'MixedCut' is not implemented"),
        ("tempo.jsonl", "line 1:\n.*transform 'Tempo' is not implemented"),
        ("truncated.jsonl", "line 1:\n.*supervision 'right' reaches beyond the cut"),
        ("array.jsonl", "line 1:\n.*several 'sources'"),
        ("cuts.jsonl", r"line 5:\n.*not run: 'cat third\.flac'"),
        ("toy_supervisions_dev.jsonl.gz", r"toy_recordings_dev\.jsonl\.gz', line 4:\n.*not run"),
    ],
)
def test_what_lhotse_can_do_and_we_refuse(name, message):
    with pytest.raises(UserError, match=message):
        sequences(RECORDED / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "'u' comes twice, first in line 1"),
        ({"recording_id": "other"}, "the recording 'other' is not in"),
        ({"start": 1.5}, "does not lie within"),
        ({"channel": 1}, "has no channel 1"),
    ],
)
def test_mistakes_in_supervisions(tmp_path, change, message):
    supervision = {"id": "u", "recording_id": "r", "start": 0, "duration": 1, "channel": 0}
    write_files(tmp_path, {"supervisions.jsonl": json_lines(supervision, supervision | change)})
    with pytest.raises(UserError, match="their recordings are missing"):
        read_corpus(tmp_path)
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}], "duration": 1.2}
    with pytest.raises(UserError, match=rf"supervisions\.jsonl', line 2:\n.*{message}"):
        read_corpus(write_files(tmp_path, {"recordings.jsonl": json_lines(recording)}))


# NeMo, Common Voice and Bliss


def test_a_nemo_manifest(folder):
    manifest = json_lines(
        {"audio_filepath": "mono.flac", "duration": 1.004, "text": "a"},
        {"audio_filepath": "mono.flac", "offset": 0.5, "duration": 0.25, "text": " b\tc"},
        {"audio_filepath": "call.wav", "offset": None, "duration": 0.5, "text": "", "channel_selector": 1.0},
    )
    path = write_files(folder, {"m.json": gzip.compress(manifest.encode("utf-8-sig"))}) / "m.json"
    expected = {"mono.flac": ("a", LEFT), "mono.flac@0.5": ("b c", LEFT[4000:6000]), "call.wav#1": ("", RIGHT[:4000])}
    assert_sequences(sequences(path, targets=WORDS), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "a.wav"}', "comes twice"),
        ('{"text": "b"}', "'audio_filepath' is missing"),
        ('{"audio_filepath": "b.wav", "duration": -1}', "seconds as 'duration'"),
        ('{"audio_filepath": "b.wav", "shard_id": 0}', "'shard_id' is not implemented"),
        ('{"audio_filepath": "b.wav", "text": "\\ud800"}', "half of a character"),
        ('{"audio_filepath": "b.wav"', "not JSON"),
        pytest.param("[" * 100000, "nested too deeply", id="deep"),
    ],
)
def test_mistakes_in_a_nemo_manifest(tmp_path, line, message):
    with pytest.raises(UserError, match=f"m.json', line 2:\n.*{message}"):
        read_corpus(write_files(tmp_path, {"m.json": '{"audio_filepath": "a.wav"}\n' + line}) / "m.json")


def test_a_common_voice_table(tmp_path):
    table = 'client_id\tpath\tsentence\tage\nx\ta.mp3\t"Hi, she said\t"old"\ny\tb\t"A ""b"" c"\n'
    files = {"dev.tsv": table, "clip_durations.tsv": "clip\tduration[ms]\nb.mp3\t1500\n"}
    write_files(tmp_path, files | {"clips/a.mp3": encoded(LEFT), "clips/b.mp3": encoded(RIGHT)})
    assert_sequences(sequences(tmp_path / "dev.tsv"), {"a.mp3": ('"Hi, she said', LEFT), "b": ('A "b" c', RIGHT)})
    assert [(each.speaker, each.seconds) for each in read_corpus(tmp_path / "dev.tsv")] == [("x", None), ("y", 1.5)]
    mistakes = {"z\tc.mp3": "2 columns, but the header 4", "z\tb\tc": "twice", "z\t\tc": "no audio"}
    for row, message in (mistakes | {'z\tc\t"two\nlines"\t1\t2': "goes on in the next line"}).items():
        with pytest.raises(UserError, match=f"line 4:\n.*{message}"):
            read_corpus(write_files(tmp_path, {"dev.tsv": table + row}) / "dev.tsv")


@pytest.mark.parametrize("kind", ["tsv", "parquet"])
@pytest.mark.parametrize(
    "times", [{"start": [0, 0.5, 70], "end": [0.25, 0.75, 71]}, {"offset": [0, 0.5, 70], "duration": [0.25, 0.25, 1]}]
)
def test_segment_times_in_a_table(folder, kind, times):
    """The last row has times in a long recording, of which its file is the segment alone."""
    columns = {"path": ["mono.flac"] * 3, "sentence": ["a", "b", "c"], **times}
    if kind == "tsv":
        rows = [columns, *zip(*columns.values(), strict=True)]
        write_files(folder, {"t.tsv": "".join("\t".join(map(str, row)) + "\n" for row in rows)})
    else:
        audio = [{"bytes": None, "path": name} for name in columns.pop("path")]
        pyarrow.parquet.write_table(pyarrow.table({"audio": audio, **columns}), folder / "t.parquet")
    expected = {"mono.flac": ("a", LEFT[:2000]), "mono.flac@0.5": ("b", LEFT[4000:6000]), "mono.flac@70.0": ("c", LEFT)}
    assert_sequences(sequences(folder / f"t.{kind}"), expected)
    with pytest.raises(UserError, match="does not lie within"):
        sequences(write_files(folder, {"mono.flac": encoded(np.tile(LEFT, 2))}) / f"t.{kind}")


def test_an_end_needs_a_start(tmp_path):
    with pytest.raises(UserError, match=r"line 2:\n.*has an end, but no start"):
        read_corpus(write_files(tmp_path, {"t.tsv": "path\tsentence\tstart\tend\na.wav\ta\t\t2\n"}) / "t.tsv")


def test_files_of_one_name_stay_apart(tmp_path):
    entries = [{"audio_filepath": name} for name in ("/a/1.wav", "/a/2.wav", "/b/1.wav")]
    write_files(tmp_path, {"two.json": json_lines(*entries[:2]), "three.json": json_lines(*entries)})
    assert [each.ctm_name[0] for each in read_corpus(tmp_path / "two.json")] == ["1", "2"]
    assert [each.ctm_name[0] for each in read_corpus(tmp_path / "three.json")] == ["/a/1", "/a/2", "/b/1"]
    table = pyarrow.table({"audio": [{"bytes": content, "path": "audio.wav"} for content in AUDIO.values()]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert [each.tag for each in read_corpus(tmp_path / "t.parquet")] == ["t.parquet/0", "t.parquet/1"]


def test_a_bliss_corpus(folder):
    corpus = """<?xml version="1.0"?><corpus name="c"><recording name="r" audio="call.wav">
        <segment name="1" start="0.5" end="0.75" track="1"><orth> a  b </orth></segment></recording>
        <recording name="s" audio="mono.flac"><segment track="1"><orth>c</orth></segment></recording></corpus>"""
    found = sequences(write_files(folder, {"c.xml.gz": gzip.compress(corpus.encode())}) / "c.xml.gz")
    assert_sequences(found, {"c/r/1": ("a b", RIGHT[4000:6000]), "c/s/1": ("c", LEFT)})
    with pytest.raises(UserError, match=r"sequence 'c/r/1', file .*c\.xml'.*\n.*does not lie within"):
        sequences(write_files(folder, {"c.xml": corpus.replace("0.75", "2")}) / "c.xml")


# Any format


def test_audio_and_plain_text_are_no_corpus(folder):
    write_files(folder, {"a.txt": "{laugh} a b\n", "empty": "", "list": "x.wav\ta"})
    assert [name for name in (*AUDIO, "a.txt", "empty", "list", ".") if is_corpus(folder / name)] == ["list", "."]


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_value_in_a_manifest_is_read_or_named(tmp_path_factory, data):
    nemo = '{"audio_filepath": "a", "offset": 1, "duration": 1, "text": "", "speaker": 1, "channel_selector": [0]}'
    line = data.draw(st.sampled_from([nemo, (RECORDED / "cuts.jsonl").read_text().splitlines()[5]]))
    places = list(_places(entry := json.loads(line)))
    owner, key = places[data.draw(st.integers(0, len(places) - 1))]
    owner[key] = data.draw(_JSON)
    (path := tmp_path_factory.getbasetemp() / "fuzzed.json").write_text(json_lines(entry))
    try:
        (utterance,) = read_corpus(path)
    except UserError as error:
        assert "fuzzed.json', line 1" in str(error)
    else:
        assert 0 <= utterance.start < (utterance.end or np.inf)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.text("aé1-#", min_size=1), st.lists(st.text('b|"\u00a0\u2028', min_size=1)), min_size=1),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["\n", "\r\n", " \n\n"]),
)
def test_kaldi_texts_come_back(tmp_path_factory, texts, gap, end):
    files = {"wav.scp": {tag: ["x.wav"] for tag in texts}, "text": dict(reversed(texts.items()))}
    files = {name: end.join(gap.join([tag, *rest]) for tag, rest in rows.items()) for name, rows in files.items()}
    found = read_corpus(write_files(tmp_path_factory.getbasetemp() / "kaldi", files))
    assert [(each.tag, each.text) for each in found] == [(tag, " ".join(words)) for tag, words in texts.items()]
