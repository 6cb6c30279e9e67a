"""From an utterance of a corpus to its samples."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from returnn_tf.base.errors import UserError, located
from returnn_tf.datasets.audio import decoding, seeking
from returnn_tf.datasets.audio.decoded_recordings import DecodedRecordings
from returnn_tf.datasets.audio.decoding import Header
from returnn_tf.datasets.audio.kaldi_sources import archive_member, command_output
from returnn_tf.datasets.audio.samples import Audio, converted, resampled_blocks
from returnn_tf.datasets.audio.stores import Folder
from returnn_tf.datasets.corpora.tables import AudioTable
from returnn_tf.datasets.corpora.utterance import MAX_OVERSHOOT_SECONDS, Effects, Utterance

__all__ = ["UtteranceReader", "open_local"]

_MAX_OPEN_TABLES = 64
_MAX_KNOWN_RECORDINGS = 2**18


class UtteranceReader:
    """Reads the audio of utterances: their segment and channel alone. Errors name the corpus's file and line.

    Args:
        allow_commands: Whether the shell commands run that a corpus gives in place of files.
        option: How the user allows that, for the error message.
    """

    def __init__(self, allow_commands: bool = False, *, option: str = "--allow-commands") -> None:
        self._allows_commands, self._option = allow_commands, option
        self.close()

    def close(self) -> None:
        """Drop all that is kept. The reader stays usable."""
        self._decoded = DecodedRecordings()
        self._seekers: dict[tuple[str, int], seeking.Seeker | None] = {}
        self._tables: dict[str, AudioTable] = {}

    def check(self, utterances: Iterable[Utterance]) -> None:
        """Refuse commands that are not allowed now, and not when their turn comes."""
        for utterance in utterances:
            if utterance.storage == "command" and not self._allows_commands:
                message = f"the audio comes from a command, which is not run: {utterance.file!r:.120}."
                raise UserError(message, f"If you trust this corpus, add {self._option}.", utterance.where_source)

    def read(self, utterance: Utterance, sample_rate: int | None = None, *, mono: bool = False) -> Audio:
        """The float32 samples, resampled to `sample_rate` if that is given, and with `mono` mixed down."""
        with self._blamed(utterance):
            return converted(self._blocks(utterance), sample_rate, mono=mono)

    def blocks(self, utterance: Utterance) -> Iterator[Audio]:
        """The samples piece by piece, at their own rate, for a recording of any length."""
        with self._blamed(utterance):
            yield from self._blocks(utterance)

    def header(self, utterance: Utterance) -> Header:
        """The rate and the length, without decoding."""
        with self._blamed(utterance), self.open(utterance) as file:
            rate, seconds = decoding.read_header(file)
        speed, _, new_rate = utterance.effects or Effects()
        end = seconds if utterance.end is None else utterance.end
        return Header(new_rate or rate, max(end - utterance.start, 0) / speed)

    def seconds(self, utterance: Utterance) -> float:
        """The length that the corpus states, or else the header."""
        return self.header(utterance).seconds if utterance.seconds is None else utterance.seconds

    @contextmanager
    def open(self, utterance: Utterance) -> Iterator[IO[bytes]]:
        """The whole audio file that the utterance is a part of."""
        self.check([utterance])
        with ExitStack() as stack:
            if utterance.storage == "command":
                yield stack.enter_context(command_output(utterance.file))
            elif utterance.storage == "table":
                content = self._table(utterance.file).audio(utterance.position)
                yield stack.enter_context(io.BytesIO(content) if isinstance(content, bytes) else open_local(content))
            else:
                file = stack.enter_context(open_local(utterance.file))
                yield archive_member(file, utterance.position) if utterance.storage == "archive" else file

    @staticmethod
    def where(utterance: Utterance) -> str:
        """The place of the audio, for an error message."""
        if utterance.storage == "command":
            return f"command {utterance.file!r:.120}"
        unit = {"archive": "byte", "table": "row"}.get(utterance.storage)
        return f"file {utterance.file!r}" + (f", {unit} {utterance.position}" if unit else "")

    @contextmanager
    def _blamed(self, utterance: Utterance) -> Iterator[None]:
        with located(utterance.where), located(self.where(utterance)):
            yield

    def _blocks(self, utterance: Utterance) -> Iterator[Audio]:
        is_part = utterance.is_segment and not (utterance.may_be_cut and self._is_cut_already(utterance))
        blocks = self._segment(utterance) if is_part else self._whole(utterance)
        if utterance.channel is not None:
            blocks = (_channel_of(block, utterance) for block in blocks)
        return _with_effects(blocks, utterance.effects) if utterance.effects else blocks

    def _is_cut_already(self, utterance: Utterance) -> bool:
        """Whether the file has the length of the segment, and clearly not that of a recording which holds it."""
        with self.open(utterance) as file:
            difference = decoding.read_header(file).seconds - (utterance.seconds or 0)
        return abs(difference) < min(utterance.start / 2, MAX_OVERSHOOT_SECONDS)

    def _whole(self, utterance: Utterance) -> Iterator[Audio]:
        with self.open(utterance) as file:
            yield from decoding.decoded_blocks(file)

    def _segment(self, utterance: Utterance) -> Iterator[Audio]:
        key, start, end = (utterance.file, utterance.position), utterance.start, utterance.end
        if utterance.storage != "command":
            if not start:  # Most often this is the whole file, whose end is then checked too.
                yield from seeking.cut(self._whole(utterance), 0, start, end)
                return
            with self.open(utterance) as file:
                if key not in self._seekers:
                    if len(self._seekers) >= _MAX_KNOWN_RECORDINGS:
                        self._seekers.clear()
                    self._seekers[key] = seeking.seeker_for(file)
                if seeker := self._seekers[key]:
                    yield from seeker(file, start, end)
                    return
        yield from self._decoded.segment(key, lambda: self._whole(utterance), start, end)

    def _table(self, path: str) -> AudioTable:
        if path not in self._tables:
            if len(self._tables) >= _MAX_OPEN_TABLES:
                del self._tables[next(iter(self._tables))]
            self._tables[path] = AudioTable(path)
        for other in self._tables.values():
            if other.path != path:
                other.forget_rows()
        return self._tables[path]


def open_local(path: str) -> IO[bytes]:
    if "://" in path:
        raise UserError(f"{path!r:.120} is a URL, which is not fetched.", "Download the audio, and name the file.")
    return Folder("").open(path)


def _channel_of(block: Audio, utterance: Utterance) -> Audio:
    samples, channel = block.samples.reshape(len(block.samples), -1), utterance.channel
    assert channel is not None
    count, highest = samples.shape[1], max(channel) if isinstance(channel, tuple) else channel
    if count == 1 and utterance.may_be_mono:
        return block
    if highest >= count:
        raise UserError(f"there is no channel {highest}: the audio has {count}, which count from 0.")
    return Audio(samples[:, channel].copy(), block.sample_rate)


def _with_effects(blocks: Iterator[Audio], effects: Effects) -> Iterator[Audio]:
    """Audio that is played faster is the same samples at a higher rate."""
    first = next(blocks)
    played = (
        Audio(samples * effects.gain, round(rate * effects.speed)) for samples, rate in itertools.chain([first], blocks)
    )
    return resampled_blocks(played, effects.sample_rate or first.sample_rate)
