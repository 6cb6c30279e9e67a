"""How far weights in bfloat16 or int8 move a model's outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from returnn_tf.check.probe import Probe, Reading
from returnn_tf.check.report import Outcome, Status
from returnn_tf.export.samples import Sample
from returnn_tf.native_ops import WeightsDtype
from returnn_tf.tensor import Target

__all__ = ["check_weights"]

_TOO_FAR = 0.1
_IMPOSSIBLE = 1e8  # Beyond this, a number only says that something is ruled out.


def check_weights(probe: Probe, samples: Sequence[Sample], chosen: WeightsDtype) -> Outcome:
    """Compare the outputs with those of smaller weights: of the `chosen` type or, if that loses nothing, of both."""
    is_chosen = Target(weights=chosen).rounds_weights
    exact, lines, worst = probe.read(samples), [], (0.0, "")
    for dtype in [chosen] if is_chosen else ["bfloat16", "int8"]:
        target = Target("cpu", keeps_packed_weights=True, weights=dtype)  # type: ignore[arg-type]
        rounded = dataclasses.replace(probe, target=target).read(samples)
        worst = share, layer = max(_movements(exact, rounded), default=(0.0, ""))
        line = f"{dtype} moves {layer!r} by {100 * share:.3g}%" if share else f"{dtype} moves no output"
        if before := sum(exact.losses.values()):
            line += f" and the loss by {100 * (sum(rounded.losses.values()) - before) / abs(before):+.2g}%"
        lines.append(line)
    if is_chosen and not worst[0] <= _TOO_FAR:
        return Outcome(Status.FINDING, lines[0], worst[1], "Score a dev set with and without 'weights_dtype'.")
    return Outcome(Status.OK, "; ".join(lines))


def _movements(exact: Reading, rounded: Reading) -> list[tuple[float, str]]:
    """For each layer of floats, the norm of its change over its own norm. For labels, the share that has changed."""
    found = []
    for name, before in exact.layers.items():
        after = rounded.layers[name]
        if before.shape != after.shape:  # A search has found labels of another length.
            continue
        if before.dtype.kind == "f":
            real = np.abs(before) < _IMPOSSIBLE
            if size := np.linalg.norm(before[real]):
                found.append((float(np.linalg.norm(after[real] - before[real]) / size), name))
        elif before.size:
            found.append((float(np.mean(before != after)), name))
    return found
