"""Decode audio files whole, and refuse those that are cut off or damaged.

libsndfile decodes what it can: it is the faster one, and RETURNN's. FFmpeg decodes the other formats and the files
whose length libsndfile misjudges. It also tells what length a header states, where libsndfile would just read less.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
import soundfile

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.audio import ffmpeg, ogg, trailers
from returnn_tf.datasets.audio.decoder_input import DecoderInput, normalized
from returnn_tf.datasets.audio.samples import BLOCK_SAMPLES, Audio, converted, cut_off

__all__ = [
    "Header",
    "check_ogg_pages",
    "decode",
    "decoded_blocks",
    "finite",
    "is_seekable_by_sndfile",
    "is_whole_by_header",
    "read_header",
    "refuse_unread_audio",
    "sndfile",
    "sound_errors",
]

_UNKNOWN_FRAMES = 2**62
_MPEG_DELAY_AND_PADDING = 4096  # at most, in samples
_OPUS_MAX_PACKET_SECONDS = 0.12
_FLAC_READ_AHEAD = 9000  # bytes: libFLAC has a buffer of 8 KiB
_STATES_SIZE_OF_SAMPLES = "WAV", "WAVEX", "RF64", "AIFF", "AU", "CAF"
# Lines of the log that libsndfile keeps of a header.
_WAV_DATA_SIZE = re.compile(r"^data : (\d+)(?: \(should be (\d+)\))?\n", re.MULTILINE)
_OGG_BAD_PAGE = re.compile("Junk after the last page|Corrupted bitstream|reports a hole")


class Header(NamedTuple):
    sample_rate: int
    seconds: float


def decode(file: bytes | IO[bytes], sample_rate: int | None = None, *, mono: bool = False) -> Audio:
    """The float32 samples of a file, resampled to `sample_rate` if that is given, and with `mono` mixed down."""
    return converted(decoded_blocks(io.BytesIO(file) if isinstance(file, bytes) else file), sample_rate, mono=mono)


def decoded_blocks(file: IO[bytes]) -> Iterator[Audio]:
    """The samples piece by piece. The error for a file that is cut off may come after the last."""
    return map(finite, _blocks(normalized(file)))


def read_header(file: IO[bytes]) -> Header:
    """The rate and length without decoding, and so without a check that the file is whole."""
    file = normalized(file)
    with sndfile(file) as clip:
        if clip and _has_length(clip) and not _is_mpeg(clip):
            return Header(clip.samplerate, clip.frames / clip.samplerate)
    rate, length = ffmpeg.rate_and_length(file)
    return Header(rate, length / rate)


def is_seekable_by_sndfile(file: IO[bytes]) -> bool:
    """Whether libsndfile knows the length of the file, and can jump to any sample. A cut file may be an error."""
    file.seek(0)
    if file.read(len(ogg.MAGIC)) == ogg.MAGIC and ogg.links(file) != [(0, file.seek(0, io.SEEK_END))]:
        return False
    with sndfile(file) as clip:
        if not clip or _is_mpeg(clip):  # After a jump, its decoder of MP3 prints complaints.
            return False
        return bool(soundfile.SoundFile.seekable(clip) and _samples_to_expect(clip, file))


@contextmanager
def sound_errors() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise UserError(f"this is not a whole audio file: {error.error_string.rstrip('.')}.") from error


def _blocks(file: IO[bytes]) -> Iterator[Audio]:
    file.seek(0)
    if file.read(len(ogg.MAGIC)) != ogg.MAGIC:
        yield from _blocks_of_stream(file)
        return
    for start, end in ogg.links(file):
        file.seek(start)
        yield from _blocks_of_stream(io.BytesIO(file.read(end - start)))


def _blocks_of_stream(file: IO[bytes]) -> Iterator[Audio]:
    with sndfile(file) as clip:
        if clip:
            position = file.tell()  # libsndfile goes on from here, after FFmpeg has had a look
            expected = _samples_to_expect(clip, file)
            file.seek(position)
            if expected:
                yield from _read(clip, expected)
                refuse_unread_audio(clip, file)
                return
    yield from ffmpeg.blocks(file)


class _Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Else soundfile seeks after each read, which takes time and restarts the decoder of MP3."""
        return False


@contextmanager
def sndfile(file: IO[bytes]) -> Iterator[soundfile.SoundFile | None]:
    """None if libsndfile cannot open the file."""
    try:
        clip = _Sequential(DecoderInput(file))
    except soundfile.LibsndfileError:
        yield None
        return
    with clip, sound_errors():
        yield clip


def _samples_to_expect(clip: soundfile.SoundFile, file: IO[bytes]) -> int | None:
    """How many libsndfile must give at least, or None if it would not read them all. A cut file is an error."""
    is_whole = is_whole_by_header(clip)
    if _is_mpeg(clip):
        return _mpeg_samples_to_expect(clip, ffmpeg.probe(file))
    if not _has_length(clip):
        return None
    if clip.subtype == "OPUS":  # Without the flag of the end, the last page may count a packet longer than it is.
        return max(clip.frames - round(_OPUS_MAX_PACKET_SECONDS * clip.samplerate), 1)
    if not is_whole:  # libsndfile may have derived the length from the size of the file.
        with suppress(ffmpeg.UnknownFormat):
            return max(clip.frames, ffmpeg.probe(file).stated or 0)
    return clip.frames


def is_whole_by_header(clip: soundfile.SoundFile) -> bool:
    """Whether `clip.frames` is surely what the file was written with. It is an error if libsndfile saw less."""
    check_ogg_pages(clip)
    size = _WAV_DATA_SIZE.search(clip.extra_info) if clip.format in ("WAV", "WAVEX") else None
    if size and size[2] and int(size[2]) < int(size[1]) < ffmpeg.PLACEHOLDER_BYTES:
        raise cut_off(f"it has {int(size[2]):,} of the {int(size[1]):,} bytes of samples that it states")
    return _has_length(clip) and bool(size or clip.format in ("FLAC", "OGG"))


def refuse_unread_audio(clip: soundfile.SoundFile, file: IO[bytes]) -> None:
    """Call this when libsndfile has read its last sample, so that `file` stands behind that."""
    end = file.tell()
    if clip.format == "FLAC":
        trailers.refuse_joined_file(file, max(end - _FLAC_READ_AHEAD, 1))
    elif clip.format != "OGG" and file.read(1):
        trailers.refuse_joined_file(file, end)
        if clip.format in _STATES_SIZE_OF_SAMPLES and not _is_mpeg(clip):
            trailers.refuse_unstated_samples(file, end)


def check_ogg_pages(clip: soundfile.SoundFile) -> None:
    """Of those that libsndfile has read so far."""
    if clip.format == "OGG" and _OGG_BAD_PAGE.search(clip.extra_info):
        raise cut_off("one of its Ogg pages is missing or fails its checksum")


def _mpeg_samples_to_expect(clip: soundfile.SoundFile, probe: ffmpeg.Probe) -> int | None:
    """libsndfile stops at `clip.frames`: what the first frame states, or else a guess from that frame's size."""
    trimmed = _MPEG_DELAY_AND_PADDING if probe.stated and clip.format == "MP3" else 0
    expected = max(probe.in_packets - trimmed, 1)
    return expected if clip.frames >= expected and not probe.is_joined else None


def _is_mpeg(clip: soundfile.SoundFile) -> bool:
    return clip.subtype.startswith("MPEG")


def _has_length(clip: soundfile.SoundFile) -> bool:
    """A file that was written to a pipe may state 0. FFmpeg would misread the bytes of a big-endian WAV file."""
    return 0 < clip.frames < _UNKNOWN_FRAMES or clip.endian == "BIG"


def _read(clip: soundfile.SoundFile, expected: int) -> Iterator[Audio]:
    count = 0
    while count < clip.frames:
        samples = clip.read(min(BLOCK_SAMPLES // clip.channels, clip.frames - count), dtype="float32")
        if not len(samples):
            break
        count += len(samples)
        yield Audio(samples, clip.samplerate)
    check_ogg_pages(clip)
    if count < expected:
        raise cut_off(f"it has {count:,} of {expected:,} samples")


def finite(block: Audio) -> Audio:
    if not np.isfinite(block.samples).all():
        raise UserError("some of its samples are NaN or infinite.")
    return block
