import json
import random
import subprocess
import sys

import numpy as np
import pytest
from audio_files import write_files

from returnn_tf.base import Config
from returnn_tf.cli import main
from returnn_tf.datasets.corpora import read_corpus
from returnn_tf.engine.tasks.search_file import Result, SearchFile
from returnn_tf.scoring.measures import Counts, align, confidence_interval
from returnn_tf.speech.formats import FORMATS, Entry
from returnn_tf.speech.transcript import Transcript, Word

CORPUS = {
    "data/wav.scp": "rec x.wav\nother y.wav\n",
    "data/segments": "u1 rec 0 2\nu2 rec 3 5\nu3 other 0 1\n",
    "data/text": "u1 the cat sat down\nu2 a dog ran\nu3 the end\n",
    "data/utt2spk": "u1 anna\nu2 bo\nu3 bo\n",
}
LINES = "the cat sat down\na dog ran\nthe end\n"
HEARD = {"u1": "the hat sat down", "u2": "a dog ran off", "u3": ""}
CTM = """;; a comment
rec A 3.0 0.2 a 0.9
rec A 0.1 0.2 the
rec A 0.4 0.2 hat
rec A 0.8 0.2 sat
rec A 1.9 0.4 down
rec A 3.3 0.2 dog
rec A 3.6 0.2 ran
rec A 7.0 0.2 off
;; other 1 no words
"""
HYPOTHESES = {
    "txt": "the hat sat down\na dog ran off\n\n",
    "pieces": "▁the ▁h at ▁sat ▁down\n▁a ▁dog ▁ran ▁off </s>\n\n\n",
    "n-best": "[(-1.5, 'the hat sat down'), (-2.0, 'a')]\n[(float('-inf'), 'a dog ran off</s>')]\n[(-1e-05, '')]\n",
    "one layer": repr({tag: {"output": text} for tag, text in HEARD.items()}),
    "kaldi": "u3\r\nu2\ta dog ran off\r\nu1 the hat sat down",
    "py": "{\n'u2': [(-1.5, 'a do@@ g ran off'), (-2, 'a')],\n'u1': 'the hat sat down',\n'u3': '',\n}\n",
    "json": json.dumps([{"id": tag, "text": text, "words": []} for tag, text in HEARD.items()], indent=1),
    "jsonl": "".join(json.dumps({"id": tag, "text": text}) + "\n" for tag, text in HEARD.items()),
    "ctm": CTM,
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives what the command prints, or its error. `refs` is a path, or the content of a file."""
    monkeypatch.chdir(write_files(tmp_path, CORPUS))

    def run(refs, hyps, *flags):
        write_files(tmp_path, {"refs": refs, "hyps": hyps})
        status = main(["score", "--refs", "refs" if "\n" in refs else refs, "--hyps", "hyps", *flags])
        out, err = capsys.readouterr()
        assert status in (0, 2), err
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def counts(result, key="wer"):
    assert isinstance(result, dict), result
    return [result[key][name] for name in ("total", "substitutions", "deletions", "insertions")]


@pytest.mark.parametrize("refs", ["data", "data/text", LINES])
@pytest.mark.parametrize("kind", HYPOTHESES)
def test_every_format_gives_the_same_errors(run, refs, kind):
    result = run(refs, HYPOTHESES[kind], "--json")
    if kind == "ctm" and refs != "data":
        assert ("CTM file cannot be matched" if refs == LINES else "none of its ids") in result
    elif refs == LINES and kind in ("kaldi", "py"):
        assert "--refs-format lines" in result
    else:
        assert (counts(result), counts(result, "cer")) == ([9, 1, 2, 1], [32, 1, 7, 4])
        assert result["wer"]["percent"] == pytest.approx(400 / 9)


def test_the_report(run):
    report = run("data", HYPOTHESES["kaldi"].replace("hat", "帽\x1b"), "--alignments=2")
    assert report.startswith("WER   44.44%  (95% interval 25.00 to 100.00)\n      4 errors in 9 words: 1 subst")
    assert "Commonest substitutions\n     1  cat -> 帽\\x1b\n" in report
    assert "u1: 1 error in 4 words\n  REF the cat    sat down\n  HYP the 帽\\x1b sat down\n          S\n" in report
    assert "  HYP *** ***\n      D   D\n" in report
    assert "u2:" not in report


def test_bleu_by_hand(run):
    result = run("a b c d e f\n", "a b c d x\n", "--json", "--refs-format=lines", "--hyps-format=lines")
    assert result["bleu"]["score"] == pytest.approx(100 * np.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert result["wer"]["interval"] is None


def test_case_and_punctuation_count_unless_ignored(run):
    texts = "u1 Don\u2019t pay 3.50, well-known Café!\n", "u1 don't pay 3.50 well known cafe\u0301\n"
    assert counts(run(*texts, "--json")) == [5, 4, 0, 1]
    assert counts(run(*texts, "--json", "--ignore-punctuation")) == [6, 2, 0, 0]
    assert counts(run(*texts, "--json", "--ignore-punctuation", "--ignore-case")) == [6, 0, 0, 0]
    assert "1 substitution of case or punctuation alone" in run("u1 Yes.\n", "u1 yes\n")


def test_spaces_count_unless_ignored(run):
    texts = "u1 今天 天气 好\n", "u1 今天天 汽好\n"
    assert run(*texts, "--json")["cer"]["total"] == 7
    assert counts(run(*texts, "--json", "--ignore-spaces"), "cer") == [5, 1, 0, 0]


@pytest.mark.parametrize("kind", ["txt", "kaldi", "json", "ctm"])
def test_what_transcribe_writes(run, tmp_path, kind):
    places = [("a b.wav", 0, 0), ("a b.wav", 0, 1), ("a b.wav", 2.5, 1), ("more/a b.wav", 0, 0)]
    manifest = "".join(
        json.dumps({"audio_filepath": file, "offset": start, "duration": 2.5, "channel_selector": side, "text": text})
        + "\n"
        for (file, start, side), text in zip(places, [*LINES.splitlines(), "yes"], strict=True)
    )
    utterances, entries = read_corpus(write_files(tmp_path, {"refs": manifest}) / "refs"), []
    for utterance, text in zip(utterances, [*HEARD.values(), "yes"], strict=True):
        words = [Word(word, index / 2, index / 2 + 0.5, 1.0) for index, word in enumerate(text.split())]
        entries.append(Entry(utterance, Transcript(text, words), 2.5))
    assert counts(run(manifest, "".join(FORMATS[kind].write(entries)), "--json")) == [10, 1, 2, 1]


@pytest.mark.parametrize("kind", ["txt", "py"])
@pytest.mark.parametrize("has_beam", [False, True])
def test_what_a_search_writes(run, tmp_path, kind, has_beam):
    file = SearchFile(Config({"search_output_file_format": kind}), str(tmp_path / "search"), by_layer=False)
    values = [[(-0.5, text), (-np.inf, "a")] if has_beam else text for text in HEARD.values()]
    file.write(list(map(Result, range(3), HEARD, values))[::-1])
    assert counts(run("data", (tmp_path / "search").read_text(), "--json")) == [9, 1, 2, 1]


def test_missing_and_extra_hypotheses(run):
    assert "no hypothesis for 2 of 3 references: 'u2', 'u3'" in run("data", "u1 the cat sat down\n")
    assert "no hypothesis for 1 of 3 references: 'u3'" in run("data", CTM.replace(";; other", ";; "))
    hyps = "u1 the cat sat down\nu9 more\n"
    assert "1 of its hypotheses have no reference: 'u9'" in run("data", hyps, "--allow-missing")
    result = run("data", hyps, "--allow-missing", "--allow-extra", "--json")
    assert (counts(result), result["missing"], result["extra"]) == ([9, 0, 5, 0], ["u2", "u3"], ["u9"])


@pytest.mark.parametrize(
    ("refs", "hyps", "message"),
    [
        ("data", "the cat\na dog\n", "it has 2 hypotheses, but 'data' has 3"),
        (LINES, LINES + "one more\n", "it has 4 hypotheses"),
        ("data", "a dog\nthe end\nthe hat sat down\n", "another order: hypothesis 1 is like reference 2"),
        ("data", "v1 the cat\nv2 a dog\nv3 the end\n", "none of its ids"),
        ("data", "anna the cat\nbo a dog\ncy the end\n", "--hyps-format kaldi for ids"),
        ("anna yes\nbo no\n", "anna yes\nbo so\n", "--refs-format kaldi for ids"),
        ("1 yes\n2 no\n", "yes\nno\n", "--refs-format kaldi for ids"),
        ("yes\nno\n", "1 yes\n2 no\n", "--hyps-format kaldi for ids"),
        ("yes\nno\n", "anna yes\nbo no\n", "--hyps-format kaldi for ids"),
        ("data", "u1 a\nu2 b\nu1 c\nu3\n", "line 3:\n  the id 'u1' comes twice"),
        ("data", "rec 1 0.1 0.2 the\nrec 1 0.4 the\n", "line 2:\n  expected NAME CHANNEL"),
        ("data", '[{"id": "u1"}]', "expected an object with 'id' and 'text'"),
        ("data", "{'u1': __import__('os').getpid()}", "expected plain data"),
        ("data", '{"audio_filepath": "x.wav", "text": "a", "pred_text": "b"}', "this is a corpus"),
        ("data", "[(0.0, 'a')]\n[(0.0, 'b'\n", "line 2:\n  this is not a Python literal"),
        ("u1\n", "u1 a\n", "no words"),
        pytest.param("u1 a\n", "u1 " + "a" * 500001, "more than 500,000 characters", id="long"),
    ],
)
def test_what_is_wrong_or_in_doubt_is_an_error(run, refs, hyps, message):
    assert message in run(refs, hyps)


def test_a_flag_settles_the_doubt(run):
    texts = "anna yes\nbo no\n", "anna yes\nbo so\n"
    assert counts(run(*texts, "--json", "--refs-format=kaldi")) == [2, 1, 0, 0]
    assert counts(run(*texts, "--json", "--refs-format=lines")) == [4, 1, 0, 0]


def test_a_poor_model_needs_no_flag(run):
    assert counts(run("data", "thx kat\naa\nzz end\n", "--json")) == [9, 4, 4, 0]


def test_a_clip_that_is_named_by_its_word_is_no_id(run):
    refs = "yes.wav\tyes\nno.wav\tno\n"
    assert "--hyps-format kaldi for ids" in run(refs, "yes\nno\n")
    assert counts(run(refs, "yes\nno\n", "--json", "--hyps-format=lines")) == [2, 0, 0, 0]


def test_one_of_several_layers(run):
    hyps = repr({tag: {"ctc": "", "output": [(0.0, text)]} for tag, text in HEARD.items()})
    assert "several layers: 'ctc', 'output'" in run("data", hyps)
    assert counts(run("data", hyps, "--json", "--layer=output")) == [9, 1, 2, 1]
    assert "unknown layer 'other'" in run("data", hyps, "--layer=other")
    assert "--layer is for" in run("data", LINES, "--layer=output")


def test_transcribed_files_are_found_by_their_paths(run, tmp_path):
    write_files(tmp_path, {"whole/wav.scp": "u1 ../x.wav\nu2 ../y.wav\n", "whole/text": "u1 a\nu2 b c\n"})
    hyps = json.dumps([{"id": "y.wav", "text": "b"}, {"id": "x.wav", "text": "a"}])
    assert counts(run("whole", hyps, "--json")) == [3, 0, 1, 0]
    assert counts(run("{'x': 'a', 'y': 'b c'}\n", hyps, "--json")) == [3, 0, 1, 0]
    assert "none of its ids" in run("whole", hyps.replace('"id": "', '"id": "elsewhere/'))


def test_a_ctm_word_in_two_segments_is_not_guessed(run, tmp_path):
    write_files(tmp_path, {"data/segments": "u1 rec 0 4\nu2 rec 3 5\nu3 other 0 1\n"})
    assert "line 2:\n  by its time, 'a' could belong to 'u1' and 'u2'" in run("data", CTM)


def test_alignments_are_complete_and_shortest():
    draw = random.Random(0)
    for _ in range(200):
        reference, hypothesis = (draw.choices(["a", "b", "a\u00a0b"], k=draw.randrange(8)) for _ in range(2))
        row = list(range(len(hypothesis) + 1))
        for word in reference:
            above, row = row, [row[0] + 1]
            for column, other in enumerate(hypothesis):
                row.append(min(above[column] + (word != other), above[column + 1] + 1, row[-1] + 1))
        steps = align(reference, hypothesis)
        assert [[step[side] for step in steps if step[side]] for side in (0, 1)] == [reference, hypothesis]
        assert Counts.of(steps).errors == row[-1]


def test_the_interval_is_that_of_a_plain_bootstrap():
    draw = np.random.default_rng(1)
    totals = draw.integers(1, 20, 200)
    errors, picks = draw.binomial(totals, 0.2), draw.integers(200, size=(5000, 200))
    expected = np.percentile(100 * errors[picks].sum(1) / totals[picks].sum(1), [2.5, 97.5])
    utterances = [Counts(total, count, 0, 0) for total, count in zip(totals, errors, strict=True)]
    first, again, other = (confidence_interval(utterances, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first == pytest.approx(expected, abs=0.12)


def test_it_needs_neither_tensorflow_nor_audio_libraries(tmp_path):
    code = """import sys; from returnn_tf.cli import main
assert main(['score', '--refs', 'data', '--hyps', 'data/text']) == 0
assert not {'tensorflow', 'av', 'soundfile'} & sys.modules.keys()"""
    done = subprocess.run([sys.executable, "-c", code], cwd=write_files(tmp_path, CORPUS), capture_output=True)
    assert done.stdout.startswith(b"WER    0.00%") and not done.returncode, done.stderr
