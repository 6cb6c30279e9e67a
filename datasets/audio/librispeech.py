"""LibriSpeech (Panayotov et al., 2015) in the layout in which it is published, or with each part as a zip file."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.base.files import PathLike, has_extension
from returnn_tf.base.text import split_lines, trim
from returnn_tf.datasets.audio.clips import Clip
from returnn_tf.datasets.audio.corpus import AudioDataset
from returnn_tf.datasets.audio.stores import Folder, Store, Zip, read_member_text
from returnn_tf.datasets.files.folders import is_hidden
from returnn_tf.datasets.files.lists import examples
from returnn_tf.datasets.sampling.epoch_filter import shortest_with_mean
from returnn_tf.datasets.text.cleaners import get_post_processor

__all__ = ["LibriSpeechCorpus"]

_log = logging.getLogger(__name__)

_LINE = re.compile(r"([0-9]+)-([0-9]+)-([0-9]+)(?:\s+(.*))?", re.ASCII)
_VOCABULARY_CLASSES = {"bpe": "BytePairEncoding", "chars": "CharacterTargets"}


class LibriSpeechCorpus(AudioDataset):
    """The parts in the folder `path` whose names start with `prefix`. Orderings sort by the transcript's length."""

    has_orth = False
    more_filter_options = "subdirs", "use_new_filter"

    def __init__(
        self,
        path: PathLike,
        prefix: str,
        audio: Any,
        *,
        targets: Any = None,
        bpe: Mapping[str, Any] | None = None,
        chars: Mapping[str, Any] | None = None,
        orth_post_process: Any = None,
        use_zip: bool = False,
        use_ogg: bool = False,
        seq_tag_format: str = "%(subdir)s-%(speaker)i-%(chapter)i-%(seq)04i",
        **options: Any,
    ) -> None:
        super().__init__(audio=audio, targets=_targets(targets, bpe=bpe, chars=chars), **options)
        self._clean = get_post_processor(orth_post_process)
        self._suffix = ".flac.ogg" if use_ogg else ".flac"
        self._tag_format = seq_tag_format
        found = [part for part in Path(path).glob("*") if part.name.startswith(prefix) and not is_hidden(part.name)]
        if use_zip:
            self._parts = {part.stem: part for part in found if has_extension(part, ".zip") and not part.is_dir()}
        else:
            self._parts = {part.name: part for part in found if part.is_dir()}
        if not self._parts:
            there = examples(sorted(entry.name for entry in Path(path).glob("*")))
            message = f"{str(path)!r} has no {'zip file' if use_zip else 'folder'} that starts with {prefix!r}."
            raise UserError(message, f"It has {there}. Check 'path', 'prefix' and 'use_zip'.")

    def _list_clips(self) -> list[Clip]:
        clips = []
        for part, path in sorted(self._parts.items()):
            if not (numbered := sorted(self._numbered_clips(part, path), key=lambda pair: pair[0])):
                raise UserError("it has no transcripts SPEAKER/CHAPTER/*.trans.txt.", where=repr(str(path)))
            clips += [clip for _, clip in numbered]
        return clips

    def _numbered_clips(self, part: str, path: Path) -> Iterator[tuple[tuple[int, ...], Clip]]:
        store, root, transcripts = _open_part(part, path)
        for name in transcripts:
            for number, line in enumerate(split_lines(read_member_text(store, name)), start=1):
                if found := _LINE.fullmatch(trim(line)):
                    speaker, chapter, seq = ids = tuple(map(int, found.groups()[:3]))
                    text = self._clean(found[4] or "")
                    file = f"{root}/{speaker}/{chapter}/{speaker}-{chapter}-{seq:04}{self._suffix}"
                    yield ids, Clip(self._tag(part, speaker, chapter, seq), text, store, file, len(text))
                elif trim(line):
                    message = f"expected SPEAKER-CHAPTER-NUMBER and the text, found {line!r:.60}."
                    raise UserError(message, where=f"{store.where(name)}, line {number}")

    def _tag(self, part: str, speaker: int, chapter: int, seq: int) -> str:
        try:
            return self._tag_format % {"subdir": part, "speaker": speaker, "chapter": chapter, "seq": seq}
        except (KeyError, TypeError, ValueError) as error:
            hint = "Its fields are %(subdir)s, %(speaker)i, %(chapter)i and %(seq)04i."
            raise UserError(f"cannot fill in the seq_tag_format {self._tag_format!r}.", hint) from error

    def _filtered(self, epoch: int, order: np.ndarray) -> np.ndarray:
        for options in self.epoch_wise_filter.stages(epoch):
            if (parts := options.get("subdirs")) is not None:
                order = self._within(parts, order)
            if limit := options.get("max_mean_len"):
                is_new = options.get("use_new_filter", False)
                shortest = shortest_with_mean(order, self._sort_lengths(), limit, early=not is_new)
                order = order[np.isin(order, shortest)] if is_new else shortest
        return order

    def _within(self, parts: list[str], order: np.ndarray) -> np.ndarray:
        # A file name ends with PART/SPEAKER/CHAPTER/FILE.
        kept = order[[cast(Clip, self.clips[index]).file.split("/")[-4] in parts for index in order.tolist()]]
        if not len(kept):
            raise UserError(f"the 'subdirs' {parts!r} leave no sequence.", f"The parts are {sorted(self._parts)}.")
        _log.info("the subdirs %s keep %d of %d sequences.", parts, len(kept), len(order))
        return kept


def _open_part(part: str, path: Path) -> tuple[Store, str, list[str]]:
    """Where the part's files are, what their names start with, and the names of its transcripts."""
    store: Store
    if path.is_dir():
        store, root = Folder(path.parent), part
        names = [file.relative_to(path.parent).as_posix() for file in path.glob("*/*/*.[tT][xX][tT]")]
    else:
        store, root = Zip(path), f"LibriSpeech/{part}"
        names = [name for name in store.names() if name.startswith(f"{root}/") and name.count("/") == 4]
    return store, root, [name for name in names if has_extension(name, ".trans.txt") and not is_hidden(name)]


def _targets(targets: Any, **kinds: Mapping[str, Any] | None) -> Any:
    """A vocabulary's options come as `targets`, or as `bpe` or `chars`, which `targets` may then name."""
    given = {kind: options for kind, options in kinds.items() if options is not None}
    if isinstance(targets, str) and targets not in kinds:
        raise unknown("kind of targets", targets, kinds)
    if not given and not isinstance(targets, str):
        return targets
    if len(given) != 1 or targets not in (None, *given):
        raise UserError("give the options of one vocabulary, as either 'targets', 'bpe' or 'chars'.")
    [(kind, options)] = given.items()
    return {"class": _VOCABULARY_CLASSES[kind], **options}
