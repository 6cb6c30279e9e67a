"""Small configs of each kind that RASR runs, and the model's own results for them."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from nets import RandomStore

from returnn_tf.cli.loading import load_config
from returnn_tf.cli.tools import compile_tf_graph
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.inference import fetch_hypotheses
from returnn_tf.engine.model import ModelRuntime, trace
from returnn_tf.engine.outputs import batch_major
from returnn_tf.export import verification
from returnn_tf.network import Mode
from returnn_tf.network.params import empty_state

_DICT = f"""
import runpy
decoders = runpy.run_path({str(Path(__file__).parents[2] / "tools" / "benchmarks" / "decoders.py")!r})
linear = decoders["linear"]
extern_data = {{"data": {{"dim": 4}}, "classes": {{"dim": 5, "sparse": True}}, "frames": {{"dim": 5, "sparse": True}}}}
"""
_RF = """
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim
behavior_version = 21
time, features, labels, width = Dim(None, name="time"), Dim(4, name="in"), Dim(5, name="labels"), Dim(8, name="width")
extern_data = {"data": {"dims": [batch_dim, time, features]}}
"""

DECODERS = {
    "attention": _DICT + """network = decoders["attention"](4, 1, 4, "max_len_from('base:encoder')")""",
    "transformer": _DICT
    + """network = decoders["transformer"](8, 1, 4, 6, heads=2, length_normalization_exponent=0.7, prob_scale=0.8)""",
    "transducer": _DICT + """network = decoders["transducer"](4, 1, 4, length_normalization=False)""",
    # A history that needs the label, a learned first state, the step's number and a stop that is not a label.
    "late": _DICT
    + """
network = {"output": {"class": "rec", "from": "data", "include_eos": True, "unit": {
    "output": {"class": "choice", "from": "logits", "input_type": "logits", "beam_size": 3, "initial_output": 2},
    "embed": linear("output", 4),
    "mixed": {"class": "combine", "kind": "add", "from": ["embed", "state", "data:source"]},
    "placed": {"class": "positional_encoding", "from": "mixed", "add_to_input": True},
    "seen": {"class": "self_attention", "from": "placed", "n_out": 4, "num_heads": 2, "total_key_dim": 4,
             "attention_left_only": True, "initial_output": 0.5},
    "state": {"class": "rnn_cell", "unit": "gru", "from": ["prev:seen", "data:source"], "n_out": 4,
              "initial_state": "var"},
    "logits": linear("state", 5),
    "end": {"class": "compare", "from": ["output", ":i"], "kind": "less"},
}}}""",
    "rf": _RF
    + """
class ModelRuntime(rf.Module):
    def __init__(self):
        self.encoder = rf.Linear(features, width)
        self.decoder = rf.TransformerDecoder(width, labels, width, num_layers=1, num_heads=2)

def get_model(**_):
    return ModelRuntime()

def forward_step(*, model, extern_data, **_):
    encoder = model.decoder.transform_encoder(model.encoder(extern_data["data"]), axis=time)

    def step(label, state):
        logits, state = model.decoder(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)
        return rf.log_softmax(logits, axis=labels), state

    found = rf.beam_search(
        step, initial_state=model.decoder.default_initial_state(batch_dims=[batch_dim]), batch_dims=[batch_dim],
        vocab_dim=labels, beam_size=3, bos_label=1, eos_label=0, max_seq_len=time.get_size_tensor(),
        length_normalization_exponent=1.0,
    )
    found.labels.mark_as_default_output()
    found.scores.mark_as_output("scores")
""",
}

# Additions to the decoders above. The second is for "attention".
CTC_HEAD = """
network["ctc"] = {"class": "softmax", "from": "encoder", "loss": "ctc", "target": "classes"}
forward_output_layer = "ctc"
"""
SELF_ATTENTION = """
unit = network["output"]["unit"]
unit["seen"] = {"class": "self_attention", "from": "state", "n_out": 4, "num_heads": 2, "total_key_dim": 4,
                "attention_left_only": True}
unit["readout"]["from"].append("seen")
"""

ACOUSTIC_MODELS = {
    "blstm": _DICT
    + """
network = decoders["attention"](4, 2, 1, 1)
network["output"] = {"class": "softmax", "from": "encoder", "loss": "ce", "target": "frames", "dropout": 0.5}
del network["keys"]""",
    "rf": _RF
    + """
def get_model(**_):
    return rf.LSTM(features, labels)

def forward_step(*, model, extern_data, **_):
    y, _ = model(extern_data["data"], state=model.default_initial_state(batch_dims=[batch_dim]), spatial_dim=time)
    y.mark_as_default_output()
""",
}

_WORDS = """
extern_data = {"data": {"dim": 5, "sparse": True}, "delayed": {"dim": 5, "sparse": True}}
KEEP = {"initial_state": "keep_over_epoch_no_init"}
"""
_RF_WORDS = """
extern_data = {"delayed": {"dims": [batch_dim, time], "sparse_dim": labels}}

def forward_step(*, model, extern_data, **_):
    def run(state):
        return model(extern_data["delayed"], spatial_dim=time, state=state)

    first = model.default_initial_state(batch_dims=[batch_dim])
    logits = rf.with_kept_state(run, initial_state=first, spatial_dim=time)
    rf.softmax(logits, axis=labels).mark_as_default_output()
"""

LANGUAGE_MODELS = {
    "lstm": _DICT
    + _WORDS
    + """
network = {
    "embed": linear("data:delayed", 4),
    "first": {"class": "rec", "unit": "nativelstm2", "from": "embed", "n_out": 6, **KEEP},
    "second": {"class": "rec", "unit": "standardlstm", "from": "first", "n_out": 3, **KEEP},
    "output": {"class": "softmax", "from": "second", "loss": "ce", "target": "data"},
}""",
    "transformer": _DICT
    + _WORDS
    + """
extern_data["known"] = {"shape": (), "dtype": "int32"}
attention = {"class": "self_attention", "n_out": 4, "num_heads": 2, "total_key_dim": 6, **KEEP}
attention["attention_left_only"] = True
network = {"output": {"class": "rec", "from": "data:delayed", "target": "data", "unit": {
    "embed": linear("data:source", 4),
    "placed": {"class": "positional_encoding", "from": "embed", "add_to_input": True, "offset": "base:data:known"},
    "first": {**attention, "from": "placed", "state_var_lengths": "base:data:known"},
    "second": {**attention, "from": ["placed", "first"]},
    "output": {"class": "softmax", "from": "second", "loss": "ce", "target": "data"},
}}}""",
    "rf lstm": _RF
    + _RF_WORDS
    + """
class ModelRuntime(rf.Module):
    def __init__(self):
        self.embed, self.lstm = rf.Embedding(labels, width), rf.LSTM(width, labels)

    def default_initial_state(self, *, batch_dims):
        return rf.State(h=rf.zeros([*batch_dims, labels]) + 0.5, c=rf.zeros([labels]) - 1.0)

    def __call__(self, words, **arguments):
        return self.lstm(self.embed(words), **arguments)

def get_model(**_):
    return ModelRuntime()
""",
    "rf transformer": _RF
    + _RF_WORDS
    + """
def get_model(**_):
    return rf.TransformerDecoder(None, labels, width, num_layers=1, num_heads=2)
""",
}

LABELS = """
words = {"vocab_file": None, "labels": ["a", "b c", "#", "d"], "unknown_label": None}
extern_data = {"data": {"dim": 4}, "classes": {"dim": 4, "sparse": True, "vocab": words}}
def linear(source, n_out, **options):
    return {"class": "linear", "from": source, "n_out": n_out, "activation": None, **options}
"""
CTC = """
network = {
    "fw": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 40},
    "bw": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 40, "direction": -1},
    "wide": linear(["fw", "bw"], 64),
    "norm": {"class": "layer_norm", "from": "wide"},
    "output": {"class": "softmax", "from": "norm", "loss": "ctc", "loss_opts": {"ctc_opts": {"blank_index": 3}}},
}
"""
TRANSDUCER = """
network = {"encoder": linear("data", 3), "output": {"class": "rec", "from": "encoder", "include_eos": True, "unit": {
    "output": {"class": "choice", "from": "probs", "beam_size": 3, "initial_output": 4, "length_normalization": False},
    "emitted": {"class": "compare", "from": "output", "value": 4, "kind": "not_equal", "initial_output": False},
    "last": {"class": "switch", "condition": "emitted", "true_from": "embed", "false_from": "prev:last"},
    "embed": linear("output", 3),
    "probs": {"class": "softmax", "from": ["data:source", "prev:last"], "n_out": 5},
}}}
"""


class _StatelessStore(RandomStore):
    def state(self, name, size, per_epoch):
        return empty_state(size)


class Trained:
    """A config file in `folder`, and its model with random parameters. `save` writes those to `prefix`."""

    def __init__(self, folder, text):
        self.path, self.prefix = Path(folder, "my.config"), str(Path(folder, "model.001"))
        self.path.write_text(text)
        self.config = load_config([self.path], {})
        self.model, self.store = ModelRuntime(self.config, None), _StatelessStore()

    def save(self):
        Checkpoint(self.prefix).save(self.store.variables, 0)

    def compile(self, *flags, name="graph.meta"):
        """The path of the graph that compile_tf_graph.py writes."""
        path = str(self.path.with_name(name))
        assert compile_tf_graph.main([str(self.path), "--output_file", path, *map(str, flags)]) == 0
        return path

    def n_best_lists(self, sequences):
        """For each sequence the pairs of a score and labels, as `task = "search"` fetches them."""
        mode = Mode(losses=False, search=True)
        graph = self.model.resolve(mode, ["output"])
        found = self._run(mode, lambda run, net: fetch_hypotheses(run, net, graph, "output"), "data", sequences)
        return [
            [(score, each.unpadded(0, k).tolist()) for k, score in enumerate(each.scores[0].tolist()) if score > -1e20]
            for each in found
        ]

    def outputs(self, sequences, key="data"):
        """The layer "output" for each sequence alone, and from the start."""

        def fetch(run, network):
            return batch_major(run, network["output"], "output")[0]

        return [each[0] for each in self._run(Mode(losses=False), fetch, key, sequences)]

    def _run(self, mode, fetch, key, sequences):
        step = trace(self.config, self.model.resolve(mode, ["output"]), self.store, fetch, train=False)
        zeros = {name: tf.zeros([1], tf.int32) for name, like in step.templates.items() if len(like.dims) == 1}
        for x in sequences:
            batch = {key: tf.constant(x[None]), f"{key}_lengths": tf.constant([len(x)]), **zeros}
            yield tf.nest.map_structure(np.asarray, step.function(batch, tf.constant(0, tf.int64))[1])


@contextmanager
def cheap_checks(monkeypatch):
    """Compiled graphs are checked in this process and on one batch, and nothing here is optimized before it runs."""
    monkeypatch.setattr(verification, "LENGTHS", [(7, 4)])
    monkeypatch.setattr(verification, "run_fresh", lambda function, *arguments: function(*arguments))
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.debugging.disable_traceback_filtering()
    yield
    tf.debugging.enable_traceback_filtering()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def features(*lengths, size=4):
    return [np.random.default_rng(length).normal(size=(length, size)).astype("float32") for length in lengths]
