"""Parameters of integers, parts of parameters, their copies, and parametrizations."""

import copy

import numpy as np
import pytest

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import UserError

ROWS, COLUMNS = rf.Dim(4, name="rows"), rf.Dim(3, name="columns")


def test_integers_count_exactly_and_a_checkpoint_may_lack_what_is_not_critical(tmp_path):
    time, start = rf.Dim(None, name="time"), 2**40 + 1

    def get_model(**_):
        model = rf.Linear(COLUMNS, ROWS)
        model.steps = rf.Parameter([], "int64", initial=start)
        model.later = rf.Parameter([], initial=7.0, non_critical_for_restore=True)
        return model

    def train_step(*, model, extern_data):
        model.steps.assign_add(1)
        rf.square(model(extern_data["data"])).mark_as_loss("size")

    def forward_step(*, model, extern_data):
        rf.expand_dim(model.steps + rf.cast(model.later, "int64"), rf.batch_dim).mark_as_default_output()
        extern_data["data"].mark_as_output("input")

    x = np.ones((2, 3), "float32")
    config = {
        "extern_data": {"data": {"dims": [rf.batch_dim, time, COLUMNS]}},
        "train": {"class": "StaticDataset", "data": [{"data": x}] * 3},
        "model": f"{tmp_path}/model",
        "learning_rate_file": None,
    }
    functions = {"get_model": get_model, "train_step": train_step, "forward_step": forward_step}
    model = returnn_tf.train(config | functions, num_epochs=1, batch_size=10, max_seqs=1, learning_rate=0.01)
    assert model.forward(data=[x])[0].tolist() == start + 3 + 7


@pytest.mark.parametrize(
    ("axis", "key", "index"),
    [
        (ROWS, -1, np.s_[-1]),
        (ROWS, slice(1, None, 2), np.s_[1::2]),
        (COLUMNS, rf.convert_to_tensor([2, 0]), np.s_[:, [2, 0]]),
        ([ROWS, COLUMNS], [slice(2), 1], np.s_[:2, 1]),
    ],
)
def test_assign_key(axis, key, index):
    expected = np.arange(12, dtype="float32").reshape(4, 3)
    parameter = rf.Parameter([ROWS, COLUMNS], initial=expected.copy())
    expected[index] = values = -np.arange(expected[index].size).reshape(expected[index].shape)
    key_dim = key.dims[0] if isinstance(key, rf.Tensor) else rf.Dim(2, name="part")
    dims = [{4: ROWS, 3: COLUMNS, 2: key_dim}[size] for size in values.shape]
    parameter.assign_key(axis, key, None, rf.convert_to_tensor(values, dims=dims))
    assert parameter.raw_tensor.tolist() == expected.tolist()


def test_copies_share_parameters_only_when_asked_to():
    linear = rf.Linear(ROWS, COLUMNS)
    with rf.set_parameter_copy_behavior_ctx("share"):
        assert copy.deepcopy(linear).weight is linear.weight
    assert copy.deepcopy(linear).weight is not linear.weight


def test_he_normal_has_the_variance_two_over_the_inputs():
    values = rf.init.HeNormal()([rf.Dim(50), rf.Dim(2000)], "float32").raw_tensor
    assert values.var() == pytest.approx(2 / 50, rel=0.03)


def test_parametrizations_stack_and_belong_to_one_module():
    norm = rf.register_parametrization(rf.LayerNorm(COLUMNS), "scale", lambda x: x + 1)
    other = rf.register_parametrization(copy.deepcopy(norm), "scale", lambda x: x * 5)
    norm.scale = 3.0
    assert (norm.scale.raw_tensor[0], other.scale.raw_tensor[0], rf.LayerNorm(COLUMNS).scale.raw_tensor[0]) == (
        4,
        10,
        1,
    )
    assert isinstance(norm, rf.LayerNorm) and [name for name, _ in norm.named_parameters()] == ["scale", "bias"]
    rf.remove_parametrization(norm, "scale")
    assert (rf.is_parametrized(norm), rf.is_parametrized(other), norm.scale.raw_tensor[0]) == (False, True, 3)
    with pytest.raises(UserError, match="Did you mean 'scale'"):
        rf.weight_dropout(norm, "scales", drop_prob=0.1)
