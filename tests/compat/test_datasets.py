import importlib
import pkgutil

import pytest

from returnn_tf import compat
from returnn_tf.base import Config, UserError
from returnn_tf.compat import modules
from returnn_tf.datasets import HDFDataset
from returnn_tf.datasets.core.factory import MODULES
from returnn_tf.datasets.core.from_config import config_dataset

OWN_CLASSES = """
import numpy
from returnn.datasets import init_dataset
from returnn.datasets.basic import DatasetSeq
from returnn.datasets.cached2 import CachedDataset2
from returnn.datasets.generating import GeneratingDataset
from returnn.datasets.hdf import SimpleHDFWriter

class Squares(GeneratingDataset):
    def __init__(self, **kwargs):
        super(Squares, self).__init__(input_dim=1, output_dim=10, **kwargs)

    def generate_seq(self, seq_idx):
        return DatasetSeq(seq_idx=seq_idx, features=numpy.ones((1, 1)), targets=numpy.array([seq_idx**2]))

class Negated(CachedDataset2):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = init_dataset(inner, extra_kwargs={"num_seqs": 3}, parent_dataset=self)

    def init_seq_order(self, epoch=None, seq_list=None, seq_order=None):
        super().init_seq_order(epoch=epoch, seq_list=seq_list, seq_order=seq_order)
        return self.inner.init_seq_order(epoch=epoch)

    def _collect_single_seq(self, seq_idx):
        if self.inner.is_less_than_num_seqs(seq_idx):
            self.inner.load_seqs(seq_idx, seq_idx + 1)
            return DatasetSeq(seq_idx, {"data": -self.inner.get_data(seq_idx, "classes")})

train = {"class": Negated, "inner": {"class": "Squares", "num_seqs": 100}}

writer = SimpleHDFWriter(filename=__file__ + ".hdf", dim=7, ndim=1)
writer.insert_batch(numpy.array([[1, 2], [3, 0]]), [2, 1], ["a", b"b"], extra={"score": numpy.array([0.5, 1.5])})
writer.close()
"""


def values(dataset, key="data"):
    dataset.init_seq_order(1)
    return [seq.features[key].tolist() for seq in dataset.sequences()]


def test_a_config_with_its_own_classes(tmp_path):
    (path := tmp_path / "config").write_text(OWN_CLASSES)
    compat.install()
    assert values(config_dataset(Config.from_files([path]), "train")) == [[0], [-1], [-4]]
    written = HDFDataset(f"{path}.hdf")
    assert (values(written), values(written, "score")) == ([[1, 2], [3]], [[0.5], [1.5]])
    assert (written.get_all_tags(), written.get_data_dim("data")) == (["a", "b"], 7)


def test_each_class_that_returnn_has_can_be_imported():
    files = [module.name for module in pkgutil.iter_modules(modules.__path__) if module.name.startswith("datasets")]
    offered = {name for file in files for name in importlib.import_module(f"{modules.__name__}.{file}").__all__}
    assert MODULES.keys() - offered == {"AudioFileDataset"}


def test_datasets_given_as_text():
    def dummy(num_seqs):
        return {"class": "DummyDataset", "input_dim": 1, "output_dim": 2, "num_seqs": num_seqs}

    config = Config({"dummy": dummy, "dev": dummy(1), "window": 3})
    for text, expected in ("dev", (1, 3)), ("config:dummy(2)", (2, 1)), (repr(dummy(3)), (3, 1)):
        dataset = config_dataset(config, "search_data", text)
        assert (dataset.get_total_num_seqs(), dataset.window) == expected
    with pytest.raises(UserError, match="'config:dumy':\n  NameError"):
        config_dataset(config, "search_data", "config:dumy")


def test_the_debug_limit_of_the_config_reaches_wrapped_datasets(tmp_path):
    (tmp_path / "text").write_text("a\n" * 9)
    inner = {"class": "LmDataset", "corpus_file": tmp_path / "text", "orth_vocab": {"labels": ["UNK"]}}
    outer = {"class": "ConcatDataset", "datasets": [{"class": "ConcatDataset", "datasets": [inner]}]}
    config = Config({"train": outer, "dev": inner, "lm_dataset_debug_limit_line_count": 2})
    assert [len(values(config_dataset(config, key))) for key in ("train", "dev")] == [2, 2]
