"""Which sequences of a corpus an epoch has on one worker, and in which order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.ragged import joined
from returnn_tf.datasets.sampling.orderings import Ordering
from returnn_tf.datasets.sampling.selection import TagSelection

__all__ = ["Sampler"]


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """A dataset's options for ordering, partitioning, filtering and sharding, and the epochs that follow from them.

    A pass over the corpus is put in order, and cut into a part for each of its `partition_epoch` epochs and each shard.
    """

    seq_ordering: str | Callable[..., str]
    partition_epoch: int
    repeat_epoch: int
    fixed_random_seed: int | None
    random_seed_offset: int
    num_shards: int
    shard_index: int
    selection: TagSelection

    def seed(self, epoch: int | None, passes_per_seed: int = 1) -> int:
        """All parts of one pass over the corpus share a seed, so that together they hold each sequence once."""
        if self.fixed_random_seed is not None:
            return self.fixed_random_seed
        return ((epoch or 1) - 1) // (self.partition_epoch * passes_per_seed) + 1 + self.random_seed_offset

    def order(self, epoch: int, num_seqs: int, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        """The corpus indices of an epoch. `get_lengths` is called only if the ordering sorts."""
        ordering = Ordering.parse(self.seq_ordering(epoch=epoch) if callable(self.seq_ordering) else self.seq_ordering)
        if self.selection.lengths_file:
            get_lengths = self.selection.lengths
        whole_pass = ordering.arrange(num_seqs, get_lengths, self.seed(epoch, ordering.epochs_per_seed))
        parts = np.array_split(self.selection.without_repeats(whole_pass), self.partition_epoch * self.num_shards)
        part = parts[(epoch - 1) % self.partition_epoch * self.num_shards + self.shard_index]
        # A part is copied, so that it does not keep the whole order in memory.
        part = self.selection.filtered(part.copy() if len(parts) > 1 else part)
        return joined([part] * self.repeat_epoch)

    def shard_of_fixed_order(self, order: np.ndarray) -> np.ndarray:
        """This worker's corpus indices, for a dataset whose own options fix the `order` of an epoch."""
        if self.partition_epoch > 1 or self.repeat_epoch > 1:
            raise UserError("its order is fixed, so 'partition_epoch' and 'repeat_epoch' cannot apply.")
        return self.selection.filtered(np.array_split(order, self.num_shards)[self.shard_index])
