"""Write what the `hdf_dump` layers of a network see."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from returnn_tf.base import UserError
from returnn_tf.base.errors import located
from returnn_tf.base.outputs import refuse_if_input, reserved
from returnn_tf.datasets import HDFWriter
from returnn_tf.engine.outputs import batch_major, claim_output, hold_for_task, outputs_of_task, task_inputs
from returnn_tf.network import Graph, Mode, Network
from returnn_tf.network.graph import Node
from returnn_tf.tensor import RunContext, batch_dim, ops
from returnn_tf.tensor.tf_internals import owned_by_graph

__all__ = ["Dump", "dumps_of", "standalone_dumps"]

_CLASS = "hdf_dump"
_DATA_KEYS = "train", "dev", "eval", "eval_datasets", "forward_data", "search_data"


def standalone_dumps(layers: Mapping[str, Any], mode: Mode) -> list[str]:
    """The dumps that are built for their own sake, also where a task asks for other layers alone."""
    return [
        name
        for name, options in layers.items()
        if isinstance(options, Mapping) and options.get("class") == _CLASS and options.get("is_output_layer")
        if (mode.search or not options.get("only_on_search")) and (mode.losses or not options.get("only_on_eval"))
    ]


def dumps_of(graph: Graph, run: RunContext, network: Network, started: set[str], *, resumes: bool) -> list[Dump]:
    """Call this while tracing. `started` holds the files that the task has written, and that later passes extend.

    A training that `resumes` also extends the files that serve all epochs.
    """
    return [Dump(node, run, network, started, resumes) for node in graph.nodes if node.spec.name == _CLASS]


class Dump:
    """Each step leaves the layer's values here, and a pass writes them with the tags of its batch."""

    def __init__(self, node: Node, run: RunContext, network: Network, started: set[str], resumes: bool) -> None:
        self._options, self._where, self._started = node.options, node.where, started
        self._config, self._resumes = run.config, resumes
        extra = self._options.get("extra") or {}
        values = {"data": network[node.path], **{key: network[repr(ref)] for key, ref in extra.items()}}
        if "data" in extra or any(x.beam_dim for x in values.values()):
            hint = "Put a 'decide' or 'split_batch_beam' layer before it, and call no extra 'data'."
            raise UserError(f"it cannot write {values}.", hint, node.where)
        self._dims = {key: dim.size for key, x in values.items() if (dim := x.sparse_dim or x.feature_dim)}
        tensors = {key: batch_major(run, ops.ensure_dims(x, batch_dim), node.path) for key, x in values.items()}
        self._latest: dict[str, tuple[np.ndarray, list[np.ndarray]]] = {}

        def keep(*arrays: np.ndarray) -> bool:
            self._latest = tree.unflatten_as(tensors, [np.array(array) for array in arrays])
            return True

        tf.numpy_function(owned_by_graph(keep), tree.flatten(tensors), tf.bool)

    @contextmanager
    def writing(self, epoch: int, dataset_name: str) -> Iterator[Callable[[Sequence[str]], None]]:
        """Around a pass. Call the result after each step, with the tags. The file changes only if the pass ends."""
        with located(self._where):
            path = self._path(epoch, dataset_name)
            goes_on = self._resumes and path == self._path(epoch + 1, dataset_name)
        with ExitStack() as stack:
            extends = bool(self._options.get("extend_existing_file") or path in self._started or goes_on)
            if path not in self._started:
                # A file for each pass is let go after it, or a long run would use up the descriptors.
                if self._options.get("dump_per_run"):
                    stack.enter_context(outputs_of_task())
                self._claim(path, dataset_name, extends)
            writer = HDFWriter(path, dims=self._dims, labels={"data": self._options.get("labels")})
            with writer:
                if extends and os.path.exists(path) and os.path.getsize(path):
                    writer.add_file(path)
                yield lambda tags: self._write(writer, tags)
        self._started.add(path)

    def _claim(self, path: str, dataset_name: str, extends: bool) -> None:
        data_key = dataset_name if dataset_name in _DATA_KEYS else "eval_datasets"
        with located(self._where):
            if extends:
                refuse_if_input(path, task_inputs(self._config, data_key))
                hold_for_task(reserved(path))
            else:
                claim_output(self._config, path, data_key)

    def _path(self, epoch: int, dataset_name: str) -> str:
        name, facts = self._options["filename"], {"epoch": epoch, "dataset_name": dataset_name}
        if callable(name):
            return os.fspath(name(**facts))
        try:
            return os.fspath(name).format_map(facts) if self._options.get("dump_per_run") else os.fspath(name)
        except (KeyError, IndexError, ValueError):
            raise UserError(f"the 'filename' {name!r} may have only {sorted(facts)} in braces.") from None

    def _write(self, writer: HDFWriter, tags: Sequence[str]) -> None:
        extra = {
            key: [
                row[tuple(slice(each[number]) for each in lengths)] if lengths else row
                for number, row in enumerate(padded)
            ]
            for key, (padded, lengths) in self._latest.items()
            if key != "data"
        }
        writer.add_batch(tags, *self._latest["data"], extra)
