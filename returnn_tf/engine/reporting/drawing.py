"""A network as a picture: SVG with a row for each layer, or a graph for Graphviz."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from returnn_tf.base import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import write_text

__all__ = ["Box", "draw"]

_COLOURS = {None: "#ffffff", "before": "#dcecfb", "inside": "#fde3c2", "after": "#dff2dc"}
_ROW, _LANE, _CHARACTER = 20, 7, 7.3  # in pixels


class Box(NamedTuple):
    """A layer or an input. `reads` names other boxes, each with whether it is their value of the step before."""

    name: str
    kind: str
    output: str
    place: str | None
    reads: Sequence[tuple[str, bool]]

    @property
    def note(self) -> str:
        return f"{self.place} the loop" if self.place else ""


def draw(boxes: Sequence[Box], path: PathLike) -> None:
    """The suffix of `path` gives the format."""
    render = {".svg": _svg, ".dot": _dot, ".gv": _dot}.get(Path(path).suffix.lower())
    if not render:
        raise UserError(f"cannot draw to {str(path)!r}.", "End its name in .svg or, for Graphviz, in .dot.")
    write_text(path, "\n".join([*render(boxes), ""]))


def _dot(boxes: Sequence[Box]) -> list[str]:
    numbers = {box.name: number for number, box in enumerate(boxes)}
    lines = ['node [shape=box, style="filled,rounded", fontname=Helvetica]']
    for number, box in enumerate(boxes):
        label = "<br/>".join(_escaped(text) for text in (box.name, box.kind, box.output, box.note) if text)
        lines.append(f'{number} [label=<{label.replace("]", "&#93;")}>, fillcolor="{_COLOURS[box.place]}"]')
        for name, is_previous in box.reads:
            lines.append(f"{numbers[name]} -> {number}" + " [style=dashed, constraint=false]" * is_previous)
    return ["digraph network {", *(f"  {line}" for line in lines), "}"]


def _svg(boxes: Sequence[Box]) -> list[str]:
    """As in a commit graph, each value runs along a lane on the left, from its dot to an arrow at each reader."""
    rows = {box.name: row for row, box in enumerate(boxes)}
    readers: dict[tuple[int, bool], list[int]] = {}
    for row, box in enumerate(boxes):
        for name, is_previous in box.reads:
            readers.setdefault((rows[name], is_previous), []).append(row)
    lanes = _lanes(readers)
    left = _LANE * (max(lanes.values(), default=0) + 4)
    texts = [(box.name, box.kind, box.note, box.output) for box in boxes]
    starts = [left + 10.0]
    for column in zip(*texts, strict=True):
        starts.append(starts[-1] + _CHARACTER * (max(map(len, column)) + 2))
    size = f'width="{starts[-1]:.0f}" height="{_ROW * len(boxes)}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">']
    for row, box in enumerate(boxes):
        lines.append(f'<rect y="{_ROW * row}" width="100%" height="{_ROW}" fill="{_COLOURS[box.place]}"/>')
        cells = zip(starts, texts[row], strict=False)
        lines += [f'<text x="{x:.0f}" y="{_ROW * row + 14}">{_escaped(text)}</text>' for x, text in cells if text]
    for (source, is_previous), lane in lanes.items():
        x, start = left - _LANE * (lane + 2), _ROW * source + 14
        ends = [_ROW * row + 6 for row in readers[source, is_previous]]
        path = f"M{left} {start}H{x}M{x} {min(start, *ends)}V{max(start, *ends)}"
        path += "".join(f"M{x} {y}H{left}m-4 -3l4 3l-4 3" for y in ends)
        style = f'stroke="hsl({lane * 137 % 360},65%,35%)"' + ' stroke-dasharray="3 2"' * is_previous
        lines += [f'<path d="{path}" fill="none" {style}/>', f'<circle cx="{left}" cy="{start}" r="2.5"/>']
    return [*lines, "</svg>"]


def _lanes(readers: Mapping[tuple[int, bool], Sequence[int]]) -> dict[tuple[int, bool], int]:
    """Short connections get the inner lanes. Two share a lane if their stretches of half rows do not overlap."""
    spans = {key: (min(ends := [2 * key[0] + 1, *(2 * r for r in rows)]), max(ends)) for key, rows in readers.items()}
    taken: list[set[int]] = []
    lanes = {}
    for key, (first, last) in sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]):
        stretch = range(first, last + 1)
        lanes[key] = next((lane for lane, used in enumerate(taken) if used.isdisjoint(stretch)), len(taken))
        if lanes[key] == len(taken):
            taken.append(set())
        taken[lanes[key]].update(stretch)
    return lanes


def _escaped(text: str) -> str:
    return html.escape(re.sub(r"[\x00-\x1f]", " ", text))
