"""Variables that hold their packed matrix in place of its values, so that no weight is in memory twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from returnn_tf.base.spilling import SpillFile
from returnn_tf.native_ops import EmbeddingTable, MatrixForm

__all__ = ["PackedVariables"]


class PackedVariables:
    """Follows how the traces of a model read each variable.

    A variable that all of them only hand to the op that packs it can hold the packed matrix, which that op passes on.
    So can one that is also an `EmbeddingTable`, if its form suits that. It gets its values back as soon as anything
    else needs them: from the packed matrix if that has lost nothing, or else from its source. That is a pretrained
    model's file, or a temporary one. A variable that has no way back keeps its values.
    """

    def __init__(self, variables: Mapping[str, tf.Variable]) -> None:
        self._sources: dict[str, Callable[[], np.ndarray]] = {}  # for those whose values can be read again
        self._variables = variables
        self._forms: dict[str, MatrixForm] = {}  # the only way in which each has been read
        self._embeddings: set[str] = set()
        self._pinned: set[str] = set()  # These keep their values for good.
        self._packed: set[str] = set()
        self._empty: set[str] = set()

    def add_empty(self, name: str, source: Callable[[], np.ndarray]) -> None:
        """Note a variable that has no values yet. `settle` gives it those of `source`, unless it has others by then."""
        self._sources[name] = source
        self._empty.add(name)

    def pin(self, names: Iterable[str]) -> None:
        """Let these variables hold their values from now on. The caller may read and change them."""
        for name in set(names) - self._pinned:
            if name in self._packed or name in self._empty:
                self.unpack([name])
            self._pinned.add(name)
            self._sources.pop(name, None)

    def unpack(self, names: Iterable[str]) -> None:
        """Let these variables hold their values until the next `settle`."""
        for name in (self._packed | self._empty).intersection(names):
            variable = self._variables[name]
            with tf.init_scope():
                if name in self._packed and self._forms[name].is_lossless:
                    stored = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.float32)
                    _put(variable, self._forms[name].unpack(tf.bitcast(stored, tf.int32), variable.shape))
                else:
                    _put(variable, tf.convert_to_tensor(self._sources[name]()))
            self._packed.discard(name)
            self._empty.discard(name)

    def settle(self, graph: tf.Graph) -> None:
        """Prepare the variables for the function whose `graph` this is, and for all earlier ones."""
        for name in [name for name in self._empty if self._variables[name].is_initialized()]:
            self._empty.remove(name)
            del self._sources[name]
        names = {id(variable.handle): name for name, variable in self._variables.items()}
        for handle, placeholder in graph.captures:
            name = names.get(id(handle), "")
            if name and name not in self._pinned and not self._note_readers(name, _readers(placeholder)):
                self.pin([name])
        # The largest first: their temporary copies come while little else is in memory.
        waiting, spill_file = self._forms.keys() - self._pinned - self._packed, SpillFile()
        for name in sorted(waiting, key=lambda name: -self._variables[name].shape.num_elements()):
            if not (self._forms[name].is_lossless or name in self._sources):
                with tf.init_scope():
                    if (source := spill_file.put(self._variables[name].numpy())) is None:
                        continue
                self._sources[name] = source
            self._pack(name, self._forms[name])
        self.unpack([*self._empty])

    def forget(self, name: str) -> None:
        """For a variable that is deleted."""
        for each in (self._sources, self._forms):
            each.pop(name, None)
        for names in (self._embeddings, self._pinned, self._packed, self._empty):
            names.discard(name)

    def _note_readers(self, name: str, readers: list[tf.Operation]) -> bool:
        """Whether one packed form serves these ops, and those of all earlier graphs."""
        for op in readers:
            if EmbeddingTable.is_made_by(op):
                self._embeddings.add(name)
            elif (form := MatrixForm.made_by(op)) is None or self._forms.setdefault(name, form) != form:
                return False
        form = self._forms.get(name)
        return bool(readers) and (not form or name not in self._embeddings or (form.transposed and form.is_lossless))

    def _pack(self, name: str, form: MatrixForm) -> None:
        variable = self._variables[name]
        values = self._sources[name]() if name in self._empty else variable.value()
        if isinstance(values, np.ndarray) and values.T.flags.c_contiguous:  # The kernel transposes faster than NumPy.
            values, form = values.T, form._replace(transposed=not form.transposed)
        _put(variable, tf.bitcast(form.pack(values), tf.float32))
        self._packed.add(name)
        self._empty.discard(name)


def _readers(handle: tf.Tensor) -> list[tf.Operation]:
    """The ops that take the value of the variable `handle`, unless the graph does anything else with it."""
    reads = handle.consumers()
    if any(read.type != "ReadVariableOp" or any(x is read.outputs[0] for x in handle.graph.outputs) for read in reads):
        return []
    return [op for read in reads for op in read.outputs[0].consumers()]


def _put(variable: tf.Variable, value: tf.Tensor) -> None:
    """Unlike `assign`, this takes any shape."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value, validate_shape=False)
