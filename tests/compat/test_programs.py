"""Scripts that drive the engine and the datasets themselves."""

import contextvars

import numpy as np
import pytest
import rasr_files
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.log import terminal_logging
from returnn_tf.compat.modules.sprint__cache import open_file_archive
from returnn_tf.compat.programs import rasr_forwarding, startup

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


def test_main_runs_the_command_and_ends_the_process_if_that_fails(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        startup.main(["rnn.py", str(tmp_path / "missing.config")])


def test_rasr_gets_a_column_of_outputs_for_each_frame(tmp_path):
    network = {"output": {"class": "eval", "from": "data", "eval": "2 * source(0)"}}
    config = tmp_path / "my.config"
    config.write_text(f"extern_data, network, allow_random_model_init = {{'data': {{'dim': 2}}}}, {network}, True")
    options = {"inputDim": 2, "outputDim": 2, "targetMode": "forward-only"}
    rasr_forwarding.init(config=f"action:forward,configfile:{config}", **options)
    features = np.float32([[1, 2, 3], [4, 5, 6]])
    found = rasr_forwarding.feedInputForwarding(features=features, weights=None, segmentName="a")
    assert np.array_equal(found, 2 * features)
    rasr_forwarding.exit()
    with pytest.raises(UserError, match="ExternSprintDataset"):
        rasr_forwarding.init(config=f"action:train,configfile:{config}", **options)


def test_a_script_reads_entries_of_rasrs_archive(tmp_path):
    states = rasr_files.listed(rasr_files.state(7, 2)) + rasr_files.repeated(rasr_files.state(3), 2)
    entries = {"a": rasr_files.features([[1, 2]], [(0.5, 0.75)]), "b": rasr_files.alignment(3, states)}
    (tmp_path / "cache").write_bytes(rasr_files.archive(entries))
    archive = open_file_archive(tmp_path / "cache")
    assert np.array(archive.read("a", "feat")).tolist() == [[[0.5, 0.75]], [[1, 2]]]
    assert archive.read("b", typ="align") == [(0, 7, 2, 1), (1, 3, 0, 1), (2, 3, 0, 1)]
