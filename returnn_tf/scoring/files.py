"""The files that hold references or hypotheses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import has_extension, read_text
from returnn_tf.base.json_text import parse_json
from returnn_tf.base.literals import parse_literal
from returnn_tf.base.text import split_lines, split_words, trim
from returnn_tf.datasets.corpora import Utterance, read_corpus
from returnn_tf.datasets.corpora.formats import corpus_format, lists_transcripts
from returnn_tf.datasets.corpora.manifests import (
    as_name,
    as_seconds,
    as_transcript,
    at_line,
    parse_json_line,
    refuse_duplicates,
    repeated_id,
    rows_with_ids,
)
from returnn_tf.datasets.corpora.utterance import place
from returnn_tf.datasets.files.lists import examples
from returnn_tf.datasets.text.text_dict import is_n_best

__all__ = ["FORMATS", "TextFile", "TimedWord", "best_texts", "read_hypotheses", "read_text_file"]

FORMATS = "corpus", "kaldi", "lines", "py", "json", "ctm"

_JSON_START = re.compile(r'\s*(\[\s*(\{\s*"|\]\s*\Z)|\{\s*"(id|file|text)"\s*:)')
_DICT_START = re.compile(r"""\s*\{\s*(#|\}\s*\Z|u?["'].*["']\s*:)""")
_N_BEST_START = re.compile(r"""\s*\[\((-?\d[\d.e+-]*|float\('-?\w+'\)), ["']""")
_CTM_START = re.compile(r"\s*(;;|\S+[ \t]+\S+[ \t]+\d*\.\d+[ \t]+\d*\.\d+[ \t]+\S+([ \t]+\S+)?[ \t]*(\n|\Z))")


class TimedWord(NamedTuple):
    start: float
    end: float
    text: str
    line: int


@dataclass
class TextFile:
    """A file's content in one of three forms.

    Attributes:
        path: The file.
        format: One of `FORMATS`, or "text" as long as it is open whether that is "kaldi" or "lines".
        by_id: The texts by their ids.
        lines: Or the lines.
        timed_words: Or the words of a CTM file, by recording and channel.
        utterances: Of a corpus, by id.
    """

    path: str
    format: str
    by_id: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    timed_words: dict[tuple[str, str], list[TimedWord]] = field(default_factory=dict)
    utterances: dict[str, Utterance] = field(default_factory=dict)

    def read_as(self, format: str) -> TextFile:
        """A "text" file as "kaldi" or as "lines"."""
        if format == "lines":
            return TextFile(self.path, format, lines=self.lines)
        return TextFile(self.path, format, _by_id(rows_with_ids(enumerate(self.lines, 1), self.path), self.path))


def read_text_file(path: str, format: str | None = None, layer: str | None = None) -> TextFile:
    """Without `format`, the content tells it. The file is read once, so it may be a pipe.

    `layer` chooses among the output layers in a "py" search file.
    """
    if format == "corpus" or (format is None and lists_transcripts(path)):
        utterances = read_corpus(path, needs_text=True, needs_audio=False)
        refuse_duplicates(utterances)
        texts = {each.tag: each.text or "" for each in utterances}
        return TextFile(path, "corpus", texts, utterances={each.tag: each for each in utterances})
    text = read_text(path)
    match format or _format_of(text, path):
        case "py":
            return TextFile(path, "py", best_texts(parse_literal(text, place(path, 0)), path, layer))
        case "json":
            return TextFile(path, "json", _by_id(_json_texts(text, path), path))
        case "ctm":
            return TextFile(path, "ctm", timed_words=_ctm_words(text, path))
    if "\0" in text:
        raise UserError("this is not text: it holds null characters.", "Save it as UTF-8.", place(path, 0))
    lines = _best_of_each_line(text, path) if _N_BEST_START.match(text) else split_lines(text)
    file = TextFile(path, "text", lines=lines)
    return file.read_as(format) if format else file


def read_hypotheses(path: str, format: str | None = None, layer: str | None = None) -> TextFile:
    """Likewise. A manifest is refused, because its texts are references even where it has hypotheses beside them."""
    if format is None and corpus_format(path) not in (None, "list"):
        hint = "Are --refs and --hyps swapped? To score its transcripts, add --hyps-format corpus."
        raise UserError("this is a corpus, and no file of hypotheses.", hint, place(path, 0))
    file = read_text_file(path, format, layer)
    if layer and file.format != "py":
        raise UserError("--layer is for the 'py' file of a search with several output layers.", where=place(path, 0))
    return file


def best_texts(entries: object, path: str, layer: str | None = None) -> dict[str, str]:
    """The text of each tag in the dict of a "py" search file. Of an n-best list, that is the first."""
    if not isinstance(entries, dict) or not all(isinstance(tag, str) for tag in entries):
        raise UserError(f"expected a dict with sequence tags as keys, found {entries!r:.60}.", where=place(path, 0))
    texts = {}
    for tag, item in entries.items():
        with located(f"file {path!r}, sequence {tag!r}"):
            texts[tag] = _best_text(_of_layer(item, layer))
    return texts


def _of_layer(item: object, layer: str | None) -> object:
    """A search with a list of output layers gives a dict by layer for each sequence."""
    by_layer = item if isinstance(item, dict) else {}
    if layer is not None:
        if layer not in by_layer:
            raise unknown("layer", layer, by_layer)
        return by_layer[layer]
    if len(by_layer) > 1:
        hint = "Choose one with `returnn-tf score --layer`."
        raise UserError(f"it has the results of several layers: {examples(by_layer)}.", hint)
    return next(iter(by_layer.values()), item)


def _best_text(item: Any) -> str:
    if not isinstance(item, str) and not is_n_best(item):
        raise UserError(f"expected a text or a list of (score, text), found {item!r:.60}.")
    return item if isinstance(item, str) else item[0][1]


def _best_of_each_line(text: str, path: str) -> list[str]:
    """The "txt" search file of a layer with a beam has an n-best list on each line."""
    texts = []
    for number, line in enumerate(split_lines(text), 1):
        try:
            texts += [_best_text(parse_literal(line, path))] if trim(line) else []
        except UserError as error:
            raise UserError(error.message, error.hint, place(path, number)) from None
    return texts


def _format_of(text: str, path: str) -> str:
    if _JSON_START.match(text) or has_extension(path, ".json", ".jsonl"):
        return "json"
    if _DICT_START.match(text):
        return "py"
    if has_extension(path, ".srt", ".vtt", ".textgrid", ".stm", ".trn"):
        raise UserError("this format is not implemented.", f"The formats are {', '.join(FORMATS)}.", place(path, 0))
    return "ctm" if _CTM_START.match(text) or has_extension(path, ".ctm", ".ctm.gz") else "text"


def _by_id(entries: Iterable[tuple[int, str, str]], path: str) -> dict[str, str]:
    """`entries` are (line, id, text)."""
    texts: dict[str, str] = {}
    lines: dict[str, int] = {}
    for line, name, text in entries:
        if name in texts:
            raise at_line(repeated_id(name, lines[name]), path, line)
        texts[name], lines[name] = text, line
    return texts


def _json_texts(text: str, path: str) -> Iterable[tuple[int, str, str]]:
    """An array of objects, one object, or an object on each line."""
    lines = [(number, line) for number, line in enumerate(split_lines(text), 1) if trim(line)]
    entries: Iterable[tuple[int, Any]]
    if len(lines) > 1 and trim(lines[0][1]).startswith("{") and trim(lines[0][1]).endswith("}"):
        entries = ((number, parse_json_line(line, path, number)) for number, line in lines)
    else:
        whole = parse_json(text, place(path, 0))
        entries = ((0, entry) for entry in (whole if isinstance(whole, list) else [whole]))
    for line, entry in entries:
        with located(place(path, line)):
            if not isinstance(entry, Mapping) or (words := as_transcript(entry.get("text"))) is None:
                raise UserError(f"expected an object with 'id' and 'text', found {entry!r:.60}.")
            name = as_name(entry.get("id", entry.get("file")), "'id'")
        yield line, name, words


def _ctm_words(text: str, path: str) -> dict[tuple[str, str], list[TimedWord]]:
    """The comment `;; NAME CHANNEL no words` stands for a recording in which nothing was heard."""
    words: dict[tuple[str, str], list[TimedWord]] = {}
    for number, line in enumerate(split_lines(text), 1):
        match split_words(line):
            case [";;", name, channel, "no", "words"]:
                words.setdefault((name, channel), [])
            case fields if not fields or fields[0].startswith(";;"):
                pass
            case [name, channel, start, duration, word, *rest] if len(rest) <= 1:
                with located(place(path, number)):
                    begin, seconds = as_seconds(start, "the start"), as_seconds(duration, "the duration")
                words.setdefault((name, channel), []).append(TimedWord(begin, begin + seconds, word, number))
            case _:
                message = f"expected NAME CHANNEL START DURATION WORD [CONFIDENCE], found {line!r:.80}."
                raise UserError(message, where=place(path, number))
    return words
