"""RASR's options for a beam search without a lexicon, in librasr or in flf-tool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from returnn_tf.export.rasr.config_text import Sections

__all__ = ["RULED_OUT", "search_sections"]

RULED_OUT = 1e4
"""The cost of a label that cannot follow. RASR's pruning does not cope with infinity."""

# RASR cuts the beam at a bin of a histogram from the best score to the worst. Without a threshold, one hypothesis that
# is ruled out puts all others into the first bin, and the search becomes greedy.
_HISTOGRAM_BINS = 10_000
# Hypotheses at one frame compete on equal terms, so those a million times less likely are not worth making. Label by
# label, their lengths differ.
_SCORE_THRESHOLDS = {"timesync": 14, "labelsync": 1000}

_FLF_NETWORK: Sections = {
    "*.network": {"initial-nodes": "segment"},
    "*.network.segment": {"type": "speech-segment", "links": "1->recognizer:0"},
    "*.network.recognizer": {"type": "recognizer-v2", "links": "sink"},
    "*.network.sink": {"type": "sink"},
}


def search_sections(
    kind: Literal["timesync", "labelsync"], labels_file: str, beam_size: int, options: Mapping[str, Any]
) -> Sections:
    """A search that goes frame by frame or label by label, with further `options` of its algorithm."""
    algorithm = {
        "type": f"lexiconfree-{kind}-beam-search",
        "max-beam-size": beam_size,
        "score-threshold": _SCORE_THRESHOLDS[kind],
        "num-histogram-bins": _HISTOGRAM_BINS,
        **options,
    }
    return {**_FLF_NETWORK, "*.lexicon": {"file": f"vocab-text:{labels_file}"}, "*.search-algorithm": algorithm}
