import subprocess
import sys

import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import Dataset, init_dataset


def test_every_kind_of_spec(write_hdf):
    path = write_hdf([{"data": [1]}], "x")
    spec = {"class": "hdfdataset", "files": [path], "cache_byte_size": 0}
    for form in (spec, lambda: spec, path, init_dataset(spec)):
        dataset = init_dataset(form, name="dev")
        assert (dataset.name, dataset.get_all_tags()) == ("dev", ["x-0"])
    assert init_dataset(f"{path}, {path}").get_all_tags() == ["x-0", "x-0"]


def test_own_class_gets_its_options_and_the_defaults():
    class Own(Dataset):
        def __init__(self, size, **kwargs):
            super().__init__(**kwargs)
            self.size = size

    defaults = {"seq_ordering": "sorted", "partition_epoch": 3, "cache_byte_size": 0}
    dataset = init_dataset({"class": Own, "size": 5, "partition_epoch": 2}, defaults=defaults)
    assert (dataset.size, dataset.seq_ordering, dataset.partition_epoch) == (5, "sorted", 2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"class": "HDFDatset"}, "Did you mean 'HDFDataset'"),
        ({"class": "HDFDataset", "file": []}, "Did you mean 'files'"),
        ({"class": "HDFDataset", "files": [], "seq_order": "random"}, "Did you mean 'seq_ordering'"),
        ({"class": "HDFDataset"}, "the option 'files' is missing"),
        ({"class": "HDFDataset", "files": [None]}, "'files' must be a list"),
        ({"files": []}, "expected a dict with the key 'class'"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(UserError, match=f"(?s)^error in dataset 'train':.*{message}"):
        init_dataset(spec, name="train")


def test_import_leaves_tensorflow_alone(tmp_path):
    code = "import sys, returnn_tf.datasets; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False\n"
