"""Values that come from the positions and the lengths of time dims, and from no frame.

rf writes masks, positional encodings and the indices of windows with plain arithmetic. Following that arithmetic shows
which of them a stream can make before it knows its length.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from returnn_tf.network.graph import Node
from returnn_tf.streaming.timing import Length
from returnn_tf.tensor import Template

__all__ = ["Linear", "is_mask", "linear_after"]

_PASS_ON = "cast", "copy", "expand_dims", "identity", "reinterpret_data", "transpose"


@dataclasses.dataclass(frozen=True)
class Linear:
    """`per_position * t + per_length * length + offset`, where t counts along the value's dynamic dim.

    The offset may vary along the other dims, from `low` to `high`. The sum may then be clipped: from below at 0 if it
    `is_floored`, and from above at the last frame of a dim with the length `ceiling`.
    """

    per_position: int = 0
    per_length: int = 0
    length: Length | None = None
    low: int = 0
    high: int = 0
    is_floored: bool = False
    ceiling: Length | None = None

    @property
    def is_clipped(self) -> bool:
        return self.is_floored or self.ceiling is not None

    @property
    def number(self) -> int | None:
        """Its value, if it has only one."""
        return self.low if self == Linear(low=self.low, high=self.low) else None

    @property
    def is_distance(self) -> bool:
        """Whether it counts from the distance between the last and the first frame, as relative positions do."""
        return self == Linear(1, -1, self.length, 1, 1)

    def times(self, factor: int) -> Linear:
        low, high = sorted([self.low * factor, self.high * factor])
        return Linear(self.per_position * factor, self.per_length * factor, self.length, low, high)

    def plus(self, other: Linear) -> Linear | None:
        if self.length and other.length and self.length != other.length:
            return None
        factors = self.per_position + other.per_position, self.per_length + other.per_length
        return Linear(*factors, self.length or other.length, self.low + other.low, self.high + other.high)


def linear_after(node: Node, sources: list[Linear | None], output: Template) -> Linear | None:
    """What a layer of integer arithmetic makes of its `sources`. None for any other."""
    name, options = node.spec.name, node.options
    if not output.dtype.startswith("int"):
        return None
    if name == "constant":
        values = np.asarray(options.get("value", 0))
        is_fixed = values.size and not (values.ndim and any(dim.is_dynamic for dim in output.dims))
        return Linear(low=int(values.min()), high=int(values.max())) if is_fixed else None
    if name in ("range_in_axis", "range_from_length"):
        size = output.dims[0].size
        return Linear(per_position=1) if size is None else Linear(high=size - 1)
    known = [each for each in sources if each]
    if len(known) < len(sources) or options.get("with_bias"):
        return None
    if name == "combine" and len(known) == 2 and not options.get("activation"):
        return _combined(options["kind"], *known)
    if name == "activation" and options["activation"] == "negative" and len(known) == 1:
        return _combined("mul", known[0], Linear(low=-1, high=-1))
    return known[0] if name in _PASS_ON and len(known) == 1 else None


def _combined(kind: str, a: Linear, b: Linear) -> Linear | None:
    if kind == "maximum" and b == Linear():
        return dataclasses.replace(a, is_floored=True)
    if kind == "minimum" and not (a.length or a.is_clipped):
        is_last_frame = dataclasses.replace(b, is_floored=False) == Linear(0, 1, b.length, -1, -1)
        return dataclasses.replace(a, ceiling=b.length) if is_last_frame else None
    if a.is_clipped or b.is_clipped:
        return None
    if kind in ("add", "sub", "subtract"):
        return a.plus(b if kind == "add" else b.times(-1))
    if kind in ("mul", "multiply"):
        return a.times(b.number) if b.number is not None else None if a.number is None else b.times(a.number)
    return None


def is_mask(node: Node, sources: list[Linear | None], length: Length) -> bool:
    """Whether the layer compares positions with a length, and is true for each real frame of a dim with this one."""
    kind = node.options.get("kind") if node.spec.name == "compare" and "value" not in node.options else None
    if kind not in ("less", "greater") or len(sources) != 2:
        return False
    at, end = sources if kind == "less" else sources[::-1]
    if not (at and end and end.length) or at.length or at.is_clipped or end != Linear(0, 1, end.length):
        return False
    if length.rate * at.per_position != end.length.rate:
        return False
    totals = np.arange(max(length.onset, end.length.onset) + 2 * math.lcm(length.period, end.length.period))
    counts = length.of(totals)
    return bool(np.all((counts == 0) | ((counts - 1) * at.per_position + at.high < end.length.of(totals))))
