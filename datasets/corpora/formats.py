"""Tell the format of a corpus by its content, and read it."""

from __future__ import annotations

import glob
import os
import re

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, has_extension, read_head, require_file
from returnn_tf.base.memory import collector_paused
from returnn_tf.base.text import SPACES, decode
from returnn_tf.datasets.corpora import tables
from returnn_tf.datasets.corpora.bliss import read_bliss_corpus
from returnn_tf.datasets.corpora.common_voice import is_common_voice_header, read_common_voice_table
from returnn_tf.datasets.corpora.kaldi import read_kaldi_folder
from returnn_tf.datasets.corpora.lhotse import read_lhotse_manifest
from returnn_tf.datasets.corpora.nemo import read_nemo_manifest
from returnn_tf.datasets.corpora.plain import has_audio_extension, read_folder, read_list, tab_fields
from returnn_tf.datasets.corpora.utterance import Utterance

__all__ = ["corpus_format", "is_corpus", "lists_transcripts", "read_corpus"]

_HEAD_BYTES = 2**16
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_NEMO_KEY = re.compile(r'"audio_filepath"\s*:')
_LHOTSE_KEY = re.compile(r'"(sources|recording_id|supervisions|tracks)"\s*:\s*["\[\d]')
_BLISS_START = re.compile(r"<(\?xml|!--|!DOCTYPE|corpus[\s>])")
_SUPERVISIONS = "supervisions.jsonl.gz", "supervisions.jsonl"


def is_corpus(path: PathLike) -> bool:
    """Whether `path` is a folder or a file that lists utterances, and not audio or plain text."""
    return corpus_format(path) is not None


def lists_transcripts(path: PathLike) -> bool:
    """Whether `path` is a corpus, and not text whose first line happens to end like the name of an audio file."""
    if (format := corpus_format(path)) != "list":
        return format is not None
    return "\t" in _head(path).partition("\n")[0]


@collector_paused()
def read_corpus(path: PathLike, *, needs_text: bool = False, needs_audio: bool = True) -> list[Utterance]:
    """The utterances of a corpus in its own order, and at least one.

    Args:
        path: A corpus in any format of docs/guide/corpora.md.
        needs_text: Whether an utterance without a transcript is an error.
        needs_audio: Whether an utterance that names no audio is an error. The files are not opened in any case.
    """
    path = os.fspath(path)
    match corpus_format(path):
        case "kaldi":
            utterances = read_kaldi_folder(path if os.path.isdir(path) else os.path.dirname(path))
        case "lhotse":
            utterances = read_lhotse_manifest(_first_in(path, *_SUPERVISIONS) or path)
        case "nemo":
            utterances = read_nemo_manifest(path)
        case "common_voice":
            utterances = read_common_voice_table(path)
        case "bliss":
            utterances = read_bliss_corpus(path, needs_audio=needs_audio)
        case "tables":
            utterances = tables.read_tables(_table_files(path))
        case "folder":
            utterances = read_folder(path, needs_text=needs_text)
        case _:
            utterances = read_list(path, needs_text=needs_text, needs_audio=needs_audio)
    if not utterances and not os.path.isdir(path):
        raise UserError(f"{path!r} lists no audio files.")
    if not utterances:
        hint = "A Kaldi folder needs 'wav.scp'. Features are not read. For transcripts alone, name the file 'text'."
        raise UserError(f"{path!r} has no audio files.", hint if _first_in(path, "feats.scp", "text") else None)
    if needs_text and (untranscribed := [each for each in utterances if each.text is None]):
        first, count = untranscribed[0], f"{len(untranscribed)} of {len(utterances)} have none"
        raise UserError(f"the utterance {first.tag!r} has no transcript; {count}.", where=first.where)
    return utterances


def corpus_format(path: PathLike) -> str | None:
    """The name of the format, or None for any other file. A pipe is not looked into, which would empty it."""
    path = os.fspath(path)
    if os.path.isdir(path):
        return _format_of_folder(path)
    if has_extension(path, ".parquet", ".arrow") and _table_files(path):
        return "tables"
    if not require_file(path).is_file():
        return None
    if os.path.basename(path) == "wav.scp":
        return "kaldi"
    if _JSON_START.match(head := _head(path)):
        return "nemo" if _NEMO_KEY.search(head) else "lhotse" if _LHOTSE_KEY.search(head) else None
    if _BLISS_START.match(head):
        return "bliss"
    if "\0" in (first_line := head.partition("\n")[0]) or not first_line:
        return None
    if is_common_voice_header(first_line):
        return "common_voice"
    return "list" if has_audio_extension(tab_fields(first_line)[0]) else None


def _head(path: PathLike) -> str:
    return decode(read_head(path, _HEAD_BYTES)[0], "", errors="replace").lstrip(SPACES)


def _format_of_folder(path: str) -> str:
    if _first_in(path, "wav.scp"):
        return "kaldi"
    if _first_in(path, *_SUPERVISIONS):
        return "lhotse"
    if _first_in(path, "dataset_dict.json"):
        raise UserError("it holds several splits.", "Name the folder of one.", f"folder {path!r}")
    return "tables" if _first_in(path, "state.json") and _first_in(path, "dataset_info.json") else "folder"


def _table_files(path: str) -> list[str]:
    """`path` may be a pattern for the shards of a split."""
    if os.path.isdir(path):
        return tables.files_of_saved_dataset(path)
    return [path] if os.path.exists(path) else sorted(glob.glob(path))


def _first_in(folder: str, *names: str) -> str | None:
    return next(filter(os.path.lexists, (os.path.join(folder, name) for name in names)), None)
