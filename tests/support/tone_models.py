"""A language of three tones, and models of each kind that are built to understand it, with no training."""

import itertools

import numpy as np

import returnn_tf.frontend as rf

RATE, STEP = 8000, 160
PITCHES = {"do": 500, "re": 1000, "mi": 2000}
VOCAB = {"labels": ["</s>", *PITCHES], "unknown_label": None}
TONE_SECONDS = 0.24
SCORES, LABELS, KEYS = np.eye(11, dtype="float32")[:, :5], np.eye(11, dtype="float32")[:, 5:9], np.eye(11)[:, 9:]


def speak(words, pauses, rate=RATE):
    """The samples, and each word's start. `pauses` has the seconds before each word, and after the last."""
    time, parts, starts = np.arange(round(TONE_SECONDS * rate)) / rate, [], []
    for word, pause in zip([*words, None], pauses, strict=True):
        parts.append(np.zeros(round(pause * rate)))
        if word:
            starts.append(sum(map(len, parts)) / rate)
            parts.append(np.sin(2 * np.pi * PITCHES[word] * time) * (0.2 + 0.3 * np.hanning(len(time))))
    samples = np.concatenate(parts)
    return (samples + 1e-3 * np.random.default_rng(0).normal(size=len(samples))).astype("float32"), np.array(starts)


def random_words(count, seed=0):
    """None is like the one before it, so that they need no pauses."""
    return [list(PITCHES)[i] for i in np.cumsum(np.random.default_rng(seed).integers(1, 3, count)) % 3]


def features(*, audio, **_):
    """A label in the middle frame of each tone, even of a part of one, and else the blank.

    The columns are `SCORES` with the blank last, `LABELS` with the end label, and the `KEYS` with which the query
    [i, 1] finds label i.
    """
    frames = audio[: len(audio) // STEP * STEP].reshape(-1, STEP)
    levels = np.abs(np.fft.rfft(frames))[:, [pitch * STEP // RATE for pitch in PITCHES.values()]]
    tones = np.where(levels.max(axis=1) > 4, levels.argmax(axis=1) + 1, 0)
    edges = np.flatnonzero(np.diff(tones, prepend=-1, append=-1))
    middles = [(start + stop - 1) // 2 for start, stop in itertools.pairwise(edges) if tones[start]]
    result = np.zeros((len(frames), 11))
    result[:, 4], result[:, 10] = 9, -1e3
    for index, (frame, label) in enumerate([*((each, tones[each]) for each in middles), (-1, 0)]):
        result[frame, 5:9], result[frame, 9:] = 6 * np.eye(4)[label], [20 * index, -10 * index**2]
        result[frame, label] += 13 * bool(label)
    return result


CTC_CONFIDENCE = np.exp(13) / (np.exp(13) + np.exp(9) + 3)
ATTENTION_CONFIDENCE = np.exp(6) / (np.exp(6) + 3)


def config(*, ending=(), **keys):
    """Its corpus does not exist."""
    audio = {"features": features, "num_feature_filters": 11, "sample_rate": RATE, "peak_normalization": False}
    targets = VOCAB | {"seq_postfix": list(ending)}
    return {
        "dev": {"class": "AudioFileDataset", "path": "no-such-corpus", "audio": audio, "targets": targets},
        "extern_data": {"data": {"dim": 11}, "classes": {"dim": 4, "sparse": True, "available_for_inference": False}},
        "allow_random_model_init": True,
        "transcribe_max_seconds": 3,
        **keys,
    }


def _columns(matrix, source="data", **options):
    weights = {"forward_weights_init": np.float32(matrix), "with_bias": False, "n_out": matrix.shape[1]}
    return {"class": "linear", "from": source, "activation": None, **weights, **options}


_CTC_LAYER = _columns(SCORES, activation="softmax", loss="ctc", target="classes")


def dict_ctc(**keys):
    return config(network={"output": _CTC_LAYER}, **keys)


def dict_best_classes():
    network = {"ctc": _CTC_LAYER, "output": {"class": "reduce", "from": "ctc", "mode": "argmax", "axis": "F"}}
    return config(network=network)


def dict_attention(*, in_loop=True, with_ctc=False):
    unit = {
        "step": {"class": "cast", "from": ":i", "dtype": "float32"},
        "zero": _columns(np.zeros((4, 2)), "prev:output"),
        "query": {
            "class": "eval",
            "from": ["zero", "step"],
            "eval": "source(0) + source(1) * tf.constant([1.0, 0.0]) + tf.constant([0.0, 1.0])",
        },
        "context": {"class": "dot_attention", "from": "query", "base": "base:values", "base_ctx": "base:keys"},
        "probs": _columns(np.eye(4), "context", activation="softmax", target="classes", loss="ce"),
        "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2, "initial_output": 0},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    loop = {"unit": unit, "target": "classes", "max_seq_len": 20, "optimize_move_layers_out": not in_loop}
    network = {"keys": _columns(KEYS), "values": _columns(LABELS), "output": {"class": "rec", "from": [], **loop}}
    return config(network=network | ({"ctc": _CTC_LAYER} if with_ctc else {}), ending=[] if with_ctc else [0])


def dict_transducer():
    transducer = {
        "class": "transducer",
        "from": "scores",
        "target": "classes",
        "prediction": {"output": _columns(np.zeros((5, 5)))},
        "joint": {"output": _columns(np.eye(10)[:, :5])},
        "monotonic": True,
        "loss": "as_is",
    }
    return config(network={"scores": _columns(SCORES), "output": transducer})


_CLASSES, _KEY = rf.Dim(5, name="classes"), rf.Dim(2, name="key")


def _times(x, matrix, out_dim):
    return rf.matmul(x, rf.convert_to_tensor(np.float32(matrix), dims=[x.feature_dim, out_dim]), reduce=x.feature_dim)


def _rf_config(**keys):
    return config(get_model=lambda **_: rf.Module(), behavior_version=24, **keys)


def _mark(found):
    found.labels.mark_as_default_output()
    found.scores.mark_as_output("scores")


def rf_ctc():
    def train_step(*, extern_data, **_):
        x, y = extern_data["data"], extern_data["classes"]
        dims = {"input_spatial_dim": x.dims[1], "targets_spatial_dim": y.dims[1]}
        rf.ctc_loss(logits=_times(x, SCORES, _CLASSES), targets=y, blank_index=4, **dims).mark_as_loss("ctc")

    return _rf_config(train_step=train_step)


def rf_transducer():
    rules = {"blank_index": 4, "monotonic": True}

    def train_step(*, extern_data, **_):
        x, y = extern_data["data"], extern_data["classes"]
        logits = rf.expand_dim(_times(x, SCORES, _CLASSES), places := y.dims[1] + 1)
        dims = {"input_spatial_dim": x.dims[1], "targets_spatial_dim": y.dims[1], "label_position_dim": places}
        rf.rnnt_loss(logits=logits, targets=y, **dims, **rules).mark_as_loss("rnnt")

    def forward_step(*, extern_data, **_):
        networks = {"prediction": lambda label, state: (0 * rf.one_hot(label), state), "joint": lambda x, y: x + y}
        frames, time = _times(extern_data["data"], SCORES, _CLASSES), extern_data["data"].dims[1]
        _mark(
            rf.transducer_search(
                frames, in_spatial_dim=time, initial_state=None, class_dim=_CLASSES, **networks, **rules
            )
        )

    return _rf_config(train_step=train_step, forward_step=forward_step)


def rf_attention(*, in_loop=False):
    def attend(x, labels, step):
        first, second = (rf.convert_to_tensor(row, dims=[_KEY]) for row in np.eye(2, dtype="float32"))
        query = rf.combine_bc(rf.cast(step, "float32"), "*", first * 2**0.5) + second * 2**0.5
        return rf.dot_attention(query, _times(x, KEYS, _KEY), _times(x, LABELS, labels), key_dim=_KEY, axis=x.dims[1])

    def train_step(*, extern_data, **_):
        x, y = extern_data["data"], extern_data["classes"]
        steps = rf.combine_bc(0 * rf.set_sparse_dim(y, None), "+", rf.range_over_dim(y.dims[1]))
        if in_loop:
            like = rf.Tensor("logits", [rf.batch_dim, y.sparse_dim], "float32")
            body = lambda step, state: (attend(x, y.sparse_dim, step), state)  # noqa: E731
            logits, _, _ = rf.scan(spatial_dim=y.dims[1], xs=steps, ys=like, body=body)
        else:
            logits = attend(x, y.sparse_dim, steps)
        rf.cross_entropy(estimated=logits, estimated_type="logits", target=y, axis=y.sparse_dim).mark_as_loss("ce")

    def forward_step(*, extern_data, **_):
        x, labels = extern_data["data"], extern_data["classes"].sparse_dim
        _mark(
            rf.beam_search(
                lambda _, step: (rf.log_softmax(attend(x, labels, step), axis=labels), step + 1),
                initial_state=rf.zeros([rf.batch_dim], dtype="int32"),
                batch_dims=[rf.batch_dim],
                vocab_dim=labels,
                beam_size=2,
                bos_label=0,
                eos_label=0,
                max_seq_len=20,
            )
        )

    return _rf_config(train_step=train_step, forward_step=forward_step, ending=[0])
