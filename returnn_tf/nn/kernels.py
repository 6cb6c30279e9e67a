"""Which native ops the `Target` allows at the place that is being built."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from returnn_tf import native_ops
from returnn_tf.tensor import current_run
from returnn_tf.tensor.tf_internals import note_of, set_note


class Composite(NamedTuple):
    """A marked call: its function's `name`, the parameters that the op's `inputs` go to, and the other arguments."""

    name: str
    inputs: list[str]
    options: dict[str, Any]


def may_use_optional_ops() -> bool:
    """Whether to take a native op that only makes a layer somewhat faster."""
    return current_run().target.ops == "native" and native_ops.is_enabled()


def is_searching_on_cpu() -> bool:
    """Whether this is a step of a search that needs no gradient. The native ops for searches have none."""
    run = current_run()
    return run.site.is_search and not run.train and run.target.device == "cpu"


def may_fuse_search() -> bool:
    """Whether one of our ops may replace several stock ones in a step of a search."""
    return is_searching_on_cpu() and not current_run().site.is_scratch and may_use_optional_ops()


def target_ops() -> AbstractContextManager[None]:
    """In the block, calls of `native_ops` take their fallbacks if the target is for stock ops."""
    return native_ops.twins_only(current_run().target.ops in ("stock", "onnx"))


def optional_ops() -> AbstractContextManager[None]:
    """In the block, calls of `native_ops` take their fallbacks unless the target wants all native ops."""
    return native_ops.twins_only(not may_use_optional_ops())


def composite(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `native_ops` for which ONNX has an operator. For that target, a call stays one marked op."""
    return marked(function) if marks_composites() else function


def marks_composites() -> bool:
    return current_run().target.ops == "onnx" and not current_run().site.is_scratch


def marked(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, called as one op that `composite_of` describes. Arguments that are functions keep their defaults."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        given = {name: x for name, x in given.items() if x is not None and not callable(x)}
        arrays = {name: x for name, x in given.items() if tf.is_tensor(x) or isinstance(x, np.ndarray)}
        inputs = [tf.cast(x, tf.float32) if isinstance(x, np.ndarray) else tf.identity(x) for x in arrays.values()]
        options = {name: np.asarray(x).tolist() for name, x in given.items() if name not in arrays}
        note = json.dumps(Composite(function.__name__.lstrip("_"), list(arrays), options))
        results = _traced(function, note, tuple(tf.TensorSpec(x.shape, x.dtype) for x in inputs))(*inputs)
        set_note(tree.flatten(results)[0].op, "composite", note)
        return results

    return call


def composite_of(op: tf.Operation) -> Composite | None:
    note = note_of(op, "composite")
    return Composite(*json.loads(note)) if note else None


@functools.lru_cache(maxsize=64)
def _traced(function: Callable[..., Any], note: str, specs: tuple[tf.TensorSpec, ...]) -> Any:
    """One trace serves all layers with the same sizes."""
    _, names, options = json.loads(note)

    def fallback(*inputs: tf.Tensor) -> Any:
        with native_ops.twins_only():
            return function(**dict(zip(names, inputs, strict=True)), **options)

    return tf.function(fallback, autograph=False).get_concrete_function(*specs)
