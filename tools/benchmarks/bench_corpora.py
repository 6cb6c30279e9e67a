"""Times the listing of a large corpus in each format, and `returnn-tf score` on a large test set.

Each measurement has a fresh process, and counts its CPU time and the growth of its peak memory after the imports.
The yardstick of a format calls `json.loads` or `str.split` on each line, and keeps nothing. That of scoring
is jiwer's word and character error rates and sacrebleu's BLEU, without intervals or a report.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jiwer
import sacrebleu
from timing import print_table

from returnn_tf.cli.tools import score
from returnn_tf.datasets.corpora import read_corpus

FORMATS = "kaldi", "nemo", "lhotse", "common_voice"
SEGMENTS_PER_RECORDING = 20

_RANDOM = random.Random(0)
_WORDS = ["".join(_RANDOM.choices("etaoinshrdlu", k=_RANDOM.randint(2, 8))) for _ in range(5000)]
TEXTS = [" ".join(_RANDOM.choices(_WORDS, k=_RANDOM.randint(5, 25))) for _ in range(5003)]


def write_corpus(format: str, folder: Path, size: int) -> Path:
    """Utterances of 15 words on average, in recordings that do not exist."""

    def write(name: str, line: str, header: str = "", step: int = 1) -> Path:
        with (folder / name).open("w") as file:
            file.write(header)
            for index in range(0, size, step):
                recording, start = divmod(index, SEGMENTS_PER_RECORDING)
                fields = {"id": index, "rec": recording, "start": 5 * start, "end": 5 * start + 4}
                file.write(line % {"text": TEXTS[index % len(TEXTS)], **fields} + "\n")
        return folder / name

    audio = "/corpus/audio/rec%(rec)07d.flac"
    if format == "kaldi":
        write("wav.scp", f"rec%(rec)07d {audio}", step=SEGMENTS_PER_RECORDING)
        write("segments", "utt%(id)08d rec%(rec)07d %(start)d.25 %(end)d.75")
        write("utt2spk", "utt%(id)08d speaker%(rec)07d")
        write("text", "utt%(id)08d %(text)s")
        return folder
    if format == "nemo":
        entry = f'{{"audio_filepath": "{audio}", "offset": %(start)d.25, "duration": 4.5, "text": "%(text)s"}}'
        return write("manifest.json", entry)
    if format == "lhotse":
        span = '"id": "utt%(id)08d", "duration": 4.5, "channel": 0'
        supervision = f'{{{span}, "start": 0, "text": "%(text)s", "speaker": "speaker%(rec)07d"}}'
        source = f'{{"type": "file", "channels": [0], "source": "{audio}"}}'
        recording = f'{{"id": "rec%(rec)07d", "sources": [{source}], "sampling_rate": 16000, "duration": 100.0}}'
        parts = f'"start": %(start)d.25, "supervisions": [{supervision}], "recording": {recording}'
        return write("cuts.jsonl", f'{{{span}, {parts}, "type": "MonoCut"}}')
    return write("train.tsv", "speaker%(rec)07d\tclip%(id)08d.mp3\t%(text)s", "client_id\tpath\tsentence\n")


def parse_lines(path: Path) -> None:
    parse = json.loads if ".json" in path.name else str.split
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open() as lines:
            for line in lines:
                parse(line)


def write_test_set(folder: Path, size: int) -> list[Path]:
    """References, and hypotheses with about a tenth of the words wrong."""
    references = [TEXTS[index % len(TEXTS)] for index in range(size)]
    hypotheses = [
        " ".join(_RANDOM.choice(_WORDS) if _RANDOM.random() < 0.1 else word for word in text.split())
        for text in references
    ]
    for name, texts in ("refs", references), ("hyps", hypotheses):
        (folder / name).write_text("".join(f"utt{index} {text}\n" for index, text in enumerate(texts)))
    return [folder / "refs", folder / "hyps"]


def score_by_command(files: list[Path]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert score.main(["--refs", str(files[0]), "--hyps", str(files[1])]) == 0


def score_by_libraries(files: list[Path]) -> None:
    references, hypotheses = ([line.partition(" ")[2] for line in file.read_text().splitlines()] for file in files)
    jiwer.wer(references, hypotheses)
    jiwer.cer(references, hypotheses)
    sacrebleu.corpus_bleu(hypotheses, [references])


def _measure(run: Callable[[object], object], argument: object) -> tuple[float, float]:
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _kept = run(argument)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def figures(ours: Callable, yardstick: Callable, argument: object) -> list[str]:
    results = []
    for run in ours, yardstick:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results.append(pool.submit(_measure, run, argument).result())
    (seconds, megabytes), (other_seconds, _) = results
    return [f"{seconds:.1f}", f"{megabytes:,.0f}", f"{other_seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=1_000_000, help="of a corpus; the test set has a hundredth")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    rows, size = [], arguments.utterances
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = write_corpus(format, Path(folder), size)
            rows.append([f"List {size:,}: {format}", *figures(read_corpus, parse_lines, path)])
    with tempfile.TemporaryDirectory() as folder:
        files = write_test_set(Path(folder), size // 100)
        rows.append([f"Score {size // 100:,}", *figures(score_by_command, score_by_libraries, files)])
    print_table(["Utterances", "CPU s", "MB", "Yardstick, CPU s"], rows)


if __name__ == "__main__":
    main()
