"""Sampled subwords: their odds are the library's, and the seed alone decides them."""

import io
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary, init_dataset
from returnn_tf.datasets.vocabulary import SentencePieces

WORDS = ["low", "lower", "slow", "slower", "owl", "roll", "lolo", "wool"]


def train(**options):
    rng, model = random.Random(0), io.BytesIO()
    sentences = (" ".join(rng.choices(WORDS, k=4)) for _ in range(100))
    options = {"vocab_size": 24, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **options)
    return model.getvalue()


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ({}, {"alpha": 0.3}),
        ({}, {"alpha": 0.3, "nbest_size": 4, "reverse": True, "add_bos": True, "add_eos": True}),
        ({"split_by_whitespace": False, "byte_fallback": True, "vocab_size": 290}, {"alpha": 0.05}),
        ({"model_type": "bpe"}, {"alpha": 0.2}),
        ({"model_type": "bpe", "treat_whitespace_as_suffix": True, "user_defined_symbols": ["<x>"]}, {"alpha": 0.2}),
    ],
)
def test_the_odds_are_the_librarys(training, options):
    vocab, count = SentencePieces(model_proto=train(**training), enable_sampling=True, **options), 3000
    text = "slower lolo é<x>"
    ours, theirs = (Counter(tuple(encode(text)) for _ in range(count)) for encode in (vocab.get_seq, vocab.sp.encode))
    assert len(ours) > 3
    for split in ours | theirs:
        # The library's draws cannot be seeded, so the bound is six standard deviations.
        assert abs(ours[split] - theirs[split]) <= 6 * math.sqrt(ours[split] + theirs[split]), split


def test_a_seed_gives_the_same_pieces_in_every_process():
    """With "▁", "a" and "▁a" equally likely, a word stays whole if its number is in the last 3/4 of the range."""
    model = sentencepiece_model_pb2.ModelProto()
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    for piece in ["▁", "a", "▁a"]:
        model.pieces.add(piece=piece, score=math.log(1 / 3))
    vocab = SentencePieces(model_proto=model.SerializeToString(), enable_sampling=True, alpha=1.0)
    vocab.set_random_seed(7)
    rng = random.Random(7)
    assert vocab.get_seq("a " * 30) == [idx for _ in range(30) for idx in ([1, 2] if rng.random() < 0.25 else [3])]


def test_pieces_do_not_depend_on_order_workers_or_other_threads(tmp_path):
    (path := tmp_path / "text").write_text("slower lolo wool roll lower\n" * 30)
    vocab = SentencePieces(model_proto=train(), enable_sampling=True)
    spec = {"class": "LmDataset", "corpus_file": path, "orth_vocab": vocab}

    def read(spec, epoch=1, start=0):
        dataset = init_dataset(spec)
        dataset.init_seq_order(epoch)
        found = {seq.seq_tag: seq.features["data"].tolist() for seq in dataset.sequences(start)}
        dataset.finish_epoch(free_resources=True)
        return found

    first = read(spec)
    assert len({tuple(ids) for ids in first.values()}) > 10
    assert read(spec | {"seq_ordering": "random"}) == first
    assert read(spec, start=20) == dict(list(first.items())[20:])
    assert read({"class": "MultiProcDataset", "dataset": spec, "num_workers": 2, "buffer_size": 2}) == first
    with ThreadPoolExecutor(2) as threads:
        again, second = threads.map(read, [spec, spec], [1, 2])
    assert again == first != second
    assert read(spec | {"random_seed_offset": 1}) == second


@pytest.mark.parametrize(("kind", "options"), [("char", {}), ("bpe", {"nbest_size": 1})])
def test_what_cannot_be_sampled(kind, options):
    with pytest.raises(UserError, match="'enable_sampling' needs"):
        SentencePieces(model_proto=train(model_type=kind), enable_sampling=True, **options)


@pytest.mark.parametrize("options", [{}, {"treat_whitespace_as_suffix": True}, {"model_type": "char"}])
def test_pieces_are_joined_into_words(options):
    model, text = train(byte_fallback=True, vocab_size=280, **options), "slow é😀 owls"
    vocab = SentencePieces(model_proto=model, add_bos=True, add_eos=True)
    assert vocab.get_seq_words(ids := vocab.get_seq(text)) == text
    assert Vocabulary.create_vocab_from_labels(vocab.labels).get_seq_words(ids) == text
    backwards = SentencePieces(model_proto=model, reverse=True)
    assert backwards.get_seq_words(backwards.get_seq(text)) == text


def test_a_stray_mark_does_not_make_words_pieces():
    assert Vocabulary.create_vocab_from_labels(["▁", *WORDS, "cat", "dog"]).get_seq_words([1, 2]) == "low lower"
