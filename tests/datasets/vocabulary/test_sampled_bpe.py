from collections import Counter

import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary

LABELS = ["UNK", "a@@", "ab@@", "abc@@", "b@@", "abc", "bc", "c", "cd"]


def vocabulary(labels=LABELS, **options):
    return Vocabulary.create_vocab(**{"class": "SamplingBytePairEncoding", "labels": labels} | options)


def test_without_breadth_it_takes_the_longest_label_that_leads_to_the_end():
    vocab = vocabulary(breadth_prob=0)
    assert vocab.get_seq_labels(vocab.get_seq("abc abcd abx")) == "abc ab@@ cd UNK"


def test_each_shorter_label_is_taken_with_the_breadth_probability():
    vocab, p, count = vocabulary(breadth_prob=0.3), 0.3, 4000
    found = Counter(" ".join(vocab.split("abc")) for _ in range(count))
    wanted = {"a@@ b@@ c": p * p, "a@@ bc": p * (1 - p), "ab@@ c": (1 - p) * p, "abc": (1 - p) ** 2}
    assert {split: number / count for split, number in found.items()} == pytest.approx(wanted, abs=0.02)


def test_a_seed_repeats_the_draws():
    vocab, draws = vocabulary(breadth_prob=0.5), []
    for seed in (2**70, 1, 2**70):
        vocab.set_random_seed(seed)
        draws.append(vocab.get_seq("abc " * 30))
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(("breadth", "wanted"), [(0, ["▁ab", "c"]), (1, ["▁", "a", "bc"])])
def test_sentence_pieces_mark_the_start_of_a_word(breadth, wanted):
    vocab = vocabulary(["UNK", "▁", "▁ab", "a", "bc", "c"], breadth_prob=breadth, word_prefix_symbol="▁")
    assert vocab.split("abc") == wanted


def test_a_long_word_without_a_split_is_no_search_of_all_its_beginnings():
    assert vocabulary(["UNK", "a@@", "aa@@"], breadth_prob=0.5).get_seq("a" * 300) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'breadth_prob' must be"),
        ({"breadth_prob": 0, "word_prefix_symbol": "▁", "label_postfix_merge_symbol": "@@"}, "give one of"),
        ({"breadth_prob": 0, "unknown_label": None}, "unknown label 'xyz'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UserError, match=message):
        vocabulary(**options).get_seq("xyz")
