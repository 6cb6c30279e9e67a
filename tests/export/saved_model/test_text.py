"""Text in the graph, against the vocabularies in Python."""

import io
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tensorflow as tf

from returnn_tf.base.literals import read_literal
from returnn_tf.datasets.vocabulary import (
    BytePairEncoding,
    CharacterTargets,
    SentencePieces,
    Utf8ByteTargets,
    Vocabulary,
)
from returnn_tf.export.saved_model.text import Tokenizer, spelt, spelt_words, text_signatures
from returnn_tf.export.signatures.signature import Signature

TEXTS = ["a ü  b", "", " \t", "b\u3000a\x1cü\u00a0x\n", "a\vb\fü\ra"]


@pytest.mark.parametrize(
    "vocabulary",
    [
        Vocabulary(labels=["UNK", "a", "b", "ü"], seq_postfix=[0, 2]),
        CharacterTargets(labels=["@", "a", " ", "ü"]),
        Utf8ByteTargets(seq_postfix=[0]),
    ],
    ids=repr,
)
def test_like_the_vocabulary(vocabulary):
    assert Tokenizer(vocabulary)(tf.constant(TEXTS)).to_list() == [vocabulary.get_seq(text) for text in TEXTS]
    random = np.random.default_rng(0)
    ids, lengths = random.integers(vocabulary.num_labels, size=(40, 6)), random.integers(7, size=40)
    expected = [vocabulary.get_seq_labels(row[:length]) for row, length in zip(ids, lengths, strict=True)]
    assert [text.decode() for text in spelt(vocabulary, tf.constant(ids), tf.constant(lengths)).numpy()] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram", "vocab_size": 30},
        {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "normalization_rule_name": "identity"},
    ],
    ids=lambda options: options["model_type"],
)
def test_like_sentencepiece(options):
    rng, model = random.Random(0), io.BytesIO()
    words = ["".join(rng.choices("abüc", k=rng.randint(1, 6))) for _ in range(30)]
    sentences = iter(" ".join(rng.choices(words, k=5)) for _ in range(100))
    options |= {"user_defined_symbols": ["<x>", "ca"], "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **options)
    vocabulary = SentencePieces(model_proto=model.getvalue(), add_eos=True)
    parts = [*words[:8], " ", " ", "u\u0308", "\uff41", "\ufb01", "<x>", "zz", "\u2581"]
    texts = TEXTS + ["".join(rng.choices(parts, k=rng.randint(1, 9))) for _ in range(60)]
    assert tf.function(Tokenizer(vocabulary), autograph=False)(tf.constant(texts)).to_list() == [
        vocabulary.get_seq(text) for text in texts
    ]


def test_text_of_an_alignment_shows_the_blank(exporter):
    words = {"vocab_file": None, "labels": ["no", "yes"], "unknown_label": None}
    call = exporter.export(f"""train = dev = None
extern_data = {{"data": {{"dim": 3}}, "classes": {{"dim": 2, "sparse": True, "vocab": {words}}}}}
network = {{"output": {{"class": "reduce", "from": "data", "mode": "argmax", "axis": "F"}}}}""")
    texts = call("forward_text", data=np.eye(3)[[[1, 2, 0], [1, 1, 2]]], data_lengths=[3, 2])["text"]
    assert texts.tolist() == [b"yes <blank> no", b"yes yes"]


def test_a_vocabulary_that_spells_in_python_leaves_the_output_as_ids():
    class Shouting(Vocabulary):
        def get_seq_labels(self, seq):
            return super().get_seq_labels(seq).upper()

    def search(kind):
        return Signature({}, dict, dict, {}, vocabularies={"output": kind(labels=["a"], unknown_label=None)})

    assert list(text_signatures({"plain": search(Vocabulary), "own": search(Shouting)}, {}, None)) == ["plain_text"]


def test_single_spaces():
    class Tidy(CharacterTargets):
        has_single_spaces = True

    vocabulary, ids = Tidy(labels=[" ", "a"], unknown_label=None), [0, 1, 0, 0, 1, 0]
    assert spelt(vocabulary, [ids], [6]).numpy().tolist() == [b"a a"] == [vocabulary.get_seq_labels(ids).encode()]


def test_unknown_word_without_an_unknown_label():
    with pytest.raises(tf.errors.InvalidArgumentError, match="zebra"):
        Tokenizer(Vocabulary(labels=["a"], unknown_label=None))(tf.constant(["a zebra"]))


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_bpe_with_random_merges(tmp_path, version):
    rng = random.Random(version)
    inner, final, merges = [*"abü"], ["</w>"] if version == "0.1" else ["a</w>", "b</w>", "ü</w>"], []
    for _ in range(30):
        left, right = rng.choice(inner[:8]), rng.choice(inner[:8] + final)
        (final if right in final else inner).append(left + right)
        merges.append(f"{left} {right}")
    (tmp_path / "codes").write_text("\n".join([f"#version: {version}", "a a", *merges]), encoding="utf-8")
    labels = [*(f"{x}@@" for x in inner[:3] + inner[3::2]), *"abü", *(x[:-4] for x in final[3::2]), "$ab", "{a", "UNK"]
    vocabulary = BytePairEncoding(bpe_file=tmp_path / "codes", labels=list(dict.fromkeys(labels)))

    def word():
        return (
            rng.choice(["$ab", "{a", "}", "$"])
            if rng.random() < 0.3
            else "".join(rng.choices("aabüx", k=rng.randint(1, 9)))
        )

    tokenize = tf.function(Tokenizer(vocabulary), input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    for texts in [[" ".join(word() for _ in range(rng.randrange(7))) for _ in range(200)], ["aaaaaaa"], [""]]:
        assert tokenize(texts).to_list() == [vocabulary.get_seq(text) for text in texts]


TRANSLATION = """
train = dev = {"class": "TranslationDataset", "path": ".", "file_postfix": "dev", "source_postfix": " </S>"}
extern_data = {key: {"dim": 4, "sparse": True} for key in ("data", "classes")}
network = {
    "embed": {"class": "linear", "activation": None, "n_out": 5, "from": "data"},
    "output": {"class": "rec", "from": "embed", "target": "classes", "unit": {
        "last": {"class": "linear", "activation": None, "n_out": 5, "from": "prev:output"},
        "probs": {"class": "softmax", "from": ["data:source", "last"], "target": "classes"},
        "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2, "initial_output": 0},
    }},
    "decision": {"class": "decide", "from": "output"},
}
search_output_layer = ["decision", "output"]
search_output_merge_bpe = True
search_output_file, search_output_file_format, search_data, search_do_eval = "found.py", "py", "dev", False
"""


def test_translation_from_strings_to_strings(exporter):
    sources = ["eins zwei drei", "drei"]
    for side, labels in {"source": ["</S>", "eins", "zwei", "drei"], "target": ["x", "on@@", "e", "tw@@"]}.items():
        Path(f"{side}.vocab.pkl").write_bytes(pickle.dumps({label: i for i, label in enumerate(labels)}))
    Path("source.dev").write_text("\n".join(sources))
    Path("target.dev").write_text("x\nx")
    outputs = exporter.export(TRANSLATION, "--signatures", "search")("search_text", data=sources)
    exporter.run(TRANSLATION + "task = 'search'; allow_random_model_init = True")
    for row, found in enumerate(read_literal("found.py").values()):
        assert outputs["decision_text"][row].decode() == found["decision"]
        assert [text.decode() for text in outputs["text"][row]] == [text for _, text in found["output"]]
        np.testing.assert_allclose(outputs["scores"][row], [score for score, _ in found["output"]], atol=1e-5)
    np.testing.assert_array_equal(outputs["decision_scores"], outputs["scores"].max(1))
    assert outputs["decision_lengths"].tolist() == [4, 2]


def test_an_export_gives_words_for_sentence_pieces_by_default(exporter):
    config = """
vocab = {"labels": ["</s>", "▁he", "llo", "▁you"], "unknown_label": None}
extern_data, target = {"data": {"dim": 4, "sparse": True, "vocab": vocab}}, "data"
network = {"output": {"class": "copy", "from": "data"}}
train = dev = None
"""
    assert exporter.export(config)("forward_text", data=["▁he llo ▁you </s>"])["text"].tolist() == [b"hello you"]


def test_sentence_pieces_are_joined_into_words():
    vocabulary = Vocabulary(labels=["</s>", "▁", "▁a", "b", "<0xC3>", "<0xA9>", "<unk>"], unknown_label="<unk>")
    ids, lengths = tf.constant([[2, 3, 1, 1, 4, 5, 0], [1, 6, 4, 1, 3, 3, 3]]), tf.constant([7, 4])
    assert [text.decode() for text in spelt_words(vocabulary, ids, lengths).numpy()] == ["ab é", "<unk>\ufffd"]
    random = np.random.default_rng(0)
    ids, lengths = random.integers(7, size=(200, 6)), random.integers(7, size=200)
    expected = [vocabulary.get_seq_words(row[:length]).encode() for row, length in zip(ids, lengths, strict=True)]
    assert spelt_words(vocabulary, tf.constant(ids), tf.constant(lengths)).numpy().tolist() == expected
