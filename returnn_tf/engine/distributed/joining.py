"""Make the strategy that the config and the environment ask for."""

from __future__ import annotations

import faulthandler
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log, log_as_worker
from returnn_tf.base.stopping import RunAgain
from returnn_tf.engine.devices import names_a_card
from returnn_tf.engine.distributed.cluster import Cluster, find_cluster
from returnn_tf.engine.distributed.gpus import hold_nccl_to_loopback, own_gpus, require_own_cards, uses_nccl
from returnn_tf.engine.distributed.options import Options
from returnn_tf.engine.distributed.peers import Peers
from returnn_tf.engine.distributed.strategies import Devices, Workers
from returnn_tf.engine.distributed.transport import is_one_machine, open_transport
from returnn_tf.engine.strategy import ONE_DEVICE, Strategy

__all__ = ["joined_strategy", "require_one_worker"]

_WHERE = "config key 'tf_distribute'"


@contextmanager
def joined_strategy(config: Config) -> Iterator[Strategy]:
    options, cluster = _wishes(config)
    if cluster:
        if cluster.rank:
            log_as_worker(cluster.rank)
        with located(f"worker {cluster.rank}"), _workers(config, cluster, options or Options()) as strategy:
            yield strategy
    else:
        yield _local_strategy(config, options) if options else ONE_DEVICE


def require_one_worker(config: Config, task: str) -> None:
    if cluster := _wishes(config)[1]:
        raise UserError(f"the task {task!r} runs in one process, but there are {len(cluster.addresses)} workers.")


def _wishes(config: Config) -> tuple[Options | None, Cluster | None]:
    options = Options.from_config(config)
    return options, find_cluster(os.environ, is_wanted=bool(options), port=options.port if options else 0)


def _local_strategy(config: Config, options: Options) -> Strategy:
    gpus = _take_gpus(tf.config.get_visible_devices("GPU"), options)
    if (count := gpus or options.devices) <= 1 or (gpus and names_a_card(config)):
        log.info("there is one worker with one device, so nothing is distributed.")
        return ONE_DEVICE
    if not gpus:
        with _before_any_op():
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = [f"{'GPU' if gpus else 'CPU'}:{index}" for index in range(count)]
    log.info("working on %s.", ", ".join(devices))
    if gpus:
        hold_nccl_to_loopback()
    # Left to itself, MirroredStrategy takes NCCL.
    sums = None if gpus and options.nccl in (None, True) else tf.distribute.ReductionToOneDevice()
    return Devices(tf.distribute.MirroredStrategy(devices, sums), options)


@contextmanager
def _workers(config: Config, cluster: Cluster, options: Options) -> Iterator[Strategy]:
    log.info("waiting for all %d workers: %s.", len(cluster.addresses), ", ".join(cluster.addresses))
    gpus = own_gpus(tf.config.get_visible_devices("GPU"), cluster, is_chosen=names_a_card(config))
    if not (num_gpus := _take_gpus(gpus, options)) and options.devices > 1:
        raise UserError("without a GPU, a worker has one device.", "Remove 'devices'.", _WHERE)
    nccl = bool(num_gpus) and _set_up_nccl(cluster, options)
    with open_transport(cluster, _key_folder(config, options), is_network_trusted=options.trusted_network) as transport:
        peers = Peers(cluster, transport, options.timeout)
        peers.await_all(options.join_timeout)
        with transport.starting_server() as addresses:
            tf_strategy = _connect(addresses, cluster.rank, num_gpus, options.join_timeout, nccl=nccl)
    with peers.watched():
        strategy = Workers(tf_strategy, options, cluster.rank, len(cluster.addresses))
        require_own_cards(strategy)
        strategy.require_same(nccl, "the use of NCCL", "Set 'nccl' in tf_distribute.")
        strategy.require_same(len(strategy.devices), "the number of devices", "Set 'devices' in tf_distribute.")
        # Each replica draws its own dropout anyway. Gradient noise must be the same for all, or they drift apart.
        if (seed := strategy.exchange(own_seed := config.settings.random_seed)[0]) != own_seed:
            log.info("taking the chief's random_seed, %d.", seed)
            config.set("random_seed", seed)
        try:
            yield strategy
        except RunAgain:
            _take_leave(strategy)
            raise
        _take_leave(strategy)


def _set_up_nccl(cluster: Cluster, options: Options) -> bool:
    """Whether NCCL sums the gradients of the workers' GPUs."""
    is_local = is_one_machine(cluster)
    if not uses_nccl(options, is_one_machine=is_local):
        if options.nccl is None:
            key = "nccl" if is_local else "trusted_network"
            log.info("gradients go through the host. NCCL is faster, but opens ports: see %r in tf_distribute.", key)
        return False
    if is_local:
        hold_nccl_to_loopback()
    log.info("NCCL sums the gradients.")
    return True


def _take_leave(strategy: Strategy) -> None:
    """Nobody leaves before the chief has saved, which would look like a failure."""
    strategy.exchange(None)
    # A worker that ends at once can cut off its last message. So that is one which nobody needs.
    with suppress(tf.errors.OpError):
        strategy.exchange(None)


def _key_folder(config: Config, options: Options) -> Path:
    """A folder that all workers see. A model that is only evaluated may be in one that they cannot write to."""
    if options.key_folder:
        return Path(options.key_folder)
    folders = [Path(prefix).parent for key in ("model", "load") if (prefix := config.settings[key])]
    return next((folder for folder in folders if os.access(folder, os.W_OK) or not folder.exists()), Path())


def _connect(addresses: list[str], rank: int, num_gpus: int, seconds: float, *, nccl: bool) -> tf.distribute.Strategy:
    kinds = tf.distribute.experimental.CommunicationImplementation
    sums = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if nccl else kinds.RING)
    spec = tf.train.ClusterSpec({"worker": addresses})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="worker", task_id=rank, num_accelerators={"GPU": num_gpus}
    )
    # TensorFlow holds Python's lock while it connects, so no thread of ours could end a wait for a lost worker.
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        with _before_any_op():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, sums)
    except tf.errors.OpError as error:
        raise UserError(f"cannot connect to the other workers: {error.message.splitlines()[0]}") from error
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # TensorFlow has put its own in between.


def _take_gpus(gpus: list[tf.config.PhysicalDevice], options: Options) -> int:
    """Hide the GPUs that this process does not use, and return the number of the others."""
    if gpus and options.devices > len(gpus):
        raise UserError(f"'devices' is {options.devices}, but this worker has {len(gpus)} GPUs.", where=_WHERE)
    if (taken := gpus[: options.devices or None]) != tf.config.get_visible_devices("GPU"):
        with _before_any_op():
            tf.config.set_visible_devices(taken, "GPU")
    return len(taken)


@contextmanager
def _before_any_op() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        hint = "The config must run no TensorFlow op while it loads: move such code into a function."
        raise UserError(f"cannot set up the devices: {error}.", hint, _WHERE) from error
