"""Transcribes and aligns AN4's test clips, joined and repeated to an hour, and compares that with the single clips.

Needs a model from `returnn-tf demo an4-conformer --corpus DIR`. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
from rapidfuzz.distance import Levenshtein
from timing import Usage, print_table, run_process

from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import read_corpus

RATE = 16_000
MOST_BYTES, MOST_POINTS, LEAST_SHARE_INSIDE = 1.5e9, 1.0, 0.95


class Clip(NamedTuple):
    """An utterance of the corpus in the long recording."""

    tag: str
    words: list[str]
    start: float
    end: float


def join(corpus: Path, seconds: float, path: Path) -> list[Clip]:
    """Write the corpus's clips one after another, with nothing between them, until the file is that long."""
    reader, clips, count = UtteranceReader(), [], 0
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for utterance in itertools.cycle(read_corpus(corpus, needs_text=True)):
            file.write(samples := reader.read(utterance, RATE, mono=True).samples)
            clips.append(Clip(utterance.tag, utterance.text.split(), count / RATE, (count + len(samples)) / RATE))
            if (count := count + len(samples)) >= seconds * RATE:
                return clips
    raise AssertionError


def run(command: str, model: str, audio: Path, output: Path, *more: object) -> tuple[list[dict[str, Any]], Usage]:
    words = [sys.executable, "-m", "returnn_tf", command, model, audio, "--output", output, *more]
    usage = run_process(words, cwd=Path.cwd())
    return json.loads(output.read_text()), usage


def share_inside(words: Sequence[dict[str, Any]], clips: Sequence[Clip]) -> float:
    """Of the words that stand for a spoken one, rightly or not: how many start and end in that one's clip."""
    spoken = [(word, clip) for clip in clips for word in clip.words]
    steps = Levenshtein.opcodes([word for word, _ in spoken], [word["text"] for word in words])
    pairs = [
        (spoken[step.src_start + index][1], words[step.dest_start + index])
        for step in steps
        if step.tag in ("equal", "replace")
        for index in range(step.src_end - step.src_start)
    ]
    return sum(clip.start <= word["start"] and word["end"] <= clip.end for clip, word in pairs) / len(pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a config, or a pretrained model's name")
    parser.add_argument("--corpus", type=Path, help="the clips (default: test.tsv beside the config)")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--no-align", action="store_true", help="only transcribe")
    arguments = parser.parse_args()
    model = arguments.model or "runs/an4-conformer/an4-conformer.config"
    if not arguments.model and not Path(model).exists():
        print(f"skipped: there is no {model}. Run `returnn-tf demo an4-conformer --corpus DIR` first.")
        return 0
    corpus = arguments.corpus or Path(model).with_name("test.tsv")
    with tempfile.TemporaryDirectory() as name:
        audio, text = Path(name, "long.wav"), Path(name, "long.txt")
        clips = join(corpus, 60 * arguments.minutes, audio)
        spoken = [word for clip in clips for word in clip.words]
        text.write_text(" ".join(spoken))
        singles = {each["id"]: each["text"] for each in run("transcribe", model, corpus, Path(name, "clips.json"))[0]}
        jobs = {"transcribe": run("transcribe", model, audio, Path(name, "long.json"))}
        if not arguments.no_align:
            jobs["align"] = run("align", model, audio, Path(name, "aligned.json"))

    single = 100 * sum(Levenshtein.distance(clip.words, singles[clip.tag].split()) for clip in clips) / len(spoken)
    print(f"{len(clips)} clips, {clips[-1].end / 60:.1f} minutes, {len(spoken)} words. One by one: WER {single:.2f}%")
    rows, is_met = [], True
    for command, ([result], usage) in jobs.items():
        errors = 100 * Levenshtein.distance(spoken, result["text"].split()) / len(spoken)
        inside, memory = share_inside(result["words"], clips), usage.peak_megabytes * 1e6
        rows.append([command, f"{errors:.2f}%", f"{inside:.2%}", f"{memory / 1e9:.2f} GB", f"{usage.seconds:.0f} s"])
        is_met &= errors <= single + MOST_POINTS and inside >= LEAST_SHARE_INSIDE and memory < MOST_BYTES
    print_table(["Joined", "WER", "Words inside their clip", "Peak memory", "Time"], rows)
    print("The targets are met." if is_met else "A target is missed.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
