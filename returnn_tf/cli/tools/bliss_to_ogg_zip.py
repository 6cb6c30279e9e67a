"""Cut the segments of a Bliss corpus out of their recordings, into a zip file for OggZipDataset."""

from __future__ import annotations

import argparse
import functools
import glob
import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import atomic_path, claimed
from returnn_tf.cli.tools.common import add_overwrite_flag, run
from returnn_tf.datasets.audio.decoding import decode, sound_errors
from returnn_tf.datasets.audio.samples import Audio
from returnn_tf.datasets.audio.stores import Folder
from returnn_tf.datasets.files.lists import examples, read_seq_list
from returnn_tf.datasets.rasr.archive import Entry, read_index
from returnn_tf.datasets.rasr.bliss import Segment, read_segments
from returnn_tf.datasets.rasr.payloads import parse_features

__all__ = ["main"]

_SLACK_SECONDS = 0.05
_WRITE_BLOCK = 2**15  # libvorbis overflows its stack on much larger ones.


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    return run(_parser(prog), _convert, words)


def _parser(prog: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(prog=prog, description=__doc__)
    flags.add_argument("bliss_filename")
    flags.add_argument("--output", required=True, help="NAME.zip; '' only checks the corpus")
    flags.add_argument("--subset_segment_file", help="take only the segments that it lists")
    flags.add_argument("--no_ogg", action="store_true", help="write the list of segments without audio")
    flags.add_argument("--no_conversion", action="store_true", help="copy the recordings, each a segment in Ogg")
    flags.add_argument("--number_of_channels", type=int, default=0, help="1 mixes the channels down")
    flags.add_argument("--sprint_cache", help="keep only the audio under the frames of these feature caches")
    flags.add_argument("--raw_sample_rate", type=int, default=8000, help="of the audio, for --sprint_cache")
    flags.add_argument("--feat_sample_rate", type=int, default=100, help="frames per second, for --sprint_cache")
    flags.add_argument("--no_cleanup", action="store_true", help="no effect: there is no temporary folder")
    flags.add_argument("--ffmpeg_loglevel", help="no effect: no ffmpeg process runs")
    flags.add_argument("--ffmpeg_acodec", help="not implemented")
    add_overwrite_flag(flags)
    return flags


def _convert(options: argparse.Namespace) -> None:
    _check(options)
    inputs = [options.bliss_filename, options.subset_segment_file, glob.glob(options.sprint_cache or "")]
    with claimed(options.output, overwrite=options.overwrite, inputs=inputs):
        _write(options)


def _write(options: argparse.Namespace) -> None:
    """The zip file appears only when it is complete."""
    segments = _chosen_segments(options.bliss_filename, options.subset_segment_file)
    cutter, output, entries = _Cutter(options), Path(options.output), []
    if not options.output:
        log.log(RESULT, "%d segments; nothing written.", len([cutter.clip(segment) for segment in segments]))
        return
    with atomic_path(output) as partial, zipfile.ZipFile(partial, "w") as archive:
        for number, segment in enumerate(segments):
            # Names in a corpus are no safe file names: they may clash, or hold "..".
            file, (content, seconds) = f"{number // 1000}/{number}.ogg", cutter.clip(segment)
            if content:
                archive.writestr(f"{output.stem}/{file}", content)
            entry = {"text": segment.orth, "speaker_name": segment.speaker, "file": file, "seq_name": segment.name}
            entries.append(entry | {"duration": round(seconds, 9)})
        listing = "".join(["[\n", *(f"{entry!r},\n" for entry in entries), "]\n"])
        archive.writestr(f"{output.stem}.txt", listing, zipfile.ZIP_DEFLATED)
    log.log(RESULT, "wrote %d segments to %s", len(entries), output)


def _check(options: argparse.Namespace) -> None:
    if options.ffmpeg_acodec:
        raise UserError("--ffmpeg_acodec is not implemented.", "Convert the recordings to WAV or FLAC first.")
    if options.no_conversion and (options.sprint_cache or options.number_of_channels):
        raise UserError("--no_conversion works neither with --sprint_cache nor with --number_of_channels.")
    if options.sprint_cache and (options.feat_sample_rate < 1 or options.raw_sample_rate % options.feat_sample_rate):
        raise UserError("--raw_sample_rate must be a multiple of --feat_sample_rate.")
    if options.output and not options.output.lower().endswith(".zip"):
        raise UserError(f"--output must end in .zip, and {options.output!r} does not.")


def _chosen_segments(corpus: str, subset_file: str | None) -> Sequence[Segment]:
    segments = list(read_segments(corpus))
    if subset_file:
        listed = set(read_seq_list(subset_file))
        if missing := sorted(listed - {segment.name for segment in segments}):
            hint = f"The corpus has {examples(segment.name for segment in segments)}."
            message = f"the corpus lacks {len(missing)} of its segments: {examples(missing)}."
            raise UserError(message, hint, f"file {subset_file!r}")
        segments = [segment for segment in segments if segment.name in listed]
    if not segments:
        raise UserError("it has no segments.", where=f"file {subset_file or corpus!r}")
    return segments


class _Cutter:
    """Keeps the last recording decoded, because its segments follow each other."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._recording = functools.lru_cache(maxsize=1)(_decoded)
        self._caches: Mapping[str, Entry] = {}
        if pattern := options.sprint_cache:
            paths = sorted(glob.glob(pattern)) or [pattern]
            self._caches = {name: entry for path in paths for name, entry in read_index(path).items()}

    def clip(self, segment: Segment) -> tuple[bytes, float]:
        """The segment as an Ogg file, and the seconds that it spans in its recording."""
        if self._options.no_ogg and segment.end < math.inf:
            return b"", segment.end - segment.start
        with located(f"segment {segment.name!r}"), located(f"file {segment.audio!r}"):
            samples, rate = self._recording(segment.audio)
            total = len(samples) / rate
            seconds = (total if segment.end == math.inf else segment.end) - segment.start
            if segment.start + seconds > total + _SLACK_SECONDS:
                hint = "Its text may be for audio that is missing. Mend the recording, or the segment's end."
                raise UserError(f"it ends at {segment.end} s, but its recording at {total:.2f} s.", hint)
            if self._options.no_ogg:
                return b"", seconds
            if self._options.no_conversion:
                return _copy(segment, total), seconds
            return _encode(self._cut(segment, Audio(samples.reshape(len(samples), -1), rate))), seconds

    def _cut(self, segment: Segment, recording: Audio) -> Audio:
        samples, rate = recording
        samples = samples[round(segment.start * rate) : round(min(segment.end * rate, len(samples)))]
        if not len(samples):
            raise UserError(f"the recording has no samples from {segment.start} s to {segment.end} s.")
        if segment.track is not None and samples.shape[1] > 1:
            if segment.track >= samples.shape[1]:
                raise UserError(f"the recording has no track {segment.track}; they count from 0.")
            samples = samples[:, [segment.track]]
        if (channels := self._options.number_of_channels) > 0 and channels != samples.shape[1]:
            samples = samples.mean(axis=1, keepdims=True).repeat(channels, axis=1)
        return Audio(self._under_frames(segment, samples, rate) if self._options.sprint_cache else samples, rate)

    def _under_frames(self, segment: Segment, samples: np.ndarray, rate: int) -> np.ndarray:
        """One step's worth of samples around the middle of each frame, so what RASR dropped as silence goes too."""
        if rate != self._options.raw_sample_rate:
            raise UserError(f"it has {rate} Hz, but --raw_sample_rate is {self._options.raw_sample_rate}.")
        if not (entry := self._caches.get(segment.name)):
            raise UserError("--sprint_cache lacks this segment.", f"It has {examples(self._caches)}.")
        with located(entry.where):
            _, times = parse_features(entry.read())
        step, starts = rate // self._options.feat_sample_rate, list[int]()
        for start in ((times.mean(axis=1) - segment.start) * rate).astype(int) - step // 2:
            # Rounding must not tear apart frames that follow each other.
            starts.append(starts[-1] + step if starts and abs(start - starts[-1] - step) <= step // 2 else start)
        if not starts or min(starts) < 0 or max(starts) + step // 2 > len(samples):
            raise UserError("its frames in --sprint_cache do not lie within the segment.")
        return np.pad(samples, [(0, step), (0, 0)])[np.add.outer(starts, np.arange(step)).ravel()]


def _decoded(path: str) -> Audio:
    with Folder("").open(path) as file:
        return decode(file)


def _copy(segment: Segment, recording_seconds: float) -> bytes:
    content = Folder("").read(segment.audio)
    if not content.startswith(b"OggS"):
        raise UserError("--no_conversion needs Ogg files, and this is none.")
    if segment.start > _SLACK_SECONDS or segment.end < recording_seconds - _SLACK_SECONDS:
        raise UserError(f"--no_conversion would copy all {recording_seconds:.2f} s, but the segment is only a part.")
    return content


def _encode(audio: Audio) -> bytes:
    buffer = io.BytesIO()
    with (
        sound_errors(),
        soundfile.SoundFile(buffer, "w", audio.sample_rate, audio.samples.shape[1], format="OGG") as ogg,
    ):
        for start in range(0, len(audio.samples), _WRITE_BLOCK):
            ogg.write(audio.samples[start : start + _WRITE_BLOCK])
    return buffer.getvalue()
