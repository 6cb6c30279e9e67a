"""Score the hypotheses that search wrote in the format "py" against references. Subwords are joined first."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np

from returnn_tf.base import Config
from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.log import RESULT, STEP, log
from returnn_tf.base.outputs import claimed, write_text
from returnn_tf.base.text import decode
from returnn_tf.cli.loading import import_tensorflow_quietly, load_config
from returnn_tf.cli.tools.common import add_overwrite_flag, position, run, stop_after
from returnn_tf.datasets import Dataset
from returnn_tf.datasets.core.from_config import config_dataset
from returnn_tf.datasets.files.lists import examples, read_tag_dict
from returnn_tf.datasets.hdf.dumping import chosen_sequences
from returnn_tf.scoring.files import best_texts
from returnn_tf.scoring.words import as_words

__all__ = ["main"]

_PAIRS_PER_CALL = 1024


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("--hyps", required=True, help="a dict of tag to text, or to an n-best list, whose first entry counts")
    add("--refs", help="the references, in the same format")
    add("--dataset", help="or a dataset with the references: its dict in Python, or its name in the config")
    add("--config", help="or a config, whose wer_data, search_data or eval holds them")
    add("--key", default="raw", help="the dataset's data key with the text (default: raw)")
    add("--startseq", type=position, default=0, help="the first reference to score")
    add("--endseq", type=int, default=-1, help="the last reference to score (default: the end)")
    add("--expect_full", action="store_true", help="fail if a hypothesis has no reference")
    add("--out", help="a file for the rate in percent")
    add_overwrite_flag(parser)
    add("--verbosity", type=int, default=4, help="5 lists each sequence")
    return run(parser, _score, words)


def _score(arguments: argparse.Namespace) -> None:
    inputs = [arguments.hyps, arguments.refs, arguments.dataset, arguments.config]
    with claimed(arguments.out, overwrite=arguments.overwrite, inputs=inputs, may_repeat=True):
        percent = _error_rate(arguments)
        if arguments.out:
            write_text(arguments.out, f"{percent:.2f}\n")


def _error_rate(arguments: argparse.Namespace) -> float:
    hypotheses, references = _read_texts(arguments.hyps), _references(arguments)
    with located(f"file {arguments.hyps!r}"):
        if missing := [tag for tag, _ in references if tag not in hypotheses]:
            message = f"it has no hypothesis for {len(missing)} of {len(references)} sequences: {examples(missing)}."
            raise UserError(message, f"It has {examples(hypotheses)}.")
        if extra := sorted(hypotheses.keys() - dict(references).keys()):
            message = f"{len(extra)} hypotheses have no reference: {examples(extra)}."
            if arguments.expect_full:
                raise UserError(message)
            log.warning("%s", message)
    tags = [tag for tag, _ in references]
    found = as_words([hypotheses[tag] for tag in tags], "hypotheses")
    expected = as_words([text for _, text in references], "references")
    if not (num_words := sum(map(len, expected))):
        raise UserError("the references hold no words.")
    parts = (slice(start, start + _PAIRS_PER_CALL) for start in range(0, len(tags), _PAIRS_PER_CALL))
    num_errors = sum(_count_errors(tags[part], found[part], expected[part]) for part in parts)
    log.log(RESULT, "%d errors in %d words of %d sequences.", num_errors, num_words, len(references))
    log.log(RESULT, "Final WER: %.2f%%", percent := 100 * num_errors / num_words)
    return percent


def _count_errors(tags: list[str], hypotheses: list[list[str]], references: list[list[str]]) -> int:
    import_tensorflow_quietly()
    from returnn_tf.engine.reporting.error_rate import edit_distances

    errors = edit_distances(hypotheses, references)
    for tag, words, count in zip(tags, references, errors, strict=True):
        log.log(STEP, "%s: %d errors in %d words", tag, count, len(words))
    return int(errors.sum())


def _read_texts(path: str) -> dict[str, str]:
    return best_texts(read_tag_dict(path), path)


def _references(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    if arguments.refs:
        # As in RETURNN, positions count from the shortest text.
        by_length = sorted(_read_texts(arguments.refs).items(), key=lambda item: len(item[1]))
        return by_length[arguments.startseq : stop_after(arguments.endseq)]
    dataset = _reference_dataset(arguments)
    dataset.use_whole_corpus()
    dataset.init_seq_order(1)
    if arguments.key not in dataset.get_data_keys():
        with located("--key"):
            raise unknown("data key", arguments.key, dataset.get_data_keys())
    seqs = chosen_sequences(dataset, arguments.startseq, arguments.endseq)
    references = [(seq.seq_tag, _as_text(seq.features[arguments.key], seq.seq_tag)) for seq in seqs]
    dataset.finish_epoch(free_resources=True)
    return references


def _reference_dataset(arguments: argparse.Namespace) -> Dataset:
    if not arguments.config and not arguments.dataset:
        raise UserError("the references are missing.", "Give --refs, --dataset or --config.", "the command line")
    config = load_config([arguments.config], {}) if arguments.config else Config()
    if arguments.dataset:
        config.set("wer_data", arguments.dataset)
    return config_dataset(config, next(filter(config.is_true, ["wer_data", "search_data"]), "eval"))


def _as_text(data: np.ndarray, tag: str) -> str:
    if data.size != 1 or not isinstance(text := data.item(), str | bytes):
        message = f"expected a text, found {data.dtype} values of shape {data.shape}."
        raise UserError(message, "Choose another --key.", f"sequence {tag!r}")
    return text if isinstance(text, str) else decode(text, f"sequence {tag!r}")
