"""Which tensors of a graph were computed from which."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from returnn_tf.base import UserError
from returnn_tf.frontend.backend import current
from returnn_tf.frontend.lowering.backend import LayerGraph
from returnn_tf.frontend.tensor import Tensor

__all__ = ["get_tensor_consumers", "get_tensor_dependencies", "walk_tensor_consumers"]


def get_tensor_dependencies(x: Tensor) -> list[Tensor]:
    """The tensors that `x` was directly computed from. This needs a graph, and one call of rf may take several steps.

    Example:
        >>> def count(x):
        ...     return rf.convert_to_tensor(len(rf.get_tensor_dependencies(x + rf.exp(x))))
        >>> x = rf.convert_to_tensor([1.0, 2.0])
        >>> int(rf.compile(count, x)(x))
        2
    """
    graph = _graph()
    return [graph.tensor(entry) for entry in graph.sources_of(graph.entry(x))]


def get_tensor_consumers(x: Tensor) -> list[Tensor]:
    """The tensors that have so far been computed directly from `x`. This needs a graph.

    Example:
        >>> def total(x):
        ...     rf.neg(x), rf.square(x)
        ...     return sum(rf.get_tensor_consumers(x))
        >>> x = rf.convert_to_tensor([3.0])
        >>> rf.compile(total, x)(x).raw_tensor.tolist()
        [6.0]
    """
    graph = _graph()
    return [graph.tensor(entry) for entry in graph.readers_of(graph.entry(x))]


def walk_tensor_consumers(
    seed: Tensor | Sequence[Tensor],
    *,
    filter_outputs: Callable[[Tensor], bool] | None = None,
    ending_condition: Callable[[Tensor], bool] | None = None,
) -> Iterator[Tensor]:
    """`seed` and all that has been computed from it, each once and the nearest first. This needs a graph.

    Args:
        seed: One tensor or several.
        filter_outputs: The walk passes over a consumer for which this is false, and what lies behind it.
        ending_condition: The walk ends after a tensor for which this is true.

    Example:
        >>> def last(x):
        ...     rf.neg(rf.square(x))
        ...     return [*rf.walk_tensor_consumers(x)][-1]
        >>> x = rf.convert_to_tensor([3.0])
        >>> rf.compile(last, x)(x).raw_tensor.tolist()
        [-9.0]
    """
    queue = [seed] if isinstance(seed, Tensor) else list(seed)
    seen = {_graph().entry(x).name for x in queue}
    for x in queue:
        yield x
        if ending_condition and ending_condition(x):
            return
        for consumer in get_tensor_consumers(x):
            if consumer.name not in seen and (not filter_outputs or filter_outputs(consumer)):
                seen.add(consumer.name)
                queue.append(consumer)


def _graph() -> LayerGraph:
    if not isinstance(graph := current(), LayerGraph):
        raise UserError("only the tensors of a graph know what they were computed from, and this code runs eagerly.")
    return graph
