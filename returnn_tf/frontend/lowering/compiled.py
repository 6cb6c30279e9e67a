"""`rf.compile`: a function of tensors as a TensorFlow graph, without a config."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tree

import returnn_tf.frontend as rf
from returnn_tf import tensor as core
from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import preferring_numpy
from returnn_tf.frontend.functions.shapes import laid_out
from returnn_tf.frontend.lowering.backend import LayerGraph
from returnn_tf.frontend.module import Module
from returnn_tf.frontend.numpy_backend import arrays
from returnn_tf.frontend.run_context import RunCtx, running
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.network import VariableStore
from returnn_tf.tensor import Dim
from returnn_tf.tensor.tf_internals import custom_gradients_released

__all__ = ["compile"]


def compile(function: Callable[..., Any], *examples: Any, model: Module | None = None, train: bool = False) -> Compiled:
    """Turn a function of rf tensors into a TensorFlow graph, without a config.

    Args:
        function: It is traced once.
        examples: Arguments for it: nests of NumPy-backed tensors and dims. Later calls may have other lengths.
        model: Its parameters become variables, which start from their present values if they have any.
        train: The train flag.

    Returns:
        An object to call like the function. Its `net_dict` is the layer dict, and its `graph` the `tf.Graph`.

    Example:
        >>> x = rf.convert_to_tensor([-1.0, 2.0])
        >>> compiled = rf.compile(rf.relu, x)
        >>> compiled(x).raw_tensor.tolist()
        [0.0, 2.0]
    """
    importlib.import_module("returnn_tf.layers")  # by name, because rf knows the layer classes only by their names
    return Compiled(function, examples, model, train)


class Compiled:
    """Call it like the function. `net_dict` is its layer dict, `graph` its `tf.Graph`, and `store` its variables."""

    def __init__(
        self, function: Callable[..., Any], examples: Sequence[Any], model: Module | None, train: bool
    ) -> None:
        self.store = VariableStore()
        self._examples, self._calls = examples, 0
        self._dims = _dims_of(tree.flatten(examples))
        fed = self._feed(tree.flatten(examples), self._dims)
        spec = tree.map_structure(lambda x: tf.TensorSpec(x.batch_shape, x.dtype), fed)

        def trace(values: list[tf.Tensor], extents: list[Any], step: tf.Tensor) -> Any:
            settings = {"behavior_version": rf.behavior_version(), "exact_dims": True, "mask_padding": False}
            with core.RunContext(self.store, train=train, step=step, **settings) as run:  # type: ignore[arg-type]
                inputs = {f"input{i}": core.Tensor(raw, x.dims) for i, (raw, x) in enumerate(zip(values, fed[0]))}  # noqa: B905
                for index, dim in enumerate(_dynamic(self._dims)):
                    run.bind(dim, core.Tensor(extents[index][0], fed[1][index][0].dims), extents[index][1])
                    inputs[f"dim{index}"] = core.Tensor(tf.range(extents[index][1]), [dim])
                graph = LayerGraph(model, inputs, inputs.__getitem__)
                with graph.active(), running(RunCtx(stage="train_step" if train else "forward_step", train_flag=train)):
                    results = self._trace(graph, function)
                for variable, value in run.updates:
                    variable.assign(value)
                return results

        function_of_tensors = tf.function(trace, autograph=False)
        with custom_gradients_released():
            self._function = function_of_tensors.get_concrete_function(*spec, tf.TensorSpec([], tf.int64))
        self.graph = self._function.graph

    def _trace(self, graph: LayerGraph, function: Callable[..., Any]) -> Any:
        entries = (graph.input(f"input{index}").raw_tensor for index in range(len(tree.flatten(self._examples))))
        result = function(*tree.map_structure(lambda x: next(entries).like(x) if _is_tensor(x) else x, self._examples))
        self._result = tree.map_structure(lambda x: x.copy_template() if _is_tensor(x) else x, result)
        self._result_dims = [dim for dim in _dims_of(tree.flatten(result)) if dim not in self._dims]
        values, extents = self._feed(tree.flatten(result), self._result_dims)
        self._sizes = [sizes.copy_template() for sizes, _ in extents]
        self.net_dict = graph.top.layers
        return tree.map_structure(lambda x: graph.value(x).raw, (values, extents))

    @staticmethod
    def _feed(leaves: Sequence[Any], dims: Sequence[Dim]) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
        extents = [(rf.cast(dim.get_size_tensor(), "int32"), dim.get_dim_value_tensor()) for dim in _dynamic(dims)]
        return list(filter(_is_tensor, leaves)), extents

    def __call__(self, *arguments: Any) -> Any:
        with preferring_numpy():
            leaves, dims = self._matched(arguments)
            given = [dims[dim] for dim in _dynamic(self._dims)]
            extents = [(dim.get_size_tensor(), rf.convert_to_tensor(dim.get_dim_value_tensor())) for dim in given]
            likes = [[dims[d] for d in dim.get_size_tensor().dims] for dim in _dynamic(self._dims)]
            extents = [(laid_out(sizes, like), width) for (sizes, width), like in zip(extents, likes, strict=True)]
            fed = tree.map_structure(lambda x: tf.constant(x.raw_tensor), (list(filter(_is_tensor, leaves)), extents))
            try:
                results = self._function(*fed, tf.constant(self._calls, tf.int64))
            except tf.errors.InvalidArgumentError as error:
                raise UserError(error.message.strip().splitlines()[-2:][0].strip()[:400]) from error
            self._calls += 1
            values, extents = tree.map_structure(lambda x: x.numpy(), results)
            return self._unpacked(values, extents, dims)

    def _matched(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[Dim, Dim]]:
        """The leaves of the arguments, and which of their dims stands for which of the examples."""
        tree.assert_same_structure(self._examples, arguments, check_types=False)
        leaves, dims = tree.flatten(arguments), {dim: dim for dim in self._dims}
        for index, (example, leaf) in enumerate(zip(tree.flatten(self._examples), leaves, strict=True)):
            if _is_tensor(example) and _is_tensor(leaf) and leaf.dims_set == example.dims_set:
                leaves[index] = leaf = leaf.copy_transpose(example.dims)
            old, new = _own_dims(example), _own_dims(leaf)
            fits = len(old) == len(new) and all(a.size in (None, b.size) for a, b in zip(old, new, strict=True))
            if not fits or (
                example.dtype != getattr(leaf, "dtype", None) if _is_tensor(example) else not old and example != leaf
            ):
                raise UserError(f"the function was compiled for {example!r}, but got {leaf!r}.")
            dims.update(zip(old, new, strict=True))
        return leaves, dims

    def _unpacked(self, values: list[Any], extents: list[Any], dims: dict[Dim, Dim]) -> Any:
        is_same_call = all(old is new for old, new in dims.items())

        def filled(like: Tensor, array: Any) -> Tensor:
            x = arrays.made(array, [dims.get(dim, dim) for dim in like.dims], like.dtype)
            x.sparse_dim, x.feature_dim = (dims.get(d, d) for d in (like.sparse_dim, like.marked_feature_dim))  # type: ignore[arg-type]
            return x

        for dim, like, (sizes, width) in zip(_dynamic(self._result_dims), self._sizes, extents, strict=True):
            if not (is_same_call and dim.formula and arrays.is_known(dim)):
                dims[dim] = Dim(filled(like, sizes), name=dim.name, kind=dim.kind)
                lengths.widths[dims[dim]] = int(width)
        rest = iter(values)
        return tree.map_structure(
            lambda x: filled(x, next(rest)) if _is_tensor(x) else dims.get(x, x) if isinstance(x, Dim) else x,
            self._result,
        )


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor)


def _own_dims(leaf: Any) -> list[Dim]:
    return list(leaf.dims) if _is_tensor(leaf) else [leaf] if isinstance(leaf, Dim) else []


def _dynamic(dims: Iterable[Dim]) -> list[Dim]:
    return [dim for dim in dims if dim.size is None]


def _dims_of(leaves: Sequence[Any]) -> list[Dim]:
    """All dims of the leaves, each after those that its lengths depend on."""

    def with_needed(dim: Dim) -> Iterator[Dim]:
        for other in dim.get_size_tensor().dims:
            yield from with_needed(other)
        yield dim

    return list(dict.fromkeys(each for leaf in leaves for dim in _own_dims(leaf) for each in with_needed(dim)))
