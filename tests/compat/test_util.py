"""The small helpers under `returnn.util`, `returnn.config` and `returnn.tensor.utils`."""

import pickle

import numpy as np
import pytest

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.compat.modules import util__basic as basic
from returnn_tf.compat.modules.datasets__hdf import HDFDatasetWriter
from returnn_tf.compat.modules.tensor__utils import tensor_dict_fill_random_numpy_
from returnn_tf.compat.modules.util__collect_outputs_dict import CollectOutputsDict
from returnn_tf.compat.modules.util__file_cache import CachedFile
from returnn_tf.compat.modules.util__math import PiecewiseLinear, StepFunction, ceil_div, next_power_of_two
from returnn_tf.datasets import init_dataset


def test_numbers_as_text():
    assert [basic.human_size(n) for n in (800, 801, 1_500_000)] == ["800", "0.8K", "1.5M"]
    assert basic.human_bytes_size(3 * 2**30) == "3.0GB"
    assert [basic.hms_fraction(s, 2) for s in (3661.5, 59.999)] == ["1:01:01.50", "0:01:00.00"]


def test_arithmetic():
    assert [ceil_div(n, 4) for n in (0, 4, 5)] == [0, 1, 2]
    assert [next_power_of_two(n) for n in (1, 4, 5)] == [1, 4, 8]
    assert basic.prod([rf.Dim(2), rf.Dim(3)]).dimension == 6


def test_schedules_also_as_serialized_configs_restore_them():
    restored = object.__new__(PiecewiseLinear)
    restored.__setstate__({"values": {10: 1.0, 0: 3.0}})
    assert [restored(x) for x in (-1, 5, 11)] == [3.0, 2.0, 1.0]
    steps = pickle.loads(pickle.dumps(StepFunction({0: "a", 10: "b"}, kw_name="epoch", ignore_other_kwargs=True)))
    assert [steps(epoch=x, step=0) for x in (5, 6)] == ["a", "b"]
    with pytest.raises(UserError, match="ignore_other_kwargs"):
        restored(1, step=0)


def test_containers():
    collected = CollectOutputsDict(allowed_key_patterns=["1*"])
    collected["0"], collected["11"] = 0, 1
    collected.update({"1": 2, "2": 3})
    assert collected == {"11": 1, "1": 2}
    first, second = [], []
    by_identity = basic.DictRefKeys([(first, 1)])
    assert first in by_identity and second not in by_identity


def test_files(tmp_path):
    (tmp_path / "prior.xml").write_text('<?xml version="1.0"?>\n<vector-f32 size="2"> -1.5\n2e-1 </vector-f32>')
    assert basic.load_txt_vector(str(tmp_path / "prior.xml")) == [-1.5, 0.2]
    (tmp_path / "epoch.080.pt").touch()
    (tmp_path / "best.pt").symlink_to("epoch.080.pt")
    assert [basic.model_epoch_from_filename(str(tmp_path / name)) for name in ("best", "other")] == [80, None]


def test_stats_are_those_of_all_frames(tmp_path):
    frames, stats = np.random.default_rng(0).normal(size=(9, 2)), basic.Stats()
    for part in (frames[:2], frames[2:]):
        stats.collect(part)
    stats.dump(str(tmp_path / "stats"))
    for name, measure in {"mean": np.mean, "std_dev": np.std, "min": np.min}.items():
        np.testing.assert_allclose(np.loadtxt(tmp_path / f"stats.{name}.txt"), measure(frames, axis=0))


def test_a_dataset_is_copied_and_read_as_a_cached_file(tmp_path):
    source = init_dataset({"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 5})
    writer = HDFDatasetWriter(tmp_path / "copy.hdf")
    writer.dump_from_dataset(source, start_seq=1, end_seq=2)
    copy = init_dataset({"class": "HDFDataset", "files": [CachedFile(str(writer.filename))]})
    assert copy.get_all_tags() == ["seq-1", "seq-2"]
    np.testing.assert_array_equal(copy.get_data(1, "data"), source.get_corpus_seq(2).features["data"])
    with pytest.raises(UserError, match="exists already"):
        writer.dump_from_dataset(source)


def test_random_tensors_share_their_dims_and_reach_the_limits():
    time, labels = rf.Dim(None, name="time"), rf.Dim(3, name="labels")
    data = rf.TensorDict(
        [rf.Tensor("x", [rf.batch_dim, time]), rf.Tensor("y", [rf.batch_dim, time], sparse_dim=labels)]
    )
    data.reset_content()  # Another test may have given the batch dim a size.
    tensor_dict_fill_random_numpy_(data, dyn_dim_max_sizes={rf.batch_dim: 4, time: 30}, dyn_dim_min_sizes={time: 7})
    assert data["x"].raw_tensor.shape == data["y"].raw_tensor.shape == (4, 30)
    assert time.dyn_size.min() == 7 and set(data["y"].raw_tensor.flat) == {0, 1, 2}


def test_the_behavior_version_is_that_of_the_config(load):
    head = "from returnn.util import BehaviorVersion as V"
    config = load(head, "V.set_min_behavior_version(20); seen = V.get(), V.get_if_set(); V.set(22)")
    assert (config.typed_value("seen"), config.settings.behavior_version) == ((20, None), 22)
    with pytest.raises(UserError, match="needs the behaviour version 20, but it is 12"):
        load(head, "behavior_version = 12; V.set_min_behavior_version(20)")


def test_another_global_config_for_a_block(load):
    config = load("""
        import returnn
        from returnn.config import Config, get_global_config, global_config_ctx
        with global_config_ctx(Config({"size": 3})):
            inside = get_global_config().int("size")
        seen = inside, get_global_config() is config, tuple(map(int, returnn.__version__.split("."))) > (1, 20260000)
    """)
    assert config.typed_value("seen") == (3, True, True)


def test_dims_keep_their_identity_in_a_pickle():
    time = rf.Dim(None, name="time")
    batch, copy, half = pickle.loads(pickle.dumps([rf.batch_dim, time, time // 2]))
    assert batch is rf.batch_dim and half is copy // 2


def test_what_a_config_defines_can_be_pickled(load):
    config = load("""
        import dataclasses, pickle
        from typing import ClassVar
        from returnn.datasets import init_dataset

        @dataclasses.dataclass
        class Size:
            unit: ClassVar[str] = "sequences"
            count: int = 2

        def get_dataset(epoch):
            return {"class": "DummyDataset", "input_dim": 1, "output_dim": 2, "num_seqs": Size().count}

        dataset = init_dataset({"class": "VariableDataset", "get_dataset": get_dataset})
        dataset.init_seq_order(1)
        seen = pickle.loads(pickle.dumps(dataset)).num_seqs, dataclasses.asdict(pickle.loads(pickle.dumps(Size(3))))
    """)
    assert config.typed_value("seen") == (2, {"count": 3})
