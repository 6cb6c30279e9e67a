"""Scripts that drive the engine and the datasets themselves."""

import contextvars

import tensorflow as tf

from returnn_tf.base.log import terminal_logging

DATA = {"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 5, "seq_len": 4}


def test_a_script_trains_on_its_own_dataset(load, tmp_path):
    script = f"""
        from returnn.config import Config
        from returnn.datasets import init_dataset
        from returnn.tf.engine import Engine

        own = Config(dict(batch_size=8, num_epochs=1, model={str(tmp_path / "model")!r}))
        own.set("network", dict(output={{"class": "softmax", "loss": "ce"}}))
        engine = Engine(own)
        engine.init_train_from_config(train_data=init_dataset({DATA}))
        engine.train()
    """
    with terminal_logging():
        load(script)
    assert tf.train.load_variable(str(tmp_path / "model.001"), "global_step") == 3


def test_a_script_loads_a_config_and_goes_through_its_batches(load, tmp_path):
    (tmp_path / "other.config").write_text(f"train = {DATA}")
    script = f"""
        from returnn import __main__ as rnn

        rnn.init_config({str(tmp_path / "other.config")!r}, ["--batch_size", "8"])
        rnn.init_data()
        rnn.train_data.init_seq_order(1)
        batches, spans = rnn.train_data.generate_batches(batch_size=rnn.config.int("batch_size")), []
        while batches.has_more():
            spans += batches.peek_next_n(1)
            rnn.train_data.load_seqs(spans[-1].start_seq, spans[-1].end_seq)
            batches.advance(1)
    """
    assert contextvars.copy_context().run(load, script).typed_value("spans") == [(0, 2), (2, 4), (4, 5)]
