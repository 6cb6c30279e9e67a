import itertools
import re

import pytest

import returnn_tf
from returnn_tf.cli import main
from returnn_tf.recipes import cmudict
from returnn_tf.recipes.cmudict import Corpus, read_lexicon
from returnn_tf.recipes.g2p import ErrorRates, score


def test_stress_comments_and_repeats_are_removed(tmp_path):
    (tmp_path / "dict").write_text("a AH0\na(2) EY1 # letter\na(3) AH1\n\nit's IH1 T S\n")
    assert read_lexicon(tmp_path / "dict") == {"a": [("AH",), ("EY",)], "it's": [("IH", "T", "S")]}


def test_the_split_is_by_word_and_ignores_the_order_of_the_file():
    lexicon = read_lexicon(cmudict.dictionary_path())
    corpus = Corpus.split(lexicon)
    assert sorted(itertools.chain(*corpus.parts.values())) == sorted(lexicon)
    shares = [len(corpus.parts[name]) / len(lexicon) for name in ("train", "dev", "test")]
    assert shares == pytest.approx([0.9, 0.05, 0.05], abs=1e-4)
    assert Corpus.split(dict(reversed(lexicon.items()))) == corpus
    assert (len(corpus.letters), len(corpus.phonemes)) == (29, 39)


def test_any_listed_pronunciation_is_right_and_every_word_counts():
    lexicon = {"a": [("AH",), ("EY",)], "cat": [("K", "AE", "T")], "ox": [("AA", "K", "S", "S"), ("AA", "K")]}
    assert score({"a": ("EY",), "cat": ("K", "T"), "ox": ()}, lexicon) == ErrorRates(words=2 / 3, phonemes=3 / 6)
    with pytest.raises(KeyError):
        score({"a": ("EY",)}, lexicon)


def test_the_demo_learns_a_toy_language_with_more_phonemes_than_letters(tmp_path, monkeypatch, capsys):
    sounds = {"a": "AH1", "b": "B", "o": "OW0", "t": "T", "x": "K S"}
    words = ["".join(letters) for letters in itertools.permutations(sounds, 4)]
    # This word brings in the remaining labels, so that the recipe's config fits.
    rest = f"'-.cdefghijklmnpqrsuvwyz {' '.join(f'P{chr(65 + i)}' for i in range(33))}"
    (tmp_path / "dict").write_text("\n".join([rest, *(f"{w} {' '.join(map(sounds.get, w))}" for w in words)]))
    monkeypatch.setattr(cmudict, "dictionary_path", lambda: tmp_path / "dict")
    folder = tmp_path / "my, demo"
    assert main(["demo", "g2p", "--dir", str(folder), "++max_seqs", "4", "++num_epochs", "6"]) == 0
    assert re.search(r"test: word error rate 0\.00%, phoneme error rate 0\.00%, on 6 words", capsys.readouterr().out)
    assert "K S" in (folder / "test.guesses.txt").read_text()
    (n_best,) = returnn_tf.load(folder / "g2p.config").search(data=["boxt"])
    assert n_best[0].text == "B OW K S T"


def test_the_attention_demo_scores_and_draws(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    words = ["".join(letters) * 2 for letters in itertools.permutations("abot")]
    rest = f"'-.cdefghijklmnpqrsuvwxyz {' '.join(f'P{chr(65 + i)}' for i in range(35))}"
    (tmp_path / "dict").write_text("\n".join([rest, *(f"{word} {' '.join(word.upper())}" for word in words)]))
    monkeypatch.setattr(cmudict, "dictionary_path", lambda: tmp_path / "dict")
    brief = ["++num_epochs", "8", "++save_interval", "8", "++dev", "None"]
    assert main(["demo", "g2p-attention", "--dir", str(tmp_path / "run"), *brief]) == 0
    assert re.search(r"test: word error rate .* on 1 words", capsys.readouterr().out)
    assert (tmp_path / "run" / "attention.png").read_bytes().startswith(b"\x89PNG")
