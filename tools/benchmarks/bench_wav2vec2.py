"""Compares wav2vec 2.0 with `transformers` on PyTorch: the logits and the speed, or with --corpus the results on AN4.

Needs the `bench` extra, and fetches the model once. The exit status is 1 if the results differ, or if ours is not 1.2
times as fast as PyTorch's fastest setting.
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
import soundfile
from timing import best_times, format_ms, print_table

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf import native_ops
from returnn_tf.base.memory import keep_freed_memory
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.pretrained import model_folder
from returnn_tf.recipes import an4

SAMPLE_RATE, TOLERANCE, GOAL = 16_000, 1e-3, 1.2
JOBS = {"1 clip of 3 s": (1, 3), "4 clips of 3 s": (4, 3), "1 clip of 15 s": (1, 15)}
"""Clips of one length, since padding changes the results of `transformers` for a model with group norm."""

Forward = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
"""From clips to the logits of each."""


class Peer:
    """The model in `transformers`."""

    def __init__(self, folder: Path) -> None:
        from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

        self.folder = folder
        self.processor, self.model = Wav2Vec2Processor.from_pretrained(folder), Wav2Vec2ForCTC.from_pretrained(folder)

    def forward(self, model: Any, clips: Sequence[np.ndarray]) -> np.ndarray:
        import torch

        samples = self.processor.feature_extractor(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        with torch.no_grad():
            return model(samples.input_values).logits.numpy()

    def settings(self, with_compiler: bool) -> dict[str, Forward]:
        """As it is loaded, and the ways to make it faster in float32."""
        import torch
        from torch.nn.utils import parametrize
        from torch.utils.mkldnn import MkldnnLinear

        folded = type(self.model).from_pretrained(self.folder)
        parametrize.remove_parametrizations(folded.wav2vec2.encoder.pos_conv_embed.conv, "weight")
        packed = copy.deepcopy(folded)
        for module in list(packed.modules()):
            for name, child in module.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(module, name, MkldnnLinear(child, torch.float32))
        models = {"as loaded": self.model, "oneDNN's packed weights": packed}
        if with_compiler:
            models["compiled"] = torch.compile(folded, dynamic=False, options={"freezing": True})
        return {name: functools.partial(self.forward, model) for name, model in models.items()}


def compare_speed(folder: Path, arguments: argparse.Namespace) -> bool:
    def ours(weights_dtype: str) -> Forward:
        model = returnn_tf.load(folder, weights_dtype=weights_dtype)
        return lambda clips: model.forward(data=clips)

    theirs = {f"PyTorch, {name}": run for name, run in Peer(folder).settings(arguments.compile).items()}
    contenders = {**theirs, "returnn_tf": ours("auto")} | {f"returnn_tf, {each}": ours(each) for each in arguments.also}
    columns, differences, ratios = [], [], []
    for count, seconds in (JOBS[name] for name in arguments.jobs):
        clips = list(np.random.default_rng(0).normal(0, 0.1, [count, seconds * SAMPLE_RATE]).astype(np.float32))
        logits: dict[str, Any] = {}

        def run(name: str, clips: list[np.ndarray] = clips, logits: dict[str, Any] = logits) -> None:
            logits[name] = np.asarray(contenders[name](clips))

        calls = {name: functools.partial(run, name) for name in contenders}
        times = best_times(calls, rounds=arguments.rounds, seconds_per_turn=0)
        best_peer = min(times[name] for name in theirs)
        columns.append([f"{format_ms(time)} ms, {best_peer / time:.2f}x" for time in times.values()])
        ratios.append(best_peer / times["returnn_tf"])
        differences += [np.abs(logits["returnn_tf"] - logits[name]).max() for name in theirs]
    print_table(["", *arguments.jobs], list(zip(contenders, *columns, strict=True)))
    print(f"\ngreatest difference of the logits: {np.max(differences):.1e} (at most {TOLERANCE:.0e})")
    print(f"lowest ratio: {min(ratios):.2f}x (at least {GOAL}x)")
    return bool(np.max(differences) <= TOLERANCE) and min(ratios) >= GOAL


def peer_results(folder: Path, clips: Sequence[np.ndarray], cache: Path | None) -> tuple[list[np.ndarray], list[str]]:
    """The logits and the greedy text of each clip alone."""
    if cache and cache.exists() and len((stored := np.load(cache))["texts"]) >= len(clips):
        return [stored[f"arr_{index}"] for index in range(len(clips))], stored["texts"].tolist()[: len(clips)]
    peer = Peer(folder)
    logits = [peer.forward(peer.model, [clip])[0] for clip in clips]
    texts = [peer.processor.decode(each.argmax(-1)) for each in logits]
    if cache:
        with cache.open("wb") as file:
            np.savez(file, *logits, texts=texts)
    return logits, texts


def greedy_texts(folder: Path, logits: Sequence[np.ndarray]) -> Iterator[str]:
    """As a search makes them, without a second pass through the model."""
    model: Any = rf.load_wav2vec2(folder)
    for each in logits:
        labels, [count] = native_ops.ctc_greedy_decode(each[:, None], [len(each)], model.blank_index)
        yield model.vocab.get_seq_labels(labels[0, :count])


def compare_on_an4(folder: Path, arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as lists:
        utterances = an4.prepare(arguments.corpus, Path(lists))["test"][: arguments.clips]
    clips = [soundfile.read(utterance.file, dtype="float32")[0] for utterance in utterances]
    their_logits, their_texts = peer_results(folder, clips, arguments.cache)
    references, rows, agreements = [utterance.words for utterance in utterances], [], []
    for weights_dtype in ["auto", *arguments.also]:
        logits = returnn_tf.load(folder, weights_dtype=weights_dtype).forward(data=clips)
        difference = np.max([np.abs(ours - theirs).max() for ours, theirs in zip(logits, their_logits, strict=True)])
        guesses = [text.split() for text in greedy_texts(folder, logits)]
        same = sum(words == text.split() for words, text in zip(guesses, their_texts, strict=True))
        error_rate = edit_distances(guesses, references).sum() / sum(map(len, references))
        rows.append([weights_dtype, f"{difference:.1e}", f"{same} of {len(clips)}", f"{error_rate:.2%}"])
        agreements.append(difference <= TOLERANCE and same == len(clips))
    print_table(["weights_dtype", "greatest difference of the logits", "the same greedy text", "word errors"], rows)
    return agreements[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--also", nargs="*", default=["int8"], help="further values of weights_dtype")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    parser.add_argument("--corpus", type=Path, help="a checkout of cmusphinx/an4")
    parser.add_argument("--clips", type=int, help="how many of its test clips; by default all")
    parser.add_argument("--cache", type=Path, help="a file that keeps this model's results in transformers on them")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    return int(not (compare_on_an4 if arguments.corpus else compare_speed)(model_folder(arguments.model), arguments))


if __name__ == "__main__":
    sys.exit(main())
