"""The segments of a Bliss corpus as utterances."""

from __future__ import annotations

import math

from returnn_tf.base.errors import UserError, located
from returnn_tf.datasets.corpora.manifests import check_span, refuse_duplicates, with_distinct_recordings
from returnn_tf.datasets.corpora.utterance import Utterance, place
from returnn_tf.datasets.rasr.bliss import read_segments

__all__ = ["read_bliss_corpus"]


def read_bliss_corpus(path: str, *, needs_audio: bool) -> list[Utterance]:
    utterances = []
    for name, orth, audio, start, stated_end, track, speaker in read_segments(path):
        end = None if stated_end == math.inf else stated_end
        if needs_audio and (not audio or end == start):
            with located(f"{place(path, 0)}, segment {name!r}"):
                check_span(start, end)
                raise UserError("its <recording> lacks the attribute 'audio'.")
        seconds, recording = None if end is None else end - start, name.split("/")[-2]
        utterances.append(
            Utterance(
                name, orth, audio, start, end, track, speaker, seconds, recording, may_be_mono=True, manifest=path
            )
        )
    refuse_duplicates(utterances)
    return with_distinct_recordings(utterances, lambda each: each.tag.rpartition("/")[0])
