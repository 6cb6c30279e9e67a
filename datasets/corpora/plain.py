"""Audio files in a folder beside their transcripts, or in a list of two columns."""

from __future__ import annotations

import csv
import os
from collections.abc import Collection
from pathlib import Path

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import has_extension, read_text
from returnn_tf.base.text import split_words, trim
from returnn_tf.datasets.corpora.manifests import numbered_lines
from returnn_tf.datasets.corpora.utterance import Utterance, place
from returnn_tf.datasets.files.folders import visible_files

__all__ = ["has_audio_extension", "read_folder", "read_list", "tab_fields"]

_AUDIO_EXTENSIONS = (
    *(".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".flac", ".wv", ".ape"),
    *(".ogg", ".oga", ".opus", ".mp3", ".mp2", ".m4a", ".aac", ".webm", ".mka", ".wma", ".amr"),
    *(".snd", ".nist", ".voc", ".tta", ".spx", ".mpga", ".m4b", ".weba", ".ac3", ".eac3", ".bwf", ".awb", ".3ga"),
)
_VIDEO_EXTENSIONS = ".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".avi", ".wmv", ".asf"
_DOCUMENT_EXTENSIONS = ".txt", ".md", ".rst", ".pdf", ".html", ".doc", ".docx", ".csv", ".tsv", ".json", ".xml", ".gz"


def read_list(path: str, *, needs_text: bool, needs_audio: bool) -> list[Utterance]:
    """A line is `FILE<tab>TRANSCRIPT`. A file may come twice, to give it more weight."""
    folder, utterances = os.path.dirname(path), list[Utterance]()
    for number, line in numbered_lines(path):
        if not any(fields := tab_fields(line)):
            continue
        name, texts = fields[0], list(filter(None, fields[1:]))
        file = os.path.join(folder, name)
        is_heading = not utterances and needs_audio and not has_audio_extension(name) and not os.path.exists(file)
        if not name or is_heading or len(texts) > 1 or (needs_text and len(fields) < 2):
            raise UserError(
                f"expected a file name, one tab and a transcript, found {line!r:.80}.",
                "The list has just these two columns, and no header.\n"
                "Other corpora are a Kaldi folder, a manifest of Lhotse or NeMo, a table of Common Voice, or Bliss.",
                place(path, number),
            )
        text, recording = "".join(texts) if fields[1:] else None, os.path.splitext(name)[0]
        utterances.append(Utterance(name, text, file, recording=recording, manifest=path, line=number))
    return utterances


def read_folder(path: str, *, needs_text: bool) -> list[Utterance]:
    """The clips at any depth. The transcript of `X.wav` is `X.txt`."""
    root, utterances = Path(path), []
    files = visible_files(root)
    transcripts = {file.with_suffix(""): root / file for file in files if has_extension(file, ".txt")}
    for file in _audio_files(files, transcripts):
        transcript = transcripts.get(file.with_suffix(""))
        if needs_text and not transcript:
            hint = "If a manifest or a table has the transcripts, name that in place of the folder."
            raise UserError(f"it has no transcript {file.stem + '.txt'!r} beside it.", hint, place(str(root / file), 0))
        text = " ".join(split_words(read_text(transcript))) if transcript else None
        utterances.append(Utterance(file.as_posix(), text, str(root / file), recording=file.with_suffix("").as_posix()))
    return utterances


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


def has_audio_extension(name: str) -> bool:
    """Videos count too."""
    return has_extension(name, *_AUDIO_EXTENSIONS, *_VIDEO_EXTENSIONS)


def tab_fields(line: str) -> list[str]:
    """Spreadsheets put some fields in quotes. Quotes that do not enclose a whole field are part of the text."""
    if '"' not in line:
        return list(map(trim, line.split("\t")))
    try:
        fields = next(csv.reader([line], "excel-tab", skipinitialspace=True, strict=True))
    except csv.Error:
        fields = ["".join(tab_fields(trim(field))) for field in line.split("\t")] if "\t" in line else [line]
    return list(map(trim, fields))
