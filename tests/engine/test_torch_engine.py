"""Training with `backend = "torch"` and `"tensorflow"`, against recordings of RETURNN's engines."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch_cases import CASES, RECORDINGS, config_of

import returnn_tf
from returnn_tf.base import Config, UserError
from returnn_tf.cli import main
from returnn_tf.datasets.batching.feed import Feed
from returnn_tf.engine.checkpoints.files import Checkpoint, all_checkpoints
from returnn_tf.engine.checkpoints.torch_archive import write_archive
from returnn_tf.engine.data import inference_source, train_source
from returnn_tf.engine.distributed.cluster import find_cluster
from returnn_tf.engine.distributed.options import Options
from returnn_tf.engine.optim.learning_rate_file import History
from returnn_tf.engine.optim.mixed_precision import compute_dtype
from returnn_tf.tensor import Dim, Template, batch_dim

FIRST_EPOCH = str(RECORDINGS / "model.001.pt")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configured(case, more=""):
    Path("my.config").write_text(config_of(case) + more)
    return "my.config"


def weights(path):
    with Checkpoint.named(path).arrays() as stored:
        return dict(stored)


def assert_as_recorded(case, first_scored=1):
    recorded = json.loads((RECORDINGS / f"{case}.json").read_text())
    found, history = weights(all_checkpoints("./model")[-1].name), History("rates")
    assert found.keys() == recorded["weights"].keys()
    for name, values in recorded["weights"].items():
        np.testing.assert_allclose(found[name], values, atol=5e-5, err_msg=name)
    for epoch, scores in recorded["scores"].items():
        if int(epoch) >= first_scored:
            assert history[int(epoch)].scores == pytest.approx(scores, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_scores_are_those_of_returnn(case):
    returnn_tf.train(configured(case))
    assert_as_recorded(case)


def test_training_goes_on_from_the_files_of_pytorch():
    for name in ("model.001.pt", "model.001.opt.pt"):
        shutil.copy(RECORDINGS / name, name)
    returnn_tf.train(configured("recipe"))
    assert_as_recorded("recipe", first_scored=2)


def test_a_run_that_breaks_off_between_two_updates_ends_the_same():
    breaking = """
save_interval_seconds, _schedule = 1e-9, dynamic_learning_rate
def dynamic_learning_rate(**now):
    assert now["global_train_step"] != config.int("fails_at", -1)
    return _schedule(**now)
"""
    with pytest.raises(UserError, match="dynamic_learning_rate"):
        returnn_tf.train(configured("recipe", breaking), fails_at=8)
    assert [each.name for each in all_checkpoints("./model")] == ["./model.001.pt", "./model.002.step8.pt"]
    returnn_tf.train("my.config")
    assert_as_recorded("recipe")


def test_a_damaged_checkpoint_is_passed_over_and_set_aside():
    for epoch in ("001", "002"):
        for ending in (".pt", ".opt.pt"):
            shutil.copy(RECORDINGS / f"model.001{ending}", f"model.{epoch}{ending}")
    Path("model.002.pt").write_bytes(Path("model.002.pt").read_bytes()[:-900])
    returnn_tf.train(configured("recipe"), cleanup_old_models={"keep_last_n": 1, "keep_best_n": 0})
    assert_as_recorded("recipe", first_scored=2)
    assert sorted(path.name for path in Path("model.abandoned-1").iterdir()) == ["model.002.opt.pt", "model.002.pt"]
    assert not list(Path().glob("model.002*"))


def test_an_eager_step_leaves_the_parameters_alone_that_it_skips():
    text = config_of("branches")
    condition = "rf.cond(context.get_step_tensor() % 3 == 0, lambda: x + model.sometimes(x), lambda: x)"
    assert condition in text
    Path("my.config").write_text(text.replace(condition, "x if int(context.step) % 3 else x + model.sometimes(x)"))
    returnn_tf.train("my.config")
    assert_as_recorded("branches")


@pytest.mark.parametrize("skipping", ["num_allowed_consec_invalid_gradient_steps = 99", "grad_scaler = {}"])
def test_updates_with_a_broken_gradient_are_skipped(skipping):
    step = """
def train_step(*, model, extern_data, **_):
    x = model.inner.embedding(extern_data["data"])
    rf.reduce_sum(rf.sqrt(x - x), axis=hidden).mark_as_loss("root")
"""
    returnn_tf.train(configured("adamw", step + skipping), num_epochs=1, load=FIRST_EPOCH, start_epoch=1)
    np.testing.assert_equal(weights("model.001.pt"), weights(FIRST_EPOCH))


def test_a_step_that_draws_in_python_gets_new_numbers():
    step = """
import random
def forward_step(*, model, extern_data, **_):
    (rf.cast(extern_data["data"], "float32") + random.random()).mark_as_default_output()
"""
    model = returnn_tf.load(configured("adam", step), load=FIRST_EPOCH)
    assert model.forward(data=[[0]])[0] != model.forward(data=[[0]])[0]


COUNTING = """
optimizer, learning_rate, num_epochs, max_seqs = {"class": "sgd"}, 1.0, 1, 1
calls, draws = [0], np.random.RandomState(5)
def counter(n=0):
    def count():
        nonlocal n
        n += 1
        return n
    return count
class Tally:
    def __init__(self):
        self.n = 0
count, tally = counter(), Tally()
def get_model(**_):
    model = rf.Module()
    model.weight, model.count = rf.Parameter([], initial=0.0), 0
    return model
def train_step(*, model, extern_data, **_):
    assert extern_data["data"].dims
    rf.cast(extern_data["data"], "float32").mark_as_loss("labels", as_error=True)
"""


@pytest.mark.parametrize(
    ("lines", "total"),
    [
        ("model.count += 1; model.weight.mark_as_loss('w', scale=model.count)", sum(range(1, 13))),
        ("calls[0] += 1; model.weight.mark_as_loss('w', scale=calls[0] + 0 * float(model.weight))", sum(range(1, 13))),
        ("model.weight.mark_as_loss('w', scale=count())", sum(range(1, 13))),
        ("model.n = getattr(model, 'n', 0) + 1; model.weight.mark_as_loss('w', scale=model.n)", sum(range(1, 13))),
        ("tally.n += 1; model.weight.mark_as_loss('w', scale=tally.n)", sum(range(1, 13))),
        ("model.weight.mark_as_loss('w', scale=draws.rand())", np.random.RandomState(5).rand(12).sum()),
        ("model.weight.mark_as_loss('w', scale=(rf.get_run_ctx().step + 1) / 2)", sum(range(1, 13)) / 2),
    ],
)
def test_what_a_step_does_in_python_happens_once_for_each_batch(lines, total):
    returnn_tf.train(configured("adam", f"{COUNTING}    {lines}"))
    assert weights("model.001.pt")["weight"] == pytest.approx(-total)


@pytest.mark.parametrize("source", ["__import__('itertools').count()", "iter(range(99))", "(n for n in range(99))"])
def test_a_step_that_takes_from_an_iterator_is_refused(source):
    step = f"{COUNTING}    model.weight.mark_as_loss('w', scale=next(scales))\nscales = {source}"
    with pytest.raises(UserError, match="iterator 'scales'"):
        returnn_tf.train(configured("adam", step))


@pytest.mark.parametrize("reading", ["", "; float(model.weight)"])
def test_a_parameter_that_a_hook_thaws_is_trained(reading):
    thawing = """
num_epochs = 2
def epoch_start(*, epoch, model, **_):
    model.late.trainable = epoch > 1
def get_model(**_):
    model = rf.Module()
    model.weight, model.late = rf.Parameter([], initial=0.0), rf.Parameter([], initial=0.0, trainable=False)
    return model
"""
    returnn_tf.train(
        configured("adam", f"{COUNTING}    (model.weight + model.late).mark_as_loss('w'){reading}{thawing}")
    )
    assert weights("model.002.pt") == {"weight": -24, "late": -12}


def test_shuffled_batches_all_come_once_and_a_resumed_run_has_the_same_order():
    recording = """    place = rf.range_over_dim(places) == rf.cast(rf.get_run_ctx().get_step_tensor(), "int32")
    length = rf.cast(rf.reduce_sum(time.get_size_tensor(), axis=batch_dim), "float32")
    rf.where(place, -length * model.lengths, 0.0).mark_as_loss("w")
places, online_shuffle_batches, save_interval_seconds = Dim(10, name="places"), {"buffer_size": 4}, 1e-9
train = _dataset(1, range(1, 11))
def get_model(**_):
    model = rf.Module()
    model.lengths = rf.Parameter([places], initial=0.0)
    return model
def dynamic_learning_rate(*, global_train_step, epoch_continuous, **_):
    assert global_train_step != config.int("fails_at", -1) and abs(epoch_continuous - global_train_step / 10) < 1e-6
    return 1.0
"""
    returnn_tf.train(configured("adam", COUNTING + recording), model="whole", learning_rate_file="whole.rates")
    order = weights("whole.001.pt")["lengths"].tolist()
    assert order != sorted(order)
    assert [sorted(order[first : first + 4]) for first in (0, 4, 8)] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]
    with pytest.raises(UserError, match="dynamic_learning_rate"):
        returnn_tf.train("my.config", fails_at=6)
    returnn_tf.train("my.config")
    assert weights("model.001.pt")["lengths"].tolist() == order


BUCKETS = {"class": "BucketOrderingIterDataPipe", "buckets": [(2, 2), (4, 2)], "length_key": "data"}


def batches_of(source_of, lengths, own=(), **keys):
    """The lengths in each batch of a dataset with its `own` options, and the share of the epoch done by then."""
    data = [{"data": np.ones(length, "int32")} for length in lengths]
    train = {"class": "StaticDataset", "data": data, "output_dim": {"data": (2, 1)}, **dict(own)}
    source = source_of(Config({"backend": "torch", "train": train, "forward_data": "train", **keys}))
    source.dataset.init_seq_order(1)
    feed = Feed(source.dataset, {"data": Template([batch_dim, Dim(None)], "int32")}, source.options)
    return [(batch.tensors["data"].numpy().sum(1).tolist(), batch.fraction_done) for batch in feed]


@pytest.mark.parametrize(
    ("version", "keys", "shares"),
    [(34, None, [0.75, 1, 0.25]), (35, None, [0.5, 0.75, 1]), (35, (), [0.75, 1, 0.25])],
)
def test_progress_through_buckets(version, keys, shares):
    batching = BUCKETS | {"monotonic_data_keys": keys}
    found = batches_of(train_source, [3, 1, 2, 1], torch_batching=batching, behavior_version=version)
    assert found == list(zip([[1, 2], [1], [3]], shares, strict=True))


def test_buckets_neither_reorder_nor_drop_in_forwarding():
    found = batches_of(lambda config: inference_source(config, "forward_data"), [3, 1, 2, 9, 1], torch_batching=BUCKETS)
    assert [lengths for lengths, _ in found] == [[3], [1, 2], [9], [1]]


def test_only_the_key_of_the_config_chunks():
    own = {"chunking": 2, "context_window": 3}
    assert batches_of(train_source, [5], own, batch_size=20) == [([5], 1)]
    assert batches_of(train_source, [5], own, batch_size=20, chunking=3) == [([3, 2], 1)]


@pytest.mark.parametrize("reading", ["", "time.get_dim_value() + 0 == 1 and print()"])
def test_each_batch_of_a_forward_pass_has_its_own_random_numbers(reading):
    step = f"""
forward_data, max_seqs = _dataset(1, [2] * 5), 1
def forward_step(*, model, extern_data, **_):
    {reading}
    rf.random_uniform(extern_data["data"].dims).mark_as_default_output()
"""
    path = configured("adam", step)
    alone, parallel = (returnn_tf.load(path, load=FIRST_EPOCH, parallel_batches=n).forward_dataset() for n in (1, 2))
    assert len(np.unique(list(alone.values()))) == 10
    np.testing.assert_equal(parallel, alone)


def test_what_a_forward_callback_sets_in_the_model_counts():
    callback = """
from returnn.forward_iface import ForwardCallbackIface
task, forward_data = "forward", _dataset(1, [2])
def forward_step(*, model, extern_data, **_):
    (model.output(model.inner.embedding(extern_data["data"])) * model.scale).mark_as_default_output()
class forward_callback(ForwardCallbackIface):
    def init(self, *, model):
        if config.has("factor"):
            model.scale = config.float("factor", 0)
        if config.has("doubled"):
            for parameter in model.output.parameters():
                parameter.assign(2 * parameter)
    def process_seq(self, *, seq_tag, outputs):
        np.save(f"times{config.int('factor', 1) * config.int('doubled', 1)}", outputs["output"].raw_tensor)
"""
    for more in ([], ["++factor", "3"], ["++doubled", "2"]):
        assert main([configured("adam", callback), "++load", FIRST_EPOCH, *more]) == 0
    np.testing.assert_allclose(np.load("times3.npy"), 3 * np.load("times1.npy"), rtol=1e-5)
    np.testing.assert_allclose(np.load("times2.npy"), 2 * np.load("times1.npy"), rtol=1e-5)


def test_mixed_precision_gives_nearly_the_weights_of_float32(monkeypatch):
    monkeypatch.setattr("returnn_tf.engine.optim.mixed_precision._cpu_multiplies_bfloat16", lambda: True)
    assert compute_dtype(Config({"backend": "torch", "default_float_dtype": "bfloat16"})) == "bfloat16"
    returnn_tf.train(configured("sgd"), torch_amp="bfloat16", grad_scaler=None)
    found = weights("model.002.pt")["output.weight"]
    exact = json.loads((RECORDINGS / "sgd.json").read_text())["weights"]["output.weight"]
    assert found.dtype == "float32" and 5e-5 < np.abs(found - exact).max() < 0.02


def test_gradient_noise_is_new_in_each_step_and_cut_at_two_deviations():
    flat = """
optimizer, learning_rate, num_epochs, max_seqs, gradient_noise = {"class": "sgd"}, 1.0, 1, 1, 0.5
def get_model(**_):
    model = rf.Module()
    model.weight = rf.Parameter([Dim(9999)], initial=0.0)
    return model
def train_step(*, model, **_):
    (0 * rf.reduce_sum(model.weight, axis=model.weight.dims)).mark_as_loss("flat")
"""
    returnn_tf.train(configured("sgd", flat))
    truncated = 0.8796  # the deviation of what is left of a standard normal distribution
    assert weights("model.001.pt")["weight"].std() == pytest.approx(0.5 * truncated * 12**0.5, rel=0.03)


def test_the_amp_policy_of_a_block_decides_how_its_products_round():
    step = """    one = Dim(1, name="one")
    x = rf.constant(1 + 2**-10, dims=[one]) + 0 * model.weight
    with rf.set_amp_policy_ctx("bfloat16"):
        (rf.matmul(x, x, reduce=one) - 1).mark_as_loss("rounded")
    (rf.matmul(x, x, reduce=one) - 1).mark_as_loss("exact")
"""
    returnn_tf.train(configured("adam", COUNTING + step))
    scores = History("rates")[1].scores
    assert (scores["train_loss_rounded"], scores["train_loss_exact"]) == pytest.approx((0, 2**-9 + 2**-20))


def test_a_vocabulary_alone_gives_the_classes_of_a_key():
    Path("vocab.txt").write_text("{'a': 0, 'b': 1, 'c': 2}")
    described = """
from returnn.config import get_global_config
_vocab = {"vocab_file": "vocab.txt", "unknown_label": None}
extern_data = {"data": {"dims": [batch_dim, time], "dtype": "int32", "vocab": _vocab}}
def get_model(**_):
    return rf.Embedding(rf.Tensor("data", **get_global_config().typed_value("extern_data")["data"]).sparse_dim, hidden)
def forward_step(*, model, extern_data, **_):
    assert extern_data["data"].sparse_dim is model.in_dim and model.in_dim.vocab.labels == ["a", "b", "c"]
    model(extern_data["data"]).mark_as_default_output()
"""
    write_archive("table.pt", {"weight": np.eye(3, dtype="float32")})
    model = returnn_tf.load(configured("adam", described), load="table.pt")
    assert model.forward(data=[[2]])[0].tolist() == [[0, 0, 1]]


def logits(model_weights, labels):
    return model_weights["table"][labels] @ model_weights["output.weight"] + model_weights["output.bias"]


@pytest.mark.parametrize("backend", ["torch", "tensorflow-net-dict"])
def test_a_model_is_loaded_from_a_file_of_pytorch(backend):
    model = returnn_tf.load(configured("adam"), load=FIRST_EPOCH, backend=backend)
    np.testing.assert_allclose(model.forward(data=[[3, 0]])[0], logits(weights(FIRST_EPOCH), [3, 0]), atol=1e-5)


def test_preloading_by_prefix_from_a_bare_state_dict():
    own = {"w": np.ones([3, 5], "float32"), "bias": np.arange(5, dtype="float32")}
    write_archive("head.bin", own)
    entry = {"filename": "head.bin", "prefix": "output.", "checkpoint_key": None}
    entry["var_name_mapping"] = {"output.weight": "output.w"}
    model = returnn_tf.load(configured("adam"), load=FIRST_EPOCH, preload_from_files={"head": entry})
    expected = weights(FIRST_EPOCH) | {"output.weight": own["w"], "output.bias": own["bias"]}
    np.testing.assert_allclose(model.forward(data=[[1]])[0], logits(expected, [1]), atol=1e-5)


def test_parameters_that_are_always_preloaded_are_neither_trained_nor_saved():
    entry = {"filename": FIRST_EPOCH, "init_for_train": "always", "ignore_params_prefixes": ["output."]}
    entry["ignore_missing"] = True
    model = returnn_tf.train(configured("adam"), num_epochs=1, preload_from_files={"body": entry})
    saved = weights("model.001.pt")
    assert sorted(saved) == ["output.bias", "output.weight"]
    np.testing.assert_allclose(model.forward(data=[[4]])[0], logits(weights(FIRST_EPOCH) | saved, [4]), atol=1e-5)


def test_averaging_converting_and_inspecting(capsys):
    first = weights(FIRST_EPOCH)
    Checkpoint("other.003", ".pt").save({name: 3 * x for name, x in first.items()}, 15, epoch=3)
    assert main(["average-checkpoints", "--checkpoints", FIRST_EPOCH, "other.003.pt", "--output_path", "mean.pt"]) == 0
    np.testing.assert_allclose(weights("mean.pt")["table"], 2 * first["table"], rtol=1e-6)
    assert (Checkpoint.named("mean").step(), Checkpoint.named("mean").stored_epoch()) == (15, 3)
    assert main(["average-checkpoints", "--checkpoints", "mean.pt", "--output_path", "bundle"]) == 0
    np.testing.assert_equal(weights("bundle")["output/bias/param"], weights("mean.pt")["output.bias"])
    assert main(["inspect-checkpoint", "--file_name", "mean.pt"]) == 0
    assert "output.weight (DT_FLOAT) [3,5]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": None}, "needs a dict with a 'class'"),
        ({"optimizer": {"class": "adam", "beta1": 0.9}}, "unknown option 'beta1'"),
        ({"optimizer": {"class": "adam", "betas": (0.9, 1)}}, "two numbers from 0 to below 1"),
        ({"optimizer": {"class": "my.Muon"}}, "'my.Muon' is PyTorch code"),
        ({"optimizer": {"class": "adamw", "param_groups_custom": lambda **_: []}}, "it must return a list of dicts"),
        (
            {"optimizer": {"class": "sgd", "weight_decay": 1, "weight_decay_modules_blacklist": ["rf.Embeding"]}},
            "rf.Embedding",
        ),
        ({"grad_clip": 1.0}, "'grad_clip'"),
        ({"torch_batching": print}, "works on PyTorch's data pipes"),
        ({"torch_batching": {"class": "BucketOrderingIterDataPipe", "buckets": [(9, 2)]}}, "'length_key' is missing"),
        ({"default_float_dtype": "float16"}, "config key 'default_float_dtype'"),
        ({"online_shuffle_batches": {"size": 3}}, "config key 'online_shuffle_batches'"),
        ({"torch_amp": "int8"}, "config key 'torch_amp'"),
        ({"grad_scaler": {"scale": 2}}, "unknown option 'scale'"),
        ({"torch_distributed": {"sync_at_epoch_end": False}}, "'sync_at_epoch_end' cannot be switched off"),
        ({"torch_distributed": {"sync": [{}]}}, "'sync' is not supported"),
        ({"torch_distributed": {}, "backend": "tensorflow"}, "it needs backend = 'torch'"),
        ({"get_model": None}, "is for a model that is written in rf"),
        ({"dynamic_learning_rate": lambda network, **_: 1}, "gets no 'network'"),
        (
            {"preload_from_files": {"a": {"filename": FIRST_EPOCH, "prefix": "lm.", "init_for_train": True}}},
            "prefix 'lm.'",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused(keys, message):
    with pytest.raises(UserError) as caught:
        returnn_tf.train(configured("adam"), **keys)
    assert message in str(caught.value)


def test_torch_distributed_gives_each_worker_a_device_and_a_seed():
    given = {"torch_distributed": {"reduce_type": "param", "param_sync_step": 100}, "accum_grad_multiple_step": 2}
    options = Options.from_config(Config(given))
    assert (options.devices, options.data, options.average_steps) == (1, "seeds", 200)
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "RANK": "2"}
    cluster = find_cluster(torchrun, is_wanted=True)
    assert (len(cluster.addresses), cluster.rank) == (4, 2)
