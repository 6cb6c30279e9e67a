"""Corpora in RETURNN's zip format: NAME.zip holds the list NAME.txt, and the audio files under NAME/."""

from __future__ import annotations

import ast
import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_text, require_file
from returnn_tf.base.literals import parse_literal
from returnn_tf.datasets.audio.clips import Clip
from returnn_tf.datasets.audio.corpus import AudioDataset
from returnn_tf.datasets.audio.stores import Folder, Store, Zip, read_member_text
from returnn_tf.datasets.core.options import file_names
from returnn_tf.datasets.files.lists import examples, read_seq_list

__all__ = ["OggZipDataset"]

_log = logging.getLogger(__name__)

_LIST_SUFFIX = ".txt.gz"
_NOT_JSON = re.compile(r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|None|,(?=\s*[]}])""")


class _Part(NamedTuple):
    store: Store
    name: str


class OggZipDataset(AudioDataset):
    """`path` is one or more zip files, or an unpacked folder NAME beside its NAME.txt.

    A NAME.txt.gz among the paths replaces the list inside NAME.zip. `segment_file` lists the tags to keep.
    """

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        audio: Any,
        targets: Any,
        content_name: str | Sequence[str] | None = None,
        resolve_symlink_for_name: bool = False,
        segment_file: PathLike | None = None,
        zip_audio_files_have_name_as_prefix: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(audio=audio, targets=targets, **options)
        paths = list(map(Path, file_names(path, "path")))
        names = [content_name] * len(paths) if isinstance(content_name, str | None) else content_name
        if len(names) != len(paths):
            raise UserError(f"'content_name' has {len(names)} names for {len(paths)} paths.")
        self._parts: list[_Part] = []
        self._outer_lists: dict[str, Path] = {}
        for each, name in zip(paths, names, strict=True):
            self._add(each, name or _content_name(each.resolve() if resolve_symlink_for_name else each))
        if lonely := self._outer_lists.keys() - {part.name for part in self._parts}:
            raise UserError(f"no zip file among the paths goes with the list {str(self._outer_lists[min(lonely)])!r}.")
        self._segment_file = segment_file and require_file(segment_file)
        self._has_prefix = zip_audio_files_have_name_as_prefix

    def _add(self, path: Path, name: str) -> None:
        if path.is_dir():
            self._parts.append(_Part(Folder(path.parent), name))
        elif path.name.lower().endswith(_LIST_SUFFIX):
            self._outer_lists[name] = require_file(path)
        else:
            self._parts.append(_Part(Zip(path), name))

    def _list_clips(self) -> list[Clip]:
        clips = [clip for part in self._parts for clip in self._clips_of(part)]
        if not self._segment_file:
            return clips
        listed = dict.fromkeys(read_seq_list(self._segment_file))
        if not (kept := [clip for clip in clips if clip.tag in listed]):
            hint = f"It lists {examples(listed)}, and the corpus has {examples(clip.tag for clip in clips)}."
            raise UserError("this segment_file leaves no sequence.", hint, f"file {str(self._segment_file)!r}")
        _log.info("%s: segment_file has %d tags and keeps %d of %d.", self.name, len(listed), len(kept), len(clips))
        return kept

    def _clips_of(self, part: _Part) -> list[Clip]:
        if outer := self._outer_lists.get(part.name):
            text, where = read_text(outer), f"file {str(outer)!r}"
        else:
            text, where = read_member_text(part.store, f"{part.name}.txt"), part.store.where(f"{part.name}.txt")
        entries = _parse_list(text, where)
        with located(where):
            if not isinstance(entries, list) or not entries:
                raise UserError(f"expected a list with a dict for each sequence, found {entries!r:.60}.")
            return [self._clip(part, number, entry) for number, entry in enumerate(entries, start=1)]

    def _clip(self, part: _Part, number: int, entry: Any) -> Clip:
        match entry:
            case {"text": str(text), "duration": int(seconds) | float(seconds)} if 0 <= seconds < math.inf:
                file = entry.get("file", None if self.feature_extractor else "")
                tag = entry.get("seq_name", file)
                if isinstance(file, str) and isinstance(tag, str) and tag:
                    member = f"{part.name}/{file}" if self._has_prefix else file
                    return Clip(tag, text, part.store, member, int(seconds * 100))
        name = "'file'" if self.feature_extractor else "'file' or 'seq_name'"
        message = f"expected a dict with 'text', 'duration' in seconds and {name}, found {entry!r:.200}."
        raise UserError(message, where=f"entry {number}")


def _content_name(path: Path) -> str:
    if path.name.lower().endswith(_LIST_SUFFIX):
        return path.name[: -len(_LIST_SUFFIX)]
    return path.name if path.is_dir() else path.stem


def _parse_list(text: str, where: str) -> Any:
    """By way of JSON if possible, which is faster: a list may have millions of entries."""
    try:
        return json.loads(_NOT_JSON.sub(_as_json, text))
    except (ValueError, SyntaxError, RecursionError):
        return parse_literal(text, where)


def _as_json(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] not in "'\"":
        return "null" if token == "None" else " "
    return json.dumps(ast.literal_eval(token) if "\\" in token else token[1:-1])
