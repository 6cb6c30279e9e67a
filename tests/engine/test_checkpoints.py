import os

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.engine.checkpoints.cleanup import Cleanup
from returnn_tf.engine.checkpoints.files import Checkpoint, checkpoint_to_load, saved_checkpoints
from returnn_tf.engine.optim.learning_rate_file import EpochData, History

FILES = ["checkpoint", *(f"model.001.{end}" for end in ("data-00000-of-00001", "index", "meta", "optimizer.npz"))]


def variables(value, name="out/W", shape=(2, 3)):
    return {name: tf.Variable(np.full(shape, value, "float32"))}


@pytest.fixture
def saved(tmp_path):
    checkpoint = Checkpoint.of_epoch(str(tmp_path / "a [b]" / "model"), 1)
    checkpoint.save(variables(1), 7, variables(2, "m/out/W"))
    return checkpoint


def test_tensorflow_reads_what_we_write(tmp_path):
    folder, saved = str(tmp_path), Checkpoint.of_epoch(str(tmp_path / "model"), 1)
    saved.save(variables(1), 7, variables(2, "m/out/W"))
    assert sorted(os.listdir(folder)) == FILES
    reader = tf.train.load_checkpoint(saved.prefix)
    assert reader.get_variable_to_dtype_map() == {"out/W": tf.float32, "global_step": tf.int64}
    assert reader.get_tensor("global_step") == 7
    assert tf.train.get_checkpoint_state(folder).model_checkpoint_path == saved.prefix


def test_format_1_of_the_optimizer_state_opens(saved):
    np.savez(saved.prefix + ".optimizer.npz", format_version=1, global_step=7, **{"m/out/W": np.full((2, 3), 5, "f")})
    state = variables(0, "m/out/W") | variables(0, "sum/out/W")
    saved.restore_optimizer(state)
    assert [value.numpy().mean() for value in state.values()] == [5, 0]


@pytest.mark.parametrize(("name", "shape"), [("v/out/W", (2, 3)), ("m/out/W", (3, 2)), ("updates", ())])
def test_state_that_does_not_fit_is_left_with_a_warning(saved, caplog, name, shape):
    state = variables(0, name, shape)
    saved.restore_optimizer(state)
    assert not state[name].numpy().any()
    assert "starts afresh" in caplog.text


def test_state_of_a_later_release_is_refused(saved):
    np.savez(saved.prefix + ".optimizer.npz", format_version=2)
    with pytest.raises(UserError, match="later release"):
        saved.restore_optimizer({})


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_truncated_file_is_named(saved, suffix):
    os.truncate(f"{saved.prefix}.{suffix}", 10)
    with pytest.raises(UserError, match=r"(?s)model\.001.*damaged"):
        saved.restore(variables(0))


def test_parameters_that_do_not_fit_are_named(saved):
    with pytest.raises(UserError, match="Did you mean 'out/W'"):
        saved.restore(variables(0, "out2/W"))
    with pytest.raises(UserError, match=r"shape \[2, 3\], but the network needs \[3, 2\]"):
        saved.restore(variables(0, shape=(3, 2)))


def test_a_full_disk_leaves_the_old_checkpoint(saved, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(UserError, match="No space left"):
        saved.save(variables(9), 8, variables(9))
    saved.restore(params := variables(0))
    assert params["out/W"].numpy().mean() == 1
    assert sorted(os.listdir(os.path.dirname(saved.prefix))) == FILES


def test_checkpoints_are_found_by_epoch(tmp_path):
    for name in ["m.1000.index", "m.999.index", "m.pretrain.002.index", "m.003.meta", "m.000.index", "m.big.004.index"]:
        (tmp_path / name).touch()
    model = str(tmp_path / "m")
    assert list(saved_checkpoints(model)) == [2, 999, 1000]
    assert checkpoint_to_load(Config({"model": model, "load_epoch": 2})).prefix == f"{model}.pretrain.002"
    assert checkpoint_to_load(Config({"load": f"{model}.999.index"})).epoch == 999
    with pytest.raises(UserError, match=r"There are the epochs \[2, 999, 1000\]"):
        checkpoint_to_load(Config({"model": model, "load_epoch": 3}))


def test_cleanup_keeps_the_last_the_best_the_milestones_and_the_unscored():
    history = History()
    history |= {epoch: EpochData(1.0, {"dev_score": abs(epoch - 7), "dev_error": 1.0}) for epoch in range(2, 13)}
    epochs = range(1, 13)
    assert Cleanup(keep_best_n=1).epochs_to_delete(epochs, history) == [2, 3, 4, 6, 8, 9]
    assert Cleanup(keep_best_n=3, keep_last_n=1, keep=[3]).epochs_to_delete(epochs, history) == [2, 4, 5, 9, 10, 11]
