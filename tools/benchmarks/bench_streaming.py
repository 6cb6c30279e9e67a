"""Streams AN4's test clips in pieces of 20 ms, and compares the time and the texts with those of the whole clips.

Needs a model from `returnn-tf demo an4-streaming --corpus DIR`. The exit status is 1 if a text differs.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from timing import format_ms, print_table

import returnn_tf
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import read_corpus

RATE, PIECE = 16_000, 320


def streamed(model: returnn_tf.Model, samples: np.ndarray) -> tuple[str, list[float]]:
    """The text, and the seconds that each piece and the end have taken."""
    stream, marks = model.stream(RATE), [time.perf_counter()]
    for start in range(0, len(samples), PIECE):
        _ = stream.feed(samples[start : start + PIECE]).text
        marks.append(time.perf_counter())
    text = stream.finish().text
    return text, np.diff([*marks, time.perf_counter()]).tolist()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a config")
    parser.add_argument("--corpus", type=Path, help="the clips (default: test.tsv beside the config)")
    arguments = parser.parse_args()
    config = Path(arguments.model or "runs/an4-streaming/an4-streaming.config")
    if not arguments.model and not config.exists():
        print(f"skipped: there is no {config}. Run `returnn-tf demo an4-streaming --corpus DIR` first.")
        return 0
    model, reader = returnn_tf.load(config), UtteranceReader()
    utterances = read_corpus(arguments.corpus or config.with_name("test.tsv"))
    clips = [reader.read(utterance, RATE, mono=True).samples for utterance in utterances]
    seconds = sum(map(len, clips)) / RATE
    streamed(model, clips[0]), model.transcribe(clips[0], sample_rate=RATE)  # These trace.

    start = time.perf_counter()
    whole = [model.transcribe(clip, sample_rate=RATE).text for clip in clips]
    rows = [["Whole clips, one at a time", f"{(time.perf_counter() - start) / seconds:.4f}", ""]]
    texts, times = zip(*(streamed(model, clip) for clip in clips), strict=True)
    halves = np.array_split(streamed(model, np.concatenate(clips))[1], 2)
    for name, each, heard in [
        ("A stream for each clip", np.concatenate(times), seconds),
        ("One stream of all clips: its first half", halves[0], seconds / 2),
        ("Its second half", halves[1], seconds / 2),
    ]:
        rows.append([name, f"{each.sum() / heard:.4f}", format_ms(np.quantile(each, 0.99))])
    print_table(["", "Real-time factor", "99% of pieces within (ms)"], rows)
    same = sum(a == b for a, b in zip(texts, whole, strict=True))
    print(f"{same} of {len(clips)} streams give the text of the whole clip. They have {seconds:.0f} s of audio.")
    return int(same < len(clips))


if __name__ == "__main__":
    sys.exit(main())
