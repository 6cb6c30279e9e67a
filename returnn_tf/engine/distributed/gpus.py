"""Which GPUs a worker takes, and whether NCCL carries their sums."""

from __future__ import annotations

import os
import socket

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.engine.devices import card_of
from returnn_tf.engine.distributed.cluster import Cluster
from returnn_tf.engine.distributed.options import Options
from returnn_tf.engine.strategy import Strategy

__all__ = ["hold_nccl_to_loopback", "own_gpus", "require_own_cards", "uses_nccl"]

_WHERE = "config key 'tf_distribute'"
_FEWER_WORKERS = "Start at most one worker for each GPU, or set device = 'cpu'."


def own_gpus(
    gpus: list[tf.config.PhysicalDevice], cluster: Cluster, *, is_chosen: bool
) -> list[tf.config.PhysicalDevice]:
    """This worker's share of the `gpus` that it sees. `is_chosen`: the config has named its card."""
    neighbours = cluster.neighbours
    if not gpus or is_chosen or "SLURM_GPUS_PER_TASK" in os.environ:
        return gpus
    if len(gpus) >= len(neighbours):
        return gpus[neighbours.index(cluster.rank) :: len(neighbours)][: len(gpus) // len(neighbours)]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise UserError(f"this machine has {len(neighbours)} workers, but only {len(gpus)} GPUs.", _FEWER_WORKERS)
    return gpus  # Each worker may have been given others. `require_own_cards` finds out.


def require_own_cards(strategy: Strategy) -> None:
    """Refuse workers that share a card, and a mix of workers with and without one."""
    own = list(map(_identity, tf.config.get_visible_devices("GPU")))
    owners: dict[str, int] = {}
    for rank, identities in enumerate(everyone := strategy.exchange(own)):
        if bool(identities) != bool(everyone[0]):
            having, lacking = (rank, 0) if identities else (0, rank)
            hint = f"The log of worker {lacking} says why. To do without GPUs, set device = 'cpu'."
            raise UserError(f"worker {having} has a GPU, but worker {lacking} has none.", hint)
        for identity in identities:
            if (first := owners.setdefault(identity, rank)) != rank:
                raise UserError(f"worker {first} and worker {rank} have the same GPU.", _FEWER_WORKERS)


def uses_nccl(options: Options, *, is_one_machine: bool) -> bool:
    """NCCL opens ports of its own, which neither the Unix sockets nor the tunnel cover. So it takes the user's word."""
    if options.nccl is None:
        return bool(options.trusted_network) and not is_one_machine
    if options.nccl and not (is_one_machine or options.trusted_network):
        message = "between machines, NCCL talks without authentication."
        raise UserError(message, "If only trusted people can reach them, set 'trusted_network' too.", _WHERE)
    return bool(options.nccl)


def hold_nccl_to_loopback() -> None:
    """Even within one process it listens on the network, unless it is told otherwise."""
    os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_RAS_ENABLE="0", NCCL_IB_DISABLE="1")


def _identity(gpu: tf.config.PhysicalDevice) -> str:
    if card := card_of(gpu):
        return card.uuid
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {gpu.name}"
