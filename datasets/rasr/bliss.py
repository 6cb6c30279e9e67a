"""Corpora in RASR's XML format, Bliss: recordings, their segments, and what is said in them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.text import split_words
from returnn_tf.datasets.files.lists import named_file
from returnn_tf.datasets.rasr.xml_events import xml_events

__all__ = ["Segment", "read_segments"]

_MAX_INCLUDE_DEPTH = 16
_SECTIONS = "corpus", "subcorpus", "recording"
_ENTRIES = "segment", "recording", "speaker-description", "condition-description", "include"


class Segment(NamedTuple):
    """`name` is the sequence tag: corpus/[subcorpus/...]recording/segment. Times are seconds; `end` may be inf."""

    name: str
    orth: str
    audio: str
    start: float
    end: float
    track: int | None
    speaker: str | None


@dataclass
class _Section:
    """A corpus, subcorpus or recording that is being read."""

    element: Element
    name: str
    speaker: str | None
    audio: str | None = None
    segment_names: set[str] = field(default_factory=set)


def read_segments(path: PathLike) -> Iterator[Segment]:
    """The segments in file order, lazily, with those of included files in their place."""
    return _read(Path(path), None, 0)


def _read(path: Path, includer: _Section | None, depth: int) -> Iterator[Segment]:
    sections: list[_Section] = []
    parents: list[Element] = []
    last = None
    with located(f"file {str(path)!r}"):
        try:
            for starts, element in xml_events(path, "corpus", _ENTRIES):
                if starts:
                    parents.append(element)
                    if element.tag in _SECTIONS:
                        sections.append(_section(element, sections[-1] if sections else includer, path))
                    continue
                parents.pop()
                if element.tag in _SECTIONS:
                    sections.pop()
                if parents and parents[-1] is sections[-1].element:
                    for last in _child(element, sections[-1], path, depth):
                        yield last
                    parents[-1].remove(element)
        except UserError as error:
            if last and not error.where:
                error.where.append(f"after segment {last.name!r}")
            raise


def _section(element: Element, outer: _Section | None, path: Path) -> _Section:
    if outer and element.tag == "corpus":  # An included corpus adds no part to the names.
        return _Section(element, outer.name, outer.speaker)
    name = _attribute(element, "name")
    section = _Section(element, f"{outer.name}/{name}" if outer else name, outer.speaker if outer else None)
    if element.tag == "recording":
        section.audio = str(named_file(audio, inside=path)) if (audio := element.get("audio")) else ""
    return section


def _child(element: Element, section: _Section, path: Path, depth: int) -> Iterator[Segment]:
    if element.tag == "segment":
        yield _segment(element, section)
    elif element.tag == "speaker":
        section.speaker = _attribute(element, "name")
    elif element.tag == "include":
        if depth >= _MAX_INCLUDE_DEPTH:
            raise UserError(f"includes nest more than {_MAX_INCLUDE_DEPTH} deep.", "Does a file include itself?")
        yield from _read(path.parent / _attribute(element, "file"), section, depth + 1)


def _segment(element: Element, recording: _Section) -> Segment:
    if recording.audio is None:
        raise UserError(f"a <segment> in {recording.name!r} stands outside any <recording>.")
    name = element.get("name", str(len(recording.segment_names) + 1))
    while name in recording.segment_names and "name" not in element.attrib:
        name += "+"
    full_name = f"{recording.name}/{name}"
    with located(f"segment {full_name!r}"):
        if name in recording.segment_names:
            raise UserError("its recording has two segments of this name.")
        recording.segment_names.add(name)
        start, end, track = _span(element)
        orth, speaker = element.find("orth"), element.find("speaker")
        text = "" if orth is None else " ".join(split_words(_text(orth)))
        speaker_name = recording.speaker if speaker is None else _attribute(speaker, "name")
        return Segment(full_name, text, recording.audio, start, end, track, speaker_name)


def _span(segment: Element) -> tuple[float, float, int | None]:
    try:
        start, end = float(segment.get("start", 0)), float(segment.get("end", math.inf))
        track = int(segment.attrib["track"]) if "track" in segment.attrib else None
        if 0 <= start <= end and start < math.inf and (track or 0) >= 0:
            return start, end, track
    except ValueError:
        pass
    raise UserError(f"expected seconds with 0 <= start <= end, and a track from 0, found {segment.attrib!r:.120}.")


def _text(element: Element) -> str:
    """Markup is reduced to its text, and alternatives to the first."""
    if element.tag == "alternatives":
        return _text(element[0]) if len(element) else ""
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)


def _attribute(element: Element, name: str) -> str:
    """It may be empty."""
    if (value := element.get(name)) is None:
        raise UserError(f"a <{element.tag}> lacks the attribute {name!r}.")
    return value
