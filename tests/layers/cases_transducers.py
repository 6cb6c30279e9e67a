"""The layers that search with a transducer, against a plain search."""

import numpy as np
from layer_cases import Case
from path_sums import log_softmax
from transducer_paths import pruned

from returnn_tf.tensor import Dim, batch_dim

four, rows, beam, time = Dim(4, name="four"), Dim(4, name="rows"), Dim(2, name="beam"), Dim(name="own time")
BY_HYPOTHESIS = [batch_dim, beam]


def scores_with_a_table(x, p, s):
    """The joint network adds the last label's row of a table to the frame. Before the first label it adds nothing."""

    def log_probs(frame, labels):
        return log_softmax(x[frame] + (p["table/W"][labels[-1]] if labels else 0))

    return np.array([*(score for _, score in pruned(log_probs, len(x), 3, 2, 2)), -1e30][:2], "float32")


def constant(value, *dims):
    return {"class": "constant", "value": value, "shape": [*BY_HYPOTHESIS, *dims]}


CASES = [
    Case(
        "transducer_beam_search",
        {"class": "copy", "from": "search/scores"},
        scores_with_a_table,
        {
            "named": {"class": "reinterpret_data", "from": "x", "set_dim_tags": {"T": time, "F": four}},
            "table": {"class": "variable", "shape": [rows, four], "param_name": "W", "add_batch_axis": False},
            "label": constant(0),
            "no": constant(False),
            "zeros": constant(0.0, four),
            "search": {
                "class": "transducer_beam_search",
                "from": "named",
                "axis": time,
                "initial": {"last": "label", "is_new": "no", "row": "zeros"},
                "inputs": {"table": "table"},
                "body": {
                    "new": {"class": "gather", "from": "table", "position": "last", "axis": rows},
                    "next": {"class": "switch", "condition": "is_new", "true_from": "new", "false_from": "row"},
                },
                "state": {
                    "last": (BY_HYPOTHESIS, "last"),
                    "is_new": (BY_HYPOTHESIS, "is_new"),
                    "row": ([*BY_HYPOTHESIS, four], "next"),
                },
                "joint": {"sum": {"class": "combine", "kind": "add", "from": ["frame", "given"]}},
                "names": {"label": "last", "has_label": "is_new", "prediction": "row"}
                | {"frame": "frame", "joint_input": "given", "logits": "sum"},
                "class_dim": four,
                "label_dim": four,
                "rules": {"blank_index": -1, "max_labels_per_frame": 2, "monotonic": False},
            },
        },
        differentiable=False,
    ),
]
