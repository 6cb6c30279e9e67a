import gzip
import os
import pickle
import re

import numpy as np
import pytest

from returnn_tf.base import UserError, files
from returnn_tf.datasets import BatchOptions, init_dataset
from returnn_tf.datasets.batching.planner import BatchPlanner
from returnn_tf.datasets.text import line_dataset, lines

SYMBOLS = ["[END]", "[START]", "[UNKNOWN]", "a", "b", "ä", "ab", "[NOISE]", "_"]
TEXT = "a b\n\nab ä a\nb\n"
BLISS = """<?xml version="1.0" encoding="UTF-8"?>\n<!-- a > b -->\n<corpus name="c"><recording name="r" audio="r.wav">
{}</recording></corpus>"""


def bliss(texts):
    return BLISS.format("".join(f"<segment><orth> {text} </orth></segment>\n" for text in texts)).encode()


@pytest.fixture
def load(tmp_path):
    def write_and_load(*contents, epoch=1, **options):
        paths = [tmp_path / f"corpus{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        (symbols := tmp_path / "symbols").write_text("".join(f"{s} {n}\n" for n, s in enumerate(SYMBOLS)), "utf-8")
        spec = {"class": "LmDataset", "corpus_file": lambda: paths, "orth_symbols_map_file": lambda: symbols}
        dataset = init_dataset(spec | {"word_based": True} | options)
        dataset.init_seq_order(epoch)
        return dataset

    return write_and_load


def texts(dataset, key="data"):
    return [" ".join(dataset.labels[key][label] for label in seq.features[key]) for seq in dataset.sequences()]


@pytest.mark.parametrize(
    "contents",
    [
        [TEXT],
        [TEXT.rstrip()],
        ["\ufeff" + TEXT.replace("\n", "\r\n")],
        [TEXT.replace("\n", "\r")],
        [TEXT.encode("utf-16")],
        [gzip.compress(("\ufeff" + TEXT).encode())],
        [bliss(["a  b", "ab ä a", "b"])],
        ["a b", "", gzip.compress(bliss(["ab ä a"])), "b\n"],
    ],
)
def test_every_kind_of_file_reads_alike(load, contents, monkeypatch):
    monkeypatch.setattr(lines, "_SCAN_BYTES", 4)
    dataset = load(*contents, seq_ordering="sorted", tag_prefix="x")
    assert texts(dataset) == ["b [END]", "a b [END]", "ab ä a [END]"]
    assert [seq.seq_tag for seq in dataset.sequences()] == ["x2", "x0", "x1"]
    assert dataset.get_data(0, "data").dtype == np.int8


def test_delayed_data_and_empty_lines(load):
    dataset = load(TEXT, add_delayed_seq_data=True, skip_empty_lines=False, seq_end_symbol=None, dtype="int32")
    assert texts(dataset, "delayed") == ["[START] a", "", "[START] ab ä", "[START]"]
    assert dataset.get_data(0, "delayed").dtype == np.int32


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "[UNKNOWN] b [NOISE] [UNKNOWN] a [END]"),
        ({"unknown_symbol": None, "seq_end_symbol": "b"}, "b [NOISE] a b"),
        ({"word_based": False, "word_end_symbol": "_", "unknown_symbol": None}, "b a _ b [NOISE] _ a _ [END]"),
        ({"parse_orth_opts": {"remove_chars": "x", "prefix": ["a"], "postfix": []}}, "a [UNKNOWN] [UNKNOWN] [NOISE] a"),
        ({"orth_post_process": lambda text: text[:1]}, "b [END]"),
    ],
)
def test_symbols(load, options, expected):
    assert texts(load("ba  (b)[noise] x a", auto_replace_unknown_symbol=True, **options)) == [expected]


def test_replacements(load, tmp_path):
    (path := tmp_path / "replace.json").write_text('{"http://": "a b", // two words\n "b": ""}')
    assert texts(load("http:// b", orth_replace_map_file=path)) == ["a b [END]"]


def test_other_sources_of_labels(load, tmp_path):
    ids = {"b": 0, "a": 1, "[END]": 2}
    (tmp_path / "dict").write_text(repr(ids))
    (tmp_path / "ids.pkl").write_bytes(pickle.dumps(ids))
    (tmp_path / "list").write_text("\n".join(ids))
    for options in (
        {"orth_symbols_map_file": tmp_path / "dict"},
        {"orth_symbols_map_file": tmp_path / "ids.pkl"},
        {"orth_symbols_file": tmp_path / "list"},
        {"orth_vocab": {"labels": list(ids), "unknown_label": None, "seq_postfix": [2]}},
    ):
        assert load("a b", **{"orth_symbols_map_file": None} | options).get_data(0, "data").tolist() == [1, 0, 2]


def test_sequences_by_tag(load, tmp_path):
    dataset = load(TEXT)
    dataset.init_seq_order(1, seq_list=["line-2", "line-0"])
    assert texts(dataset) == ["b [END]", "a b [END]"]
    with pytest.raises(UserError, match="'line-0' to 'line-2'"):
        dataset.init_seq_order(1, seq_list=["line-3"])
    (tags := tmp_path / "tags").write_text("x\ny\nz")
    dataset = load(TEXT, seq_list_file=tags)
    dataset.init_seq_order(1, seq_list=["z"])
    assert texts(dataset) == ["b [END]"]
    with pytest.raises(UserError, match="3 tags for 1 lines"):
        load("a", seq_list_file=tags).get_all_tags()


def test_the_corpus_is_read_late_and_can_be_freed(load):
    dataset = load(TEXT, epoch=None)
    for epoch in (1, 2):
        with pytest.raises(NotImplementedError):
            dataset.get_total_num_seqs(fast=True)
        dataset.init_seq_order(epoch)
        assert (len(texts(dataset)), dataset.get_total_num_seqs(fast=True)) == (3, 3)
        dataset.finish_epoch(free_resources=True)


@pytest.mark.parametrize("pack", [lambda rows: "\n".join(rows), lambda rows: "\n".join(rows).encode("utf-16"), bliss])
def test_debug_limit(load, pack, caplog, monkeypatch):
    monkeypatch.setattr(lines, "_SCAN_BYTES", 20_000)
    monkeypatch.setattr(files, "_BLOCK_BYTES", 60_000)
    dataset = load(pack(["a b ab a b ab a b ab"] * 8000), _debug_limit_line_count=800, partition_epoch=45)
    assert (dataset.get_total_num_seqs(), dataset.partition_epoch, dataset.num_seqs) == (800, 4, 200)
    assert int(re.search(r"800 of about (\d+) lines", caplog.text)[1]) == pytest.approx(8000, rel=0.1)
    dataset.finish_epoch(free_resources=True)
    assert (dataset.get_total_num_seqs(), dataset.partition_epoch) == (800, 4)


def test_batches_across_blocks_hold_the_right_labels(load, monkeypatch):
    monkeypatch.setattr(line_dataset, "_BLOCK_SIZE", 4)
    rows = [np.random.RandomState(seed).randint(3, 7, seed % 5 + 1).tolist() for seed in range(50)]
    dataset = load("\n".join(" ".join(SYMBOLS[label] for label in row) for row in rows), seq_ordering="random")
    reader, found = dataset.epoch_reader(["data"]), []
    for batch in BatchPlanner(BatchOptions(30), keys=["data"], timed_keys=["data"]).plan(reader.length_blocks()):
        reader.release(batch.seqs[0])
        found += reader.frames("data", batch.seqs, batch.starts["data"], batch.counts["data"]).tolist()
    assert found == [label for index in dataset.get_current_seq_order() for label in rows[index] + [0]]


def test_skipped_lines_are_counted(load, caplog):
    assert texts(load("a\nx\nb", error_on_invalid_seq=False)) == ["a [END]", "b [END]"]
    assert "skipping 1 of 3 lines" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a\n\nb x", {}, r"corpus0', line 3, sequence 'line-1':\n  the symbol 'x' is not in the vocabulary"),
        (gzip.compress(b"a\n\nb x"), {}, "corpus0', line 3, sequence 'line-1'"),
        (b"a\n\xe4", {}, "corpus0', line 2:\n  this is not UTF-8"),
        (gzip.compress(b"a b\n" * 99)[:-9], {}, "corpus0':\n  cannot read it: .*\n  Was it written"),
        (bliss(["a"])[:-5], {}, "corpus0'"),
        ("\n", {}, "holds no lines"),
        ("a", {"auto_replace_unknown_symbol": True, "unknown_symbol": "?"}, r"the unknown_symbol '\?' is not"),
        ("a", {"dtype": "float32"}, "cannot hold the ids"),
        ("a", {"orth_vocab": {"labels": ["UNK"]}}, "exactly one of"),
        ("a", {"parse_orth_opts": {"word_base": True}}, "Did you mean 'word_based'"),
        ("a", {"phone_info": {"lexicon_file": "x"}}, "'phone_info' is not implemented"),
    ],
)
def test_errors(load, content, options, message):
    with pytest.raises(UserError, match=message):
        texts(load(content, **options))


def test_a_file_that_is_cut_during_an_epoch(load, tmp_path):
    dataset = load(TEXT)
    assert dataset.num_seqs == 3
    (tmp_path / "corpus0").write_text("a")
    with pytest.raises(UserError, match="corpus0':\n  it has become shorter"):
        texts(dataset)


@pytest.mark.parametrize("pack", [str.encode, lambda text: text.encode("utf-16")])
def test_lines_end_at_lf_crlf_and_cr_only(pack, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for size in range(60):
        monkeypatch.setattr(lines, "_SCAN_BYTES", size % 7 + 1)
        text = "a" + "".join(rng.choice([*"a\n\r\r\x85\u2028\u00a0\ufeff"], 20))
        (tmp_path / "text").write_bytes(pack(text))
        corpus, expected = lines.Lines([tmp_path / "text"] * 2, skip_empty=False), text.encode().splitlines()
        assert corpus.read(np.arange(len(corpus))) == [line.decode() for line in expected] * 2
        assert corpus.locate(len(corpus) - 1).endswith(f"line {len(expected)}")


@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content)[:-9]])
def test_a_line_that_is_too_long_is_refused_before_its_end(load, pack, monkeypatch):
    for module in (files, lines):
        monkeypatch.setattr(module, "MAX_LINE_LENGTH", 2**20)
    with pytest.raises(UserError, match="line 2:\n  this line is longer than 1 MiB"):
        texts(load(pack(b"a\n" + b"b" * 2**22)))


def test_many_gzipped_corpora_share_few_descriptors(tmp_path):
    before, parts = len(os.listdir("/proc/self/fd")), []
    labels = [f"w{number}" for number in range(60)]
    for label in labels:
        (path := tmp_path / f"{label}.gz").write_bytes(gzip.compress(f"{label}\n".encode()))
        parts.append(
            {"class": "LmDataset", "corpus_file": path, "orth_vocab": {"labels": labels, "unknown_label": None}}
        )
    dataset = init_dataset({"class": "ConcatDataset", "datasets": parts})
    dataset.init_seq_order(1)
    assert [seq.features["data"].tolist() for seq in dataset.sequences()] == [[number] for number in range(60)]
    assert len(os.listdir("/proc/self/fd")) - before <= 16
