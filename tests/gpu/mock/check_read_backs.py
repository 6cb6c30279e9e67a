"""How often the host waits for the GPU. What a step of a loop costs is the difference between two lengths."""

import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from mock_gpu import recording
from nets import Net, assert_close, sequences

import returnn_tf.frontend as rf
from returnn_tf.tensor import Target

RF = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "frontend/test_conformance.py")))
DECODER = {
    "embed": {"class": "linear", "from": "prev:output", "n_out": 4},
    "history": {"class": "self_attention", "from": "embed", "num_heads": 1, "total_key_dim": 2, "n_out": 2}
    | {"attention_left_only": True},
    "state": {"class": "rec", "unit": "nativelstm2", "from": ["history", "prev:context"], "n_out": 64},
    "query": {"class": "linear", "from": "state", "n_out": 4},
    "context": {"class": "dot_attention", "from": "query", "base": "base:data", "base_ctx": "base:data"},
    "probs": {"class": "softmax", "from": ["state", "context"], "target": "frames", "loss": "ce"},
    "output": {"class": "choice", "from": "probs", "target": "frames", "beam_size": 2, "initial_output": 0},
}


def counted(function):
    """The result, and the read-backs on the way to it. Those of the results themselves have no edge of a graph."""
    with recording() as journal:
        result = function()
    return result, [event for event in journal.read_backs if event.name != "copy"]


def frequent(events):
    return str([each for each in Counter(event.name for event in events).items() if each[1] > 9])


def on_cpu(net, layers, monkeypatch, **options):
    with monkeypatch.context() as patch, tf.device("CPU"):
        patch.setattr(tf.config, "get_visible_devices", lambda kind: [])
        return Net(layers, store=net.store, target=Target("cpu"), **options)


def test_a_blstm_with_ctc_reads_back_as_often_whatever_its_length():
    lstms = {str(way): {"class": "rec", "unit": "nativelstm2", "n_out": 3, "direction": way} for way in (1, -1)}
    output = {"class": "softmax", "from": list(lstms), "loss": "ctc", "target": "classes"}
    net = Net({**lstms, "output": output}, gradients=True, train=True)
    short, long = (counted(lambda n=n: net(sequences([n, 4])))[1] for n in (5, 40))
    assert len(short) == len(long) <= 30, long


def test_a_decoder_in_training_never_reads_back_in_a_step(monkeypatch):
    loop = {"class": "rec", "from": [], "unit": DECODER, "target": "frames", "optimize_move_layers_out": False}
    net = Net({"output": loop}, gradients=True, train=True)
    (found, short), (_, long) = (counted(lambda n=n: net(sequences([n, 2]))) for n in (4, 14))
    assert len(long) == len(short), frequent(long)
    wanted = on_cpu(net, {"output": loop}, monkeypatch, gradients=True, train=True)(sequences([4, 2]))
    assert_close([found.objective, found.gradients], [wanted.objective, wanted.gradients])


def test_a_search_reads_back_once_in_a_step(monkeypatch):
    unit = DECODER | {"end": {"class": "compare", "from": "output", "value": 9}}
    loop = {"class": "rec", "from": [], "unit": unit, "target": "frames", "max_seq_len": "max_len_from('base:data')"}
    net = Net({"output": loop}, search=True)
    (found, short), (longest, long) = (counted(lambda n=n: net(sequences([n, 2]))) for n in (4, 14))
    assert len(longest.output[0][0]) == 14 and len(long) - len(short) <= 10, frequent(long)
    wanted = on_cpu(net, {"output": loop}, monkeypatch, search=True)(sequences([4, 2]))
    assert_close([found.output, found.scores], [wanted.output, wanted.scores])


def test_a_search_in_rf_reads_back_once_in_a_step():
    rf.init_forward_step_run_ctx()
    vocab, features, time, batch = rf.Dim(5), rf.Dim(4), rf.Dim(3), rf.Dim(2)
    decoder = rf.TransformerDecoder(features, vocab, 4, num_layers=1, num_heads=1)
    for index, parameter in enumerate(decoder.parameters()):
        parameter.assign(np.float32(np.random.default_rng(index).normal(size=parameter.batch_shape)))
    source = rf.convert_to_tensor(
        np.float32(np.random.default_rng(0).normal(size=[2, 3, 4])), dims=[batch, time, features]
    )

    def search(source, limit):
        encoder = decoder.transform_encoder(source, axis=time)

        def step(label, state):
            logits, state = decoder(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)
            return rf.log_softmax(rf.where(rf.range_over_dim(vocab) == 1, -99.0, logits), axis=vocab), state

        first = decoder.default_initial_state(batch_dims=[batch])
        options = {"vocab_dim": vocab, "beam_size": 2, "bos_label": 0, "eos_label": 1, "max_seq_len": limit}
        found = rf.beam_search(step, initial_state=first, batch_dims=[batch], **options)
        return found.scores.copy_transpose([batch, found.beam_dim])

    limits = [rf.convert_to_tensor(np.int32(n), dims=[]) for n in (3, 13)]
    compiled = rf.compile(search, source, limits[0], model=decoder)
    (found, short), (_, long) = (counted(lambda n=n: compiled(source, n)) for n in limits)
    assert len(long) - len(short) == 10, frequent(long)
    assert_close(found.raw_tensor, search(source, limits[0]).raw_tensor)
    rf.reset_run_ctx()


def test_a_decoder_in_rf_reads_back_once_in_a_step_of_training():
    vocab, hidden, time = rf.Dim(5), rf.Dim(3), rf.Dim(None)
    model = rf.Module()
    model.embed, model.lstm = rf.Embedding(vocab, hidden), rf.LSTM(hidden, hidden)

    def labels_of(length):
        rf.batch_dim.dyn_size_ext = rf.convert_to_tensor(np.int32(2), dims=[])
        time.dyn_size_ext = rf.convert_to_tensor(np.int32([length, 2]), dims=[rf.batch_dim])
        return rf.convert_to_tensor(np.ones([2, length], "int32"), dims=[rf.batch_dim, time], sparse_dim=vocab)

    def gradient(labels):
        def body(label, state):
            return model.lstm(model.embed(label) * scale, state=state, spatial_dim=rf.single_step_dim)

        scale, first = (
            rf.cast(rf.reduce_max(labels, axis=time), "float32"),
            model.lstm.default_initial_state(batch_dims=[rf.batch_dim]),
        )
        frame = rf.Tensor("frame", [rf.batch_dim, hidden], "float32")
        y, _, _ = rf.scan(spatial_dim=time, xs=labels, ys=frame, initial=first, body=body)
        return RF.gradient_in_graph([y], scale)

    rf.init_train_step_run_ctx(train_flag=True)
    compiled = rf.compile(gradient, labels_of(4), model=model, train=True)
    (found, short), (_, long) = (counted(lambda n=n: compiled(labels_of(n))) for n in (4, 14))
    rf.reset_run_ctx()
    assert found.raw_tensor.all()
    assert len(long) - len(short) <= 10, frequent(long)
