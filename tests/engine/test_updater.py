import numpy as np
import pytest
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.engine.optim.updater import Updater
from returnn_tf.tensor import LossValue, RunContext

RATE = 0.1
START = np.arange(8, dtype="float32").reshape(4, 2)
GRADIENTS = np.random.default_rng(0).normal(size=(4, 4, 2)).astype("float32")
ROWS = np.array([[0, 1, 1, 0], [2, 2, 2, 2], [3, 0, 1, 3], [1, 1, 2, 1]])


def train(settings, gradients=GRADIENTS, rows=None, start=START):
    """The weights after one step for each gradient. With `rows`, the weights are an embedding."""
    updater, weights = Updater(Config(settings)), tf.Variable(start)

    @tf.function(autograph=False)
    def step(number, gradient, rows):
        with RunContext(None, train=True, step=number) as run:
            used = weights if rows is None else tf.gather(weights, rows)
            run.losses["loss"] = LossValue(tf.reduce_sum(used * gradient), None, tf.constant(1.0))
            updater.minimize(run, {"w": weights})

    traced = step.get_concrete_function(tf.constant(0), tf.constant(gradients[0]), rows and tf.constant(rows[0]))
    updater.set_learning_rate(RATE)
    for number, gradient in enumerate(gradients):
        traced(tf.constant(number), tf.constant(gradient), rows and tf.constant(rows[number]))
        updater.finish_step(number + 1)
    return weights.numpy()


def by_formula(name, gradients, touched=None, epsilon=1e-16):
    w, m, v = START.astype(float), np.zeros_like(START), np.zeros_like(START)
    for t, g in enumerate(gradients, start=1):
        moves = True if touched is None or name == "adam" else np.isin(range(4), touched[t - 1])[:, None]
        if name in ("adam", "nadam"):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            ahead = 0.9 * m + 0.1 * g if name == "nadam" else m
            direction = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * ahead / (np.sqrt(v) + epsilon)
        else:
            m = np.where(moves, 0.5 * m + g, m)
            direction = {"sgd": g, "momentum": m, "nesterov": g + 0.5 * m}[name]
        w = w - RATE * direction * moves
    return w


SETTINGS = [
    ("sgd", {}),
    ("momentum", {"momentum": 0.5}),
    ("nesterov", {"optimizer": {"class": "MomentumOptimizer", "momentum": 0.5, "use_nesterov": True}}),
    ("adam", {"adam": True}),
    ("nadam", {"optimizer": {"class": "Nadam"}}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_optimizers_follow_their_formulas(name, settings):
    np.testing.assert_allclose(train(settings), by_formula(name, GRADIENTS), atol=2e-5)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_an_embedding_with_repeated_rows(name, settings):
    dense = [np.eye(4)[rows].T @ gradient for rows, gradient in zip(ROWS, GRADIENTS, strict=True)]
    np.testing.assert_allclose(train(settings, rows=ROWS.tolist()), by_formula(name, dense, ROWS), atol=2e-5)


def test_the_optimizers_own_epsilon_wins():
    expected = by_formula("adam", GRADIENTS, epsilon=0.1)
    np.testing.assert_allclose(train({"adam": True, "optimizer_epsilon": 0.1}), expected, atol=2e-5)
    settings = {"optimizer": {"class": "adam", "epsilon": 0.1}, "optimizer_epsilon": 5.0}
    np.testing.assert_allclose(train(settings), expected, atol=2e-5)


def test_accumulation_sums_gradients_and_counts_updates():
    expected = by_formula("adam", [GRADIENTS[:3].sum(0)], epsilon=0.1)
    actual = train({"adam": True, "optimizer_epsilon": 0.1, "accum_grad_multiple_step": 3})
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "gradient", "treated"),
    [
        ({"gradient_clip": 3.5}, [3, -4], [3, -3.5]),
        ({"gradient_clip_norm": 1}, [3, -4], [0.6, -0.8]),
        ({"gradient_clip_avg_norm": 1}, [3, -4], [1.2, -1.6]),
        ({"gradient_clip_global_norm": 2.5}, [3, -4], [1.5, -2]),
        ({"gradient_clip_global_norm": 6}, [3, -4], [3, -4]),
        ({"gradient_clip_global_norm": 2.5, "gradient_clip": 1}, [3, -4], [0.5, -0.5]),
        ({"grad_norm_to_clip_to_zero": 4.9}, [3, -4], [0, 0]),
        ({"grad_norm_to_clip_to_zero": 5.1}, [3, -4], [3, -4]),
        ({"gradient_nan_inf_filter": True}, [np.nan, -4], [0, -4]),
        ({"optimizer": {"class": "sgd", "learning_rate_multiplier": 2}}, [3, -4], [6, -8]),
    ],
)
def test_treatments_of_the_gradient(settings, gradient, treated):
    actual = train(settings, np.float32([gradient]), start=np.zeros(2, "float32"))
    np.testing.assert_allclose(actual, -RATE * np.array(treated), atol=1e-6)


def test_noise_is_fresh_in_each_step_and_repeats_in_each_run():
    zeros = np.zeros((4, 10_000), "float32")
    first, second = (train({"gradient_noise": 0.5}, zeros, start=zeros[0]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    # Truncation at two deviations leaves 0.88 of one, and four independent steps double that.
    assert first.std() == pytest.approx(RATE * 0.5 * 0.88 * 2, rel=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"class": "adamm"}}, "Did you mean 'Adam'"),
        ({"optimizer": {"class": "adam", "weight_decay": 0.1}}, "unknown option 'weight_decay'"),
        ({"optimizer": {"class": "adam", "beta1": "high"}}, "a number for 'beta1'"),
        ({"optimizer": {"class": "momentum"}}, "'momentum' is missing"),
        ({"optimizer": {"beta1": 0.5}}, "a dict with a 'class'"),
        ({"gradient_clip": -1}, "gradient_clip"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        Updater(Config(settings))


@pytest.mark.parametrize("rows", [None, ROWS.tolist()], ids=["dense", "embedding"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", {}),
        ("Adadelta", {"epsilon": 1e-3}),
        ("RMSProp", {"momentum": 0.5, "centered": True, "epsilon": 0.1}),
    ],
)
def test_like_tensorflow_1(name, options, rows):
    theirs, weights = getattr(tf.compat.v1.train, f"{name}Optimizer")(RATE, **options), tf.Variable(START)
    for step, gradient in enumerate(map(tf.constant, GRADIENTS)):
        theirs.apply_gradients([(tf.IndexedSlices(gradient, tf.constant(rows[step])) if rows else gradient, weights)])
    np.testing.assert_allclose(train({"optimizer": {"class": name, **options}}, rows=rows), weights, atol=1e-5)


def test_first_steps_of_the_other_optimizers():
    g = GRADIENTS[0]
    expected = {
        "adamw": START * (1 - RATE * 0.004) - RATE * np.sign(g),
        "amsgrad": START - RATE * np.sign(g),
        "normalizedsgd": START - RATE * g / np.linalg.norm(g),
    }
    for name, weights in expected.items():
        np.testing.assert_allclose(train({"optimizer": name}, GRADIENTS[:1]), weights, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "interval", "factors"),
    [
        ({"interval": 2, "decay": 0.5}, 1, [1, 0.5, 1, 0.5]),
        (
            lambda *, global_train_step, learning_rate, **_: learning_rate * tf.cast(global_train_step, "float32"),
            2,
            [1, 1, 3, 3],
        ),
    ],
)
def test_dynamic_learning_rate(schedule, interval, factors):
    weights = train({"dynamic_learning_rate": schedule, "accum_grad_multiple_step": interval})
    np.testing.assert_allclose(weights, START - RATE * np.tensordot(factors, GRADIENTS, 1), atol=1e-5)


def test_options_of_layers_and_decoupled_decay(experiment):
    experiment.run("""
def layer(source, **options):
    return {"class": "linear", "from": source, "n_out": 3, "activation": None, **options}
network |= {
    "clipped": layer("data", updater_opts={"tags": ["a"], "global_norm_tag": "a", "gradient_clip_global_norm": 1e-2}),
    "adam": layer("clipped", updater_opts={"optimizer": "adam", "learning_rate_multiplier": 0.1}),
    "late": layer("adam", updater_opts={"accum_grad_multiple_step": 2}),
    "decayed": layer("late", L2=0.1, updater_opts={"learning_rate_multiplier": 0}),
}
network["output"]["from"] = "decayed"
decouple_constraints = save_epoch1_initial_model = log_grad_norm = True
tf_log_dir = "board"
""")
    old, new = experiment.weights("model.000"), experiment.weights("model.001")
    change = {name: new[name] - old[name] for name in old}
    assert np.hypot(*(np.linalg.norm(change[f"clipped/{name}"]) for name in "Wb")) == pytest.approx(5e-4, rel=1e-2)
    np.testing.assert_allclose(abs(change["adam/W"]), 0.005, rtol=1e-3)
    assert not change["late/W"].any()
    np.testing.assert_allclose(new["decayed/W"], 0.8 * old["decayed/W"], rtol=1e-5)
    events = tf.compat.v1.train.summary_iterator(tf.io.gfile.glob("board/*")[0])
    written = {value.tag: value.simple_value for event in events for value in event.summary.value}
    assert written["batch/score"] == pytest.approx(experiment.scores(1)["train_score"])
    assert written["dev_score"] == pytest.approx(experiment.scores(1)["dev_score"])
    assert written["gradient_norm"] > np.linalg.norm(change["output/W"]) / 0.05
