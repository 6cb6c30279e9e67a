"""What the tasks share: getting a layer's output out of the graph, and a place to write it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.outputs import claimed
from returnn_tf.datasets.core.from_config import STANDARD_NAMES
from returnn_tf.tensor import Dim, RunContext, Tensor, batch_dim

__all__ = ["batch_major", "claim_output", "hold_for_task", "outputs_of_task", "task_inputs"]

_claims: ContextVar[ExitStack | None] = ContextVar("claims", default=None)


def batch_major(
    run: RunContext, output: Tensor, layer: str, beam: Dim | None = None
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The values as [batch, (beam,) dynamic dims..., static dims...], and each dynamic dim's lengths."""
    if batch_dim not in output.dims:
        raise UserError(f"its output {output} has no value for each sequence.", where=f"layer {layer!r}")
    rows = [batch_dim, *filter(None, [beam or output.beam_dim])]
    own = sorted(output.dims_without(*rows), key=lambda dim: (not dim.is_dynamic, dim is output.feature_dim))
    if others := [each for dim in own if dim.is_dynamic for each in run.sizes(dim).dims_without(*rows)]:
        message = f"its lengths differ along {others[0]}, and so a sequence's result is no array."
        raise UserError(message, "If that dim is a beam, use a search.", f"layer {layer!r}")
    values = output.raw_as([*rows, *own])
    shape = tf.shape(values)[: len(rows)]
    return values, [tf.broadcast_to(run.sizes(dim).raw_as(rows), shape) for dim in own if dim.is_dynamic]


@contextmanager
def outputs_of_task() -> Iterator[None]:
    """Outputs that are claimed during the block stay claimed until it ends."""
    with ExitStack() as claims:
        token = _claims.set(claims)
        claims.callback(_claims.reset, token)
        yield


def claim_output(config: Config, path: str | None, *data_keys: str, overwrite: bool = False) -> None:
    """Fail before the work, and not after it, if the result would replace a file or could not be written.

    `data_keys` are the config keys of the datasets that the task reads. Claim before opening them, if that is possible:
    then also files that they name indirectly, as in a list, are known to be inputs.
    """
    overwrite = config.settings.overwrite_outputs or overwrite
    hold_for_task(claimed(path, overwrite=overwrite, inputs=task_inputs(config, *data_keys)))


def hold_for_task(claim: AbstractContextManager[None]) -> None:
    """Enter `claim` until the task ends. Outside a task this only checks that it could be had."""
    with ExitStack() as at_once:
        (_claims.get() or at_once).enter_context(claim)


def task_inputs(config: Config, *data_keys: str) -> list[object]:
    """The config's files, and the options of the datasets under `data_keys` or, by their names, under other keys."""
    specs = [config.settings[key] or ("eval" if key.endswith("_data") else None) for key in data_keys]
    named = [config.settings[spec] for spec in specs if isinstance(spec, str) and spec in STANDARD_NAMES]
    return [config.files, specs, named]
