import gzip
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from experiment import LABELS

from returnn_tf.base import Config
from returnn_tf.base.literals import read_literal
from returnn_tf.engine.tasks.search_file import Result, SearchFile

# The data are the log probabilities themselves, so that the best hypotheses can be found by enumeration.
SEARCH = """
task = "search"
allow_random_model_init = True
search_data = "dev"
search_output_file = "out"
max_seq_length = 1
max_seqs = 2
extern_data["data"]["dim"] = 4
choice = {"class": "choice", "from": "data:source", "input_type": "log_prob", "beam_size": 3, "target": "classes"}
network = {
    "output": {"class": "rec", "from": "data", "unit": {"output": {**choice, "length_normalization": False}}},
    "decision": {"class": "decide", "from": "output"},
}
"""
BEST = [[1, 2], [3, 1, 1, 2], [2], [3, 3, 1]]
REFERENCES = [[1, 2, 0], [3, 1, 2, 0], [3, 0], [3, 3, 1, 0]]


@pytest.fixture
def experiment(experiment):
    rng = np.random.default_rng(1)
    scores = [np.float32(np.eye(4)[best] * 2 - 3 + rng.uniform(size=(len(best), 4))) for best in BEST]
    experiment.write("dev", [{"data": x, "classes": np.int32(y)} for x, y in zip(scores, REFERENCES, strict=True)])
    return experiment


def n_best(scores):
    paths = itertools.product(range(4), repeat=len(scores))
    ranked = sorted(((float(scores[range(len(scores)), path].sum()), path) for path in paths), reverse=True)
    return [(pytest.approx(score, abs=1e-5), " ".join(LABELS[i] for i in path)) for score, path in ranked[:3]]


def test_text_is_complete_and_in_corpus_order(experiment):
    out = experiment.run(SEARCH + "search_output_layer = 'decision'; dev['seq_ordering'] = 'random'").out
    assert Path("out").read_text() == "a@@ b\nc a@@ a@@ b\nb\nc c a@@\n"
    assert "decision: error rate 22.22% (2 errors in 9 labels)" in out
    assert "decision: error rate 28.57% (2 errors in 7 words)" in out
    assert "exists already" in experiment.error(SEARCH)


def test_merged_bpe_in_a_compressed_file(experiment):
    settings = "search_output_layer = 'decision'; search_output_merge_bpe = True; search_output_file = 'out.gz'"
    assert "2 errors in 7 words" in experiment.run(SEARCH + settings).out
    assert gzip.decompress(Path("out.gz").read_bytes()) == b"ab\nc aab\nb\nc c a\n"


def test_n_best_lists_of_several_layers(experiment):
    out = experiment.run(SEARCH + "search_output_layer = ['output', 'decision']; search_output_file_format = 'py'").out
    results = read_literal("out")
    assert list(results) == list(experiment.data["dev"])
    for tag, sequence in experiment.data["dev"].items():
        expected = n_best(sequence["data"])
        assert results[tag] == {"output": expected, "decision": expected[0][1]}
    assert "output: error rate 22.22%" in out


def test_data_without_targets_takes_the_vocabulary_of_extern_data(experiment):
    experiment.write("dev", [{"data": sequence["data"]} for sequence in experiment.data["dev"].values()])
    config = SEARCH + "search_output_layer = 'decision'\n"
    assert "'classes'" in experiment.attempt(config + "search_do_eval = True").err
    outcome = experiment.run(config + "search_output_file = 'ids'")
    assert "label ids" in outcome.err
    assert Path("ids").read_text().startswith("1 2\n")
    Path("vocab").write_text("w\nx\ny\nz\n")
    experiment.run(config + "extern_data['classes']['vocab'] = {'vocab_file': 'vocab', 'unknown_label': None}")
    assert Path("out").read_text().startswith("x y\n")


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ("search_output_layer = ['output', 'decision']", "Use 'py'"),
        ("search_output_file_format = 'json'", "unknown format 'json'"),
        ("search_output_layer = 'decison'", "Did you mean 'decision'"),
        ("search_data = 'eval'", "dataset 'eval'"),
    ],
)
def test_bad_settings(experiment, settings, part):
    assert part in experiment.error(SEARCH + settings)


def test_odd_texts_and_scores_can_be_read_back(tmp_path):
    value = [(-math.inf, 'it\'s "quoted"\n\\')]
    for kind in ("py", "txt"):
        file = SearchFile(Config({"search_output_file_format": kind}), str(tmp_path / kind), by_layer=False)
        file.write([Result(1, "b'", value), Result(0, "a", "two\nlines")])
    assert read_literal(tmp_path / "py") == {"a": "two\nlines", "b'": value}
    assert len((tmp_path / "txt").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("settings", "written"),
    [("", "ab\n"), ("search_output_merge_bpe = False", "▁a b\n"), ("search_output_file_format = 'py'", "'▁a b'")],
)
def test_sentence_pieces_are_counted_as_words(experiment, settings, written):
    experiment.write("pieces", list(experiment.data["dev"].values()), ["</s>", "▁a", "b", "▁c"])
    out = experiment.run(SEARCH + "search_output_layer = 'decision'; train = dev = 'pieces.hdf'\n" + settings).out
    assert written in Path("out").read_text("utf-8")
    assert "error rate 28.57% (2 errors in 7 words)" in out


def test_probabilities_are_not_written_as_text(experiment):
    error = experiment.error(SEARCH + "network = {'output': {'class': 'softmax', 'from': 'data', 'n_out': 4}}")
    assert "layer 'output':\n  a search writes labels" in error
    assert not Path("out").exists()


def test_a_blank_beside_the_vocabulary_does_not_turn_text_into_ids(experiment):
    experiment.write("dev", [{"data": np.zeros((2, 3), "f4"), "classes": np.int32([1, 2])}])
    experiment.run("""
task, search_data, allow_random_model_init = "search", "dev", True
extern_data["classes"]["available_for_inference"] = True
search_output_file, search_output_file_format, search_output_merge_bpe = "out", "py", True
search_output_layer = ["output", "path"]
network = {
    "output": {"class": "reinterpret_data", "from": "data:classes", "increase_sparse_dim": 1},
    "path": {"class": "pad", "from": "output", "axes": "T", "padding": (1, 0), "value": 4},
}
""")
    assert "{'output': 'ab', 'path': '<blank> a@@ b'}" in Path("out").read_text()
