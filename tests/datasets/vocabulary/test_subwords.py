import io

import pytest
import sentencepiece

from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary, init_dataset
from returnn_tf.datasets.sources.map_style import FromListDataset

LABELS = ["UNK", "l@@", "o@@", "w@@", "w", "lo@@", "low", "e@@", "r", "er", "$number", "{5"]


@pytest.fixture
def bpe(tmp_path):
    def load(codes, labels=LABELS, **options):
        (tmp_path / "codes").write_bytes(codes.encode())
        return Vocabulary.create_vocab(labels=labels, bpe_file=tmp_path / "codes", **options)

    return load


@pytest.mark.parametrize(
    "codes",
    [
        "#version: 0.2\nl o\nlo w</w>\ne r</w>\n",
        "\ufeff#version: 0.2\r\nl o\r\n\r\nlo w</w>\r\ne r</w>",
        "l o\nw </w>\nlo w</w>\ne r",
    ],
)
def test_bpe_merges_in_order(bpe, codes):
    vocab = bpe(codes, seq_postfix=[0])
    assert vocab.get_seq_labels(vocab.get_seq("low lower w x")) == "low lo@@ w@@ er w UNK UNK"


def test_bpe_undoes_merges_that_the_vocabulary_lacks(bpe):
    assert bpe("#version: 0.2\nl o\nlo w</w>", ["UNK", "l@@", "o@@", "w"]).split("low") == ["l@@", "o@@", "w"]


def test_bpe_leaves_categories_whole(bpe):
    assert bpe("x y").split("$number {5 low } ow") == ["$number", "{5", "low", "}", "o@@", "w"]


@pytest.mark.parametrize(
    ("codes", "message"), [("a b\nabc", "line 2"), ("#version: 0.3", "version '0.3'"), ("", "no merges")]
)
def test_bad_bpe_codes(bpe, codes, message):
    with pytest.raises(UserError, match=message):
        bpe(codes)


def test_bytes():
    vocab = Vocabulary.create_vocab(**{"class": "Utf8ByteTargets", "seq_postfix": [0]})
    assert (vocab.num_labels, vocab.get_seq("aä")) == (256, [97, 0xC3, 0xA4, 0])
    assert Vocabulary.create_vocab_from_labels(vocab.labels).serialize_labels([0xC3, 0xA4, 0xC3]) == "ä\ufffd"


@pytest.fixture
def model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["low lower", "slow"]),
        model_writer=model,
        vocab_size=12,
        model_type="bpe",
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize("kind", ["LmDataset", "TextDictDataset", "MapDatasetWrapper"])
def test_sampled_pieces_depend_on_the_epoch_alone(kind, model, tmp_path):
    """Also where another dataset or a worker gives the order."""
    vocab, text = {"class": "SentencePieces", "model_proto": model, "enable_sampling": True, "alpha": 0.5}, "slow " * 50
    (path := tmp_path / "text").write_text(text if kind == "LmDataset" else repr({"only": text}))
    options = {
        "LmDataset": {"corpus_file": path, "orth_vocab": vocab},
        "TextDictDataset": {"filename": path, "vocab": vocab, "item_format": "single"},
        "MapDatasetWrapper": {"map_dataset": FromListDataset([{"data": text}], data_types={"data": {"vocab": vocab}})},
    }
    dataset, found = init_dataset({"class": kind, **options[kind]}), []
    for epoch in (1, 2, 1):
        dataset.init_seq_order(epoch, seq_order=[0])
        found.append(dataset.get_data(0, "data").tolist())
    assert found[0] == found[2] != found[1]


def test_sentence_pieces(model, tmp_path):
    (path := tmp_path / "spm.model").write_bytes(model)
    options = {"class": "SentencePieces", "model_file": path, "add_eos": True}
    vocab = Vocabulary.create_vocab(**options)
    assert (vocab.num_labels, vocab.unknown_label, vocab.eos_label_id, vocab.pad_label_id) == (12, "<unk>", 2, None)
    assert vocab.serialize_labels(vocab.get_seq("low x")).replace(" ", "") == "▁low▁<unk></s>"
    path.write_bytes(model[:50])
    with pytest.raises(UserError, match=r"spm.model':\n  this is not a whole SentencePiece model"):
        Vocabulary.create_vocab(**options)


def test_special_symbols_from_a_file_and_labels_with_spaces(tmp_path):
    (path := tmp_path / "special").write_text("{'unknown_label': '?', 'eos_label': 1, 'bos_label': 1}")
    vocab = Vocabulary(
        labels=["?", "new york"], special_symbols_via_file=path, bos_label=0, single_whitespace_split=True
    )
    assert (vocab.bos_label_id, vocab.eos_label_id, vocab.get_seq("new new york")) == (0, 1, [0, 1])
