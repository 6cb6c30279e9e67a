import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import CachedDataset2, DatasetSeq, init_dataset


class Counting(CachedDataset2):
    def __init__(self, size, promised=None, **kwargs):
        super().__init__(**kwargs)
        self.size, self.promised, self.calls = size, promised, []
        self.num_outputs = {"classes": [9, 1]}

    def init_seq_order(self, epoch=None, seq_list=None, seq_order=None):
        super().init_seq_order(epoch=epoch, seq_list=seq_list, seq_order=seq_order)
        self._num_seqs = self.promised
        return True

    def _collect_single_seq(self, seq_idx):
        self.calls.append(seq_idx)
        if seq_idx >= self.size:
            return None
        return DatasetSeq(seq_idx, np.ones((seq_idx + 1, 2), "float32"), targets=np.array([seq_idx]))


def started(**options):
    dataset = init_dataset({"class": "Counting", **options})
    dataset.init_seq_order(epoch=1)
    return dataset


@pytest.mark.parametrize(("promised", "calls"), [(None, [0, 1, 2, 3]), (3, [0, 1, 2])])
def test_each_sequence_is_made_once(promised, calls):
    dataset = started(size=3, promised=promised)
    assert dataset.get_data_keys() == ["classes", "data"]
    seqs = list(dataset.sequences())
    assert [(seq.seq_tag, seq.features["classes"][0]) for seq in seqs] == [("seq-0", 0), ("seq-1", 1), ("seq-2", 2)]
    assert [seq.complete_frac for seq in seqs] == ([1 / 3, 2 / 3, 1] if promised else [None] * 3)
    assert (dataset.calls, dataset.num_seqs, len(dataset.added_data)) == (calls, 3, 1)
    assert dataset.get_num_timesteps() == {"data": 6, "classes": 3}


def test_the_first_sequence_describes_the_keys():
    dataset = started(size=1)
    assert (dataset.get_data_dim("data"), dataset.get_data_dim("classes")) == (2, 9)
    assert (dataset.is_data_sparse("data"), dataset.is_data_sparse("classes")) == (False, True)
    assert (dataset.get_data_dtype("data"), dataset.get_data_shape("data")) == ("float32", [2])


def test_an_empty_stream():
    assert list(started(size=0).sequences()) == []


def test_a_stream_that_ends_early_is_an_error():
    with pytest.raises(UserError, match="ends after 2 of its 5 sequences"):
        list(started(size=2, promised=5).sequences())


def test_no_way_back():
    dataset = started(size=5)
    dataset.load_seqs(2, 4)
    assert dataset.get_tag(3) == "seq-3"
    with pytest.raises(RuntimeError, match="cannot go back to 1"):
        dataset.get_data(1, "data")


@pytest.mark.parametrize("promised", [None, float("inf")])
def test_progress_without_a_known_end(promised):
    dataset = started(size=1, promised=promised)
    assert [dataset.get_complete_frac(n) for n in (0, 10_000)] == pytest.approx([1e-10, 0.495])
    assert dataset.get_complete_frac(5, allow_only_lr_suitable=True) is None
    assert started(size=1, estimated_num_seqs=10).get_complete_frac(4) == 0.5


def test_a_filter_that_the_class_passes_over_is_refused(tmp_path):
    (tmp_path / "tags").write_text("seq-0")
    with pytest.raises(UserError, match="'seq_list_filter_file' cannot be applied"):
        next(started(size=2, seq_list_filter_file=tmp_path / "tags").epoch_reader(["data"]).length_blocks())


def test_shards_need_support():
    with pytest.raises(UserError, match="Counting cannot be split into 2 shards"):
        started(size=2, _num_shards=2)


def test_an_older_subclass_with_its_own_estimate_of_progress():
    class Older(Counting):
        def get_complete_frac(self, seq_idx):
            return 0.1

    dataset = Older(size=2, promised=2)
    dataset.init_seq_order(1)
    assert [seq.complete_frac for seq in dataset.sequences()] == [0.5, 1]
