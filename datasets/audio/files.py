"""A corpus of audio files with transcripts, in any format of `datasets.corpora`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.audio.clips import UtteranceClip
from returnn_tf.datasets.audio.corpus import AudioDataset
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.corpora.formats import corpus_format, read_corpus

__all__ = ["AudioFileDataset"]


class AudioFileDataset(AudioDataset):
    """The utterances of a corpus, with their segment times and channels. Transcripts are needed only with `targets`.

    `path` is a Kaldi data folder, a manifest of Lhotse or NeMo, a table of Common Voice, a Bliss corpus, a Hugging Face
    dataset on disk, a list with a line `FILE<tab>TRANSCRIPT` for each clip, or a folder with `X.txt` beside `X.wav`.
    With `allow_commands`, the shell commands run that the corpus gives in place of audio files.
    """

    def __init__(self, path: PathLike, *, audio: Any, allow_commands: bool = False, **options: Any) -> None:
        super().__init__(audio=audio, **options)
        if not isinstance(allow_commands, bool):
            raise UserError(f"'allow_commands' is True or False, not {allow_commands!r:.40}.")
        corpus_format(path)  # A path that does not exist is an error now.
        self.path = Path(path)
        self._reader = UtteranceReader(allow_commands, option='"allow_commands": True in the dataset')

    def _list_clips(self) -> list[UtteranceClip]:
        needs_audio = bool(self.feature_extractor)
        utterances = read_corpus(self.path, needs_text=bool(self.targets), needs_audio=needs_audio)
        if needs_audio:
            self._reader.check(utterances)
        return [UtteranceClip(utterance, self._reader) for utterance in utterances]

    def _sort_lengths(self) -> np.ndarray:
        return self._centiseconds

    @lazy
    def _centiseconds(self) -> np.ndarray:
        return super()._sort_lengths()
