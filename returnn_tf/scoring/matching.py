"""Find the hypothesis of each reference: by id, by time or by line. Where that is in doubt, the user has to say."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.text import split_words, trim
from returnn_tf.datasets.corpora import Utterance
from returnn_tf.datasets.corpora.text_files import first_words, starts_with_ids
from returnn_tf.datasets.corpora.utterance import place, stem
from returnn_tf.datasets.files.lists import examples
from returnn_tf.scoring.files import TextFile, TimedWord
from returnn_tf.scoring.words import normalized

__all__ = ["Matching", "Pair", "match"]

_FINAL_NUMBER = re.compile(r"\d{1,9}\Z")
_LINES_TO_COMPARE = 40
_UNLIKE, _ALIKE = 0.4, 0.6  # shares of the words that two texts have in common


class Pair(NamedTuple):
    """`id` is the reference's, or else the number of its line."""

    id: str
    reference: str
    hypothesis: str
    speaker: str | None = None


class Matching(NamedTuple):
    """The `pairs`, and the `method` that found them. `missing` references got no words; `extra` hypotheses no pair."""

    pairs: list[Pair]
    method: str
    missing: list[str]
    extra: list[str]


def match(references: TextFile, hypotheses: TextFile, *, allow_missing: bool, allow_extra: bool) -> Matching:
    """A pair for each reference, in their order."""
    is_stated = "lines" in (references.format, hypotheses.format)
    references, hypotheses = _settled(references, hypotheses)
    if "lines" in (references.format, hypotheses.format):
        pairs = _by_line(references, hypotheses)
        if not is_stated:
            if hypotheses.by_id and not _are_numbered_in_order(hypotheses.by_id):
                message = "its lines have no ids, but those of the hypotheses have."
                hint = "If both are in the same order, add --refs-format lines."
                raise UserError(message, hint, place(references.path, 0))
            _refuse_other_order(pairs, hypotheses.path)
        return Matching(pairs, "line", [], [])
    if references.format == "ctm":
        references = TextFile(references.path, "ctm", _by_recording(references))
    if hypotheses.format == "ctm":
        method, found = "recording and time", _by_time(references, hypotheses)
    else:
        method, found = _by_id(references, _with_spaces(hypotheses.by_id, references.by_id))
    expected = references.by_id
    missing, extra = [name for name in expected if name not in found], [name for name in found if name not in expected]
    with located(place(hypotheses.path, 0)):
        if found and len(missing) == len(expected):
            message = f"none of its ids is that of a reference: it has {examples(found)}."
            hint = "If its lines have no ids, add --hyps-format lines."
            raise UserError(message, f"The references have {examples(expected)}. {hint}")
        if missing and not allow_missing:
            message = f"it has no hypothesis for {len(missing)} of {len(expected)} references: {examples(missing)}."
            raise UserError(message, "With --allow-missing, all their words count as deleted.")
        if extra and not allow_extra:
            message = f"{len(extra)} of its hypotheses have no reference: {examples(extra)}."
            raise UserError(message, "With --allow-extra, they are left out.")
    pairs = [Pair(name, text, found.get(name, ""), _speaker(references, name)) for name, text in expected.items()]
    return Matching(pairs, method, missing, extra)


def _speaker(references: TextFile, name: str) -> str | None:
    return references.utterances[name].speaker if name in references.utterances else None


# Whether the lines of a text file start with ids


def _settled(references: TextFile, hypotheses: TextFile) -> tuple[TextFile, TextFile]:
    references, hypotheses = (
        file.read_as("kaldi") if file.format == "text" and starts_with_ids(file.lines) else file
        for file in (references, hypotheses)
    )
    if references.format == "text":
        references = references.read_as(_kind_of_text(references, hypotheses, "--refs-format"))
    if hypotheses.format == "text":
        hypotheses = hypotheses.read_as(_kind_of_text(hypotheses, references, "--hyps-format"))
    return references, hypotheses


def _kind_of_text(file: TextFile, other: TextFile, flag: str) -> str:
    """For a file whose first words do not look like ids by themselves."""
    firsts = first_words(file.lines)
    if not firsts:
        return "kaldi" if other.format != "lines" and not file.lines else "lines"
    distinct = set(firsts)
    ids = {*other.by_id, *(name for name, _ in other.timed_words), *map(stem, other.by_id)}
    shared = ids & distinct
    if 2 * len(shared) > min(len(firsts), len(other.by_id or other.timed_words)) or distinct <= ids:
        # A clip may be named by the word that is said in it.
        if 2 * len(shared.intersection(first_words(list(other.by_id.values())))) <= len(shared):
            return "kaldi"
    elif not _may_have_ids(file.lines, other):
        return "lines"
    message = f"cannot tell whether its lines start with ids or with words: {examples(firsts)}."
    raise UserError(message, f"Add {flag} kaldi for ids, or {flag} lines.", place(file.path, 0))


def _may_have_ids(lines: list[str], other: TextFile) -> bool:
    """Whether the first words are numbers, could be the ids of the other file too, or stand before its first words."""
    partners = other.lines or list(other.by_id.values())
    firsts, others = first_words(lines), first_words(partners)
    if len(set(firsts)) < len(firsts):
        return False
    if other.format == "text" and (set(firsts) <= set(others) or set(others) <= set(firsts)) and others:
        return True
    rows = [(split_words(line), split_words(partner)[:1]) for line, partner in zip(lines, partners, strict=False)]
    num_equal, num_shifted = (sum(words[at : at + 1] == start for words, start in rows if start) for at in (0, 1))
    return num_shifted > max(num_equal, len(rows) / 2) or (not num_equal and all(map(str.isdigit, firsts)))


def _word_set(text: str) -> set[str]:
    return set(normalized(split_words(text), ignore_case=True, ignore_punctuation=True))


# By line


def _by_line(references: TextFile, hypotheses: TextFile) -> list[Pair]:
    """The side with ids, if there is one, counts in its order."""
    for file in references, hypotheses:
        if file.format == "ctm":
            message = "a CTM file cannot be matched with lines that have no ids."
            raise UserError(message, "Give the other side as a corpus or as Kaldi's `text`.", place(file.path, 0))
    expected, found = (file.lines or list(file.by_id.values()) for file in (references, hypotheses))
    count = len(references.by_id or hypotheses.by_id) or min(len(expected), len(found))
    # An editor may have left empty lines at the end.
    if min(len(expected), len(found)) < count or any(map(trim, expected[count:] + found[count:])):
        message = f"it has {len(found)} hypotheses, but {references.path!r} has {len(expected)} references."
        hint = "Without ids they are matched by line, and a hypothesis without words needs an empty line."
        raise UserError(message, hint, place(hypotheses.path, 0))
    names = list(references.by_id or hypotheses.by_id or map(str, range(1, count + 1)))
    return [Pair(name, expected[row], found[row], _speaker(references, name)) for row, name in enumerate(names)]


def _are_numbered_in_order(ids: Iterable[str]) -> bool:
    """As "line-0", "line-1" and so on are, the tags of a text corpus."""
    numbers = [int(found[0]) if (found := _FINAL_NUMBER.search(name)) else None for name in ids]
    return numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _refuse_other_order(pairs: list[Pair], path: str) -> None:
    """The order is wrong if most hypotheses are unlike their own reference, and each much like another one."""
    rows = [row for row, pair in enumerate(pairs) if trim(pair.hypothesis)]
    found = {row: _word_set(pairs[row].hypothesis) for row in rows[:: max(len(rows) // _LINES_TO_COMPARE, 1)]}
    unlike = [row for row, words in found.items() if _likeness(words, _word_set(pairs[row].reference)) < _UNLIKE]
    if 2 * len(unlike) <= len(found):
        return
    expected = [_word_set(pair.reference) for pair in pairs]
    moves = {}  # by the reference, so that a poor model which says one thing over and over counts once
    for row in unlike:
        likeness = [_likeness(found[row], words) for words in expected]
        if max(likeness) >= _ALIKE:
            moves[likeness.index(max(likeness))] = row
    if len(moves) > max(len(found) / 2, 1):
        other, row = next(iter(moves.items()))
        message = f"it seems to be in another order: hypothesis {row + 1} is like reference {other + 1}."
        hint = "Give both sides ids. If the order is right, add --hyps-format or --refs-format lines."
        raise UserError(message, hint, place(path, 0))


def _likeness(words: set[str], others: set[str]) -> float:
    return len(words & others) / max(len(words | others), 1)


# By id


def _with_spaces(found: dict[str, str], tags: Collection[str]) -> dict[str, str]:
    """An id in Kaldi's `text` has "_" where its tag has spaces."""
    spelled = {"_".join(split_words(tag)): tag for tag in tags if " " in tag and tag not in found}
    return {name if name in tags else spelled.get(name, name): text for name, text in found.items()}


def _by_id(references: TextFile, found: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The method, and the hypotheses under the references' ids. A transcribed file is named by its path."""
    if not found.keys().isdisjoint(references.by_id):
        return "id", found
    utterances = references.utterances.values()
    namings: list[tuple[str, Callable[[str], str], Iterable[tuple[str, str]]]] = [
        ("audio file", os.path.realpath, ((os.path.realpath(each.file), each.tag) for each in utterances)),
        ("recording", str, ((each.ctm_name[0], each.tag) for each in utterances)),
        ("file name", stem, ((name, name) for name in references.by_id if not utterances)),
    ]
    for method, key_of, named in namings:
        entries, keys = list(named), list(map(key_of, found))
        ids = dict(entries)
        if len(ids) == len(entries) and len(set(keys)) == len(keys) and not ids.keys().isdisjoint(keys):
            return method, {ids.get(key, name): text for key, (name, text) in zip(keys, found.items(), strict=True)}
    return "id", found


# By time


def _by_recording(file: TextFile) -> dict[str, str]:
    """A recording with several channels has the ids NAME-CHANNEL."""
    channels = Counter(name for name, _ in file.timed_words)
    return {
        name if channels[name] == 1 else f"{name}-{channel}": _text(words)
        for (name, channel), words in file.timed_words.items()
    }


def _by_time(references: TextFile, hypotheses: TextFile) -> dict[str, str]:
    """The words under the references' ids. A CTM file may name recordings, or the utterances themselves."""
    if not references.utterances:
        return _by_id(references, _by_recording(hypotheses))[1]
    recordings: dict[str, dict[str, list[Utterance]]] = {}
    for utterance in references.utterances.values():
        name, channel = utterance.ctm_name
        recordings.setdefault(name, {}).setdefault(channel, []).append(utterance)
    stems = Counter(map(stem, recordings))
    by_stem = {stem(name): channels for name, channels in recordings.items() if stems[stem(name)] == 1}
    num_channels, found = Counter(name for name, _ in hypotheses.timed_words), dict[str, str]()
    for (name, channel), words in hypotheses.timed_words.items():
        channels = recordings.get(name) or ({} if name in references.by_id else by_stem.get(name, {}))
        is_single = num_channels[name] == 1
        # Tools differ in what they call the only channel.
        segments = next(iter(channels.values())) if is_single and len(channels) == 1 else channels.get(channel)
        if segments:
            texts = _in_segments(words, segments, hypotheses.path)
        else:
            texts = {name if is_single else f"{name}-{channel}": _text(words)}
        if twice := found.keys() & texts.keys():
            raise UserError(f"it has words for {min(twice)!r} under two names.", where=place(hypotheses.path, 0))
        found |= texts
    return found


def _in_segments(words: list[TimedWord], segments: list[Utterance], path: str) -> dict[str, str]:
    """A word goes to the segment that its middle is deepest in, or else nearest to."""
    starts = np.array([segment.start for segment in segments])
    ends = np.array([np.inf if segment.end is None else segment.end for segment in segments])
    assigned: list[list[TimedWord]] = [[] for _ in segments]
    for word in words:
        if len(holders := np.flatnonzero((starts <= word.start) & (word.end <= ends) & (word.start < ends))) > 1:
            names = " and ".join(repr(segments[index].tag) for index in holders[:2])
            message = f"by its time, {word.text!r} could belong to {names}."
            raise UserError(message, "Score the JSON or the txt output.", place(path, word.line))
        middle = (word.start + word.end) / 2
        assigned[holders[0] if len(holders) else np.minimum(middle - starts, ends - middle).argmax()].append(word)
    return {segment.tag: _text(own) for segment, own in zip(segments, assigned, strict=True)}


def _text(words: Collection[TimedWord]) -> str:
    return " ".join(word.text for word in sorted(words, key=lambda word: word.start))
