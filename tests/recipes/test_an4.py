import itertools
import json
import re
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tiny_wav2vec2
from audio_files import encoded, signal, write_files

from returnn_tf.base import Config, UserError
from returnn_tf.cli import main
from returnn_tf.recipes.an4 import Utterance, prepare, word_errors, write_lexicon

pytestmark = pytest.mark.slow

TRAIN = {f"tr/s{speaker}/u{speaker}{i}": text for speaker in range(3) for i, text in enumerate(["YES", "NO GO"])}
TEST = {"te/s9/u90": "YES MAYBE"}


@pytest.fixture
def corpus(tmp_path):
    files = {f"wav/{name}.flac": encoded(signal(4000, seed), "FLAC") for seed, name in enumerate(TRAIN | TEST)}
    for part, texts, form in [("train", TRAIN, "<s> {} </s> ({})"), ("test", TEST, "{} ({})")]:
        files[f"etc/an4_{part}.fileids"] = "\r\n".join(texts)
        files[f"etc/an4_{part}.transcription"] = "\r\n".join(form.format(texts[n], Path(n).name) for n in texts)
    files["etc/an4.dic"] = "GO  G OW\r\nMAYBE  M EY B IY\r\n\r\nNO  N OW\r\nYES  Y AE S\r\nYES(2)  Y EH S\r\n"
    return write_files(tmp_path / "an4", files)


def test_dev_speakers_are_held_out_and_test_words_stay_unknown(tmp_path, corpus):
    parts = prepare(corpus, tmp_path)
    speakers = {name: {utterance.file.parent.name for utterance in part} for name, part in parts.items()}
    assert speakers == {"train": {"s0", "s2"}, "dev": {"s1"}, "test": {"s9"}}
    assert (tmp_path / "words.txt").read_text().split() == ["</s>", "<unk>", "GO", "NO", "YES"]


def test_the_lexicon_has_one_pronunciation_of_each_training_word(tmp_path, corpus):
    prepare(corpus, tmp_path)
    write_lexicon(corpus, tmp_path)
    assert (tmp_path / "lexicon.txt").read_text() == "GO G OW\nNO N OW\nYES Y EH S\n"


def test_existing_data_files_stay_and_count(tmp_path, corpus):
    write_files(tmp_path, {"dev.tsv": "mine.wav\tGO ON\n", "words.txt": "MINE\n"})
    assert prepare(corpus, tmp_path)["dev"] == [Utterance(Path("mine.wav"), ["GO", "ON"])]
    assert [(tmp_path / name).read_text() for name in ("dev.tsv", "words.txt")] == ["mine.wav\tGO ON\n", "MINE\n"]


def test_transcripts_must_pair_up_with_their_files(tmp_path, corpus):
    (corpus / "etc/an4_test.transcription").write_text("YES (u91)")
    with pytest.raises(UserError, match=r"line 1:\n.*expected words and then \(u90\)"):
        prepare(corpus, tmp_path)


def test_word_errors():
    utterances = [Utterance("a", ["ONE", "TWO"]), Utterance("b", ["RARE"])]
    assert word_errors({"a": ["TWO"], "b": ["<unk>", "OH"]}, utterances) == (3, 3)


def test_the_configs_ctc_scores_are_sums_over_all_paths(tmp_path):
    text = resources.files("returnn_tf.recipes").joinpath("an4.config").read_text()
    write_files(tmp_path, {"words.txt": "a b", "an4.config": text})
    config = Config.from_files([tmp_path / "an4.config"], {"ctc_weight": "1"})
    after_word, after_run, joint_scores = map(config.typed_value, ["after_word", "after_run", "joint_scores"])
    probs = np.random.RandomState(0).dirichlet([1, 1, 1], 5).astype(np.float32)
    words, blank = tf.math.log(probs[None, :, :2]), tf.math.log(probs[None, :, 2])

    def call(function, *sources):
        return function(lambda i, **_: sources[i])

    def by_paths(prefix):
        paths = itertools.product(range(3), repeat=5)
        spelt = {path: [label for label, _ in itertools.groupby(path) if label != 2] for path in paths}
        return sum(probs[range(5), path].prod() for path in spelt if spelt[path][: len(prefix)] == prefix)

    state = blank - 1e9, tf.cumsum(blank, 1, exclusive=True), tf.constant([0])
    for prefix in [1], [1, 1]:
        in_word = call(after_word, words, tf.constant(prefix[-1:]), *state)
        state = in_word, after_run(in_word, blank), tf.constant(prefix[-1:])
        expected = np.array([by_paths([*prefix, word]) for word in range(2)])
        np.testing.assert_allclose(np.exp(call(joint_scores, words, 1.0, *state)[0]), expected / expected.sum(), 1e-4)


def test_the_demo_trains_searches_and_scores(tmp_path, corpus, capsys):
    assert main(["demo", "an4", "--dir", str(tmp_path / "run")]) == 2
    assert "needs --corpus DIR" in capsys.readouterr().err
    brief = ["++num_epochs", "1", "++dev", "None"]
    assert main(["demo", "an4", "--dir", str(tmp_path / "run"), "--corpus", str(corpus), *brief]) == 0
    scores = re.findall(r"(\w+): word error rate .* errors in (\d+) words", capsys.readouterr().out)
    assert scores == [("dev", "3"), ("test", "2")]


@pytest.mark.parametrize("name", ["an4-conformer", "an4-streaming"])
def test_the_rf_demos_train_search_and_score(tmp_path, corpus, capsys, name):
    text = resources.files("returnn_tf.recipes").joinpath(f"{name}.config").read_text()
    write_files(tmp_path / "run", {f"{name}.config": re.sub(r"num_layers=\d", "num_layers=1", text)})  # traces faster
    brief = ["++num_epochs", "1", "++dev", "None", *([] if find_spec("kenlm") else ["++search_lm", ""])]
    assert main(["demo", name, "--dir", str(tmp_path / "run"), "--corpus", str(corpus), *brief]) == 0
    scores = re.findall(r"(\w+): word error rate .* errors in (\d+) words", capsys.readouterr().out)
    assert scores == [("dev", "3"), ("test", "2")]


def test_the_wav2vec2_demo_trains_only_the_upper_block(tmp_path, corpus, capsys):
    tokens, folder = ["<pad>", "|", *"ABEGMNOSY"], tmp_path / "run"
    config = tiny_wav2vec2.POST_NORM | {"vocab_size": len(tokens)}
    weights = tiny_wav2vec2.random_weights(config)
    tiny_wav2vec2.write(tmp_path, config, weights)
    (tmp_path / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    text = resources.files("returnn_tf.recipes").joinpath("an4-wav2vec2.config").read_text()
    write_files(folder, {"an4-wav2vec2.config": text.replace("partition_epoch=8", "partition_epoch=1")})
    brief = ["++num_epochs", "1", "++pretrained", str(tmp_path), "++frozen_blocks", "1", "++search_lm", ""]
    assert main(["demo", "an4-wav2vec2", "--dir", str(folder), "--corpus", str(corpus), *brief]) == 0
    scores = re.findall(r"(\w+): word error rate .* errors in (\d+) words", capsys.readouterr().out)
    assert scores == [("dev", "3"), ("test", "2")]
    for block in 0, 1:
        before = weights[f"wav2vec2.encoder.layers.{block}.final_layer_norm.bias"]
        after = tf.train.load_variable(
            str(folder / "checkpoints/model.001"), f"blocks/{block}/ff_layer_norm/bias/param"
        )
        assert np.array_equal(before, after) == (block == 0)
