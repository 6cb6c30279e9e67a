"""The tool calculate-word-error-rate.py on subwords and unusual spaces."""

from pathlib import Path

import pytest

from returnn_tf.cli.tools import word_error_rate

REFERENCES = {"a": "hello café world", "b": "call 555\u00a00100"}


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(hypotheses, references=REFERENCES, out="rate"):
        Path("hyps").write_text(repr(hypotheses), "utf-8")
        Path("refs").write_text(repr(references), "utf-8")
        return word_error_rate.main(["--hyps=hyps", "--refs=refs", f"--out={out}"])

    return run


@pytest.mark.parametrize(
    "hypotheses",
    [
        {"a": "hello café word", "b": "call"},
        {"a": "hel@@ lo caf@@ é wor@@ d </s>", "b": "ca@@ ll@@"},
        {"a": [(-1.0, "▁hel lo ▁caf <0xC3> <0xA9> ▁ wor d </s>")], "b": [(-1.0, "<s> ▁ca ll")]},
    ],
    ids=["words", "bpe", "sentencepiece"],
)
def test_errors_are_counted_in_words(score, hypotheses):
    assert score(hypotheses) == 0
    assert Path("rate").read_text() == "40.00\n"


def test_references_may_be_pieces_too(score):
    assert score({"a": "▁a b ▁c"}, {"a": "▁ab ▁ d"}) == 0
    assert Path("rate").read_text() == "50.00\n"


@pytest.mark.parametrize("out", ["refs", "notes"])
def test_no_file_is_replaced(score, out):
    Path("notes").write_text(repr(REFERENCES), "utf-8")
    assert score(REFERENCES, out=out) == 2
    assert Path(out).read_text("utf-8") == repr(REFERENCES)
