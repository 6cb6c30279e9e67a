"""A corpus of plain audio files with transcripts."""

from __future__ import annotations

import csv
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, has_extension, read_text, require_file
from returnn_tf.base.text import split_lines, split_words, trim
from returnn_tf.datasets.audio.clips import Clip
from returnn_tf.datasets.audio.corpus import AudioDataset
from returnn_tf.datasets.audio.stores import Folder, visible_files
from returnn_tf.datasets.core.lazy import lazy

__all__ = ["AudioFileDataset"]

_AUDIO_EXTENSIONS = (
    *(".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".flac", ".wv", ".ape"),
    *(".ogg", ".oga", ".opus", ".mp3", ".mp2", ".m4a", ".aac", ".webm", ".mka", ".wma", ".amr"),
    *(".snd", ".nist", ".voc", ".tta", ".spx", ".mpga", ".m4b", ".weba", ".ac3", ".eac3", ".bwf", ".awb", ".3ga"),
)
_VIDEO_EXTENSIONS = ".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".avi", ".wmv", ".asf"
_DOCUMENT_EXTENSIONS = ".txt", ".md", ".rst", ".pdf", ".html", ".doc", ".docx", ".csv", ".tsv", ".json", ".xml", ".gz"


class AudioFileDataset(AudioDataset):
    """`path` is a list with a line `FILE<tab>TRANSCRIPT` for each clip, or a folder with `X.txt` beside `X.wav`.

    A clip's tag is its file name, which starts at the list's folder or at the given one. Transcripts are needed only
    with `targets`.
    """

    def __init__(self, path: PathLike, *, audio: Any, **options: Any) -> None:
        super().__init__(audio=audio, **options)
        self.path = Path(path) if Path(path).is_dir() else require_file(path)

    def _list_clips(self) -> list[Clip]:
        clips = self._clips_in_folder() if self.path.is_dir() else self._clips_in_list()
        if not clips:
            raise UserError(f"{str(self.path)!r} has no audio files.")
        return clips

    def _clips_in_list(self) -> list[Clip]:
        folder, clips = Folder(self.path.parent), list[Clip]()
        for number, line in enumerate(split_lines(read_text(self.path)), start=1):
            if not any(fields := _fields(line)):
                continue
            file, texts = fields[0], list(filter(None, fields[1:]))
            is_heading = not clips and self.feature_extractor and not _is_clip(self.path.parent / file)
            if not file or is_heading or len(texts) > 1 or (self.targets and len(fields) < 2):
                raise UserError(
                    f"expected a file name, one tab and a transcript, found {line!r:.80}.",
                    "The list has just these two columns, and no header.",
                    f"file {str(self.path)!r}, line {number}",
                )
            clips.append(Clip(file, "".join(texts), folder, file))
        return clips

    def _clips_in_folder(self) -> list[Clip]:
        folder, clips, files = Folder(self.path), [], visible_files(self.path)
        transcripts = {file.with_suffix(""): self.path / file for file in files if has_extension(file, ".txt")}
        for file in _audio_files(files, transcripts):
            name, transcript = file.as_posix(), transcripts.get(file.with_suffix(""))
            if self.targets and not transcript:
                raise UserError(f"it has no transcript {file.stem + '.txt'!r} beside it.", where=folder.where(name))
            clips.append(Clip(name, " ".join(split_words(read_text(transcript))) if transcript else "", folder, name))
        return clips

    def _sort_lengths(self) -> np.ndarray:
        return self._centiseconds

    @lazy
    def _centiseconds(self) -> np.ndarray:
        return np.array([clip.header().seconds * 100 for clip in self.clips], np.int64)


def _audio_files(files: list[Path], transcribed: Collection[Path]) -> list[Path]:
    """Those of the best kind for each name without its extension: audio, or else video, or else what has a transcript.

    So a video does not repeat the audio that was taken from it, and an unknown format is decoded or named in an error.
    """
    audio = [file for file in files if has_extension(file, *_AUDIO_EXTENSIONS)]
    videos = [file for file in files if has_extension(file, *_VIDEO_EXTENSIONS)]
    others = [file for file in files if not has_extension(file, *_DOCUMENT_EXTENSIONS, *_AUDIO_EXTENSIONS)]
    for fallbacks in videos, [file for file in others if file.with_suffix("") in transcribed]:
        taken = {file.with_suffix("") for file in audio} if fallbacks else set()
        audio += [file for file in fallbacks if file.with_suffix("") not in taken]
    return sorted(audio)


def _is_clip(path: Path) -> bool:
    return has_extension(path, *_AUDIO_EXTENSIONS, *_VIDEO_EXTENSIONS) or os.path.exists(path)


def _fields(line: str) -> list[str]:
    """Spreadsheets put some fields in quotes. Quotes that do not enclose a whole field are part of the text."""
    try:
        fields = next(csv.reader([line], "excel-tab", skipinitialspace=True, strict=True))
    except csv.Error:
        fields = ["".join(_fields(trim(field))) for field in line.split("\t")] if "\t" in line else [line]
    return list(map(trim, fields))
