"""One function of an export, with what is needed to check it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.log import log
from returnn_tf.datasets import Vocabulary
from returnn_tf.export.verification import Arrays
from returnn_tf.tensor import Template

__all__ = ["Function", "Signature", "Tensors", "on_arrays", "traced"]

Tensors = dict[str, tf.Tensor]
Function = Callable[[Tensors], Tensors]


@dataclasses.dataclass(frozen=True)
class Signature:
    """`function` is exported. `reference` computes the same as the config's tasks do.

    `example` turns a batch of the data keys in `templates` into inputs for both. `vocabularies` are those of the
    outputs that hold labels.

    A signature that `starts_decoder` is checked together with `step`, which has no reference of its own. Its reference
    is the model's `own_search`. One that `takes_pieces` is checked on many calls, whose pieces make up the example.
    """

    inputs: Mapping[str, tf.TensorSpec]
    function: Function
    reference: Callable[[Arrays], Arrays] | None
    templates: Mapping[str, Template]
    example: Callable[[Arrays], Arrays] = dict
    vocabularies: Mapping[str, Vocabulary] = dataclasses.field(default_factory=dict)
    resources: Sequence[object] = ()  # the look-up tables of `function`
    starts_decoder: bool = False
    sample_rates: Mapping[str, int] = dataclasses.field(default_factory=dict)  # of the inputs that take audio
    takes_pieces: bool = False

    def traced(self, name: str) -> Any:
        """The concrete function, whose inputs and outputs are logged."""
        function = traced(name, self.function, self.inputs)
        log.info("%s: %s -> %s", name, _described(self.inputs), _described(function.structured_outputs))
        return function


def traced(name: str, function: Function, inputs: Mapping[str, tf.TensorSpec]) -> Any:
    """The concrete `function`, whose placeholders have the names of the `inputs`."""

    def call(tensors: Tensors) -> Tensors:
        return function(tensors)

    call.__name__ = name
    specs = {key: tf.TensorSpec(spec.shape, spec.dtype, key) for key, spec in inputs.items()}
    return tf.function(call, autograph=False).get_concrete_function(specs)


def _described(tensors: Mapping[str, Any]) -> str:
    """A decoder's context and state may have a hundred parts, which are not listed."""
    parts = (
        f"{key.partition('_')[0]}_*"
        if key.startswith(("context_", "state_"))
        else f"{key} [{', '.join(str(size or '?') for size in x.shape)}]"
        for key, x in sorted(tensors.items())
    )
    return ", ".join(dict.fromkeys(parts))


def on_arrays(function: Function) -> Callable[[Arrays], Arrays]:
    def call(arrays: Arrays) -> Arrays:
        outputs = function({name: tf.constant(array) for name, array in arrays.items()})
        return {name: output.numpy() for name, output in outputs.items()}

    return call
