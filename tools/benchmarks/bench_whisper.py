"""Whisper's speed beside CTranslate2's or, with --compare, its logits and greedy text beside those of `transformers`.

Needs the `bench` extra, and fetches the model once. Both sides encode windows of 30 s, and know the language in the
timings. CTranslate2 gets its features ready-made, while our times include them. The exit status is 1 if we are
slower, or if the results differ.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
import soundfile
from timing import best_times, format_ms, print_table

import returnn_tf
from returnn_tf.base.cpus import num_threads
from returnn_tf.base.memory import keep_freed_memory
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.pretrained import config_of, model_folder
from returnn_tf.pretrained.whisper.windows import best_hypothesis
from returnn_tf.recipes import an4

SAMPLE_RATE, TOLERANCE, BEAM = 16_000, 1e-3, 5
FULL_WINDOW_TOKENS = 80  # about what 30 s of fluent English have
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
DIGITS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]

Search = Callable[[], list[list[int]]]
"""Gives the best tokens of each clip of a job."""


@dataclasses.dataclass(frozen=True)
class Job:
    """With `tokens`, the end token is suppressed and the search stops after so many. So any audio is the same work."""

    clips: Sequence[np.ndarray]
    tokens: int | None = None


def our_search(folder: Path, weights_dtype: str, job: Job) -> Search:
    config = config_of(folder)
    if job.tokens:
        whisper = config["get_model"]()
        suppressed = [*whisper.rules.suppressed, whisper.tokenizer.special.end]
        whisper.rules = dataclasses.replace(whisper.rules, suppressed=suppressed)
        whisper.max_tokens = len(START) + job.tokens
    model = returnn_tf.load(config, weights_dtype=weights_dtype, beam_size=BEAM, whisper_language="en")
    return lambda: [best.labels for best, *_ in model.search(data=job.clips)]


def their_search(model: Any, features: np.ndarray, job: Job, end: int) -> Search:
    import ctranslate2

    options = {"max_length": 2 * job.tokens, "suppress_tokens": [-1, end]} if job.tokens else {}
    inputs = ctranslate2.StorageView.from_array(features), [START] * len(features)
    return lambda: [each.sequences_ids[0] for each in model.generate(*inputs, beam_size=BEAM, **options)]


def compare_speed(folder: Path, arguments: argparse.Namespace, cache: Path) -> bool:
    import ctranslate2
    from transformers import WhisperProcessor

    if not (converted := cache / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(str(folder)).convert(str(converted))
    noise = np.random.default_rng(0).normal(0, 0.1, 30 * SAMPLE_RATE).astype(np.float32)
    jobs = {f"1 window, {FULL_WINDOW_TOKENS} tokens": Job([noise], FULL_WINDOW_TOKENS)}
    if arguments.corpus:
        clips, _ = read_an4(arguments.corpus, "dev", arguments.clips or 4)
        jobs[f"{len(clips)} clips of AN4"] = Job(clips)
    processor, rows, is_met = WhisperProcessor.from_pretrained(folder), [], True
    for weights_dtype in arguments.weights or ["float32", "int8"]:
        compute_type = weights_dtype.replace("auto", "float32")
        peer = ctranslate2.models.Whisper(str(converted), compute_type=compute_type, intra_threads=num_threads())
        for name, job in jobs.items():
            features = processor.feature_extractor(list(job.clips), sampling_rate=SAMPLE_RATE, return_tensors="np")
            searches = {
                "ours": our_search(folder, weights_dtype, job),
                "theirs": their_search(peer, features.input_features.copy(), job, processor.tokenizer.eos_token_id),
            }
            found: dict[str, list[list[int]]] = {}

            def run(side: str, searches: dict[str, Search] = searches, found: dict[str, Any] = found) -> None:
                found[side] = searches[side]()

            calls = {side: functools.partial(run, side) for side in searches}
            ours, theirs = best_times(calls, rounds=arguments.rounds, seconds_per_turn=0).values()
            counts = [sum(map(len, each)) for each in found.values()]
            is_met &= ours <= theirs and (not job.tokens or counts[0] == counts[1])
            times = [format_ms(ours), format_ms(theirs), f"{theirs / ours:.2f}x"]
            rows.append([name, weights_dtype, *times, "{} and {}".format(*counts)])
    print(f"beam {BEAM}, {num_threads()} threads")
    print_table(["", "weights", "returnn_tf, ms", "CTranslate2, ms", "speed", "tokens"], rows)
    return is_met


def read_an4(corpus: Path, part: str, count: int | None) -> tuple[list[np.ndarray], list[an4.Utterance]]:
    with tempfile.TemporaryDirectory() as lists:
        utterances = an4.prepare(corpus, Path(lists))[part][:count]
    return [soundfile.read(utterance.file, dtype="float32")[0] for utterance in utterances], utterances


def peer_results(folder: Path, clips: Sequence[np.ndarray], cache: Path) -> list[Any]:
    """For each clip the greedy `tokens` of `transformers` with the special ones, their `logits`, and the `text`."""
    files = [cache / f"transformers-{index}.npz" for index in range(len(clips))]
    if missing := [(file, clip) for file, clip in zip(files, clips, strict=True) if not file.exists()]:
        import torch
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        processor = WhisperProcessor.from_pretrained(folder)
        model = WhisperForConditionalGeneration.from_pretrained(folder)
        for file, clip in missing:
            with torch.inference_mode():
                encoded = model.model.encoder(**processor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt"))
                tokens = model.generate(encoder_outputs=encoded, return_dict_in_generate=True).sequences[:, :-1]
                logits = model(encoder_outputs=encoded, decoder_input_ids=tokens).logits
            text = processor.decode(tokens[0], skip_special_tokens=True).strip()
            np.savez(file, tokens=tokens[0].numpy(), logits=logits[0].numpy(), text=text)
    return [np.load(file) for file in files]


def as_an4_words(text: str) -> list[str]:
    """Capitals without punctuation, with each digit as a word. Letters that Whisper has joined stay so."""
    return re.findall(r"[A-Z']+", re.sub(r"[0-9]", lambda digit: f" {DIGITS[int(digit[0])]} ", text.upper()))


def logits_and_greedy_tokens(*, model: Any, extern_data: Any) -> None:
    """Both from one pass of the encoder, which takes most of the time."""
    encoder, given = model.encode(extern_data["data"]), extern_data["classes"]
    model.decode(encoder, given)[0].mark_as_output("logits", shape=[*given.dims, model.vocab_dim])
    best_hypothesis(model.search_encoded(encoder))[0].mark_as_default_output()


def compare_results(folder: Path, arguments: argparse.Namespace, cache: Path) -> bool:
    clips, utterances = read_an4(arguments.corpus, "test", arguments.clips)
    theirs, references = peer_results(folder, clips, cache), [utterance.words for utterance in utterances]

    def word_errors(texts: Sequence[str]) -> str:
        return f"{edit_distances([*map(as_an4_words, texts)], references).sum() / sum(map(len, references)):.1%}"

    their_texts = [str(each["text"]) for each in theirs]
    rows, agree = [["transformers", "", "", word_errors(their_texts)]], True
    for weights_dtype in arguments.weights or ["auto"]:
        config = config_of(folder) | {"forward_step": logits_and_greedy_tokens}
        whisper, model = config["get_model"](), returnn_tf.load(config, weights_dtype=weights_dtype)
        found = model.forward(["logits", "output"], data=clips, classes=[each["tokens"] for each in theirs])
        pairs = zip(found, theirs, strict=True)
        difference = np.max([np.abs(ours["logits"] - each["logits"]).max() for ours, each in pairs])
        most = whisper.max_tokens - len(START) - 1  # Of a text that fills the decoder, theirs lacks the last token.
        texts = [whisper.tokenizer.text(each["output"][:most]).strip() for each in found]
        others = [(ours, text) for ours, text in zip(texts, their_texts, strict=True) if ours != text]
        if weights_dtype != "int8":
            agree &= bool(difference <= TOLERANCE and not others)
            for ours, text in others:
                print(f"ours: {ours!r:.100}\ntheirs: {text!r:.100}\n")
        same = f"{len(clips) - len(others)} of {len(clips)}"
        rows.append([f"returnn_tf, {weights_dtype}", f"{difference:.1e}", same, word_errors(texts)])
    print_table(["", "greatest difference of the logits", "the same greedy text", "word errors"], rows)
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai/whisper-base")
    parser.add_argument("--corpus", type=Path, help="a checkout of cmusphinx/an4")
    parser.add_argument("--compare", action="store_true", help="compare the results on its test set, not the speed")
    parser.add_argument("--clips", type=int, help="how many; by default 4 of its dev set, or all of its test set")
    parser.add_argument("--weights", nargs="+", choices=["auto", "float32", "int8"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="a folder that keeps what the peers have made of this model")
    arguments = parser.parse_args()
    if arguments.compare and not arguments.corpus:
        parser.error("--compare needs --corpus")
    warnings.simplefilter("ignore")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        (cache := arguments.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        compare = compare_results if arguments.compare else compare_speed
        return int(not compare(model_folder(arguments.model), arguments, cache))


if __name__ == "__main__":
    sys.exit(main())
