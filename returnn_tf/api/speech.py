"""The arguments and results of `Model.transcribe` and `Model.align`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import is_corpus, read_corpus
from returnn_tf.datasets.corpora.manifests import refuse_duplicates
from returnn_tf.speech.recordings import Recording, recording_of
from returnn_tf.speech.transcript import Transcript

__all__ = ["corpus", "listed", "recordings_of", "shaped_like", "with_texts"]

_Result = Transcript | UserError


def recordings_of(audio: Any, sample_rate: int | None) -> list[Recording]:
    """One for each item of a list, or else one."""
    if not _is_list(audio):
        return [recording_of(audio, sample_rate, "the audio")]
    return [recording_of(item, sample_rate, f"audio {index}") for index, item in enumerate(audio)]


def with_texts(recordings: Sequence[Recording], audio: Any, text: Any) -> list[Recording]:
    """The `recordings` of `audio`, each with its text."""
    texts = text if _is_list(audio) else [text]
    if not _is_list(texts) or len(texts) != len(recordings) or not all(isinstance(each, str) for each in texts):
        expected = f"a list of {len(recordings)} strings" if _is_list(audio) else "a string"
        raise UserError(f"expected {expected} as the text, got {text!r:.60}.")
    return [dataclasses.replace(each, text=own) for each, own in zip(recordings, texts, strict=True)]


@contextmanager
def corpus(path: PathLike, allow_commands: bool, *, needs_text: bool) -> Iterator[dict[str, Recording]]:
    """Its utterances by their ids."""
    if not is_corpus(path):
        raise UserError(f"{str(path)!r} is no folder or corpus.", "For one audio file, use `transcribe` or `align`.")
    utterances = read_corpus(path, needs_text=needs_text)
    refuse_duplicates(utterances)
    with closing(UtteranceReader(allow_commands is True, option="allow_commands=True")) as reader:
        reader.check(utterances)
        yield {each.tag: Recording.of_utterance(each, reader) for each in utterances}


def listed(results: Iterable[_Result], return_errors: bool) -> list[_Result]:
    """Without `return_errors`, the first error is raised as soon as it comes."""
    found = []
    for result in results:
        if isinstance(result, UserError) and not return_errors:
            raise result
        found.append(result)
    return found


def shaped_like(audio: Any, results: Iterable[_Result], return_errors: bool) -> Any:
    """A list for a list, and else the one result."""
    found = listed(results, return_errors)
    return found if _is_list(audio) else found[0]


def _is_list(given: Any) -> bool:
    return isinstance(given, list | tuple)
