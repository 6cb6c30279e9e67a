"""Transcribe and align any number of recordings of any length, in bounded memory."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from returnn_tf.base.errors import Unavailable, UserError, located
from returnn_tf.decoding.words import refuse_word_keys
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.search_fusion import fusion_keys
from returnn_tf.speech.anchors import Anchors
from returnn_tf.speech.cutting import ClipLengths, Piece, filled, likeliest_pieces, pieces
from returnn_tf.speech.loudness import Loudness
from returnn_tf.speech.networks import NetworkRecognizer
from returnn_tf.speech.recognizer import CutsRecordings, Recognizer, ScoresClips, offered_recognizer
from returnn_tf.speech.recordings import Recording
from returnn_tf.speech.seams import extend_over_seam, in_order, shifted
from returnn_tf.speech.transcript import Transcript, Word

__all__ = ["Transcriber"]

_SECONDS_AT_ONCE, _RECORDINGS_AT_ONCE = 180, 256
_SHORTEST_SECONDS = 0.1  # This holds no word, and may not fill a network's windows.
_SHORT_UTTERANCE_SECONDS = 5
_LEAST_MAX_SECONDS, _MOST_MAX_SECONDS = 1, 600

_Cut = Callable[[Iterable[np.ndarray]], Iterator[Piece]]


@dataclasses.dataclass
class _Job:
    """What is known of one recording so far."""

    recording: Recording
    words: list[Word] = dataclasses.field(default_factory=list)
    heard_until: float = 0.0
    language: str | None = None
    gaps: int = 0  # between the words within each piece
    spaces: int = 0  # in the pieces' texts
    whole: Transcript | None = None  # if the recognizer has given all of it at once
    error: UserError | None = None

    @contextmanager
    def failure_kept(self) -> Iterator[None]:
        """What the model lacks would fail all recordings alike, and so is raised."""
        try:
            with located(self.recording.where):
                yield
        except Unavailable as error:
            error.where.remove(self.recording.where)
            raise
        except UserError as error:
            self.error = self.error or error

    def add(self, piece: Piece, heard: Transcript) -> None:
        extend_over_seam(self.words, shifted(heard.words, piece.start), piece.start, self.heard_until)
        self.heard_until = piece.end
        if heard.words:
            self.language = self.language or heard.language
            self.gaps, self.spaces = self.gaps + len(heard.words) - 1, self.spaces + heard.text.count(" ")

    def result(self, separator: str) -> Transcript | UserError:
        """A model of several languages writes some of them without spaces, which its pieces have then shown."""
        separator = "" if 2 * self.spaces < self.gaps else separator
        found = self.whole or Transcript(separator.join(word.text for word in self.words), self.words, self.language)
        return self.error or dataclasses.replace(found, words=in_order(found.words))


class Transcriber:
    """For each recording, in order, its methods give a transcript, or the error that this one recording has caused."""

    def __init__(self, recognizer: Recognizer, max_seconds: float | None = None) -> None:
        self._recognizer, self._rate = recognizer, recognizer.sample_rate
        self._lengths = ClipLengths(recognizer.usual_seconds, recognizer.max_seconds)
        self._leaves_cutting = isinstance(recognizer, CutsRecordings) and max_seconds is None
        if max_seconds is not None:
            most = recognizer.max_seconds if isinstance(recognizer, CutsRecordings) else _MOST_MAX_SECONDS
            if not _LEAST_MAX_SECONDS <= max_seconds <= most:
                message = f"expected from {_LEAST_MAX_SECONDS} to {most:g} seconds, got {max_seconds:g}."
                raise UserError(message, where="config key 'transcribe_max_seconds'")
            self._lengths = ClipLengths(max_seconds / 2, max_seconds)

    @staticmethod
    def of(runtime: ModelRuntime) -> Transcriber:
        """That of a loaded model."""
        settings = runtime.config.settings
        if recognizer := offered_recognizer(runtime):
            refuse_word_keys(settings)
            for key in [*fusion_keys(settings), *(["transcribe_audio"] if settings.transcribe_audio else [])]:
                raise UserError("it is not implemented for this model.", where=f"config key {key!r}")
        return Transcriber(recognizer or NetworkRecognizer(runtime), settings.transcribe_max_seconds)

    def transcribe(self, recordings: Iterable[Recording]) -> Iterator[Transcript | UserError]:
        """Short recordings and the pieces of long ones share batches."""
        return self._transcribe(recordings, self._best_pieces)

    def align(self, recordings: Iterable[Recording]) -> Iterator[Transcript | UserError]:
        """The times of the words of each recording's `text`."""
        for recording in recordings:
            job = _Job(recording)
            with job.failure_kept():
                job.words = self._aligned(recording)
            yield job.result(self._recognizer.word_separator)

    def _transcribe(self, recordings: Iterable[Recording], cut: _Cut) -> Iterator[Transcript | UserError]:
        jobs: collections.deque[_Job] = collections.deque()
        waiting: list[tuple[_Job, Piece | np.ndarray]] = []
        seconds = 0.0
        for recording in recordings:
            jobs.append(job := _Job(recording))
            for clip in self._clips(job, cut):
                waiting.append((job, clip))
                seconds += len(_samples(clip)) / self._rate
                if seconds >= _SECONDS_AT_ONCE:
                    self._recognize(waiting)
                    waiting, seconds = [], 0.0
            if len(jobs) >= _RECORDINGS_AT_ONCE:
                self._recognize(waiting)
                waiting, seconds = [], 0.0
            while jobs and not (waiting and jobs[0] is waiting[0][0]):
                yield jobs.popleft().result(self._recognizer.word_separator)
        self._recognize(waiting)
        yield from (job.result(self._recognizer.word_separator) for job in jobs)

    def _start(self, recording: Recording) -> tuple[np.ndarray, Iterator[np.ndarray] | None]:
        """All samples of a recording that is short enough for one clip. Otherwise the first, and all blocks."""
        blocks, size = recording.blocks(self._rate), int(self._lengths.longest * self._rate)
        first = filled(np.zeros(0, np.float32), blocks, size + 1)
        return first, itertools.chain([first], blocks) if len(first) > size else None

    def _clips(self, job: _Job, cut: _Cut) -> Iterator[Piece | np.ndarray]:
        """The recording's samples if it is one clip, or else its pieces."""
        with job.failure_kept():
            first, blocks = self._start(job.recording)
            if blocks is None:
                yield from [first] if self._may_hold_words(first) else []
            elif self._leaves_cutting and isinstance(self._recognizer, CutsRecordings):
                job.whole = self._recognizer.recognize_recording(blocks)
            else:
                for piece in cut(blocks):
                    if job.error:
                        return
                    yield from [piece] if self._may_hold_words(piece.samples) else []

    def _best_pieces(self, blocks: Iterable[np.ndarray]) -> Iterator[Piece]:
        recognizer, is_picky = self._recognizer, self._lengths.usual <= _SHORT_UTTERANCE_SECONDS
        if is_picky and isinstance(recognizer, ScoresClips) and (score := recognizer.scorer()):
            return likeliest_pieces(blocks, self._rate, self._lengths, score)
        return pieces(blocks, self._rate, self._lengths)

    def _may_hold_words(self, samples: np.ndarray) -> bool:
        """A model that has never heard mere silence or even noise invents words for it."""
        return len(samples) >= _SHORTEST_SECONDS * self._rate and not Loudness(samples, self._rate).is_empty

    def _recognize(self, clips: Sequence[tuple[_Job, Piece | np.ndarray]]) -> None:
        if not (clips := [(job, clip) for job, clip in clips if not job.error]):
            return
        try:
            transcripts = self._recognizer.recognize([_samples(clip) for _, clip in clips])
        except UserError as error:
            if len(clips) == 1 or isinstance(error, Unavailable):
                with clips[0][0].failure_kept():
                    raise
                return
            for each in clips:  # to find the one that is to blame
                self._recognize([each])
            return
        for (job, clip), transcript in zip(clips, transcripts, strict=True):
            if isinstance(clip, Piece):
                job.add(clip, transcript)
            else:
                job.whole = transcript

    def _aligned(self, recording: Recording) -> list[Word]:
        words = (recording.text or "").split()  # Words that a no-break space parts are spoken apart too.
        words = words if self._recognizer.word_separator else list("".join(words))
        first, blocks = self._start(recording)
        if not words:
            return []
        if len(first) < _SHORTEST_SECONDS * self._rate:
            raise UserError(f"{len(first) / self._rate:.2f} s of audio are too short for a word.")
        if blocks is None:
            return self._recognizer.align(first, " ".join(words)).words
        # The first pass tells which words belong to which piece.
        (heard,) = self._transcribe([recording], lambda blocks: pieces(blocks, self._rate, self._lengths))
        if isinstance(heard, UserError):
            raise heard
        if not heard.words:
            raise UserError("the model hears no word in it, and so cannot tell where its text is spoken.")
        anchors = Anchors(words, heard.words)
        cuts = pieces(blocks, self._rate, self._lengths, anchors.is_between_confirmed_words)
        return list(_aligned_in_pieces(self._recognizer.align, words, anchors.times, cuts))


def _aligned_in_pieces(
    align: Callable[[np.ndarray, str], Transcript], words: Sequence[str], times: np.ndarray, cuts: Iterable[Piece]
) -> Iterator[Word]:
    """Each piece is aligned with the words whose rough `times` are in it, and gives those before its cut."""
    done = 0
    for piece, following in itertools.pairwise(itertools.chain(cuts, [None])):
        assert piece
        handover = (piece.end + following.start) / 2 if following else np.inf
        first, stop, last = np.searchsorted(times, [piece.start, handover, max(piece.end, handover)]).tolist()
        if stop > done:
            first = min(first, done)
            with located(f"from {piece.start:.2f} s to {piece.end:.2f} s"):
                found = align(piece.samples, " ".join(words[first:last])).words
            yield from shifted(found[done - first : stop - first], piece.start)
            done = stop
    if done < len(words):
        raise UserError("it is silent, so its text is not spoken in it.")


def _samples(clip: Piece | np.ndarray) -> np.ndarray:
    return clip.samples if isinstance(clip, Piece) else clip
