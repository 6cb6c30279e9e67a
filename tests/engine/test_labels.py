"""An id must mean the same in all datasets of a model."""

from pathlib import Path

import pytest
from experiment import LABELS

from returnn_tf.base import UserError
from returnn_tf.datasets.core.labels import require_same_labels

SWAPPED = ["</s>", "a@@", "c", "b"]
UNTRAINED = "allow_random_model_init = True\n"


@pytest.mark.parametrize(
    "config",
    [
        "",
        UNTRAINED + "task = 'eval'",
        UNTRAINED + "task, forward_data = 'forward', 'dev'",
        UNTRAINED + "task, train = 'eval', {'class': 'OggZipDataset', 'targets': {'vocab_file': 'words'}}",
        UNTRAINED + "task, train = 'eval', {'class': 'MetaDataset', 'datasets': {'a': train}}\n"
        "train['data_map'] = {'classes': ('a', 'classes')}",
    ],
)
def test_a_dataset_with_other_labels_than_the_training_set_is_refused(experiment, config):
    Path("words").write_text(repr({label: index for index, label in enumerate(LABELS)}))
    experiment.write("dev", experiment.data["dev"].values(), SWAPPED)
    message = experiment.error(config.replace("'words'", "'words', 'unknown_label': None"))
    assert "'classes' differ between the dataset 'train' and the dataset 'dev': the id 2 is 'b' and 'c'" in message
    assert not list(Path().glob("model.0*"))


def test_a_checkpoint_knows_its_labels_without_the_training_set(experiment):
    experiment.run()
    assert set(experiment.weights("model.001")) == {"output/W", "output/b", "global_step"}
    experiment.write("dev", experiment.data["dev"].values(), SWAPPED)
    message = experiment.error("task, train = 'eval', None")
    assert "between the checkpoint 'model.001' and the dataset 'dev': the id 2 is 'b' and 'c'" in message


def test_the_vocabulary_in_extern_data_must_agree(experiment):
    vocab = {"vocab_file": None, "labels": SWAPPED, "unknown_label": None}
    message = experiment.error(f"extern_data['classes']['vocab'] = {vocab}")
    assert "the 'vocab' in extern_data and the dataset 'train': the id 2 is 'c' and 'b'" in message


@pytest.mark.parametrize(
    ("fitting", "clashing"),
    [(["a"], ["b"]), (["a", "b", "c"], ["a", "c", "b"]), (["0", "1"], ["1", "0"]), (["x-class-0"], ["x-class-1"])],
)
def test_lists_fit_unless_an_id_has_two_meanings(fitting, clashing):
    require_same_labels("key", ["a", "b"], fitting, "A and B")
    with pytest.raises(UserError, match="differ between A and B"):
        require_same_labels("key", ["a", "b"], clashing, "A and B")
