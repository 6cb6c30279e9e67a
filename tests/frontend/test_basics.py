"""Modules, parameters, settings and the mistakes that rf reports, on NumPy."""

import copy
import gc
import math
import weakref

import numpy as np
import pytest
from rf_cases import Inputs

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend import Dim
from returnn_tf.frontend.settings import config_flag


@pytest.fixture
def d():
    yield Inputs(rf)
    rf.reset_run_ctx()
    rf.select_backend("tensorflow-net-dict")


def test_parameters_are_named_by_their_shortest_path(d):
    inner, model = rf.Module(), rf.Module()
    inner.weight, inner.bias = rf.Parameter([d.f, d.v]), rf.Parameter([d.v])
    model.blocks = [rf.Functional(rf.tanh, attribs={"inner": inner}), inner]
    model.tied = inner.weight
    assert [name for name, _ in model.named_parameters()] == ["tied", "blocks.1.bias"]
    assert model.get_deep("blocks.0.inner.bias") is inner.bias
    np.testing.assert_allclose(model.blocks[0](d.w).raw_tensor, np.tanh(d.w.raw_tensor))


def test_a_copy_draws_its_own_values_and_keeps_its_dims(d):
    model = rf.Module()
    model.weight = rf.Parameter([d.f, d.v], initial=rf.init.Glorot())
    twin = copy.deepcopy(model)
    assert twin.weight.dims == model.weight.dims
    assert (twin.weight.raw_tensor != model.weight.raw_tensor).all()
    twin.weight.assign(2.0)
    twin.weight.assign_add(rf.range_over_dim(d.v, dtype="float32"))
    assert twin.weight.raw_tensor.tolist() == [[2, 3, 4, 5, 6, 7]] * 4


@pytest.mark.parametrize(
    ("init", "shape", "variance", "limit"),
    [
        (rf.init.Glorot(), [100, 300], 1 / 200, math.sqrt(3)),
        (rf.init.He(), [100, 300], 2 / 100, 2.28),
        (rf.init.HeUniform(), [300, 20, 5], 2 / 100, math.sqrt(3)),
        (rf.init.VarianceScaling(3.0, "fan_out", "untruncated_normal"), [60, 100, 5], 3 / 300, 6),
        (rf.init.Normal(0.5, truncated=False), [30_000], 0.25, 6),
    ],
)
def test_initial_values(init, shape, variance, limit):
    assert isinstance(init, rf.init.ParamInit) and isinstance(init, rf.init.ParamInitType)
    rf.set_random_seed(3)
    values = rf.Parameter(list(map(Dim, shape)), initial=init).raw_tensor
    assert values.var() == pytest.approx(variance, rel=0.03)
    assert np.abs(values).max() <= limit * math.sqrt(variance) * 1.001
    rf.set_random_seed(3)
    assert (init(list(map(Dim, shape)), "float32").raw_tensor == values).all()


def test_a_step_by_hand(d):
    rf.init_train_step_run_ctx(train_flag=False, step=7)
    context = rf.get_run_ctx()
    assert isinstance(context, rf.RunCtx) and (context.step, context.train_flag) == (7, False)
    ones = rf.ones([d.batch, d.t])
    ones.mark_as_loss("frames", scale=0.5)
    ones.mark_as_loss("per label", use_normalized_loss=True, custom_inv_norm_factor=d.u.get_size_tensor())
    ones.mark_as_loss("error", as_error=True)
    assert context.total_loss().raw_tensor == 0.5 * 20 + 20 / 8
    with pytest.raises(UserError, match="'error' is marked twice"):
        ones.mark_as_loss("error")


def test_outputs_take_the_expected_order(d):
    expected = rf.TensorDict({"output": {"dims": [d.f, d.batch, Dim(None)]}, "other": {"dim": 3}})
    rf.init_forward_step_run_ctx(expected_outputs=expected)
    d.x.mark_as_default_output()
    assert rf.get_run_ctx().outputs["output"].dims == (d.f, d.batch, d.t)
    with pytest.raises(UserError, match=r"lists \['other'\]"):
        rf.get_run_ctx().check_outputs_complete()
    with pytest.raises(UserError, match="but 'model_outputs' says"):
        d.frames.mark_as_output("other", shape=d.frames.dims)


def test_state():
    state = rf.State(h=1, inner=rf.State(rf.zeros([])))
    state.c = 2
    assert (state["c"], state.h, len(state.flatten_tensors())) == (2, 1, 1)


def test_settings():
    assert rf.behavior_version() == 38 and rf.dropout_broadcast_default()
    ask = {"default": True, "default_false_for_behavior_version_up_to": 22, "func_name": "conv"}
    unmasked = {"mask_padding": False}
    for config, wanted in [({}, True), (unmasked, False), (unmasked | {"behavior_version": 23}, True)]:
        with rf.use_config(config):
            assert rf.use_mask_default(**ask) is wanted
    with rf.use_config({"behavior_version": 23, "rf_use_mask_conv": False, "rf_dropout_broadcast": False}):
        assert rf.use_mask_default(**ask) is rf.dropout_broadcast_default() is config_flag("rf_use_mask_conv") is False
    with rf.use_config({"behavior_version": 15}), pytest.raises(UserError, match="at least 16"):
        rf.behavior_version()


def test_devices_and_dtypes(d):
    with rf.set_default_device_ctx("gpu"):
        assert (rf.get_default_device(), rf.copy_to_device(d.x).device, d.x.device) == ("gpu", "gpu", "cpu")
        rf.set_default_device("other")
    assert (rf.get_default_device(), rf.get_default_dim_size_device()) == (None, "cpu")
    with rf.set_default_float_dtype_ctx("float16"):
        rf.set_default_float_dtype("float64")
        assert rf.zeros([]).dtype == (d.frames / 2).dtype == "float64"
    assert rf.is_float_dtype(rf.get_default_float_dtype()) and (d.frames * 0.5).dtype == "float32"
    assert rf.get_default_int_dtype() == rf.get_default_array_index_dtype() == (d.frames + 1).dtype
    assert rf.have_edit_distance()


def test_numpy_can_be_selected_inside_a_graph(d):
    seen = []

    def function(x):
        seen.append(rf.get_selected_backend())
        rf.select_backend("numpy")
        seen.append((rf.is_executing_eagerly(), rf.reduce_sum(d.w, axis=d.w.dims).raw_tensor))
        rf.select_backend("tensorflow-net-dict")
        return x + 1

    rf.compile(function, d.x)
    assert seen == ["tensorflow-net-dict", (True, pytest.approx(d.w.raw_tensor.sum()))]


def test_building_from_dicts(d):
    described = rf.build_dict(rf.reduce_sum, use_mask=False)
    assert described == {"class": "rf.reduce_sum", "use_mask": False}
    assert rf.build_from_dict(described, axis=d.f)(d.w).dims == (d.v,)
    assert rf.build_from_dict({"class": "fractions.Fraction", "denominator": 4}, 1) == 0.25


def test_dims():
    a, b, time = Dim(2, name="a"), Dim(3, name="b"), Dim(kind=Dim.Types.Spatial, description="time", dimension=None)
    assert (a * b).div_left(a) is b and (a + time).sub_left(a) is time and (time * 2).div_right(2) is time
    assert time.is_dynamic() and time.dyn_size_ext is None and a.is_static() and not a.is_dynamic()
    time.dyn_size_ext = rf.Tensor("lengths", [a], "int32")
    time.dyn_size_ext.raw_tensor = np.array([5, 2])
    assert (time + 1).ceildiv_right(2).dyn_size.tolist() == [3, 2] and time.get_dim_value() == 5
    alive = weakref.ref(time)
    del time
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: d.x + d.y, r"none of .*\[batch, t, f=4\].* has all the dims.*\n.*allow_broadcast_all_sources"),
        (lambda d: rf.reduce_sum(d.x, axis=d.u), "the dim u is not in"),
        (lambda d: rf.reduce_sum(d.x, axis="T"), "expected a Dim"),
        (lambda d: rf.gather(d.w, indices=4, axis=d.f), "index 4 is outside"),
        (lambda d: rf.slice(d.x, axis=d.f, start=2, size=3), "does not fit"),
        (lambda d: rf.split(d.x, axis=d.f, out_dims=[d.v]), "cannot be split"),
        (lambda d: rf.replace_dim(d.x, in_dim=d.t, out_dim=d.u), "their lengths differ"),
        (lambda d: rf.Parameter([d.f, d.f]), "occurs twice"),
        (lambda d: rf.Parameter([d.t]), "only static dims"),
        (lambda d: rf.convert_to_tensor(np.zeros(3), dims=[d.f]), r"shape \(3,\) does not fit"),
        (lambda d: bool(d.x > 0), "no truth value"),
        (lambda d: rf.cond(d.x > 0, list, list), "not one bool"),
        (lambda d: rf.range_over_dim(Dim(None, name="new")), "lengths of the dim new are not known"),
        (lambda d: rf.assert_(d.frames < 5, "too big"), "too big"),
        (lambda d: rf.assert_(False, "never"), "never"),
        (lambda d: d.t.declare_same_as(d.u), "not implemented"),
        (lambda d: rf.select_backend("torch"), "unknown back end 'torch'"),
        (lambda d: d.x.mark_as_loss("early"), "outside of train_step"),
    ],
)
def test_mistakes(d, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(d)
