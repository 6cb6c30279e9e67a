"""Random state, the AMP policy, hooks on methods, several devices and files of parameters."""

import contextvars
import copy

import numpy as np
import pytest
import tensorflow as tf
from torch_cases import RECORDINGS

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.compat import frontend as upstream_rf
from returnn_tf.frontend.eager.backend import EagerLayers
from returnn_tf.frontend.eager.replay import Replays
from returnn_tf.frontend.run_context import running
from returnn_tf.tensor import RunContext

FEATURES = rf.Dim(4, name="features")


def in_step(function, *, step=0, epoch=1, num_replicas=1):
    context = rf.RunCtx(stage="train_step", train_flag=True, epoch=epoch)
    with RunContext(None, step=tf.constant(step), exact_dims=True) as run, running(context):
        run.num_replicas = num_replicas
        with EagerLayers(None, {}, Replays()).active():
            return function()


def draw(**options):
    return rf.random_normal([FEATURES], **options).raw_tensor.tolist()


def test_static_numbers_are_the_same_in_all_steps_of_an_epoch():
    def draws():
        return [draw(static=True), draw(static=True), draw(static=True, seed=3), draw()]

    first, second, later = in_step(draws), in_step(draws, step=1), in_step(draws, step=2, epoch=2)
    assert first[0] != first[1]
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, True, False]
    assert [a == b for a, b in zip(first, later, strict=True)] == [False, False, True, False]
    assert draw(static=True, seed=3) == draw(static=True, seed=3) != draw(static=True, seed=4)
    with pytest.raises(UserError, match="needs static=True"):
        draw(seed=3)


def test_random_state_is_restored_on_numpy_and_refused_in_a_step():
    rf.reset_step_random_state()
    state, first, seed = rf.get_random_state(), draw(), rf.get_static_step_based_seed()
    rf.set_random_state(state)
    rf.reset_step_random_state()
    rf.random_normal([FEATURES], out=(parameter := rf.Parameter([FEATURES])))
    assert (parameter.raw_tensor.tolist(), rf.get_static_step_based_seed()) == (first, seed)
    with pytest.raises(UserError, match="get_random_state is called in a step"):
        in_step(rf.get_random_state)
    with rf.use_config({"backend": "torch"}), pytest.raises(UserError, match="set_random_seed is called in a step"):
        in_step(lambda: rf.set_random_seed(1))


def test_casts_follow_the_amp_policy():
    def check():
        x = rf.convert_to_tensor(1 + 2**-12)
        rf.set_amp_policy(rf.AmpPolicy("float16"))
        assert float(rf.amp_cast_float32(rf.amp_cast_compute(x))) == 1
        with rf.set_amp_policy_ctx(None):
            assert rf.amp_cast_compute(x) is x
        assert rf.get_amp_policy().compute_dtype == "float16"

    contextvars.copy_context().run(check)


def test_a_hook_changes_one_method_of_one_object():
    class Counter:
        def next(self, value):
            return value + 1

    hooked, other = Counter(), Counter()
    handle = rf.setup_post_hook_on_method(hooked, "next", lambda obj, args, kwargs, result: result * args[0])
    copied = copy.deepcopy(hooked)
    assert (hooked.next(3), other.next(3)) == (12, 4)
    handle.remove()
    assert (hooked.next(3), copied.next(3)) == (4, 12)


def test_distributed_statistics_are_those_of_the_only_device():
    def moments():
        x = rf.convert_to_tensor(np.float32([1, 1, 5, 5]), dims=[FEATURES])
        return list(map(float, rf.moments(x, FEATURES, distributed=True)))

    assert in_step(moments) == [3, 4]
    with pytest.raises(UserError, match="only a sum can be `distributed`"):
        in_step(lambda: rf.reduce(rf.ones([FEATURES]), mode="max", axis=FEATURES, distributed=True), num_replicas=2)


@pytest.mark.parametrize(("version", "mean"), [(33, 3), (34, 5)])
def test_the_mean_of_moments_counts_the_padding_from_version_34(version, mean):
    batch = rf.Dim(2, name="batch")
    time = rf.Dim(rf.convert_to_tensor([2, 1], dims=[batch]), name="time")
    x = rf.convert_to_tensor(np.float32([[1, 3], [5, 11]]), dims=[batch, time])
    with rf.use_config({"behavior_version": version, "mask_padding": False}):
        assert float(rf.moments(x, [batch, time], use_mask=False)[0]) == mean


def test_an_assertion_that_does_not_stop_is_logged(caplog):
    rf.assert_(rf.convert_to_tensor([1, 2]) > 0, "all is well", stop=False)
    rf.assert_(rf.convert_to_tensor([1, -1]) > 0, "one is negative", stop=False)
    assert caplog.messages == ["assertion failed: one is negative"]


def test_parameters_go_from_a_pt_file_through_an_npz_file(tmp_path):
    stored = upstream_rf.load_torch_checkpoint(RECORDINGS / "model.001.pt")
    values = {name: stored[f"output.{name}"] for name in ("weight", "bias")}
    upstream_rf.save_params(values, tmp_path / "output", epoch=1)
    np.testing.assert_equal(upstream_rf.load_params(tmp_path / "output.npz"), values)
    model = rf.Linear(rf.Dim(3, name="in"), rf.Dim(5, name="out"))
    assert upstream_rf.check_params_complete(model, values) == ["weight", "bias"]
    for wrong, message in [({"bias": values["bias"]}, "such as 'weight'"), ({"bias": np.zeros(2)}, "needs .5.")]:
        with pytest.raises(UserError, match=message):
            upstream_rf.check_params_complete(model, wrong)
