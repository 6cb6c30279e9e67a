"""The layers behind rf's coarse primitives: linear maps, norms, attention, the step of an LSTM, and a search."""

import numpy as np
from layer_cases import Case, sigmoid, softmax

from returnn_tf.tensor import Dim, batch_dim

three, four, eight = (Dim(size, name=f"n{size}") for size in (3, 4, 8))
beam, slot, steps, width, vocab = (Dim(2, name=name) for name in ("beam", "slot", "steps", "width", "vocab"))
head, time, key_time = Dim(1, name="head"), Dim(name="own time"), Dim(name="key time")
NAMED = {"named": {"class": "reinterpret_data", "from": "x", "set_dim_tags": {"T": time, "F": four}}}
SUM = {**NAMED, "sum": {"class": "reduce", "from": "named", "mode": "sum", "axis": time}}
SLOTS = np.int32([[0, 1], [1, 1]])


def weights(*shape):
    return {"class": "variable", "shape": list(shape), "param_name": "W"}


def reshaped(*dims):
    return {"class": "reshape", "from": "sum", "in_dims": [four], "out_dims": list(dims)}


def per_sequence(name, value):
    """`value` with the batch dim in front."""
    spread = {"class": "expand_dims", "from": f"{name}_once", "dim": batch_dim, "depends_on": ["x"]}
    order = {"class": "transpose", "from": f"{name}_spread", "perm": [batch_dim, *value["shape"]]}
    return {f"{name}_once": value, f"{name}_spread": spread, name: order}


def normalized(x, p, rms):
    centred = x if rms else x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.1) * p["g/W"] + p["b/W"]


def lstm_step(x, p, s):
    gates = x @ p["w/W"] + p["r/W"] @ p["h/W"]
    forget_gate, output_gate, candidate, input_gate = np.split(gates, 4, -1)
    c = sigmoid(forget_gate + 0.5) * p["c/W"] + sigmoid(input_gate) * np.tanh(candidate)
    return sigmoid(output_gate) * np.tanh(c)


def attended(x, causal):
    return np.array(
        [softmax(0.3 * x[:end] @ x[t]) @ x[:end] for t in range(len(x)) for end in [t + 1 if causal else None]]
    )


def own_frames(stored):
    return np.array([[stored[t, each, 0] for t, each in enumerate(row)] for row in SLOTS])


def attended_with_cache(x, p, s):
    now = x.sum(0).reshape(2, 1, 2)
    keys, values = (np.concatenate([own_frames(p[f"{name}_once/W"]), now], 1) for name in ("keys", "values"))
    return softmax(now @ keys.swapaxes(1, 2) / np.sqrt(2)) @ values


def best_of_two_labels(x, p, s):
    """A beam of 2 over two steps, in which the label 0 ends a hypothesis."""
    table = x.sum(0).reshape(2, 2)
    return np.sort([table[1, 0], *(table[1, 1] + table[1])])[::-1][:2]


KEYS = {**NAMED, "keys": {"class": "reinterpret_data", "from": "named", "set_dim_tags": {time: key_time}}}
ATTENTION = {"class": "scaled_dot_attention", "from": "named", "keys": "keys", "values": "keys", "scale": 0.3}
CACHE = {
    **per_sequence("keys", weights(eight, slot, head, width)),
    **per_sequence("slots", {"class": "constant", "value": SLOTS, "shape": [beam, steps], "dtype": "int32"}),
}

CASES = [
    *(
        Case(
            f"weighted_linear, transposed: {transposed}",
            {"class": "weighted_linear", "from": "named", "weights": "w", "bias": "b", "new_dim": three},
            lambda x, p, s, transposed=transposed: x @ (p["w/W"].T if transposed else p["w/W"]) + p["b/W"],
            {**NAMED, "w": weights(three, four) if transposed else weights(four, three), "b": weights(three)},
        )
        for transposed in (False, True)
    ),
    *(
        Case(
            f"weighted_layer_norm, rms: {rms}",
            {"class": "weighted_layer_norm", "from": "named", "scale": "g", "bias": "b", "epsilon": 0.1, "rms": rms},
            lambda x, p, s, rms=rms: normalized(x, p, rms),
            {**NAMED, "g": weights(four), "b": weights(four)},
        )
        for rms in (False, True)
    ),
    Case(
        "fused_dropout that drops nothing",
        {"class": "fused_dropout", "from": "swish", "rate": 0.0, "scale": 0.5, "residual": "x"},
        lambda x, p, s: x + 0.5 * x * sigmoid(x),
        {"swish": {"class": "activation", "from": "x", "activation": "swish"}},
        in_loop=True,
    ),
    Case(
        "weighted_batch_norm of parameters, which are the same for all sequences",
        {"class": "combine", "kind": "add", "from": ["named", "mixed"]},
        lambda x, p, s: x + (normalized(p["w/W"].T, {"g/W": 1, "b/W": 0}, False).T * p["g/W"]).max(0),
        {
            **NAMED,
            "w": weights(three, four),
            "g": weights(four),
            "norm": {"class": "weighted_batch_norm", "from": "w", "axis": four, "scale": "g", "epsilon": 0.1},
            "mixed": {"class": "reduce", "from": "norm", "mode": "max", "axis": three},
        },
    ),
    Case(
        "weighted_lstm_step",
        {
            "class": "weighted_lstm_step",
            "from": "gates",
            "h": "h",
            "c": "c",
            "recurrent_weights": "r",
            "gate_order": "foji",
            "forget_bias": 0.5,
        },
        lstm_step,
        {
            **NAMED,
            "w": weights(four, eight),
            "gates": {"class": "weighted_linear", "from": "named", "weights": "w", "new_dim": eight},
            "h": weights(width),
            "c": weights(width),
            "r": weights(eight, width),
        },
    ),
    *(
        Case(
            f"scaled_dot_attention, causal: {causal}",
            {**ATTENTION, "key_dim": four, "axis": key_time, "causal_dim": time if causal else None},
            lambda x, p, s, causal=causal: attended(x, causal),
            KEYS,
        )
        for causal in (False, True)
    ),
    Case(
        "cached_attention",
        {
            "class": "cached_attention",
            "from": "now",
            "key": "now",
            "value": "now",
            "keys": "keys",
            "values": "values",
            "slots": "slots",
            "capacity_dim": eight,
            "history_dim": three,
        },
        attended_with_cache,
        {
            **SUM,
            **CACHE,
            **per_sequence("values", weights(eight, slot, head, width)),
            "now": reshaped(beam, head, width),
        },
    ),
    Case(
        "read_kv_cache",
        {"class": "read_kv_cache", "from": "keys", "slots": "slots"},
        lambda x, p, s: own_frames(p["keys_once/W"])[:, None],
        CACHE,
    ),
    Case(
        "beam_search",
        {"class": "copy", "from": "search/scores"},
        best_of_two_labels,
        {
            **SUM,
            **per_sequence("start", {"class": "constant", "value": np.int32([1, 1]), "shape": [beam]}),
            "table": reshaped(width, vocab),
            "limit": {"class": "constant", "value": 2},
            "search": {
                "class": "beam_search",
                "initial": {"last": "start"},
                "inputs": {"table": "table"},
                "body": {"row": {"class": "gather", "from": "table", "position": "last", "axis": width}},
                "state": {"last": ([batch_dim, beam], "last")},
                "label": "last",
                "log_probs": "row",
                "vocab_dim": vocab,
                "eos_label": 0,
                "max_seq_len": "limit",
            },
        },
    ),
]
