"""Tiny models for the tests of fused searches, as layer dicts and in rf, with their scores in NumPy.

The input of each model is its logits. The label 0 begins and ends a text.
"""

import numpy as np
from ctc_paths import label_sequences
from path_sums import log_softmax

import returnn_tf.frontend as rf
from returnn_tf.engine.checkpoints.files import Checkpoint

WORDS = ["</s>", "a", "b"]
_random = np.random.default_rng(0)
LOGITS = [2 * _random.normal(size=(size, 4)).astype("float32") for size in (3, 0, 2)]
DECODER, LM, PREDICTION = (_random.normal(size=(size, size)).astype("float32") for size in (3, 3, 4))
"""Each of these models sums the rows of the labels so far."""


def next_log_probs(table, labels, first=0):
    return log_softmax(np.float64(table[[first, *labels]].sum(0)))


def text_log_prob(table, labels):
    ended = [*labels, 0]
    return sum(next_log_probs(table, ended[:index])[label] for index, label in enumerate(ended))


def ctc_texts(logits):
    """The log probability of each text. One that emits the end label has ended there."""
    totals = {}
    for labels, score in label_sequences(log_softmax(np.float64(logits)), 3).items():
        text = labels[: (*labels, 0).index(0)]
        totals[text] = np.logaddexp(totals.get(text, -np.inf), score)
    return totals


def labels_entry(words=WORDS):
    return {"sparse_dim": rf.Dim(len(words), name="words"), "vocab": {"labels": words, "unknown_label": None}}


def summing_layers(table, source):
    embed = {"class": "linear", "from": source, "n_out": len(table), "with_bias": False, "forward_weights_init": table}
    return {"embed": embed, "sum": {"class": "cumsum", "from": "embed"}}


class Summing(rf.Module):
    def __init__(self, table, vocab_dim):
        super().__init__()
        self.vocab_dim, self._rows = vocab_dim, rf.Dim(len(table), name="rows")
        self.table = rf.Parameter([self._rows, vocab_dim], initial=table)
        self.out_dim = vocab_dim

    def default_initial_state(self, *, batch_dims):
        return rf.zeros([*batch_dims, self.vocab_dim])

    def __call__(self, label, *, spatial_dim, state):
        rows = rf.gather(self.table, indices=rf.set_sparse_dim(label, self._rows), axis=self._rows)
        total = rows + state if spatial_dim == rf.single_step_dim else rf.cumsum(rows, spatial_dim=spatial_dim)
        return total, total


def language_model(kind, folder, words=WORDS):
    """The key `search_neural_lm`. Only its checkpoint has the table `LM`."""
    size, labels = len(words), labels_entry(words)
    zeros, table = np.zeros((size, size), "float32"), np.resize(LM, (size, size))
    config = {"extern_data": {"delayed": labels, "data": labels}, "model": f"{folder}/lm", "behavior_version": 21}
    if kind == "dict":
        output = {"class": "activation", "activation": "softmax", "from": "sum", "loss": "ce", "target": "data"}
        config["network"] = summing_layers(zeros, "data:delayed") | {"output": output}
    else:
        config["get_model"] = lambda **_: Summing(zeros, labels["sparse_dim"])
    Checkpoint(f"{folder}/lm.001").save({"embed/W" if kind == "dict" else "table/param": table}, 1)
    return {"config": config}


def _config(**keys):
    extern_data = {"data": {"dim": 4}, "classes": labels_entry()}
    return {"extern_data": extern_data, "allow_random_model_init": True, "behavior_version": 21, **keys}


def _rf_config(make_parts, **steps):
    config = _config(**steps)

    def get_model(**_):
        model = rf.Module()
        vars(model).update(make_parts(config["extern_data"]["classes"]["sparse_dim"]))
        return model

    return config | {"get_model": get_model}


_CTC = {"class": "activation", "activation": "softmax", "from": "data", "loss": "ctc", "target": "classes"}


def ctc_model(kind):
    def train_step(*, model, extern_data):
        labels, x = extern_data["classes"], extern_data["data"]
        dims = {"input_spatial_dim": x.dims[1], "targets_spatial_dim": labels.dims[1], "blank_index": 3}
        rf.ctc_loss(targets=labels, logits=x * 1.0, **dims).mark_as_loss("ctc")

    return _config(network={"output": _CTC}) if kind == "dict" else _rf_config(lambda _: {}, train_step=train_step)


def attention_model(kind, beam_size=20):
    def forward_step(*, model, extern_data):
        x, decoder = extern_data["data"], model.decoder

        def step(label, state):
            logits, state = decoder(label, spatial_dim=rf.single_step_dim, state=state)
            return rf.log_softmax(logits, axis=decoder.vocab_dim), state

        found = rf.beam_search(
            step,
            initial_state=decoder.default_initial_state(batch_dims=[rf.batch_dim]),
            batch_dims=[rf.batch_dim],
            vocab_dim=decoder.vocab_dim,
            beam_size=beam_size,
            bos_label=0,
            eos_label=0,
            max_seq_len=x.dims[1].get_size_tensor() + 1,
            ctc=rf.CtcPrefixScorer(x, in_spatial_dim=x.dims[1]),
        )
        found.labels.mark_as_default_output()
        found.scores.mark_as_output("scores")

    if kind == "rf":
        return _rf_config(lambda words: {"decoder": Summing(DECODER, words)}, forward_step=forward_step)
    rules = {"beam_size": beam_size, "input_type": "logits", "length_normalization": False, "initial_output": 0}
    unit = summing_layers(DECODER, "prev:output") | {
        "output": {"class": "choice", "from": "sum", "target": "classes", **rules},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    decoder = {"class": "rec", "from": [], "target": "classes", "unit": unit}
    return _config(network={"ctc": _CTC, "output": decoder | {"max_seq_len": "max_len_from('base:ctc') + 1"}})


class _Adding(rf.Module):
    """A joint network without parameters."""

    def __init__(self, class_dim):
        super().__init__()
        self.hidden_dim = class_dim

    def encoder_projection(self, x):
        return rf.replace_dim(x, in_dim=x.feature_dim, out_dim=self.hidden_dim)[0]

    def prediction_projection(self, x):
        return x

    def __call__(self, frames, outputs):
        return rf.combine_bc(frames, "+", outputs)


def transducer_model(kind, monotonic=True, **options):
    def parts(words):
        networks = {"prediction": Summing(PREDICTION, words + 1), "joint": _Adding(words + 1)}
        return {"transducer": rf.Transducer(words + 1, words, monotonic=monotonic, **networks)}

    def train_step(*, model, extern_data):
        labels, x = extern_data["classes"], extern_data["data"]
        dims = {"targets_spatial_dim": labels.dims[1], "in_spatial_dim": x.dims[1]}
        model.transducer.loss(x, targets=labels, **dims).mark_as_loss("transducer")

    if kind == "rf":
        return _rf_config(parts, train_step=train_step)
    networks = {
        "prediction": summing_layers(PREDICTION, "data") | {"output": {"class": "copy", "from": "sum"}},
        "joint": {"output": {"class": "combine", "kind": "add", "from": ["base:encoder", "base:prediction"]}},
    }
    layer = {"class": "transducer", "from": "data", "target": "classes", "loss": "as_is", "monotonic": monotonic}
    return _config(network={"output": layer | networks | options})


def transducer_log_probs(logits, frame, labels):
    return log_softmax(np.float64(logits[frame]) + PREDICTION[[3, *labels]].sum(0))
