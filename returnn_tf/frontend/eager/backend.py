"""Runs each primitive at once, through the layer class that it becomes in a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf import tensor as core
from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import SearchProblem, TransducerProblem, building, is_differentiable, preferring_numpy
from returnn_tf.frontend.eager.replay import Call, Replays
from returnn_tf.frontend.eager.values import Value
from returnn_tf.frontend.lowering.backend import parameter_paths, path_of, variable_name
from returnn_tf.frontend.numpy_backend import arrays, search, transducer
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.network.assembly import Assembly
from returnn_tf.network.builder import LayerRunner
from returnn_tf.network.exclusions import Exclusion, exclude, take_declared
from returnn_tf.tensor import Dim, batch_dim, current_run

if TYPE_CHECKING:
    from returnn_tf.frontend.module import Module
    from returnn_tf.frontend.parameter import Parameter
    from returnn_tf.frontend.run_context import Loss

__all__ = ["EagerLayers"]

_PURE = ("length", "range_in_axis")
"""Primitives whose result depends on a dim alone."""


class EagerLayers:
    """The back end for one batch, in the current run context. Only the user's tensors keep values alive.

    `inputs` has the keys of the batch, with their dims bound. `assembly` takes the losses and outputs at the end.
    """

    owns_hypotheses = True
    is_eager = True

    def __init__(self, model: Module | None, inputs: Mapping[str, core.Tensor], replays: Replays) -> None:
        self.assembly = Assembly()
        self._run, self._layers, self._inputs = current_run(), LayerRunner(), inputs
        self._replays = replays
        self._run.keep_only_living_dims()
        self._paths = parameter_paths(model)
        self._parameters: dict[int, Value] = {}
        self._numbers = itertools.count()
        self._tape: tf.GradientTape | None = None
        self._until_end = ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let rf calls come here."""
        with building(self), preferring_numpy(False), self._until_end:
            yield

    def input(self, key: str, like: core.Template) -> Tensor:
        """The data key `key`. If the batch lacks it, the tensor has no value."""
        x = Tensor(key, like.dims, like.dtype, sparse_dim=like.sparse_dim, feature_dim=like.feature_dim)
        x._raw = Value(self._inputs[key]) if key in self._inputs else None
        return x

    def apply(
        self, kind: str, sources: Sequence[Tensor], options: dict[str, Any], parts: Sequence[str]
    ) -> list[Tensor]:
        if kind in _PURE:
            value = self._run.memo((kind, *options.values()), lambda: self._results(kind, (), options, ())[0])
            value.is_shared = True
            return [self.tensor_of(value)]
        return list(map(self.tensor_of, self._results(kind, sources, options, parts)))

    def _results(
        self, kind: str, sources: Sequence[Tensor], options: Mapping[str, Any], parts: Sequence[str]
    ) -> list[Value]:
        inputs: list[Value] = []

        def loaded(option: Any) -> Any:
            if isinstance(option, str):
                return option
            if isinstance(option, Tensor):
                inputs.append(self._value(option))
                return inputs[-1].tensor
            if isinstance(option, Dim):
                self._import_lengths(option)
            elif isinstance(option, list | tuple):
                return type(option)(map(loaded, option))
            elif isinstance(option, dict):
                return {loaded(key): loaded(item) for key, item in option.items()}
            return option

        # The name seeds the layer's random numbers, and names the dims that it makes.
        name = f"{kind}_{next(self._numbers)}"
        arguments = loaded(list(sources)), loaded(options), parts
        try:
            if self._tape or any(each.needs_gradient for each in inputs):
                results = self._layers.run(kind, name, *arguments)
            else:
                results = self._replays.results(Call(self._run, kind, *arguments), name, self._layers)
        except UserError as error:
            error.message, error.where = f"{error.message} (in a {kind!r} layer)", []
            raise
        exclusions: frozenset[Exclusion] = frozenset(take_declared()).union(*(each.exclusions for each in inputs))
        has_gradient = options.get("activation") != "stop_gradient" and any(each.needs_gradient for each in inputs)
        self._run.trim_memo()
        return [
            Value(x, needs_gradient=has_gradient and is_differentiable(x.dtype), exclusions=exclusions) for x in results
        ]

    def tensor_of(self, raw: Value) -> Tensor:
        value = raw.tensor
        return Tensor.holding(raw, value.dims, value.dtype)

    def _value(self, x: Tensor) -> Value:
        raw = x.raw_tensor
        if isinstance(raw, Value):
            return raw
        if not isinstance(raw, np.ndarray):
            if raw is not None:
                raise UserError(f"{x} belongs to a graph.", "Keep no tensor in a module or a global variable.")
            raise UserError(f"{x} has no value.", "If it is a key of extern_data, the input lacks that key.")
        for dim in x.dims:
            self._import_lengths(dim)
        if x.dims:
            return Value(core.Tensor(tf.constant(raw), x.dims))
        return self._run.memo(("scalar", raw.tobytes(), x.dtype), lambda: Value(core.Tensor(tf.constant(raw))))

    def _import_lengths(self, dim: Dim) -> None:
        """Bind a dim whose lengths were given as an array."""
        if dim.size is not None or self._run.is_bound(dim):
            return
        if lengths.is_declared(dim):
            self._run.bind(dim, self._value(arrays.sizes(dim)).tensor, arrays.width(dim))
        else:
            for operand in lengths.operands(dim):
                self._import_lengths(operand)

    def knows(self, dim: Dim) -> bool:
        self._import_lengths(dim)
        return self._run.is_bound(dim)

    def length(self, dim: Dim, with_padding: bool) -> Tensor:
        return self.apply("length", (), {"axis": dim, "with_padding": with_padding}, ())[0]

    def value_of(self, parameter: Parameter) -> Value:
        if id(parameter) not in self._parameters:
            variable = self._variable(parameter)
            value = core.Tensor(tf.convert_to_tensor(variable), parameter.dims)
            needs_gradient = self._run.train and parameter.is_trained
            self._parameters[id(parameter)] = Value(value, needs_gradient=needs_gradient, is_shared=True)
        return self._parameters[id(parameter)]

    def _variable(self, parameter: Parameter) -> tf.Variable:
        """The engine has made and loaded all variables beforehand, so none needs an initializer."""
        name = variable_name(path_of(parameter, self._paths))
        return self._run.params.get(name, parameter.batch_shape, None, parameter.is_trained)  # type: ignore[arg-type]

    def assign(self, parameter: Parameter, value: Tensor) -> None:
        new, variable = (
            self._value(rf.stop_gradient(value) if "float" in value.dtype else value),
            self._variable(parameter),
        )
        self._parameters[id(parameter)] = Value(new.tensor, is_shared=True)
        self._run.updates[:] = [each for each in self._run.updates if each[0] is not variable]
        self._run.updates.append((variable, new.tensor.raw))

    def watch(self, x: Tensor) -> None:
        self._tape = self._tape or self._until_end.enter_context(tf.GradientTape(persistent=True))
        if x.is_eager or x.raw_tensor.is_written:  # Each use of it would make another tensor.
            x._raw = Value(self._value(x).tensor)
        self._tape.watch(self._value(x).tensor.raw)

    def gradient(self, y: Tensor, x: Tensor) -> Tensor:
        total, source, found = self._value(rf.reduce_sum(y, axis=y.dims)), self._value(x).tensor, None
        if self._tape:
            with self._tape.stop_recording():
                found = self._tape.gradient(total.tensor.raw, source.raw)
        if found is None:
            hint = "Call rf.set_requires_gradient(x) before computing y."
            raise UserError(f"{y} does not depend on {x} in a way that has a gradient.", hint)
        return self.tensor_of(Value(source.with_raw(tf.convert_to_tensor(found)), needs_gradient=total.needs_gradient))

    def cond(self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return if_true() if condition.raw_tensor else if_false()

    def while_loop(self, condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any) -> Any:
        state = initial
        while condition(state).raw_tensor:
            state = body(state)
        return state

    def beam_search(self, problem: SearchProblem) -> tuple[Tensor, Tensor, Dim]:
        return search.beam_search(problem)

    def transducer_search(self, problem: TransducerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor, Dim]:
        return transducer.transducer_search(problem)

    def place(self) -> None:
        return None

    def at(self, place: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def add_loss(self, name: str, loss: Loss) -> None:
        """Put a marked loss among those of the run."""
        total, count = loss.total, loss.count
        if (exclusions := self._value(total).exclusions) and batch_dim in loss.loss.dims:
            total, count = loss.by_sequence()
        value, count_name = self._value(total).tensor, f"count_{next(self._numbers)}"
        self.assembly.give(count_name, self._value(count).tensor)
        options = {"count": count_name, "as_error": loss.as_error, "use_normalized_loss": loss.use_normalized_loss}
        for each in exclusions:
            exclude([value], each.sequences, each.reason, diverged=each.diverged, is_zero=each.is_zero)
        self._add_result(name, value, loss="counted", loss_scale=loss.scale, loss_opts=options)
        take_declared()

    def add_output(self, name: str, x: Tensor) -> None:
        self._add_result(name, self._value(x).tensor.with_sparse_dim(x.sparse_dim), is_output_layer=True)

    def _add_result(self, name: str, value: core.Tensor, **options: Any) -> None:
        self.assembly.give(source := f"result_{next(self._numbers)}", value)
        self.assembly.add(name, {"class": "copy", "from": [source], **options})
