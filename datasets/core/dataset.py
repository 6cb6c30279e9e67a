"""The base class of all datasets."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from returnn_tf.base.config import Config
from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.batching.options import BatchOptions
from returnn_tf.datasets.batching.spans import BatchSpans
from returnn_tf.datasets.batching.windows import parse_context
from returnn_tf.datasets.core.lazy import forget
from returnn_tf.datasets.core.options import refuse_if_set, takes_keyword, whole_number
from returnn_tf.datasets.core.reader import EpochReader, SequentialReader
from returnn_tf.datasets.core.sample_rates import RateChoice
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.sampling.orderings import Ordering
from returnn_tf.datasets.sampling.sampler import Sampler
from returnn_tf.datasets.sampling.selection import TagSelection
from returnn_tf.datasets.vocabulary import Vocabulary
from returnn_tf.datasets.vocabulary.text_encoder import Labeller, TextEncoder, UnknownCount

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Dataset"]

_PICKLED_ATTRIBUTES = "name", "seq_ordering", "partition_epoch", "repeat_epoch", "random_seed_offset"
"""Those that config code and tasks set after the constructor."""


class Dataset:
    """Sequences, each with a tag and one array for each data key, in an order that depends on the epoch.

    A `seq_idx` is a position in the current epoch; a corpus index is one in the whole corpus.

    A subclass sets `num_outputs`, a dict of data key to (dim, rank). It defines `get_data`, and either `num_seqs` or,
    for a stream of unknown length, `is_less_than_num_seqs`. It chooses its own order, for which it can call
    `get_seq_order_for_epoch`. `OrderedDataset` and `IndexedDataset` have ordering, filters and shards built in.

    Args:
        name: What messages call the dataset.
        seq_ordering: Such as "default", "sorted", "random" or "laplace:.1000", or a function of `epoch` that gives one.
        partition_epoch: One pass over the corpus takes this many epochs.
        repeat_epoch: One epoch takes this many passes.
        fixed_random_seed: The seed of all epochs. By default the seed is the number of the pass, from 1.
        random_seed_offset: Is added to that default.
        estimated_num_seqs: A guess at the length of a stream, for showing progress and for mixing.
        chunking: Replaces the config's `chunking` for this dataset.
        min_chunk_size: Replaces the config's `min_chunk_size`.
        window: Stack this many frames of "data" as features, in the classes that can.
        context_window: Widen each chunk or sequence by neighbouring frames: N adds N - 1. Also a dict by data key.
        chunking_variance: Not implemented.
        shuffle_frames_of_nseqs: Not implemented.
        seq_list_filter_file: A file of the tags to keep, one on each line.
        seq_order_seq_lens_file: A file with a Python dict of tag to the length to sort by.
        unique_seq_tags: Of sequences with the same tag, keep only the first of the epoch.
        max_unknown_share: Text with a greater share of words outside its vocabulary is an error.
        _num_shards: Split each epoch into this many disjoint shards.
        _shard_index: The shard to give, from 0.
        _inner_defaults: Default options for the datasets that this one wraps, at any depth.

    Example:
        >>> from returnn_tf.datasets import Dataset
        >>> class Squares(Dataset):
        ...     num_seqs = 3
        ...     def __init__(self, **options):
        ...         super().__init__(**options)
        ...         self.num_outputs = {"data": (10, 1)}
        ...     def get_data(self, seq_idx, key):
        ...         return np.array([seq_idx, seq_idx**2])
        >>> [(seq.seq_tag, seq.features["data"].tolist()) for seq in Squares().sequences()]
        [('seq-0', [0, 0]), ('seq-1', [1, 1]), ('seq-2', [2, 4])]
    """

    applies_window = False
    """Whether the class stacks the frames of "data" as the option `window` asks."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        dataset = super().__new__(cls)
        dataset._arguments = arguments, options
        return dataset

    def __init__(
        self,
        *,
        name: str | None = None,
        seq_ordering: str | Callable[..., str] = "default",
        partition_epoch: int | None = None,
        repeat_epoch: int | None = None,
        fixed_random_seed: int | None = None,
        random_seed_offset: int | None = None,
        estimated_num_seqs: int | None = None,
        chunking: Any = None,
        min_chunk_size: Any = None,
        window: int | None = 1,
        context_window: Any = None,
        chunking_variance: float = 0,
        shuffle_frames_of_nseqs: int = 0,
        seq_list_filter_file: PathLike | None = None,
        seq_order_seq_lens_file: PathLike | None = None,
        unique_seq_tags: bool = False,
        max_unknown_share: float = 0.8,
        _num_shards: int = 1,
        _shard_index: int = 0,
        _inner_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.labels: dict[str, list[str]] = {}
        self.encoders: dict[str, Any] = {}  # key: the `Vocabulary` or `ExtractAudioFeatures` that makes its values
        self.rate_choice = RateChoice()  # of the sample rate, if there is audio
        self.num_inputs = 0
        self.num_outputs: dict[str, tuple[int, int]] = {}  # key: (feature size or class count, rank)
        refuse_if_set(chunking_variance=chunking_variance, shuffle_frames_of_nseqs=shuffle_frames_of_nseqs)
        self.name = name or "dataset"
        self.seq_ordering = seq_ordering or "default"
        if not callable(self.seq_ordering):
            Ordering.parse(self.seq_ordering)
        self.partition_epoch = whole_number("partition_epoch", partition_epoch) or 1
        self.repeat_epoch = whole_number("repeat_epoch", repeat_epoch) or 1
        if self.partition_epoch > 1 and self.repeat_epoch > 1:
            raise UserError("'partition_epoch' and 'repeat_epoch' are both set.", "Keep one of them.")
        self.fixed_random_seed = whole_number("fixed_random_seed", fixed_random_seed)
        self.random_seed_offset = whole_number("random_seed_offset", random_seed_offset) or 0
        self._set_shard(_num_shards, _shard_index)
        self._inner_defaults = dict(_inner_defaults or {})
        self.selection = TagSelection(
            self.get_all_tags,
            filter_file=seq_list_filter_file,
            lengths_file=seq_order_seq_lens_file,
            unique=unique_seq_tags,
        )
        self.window = (whole_number("window", window) or 1) | 1  # An even window has no middle.
        if self.window > 1 and not self.applies_window:
            raise UserError(f"{type(self).__name__} does not support the option 'window'.", "Use a 'window' layer.")
        self.context_frames = parse_context(context_window)
        self.chunking = chunking
        self.min_chunk_size = min_chunk_size
        self.epoch: int | None = None
        self._estimated_num_seqs = estimated_num_seqs
        self._num_timesteps: Any = None
        if not isinstance(max_unknown_share, int | float) or not 0 <= max_unknown_share <= 1:
            raise UserError(f"'max_unknown_share' must be a number from 0 to 1, not {max_unknown_share!r}.")
        self._max_unknown_share = max_unknown_share
        self._text_encoders: dict[str, TextEncoder] = {}
        self._used_keys: frozenset[str] | None = None
        self._uses_whole_corpus = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the constructor's arguments and what has been set since, but no data and no open file."""
        arguments, options = self._arguments
        state = {
            "attributes": {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES},
            "shard": {"num_shards": self._num_shards, "shard_index": self._shard_index},
            "whole_corpus": self._uses_whole_corpus,
            "keys": self._used_keys,
            "rates": self.rate_choice.imposed(),
            "epoch": self.epoch,
        }
        return functools.partial(type(self), *arguments, **options), (), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """An epoch that was under way starts anew, in the order that the options give."""
        vars(self).update(state["attributes"])
        self.rate_choice.imposed = lambda: state["rates"]
        self.initialize()
        if state["shard"]["num_shards"] > 1:
            self.set_sharding(**state["shard"])
        if state["whole_corpus"]:
            self.use_whole_corpus()
        if state["keys"] is not None:
            self.use_keys(state["keys"])
        if state["epoch"] is not None:
            self.init_seq_order(epoch=state["epoch"])

    @staticmethod
    def kwargs_update_from_config(config: Config, kwargs: dict[str, Any]) -> None:
        """Fill the gaps in the options `kwargs` of a training set with what the config's top-level keys say."""
        keys = {"seq_ordering": "batching"} | {
            key: key for key in ("window", "context_window", "chunking", "min_chunk_size")
        }
        for option, key in keys.items():
            if kwargs.get(option) is None and (value := config.typed_value(key)):
                kwargs[option] = value

    # Data keys. By default every answer follows from `num_outputs`.

    def get_data_keys(self) -> list[str]:
        """The names of the arrays that each sequence has."""
        inputs = ["data"] if self.num_inputs or "data" in self.num_outputs else []
        return inputs + self.get_target_list()

    def get_target_list(self) -> list[str]:
        """The data keys other than "data"."""
        return [key for key in self.num_outputs if key != "data"]

    def get_data_dim(self, key: str) -> int:
        """The feature size, or for sparse data the number of classes."""
        return self._dim_and_rank(key)[0]

    def is_data_sparse(self, key: str) -> bool:
        """Whether `key` holds label ids, not feature vectors."""
        return self._dim_and_rank(key)[1] <= 1

    def get_data_dtype(self, key: str) -> str:
        """The dtype of `key`, such as "float32", "int32" or "string"."""
        return "int32" if self.is_data_sparse(key) else "float32"

    def get_data_shape(self, key: str) -> list[int | None]:
        """The shape of one frame of `key`, with None for a size that varies."""
        dim, rank = self._dim_and_rank(key)
        return [] if rank <= 1 else [*[None] * (rank - 2), dim]

    def _dim_and_rank(self, key: str) -> tuple[int, int]:
        return self.num_outputs.get(key, (self.num_inputs, 2) if key == "data" else (1, 1))

    def can_serialize_data(self, key: str) -> bool:
        """Whether `key` has labels, by which `serialize_data` can turn its ids into text."""
        return len(self.labels.get(key, ())) > 1

    def serialize_data(self, key: str, data: np.ndarray) -> str:
        """Label ids as text. For many sequences, make the vocabulary once with `create_vocab_from_labels`."""
        return Vocabulary.create_vocab_from_labels(self.labels[key]).serialize_labels(data)

    # Epochs

    def initialize(self) -> None:
        """Called once by `init_dataset`, after the constructor."""
        self.init_seq_order()

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        """Start an epoch.

        Args:
            epoch: Its number, from 1. With None, no epoch is under way.
            seq_list: The tags of its sequences, in place of the order that the options give.
            seq_order: Their corpus indices, likewise.

        Returns:
            Whether the order may have changed.
        """
        self._check_sharding()
        self.epoch = epoch
        for encoder in self.encoders.values():
            if isinstance(encoder, Vocabulary):  # It may sample how it splits a text.
                encoder.set_random_seed(self._get_random_seed_for_epoch(epoch))
        if epoch is not None:
            with located(f"dataset {self.name!r}"):
                for text_encoder in self._text_encoders.values():
                    text_encoder.start_epoch(self._get_random_seed_for_epoch(epoch), self._used_keys)
        return False

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        """End the epoch. With `free_resources`, also close files and drop `lazy` values until they are needed again."""
        self.epoch = None
        if free_resources:
            forget(self)
            forget(self.selection)

    def use_whole_corpus(self) -> None:
        """From the next `init_seq_order` on, an epoch is one pass over the corpus, as search and forwarding need."""
        self.partition_epoch = self.repeat_epoch = 1
        self._uses_whole_corpus = True
        if str(self.seq_ordering).startswith("default_every_n"):  # It drops a remainder.
            self.seq_ordering = "default"

    def use_keys(self, keys: Collection[str]) -> None:
        """From the next `init_seq_order` on, only `keys` are needed, so other texts need not fit their vocabulary."""
        self._used_keys = frozenset(keys)

    def get_seq_order_for_epoch(
        self, epoch: int | None, num_seqs: int, get_seq_len: Callable[[int], float] | None = None
    ) -> list[int]:
        """The corpus indices of an epoch, by all the options that order, split and filter.

        Args:
            epoch: Its number, from 1. None gives no indices.
            num_seqs: The size of the corpus.
            get_seq_len: From a corpus index to the length to sort by. Only orderings that sort need it.
        """

        def get_lengths() -> np.ndarray:
            if get_seq_len is None:
                raise UserError(f"the seq_ordering {self.seq_ordering!r} needs lengths.", "Use 'random' or 'default'.")
            return np.fromiter(map(get_seq_len, range(num_seqs)), np.float64, num_seqs)

        return [] if epoch is None else self._order_of_epoch(epoch, num_seqs, get_lengths).tolist()

    def _order_of_epoch(self, epoch: int, num_seqs: int, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        """For subclasses to override if they filter or order in a way of their own."""
        return self._epoch_sampler.order(epoch, num_seqs, get_lengths)

    def _get_random_seed_for_epoch(self, epoch: int | None, num_epochs_fixed: int = 1) -> int:
        return self._epoch_sampler.seed(epoch, num_epochs_fixed)

    @property
    def _epoch_sampler(self) -> Sampler:
        """Made anew for each use, because config code and tasks may set these attributes at any time."""
        return Sampler(
            seq_ordering=self.seq_ordering,
            partition_epoch=self.partition_epoch,
            repeat_epoch=self.repeat_epoch,
            fixed_random_seed=self.fixed_random_seed,
            random_seed_offset=self.random_seed_offset,
            num_shards=self._num_shards,
            shard_index=self._shard_index,
            selection=self.selection,
        )

    def get_current_seq_order(self) -> Sequence[int] | np.ndarray:
        """The corpus indices of this epoch. A class that cannot tell them raises NotImplementedError."""
        raise self._lacks("get_current_seq_order")

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        """What the feed reads `keys` of the current epoch with."""
        return SequentialReader(self, keys)

    def sequences(self, start: int = 0) -> Iterator[DatasetSeq]:
        """The sequences of the current epoch from position `start` on, with all keys."""
        keys: list[str] = []
        for seq_idx in itertools.takewhile(self.is_less_than_num_seqs, itertools.count(start)):
            self.load_seqs(seq_idx, seq_idx + 1)
            keys = keys or self.get_data_keys()
            data = {key: self.get_data(seq_idx, key) for key in keys}
            done = self.exact_complete_frac(seq_idx)
            yield DatasetSeq(seq_idx, data, seq_tag=self.get_tag(seq_idx), complete_frac=done)

    def generate_batches(self, *, recurrent_net: bool = True, **options: Any) -> BatchSpans:
        """Which sequences of the current epoch go into each batch. `options` are those of `BatchOptions`."""
        cutting = {"whole_sequences": recurrent_net, "chunking": self.chunking, "min_chunk_size": self.min_chunk_size}
        return BatchSpans(self, BatchOptions(**(cutting | options)))

    # Text

    def _add_text_encoder(
        self,
        key: str,
        labeller: Labeller,
        *,
        clean: Callable[[str], str] | None = None,
        sample: Callable[[], Iterable[str]] | None = None,
        derived_keys: Collection[str] = (),
    ) -> TextEncoder:
        """A dataset that makes a key's labels from text does it through the result. See there for the arguments."""
        encoder = TextEncoder(
            key,
            labeller,
            clean=clean,
            sample=sample,
            max_unknown_share=self._max_unknown_share,
            derived_keys=derived_keys,
        )
        self._text_encoders[key] = encoder
        return encoder

    def _take_unknown_counts(self) -> dict[tuple[str, str], UnknownCount]:
        """By dataset name and data key, for the texts that this object has encoded since the last call."""
        with located(f"dataset {self.name!r}"):
            return {(self.name, key): encoder.take_count() for key, encoder in self._text_encoders.items()}

    # Shards

    def supports_sharding(self) -> bool:
        """Whether workers get disjoint parts of each epoch, as they do from `get_seq_order_for_epoch`."""
        return False

    def set_sharding(self, *, num_shards: int, shard_index: int) -> None:
        """From the next `init_seq_order` on, give only this worker's part of each epoch."""
        self._set_shard(num_shards, shard_index)
        self._check_sharding()

    def _set_shard(self, num_shards: int, shard_index: int) -> None:
        if not 0 <= shard_index < num_shards:
            raise UserError(f"there is no shard {shard_index} among {num_shards}; they count from 0.")
        self._num_shards, self._shard_index = num_shards, shard_index

    def _check_sharding(self) -> None:
        if self._num_shards > 1 and not self.supports_sharding():
            message = f"{type(self).__name__} cannot be split into {self._num_shards} shards."
            raise UserError(message, "Give each worker its own 'random_seed_offset' instead.")

    # Sizes

    @property
    def num_seqs(self) -> int:
        """How many sequences this epoch has. A stream raises NotImplementedError."""
        raise self._lacks("num_seqs")

    @property
    def estimated_num_seqs(self) -> int | None:
        """`num_seqs` if that is known, or else the option of this name."""
        return self._finite_num_seqs() or self._estimated_num_seqs

    def _finite_num_seqs(self) -> int | None:
        try:
            num_seqs = self.num_seqs
        except NotImplementedError:
            return None
        return None if num_seqs is None or math.isinf(num_seqs) else num_seqs

    def is_less_than_num_seqs(self, n: int) -> bool:
        """Whether the epoch has a sequence at position `n`. A stream reads as far as it must to know."""
        return n < self.num_seqs

    def get_complete_frac(self, seq_idx: int, *, allow_only_lr_suitable: bool = False) -> float | None:
        """The share of the epoch that is done after this sequence. `allow_only_lr_suitable` rules out an estimate."""
        num_seqs = self._finite_num_seqs() if allow_only_lr_suitable else self.estimated_num_seqs
        if num_seqs:
            return min((seq_idx + 1) / num_seqs, 1.0)
        # With no idea of the end, creep towards it: half way after 10,000 sequences.
        return None if allow_only_lr_suitable else max(0.99 * (1 - 100 / (100 + math.sqrt(seq_idx))), 1e-10)

    def exact_complete_frac(self, seq_idx: int) -> float | None:
        """`get_complete_frac` without estimates, also for older subclasses that override it with fewer parameters."""
        takes_option = takes_keyword(type(self).get_complete_frac, "allow_only_lr_suitable")
        method = type(self).get_complete_frac if takes_option else Dataset.get_complete_frac
        return method(self, seq_idx, allow_only_lr_suitable=True)

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        """How many sequences the corpus has. With `fast`, raise NotImplementedError rather than read it to know."""
        raise self._lacks("get_total_num_seqs")

    def get_num_timesteps(self) -> Any:
        """The number of frames in the corpus, or a dict of data key to that. May raise NotImplementedError."""
        if not self._num_timesteps:
            raise self._lacks("get_num_timesteps")
        return self._num_timesteps

    def have_seqs(self) -> bool:
        """Whether the epoch has any sequence."""
        return self.is_less_than_num_seqs(0)

    # Sequences

    def load_seqs(self, start: int, end: int) -> None:
        """Make the sequences from `start` to before `end` readable. Earlier ones may be forgotten."""
        self._load_seqs(start, end)

    def _load_seqs(self, start: int, end: int) -> None:
        """For subclasses that must prepare sequences before `get_data` can return them."""

    def get_data(self, seq_idx: int, key: str) -> np.ndarray:
        # Older subclasses define `get_input_data` and `get_targets` in place of this method.
        """The array of `key` for the loaded sequence at position `seq_idx`, with time as axis 0."""
        older = "get_input_data" if key == "data" else "get_targets"
        if not self._overrides(Dataset, older):
            raise self._lacks("get_data")
        return self.get_input_data(seq_idx) if key == "data" else self.get_targets(key, seq_idx)

    def get_input_data(self, seq_idx: int) -> np.ndarray:
        """`get_data` for the key "data"."""
        return self.get_data(seq_idx, "data")

    def get_targets(self, target: str, seq_idx: int) -> np.ndarray:
        """`get_data` for the key `target`."""
        return self.get_data(seq_idx, target)

    def get_data_slice(self, seq_idx: int, key: str, start_frame: int, end_frame: int) -> np.ndarray:
        """The frames from `start_frame` to before `end_frame` of what `get_data` gives."""
        return self.get_data(seq_idx, key)[start_frame:end_frame]

    def get_seq_length(self, seq_idx: int) -> dict[str, int]:
        """For each key the size of axis 0; a scalar counts as 1."""
        return {key: len(np.atleast_1d(self.get_data(seq_idx, key))) for key in self.get_data_keys()}

    def get_tag(self, seq_idx: int) -> str:
        """The name of the sequence at position `seq_idx`."""
        return f"seq-{seq_idx}"

    def get_all_tags(self) -> list[str]:
        """The tags of the whole corpus, in corpus order."""
        raise self._lacks("get_all_tags")

    def have_corpus_seq_idx(self) -> bool:
        """Whether `get_corpus_seq_idx` works."""
        return False

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        """The corpus index of the sequence at position `seq_idx`."""
        raise self._lacks("get_corpus_seq_idx")

    def have_get_corpus_seq(self) -> bool:
        """Whether `get_corpus_seq` works."""
        return False

    def get_corpus_seq(self, corpus_seq_idx: int) -> DatasetSeq:
        """Any sequence of the corpus, whatever the epoch."""
        raise self._lacks("get_corpus_seq")

    def _overrides(self, base: type, *methods: str) -> bool:
        return any(getattr(type(self), method) is not getattr(base, method) for method in methods)

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}")
