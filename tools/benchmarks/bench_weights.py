"""What `weights_dtype` costs in quality: SmolLM2's perplexity, and the error rates of two trained recipes.

Fetches the language model once. A recipe is scored, on its dev set, if the folder of its `returnn-tf demo` is given.
The exit status is 1 if int8 loses more than its limit.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
from timing import print_table

import returnn_tf
from returnn_tf.base.text import split_words
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.pretrained import model_folder
from returnn_tf.pretrained.tokenizer import PretrainedTokenizer
from returnn_tf.recipes import g2p

LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512


class Measure(NamedTuple):
    """`score` takes the type of the weights. The `limit` on its rise is in points or, if `is_relative`, in percent."""

    name: str
    score: Callable[[str], float]
    limit: float
    is_relative: bool = False


def perplexity(count: int, dtype: str) -> float:
    """On the first `count` tokens of the chapter "Execution model" of Python's reference, in separate windows."""
    folder = model_folder(LLAMA)
    tokens = PretrainedTokenizer(folder).get_seq(" ".join(topics["execmodel"].split()))[:count]
    model, losses = returnn_tf.load(folder, weights_dtype=dtype), []
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        [logits] = model.forward(data=[window[:-1]])
        logits -= logits.max(axis=1, keepdims=True)
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[1:]])
    return float(np.exp(np.mean(losses)))


@functools.cache
def g2p_dev_words() -> dict:
    return dict(g2p.read_corpus().with_end_label().parts["dev"])


def g2p_word_errors(folder: Path, dtype: str) -> float:
    lexicon = g2p_dev_words()
    found = returnn_tf.load(folder / "g2p-attention.config", weights_dtype=dtype).search(data=list(lexicon))
    guesses = {word: tuple(split_words(best.text or "")) for word, (best, *_) in zip(lexicon, found, strict=True)}
    return 100 * g2p.score(guesses, lexicon).words


def an4_word_errors(folder: Path, dtype: str) -> float:
    spoken = dict(line.split("\t") for line in (folder / "dev.tsv").read_text().splitlines())
    found = returnn_tf.load(folder / "an4.config", weights_dtype=dtype).search_dataset("dev")
    references = [split_words(text) for text in spoken.values()]
    errors = edit_distances([split_words(found[file][0].text or "") for file in spoken], references)
    return 100 * int(errors.sum()) / sum(map(len, references))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="for the perplexity; 0 leaves it out")
    parser.add_argument("--g2p", type=Path, help="the folder of the demo g2p-attention")
    parser.add_argument("--an4", type=Path, help="the folder of the demo an4")
    arguments = parser.parse_args()
    measures = []
    if arguments.tokens:
        measures.append(Measure("SmolLM2-135M, perplexity", functools.partial(perplexity, arguments.tokens), 2, True))
    if arguments.g2p:
        measures.append(
            Measure("G2P attention, word errors, %", functools.partial(g2p_word_errors, arguments.g2p), 0.3)
        )
    if arguments.an4:
        measures.append(Measure("AN4, word errors, %", functools.partial(an4_word_errors, arguments.an4), 0.5))
    rows, has_failed = [], False
    for name, score, limit, is_relative in measures:
        exact, half, quarter = map(score, ["float32", "bfloat16", "int8"])
        rise, unit = (100 * (quarter / exact - 1), "%") if is_relative else (quarter - exact, "")
        rows.append([name, *(f"{each:.2f}" for each in (exact, half, quarter)), f"{rise:+.2f}{unit}", f"{limit}{unit}"])
        has_failed |= not rise <= limit
    print_table(["", "float32", "bfloat16", "int8", "rise with int8", "limit"], rows)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
