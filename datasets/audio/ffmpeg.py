"""What FFmpeg, through PyAV, knows of an audio file: the length that it states, its packets and its samples."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import av
import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.audio import trailers
from returnn_tf.datasets.audio.decoder_input import MPEG_SYNC, DecoderInput
from returnn_tf.datasets.audio.samples import BLOCK_SAMPLES, Audio, cut_off

__all__ = [
    "PLACEHOLDER_BYTES",
    "Probe",
    "UnknownFormat",
    "blocks",
    "is_seekable",
    "probe",
    "rate_and_length",
    "timed_blocks",
]

PLACEHOLDER_BYTES = 0x7E000000
"""Programs that write to a pipe put a size of at least this where the real one belongs."""

# Containers that hold their audio themselves. Playlists and scripts, which name other files or URLs, are left out.
_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,matroska,mov,mp3,nistsphere,ogg,tta,voc,w64,wav,wv"
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "max_probe_packets": "1"}
# FFmpeg replaces a stated length by an estimate if it does not fit the file's size. With these sizes it keeps it.
_ENDLESS, _TRUSTING_SIZES = 2**40, {"mp3": 1, "asf": -1}
# These state a rounded time, which includes the delay of the codec and any gaps in the recording.
_TIMED_CONTAINERS = "asf", "avi", "matroska", "mov"
_MAX_CODEC_DELAY, _ROUNDING_SECONDS = 2112, 0.05
_MPEG_PADDING = b"\xff" * 3
_MPEG_FRAME_SAMPLES, _MPEG_DECODER_DELAY, _MPEG_MAX_FRAME_BYTES = 1152, 529, 3000


class UnknownFormat(UserError):
    """FFmpeg finds no audio in the file."""


class Probe(NamedTuple):
    """The samples for each channel that the header has `stated`, if it does, and that the packets hold.

    `is_joined` tells that the file has tags between its frames, as MP3 files have that were joined with `cat`.
    """

    stated: int | None
    in_packets: int
    is_joined: bool


def rate_and_length(file: IO[bytes]) -> tuple[int, int]:
    """The sample rate and the number of samples, without decoding."""
    with _opened(file) as stream:
        rate, kind = stream.rate, _kind(stream)
    return rate, _stated_length(file, kind) or probe(file).in_packets


def probe(file: IO[bytes]) -> Probe:
    """Go through the packets without decoding them. It is an error if they show that the file is cut off."""
    with _opened(file) as stream:
        kind, is_mpeg, rate = _kind(stream), _is_mpeg(stream), stream.rate
        ticks, last, stray, is_joined, falls_short = 0, b"", None, False, False
        end = 1
        for packet in _packets(stream):
            falls_short |= packet.is_corrupt
            # Where these state no length, FFmpeg takes their last packet for corrupt because it is short.
            if falls_short and kind not in ("wav", "au", "aiff"):
                raise cut_off("it ends within a packet")
            if is_mpeg:
                content = bytes(packet)
                if not _is_mpeg_frame(content):
                    stray = stray or content
                    continue
                if stray and not stray.startswith(trailers.TAGS):
                    raise cut_off(f"there is something else than an MP3 frame before byte {packet.pos:,}")
                last, stray, is_joined = content, None, is_joined or bool(stray)
            ticks += packet.duration or 0
            end = max(end, (packet.pos or 0) + packet.size)
        count, delay = (round(each * stream.time_base * rate) for each in (ticks, stream.start_time or 0))
    if kind != "ogg":  # FFmpeg may skip from one MP4 file into the middle of the next.
        trailers.refuse_joined_file(file, 1 if kind == "mov" else end)
    stated = _stated_length(file, kind)
    if is_mpeg:
        if not delay:  # Unlike LAME, which also states a delay, some encoders count the frame with the length too.
            _require(count + _MPEG_FRAME_SAMPLES, stated)
        elif count - delay + _MPEG_DECODER_DELAY != stated:  # as it is if the encoder has stated no padding
            _require(count - delay, stated)
        if (kind == "mp3" or falls_short) and not stray and not _is_whole_mpeg_frame(last):
            raise cut_off("it ends within an MP3 frame")
    return Probe(stated, count, is_joined)


def blocks(file: IO[bytes]) -> Iterator[Audio]:
    """The samples of the first audio stream. An error follows them if they are fewer than the file states."""
    (stated, in_packets, _), count, end = probe(file), 0.0, 0.0
    # An RF64 file that was written to a pipe states that it is empty.
    with _opened(file, ignore_length="0" if in_packets else "1") as stream:
        is_mpeg, rate = _is_mpeg(stream), stream.rate
        pending: list[Audio] = []
        for frame in _frames(stream):
            piece = Audio(_samples(frame), frame.sample_rate)
            if pending and (_form(pending[0]) != _form(piece) or len(pending) * piece.samples.size > BLOCK_SAMPLES):
                yield _joined(pending)
                pending = []
            pending.append(piece)
            count += frame.samples * rate / frame.sample_rate
            end = (frame.time or 0) + frame.samples / frame.sample_rate
        if pending:
            yield _joined(pending)
        if _kind(stream) in _TIMED_CONTAINERS:
            count = max(count, end * rate) + _MAX_CODEC_DELAY + _ROUNDING_SECONDS * rate
        if not is_mpeg:
            _require(round(count), stated)


def is_seekable(file: IO[bytes]) -> bool:
    """Whether the file has an index, as M4A and WebM have, or is MP3, whose frames FFmpeg counts without decoding."""
    with _opened(file) as stream:
        kind = _kind(stream)
    return kind in ("matroska", "mov") or (kind == "mp3" and not probe(file).is_joined)


def timed_blocks(file: IO[bytes], start: float) -> Generator[tuple[float, Audio], None, None]:
    """The samples from a packet at or before `start` on, each block with the seconds of audio that come before it."""
    with _opened(file) as stream:
        frames = _frames(stream)
        if not (first := next(frames, None)):
            return
        origin = _time_of(first)
        if start:
            stream.container.seek(int((origin + start) / stream.time_base), stream=stream)
        for frame in _frames(stream) if start else itertools.chain([first], frames):
            yield _time_of(frame) - origin, _joined([Audio(_samples(frame), frame.sample_rate)])


def _time_of(frame: av.AudioFrame) -> float:
    if frame.time is None:
        raise UserError("its packets have no times, so a segment cannot be found.", "Convert it to FLAC or WAV.")
    return frame.time


def _require(count: int, stated: int | None) -> None:
    if stated and count < stated:
        raise cut_off(f"it has fewer than the {stated:,} samples that it states")


@contextmanager
def _opened(file: IO[bytes], size: int | None = None, **more_options: str) -> Iterator[Any]:
    """The first audio stream. With `size`, FFmpeg takes the file to be so long."""
    options = _OPTIONS | more_options
    try:
        container = av.open(DecoderInput(file, size), "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise UnknownFormat("this is not a whole audio file of a known format.") from error
    with container:
        streams = container.streams.audio
        if not streams or not streams[0].codec_context or not streams[0].rate:
            raise UnknownFormat("this is not a whole audio file: it holds no audio that can be decoded.")
        try:
            yield streams[0]
        except av.FFmpegError as error:
            raise cut_off(str(error.strerror).lower()) from error


def _stated_length(file: IO[bytes], kind: str) -> int | None:
    if kind == "ogg":
        return None
    try:
        with _opened(file, _TRUSTING_SIZES.get(kind, _ENDLESS), probesize="32", analyzeduration="1") as stream:
            container = stream.container
            # The time of the container is that of its longest stream, which may be a video.
            of_container = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
            seconds = stream.duration * stream.time_base if stream.duration else of_container
            # An estimate from the bit rate mirrors the size that was claimed.
            is_real = not stream.bit_rate or 2 < seconds * stream.bit_rate / 8 < PLACEHOLDER_BYTES
            return round(seconds * stream.rate) if seconds > 0 and is_real else None
    except UnknownFormat:
        return None


def _kind(stream: Any) -> str:
    return stream.container.format.name.partition(",")[0]


def _is_mpeg(stream: Any) -> bool:
    return stream.codec_context.name.startswith(("mp1", "mp2", "mp3")) and _kind(stream) in ("mp3", "wav")


def _is_mpeg_frame(content: bytes) -> bool:
    return content.startswith(MPEG_SYNC) and not content.startswith(_MPEG_PADDING)


def _is_whole_mpeg_frame(content: bytes) -> bool:
    """FFmpeg's decoder makes up what a frame lacks. Its parser tells how long the frame should be."""
    frames = av.CodecContext.create("mp3", "r").parse(content + bytes(_MPEG_MAX_FRAME_BYTES))
    return bool(frames) and frames[0].size <= len(content)


def _packets(stream: Any) -> Iterator[av.Packet]:
    is_wavpack, is_at_stated_end = _kind(stream) == "wv", False
    try:
        for packet in stream.container.demux(stream):
            if packet.size:
                is_at_stated_end = is_wavpack and packet.pts + packet.duration == stream.duration
                yield packet
    except av.InvalidDataError:
        if not is_at_stated_end:  # There, WavPack's reader takes a tag or padding for a damaged block.
            raise


def _frames(stream: Any) -> Iterator[av.AudioFrame]:
    is_mpeg = _is_mpeg(stream)
    # MP3 frames may borrow bits from before the start of a recording, which is no damage.
    stream.codec_context.options = {} if is_mpeg else {"err_detect": "crccheck+explode"}
    for packet in _packets(stream):
        if not is_mpeg or _is_mpeg_frame(bytes(packet)):
            yield from stream.decode(packet)
    yield from stream.decode(None)


def _samples(frame: av.AudioFrame) -> np.ndarray:
    """[samples, channels], in the type of the decoder."""
    try:
        values = frame.to_ndarray()
    except ValueError as error:
        raise UserError(f"samples of the type {frame.format.name!r} are not implemented.") from error
    return values.T if frame.format.is_planar else values.reshape(frame.samples, -1)


def _form(piece: Audio) -> tuple[object, ...]:
    return piece.sample_rate, piece.samples.shape[1], piece.samples.dtype


def _joined(pieces: list[Audio]) -> Audio:
    """In float32, with integers scaled as libsndfile scales them."""
    values = np.concatenate([piece.samples for piece in pieces])
    samples = values.astype(np.float32, "C")
    if values.dtype.kind != "f":
        samples = samples / 2 ** (8 * values.itemsize - 1) - (1 if values.dtype.kind == "u" else 0)
    return Audio(samples[:, 0] if samples.shape[1] == 1 else samples, pieces[0].sample_rate)
