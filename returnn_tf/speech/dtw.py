"""The frames of labels from attention weights, by dynamic time warping (Sakoe and Chiba, 1978)."""

from __future__ import annotations

import numpy as np

__all__ = ["label_spans"]


def label_spans(similarity: np.ndarray) -> np.ndarray:
    """Divide the frames among the labels, along the monotonic path with the greatest sum of `similarity`.

    The path leads from the first label and frame to the last ones. Each step goes to the next label, the next frame,
    or both. So there may be more labels than frames.

    Args:
        similarity: [labels, frames], finite: attention weights, perhaps standardised.

    Returns:
        [labels, 2]: each label's first frame, and the first one of the next label or the number of frames.
    """
    num_labels, num_frames = similarity.shape
    if not (num_labels and num_frames):
        return np.zeros((num_labels, 2), int)
    # best[i, j + 1] is the sum of the best path to label i and frame j.
    best = np.full((num_labels, num_frames + 1), -np.inf)
    # entering[i, j] is that of the best path that comes to label i at frame j, less the sum of its row before j.
    entering = np.full((num_labels, num_frames), -np.inf)
    entering[0, 0] = 0
    for label, row in enumerate(similarity.astype(np.float64)):
        sums = np.cumsum(row)
        if label:
            entering[label] = np.maximum(best[label - 1, 1:], best[label - 1, :-1]) - (sums - row)
        best[label, 1:] = np.maximum.accumulate(entering[label]) + sums

    starts, last = np.zeros(num_labels, int), num_frames - 1
    for label in range(num_labels - 1, 0, -1):
        starts[label] = start = entering[label, : last + 1].argmax()
        last = start - 1 if best[label - 1, start] >= best[label - 1, start + 1] else start
    return np.stack([starts, np.append(starts[1:], num_frames)], axis=1)
