"""Pass the sequences of a dataset through a config's function, as TensorDicts of NumPy arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import RandomState

from returnn_tf.base.blame import user_code
from returnn_tf.base.errors import UserError, located, suggest, unknown
from returnn_tf.datasets.combinators.round_robin import receive_all, round_robin, send_all
from returnn_tf.datasets.combinators.worker import Channel, Worker
from returnn_tf.datasets.combinators.wrapper import Wrapper
from returnn_tf.datasets.core.options import at_least
from returnn_tf.datasets.core.sequence import DatasetSeq, dtype_name
from returnn_tf.datasets.vocabulary import Vocabulary, as_vocabulary
from returnn_tf.frontend import Tensor, TensorDict
from returnn_tf.network.extern_data import parse_template
from returnn_tf.tensor import Dim, Template

__all__ = ["LaplaceOrdering", "PostprocessingDataset", "Sequential"]

_REPORT_EVERY = 8  # A worker reports how many inputs it has taken, and is then sent more.


class PostprocessingDataset(Wrapper):
    """Passes each sequence of `dataset` through `map_seq`, or the iterator of them all through `map_seq_stream`.

    `map_outputs` describes the results as `extern_data` would, without a batch axis. By default they are as the inputs.
    With `num_workers`, `dataset` is still read in this process, and its sequences go to the workers round robin.
    """

    def __init__(
        self,
        *,
        dataset: Any,
        map_seq: Callable[..., TensorDict] | None = None,
        map_seq_stream: Callable[..., Iterable[TensorDict]] | None = None,
        map_outputs: Mapping[str, Mapping[str, Any]] | None = None,
        map_seq_stream_preserves_num_seqs: bool | None = None,
        num_workers: int = 0,
        buf_size: int = 1,
        **options: Any,
    ) -> None:
        if not callable(function := map_seq or map_seq_stream) or (map_seq and map_seq_stream):
            raise UserError("exactly one of 'map_seq' and 'map_seq_stream' must be set, to a function.")
        if (keeps_count := map_seq_stream_preserves_num_seqs) is None:
            keeps_count = getattr(function, "preserves_num_seqs", False)
        elif map_seq:
            raise UserError("'map_seq_stream_preserves_num_seqs' needs 'map_seq_stream'.")
        super().__init__(**options)
        if self.seq_ordering != "default":
            hint = "Set it on the inner dataset, and here to 'default'."
            raise UserError(f"a {type(self).__name__} cannot follow the seq_ordering {self.seq_ordering!r}.", hint)
        self._warn_of_own_order("its inner dataset")
        self.dataset = self._add_part(dataset, "input", sharded=True)
        self._is_one_to_one = bool(map_seq)
        self._keeps_count = keeps_count or self._is_one_to_one
        self._num_workers = at_least(0, "num_workers", num_workers)
        self._buffer_size = at_least(1, "buf_size", buf_size)
        self._workers: list[Worker] = []
        self._function: Callable[..., Any] = function
        self._outputs: dict[str, Template] = {}
        if not map_outputs:
            self._add_keys_of(self.dataset)
        for key, given in (map_outputs or {}).items():
            with located(f"map_outputs[{key!r}]"):
                self._add_output(key, given)

    def _add_output(self, key: str, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise UserError(f"expected a dict such as {{'dim': 40}}, not {given!r:.60}.")
        template = parse_template(f"map_outputs:{key}", {"shape": ()} | dict(given) if "dims" in given else given)
        self._outputs[key] = template = template.with_dims(template.own_dims)
        last = template.sparse_dim or (template.dims[-1] if template.dims else Dim(1))
        self.num_outputs[key] = last.size or 1, len(template.dims)
        self.num_inputs = self.num_outputs.get("data", (0,))[0]
        if vocab := given.get("vocab") or last.vocab:
            self.labels[key] = list(as_vocabulary(vocab).labels)
        elif template.sparse_dim:
            self.labels[key] = list(map(str, range(last.size or 0)))

    def get_data_dtype(self, key: str) -> str:
        return self._output(key).dtype if self._outputs else super().get_data_dtype(key)

    def get_data_shape(self, key: str) -> list[int | None]:
        return self._output(key).shape[1:] if self._outputs else super().get_data_shape(key)

    def is_data_sparse(self, key: str) -> bool:
        return self._output(key).sparse_dim is not None if self._outputs else super().is_data_sparse(key)

    def _output(self, key: str) -> Template:
        if key not in self._outputs:
            raise unknown("data key", key, self._outputs)
        return self._outputs[key]

    # Epochs

    def _keys_in_part(self, number: int, keys: Collection[str]) -> Collection[str]:
        """The function may read any key. Only one that it passes on under its name is taken to serve nothing else."""
        return [key for key in self.dataset.get_data_keys() if key in keys or key not in self.num_outputs]

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        if not self._is_one_to_one:
            self._refuse_given_order(seq_list, seq_order, "it maps a whole stream")
        self.dataset.init_seq_order(epoch=epoch, seq_list=seq_list, seq_order=seq_order)
        if self._keeps_count:
            self._num_seqs = self.dataset._finite_num_seqs()
            self._estimated_num_seqs = self.dataset.estimated_num_seqs or self._estimated_num_seqs
        seed, inputs = self._get_random_seed_for_epoch(epoch), map(_copied, self.dataset.sequences())
        if not self._num_workers:
            return _tagged(self._map(inputs, epoch, RandomState(seed)))
        for number in range(self._num_workers):
            own_seed = (seed * 683859 * self._num_workers + 30411 * number) % (2**32 - 1)  # as in RETURNN
            job = functools.partial(self._serve, epoch, RandomState(own_seed))
            name = f"worker {number + 1} of {self._num_workers}"
            self._workers.append(Worker(job, name=name, buffer_size=self._buffer_size))
        dispatcher = _Dispatcher(inputs, self._workers, ahead=2 * _REPORT_EVERY + self._buffer_size)
        return _tagged(round_robin(self._results(number, dispatcher) for number in range(self._num_workers)))

    def _serve(self, epoch: int, rng: RandomState, channel: Channel) -> None:
        """In a worker: send the outputs, and between them the counts of inputs taken."""

        def inputs() -> Iterator[DatasetSeq]:
            for count, seq in enumerate(iter(channel.receive, None), 1):
                if count % _REPORT_EVERY == 0:
                    channel.send(count)
                yield seq

        send_all(channel, self._map(inputs(), epoch, rng))

    def _results(self, number: int, dispatcher: _Dispatcher) -> Iterator[DatasetSeq]:
        source, positions = self.dataset if self._is_one_to_one else None, slice(number, None, self._num_workers)
        dispatcher.supply(0)
        yield from receive_all(self._workers[number], source, positions, on_other=dispatcher.supply)
        self._workers[number].stop()

    def _stop(self) -> None:
        super()._stop()
        while self._workers:
            self._workers.pop().stop()

    # What a one-to-one map leaves as it is

    def _inner(self) -> Any:
        if not self._is_one_to_one:
            raise NotImplementedError(f"{self!r} maps a whole stream, so its sequences are not known in advance")
        return self.dataset

    def have_corpus_seq_idx(self) -> bool:
        return self._is_one_to_one and self.dataset.have_corpus_seq_idx()

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        return self._inner().get_corpus_seq_idx(seq_idx)

    def get_current_seq_order(self) -> Sequence[int] | np.ndarray:
        return self._inner().get_current_seq_order()

    def get_all_tags(self) -> list[str]:
        return self._inner().get_all_tags()

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return self._inner().get_total_num_seqs(fast=fast)

    # Calling the function

    def _map(self, seqs: Iterator[DatasetSeq], epoch: int, rng: RandomState) -> Iterator[DatasetSeq]:
        """The inputs are the function's to change. An output with an empty tag is later named after its position."""
        if self._is_one_to_one:
            results = (self._map_one(seq, epoch, rng) for seq in seqs)
        else:
            stream = self._function(map(self._wrap, seqs), epoch=epoch, rng=rng)
            if not isinstance(stream, Iterator):
                raise UserError(f"'map_seq_stream' must yield or return an iterator, not {type(stream).__name__}.")
            results = (self._unwrap(result, "", None) for result in stream)
        done = 0.0
        for seq in results:
            if seq.complete_frac is not None and not done <= seq.complete_frac <= 1:
                message = f"its 'complete_frac' is {seq.complete_frac:g} after {done:g}, but must rise from 0 to 1."
                raise UserError(message, where=f"sequence {seq.seq_tag!r}")
            done = seq.complete_frac or done
            yield seq

    def _map_one(self, seq: DatasetSeq, epoch: int, rng: RandomState) -> DatasetSeq:
        tensors = self._wrap(seq)
        with located(f"sequence {seq.seq_tag!r}"), user_code("'map_seq'"):
            result = self._function(tensors, epoch=epoch, seq_idx=seq.seq_idx, rng=rng)
        return self._unwrap(result, seq.seq_tag, seq.complete_frac)

    # From sequences to TensorDicts and back

    @cached_property
    def _input_dims(self) -> dict[str, tuple[list[Dim], Dim | None]]:
        """For each key of the inner dataset, the dims of a frame and the sparse dim."""
        inner, dims = self.dataset, {}
        for key in inner.get_data_keys():
            sparse_dim = None
            if inner.is_data_sparse(key) and inner.get_data_dtype(key) != "string":
                sparse_dim = Dim(inner.get_data_dim(key), name=f"{key}_sparse")
                if len(labels := inner.labels.get(key, ())) == sparse_dim.size:
                    sparse_dim.vocab = Vocabulary.create_vocab_from_labels(labels)
            sizes = enumerate(inner.get_data_shape(key), 1)
            dims[key] = [Dim(size, name=f"{key}_dim{axis}") for axis, size in sizes], sparse_dim
        return dims

    def _wrap(self, seq: DatasetSeq) -> TensorDict:
        tensors = []
        for key, array in seq.features.items():
            frame_dims, sparse_dim = self._input_dims[key]
            # Each sequence has a time dim of its own, because a stream may hold several at once.
            dims = [Dim(name=f"{key}_frame"), *frame_dims][1 if array.ndim == len(frame_dims) else 0 :]
            tensors.append(Tensor(key, dims, dtype_name(array.dtype), sparse_dim=sparse_dim, raw_tensor=array))
        return TensorDict(
            [
                *tensors,
                Tensor("complete_frac", (), "float32", raw_tensor=seq.complete_frac),
                Tensor("seq_idx", (), "int32", raw_tensor=seq.seq_idx),
                Tensor("seq_tag", (), "string", raw_tensor=np.array(seq.seq_tag)),
            ]
        )

    def _unwrap(self, result: object, tag: str, done: float | None) -> DatasetSeq:
        """`tag` and `done` stand in if the result has none of its own."""
        if not isinstance(result, TensorDict):
            raise UserError(f"the function must give a TensorDict, not {type(result).__name__}.", where=_place(tag))
        values = {key: np.asarray(x.raw_tensor) for key, x in result.data.items() if x.raw_tensor is not None}
        tag = str(values.get("seq_tag", tag))
        with located(_place(tag)):
            data = {key: self._checked(key, values) for key in self.num_outputs}
        seq = DatasetSeq(0, data, complete_frac=float(values["complete_frac"]) if "complete_frac" in values else done)
        seq.seq_tag = tag
        return seq

    def _checked(self, key: str, values: Mapping[str, np.ndarray]) -> np.ndarray:
        if key not in values:
            raise UserError(f"the result lacks {key!r}, and 'map_outputs' does not leave it out.", suggest(key, values))
        array, template = values[key], self._outputs.get(key)
        if template:
            sizes_fit = all(want in (None, size) for want, size in zip(template.shape, array.shape, strict=False))
            if not sizes_fit or array.ndim != len(template.dims) or dtype_name(array.dtype) != template.dtype:
                found, expected = (
                    f"{dtype_name(array.dtype)} {array.shape}",
                    f"{template.dtype} {tuple(template.shape)}",
                )
                raise UserError(f"the result's {key!r} is {found}, but 'map_outputs' says {expected}.")
        return array


class LaplaceOrdering:
    """A `map_seq_stream` that sorts bins of sequences by length, up and down by turns."""

    preserves_num_seqs = True

    def __init__(self, num_seqs_per_bin: int, length_key: str = "data") -> None:
        if num_seqs_per_bin < 1:
            raise UserError(f"'num_seqs_per_bin' must be at least 1, not {num_seqs_per_bin}.")
        self.num_seqs_per_bin = num_seqs_per_bin
        self.length_key = length_key

    def __call__(self, iterator: Iterable[TensorDict], **_: Any) -> Iterator[TensorDict]:
        source = iter(iterator)
        current, descending = list(itertools.islice(source, self.num_seqs_per_bin)), False
        while current:
            # The marks of progress stay where they are, so that they keep rising.
            marks = [seq.data.get("complete_frac") for seq in current]
            current.sort(key=lambda seq: len(seq[self.length_key].raw_tensor), reverse=descending)
            following: list[TensorDict] = []
            for seq, mark in zip(current, marks, strict=True):
                if mark is not None:
                    seq.data["complete_frac"] = mark
                yield seq
                following += itertools.islice(source, 1)  # One in for one out spreads the work evenly.
            current, descending = following, not descending


class Sequential:
    """Applies functions one after the other: either all as `map_seq`, or all as `map_seq_stream`."""

    def __init__(self, *funcs: Callable[..., Any]) -> None:
        self.funcs = funcs

    def __call__(self, value: Any, **context: Any) -> Any:
        for function in self.funcs:
            value = function(value, **context)
        return value

    @property
    def preserves_num_seqs(self) -> bool:
        return all(getattr(function, "preserves_num_seqs", False) for function in self.funcs)


def _place(tag: str) -> str:
    return f"sequence {tag!r}" if tag else "'map_seq_stream'"


class _Dispatcher:
    """Sends the sequences to the workers round robin, and None after the last, staying `ahead` of the fastest."""

    def __init__(self, seqs: Iterator[DatasetSeq], workers: Sequence[Worker], *, ahead: int) -> None:
        self._messages = itertools.chain(seqs, itertools.repeat(None))
        self._workers = workers
        self._ahead = ahead
        self._num_rounds = 0

    def supply(self, num_taken: int) -> None:
        while self._num_rounds < num_taken + self._ahead:
            self._num_rounds += 1
            for worker in self._workers:
                worker.send(next(self._messages))


def _copied(seq: DatasetSeq) -> DatasetSeq:
    """The dataset may give its own arrays, which are read-only or needed again."""
    seq.features = {key: array.copy() for key, array in seq.features.items()}
    return seq


def _tagged(seqs: Iterator[DatasetSeq]) -> Iterator[DatasetSeq]:
    for position, seq in enumerate(seqs):
        seq.seq_tag = seq.seq_tag or f"seq-{position}"
        yield seq
