"""An entry of a corpus, whatever its format."""

from __future__ import annotations

from typing import Literal, NamedTuple

from returnn_tf.base.errors import UserError
from returnn_tf.base.text import split_words

__all__ = ["MAX_OVERSHOOT_SECONDS", "Effects", "Storage", "Utterance", "outside_of_recording", "place", "stem"]

MAX_OVERSHOOT_SECONDS = 0.5
"""How far a segment may end after its recording, as Kaldi and Lhotse allow it."""

Storage = Literal["file", "archive", "command", "table"]


class Effects(NamedTuple):
    """What a Lhotse manifest asks to be done to the samples."""

    speed: float = 1.0
    gain: float = 1.0
    sample_rate: int | None = None


class Utterance(NamedTuple):
    """A stretch of a recording, and what is said in it.

    Attributes:
        tag: Its id in the corpus.
        text: The transcript, or None if the corpus has none.
        file: The path of the audio file, or of what `storage` names. For a command, the command.
        start: Seconds from the start of the file.
        end: Likewise, or None for the end of the file.
        channel: One or several, counted from 0, or None for all.
        speaker: The speaker's id, if the corpus has one.
        seconds: Its length, if the corpus states it.
        recording: The name of the recording, as a CTM file has it, if the corpus has one.
        side: The side of a call, such as "A", as a CTM file has it.
        may_be_mono: Whether a file with one channel is taken to hold `channel` alone.
        storage: A plain "file", a Kaldi "archive", a shell "command", or a Parquet or Arrow "table".
        position: The byte in an archive, or the row in a table.
        effects: Changes to the samples.
        may_be_cut: Whether a file that is as long as the segment is taken to be the segment, cut out already.
        manifest: The file that lists it, if there is one.
        line: The line in that file, or 0.
        source_manifest: The file that names its audio, if that is another one, such as `wav.scp`.
        source_line: The line in that file.
    """

    tag: str
    text: str | None
    file: str
    start: float = 0.0
    end: float | None = None
    channel: int | tuple[int, ...] | None = None
    speaker: str | None = None
    seconds: float | None = None
    recording: str | None = None
    side: str | None = None
    may_be_mono: bool = False
    storage: Storage = "file"
    position: int = 0
    effects: Effects | None = None
    may_be_cut: bool = False
    manifest: str = ""
    line: int = 0
    source_manifest: str = ""
    source_line: int = 0

    @property
    def where(self) -> str:
        """Its place in the corpus, for an error message."""
        return place(self.manifest or self.file, self.line)

    @property
    def where_source(self) -> str:
        """The place that names its audio."""
        return place(self.source_manifest, self.source_line) if self.source_manifest else self.where

    @property
    def ctm_name(self) -> tuple[str, str]:
        """The first two columns of a CTM file: the recording or else the file's stem, and the side or else 1, 2, ..."""
        name = self.recording or stem(self.file)
        return "_".join(split_words(name)), self.side or str(self.channel + 1 if isinstance(self.channel, int) else 1)

    @property
    def is_segment(self) -> bool:
        return bool(self.start) or self.end is not None


def place(path: str, line: int) -> str:
    return f"file {path!r}" + (f", line {line}" if line else "")


def stem(path: str) -> str:
    """The file's name without its folder and extension. This is several times as fast as `pathlib`."""
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def outside_of_recording(start: float, end: float | None, seconds: float | None) -> UserError:
    """The error for a segment that does not fit a recording, whose length may be unknown."""
    span = f"from {start:.3f} s to {'the end' if end is None else f'{end:.3f} s'}"
    length = "" if seconds is None else f", which ends at {seconds:.3f} s"
    hint = "Its text may be for audio that is missing. Mend the recording, or the segment's times."
    return UserError(f"the segment {span} does not lie within its recording{length}.", hint)
