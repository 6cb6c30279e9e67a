"""The share of unknown words in each epoch, and corpora that do not fit their vocabulary."""

import logging
import pickle

import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary, init_dataset
from returnn_tf.datasets.combinators.unknown_words import log_unknown_words
from returnn_tf.datasets.sources.map_style import FromListDataset

LABELS = ["<unk>", "</s>", "cat", "dog"]
WORDS = {"labels": LABELS, "unknown_label": "<unk>", "seq_postfix": [1]}
KINDS = ["lm", "symbols", "removed symbols", "translation", "dict", "list"]
WRAPPERS = {
    "workers": lambda spec: {"class": "MultiProcDataset", "dataset": spec, "num_workers": 2, "buffer_size": 2},
    "meta": lambda spec: {"class": "MetaDataset", "datasets": {"text": spec}, "data_map": {"data": ("text", "data")}},
    "files": lambda spec: {
        "class": "DistributeFilesDataset",
        "files": [spec["corpus_file"]],
        "get_sub_epoch_dataset": lambda files: WRAPPERS["workers"](spec),
    },
}


@pytest.fixture
def describe(tmp_path):
    def write(kind, texts, vocab=WORDS):
        (corpus := tmp_path / "source.x").write_text("\n".join(texts), "utf-8")
        (symbols := tmp_path / "symbols").write_text("\n".join(LABELS))
        (by_tag := tmp_path / "dict").write_text(repr({f"seq-{n}": text for n, text in enumerate(texts)}), "utf-8")
        (tmp_path / "source.vocab.PKL").write_bytes(pickle.dumps({label: n for n, label in enumerate(LABELS)}))
        table = {"class": "LmDataset", "corpus_file": corpus, "orth_symbols_file": symbols, "word_based": True}
        table |= {"seq_end_symbol": "</s>", "auto_replace_unknown_symbol": True}
        rows = FromListDataset([{"data": text} for text in texts], data_types={"data": {"vocab": vocab}})
        return {
            "lm": {"class": "LmDataset", "corpus_file": str(corpus), "orth_vocab": vocab},
            "symbols": table | {"unknown_symbol": "<unk>"},
            "removed symbols": table | {"unknown_symbol": None},
            "translation": {"class": "TranslationDataset", "path": tmp_path, "file_postfix": "x", "source_only": True}
            | {"unknown_label": "<unk>", "source_postfix": " </s>"},
            "dict": {"class": "TextDictDataset", "filename": by_tag, "vocab": vocab, "item_format": "single"},
            "list": {"class": "MapDatasetWrapper", "map_dataset": rows},
        }[kind]

    return write


def run_epochs(spec, count=1):
    dataset = init_dataset(spec)
    try:
        for epoch in range(1, count + 1):
            dataset.init_seq_order(epoch)
            assert list(dataset.sequences())
            log_unknown_words(dataset, f"epoch {epoch}")
            dataset.finish_epoch()
    finally:
        dataset.finish_epoch(free_resources=True)


@pytest.mark.parametrize("kind", [*KINDS, *WRAPPERS])
def test_each_epoch_logs_its_share(kind, describe, caplog):
    caplog.set_level(logging.INFO, "returnn_tf")
    texts = ["cat dog cow", "dog"] * 10
    run_epochs(WRAPPERS[kind](describe("lm", texts)) if kind in WRAPPERS else describe(kind, texts), 2)
    for epoch in (1, 2):
        assert f"epoch {epoch}: 25.00% unknown words (10 of 40) in 'data'" in caplog.text


@pytest.mark.parametrize("kind", [*KINDS, *WRAPPERS])
def test_a_corpus_of_unknown_words_is_refused(kind, describe):
    texts = ["CAT DOG CAT"] * 9 + ["cat"]
    with pytest.raises(UserError, match=r"27 of the 28 words .* not in the vocabulary, such as 'CAT', 'DOG'"):
        run_epochs(WRAPPERS[kind](describe("lm", texts)) if kind in WRAPPERS else describe(kind, texts))


def test_known_spaces_do_not_hide_unknown_characters(describe):
    spec = describe("lm", ["A CAT"] * 9, {"class": "CharacterTargets", "labels": [*"@ act"]})
    with pytest.raises(UserError, match="such as 'A', 'CAT'"):
        init_dataset(spec).init_seq_order(1)
    run_epochs(spec | {"max_unknown_share": 1})


def test_corpora_that_only_look_unknown_pass(describe):
    class Lowering(Vocabulary):
        def get_seq(self, sentence):
            return super().get_seq(sentence.lower())

    run_epochs(describe("lm", ["CAT DOG"] * 9, Lowering(**WORDS)))
    run_epochs(describe("lm", ["CAT DOG"] * 9) | {"orth_post_process": "lowercase"})
    run_epochs(describe("lm", ["<unk> <unk>"] * 9))
    run_epochs(describe("lm", ["1"] * 1000 + ["cat dog"] * 1000) | {"seq_ordering": "sorted"})


@pytest.mark.parametrize("kind", [*KINDS, *WRAPPERS])
def test_only_keys_in_use_are_checked(kind, describe):
    texts = ["no transcript"] * 9
    dataset = init_dataset(WRAPPERS[kind](describe("lm", texts)) if kind in WRAPPERS else describe(kind, texts))
    dataset.use_keys(["audio"])
    run_epochs(dataset)
    dataset.use_keys(["data"])
    with pytest.raises(UserError, match="not in the vocabulary"):
        run_epochs(dataset)
