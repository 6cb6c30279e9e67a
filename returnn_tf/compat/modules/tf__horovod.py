"""`returnn.tf.horovod`, for configs that ask which worker they run in."""

from __future__ import annotations

import os

from returnn_tf.base import Config
from returnn_tf.base.config import global_config
from returnn_tf.engine.distributed.cluster import find_cluster

__all__ = ["get_ctx"]


class _Workers:
    """Those that training joins. The local ones are on this machine."""

    def __init__(self) -> None:
        self._cluster = find_cluster(os.environ, is_wanted=True)

    def rank(self) -> int:
        return self._cluster.rank if self._cluster else 0

    def size(self) -> int:
        return len(self._cluster.addresses) if self._cluster else 1

    def local_rank(self) -> int:
        return self._cluster.neighbours.index(self._cluster.rank) if self._cluster else 0

    def local_size(self) -> int:
        return len(self._cluster.neighbours) if self._cluster else 1


def get_ctx(config: Config | None = None) -> _Workers | None:
    """None unless the config sets `use_horovod`."""
    config = config or global_config()
    return _Workers() if config and config.settings.use_horovod else None
