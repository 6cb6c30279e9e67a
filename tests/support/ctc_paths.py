"""CTC by brute force: every path through a few frames."""

import collections
import itertools

import numpy as np


def collapsed(path, blank, label_loop=True):
    return tuple(int(k) for k in ([k for k, _ in itertools.groupby(path)] if label_loop else path) if k != blank)


def label_sequences(log_probs, blank, label_loop=True):
    """The log probability of each label sequence, likeliest first."""
    totals = collections.defaultdict(lambda: -np.inf)
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        labels = collapsed(path, blank, label_loop)
        totals[labels] = np.logaddexp(totals[labels], log_probs[range(len(path)), path].sum())
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
