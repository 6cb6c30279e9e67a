"""Read a segment of a recording without decoding what comes before it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import soundfile

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.audio import decoding, ffmpeg
from returnn_tf.datasets.audio.decoder_input import normalized
from returnn_tf.datasets.audio.samples import BLOCK_SAMPLES, Audio, cut_off
from returnn_tf.datasets.corpora.utterance import MAX_OVERSHOOT_SECONDS, outside_of_recording

__all__ = ["Seeker", "cut", "seeker_for"]

Seeker = Callable[[IO[bytes], float, float | None], Iterator[Audio]]
"""Gives the samples of a file from a start to an end in seconds, or with None to the end of the file."""

# A lossy decoder needs some audio before its samples are those that it would give in a run from the start.
_WARM_UP_SECONDS = 0.5
_SHORTEST_SECONDS = 0.001  # that are sure to hold a sample
_LOSSY = "VORBIS", "OPUS"


def seeker_for(file: IO[bytes]) -> Seeker | None:
    """How to jump into this file, or None if that would not be exact. This may go through all its packets once."""
    if normalized(file) is not file:
        return None
    if decoding.is_seekable_by_sndfile(file):
        return _seek_by_sndfile
    return _seek_by_ffmpeg if ffmpeg.is_seekable(file) else None


def cut(blocks: Iterable[Audio], position: float, start: float, end: float | None) -> Iterator[Audio]:
    """The samples from `start` to `end`, of `blocks` that begin at `position`. All three are seconds.

    One block beyond the end is asked for, so that a decoder gets to check the end of a file that ends there.
    """
    has_samples, is_tiny = False, end is not None and end - start < _SHORTEST_SECONDS
    for samples, rate in blocks:
        first = round(position * rate)
        low, high = round(start * rate) - first, len(samples) if end is None else round(end * rate) - first
        if high <= 0 and end is not None:
            break
        if len(part := samples[max(low, 0) : high]):
            has_samples = True
            yield Audio(part, rate)
        position = (first + len(samples)) / rate
    else:
        if (start >= position and not is_tiny) or (end or 0) > position + MAX_OVERSHOOT_SECONDS:
            raise outside_of_recording(start, end, position)
    if not has_samples:
        raise UserError("the segment is shorter than a sample.")


def _seek_by_sndfile(file: IO[bytes], start: float, end: float | None) -> Iterator[Audio]:
    with decoding.sndfile(file) as clip:
        if not clip:
            raise UserError("it has changed since it was opened.")
        rate, seconds = clip.samplerate, clip.frames / clip.samplerate
        if start >= seconds or (end or 0) > seconds + MAX_OVERSHOOT_SECONDS:
            raise outside_of_recording(start, end, seconds)
        warm_up = _WARM_UP_SECONDS if clip.subtype.startswith(_LOSSY) else 0
        first = clip.seek(max(round((start - warm_up) * rate), 0))
        last = clip.frames if end is None else min(round(end * rate), clip.frames)
        yield from cut(_read(clip, last - first), first / rate, start, end)


def _read(clip: soundfile.SoundFile, count: int) -> Iterator[Audio]:
    while count > 0 and len(samples := clip.read(min(BLOCK_SAMPLES // clip.channels, count), dtype="float32")):
        count -= len(samples)
        yield decoding.finite(Audio(samples, clip.samplerate))
    decoding.check_ogg_pages(clip)
    # A lossy file may state a little more than it has.
    if count > 0 and not clip.subtype.startswith(_LOSSY):
        raise cut_off("it ends within the segment")


def _seek_by_ffmpeg(file: IO[bytes], start: float, end: float | None) -> Iterator[Audio]:
    timed = ffmpeg.timed_blocks(file, max(start - _WARM_UP_SECONDS, 0))
    if not (first := next(timed, None)):
        raise outside_of_recording(start, end, None)
    if first[0] > start:  # The index of the file has led too far.
        timed.close()
        yield from cut(decoding.decoded_blocks(file), 0, start, end)
        return
    yield from cut((decoding.finite(block) for _, block in itertools.chain([first], timed)), first[0], start, end)
