"""The commands `transcribe` and `align`. All that can be refused is refused before the model is loaded."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TextIO

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import has_extension, read_text
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import claimed, refuse_if_input, write_text
from returnn_tf.base.process import redirected_descriptor
from returnn_tf.cli.audio_progress import AudioProgress
from returnn_tf.cli.loading import load_config
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import Utterance, is_corpus, read_corpus
from returnn_tf.datasets.files.lists import examples
from returnn_tf.speech.formats import FORMATS, Entry, Format
from returnn_tf.speech.recordings import Recording

__all__ = ["transcribe_or_align"]

_COMMAND_LINE = "the command line"
_SOME_HAVE_FAILED = 2


def transcribe_or_align(arguments: argparse.Namespace) -> int:
    """Run either command, and return its exit status."""
    is_aligning, stdout = arguments.command == "align", sys.stdout
    name = arguments.format or _format_of(arguments.output) or ("ctm" if is_aligning else "txt")
    reader, failures = UtteranceReader(arguments.allow_commands), list[str]()
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.callback(reader.close)
        # From here on, reading a corpus or a transcript is refused if that would be replaced.
        stack.enter_context(claimed(arguments.output, overwrite=arguments.overwrite, inputs=arguments.model))
        utterances = _known_utterances(arguments) if is_aligning else _utterances(arguments.inputs, needs_text=False)
        reader.check(utterances)
        output = _Output(arguments, name, utterances, stdout)
        with redirected_descriptor(1, 2):
            config = load_config([arguments.model], {"task": "search"} | arguments.overrides)
        from returnn_tf.api.loading import load
        from returnn_tf.api.model import transcriber_of
        from returnn_tf.engine.devices import select_device

        select_device(config)
        transcriber = stack.enter_context(transcriber_of(load(config)))
        progress = stack.enter_context(AudioProgress(arguments.command, utterances, reader))
        recordings = (
            dataclasses.replace(Recording.of_utterance(each, reader), read=progress.reading(index))
            for index, each in enumerate(utterances)
        )

        def entries() -> Iterator[Entry]:
            results = transcriber.align(recordings) if is_aligning else transcriber.transcribe(recordings)
            for index, (utterance, result) in enumerate(zip(utterances, results, strict=True)):
                if isinstance(result, UserError):
                    log.error("%s", result)
                    failures.append(utterance.tag)
                yield Entry(utterance, None if isinstance(result, UserError) else result, progress.seconds[index])

        output.write(entries(), progress)
        if failures and len(utterances) > 1:
            log.error("%d of %d have failed: %s.", len(failures), len(utterances), examples(failures))
    return _SOME_HAVE_FAILED if failures else 0


class _Output:
    """Where the results go: to stdout, to one file, or to a file for each recording."""

    def __init__(
        self, arguments: argparse.Namespace, name: str, utterances: Sequence[Utterance], stdout: TextIO
    ) -> None:
        self._format: Format = FORMATS[name]
        self._arguments, self._stdout = arguments, stdout
        count = len({(_source(each), each.ctm_name) for each in utterances})
        if self._format.is_for_one_recording and count > 1 and not arguments.output_dir:
            message = f"the format {name} holds one recording, but there are {count}."
            raise UserError(message, "Add --output-dir DIR, to write a file for each.", _COMMAND_LINE)
        if name == "ctm" or arguments.output_dir:
            _refuse_equal_names(utterances)
        if name in ("kaldi", "json") and not arguments.output_dir:
            _refuse_equal_ids(utterances)
        self._paths = _paths(utterances, arguments.output_dir, self._format) if arguments.output_dir else []
        inputs = [arguments.model, *(path for each in utterances for path in (each.file, each.manifest))]
        if arguments.command == "align":
            inputs += [arguments.text_file, *(os.path.splitext(each.file)[0] + ".txt" for each in utterances)]
        by_place = {os.path.realpath(path): path for path in set(inputs) if path and "\0" not in path}
        for path in dict.fromkeys(filter(None, [arguments.output, *self._paths])):
            refuse_if_input(path, by_place.get(os.path.realpath(path)))
        if arguments.output and not (arguments.format or _format_of(arguments.output)):
            _refuse_unknown_extension(arguments.output)
        for path in dict.fromkeys(self._paths):  # A claim holds a descriptor, so they are not all kept.
            with claimed(path, overwrite=arguments.overwrite):
                pass

    def write(self, entries: Iterable[Entry], progress: AudioProgress) -> None:
        if self._paths:
            self._write_each(entries)
        elif self._arguments.output:
            if self._write_file(self._arguments.output, list(entries)):
                log.log(RESULT, "wrote %s.", self._arguments.output)
        else:
            if isinstance(self._stdout, io.TextIOWrapper) and self._stdout.encoding.lower() != "utf-8":
                self._stdout.reconfigure(encoding="utf-8")  # like the files, whatever the locale
            for text in self._format.write(entries):
                with progress.making_way(self._stdout):
                    print(_printable(text), end="", file=self._stdout, flush=True)

    def _write_each(self, entries: Iterable[Entry]) -> None:
        """A file is written as soon as its recording is done."""
        missing, count = collections.Counter(self._paths), 0
        waiting: dict[Path, list[Entry]] = collections.defaultdict(list)
        for path, entry in zip(self._paths, entries, strict=True):
            waiting[path].append(entry)
            missing[path] -= 1
            if not missing[path]:
                with claimed(path, overwrite=self._arguments.overwrite):
                    count += self._write_file(path, waiting.pop(path))
        log.log(RESULT, "wrote %d of %d files to %s.", count, len(missing), self._arguments.output_dir)

    def _write_file(self, path: str | Path, entries: Sequence[Entry]) -> bool:
        """If all have failed, an older file stays."""
        if has_results := any(entry.transcript for entry in entries):
            write_text(path, _printable("".join(self._format.write(entries))))
        return has_results


def _format_of(path: str | None) -> str | None:
    extensions = {name: each.extension.lower() for name, each in FORMATS.items()}
    return next((name for name, end in extensions.items() if path and has_extension(path, end, f"{end}.gz")), None)


def _refuse_unknown_extension(path: str) -> None:
    """A name such as talk.vtt asks for a format, and must not get another."""
    if extension := Path(path.removesuffix(".gz")).suffix:
        hint = f"End it with one of {', '.join(each.extension for each in FORMATS.values())}, or add --format."
        raise UserError(f"no format has the extension {extension!r}.", hint, f"file {path!r}")


def _utterances(paths: Sequence[str], *, needs_text: bool) -> list[Utterance]:
    """A path that does not exist is an error at once."""
    utterances = []
    for path in paths:
        utterances += read_corpus(path, needs_text=needs_text) if is_corpus(path) else [Utterance(path, None, path)]
    return utterances


def _known_utterances(arguments: argparse.Namespace) -> list[Utterance]:
    """The text of an audio file is that of the command line, or else that of X.txt beside X.wav."""
    if arguments.text is None and arguments.text_file is None:
        utterances = _utterances(arguments.inputs, needs_text=True)
        return [each if each.text is not None else each._replace(text=_text_beside(each.file)) for each in utterances]
    if len(arguments.inputs) > 1 or is_corpus(path := arguments.inputs[0]):
        hint = "For several, put the text of each X.wav into X.txt, or give a corpus."
        raise UserError("--text and --text-file go with one audio file.", hint, _COMMAND_LINE)
    return [Utterance(path, _transcript(arguments.text_file) if arguments.text is None else arguments.text, path)]


def _text_beside(audio: str) -> str:
    if not (path := Path(audio).with_suffix(".txt")).is_file():
        raise UserError(
            f"it has no transcript {path.name!r} beside it.", "Add --text or --text-file.", f"file {audio!r}"
        )
    return _transcript(str(path))


def _transcript(path: str) -> str:
    with located(f"file {path!r}"):
        if "\0" in (text := read_text(path)):
            raise UserError("this is not text: it holds null characters.", "Save it as UTF-8.")
    return text


def _source(utterance: Utterance) -> tuple[str, int]:
    return utterance.file, utterance.position


def _refuse_equal_names(utterances: Iterable[Utterance]) -> None:
    sources: dict[tuple[str, str], Utterance] = {}
    for each in utterances:
        if _source(first := sources.setdefault(each.ctm_name, each)) != _source(each):
            message = f"{first.file!r} and {each.file!r} would both be named {each.ctm_name[0]!r} in the output."
            raise UserError(message, "Give the folder that holds them, or take them one at a time.", _COMMAND_LINE)


def _refuse_equal_ids(utterances: Iterable[Utterance]) -> None:
    """Ids are unique only within a corpus."""
    owners: dict[str, Utterance] = {}
    for each in utterances:
        first = owners.setdefault(each.tag, each)
        if (_source(first), first.start) != (_source(each), each.start):
            message = f"{first.file!r} and {each.file!r} would both have the id {each.tag!r} in the output."
            raise UserError(message, "Give the folder that holds them, or take them one at a time.", _COMMAND_LINE)


def _paths(utterances: Sequence[Utterance], folder: str, format: Format) -> list[Path]:
    """The file of each utterance's recording and, if that has several, channel. No name leads out of `folder`."""
    names = [each.ctm_name for each in utterances]
    num_channels = collections.Counter(name for name, _ in set(names))
    owners: dict[Path, tuple[str, str]] = {}
    paths = []
    for name, channel in names:
        stem = f"{name}-{channel}" if num_channels[name] > 1 else name
        parts = [part for part in stem.replace("\0", "_").split(os.sep) if part not in ("", ".", "..")]
        paths.append(path := Path(folder, os.path.join(*parts or ["_"]) + format.extension))
        if (owner := owners.setdefault(path, (name, channel))) != (name, channel):
            raise UserError(f"the recordings {owner[0]!r} and {name!r} would both be written to {str(path)!r}.")
    return paths


def _printable(text: str) -> str:
    """The name of a file may have bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
