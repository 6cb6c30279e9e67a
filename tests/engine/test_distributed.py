import json
from pathlib import Path

import numpy as np
import pytest
from processes import in_process, in_workers

from returnn_tf.base import Config, UserError
from returnn_tf.engine.data import train_source
from returnn_tf.engine.distributed.cluster import find_cluster
from returnn_tf.engine.distributed.options import Options
from returnn_tf.engine.sharding import BatchSharding
from returnn_tf.engine.strategy import Strategy

pytestmark = pytest.mark.slow

# Five sequences in batches of two: in the second step of each epoch, the second replica has none.
MIXED = """
train["seq_ordering"] = "random"
network = {
    "labels": {"class": "reinterpret_data", "from": "data:classes", "size_base": "data"},
    "embedding": {"class": "linear", "from": "labels", "n_out": 2, "activation": None},
    "lstm": {"class": "rec", "unit": "nativelstm2", "from": ["data", "embedding"], "n_out": 3, "L2": 0.01},
    "summed": network["output"] | {"from": "lstm", "loss_scale": 0.1},
    "output": network["output"] | {"from": "lstm", "loss_opts": {"use_normalized_loss": True}},
}
optimizer = {"class": "momentum", "momentum": 0.9}
gradient_clip_global_norm, gradient_noise, learning_rate = 1.0, 0.01, 0.3
max_seqs, num_epochs = 2, 3
"""
PARTLY_ALIGNABLE = """
network["shorter"] = {"class": "pool", "from": "lstm", "mode": "avg", "pool_size": (2,), "strides": (1,)}
options = {"use_normalized_loss": True, "target_collapse_repeated": True, "beam_width": 1}
network["ctc"] = {"class": "softmax", "from": "shorter", "loss": "ctc", "target": "classes", "loss_opts": options}
"""
AFTER_STEP = """
import os, signal
from returnn_tf.engine.optim.train_step import TrainStep
def finish_step(self, finish_step=TrainStep.finish_step):
    finish_step(self)
    if rank == 1 and self._model.steps_done == %d:
        %s
TrainStep.finish_step = finish_step
"""
AS_IF_ON_TWO_MACHINES = """
from returnn_tf.engine.distributed import transport
transport._remote_ranks = lambda cluster: [1 - rank]
"""


def assert_like_one_device(experiment, config=MIXED):
    experiment.run(config + "max_seqs = 4; model = 'one/model'; learning_rate_file = 'one/rates'")
    ours = experiment.weights("model.003")
    for name, expected in experiment.weights("one/model.003").items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-5, rtol=0, err_msg=name)
    for epoch in (1, 2, 3):
        assert experiment.scores(epoch) == pytest.approx(experiment.scores(epoch, "one/rates"), abs=1e-5)


def test_two_devices_equal_one_on_the_combined_batch(experiment):
    status, out, err = in_process(MIXED + PARTLY_ALIGNABLE + "tf_distribute = {'devices': 2}")
    assert (status, "CPU:0, CPU:1" in out) == (0, True), err
    assert "unalignable sequences in 'ctc': 1;" in out
    assert_like_one_device(experiment, MIXED + PARTLY_ALIGNABLE)


SYNCHRONISED_BATCH_NORM = """
import returnn.frontend as rf
network, behavior_version, max_seqs, num_epochs, learning_rate = None, 25, 2, 3, 0.3
def get_model(**_):
    model, features = rf.Module(), rf.Dim(2, name="features")
    model.embedding, model.norm = rf.Embedding(rf.Dim(9), features), rf.BatchNorm(features, distributed=True)
    return model
def train_step(*, model, extern_data, **_):
    x = model.norm(model.embedding(rf.set_sparse_dim(extern_data["classes"], model.embedding.in_dim)))
    rf.reduce_sum(rf.sigmoid(x + 1) ** 3, axis=x.feature_dim).mark_as_loss("cubes", use_normalized_loss=True)
"""


def test_distributed_batch_norm_takes_the_statistics_of_the_combined_batch(experiment):
    status, _, err = in_process(SYNCHRONISED_BATCH_NORM + "tf_distribute = {'devices': 2}")
    assert status == 0, err
    assert_like_one_device(experiment, SYNCHRONISED_BATCH_NORM)


def test_two_workers_do_so_too_although_one_is_told_to_stop(experiment):
    """They begin on one machine, and go on as if on two. The second has another seed, which must not count."""
    config = MIXED + "random_seed = 1 + rank\n"
    stopped = in_workers(2, config + AFTER_STEP % (3, "signal.raise_signal(signal.SIGTERM)"))
    assert [each.status for each in stopped] == [75, 75], stopped
    assert Path("model.002.step3.index").exists()
    chief, other = in_workers(2, config + AS_IF_ON_TWO_MACHINES)
    assert (chief.status, other.status, other.out) == (0, 0, ""), (chief, other)
    assert not list(Path().glob(".*key*"))
    assert "dev: 3 sequences in 2 batches" in chief.out
    assert "epoch 3: dev_score" in Path("log.txt.worker1").read_text()
    assert_like_one_device(experiment)


def test_two_devices_resume_bit_for_bit_with_their_own_state(experiment):
    config = """
network["output"]["from"] = "norm"
network["norm"] = {"class": "batch_norm", "from": "lstm", "masked_time": True}
network["lstm"] = {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 2, "dropout": 0.3}
network["lstm"]["initial_state"] = "keep_over_epoch"
behavior_version, max_seqs, adam, tf_distribute, dev, rank = 21, 1, True, {"devices": 2}, None, 1
"""
    stop = AFTER_STEP % (1, "signal.raise_signal(signal.SIGTERM)")
    straight = "model, learning_rate_file = 'straight/model', None"
    assert [in_process(config + more).status for more in (stop, "", straight)] == [75, 0, 0]
    np.testing.assert_equal(experiment.weights("model.001"), experiment.weights("straight/model.001"))


def test_mean_gradients_of_large_parameters(experiment):
    wide = "network['output']['from'] = 'h'; network['h'] = {'class': 'linear', 'from': 'data', 'n_out': 2**16}\n"
    status, _, err = in_process(wide + "batch_size = 13; tf_distribute = {'devices': 2, 'mean_gradients': True}")
    assert status == 0, err
    experiment.run(wide + "learning_rate /= 2; model = 'one/model'; learning_rate_file = None")
    np.testing.assert_allclose(*(experiment.weights(m)["output/W"] for m in ("model.001", "one/model.001")), atol=1e-6)


def test_a_workers_own_seed_and_no_second_sharding(experiment):
    strategy = Strategy()
    strategy.rank, strategy.num_workers, strategy.data_split = 1, 2, "seeds"
    config = Config({"train": {"class": "HDFDataset", "files": ["train.hdf"]}, "dataset_random_seed_offset": 3})
    assert train_source(config, strategy).dataset.random_seed_offset == 16130
    assert config.int("dataset_random_seed_offset") == 3
    strategy.data_split = "batches"
    config.typed_dict["train"]["_num_shards"] = 2
    with pytest.raises(UserError, match="shard it again"):
        train_source(config, strategy)


def test_parameter_averaging_over_uneven_shards_by_hand(experiment):
    features = np.random.default_rng(1).normal(size=(7, 4, 3)).astype("float32")
    experiment.write("train", [{"data": x, "classes": np.int32(x.argmax(1))} for x in features])
    horovod = "use_horovod = horovod_scale_lr = True; horovod_reduce_type = 'param'; horovod_param_sync_step = 3\n"
    outcomes = in_workers(
        2, horovod + "batch_size = 4; tf_distribute = {'data': 'sequences'}; save_epoch1_initial_model = True"
    )
    assert [each.status for each in outcomes] == [0, 0], outcomes
    assert "train: 7 sequences in 7 batches" in outcomes[0].out

    def descend(params, sequences):
        for x in np.pad(sequences, [(0, 0), (0, 0), (0, 1)], constant_values=1):
            exp = np.exp(x @ params)
            params = params - 0.1 * x.T @ (exp / exp.sum(1, keepdims=True) - np.eye(4)[x[:, :3].argmax(1)])
        return params

    before, after = (
        np.vstack([w["output/W"], w["output/b"]]) for w in map(experiment.weights, ("model.000", "model.001"))
    )
    middle = (descend(before, features[:3]) + descend(before, features[4:])) / 2
    np.testing.assert_allclose(after, (descend(middle, features[3:4]) + middle) / 2, atol=1e-5)


@pytest.mark.parametrize(("action", "status"), [("1 / 0", 2), ("os.kill(os.getpid(), signal.SIGKILL)", -9)])
def test_a_worker_that_raises_or_is_killed_ends_all_and_is_named(experiment, action, status):
    chief, other = in_workers(2, "batch_size = 5\n" + AFTER_STEP % (1, action))
    assert (chief.status, other.status) == (2, status), (chief, other)
    assert "worker 1 (127.0.0.1:" in chief.err
    assert status < 0 or "ZeroDivisionError" in other.err
    assert not list(Path().glob("model.*"))


def test_a_worker_that_never_starts_is_named(experiment):
    (chief,) = in_workers(1, "tf_distribute = {'join_timeout': 1}", absent=1)
    assert (chief.status, "worker 1 (127.0.0.1:" in chief.err, "did not start" in chief.err) == (2, True, True)


def test_workers_with_different_orders_would_lose_data(experiment):
    outcomes = in_workers(2, "batching = 'random'; dataset_random_seed_offset = rank; batch_size = 12")
    assert [(each.status, "same data in the same order" in each.err) for each in outcomes] == [(2, True)] * 2, outcomes


def test_all_workers_start_from_the_chiefs_parameters(experiment):
    config = "import numpy; network['output']['forward_weights_init'] = numpy.arange(12.0).reshape(3, 4) / (9 + rank)\n"
    outcomes = in_workers(2, config + "max_seqs = 2")
    assert [each.status for each in outcomes] == [0, 0], outcomes
    experiment.run("rank = 0\n" + config + "max_seqs = 4; model = 'one/model'; learning_rate_file = None")
    np.testing.assert_allclose(*(experiment.weights(m)["output/W"] for m in ("model.001", "one/model.001")), atol=1e-6)


def test_workers_whose_parameters_drift_apart_save_nothing(experiment):
    outcomes = in_workers(2, "batch_size = 12; gradient_clip = 0.01 * rank")
    assert [(each.status, "differs between worker 0" in each.err) for each in outcomes] == [(2, True)] * 2, outcomes
    assert not list(Path().glob("model.*"))


def test_shards_of_different_orders_would_lose_data(experiment):
    strategy = Strategy()
    strategy.num_workers, strategy.data_split, strategy.exchange = 2, "sequences", lambda seed: [seed, seed + 1]
    source = train_source(Config({"train": {"class": "HDFDataset", "files": ["train.hdf"]}}), strategy)
    with pytest.raises(UserError, match="seed of the dataset 'train' is 0 for worker 0, but 1 for worker 1"):
        BatchSharding(source, {}, source.options, strategy, 0)


def test_a_horovod_config_runs_alone(experiment):
    assert "nothing is distributed" in experiment.run("use_horovod = True; horovod_dataset_distribution = 'shard'").out


def test_other_tasks_refuse_many_workers(experiment, monkeypatch):
    workers = {"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(workers))
    assert "runs in one process" in experiment.error("task = 'search'")


def test_horovods_keys():
    keys = {"horovod_dataset_distribution": "random_seed_offset", "horovod_reduce_type": "param"}
    options = Options.from_config(Config({"use_horovod": True, "horovod_param_sync_time_diff": 100, **keys}))
    assert options == Options(devices=1, data="seeds", average_seconds=100)
    assert Options.from_config(Config(keys)) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tf_distribute": {"device": 2}}, "Did you mean 'devices'"),
        ({"tf_distribute": {"devices": 1.5}}, "whole number"),
        ({"tf_distribute": {"data": "batch"}}, "Did you mean 'batches'"),
        ({"tf_distribute": {"trusted_network": "False"}}, "True or False"),
        ({"use_horovod": True, "horovod_reduce_type": "params"}, "horovod_reduce_type"),
    ],
)
def test_bad_options_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        Options.from_config(Config(settings))


def test_the_workers_of_a_slurm_step():
    slurm = {
        "SLURM_JOB_ID": "5001",
        "SLURM_STEP_NUM_TASKS": "6",
        "SLURM_STEP_NODELIST": "127.0.0.[9-10,12],localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2(x2),1,1",
        "SLURM_NODEID": "1",
        "SLURM_LOCALID": "1",
    }
    cluster = find_cluster(slurm, is_wanted=True)
    first_four = [f"127.0.0.{host}:{port}" for host in (9, 10) for port in (12016, 12017)]
    assert cluster.addresses == [*first_four, "127.0.0.12:12016", "localhost:12016"]
    assert (cluster.rank, cluster.neighbours) == (3, [2, 3])
    assert find_cluster(slurm, is_wanted=False) is None
    assert find_cluster(slurm | {"SLURM_NODEID": "0"}, is_wanted=True).identity == cluster.identity
    assert find_cluster(slurm | {"SLURM_STEP_ID": "1"}, is_wanted=True).identity != cluster.identity


def test_two_jobs_of_mpirun_on_one_machine_do_not_mix():
    sizes = {f"OMPI_COMM_WORLD_{name}": value for name, value in [("SIZE", "2"), ("LOCAL_SIZE", "2"), ("RANK", "0")]}
    one, two = (find_cluster(sizes | {"PMIX_NAMESPACE": job}, is_wanted=True) for job in "12")
    assert (one.addresses == two.addresses, one.identity == two.identity) == (True, False)


@pytest.mark.parametrize(
    "names", [("HOROVOD_SIZE", "HOROVOD_RANK", "HOROVOD_LOCAL_SIZE"), ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS")]
)
def test_horovodrun_and_mpiexec_name_the_workers(names):
    given = dict(zip(names, "323", strict=True)) | {"SLURM_STEP_NUM_TASKS": "2"}  # Slurm has started the launcher.
    cluster = find_cluster(given, is_wanted=True)
    assert (cluster.rank, cluster.neighbours) == (2, [0, 1, 2])
    assert find_cluster(given, is_wanted=False) is None
    with pytest.raises(UserError, match="does not name the other machines"):
        find_cluster(given | {names[2]: "1"}, is_wanted=True)


def test_the_chief_of_tf_config_comes_first():
    given = {"cluster": {"worker": ["127.0.0.1:2"], "chief": ["[::1]:1"]}, "task": {"type": "worker", "index": 0}}
    cluster = find_cluster({"TF_CONFIG": json.dumps(given)}, is_wanted=False)
    assert (cluster.addresses, cluster.rank) == (["[::1]:1", "127.0.0.1:2"], 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot tell the workers"),
        ('{"cluster": {"worker": ["127.0.0.1:1"]}}', "lacks 'task'"),
        ('{"cluster": {"ps": ["127.0.0.1:1"]}, "task": {"type": "ps", "index": 0}}', "'ps' are not supported"),
        ('{"cluster": {"worker": ["127.0.0.1"]}, "task": {"type": "worker", "index": 0}}', "host:port"),
        ('{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 1}}', "no worker 1"),
    ],
)
def test_a_bad_tf_config_is_named(text, message):
    with pytest.raises(UserError, match=message):
        find_cluster({"TF_CONFIG": text}, is_wanted=False)
