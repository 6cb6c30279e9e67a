"""Estimated n-gram models, against the formulas of Chen and Goodman written out with dicts."""

import collections
import functools
import gzip
import math
import random
from pathlib import Path

import pytest

import returnn_tf
from returnn_tf.base import UserError
from returnn_tf.cli import main
from returnn_tf.decoding import kneser_ney
from returnn_tf.layers.search.ngram_models import ArpaModel


def by_the_book(sentences, order):
    rows = [("<s>", *sentence.split(" "), "</s>") for sentence in sentences]
    seen = collections.Counter(
        row[i : i + n] for row in rows for n in range(1, order + 1) for i in range(len(row) - n + 1)
    )
    before = collections.Counter(ngram[1:] for ngram in seen)
    counts = {g: c if len(g) == order or g[0] == "<s>" else before[g] for g, c in seen.items() if g != ("<s>",)}
    words = sorted({word for row in rows for word in row[1:]} | {"<unk>"})

    @functools.cache
    def discounts(length):
        n = collections.Counter(c for g, c in counts.items() if len(g) == length)
        if n[1] and n[2] and n[3]:
            y = n[1] / (n[1] + 2 * n[2])
            found = 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]
            if min(found) > 0:
                return 0, *found
        return 0, 0.5, 1, 1.5

    def prob(history, word):
        lower = prob(history[1:], word) if history else 1 / len(words)
        following = {each: counts.get((*history, each), 0) for each in words}
        if not (total := sum(following.values())):
            return lower
        taken = {each: discounts(len(history) + 1)[min(count, 3)] for each, count in following.items()}
        return (following[word] - taken[word] + sum(taken.values()) * lower) / total

    return prob, words


@pytest.mark.parametrize(("order", "size"), [(1, 30), (2, 1), (3, 3), (3, 80), (4, 80), (6, 1)])
def test_probabilities(tmp_path, order, size):
    rng, vocabulary = random.Random(size), ["ä", "語", "a\u00a0b", *"cdefghijklmnop"]
    weights = [1 / rank**1.5 for rank in range(1, 18)]
    sentences = [" ".join(rng.choices(vocabulary, weights, k=rng.randint(1, 5))) for _ in range(size)]
    returnn_tf.estimate_ngram(sentences, tmp_path / "lm", order=order)
    model, (prob, words) = ArpaModel(tmp_path / "lm"), by_the_book(sentences, order)
    for _ in range(12):
        state, history = model.start, ("<s>",)
        for word in [*rng.choice(sentences).split(" ")[: rng.randint(0, 4)], *rng.sample(words, rng.randint(0, 1))]:
            state, history = model.advance(state, word)[1], (*history, word)
        found = [math.exp(model.advance(state, word)[0]) for word in words]
        history = history[max(len(history) - order + 1, 0) :]
        assert found == pytest.approx([prob(history, word) for word in words], rel=1e-5)
        assert sum(found) == pytest.approx(1, abs=1e-5)


def test_the_command_reads_texts_and_corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_bytes("\ufeff<s> ja  nein </s>\r\n\r\nnö".encode())
    Path("kaldi").mkdir()
    Path("kaldi/wav.scp").write_text("one one.wav\n")
    Path("kaldi/text").write_text("one ja ja\n")
    assert main(["ngram", "text.txt", "kaldi", "--output", "lm.gz"]) == 0
    returnn_tf.estimate_ngram(["ja nein", "nö", "ja ja"], "wanted")
    assert gzip.decompress(Path("lm.gz").read_bytes()) == Path("wanted").read_bytes()
    assert main(["ngram", "text.txt", "--output", "lm.gz"]) == 2
    Path("text").write_text("utt1 ja nein\nutt2 nö\nutt3 ja ja\n", "utf-8")
    assert main(["ngram", "text", "--output", "of-ids"]) == 0
    assert Path("of-ids").read_bytes() == Path("wanted").read_bytes()


@pytest.mark.parametrize(
    ("sentences", "order", "message"),
    [
        (["", " "], 3, "no words"),
        (["a", "a </s> b"], 3, "sentence 2:\n  <s> and </s>"),
        (["a"], 7, "from 1 to 6"),
        ("a b", 3, "not one text"),
        (["a b c"] * 4, 3, "more than 10 words.*\n.*lmplz"),
    ],
)
def test_refusals(tmp_path, monkeypatch, sentences, order, message):
    monkeypatch.setattr(kneser_ney, "MAX_WORDS_TIMES_ORDER", 30)
    with pytest.raises(UserError, match=message):
        returnn_tf.estimate_ngram(sentences, tmp_path / "lm", order=order)
    assert not (tmp_path / "lm").exists()
