"""The interface of a model that runs a step at a time, while its caller keeps the state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import tensorflow as tf

__all__ = ["Context", "Outputs", "State", "Stepper"]

Context = dict[str, tf.Tensor]
"""What is computed once for a batch of sequences, such as an encoder's output. Each step gets it unchanged."""
State = dict[str, tf.Tensor]
"""What changes from step to step. Each entry has a row for each hypothesis, so a caller can repeat and gather rows."""
Outputs = dict[str, tf.Tensor]


class Stepper(Protocol):
    """A decoder, a language model or a streaming recognizer as two pure functions.

    Both add their ops to the current graph, so call them in a `tf.function` or a `tf.Graph`. They keep nothing between
    calls: an exporter decides whether context and state travel as arguments or lie in variables.
    """

    @property
    def state_spec(self) -> Mapping[str, tf.TensorSpec]:
        """The shape and type of each entry of the state."""

    def start(self, inputs: Mapping[str, tf.Tensor]) -> tuple[Context, State]:
        """The context of a batch, and the state before the first step, with a row for each sequence."""

    def step(self, context: Context, state: State, inputs: Mapping[str, tf.Tensor]) -> tuple[Outputs, State]:
        """The outputs for the `inputs` of one step, and the state after it."""
