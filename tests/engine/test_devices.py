"""Choosing a device, explaining its absence, and sharing cards out. NVIDIA's driver is a stand-in here."""

import subprocess
import threading
from types import SimpleNamespace

import pytest
import tensorflow as tf

from returnn_tf.base import Config, UserError, cards
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.engine import devices
from returnn_tf.engine.device_prefetch import copied_ahead
from returnn_tf.engine.distributed.cluster import Cluster
from returnn_tf.engine.distributed.gpus import own_gpus, require_own_cards, uses_nccl
from returnn_tf.engine.distributed.options import Options
from returnn_tf.engine.reporting.scores import Scores

GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(4)]
CARD = cards.Card("Test A1", "01", 2**34)
DRIVER = r"""
#include <cstdio>
#include <cstdlib>
extern "C" {
int cuInit(unsigned) { return atoi(getenv("STATUS")); }
int cuDriverGetVersion(int* version) { return *version = 12040, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_UNKNOWN", 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "card %d", device), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = 80ul << 30, 0; }
int cuDeviceGetUuid(char* uuid, int device) { return uuid[15] = device + 1, 0; }
}
"""


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("SLURM_GPUS_PER_TASK", raising=False)
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("this machine has a GPU")


@pytest.fixture
def visible(monkeypatch):
    """TensorFlow's list of visible GPUs, out of four."""
    shown = list(GPUS)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: GPUS)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: list(shown))
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpus, kind: shown.__setitem__(slice(None), gpus))
    return shown


def test_the_driver_is_asked_through_its_c_interface(tmp_path, monkeypatch):
    library = tmp_path / "driver.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=DRIVER, text=True, check=True)
    monkeypatch.setattr(cards, "_LIBRARY", str(library))
    answers = {}
    for status in 0, 100, 999:
        monkeypatch.setenv("STATUS", str(status))
        answers[status] = cards.driver.__wrapped__()
    assert answers[0].cards == tuple(cards.Card(f"card {n}", f"{n + 1:032}", 80 * 2**30) for n in range(2))
    assert answers[100] == ("12.4", (), None)
    assert answers[999] == ("12.4", (), "CUDA_ERROR_UNKNOWN")


@pytest.mark.parametrize(
    ("device", "driver", "words"),
    [
        ("default", cards.Driver("12.4"), None),
        ("cpu", cards.Driver("12.4", (CARD,)), None),
        ("gpu", cards.Driver(), "device = 'gpu', but running on the CPU: NVIDIA's driver was not found"),
        ("cuda:1", cards.Driver("12.4"), "driver finds no card"),
        ("default", cards.Driver("12.4", error="CUDA_ERROR_UNKNOWN"), "does not start (CUDA_ERROR_UNKNOWN)"),
        ("default", cards.Driver("12.4", (CARD,)), "Test A1 is there, but"),
    ],
)
def test_a_run_names_its_device_and_explains_a_fallback(experiment, monkeypatch, device, driver, words):
    monkeypatch.setattr(cards, "driver", lambda: driver)
    _, out, err = experiment.attempt(f"device = {device!r}; task = 'eval'")
    assert "running on the CPU, with" in out
    assert words in err if words else "running on the CPU" not in err


def test_missing_libraries_are_named_with_the_remedy(monkeypatch):
    required = ["numpy>=1", 'nvidia-absent-cu12<13,>=12; extra == "and-cuda"', 'pytest; extra == "and-cuda"']
    monkeypatch.setattr(cards, "driver", lambda: cards.Driver("12.4", (CARD,)))
    monkeypatch.setattr(devices.importlib.metadata, "requires", lambda name: required)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    assert "lacks nvidia-absent-cu12. Install the extra 'gpu'" in devices.why_no_gpu().explanation


def test_a_number_means_that_card(visible):
    config = Config({"device": "cuda:2"})
    assert devices.gpu_in_use(config) == "GPU:2"
    devices.select_device(config)
    assert (visible, devices.gpu_in_use(config)) == ([GPUS[2]], "GPU:0")
    for device, message in {"cuda:4": "there is no GPU 4", "cuda:one": "expected 'cpu'"}.items():
        with pytest.raises(UserError, match=message):
            devices.select_device(Config({"device": device}))


def test_check_and_exports_compare_without_tf32(experiment, monkeypatch):
    from returnn_tf.check import suite
    from returnn_tf.export import exporter

    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    monkeypatch.setattr(suite, "_Suite", lambda *_: SimpleNamespace(run=lambda export: seen.append(is_on())))
    suite.check_config(Config())
    monkeypatch.setattr(exporter, "verify", lambda draft: 0.0)
    exporter.run_export(SimpleNamespace(reserve=threading.Lock, write=lambda _: seen.append(is_on()), publish=id))
    assert (seen, is_on()) == ([False, False], True)


def test_workers_share_out_the_cards_of_their_machine_or_refuse():
    addresses = ["a:1", "b:1", "b:2"]
    shares = [own_gpus(GPUS, Cluster(addresses, rank), is_chosen=False) for rank in range(3)]
    assert shares == [GPUS, GPUS[::2], GPUS[1::2]]
    assert own_gpus(GPUS[:1], Cluster(addresses, 2), is_chosen=True) == GPUS[:1]
    with pytest.raises(UserError, match="2 workers, but only 1 GPUs"):
        own_gpus(GPUS[:1], Cluster(addresses, 2), is_chosen=False)


def test_workers_compare_their_cards(visible, monkeypatch):
    del visible[1:]
    monkeypatch.setattr(cards, "driver", lambda: cards.Driver("12.4", (CARD,)))

    def meet(*others):
        require_own_cards(SimpleNamespace(exchange=lambda own: [own, *others]))

    meet(["02"])
    with pytest.raises(UserError, match="worker 0 and worker 2 have the same GPU"):
        meet(["02"], ["01"])
    with pytest.raises(UserError, match="worker 0 has a GPU, but worker 1 has none"):
        meet([])


def test_nccl_opens_no_port_unless_the_config_allows_it():
    def choices(**options):
        return [uses_nccl(Options(**options), is_one_machine=is_one) for is_one in (True, False)]

    assert choices() == choices(trusted_network=True, nccl=False) == [False, False]
    assert choices(trusted_network=True) == [False, True]
    assert choices(trusted_network=True, nccl=True) == [True, True]
    assert uses_nccl(Options(nccl=True), is_one_machine=True)
    with pytest.raises(UserError, match="set 'trusted_network' too"):
        uses_nccl(Options(nccl=True), is_one_machine=False)


def test_the_next_batch_is_fetched_during_a_step_and_its_error_waits():
    has_failed = threading.Event()

    def batches():
        yield [Batch({"data": tf.ones([1])}, ["first"], None, None)]
        has_failed.set()
        raise UserError("broken")

    ahead = copied_ahead(batches().__next__, ["CPU:0"])
    assert next(ahead)[0].tags == ["first"]
    assert has_failed.wait(60)
    with pytest.raises(UserError, match="broken"):
        next(ahead)


def test_scores_are_read_only_when_somebody_asks():
    reads = []
    two = SimpleNamespace(numpy=lambda: reads.append(1) or 2.0)
    scores = Scores()
    for _ in range(3):
        scores.add({("score", "ce"): two})
    assert not reads
    assert scores.entries == [("score", "ce", 6.0)]
    for _ in range(1000):
        scores.add({("score", "ce"): two})
    assert len(reads) > 900  # They do not pile up.
