"""Parameter stores: variables by their names in the checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
import tree

from returnn_tf.base.errors import UserError, located
from returnn_tf.network.initializers import Filled, StoredValues, is_built_in
from returnn_tf.network.packed_variables import PackedVariables
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.run import Initializer, current_run, dtype_of
from returnn_tf.tensor.tf_internals import ResourceVariable, new_variable

_LARGE = 2**16


def other_names(name: str) -> list[str]:
    """Other names under which a checkpoint may hold the parameter `name`.

    A cell's learned initial state is saved as `s/initial_c` if it ran inside a loop, and as `s/rec/initial_c` if not.
    The `mean_1` of an `accumulate_mean` layer is `mean` in older checkpoints.
    """
    if name.endswith("/mean_1"):
        return [name.removesuffix("_1")]
    match = re.fullmatch(r"(.*?)(/rec)?/(initial_\w+)", name)
    return [f"{match[1]}{'' if match[2] else '/rec'}/{match[3]}"] if match else []


def empty_state(size: int | Sequence[int | None]) -> tf.Tensor:
    """State of that size in each row, before there are any rows."""
    return tf.zeros([0, *(each or 0 for each in tree.flatten(size))])


class VariableStore:
    """Makes each variable on first use, and outlives the traces that use it.

    A variable's initial value depends on `seed` and its name alone, not on the rest of the network.
    """

    def __init__(self, seed: int = 1) -> None:
        self.seed = seed
        self._variables: dict[str, tf.Variable] = {}
        self._packed = PackedVariables(self._variables)
        self._may_pack = False
        self._states: dict[str, tuple[tf.Variable, bool]] = {}
        self._put_aside: Callable[[Callable[[], None]], None] | None = None

    @property
    def variables(self) -> dict[str, tf.Variable]:
        """All parameters, to read and to change. So none stays packed: see `packing`."""
        self._packed.pin(self._variables)
        return self._variables

    @property
    def names(self) -> set[str]:
        return set(self._variables)

    @property
    def trainable(self) -> dict[str, tf.Variable]:
        return {name: variable for name, variable in self.variables.items() if variable.trainable}

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable:
        name = next((other for other in other_names(name) if other in self._variables), name)
        if name not in self._variables:
            self._variables[name] = self._new_variable(name, shape, initializer, trainable)
        _check_shape(name, self._variables[name].shape, shape)
        if not self._may_pack:
            self._packed.pin([name])
        return self._variables[name]

    def added_since(self, known: Collection[str]) -> dict[str, tf.Variable]:
        """The variables besides the `known` ones, to be filled before the trace that has made them is settled."""
        return {name: variable for name, variable in self._variables.items() if name not in known}

    def values_of(self, name: str) -> np.ndarray:
        """A copy of one parameter. It is unpacked only until the next trace is settled."""
        self._packed.unpack([name])
        return self._variables[name].numpy()

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            del self._variables[name]
            self._packed.forget(name)

    @contextmanager
    def packing(self) -> Iterator[PackedVariables]:
        """For a trace that trains nothing. Its variables may be packed or empty, so the block must `settle` them."""
        self._may_pack = True
        try:
            yield self._packed
        finally:
            self._may_pack = False

    @contextmanager
    def drawing_aside(self) -> Iterator[None]:
        """Let another thread draw the large initial values while the block traces. It must not run the graph."""
        jobs: list[Future[None]] = []
        with ThreadPoolExecutor(1) as thread:
            self._put_aside = lambda job: jobs.append(thread.submit(job))
            try:
                yield
            finally:
                self._put_aside = None
        for job in jobs:
            job.result()

    def _new_variable(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable:
        variable = new_variable(_op_name(name), shape, dtype_of(initializer), trainable)

        def fill() -> None:
            if isinstance(initializer, Filled):  # Copying an array would hold Python's lock, and stall the trace.
                value = tf.raw_ops.Fill(dims=np.array(shape, np.int64), value=initializer.value)
            else:
                rng = np.random.default_rng([self.seed, *name.encode()])
                value = tf.convert_to_tensor(initializer(shape, rng), variable.dtype)
            _check_shape(name, value.shape, shape)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

        if isinstance(initializer, StoredValues) and self._may_pack:
            self._packed.add_empty(name, initializer.read)  # Only the finished trace shows which form is needed.
        elif self._put_aside and math.prod(shape) >= _LARGE and is_built_in(initializer):
            self._put_aside(located(f"parameter {name!r}")(fill))
        else:
            with tf.init_scope():
                fill()
        return variable

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Variable:
        if name not in self._states:
            with tf.init_scope():
                empty, shape = empty_state(size), tf.TensorShape([None, *tree.flatten(size)])
                self._states[name] = ResourceVariable(empty, False, name=_op_name(name), shape=shape), per_epoch
        return self._states[name][0]

    def carried(self, *, per_epoch: bool) -> dict[str, tf.Variable]:
        """The state that outlasts a pass over a dataset and, with `per_epoch`, the rest too."""
        return {name: variable for name, (variable, ends) in self._states.items() if per_epoch or not ends}

    def begin_epoch(self) -> None:
        """Empty the state that lasts for one pass over a dataset."""
        for variable, per_epoch in self._states.values():
            if per_epoch:
                variable.assign(empty_state(variable.shape.as_list()[1:]))


class ShapeStore:
    """Notes the parameters' shapes and makes none of them: for graphs that are looked at but not run."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Tensor:
        _check_shape(name, self.shapes.setdefault(name, tuple(shape)), shape)
        with hoisted(current_run().step):  # Like a variable, it must outlast the loop that first asks for it.
            return tf.broadcast_to(tf.zeros([], dtype_of(initializer)), shape)

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Tensor:
        return empty_state(size)


def _op_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./]", "_", name).lstrip("_/")


def _check_shape(name: str, existing: Sequence[int], wanted: Sequence[int]) -> None:
    if list(existing) != list(wanted):
        raise UserError(f"the parameter {name!r} has the shape {list(existing)}, but is wanted as {list(wanted)}.")
