"""One model, as a layer dict and in rf, trains to the same parameters under each feature of the engine."""

import numpy as np
import pytest

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.engine.optim import mixed_precision as precision

RANDOM = np.random.RandomState(0)
START = RANDOM.uniform(-1, 1, [3, 4]).astype("float32")
SEQUENCES = [
    {"data": RANDOM.randn(length, 3).astype("float32"), "classes": RANDOM.randint(0, 4, length).astype("int32")}
    for length in (5, 2, 7, 4)
]
TIME, FEATURES, LABELS = rf.Dim(None, name="time"), rf.Dim(3, name="features"), rf.Dim(4, name="labels")
COMMON = {
    "train": {"class": "StaticDataset", "data": SEQUENCES, "output_dim": {"data": (3, 2), "classes": (4, 1)}},
    "extern_data": {
        "data": {"dims": [rf.batch_dim, TIME, FEATURES]},
        "classes": {"dims": [rf.batch_dim, TIME], "sparse_dim": LABELS},
    },
    "behavior_version": 21,
    "batch_size": 100,
    "max_seqs": 2,
    "learning_rate": 0.1,
    "num_epochs": 1,
}


def get_model(**_):
    linear = rf.Linear(FEATURES, LABELS)
    linear.weight.initial = START
    return linear


def train_step(*, model, extern_data):
    logits = model(rf.cumsum(extern_data["data"], spatial_dim=TIME))
    loss = rf.cross_entropy(estimated=logits, estimated_type="logits", target=extern_data["classes"], axis=LABELS)
    loss.mark_as_loss("ce")


NETWORK = {
    "sums": {"class": "cumsum", "from": "data"},
    "output": {"class": "softmax", "from": "sums", "loss": "ce", "target": "classes", "forward_weights_init": START},
}
FRONT_ENDS = {"output/W": {"network": NETWORK}, "weight/param": {"get_model": get_model, "train_step": train_step}}
"""The keys that describe the model, by the name of its weights."""

FEATURES_OF_THE_ENGINE = {
    "accumulation": [{"accum_grad_multiple_step": 2}],
    "clipping": [{"gradient_clip_global_norm": 0.5}],
    "chunking": [{"chunking": "3:3"}],
    "length filter": [{"max_seq_length": 5}],
    "dynamic learning rate": [{"dynamic_learning_rate": {"interval": 2, "decay": 0.5}}],
    "mixed precision": [{"tf_amp": "bfloat16"}],
    "resuming with Adam": [{"adam": True, "num_epochs": epoch} for epoch in (1, 2)],
}
"""The further keys of each run, in turn."""


def after_plain_sgd():
    weights, bias = START.astype(float), np.zeros(4)
    for batch in SEQUENCES[:2], SEQUENCES[2:]:
        x = np.concatenate([each["data"].cumsum(0) for each in batch])
        exponentials = np.exp(x @ weights + bias)
        labels = np.concatenate([each["classes"] for each in batch])
        errors = exponentials / exponentials.sum(1, keepdims=True) - np.eye(4)[labels]
        weights, bias = weights - 0.1 * x.T @ errors, bias - 0.1 * errors.sum(0)
    return weights


def trained_weights(runs, folder):
    """Those of the layer dict, and those of the rf model."""
    for index, (name, keys) in enumerate(FRONT_ENDS.items()):
        models = [returnn_tf.train(COMMON | keys | run, model=f"{folder}/{index}/model") for run in runs]
        yield models[-1].parameters[name]


def test_plain_training(tmp_path):
    for weights in trained_weights([{}], tmp_path):
        np.testing.assert_allclose(weights, after_plain_sgd(), atol=1e-5)


@pytest.mark.parametrize("feature", FEATURES_OF_THE_ENGINE)
def test_feature(feature, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_cpu_multiplies_bfloat16", lambda: True)  # TensorFlow can emulate it.
    of_dict, of_rf = trained_weights(FEATURES_OF_THE_ENGINE[feature], tmp_path)
    np.testing.assert_allclose(of_rf, of_dict, atol=1e-5)
    assert np.abs(of_dict - after_plain_sgd()).max() > 1e-4, "the feature has had no effect"
