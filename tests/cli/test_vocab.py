import random
import re

import pytest
from audio_files import write_files

from returnn_tf.cli import main
from returnn_tf.datasets import Vocabulary, init_dataset

_DRAW = random.Random(0)
WORDS = ["grün", "ﬁne", "it's", "[noise]", "low", "lower", "newest", "widest", "\\", "日本"]
TEXTS = [" ".join(_DRAW.choices(WORDS, k=4)) for _ in range(40)]
FILES = {
    "data/wav.scp": "".join(f"utt{number} cat x.wav |\n" for number in range(40)),
    "data/text": "".join(f"utt{number} {text}\n" for number, text in enumerate(TEXTS)),
    "plain.txt": "\r\n".join(TEXTS),
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the names that the printed lines define, or the error."""
    monkeypatch.chdir(write_files(tmp_path, FILES))

    def run(*words, output="vocab"):
        status, names = main(["vocab", *words, "--output", output]), {}
        out, err = capsys.readouterr()
        assert status in (0, 2), err
        exec(out, names)
        return err if status else names

    return run


@pytest.mark.parametrize(("kind", "size"), [("bpe", 50), ("unigram", 34), ("char", None), ("word", None)])
def test_the_printed_lines_load_as_targets_and_lose_nothing(run, tmp_path, kind, size):
    flags = [f"--type={kind}", *([f"--size={size}"] if size else [])]
    config = run("data", *flags, output='it\'s "new"')
    dataset = init_dataset({"class": "AudioFileDataset", "path": "data", "audio": None, "targets": config["vocab"]})
    dataset.init_seq_order(1)
    labels = [seq.features["classes"] for seq in dataset.sequences()]
    expected_size = size or 3 + len(WORDS if kind == "word" else set(" ".join(WORDS)))
    assert dataset.num_outputs["classes"][0] == config["num_labels"] == expected_size
    assert dataset.targets.eos_label_id == 0
    for vocabulary in dataset.targets, Vocabulary.create_vocab_from_labels(dataset.labels["classes"]):
        assert list(map(vocabulary.get_seq_words, labels)) == TEXTS
    for source in "data/text", "plain.txt":
        run(source, *flags, output=source + ".vocab")
        assert (tmp_path / f"{source}.vocab").read_bytes() == (tmp_path / 'it\'s "new"').read_bytes()


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
def test_a_size_that_does_not_fit_names_one_that_does(run, tmp_path, kind):
    for size, pattern in (2, r"--size (\d+) or more"), (5000, r"--size (\d+) or less"):
        fitting = re.search(pattern, run("data", f"--type={kind}", f"--size={size}", output=str(size)))[1]
        assert not (tmp_path / str(size)).exists()
        config = run("data", f"--type={kind}", f"--size={fitting}", output=str(size))
        assert Vocabulary.create_vocab(**config["vocab"]).num_labels == int(fitting)


def test_symbols_cleaners_and_the_commonest_words(run, tmp_path):
    pieces = Vocabulary.create_vocab(**run("data", "--size=40", "--symbols", "[noise]")["vocab"])
    assert [pieces.labels[idx] for idx in pieces.get_seq("[noise]")] == ["▁", "[noise]"]
    write_files(tmp_path, {"few.txt": "B c a\nb A b <unk>\nb\n"})
    config = run("few.txt", "--type=word", "--size=5", "--clean=lowercase", output="words")
    assert Vocabulary.create_vocab(**config["vocab"]).labels == ["</s>", "<s>", "<unk>", "a", "b"]


def test_long_lines_and_odd_characters_count(run, tmp_path):
    write_files(tmp_path, {"odd.txt": "ab " * 3000 + "z\nq\u2585 <unk> ab\n"})
    pieces = Vocabulary.create_vocab(**run("odd.txt", "--size=14")["vocab"])
    assert pieces.get_seq_words(pieces.get_seq("z q ab")) == "z q ab"


def test_nothing_is_overwritten(run, tmp_path):
    assert "--overwrite" in run("data", "--type=char", output="plain.txt")
    assert "input" in run("plain.txt", "--type=char", "--overwrite", output="plain.txt")
    assert "input" in run("data", "--type=char", "--overwrite", output="data/text")
    assert (tmp_path / "plain.txt").read_bytes() == FILES["plain.txt"].encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "has no words"),
        ("a.txt", "a\nb\0", "line 2:\n  this is not text"),
        pytest.param("a.txt", "a" * 10001, "line 1:\n  it has more than 10,000 characters", id="long"),
        ("a.jsonl", '{"text": "a"}', "no corpus of a known format"),
        ("a.txt", "u1 a\nu2\u00a0b\n", "line 2:\n  the id 'u2\\xa0b' holds"),
        ("text", "anna yes\nbo no\n", "--format kaldi"),
    ],
)
def test_bad_sources(run, tmp_path, name, content, message):
    write_files(tmp_path, {name: content})
    assert message in run(name, "--size=20")
