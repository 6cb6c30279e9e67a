"""The datasets that a config names, and how each task batches them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from returnn_tf.base import Config, Settings, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.log import log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets import BatchOptions, Dataset
from returnn_tf.datasets.batching.checksum import EpochChecksum
from returnn_tf.datasets.batching.options import Buckets
from returnn_tf.datasets.core.from_config import STANDARD_NAMES, config_dataset
from returnn_tf.engine.strategy import ONE_DEVICE, Strategy

__all__ = ["Source", "eval_sources", "inference_source", "sample_dataset", "sort_by_length", "train_source"]

_SEED_STRIDE = 16127  # upstream's
_LENGTH_LIMITS, _CHUNKING = ["max_seq_length", "min_seq_length"], ["chunking", "min_chunk_size"]
_TORCH_PIPELINE = "returnn.torch.data.pipeline."
_PROGRESS_KEYS = "complete_frac", "seq_idx"
_DEV_LIMITS = {"dev": ["max_seq_length"]}


@dataclasses.dataclass(frozen=True)
class Source:
    """A dataset under the name that the config gives it, with its batch options.

    `split` says how workers share it: they take turns with its "batches", or it holds this worker's "sequences"
    alone, or each goes through all of it with other "seeds". A `checksum` follows this worker's batches.
    """

    name: str
    dataset: Dataset
    options: BatchOptions
    split: str = "batches"
    checksum: EpochChecksum | None = None
    prefetch: bool = True


def train_source(config: Config, strategy: Strategy = ONE_DEVICE) -> Source:
    options = _batch_options(config, *_LENGTH_LIMITS, *_CHUNKING, "round_num_seqs", is_training=True)
    options = dataclasses.replace(options, shuffle_buffer=_shuffle_buffer(config.settings))
    if strategy.num_workers == 1:
        return Source("train", _standard_dataset(config, "train"), options)
    if strategy.data_split == "seeds":
        return Source("train", _with_own_seed(config, strategy.rank), options, "seeds")
    dataset = _unsharded(_standard_dataset(config, "train"), strategy)
    if strategy.data_split == "batches" and not getattr(dataset, "distrib_shard_files", False):
        return Source("train", dataset, options)
    if not dataset.supports_sharding():
        message = f"{type(dataset).__name__} cannot share out its sequences."
        raise UserError(message, "Use 'data': 'batches' in tf_distribute.", "dataset 'train'")
    dataset.set_sharding(num_shards=strategy.num_workers, shard_index=strategy.rank)
    return Source("train", dataset, options, "sequences")


def eval_sources(config: Config, strategy: Strategy = ONE_DEVICE) -> list[Source]:
    """`dev`, `eval` and the `eval_datasets`. As upstream, the `backend` says which limits hold for them."""
    names = [name for name in ("dev", "eval") if config.settings[name] and config.settings.need_data]
    datasets = {name: _standard_dataset(config, name) for name in names}
    others = config.settings.eval_datasets or {}
    if not isinstance(others, Mapping):
        raise UserError(f"expected a dict of name to dataset, got {others!r:.60}.", where="config key 'eval_datasets'")
    datasets |= {name: config_dataset(config, name, spec) for name, spec in others.items()}
    limits = {"torch": [*_LENGTH_LIMITS, *_CHUNKING], "tensorflow": _LENGTH_LIMITS}.get(config.settings.backend, [])
    return [
        Source(name, _unsharded(dataset, strategy), _batch_options(config, *(limits or _DEV_LIMITS.get(name, []))))
        for name, dataset in datasets.items()
    ]


def inference_source(config: Config, key: str, batch_size: Any = None) -> Source:
    """The dataset that `key` gives or names (by default `eval`), set to yield each sequence once and whole."""
    spec = config.settings[key] or "eval"
    if spec in STANDARD_NAMES:
        with located(f"config key {key!r}"):
            name, dataset = spec, _standard_dataset(config, spec)
    else:
        name, dataset = key, config_dataset(config, key)
    if dataset.partition_epoch > 1:
        log.info("taking all of the dataset %r, whatever its partition_epoch.", name)
    dataset.use_whole_corpus()
    dataset.chunking = None
    options = _batch_options(config)
    if options.buckets:  # They would drop long sequences, and put the results out of order.
        options = options.buckets.as_limits()
    return Source(name, dataset, dataclasses.replace(options, batch_size=batch_size or options.batch_size))


def sort_by_length(dataset: Dataset) -> None:
    """Sorted batches have little padding, but only corpus indices can bring the results back into order."""
    dataset.seq_ordering = "sorted_reverse" if dataset.have_corpus_seq_idx() else "default"


def sample_dataset(config: Config, *, is_needed: bool = False) -> Dataset | None:
    """The first dataset that the config defines, for its vocabularies and options. A machine may lack its files."""
    key = next((key for key in ("dev", "eval", "forward_data", "search_data", "train") if config.settings[key]), None)
    if not key or not config.settings.need_data:
        return None
    try:
        dataset = config_dataset(config, key)
        dataset.init_seq_order(1)
        return dataset
    except UserError as error:
        if is_needed:
            raise
        log.warning("going on without the vocabularies and the sequences of the dataset %r: %s", key, error.message)
        return None


def _standard_dataset(config: Config, name: str) -> Dataset:
    if not config.settings.need_data:
        raise UserError(f"the task needs the dataset {name!r}, but need_data = False keeps it from being loaded.")
    return config_dataset(config, name)


def _with_own_seed(config: Config, rank: int) -> Dataset:
    offset = (config.settings.dataset_random_seed_offset or 0) + rank * _SEED_STRIDE
    with config.temporarily(dataset_random_seed_offset=offset):
        return _standard_dataset(config, "train")


def _unsharded(dataset: Dataset, strategy: Strategy) -> Dataset:
    if strategy.num_workers > 1 and dataset._num_shards > 1:
        message = "the config shards it, and the workers would shard it again and so leave data out."
        raise UserError(message, "Remove '_num_shards' and '_shard_index'.", f"dataset {dataset.name!r}")
    return dataset


def _batch_options(config: Config, *more_keys: str, is_training: bool = False) -> BatchOptions:
    options = {key: config.settings[key] for key in ("max_seqs", *more_keys)}
    with located("the config"):
        if config.settings.backend == "torch" and options.get("chunking"):
            # RETURNN's PyTorch engine applies the limits before it cuts, and has another rule for the last chunk.
            for key in filter(options.get, [*_LENGTH_LIMITS, "min_chunk_size"]):
                raise UserError(f"with backend = 'torch', 'chunking' together with {key!r} is not supported.")
        if config.settings.backend == "torch":
            return BatchOptions(**options | _torch_batching(config.settings, is_training))
        return BatchOptions(batch_size=_batch_size(config.settings, is_training), **options)


def _torch_batching(settings: Settings, is_training: bool) -> dict[str, Any]:
    """The `BatchOptions` for `torch_batching`, or else for the limits, of which training may have its own."""
    limits, suffix = ["batch_size", "packed_batch_size", "packed_batch_cost"], "_train" if is_training else "_dev"
    if not (given := settings.torch_batching):
        return {key: settings[key + suffix if key + suffix in settings else key] for key in limits}
    with located("config key 'torch_batching'"):
        if isinstance(given, functools.partial) and str(given.func).startswith(_TORCH_PIPELINE):
            given = {"class": str(given.func).removeprefix(_TORCH_PIPELINE), **given.keywords}
        if not isinstance(given, Mapping):
            hint = 'Give a dict with the "class" "BucketOrderingIterDataPipe" or "BatchingIterDataPipe".'
            raise UserError(f"{given!r:.80} works on PyTorch's data pipes, which cannot run here.", hint)
        options = {key: value for key, value in given.items() if key != "class"}
        if given.get("class") == "BucketOrderingIterDataPipe":
            return {"buckets": _buckets(options, settings.behavior_version or 0)}
        if given.get("class") != "BatchingIterDataPipe":
            raise unknown("class", str(given.get("class")), ["BucketOrderingIterDataPipe", "BatchingIterDataPipe"])
        for key in options.keys() - {*limits, "max_seqs"}:
            raise unknown("option", key, [*limits, "max_seqs"])
        return {"batch_size": 1, "max_seqs": None} | options


def _buckets(options: dict[str, Any], behavior_version: int) -> Buckets:
    keys = options.pop("monotonic_data_keys", None)
    for key in set(keys or ()) - set(_PROGRESS_KEYS):
        raise unknown("key in 'monotonic_data_keys'", key, _PROGRESS_KEYS)
    options.setdefault("monotonic", behavior_version >= 35 if keys is None else "complete_frac" in keys)
    check_options(options, keyword_options(Buckets))
    return Buckets(**options)


def _shuffle_buffer(settings: Settings) -> int:
    given = (settings.backend == "torch" and settings.online_shuffle_batches) or 1
    size = given["buffer_size"] if isinstance(given, Mapping) and given.keys() == {"buffer_size"} else given
    if not (isinstance(size, int) and size > 0):
        expected = "expected a positive number, or a dict with one as its 'buffer_size' and nothing else"
        raise UserError(f"{expected}, got {given!r:.60}.", where="config key 'online_shuffle_batches'")
    return size


def _batch_size(settings: Settings, is_training: bool) -> Any:
    if settings.backend == "tensorflow":
        return (not is_training and settings.eval_batch_size) or settings.given(Settings.batch_size) or 10000
    return settings.batch_size
