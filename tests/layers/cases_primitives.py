"""The layers that rf compiles to, as a network dict uses them. tests/frontend has many more cases for them."""

import numpy as np
from layer_cases import Case, sigmoid

from returnn_tf.tensor import Dim, batch_dim

two, three, four, five, eight = (Dim(size, name=f"n{size}") for size in (2, 3, 4, 5, 8))
taps, time, rounds = Dim(3, name="taps"), Dim(name="own time"), Dim(name="rounds")
NAMED = {"named": {"class": "reinterpret_data", "from": "x", "set_dim_tags": {"T": time, "F": four}}}
LENGTH = {"length": {"class": "length", "from": "x"}}
BEST = {"best": {"class": "reduce", "from": "x", "mode": "argmax", "axis": "F"}}


def plus(*names):
    return {"class": "combine", "from": list(names), "kind": "add"}


def as_float(name):
    return {"class": "cast", "from": name, "dtype": "float32"}


def weights(*shape):
    return {"class": "variable", "shape": list(shape), "param_name": "W"}


def windows(x, size):
    padded = np.pad(x, [(size - 1, 0), (0, 0)])
    return np.array([padded[t : t + size] for t in range(len(x))])


def lstm(x, p, s):
    h = c = p["h/W"]
    outputs = []
    for frame in x:
        input_gate, forget_gate, candidate, output_gate = np.split(p["w/W"] @ frame + p["r/W"] @ h + p["b/W"], 4)
        c = sigmoid(forget_gate) * c + sigmoid(input_gate) * np.tanh(candidate)
        outputs.append(h := sigmoid(output_gate) * np.tanh(c))
    return np.array(outputs)


def paths_of_one_label(x, label):
    """All paths that emit `label` once, with their log probabilities."""
    logs, frames = x - np.logaddexp.reduce(x, 1, keepdims=True), np.arange(len(x))
    paths = [np.where((a <= frames) & (frames <= b), label, 3) for a in frames for b in frames[a:]]
    return paths, [logs[frames, path].sum() for path in paths]


ONE_LABEL = {"label": {"class": "crop", "from": "data:classes", "axis": "T", "new_dim": Dim(1, name="one")}}
CTC = {"from": [], "logits": "x", "targets": "label", "targets_spatial_dim": "dim:1"}


def best_path(x, p, s):
    paths, scores = paths_of_one_label(x, s["classes"][0])
    return paths[np.argmax(scores)]


CASES = [
    Case(
        "constant and variable",
        plus("x", "c", "v"),
        lambda x, p, s: x + [1, 2, 3, 4] + p["v/v"],
        {"c": {"class": "constant", "value": [1.0, 2, 3, 4]}, "v": {"class": "variable", "shape": [4]}},
    ),
    Case(
        "variable_assign",
        plus("x", "set"),
        lambda x, p, s: x + 2,
        {
            "v": weights(),
            "c": {"class": "constant", "value": 2.0},
            "set": {"class": "variable_assign", "var": "v", "value": "c"},
        },
        differentiable=False,
    ),
    Case(
        "random",
        {"class": "compare", "from": ["x", "raised"], "kind": "less_equal"},
        lambda x, p, s: np.ones_like(x, bool),
        {"noise": {"class": "random", "shape": [4], "distribution": "uniform"}, "raised": plus("x", "noise")},
        differentiable=False,
    ),
    Case(
        "positions, lengths and the step",
        plus("x", "a", "b", "c"),
        lambda x, p, s: x + np.arange(len(x))[:, None] + len(x),
        {
            **LENGTH,
            "range": {"class": "range_in_axis", "from": "x", "axis": "T"},
            "step": {"class": "global_train_step"},
            "a": as_float("range"),
            "b": as_float("length"),
            "all_steps": {"class": "sum_over_replicas", "from": "step"},
            "c": as_float("all_steps"),
        },
    ),
    Case(
        "range_from_length",
        {"class": "gather", "position": "range", "axis": "T"},
        lambda x, p, s: x[: len(s["classes"])],
        {"size": {"class": "length", "from": "data:classes"}, "range": {"class": "range_from_length", "from": "size"}},
    ),
    Case(
        "reshape and transpose",
        {"class": "reshape", "from": "turned", "in_dims": [two, three], "out_dims": [Dim(6)]},
        lambda x, p, s: np.tile(x[:, :3], 2),
        {
            "cut": {"class": "crop", "from": "x", "axis": "F", "new_dim": three},
            "wide": {"class": "expand_dims", "from": "cut", "dim": two},
            "turned": {"class": "transpose", "from": "wide", "perm": ["B", "T", two, three]},
        },
    ),
    Case(
        "crop and join",
        {"class": "join", "from": ["x", "cut"], "axes": ["F", "F"], "new_dim": Dim(9)},
        lambda x, p, s: np.c_[x, np.full([len(x), 2], 7), x[:, :3]],
        {"cut": {"class": "crop", "from": "x", "axis": "F", "start": -2, "new_dim": five, "value": 7}},
    ),
    Case(
        "scatter_nd",
        {"class": "scatter_nd", "position": "places", "position_axis": four, "out_spatial_dim": two, "from": "named"},
        lambda x, p, s: np.c_[x[:, 1], x[:, 0] + x[:, 3]],
        {**NAMED, "places": {"class": "constant", "value": [1, 0, -1, 1], "shape": [four]}},
    ),
    Case("top_k", {"class": "top_k", "axis": "F", "k": 2}, lambda x, p, s: -np.sort(-x)[:, :2], in_loop=True),
    Case(
        "checks and gradients",
        {"class": "identity", "from": "scaled", "after": ["check"]},
        lambda x, p, s: x,
        {
            "equal": {"class": "compare", "from": ["x", "x"]},
            "check": {"class": "assert", "from": "equal", "message": "NaN"},
            "turned": {"class": "scaled_grad", "from": "x", "scale": -2.0},
            "scaled": {"class": "scaled_grad", "from": "turned", "scale": -0.5},
        },
    ),
    Case(
        "filter_windows",
        {
            "class": "filter_windows",
            "from": "named",
            "filter": "w",
            "windows": [(time, time, 3, 1, 1, 2)],
            "new_dim": two,
        },
        lambda x, p, s: np.einsum("tki,oik->to", windows(x, 3), p["w/W"]),
        {**NAMED, "w": weights(two, four, taps)},
    ),
    Case(
        "pool_windows",
        {"class": "pool_windows", "from": "named", "mode": "avg", "windows": [(time, time, 2, 1, 1, 1)]},
        lambda x, p, s: windows(x, 2).mean(1),
        NAMED,
    ),
    Case(
        "rfft",
        {"class": "activation", "from": "spectrum", "activation": "abs"},
        lambda x, p, s: np.abs(np.fft.rfft(x, 8)),
        {"spectrum": {"class": "rfft", "from": "x", "fft_length": 8, "new_dim": five}},
    ),
    Case(
        "weighted_lstm",
        {
            "class": "weighted_lstm",
            "from": "named",
            "h": "h",
            "c": "h",
            "weights": "w",
            "recurrent_weights": "r",
            "bias": "b",
        },
        lstm,
        {**NAMED, "h": weights(two), "w": weights(eight, four), "r": weights(eight, two), "b": weights(eight)},
    ),
    Case(
        "ctc_loss",
        {"class": "ctc_loss", **CTC},
        lambda x, p, s: -np.logaddexp.reduce(paths_of_one_label(x, s["classes"][0])[1]),
        ONE_LABEL,
    ),
    Case("ctc_best_path", {"class": "ctc_best_path", **CTC}, best_path, ONE_LABEL, differentiable=False),
    Case(
        "edit_distance",
        {"class": "edit_distance", "from": [], "a": "best", "b": "label", "b_spatial_dim": "dim:1"},
        lambda x, p, s: len(x) - (s["classes"][0] in x.argmax(1)),
        {**BEST, **ONE_LABEL},
        differentiable=False,
    ),
    Case(
        "branch",
        {"class": "copy", "from": "chosen/y"},
        lambda x, p, s: np.tanh(x),
        {
            "no": {"class": "constant", "value": False},
            "chosen": {
                "class": "branch",
                "condition": "no",
                "inputs": {"v": "x"},
                "if_true": {},
                "if_false": {"squashed": {"class": "activation", "from": "v", "activation": "tanh"}},
                "results": {"y": ("v", "squashed")},
            },
        },
    ),
    Case(
        "while_loop",
        {"class": "gather", "from": "loop/all", "axis": rounds, "position": 1},
        lambda x, p, s: 3 * x,
        {
            "yes": {"class": "constant", "value": True},
            "one": {"class": "constant", "value": 1},
            **NAMED,
            "loop": {
                "class": "while_loop",
                "initial": {"more": "yes", "n": "one", "sum": "named"},
                "inputs": {"v": "named", "one": "one"},
                "body": {
                    "m": plus("n", "one"),
                    "go": {"class": "compare", "from": "m", "kind": "less", "value": 3},
                    "new": plus("sum", "v"),
                },
                "state": {"more": ([], "go"), "n": ([], "m"), "sum": ([batch_dim, time, four], "new")},
                "condition": "more",
                "stacks": {"all": ([batch_dim, time, four], "float32", "new")},
                "steps_dim": rounds,
            },
        },
    ),
]
