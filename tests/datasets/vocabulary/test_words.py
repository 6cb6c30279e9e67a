import gzip
import os
import pickle
import random

import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary

IDS = {"UNK": 0, "ä": 1, "b": 2}


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="vocab", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Vocabulary.create_vocab(vocab_file=tmp_path / name, **options)

    return write_and_load


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("UNK\nä\nb\n", "vocab"),
        ("\ufeffUNK \r\nä\t\r\nb", "vocab"),
        ("UNK\nä\nb\n\n   \n", "vocab"),
        ("UNK\nä\nb\n".encode("utf-16"), "vocab"),
        (gzip.compress("UNK\nä\nb\n".encode()), "vocab.gz"),
        ("\ufeff\r\n{'b': 2,\r\n'UNK': 0, \"ä\": 1}", "vocab"),
        (pickle.dumps(IDS), "VOCAB.PKL"),
        (b"(dp0\nS'UNK'\np1\nI0\nsS'\\xc3\\xa4'\np2\nI1\nsS'b'\np3\nI2\ns.", "python2.pkl"),
    ],
    ids=["plain", "windows", "blank-end", "utf-16", "gzip", "dict", "pickle", "python-2"],
)
def test_every_form_of_file(load, content, name):
    vocab = load(content, name, seq_postfix=[2])
    assert vocab.labels == list(IDS)
    assert vocab.get_seq(" ä  what b") == [1, 0, 2, 2]


def test_labels_that_share_an_id(load):
    vocab = load("{'<s>': 0, '</s>': 0, 'a': 1}", unknown_label=None, eos_label="</s>", bos_label=0)
    assert (vocab.labels, vocab.eos_label_id, vocab.bos_label_id) == (["<s>", "a"], 0, 0)


def test_characters_include_the_space(load):
    vocab = load("@\n \na\n", **{"class": "CharacterTargets"})
    assert vocab.get_seq("a z") == [2, 1, 0]
    assert vocab.serialize_labels([2, 1, 2]) == "a a"


def test_serialize_labels():
    vocab = Vocabulary.create_vocab_from_labels(["a@@", "b"])
    texts = [vocab.serialize_labels(ids) for ids in (1, [], [0, 1], [[0, 1], [1, 1]])]
    assert texts == ["b", "", "a@@ b", "[a@@,b],[b,b]"]
    assert Vocabulary.create_vocab_from_labels(["a", "b"]).serialize_labels([0, 1]) == "ab"
    for outside in (-1, 2):
        with pytest.raises(UserError, match=f"no label has the id {outside}"):
            vocab.serialize_labels([0, outside])


def test_unknown_word(load):
    with pytest.raises(UserError, match=r"vocab':\n  unknown label 'helo'.\n  Did you mean 'hello'"):
        load("hello", unknown_label=None).get_seq("helo")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it has no labels"),
        ("a\n", {}, "do not include the unknown_label 'UNK'"),
        ("UNK\n", {"num_labels": 2}, "'num_labels' is 2"),
        ("UNK\n", {"unknown_lable": "a"}, "Did you mean 'unknown_label'"),
        ("{'UNK': 0, 'a': 2}", {}, "no label has the id 1"),
        ("{0: 'UNK'}", {}, "expected a label and its id"),
        ("{'UNK': len('')}", {}, "expected plain data"),
        (pickle.dumps(IDS)[:-5], {"name": "vocab.pkl"}, "not a whole pickle file"),
    ],
)
def test_bad_files(load, content, options, message):
    with pytest.raises(UserError, match=message):
        load(content, **options)


def test_a_pickle_cannot_run_code(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match="mkdir, and loading that could run code"):
        load(pickle.dumps(MakesFolder()), "vocab.pkl")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content",
    [
        'UNK\n7\t30\n"\t12\ndog\t7\n',
        'UNK 0\n7 30\n" 12\ndog 7\n',
        'UNK\t0\n7\t3\n"\t2\ndog\t1\n',
        'UNK\t0\n7\t-1.5\n"\t-2.25e1\ndog\t-30\n',
        'UNK\n     30 7\n     12 "\n      7 dog\n',
        'UNK,0\r\n7,30\r\n"""",12\r\ndog,7\r\n',
        'UNK;0\n7;1.030\n"""";12\ndog;7\n',
        '"UNK"\t"0"\n\n"7"\t"1 030"\n""""\t"12"\n"dog"\t"7"\n',
        '\tUNK\t0\n\t\n\t7 \t 30\n\t"\t12\n\tdog\t7\n',
        'dog 3\nUNK 0\n7 1\n" 2\n',
    ],
    ids=["tabs", "spaces", "small-counts", "scores", "uniq", "csv", "semicolons", "quoted", "padded", "ids"],
)
def test_a_column_of_numbers(load, content):
    assert load(content).labels == ["UNK", "7", '"', "dog"]


@pytest.mark.parametrize(
    "content", ["UNK\n0 500\n1 400\n2 30\n", "UNK\n0;5\n1;4\n2;3\n", "UNK\n  500 0\n  400 1\n   30 2\n"]
)
def test_numbers_as_labels_with_counts(load, content):
    assert load(content).labels == ["UNK", "0", "1", "2"]


@pytest.mark.parametrize("delimiter", "\t ")
def test_the_space_is_a_label_with_a_count(load, delimiter):
    content = "".join(f"{label}{delimiter}9\n" for label in "@ a")
    assert load(content, **{"class": "CharacterTargets"}).labels == ["@", " ", "a"]


@pytest.mark.parametrize(
    "labels",
    [
        ["class 1", "class 2", "class 3"],
        ["0,5", "1,5", "2,5"],
        ["route 66", "cat", "dog", "1,000", ","],
        ["{", "'", "}"],
        ["wait\x85what", "\u2028", "page\fbreak", "\u00a0", "cat"],
    ],
)
def test_lines_that_are_whole_labels(load, labels):
    assert load("\n".join(labels), unknown_label=None).labels == labels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("word\tcount\nUNK\t9\na\t8\nb\t7\n", "vocab', line 1:.*\n.*\n.*heading"),
        ("My words\nUNK\t9\na\t8\nb\t7\n", "line 1"),
        ("a 1\nb 2\nc 3\nd 4\n", "the id 0"),
    ],
)
def test_bad_tables(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_only_ascii_spaces_end_a_word():
    assert Vocabulary(labels=["UNK", "a\u00a0b", "\u2028", "c\x85"]).get_seq("a\u00a0b\t\u2028 c\x85\n") == [1, 2, 3]


def test_labels_with_spaces_are_taken_in_the_order_of_their_ids():
    rng = random.Random(0)
    for _ in range(200):
        labels = list(dict.fromkeys(" ".join(rng.choices("abc", k=rng.randint(1, 3))) for _ in range(8)))
        text = rest = " ".join(rng.choices("abcx", k=9))
        expected = []
        while rest:
            expected.append(next((label for label in labels if f"{rest} ".startswith(f"{label} ")), rest[0]))
            rest = rest[len(expected[-1]) + 1 :]
        assert Vocabulary(labels=labels, unknown_label=0, single_whitespace_split=True).split(text) == expected
