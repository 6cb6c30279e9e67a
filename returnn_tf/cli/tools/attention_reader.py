"""Run a decoder on a dataset, for get-attention-weights.py."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import tree

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.datasets import BatchOptions, Dataset
from returnn_tf.datasets.batching.feed import Batch, Feed
from returnn_tf.datasets.core.from_config import config_dataset
from returnn_tf.datasets.files.lists import examples
from returnn_tf.datasets.sampling.epoch_filter import EpochWiseFilter
from returnn_tf.engine.devices import select_device
from returnn_tf.engine.inference import BatchOutput
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.outputs import batch_major
from returnn_tf.engine.preflight import check_supported
from returnn_tf.engine.vocabularies import target_of, vocabulary_of
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import Mode, Network
from returnn_tf.tensor import RunContext, batch_dim, lengths_key, ops

__all__ = ["Attended", "AttentionReader"]


@dataclasses.dataclass(frozen=True)
class Attended:
    """One sequence without padding. `weights` has each layer's [decoder steps, encoder frames, ...]."""

    index: int
    tag: str
    inputs: dict[str, np.ndarray]
    output: np.ndarray
    weights: dict[str, np.ndarray]


class AttentionReader:
    """`flags` are those of the tool."""

    def __init__(self, config: Config, flags: argparse.Namespace) -> None:
        check_supported(config, "forward")
        select_device(config)
        self._flags, self._dataset = flags, _dataset(config, flags)
        self.model = model = ModelRuntime.trained(config)
        if flags.dropout is not None:
            _set_dropout(model.stage.layers, flags.dropout)
        self._layers = {name: f"{flags.rec_layer}/{name}" for name in flags.layers or ["att_weights"]}
        mode = Mode(losses=not flags.do_search, search=flags.do_search)  # With losses, a loop runs along its target.
        graph = model.resolve(mode, [flags.rec_layer, *self._layers.values()])
        for node in filter(beam_size_of, graph.nodes):
            node.options["beam_size"] = flags.beam_size or node.options["beam_size"]
        extern_data, target = model.extern_data, target_of(graph, flags.rec_layer)
        self.vocabulary = vocabulary_of(target, extern_data, self._dataset)
        self._keys = {"data": extern_data.default_input, "classes": target}
        more_keys = [key for key in self._keys.values() if key in extern_data and key in self._dataset.get_data_keys()]
        train = flags.train_flag or bool(flags.dropout)
        self._step = model.compile(graph, self._fetch, train=train, more_keys=[*more_keys, "seq_idx"])
        model.sample_rates.impose(self._dataset)

    def _fetch(self, run: RunContext, network: Network) -> dict[str, Any]:
        run.updates.clear()
        layers = [self._flags.rec_layer, *self._layers.values()]
        scores = network.scores(self._flags.rec_layer)
        rows = [batch_dim, *(scores.dims_without(batch_dim) if scores else [])]
        padded = {layer: batch_major(run, ops.ensure_dims(network[layer], *rows), layer) for layer in layers}
        return {layer: BatchOutput(*padded[layer], scores.raw_as(rows) if scores else ()) for layer in layers}

    def batches(self) -> Iterator[list[Attended]]:
        flags, left = self._flags, self._flags.num_seqs if self._flags.num_seqs >= 0 else None
        self._dataset.use_keys(self._step.templates)
        self._dataset.init_seq_order(1, seq_list=flags.seq_list)
        options = BatchOptions(flags.batch_size, self.model.config.settings.max_seqs, min_seq_length=flags.min_seq_len)
        feed = Feed(self._dataset, self._step.templates, options)
        with closing(iter(feed)) as batches:
            for batch in batches:
                if left == 0:
                    return
                arrays = tree.map_structure(np.asarray, (batch.tensors, self._fetched(batch)))
                rows = [self._row(row, tag, *arrays) for row, tag in enumerate(batch.tags[:left])]
                left = left and left - len(rows)
                yield rows
        log.info("%s", feed.stats)

    def _fetched(self, batch: Batch) -> dict[str, Any]:
        with located(f"the batch of {examples(batch.tags)}"):
            return self.model.run(self._step, batch.tensors)[1]

    def _row(self, row: int, tag: str, batch: dict[str, np.ndarray], fetched: dict[str, Any]) -> Attended:
        inputs = {
            name: batch[key][row, : batch[lengths_key(key)][row]] if lengths_key(key) in batch else batch[key][row]
            for name, key in self._keys.items()
            if key in batch
        }
        weights = {name: fetched[layer].best(row) for name, layer in self._layers.items()}
        for name, array in weights.items():
            if array.ndim < 2:
                raise UserError("it has one number a step, and so no weights.", where=f"layer {self._layers[name]!r}")
        return Attended(int(batch["seq_idx"][row]), tag, inputs, fetched[self._flags.rec_layer].best(row), weights)


def _dataset(config: Config, flags: argparse.Namespace) -> Dataset:
    dataset = config_dataset(config, "--data", flags.data)
    dataset.chunking = None
    dataset.partition_epoch = flags.reset_partition_epoch or dataset.partition_epoch
    dataset.seq_ordering = flags.reset_seq_ordering or dataset.seq_ordering
    if hasattr(dataset, "epoch_wise_filter"):
        more_options = getattr(dataset, "more_filter_options", ())
        dataset.epoch_wise_filter = EpochWiseFilter(flags.reset_epoch_wise_filter, more_options=more_options)
    elif flags.reset_epoch_wise_filter:
        raise UserError(f"a {type(dataset).__name__} has no such filter.", where="--reset_epoch_wise_filter")
    return dataset


def _set_dropout(options: Any, rate: float) -> None:
    for key, value in options.items() if isinstance(options, dict) else ():
        if key in ("dropout", "rec_weight_dropout") and not isinstance(value, dict):
            options[key] = rate
        _set_dropout(value, rate)
