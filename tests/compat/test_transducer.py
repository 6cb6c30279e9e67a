"""A transducer's full sum as configs write it: one unit for training and search, and the loss in an `eval` layer."""

import numpy as np
import pytest
from nets import assert_close, sequences

TRANSDUCER = """
    from TFUtil import Data
    from extern.HawkAaronWarpTransducer import rnnt_loss

    def full_sum(source, **_):
        scores, labels, frames = (source(n, as_data=True, auto_convert=False) for n in range(3))
        lengths = frames.get_sequence_lengths(), labels.get_sequence_lengths()
        return rnnt_loss(scores.get_placeholder_as_batch_major(), labels.placeholder, *lengths, blank_label=3)

    unit = {
        "frame": {"class": "copy", "from": "data:source"},
        "label": {
            "class": "masked_computation", "mask": "prev:emits", "from": "prev:output", "masked_from": "base:history",
            "unit": {"class": "linear", "n_out": 2, "with_bias": False},
        },
        "joint": {
            "class": "linear", "from": ["frame", "label"], "n_out": 4, "with_bias": False,
            "out_type": {"shape": (None, None, 4), "batch_dim_axis": 2, "time_dim_axis": 0},
        },
        "cost": {
            "class": "eval", "from": ["joint", "base:data:classes", "base:data"], "eval": full_sum,
            "out_type": lambda **_: Data("cost", shape=()), "loss": "as_is",
        },
        "output": {"class": "choice", "from": "joint", "target": "classes", "beam_size": 2, "initial_output": 0},
        "emits": {"class": "compare", "from": "output", "value": 3, "kind": "not_equal", "initial_output": True},
    }
    network = {
        "history": {"class": "prefix_in_time", "from": "data:classes", "prefix": 0},
        "output": {"class": "rec", "from": "data", "unit": unit},
    }
"""
VARIANTS = {
    "plain": "",
    "with an end and a target for search": """
        unit["end"] = {"class": "compare", "from": "output", "value": 0}
        network["output"]["target"] = "classes"
    """,
    "frames from outside": "unit['frame']['from'] = 'base:data'",
}


def cost(frames, labels, embedding, weights):
    def log_prob(t, u, label):
        logits = np.concatenate([frames[t], embedding[[0, *labels][u]]]) @ weights
        return logits[label] - np.logaddexp.reduce(logits)

    def rest(t, u):
        if t == len(frames):
            return 0.0 if u == len(labels) else -np.inf
        emit = log_prob(t, u, labels[u]) + rest(t, u + 1) if u < len(labels) else -np.inf
        return np.logaddexp(emit, log_prob(t, u, 3) + rest(t + 1, u))

    return -rest(0, 0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_sums_over_all_paths_and_counts_once(build, variant):
    net, batch = build(TRANSDUCER, VARIANTS[variant]), sequences((4, 6, 2))
    weights = net.params["output/rec/label/W"], net.params["output/rec/joint/W"]
    wanted = sum(cost(s["data"], s["classes"], *weights) for s in batch)
    assert_close(
        net(batch).losses["output/cost"], {"score": wanted, "error": None, "count": 3, "unalignable sequences": 0}
    )
