"""The result of scoring, as JSON and for reading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from returnn_tf.base.errors import UserError
from returnn_tf.base.memory import collector_paused
from returnn_tf.datasets.files.lists import examples
from returnn_tf.scoring.matching import Matching
from returnn_tf.scoring.measures import MAX_CHARACTERS, Counts, Step, align, bleu, character_counts, confidence_interval
from returnn_tf.scoring.words import as_words, normalized

__all__ = ["as_text", "score"]

_WIDTH = 100


@collector_paused()
def score(
    matching: Matching,
    *,
    ignore_case: bool,
    ignore_punctuation: bool,
    ignore_spaces: bool,
    seed: int,
    bleu_tokenizer: str,
) -> dict[str, Any]:
    """All results as plain values, which docs/guide/scoring.md describes."""
    pairs, options = matching.pairs, {"ignore_case": ignore_case, "ignore_punctuation": ignore_punctuation}
    for pair in pairs:
        if max(len(pair.reference), len(pair.hypothesis)) > MAX_CHARACTERS:
            message = f"its text has more than {MAX_CHARACTERS:,} characters."
            raise UserError(message, "Score it in parts.", f"utterance {pair.id!r}")
    expected = [normalized(words, **options) for words in as_words([pair.reference for pair in pairs], "references")]
    found = [normalized(words, **options) for words in as_words([pair.hypothesis for pair in pairs], "hypotheses")]
    if not any(expected):
        raise UserError("the references hold no words.")
    references, hypotheses = list(map(" ".join, expected)), list(map(" ".join, found))
    alignments = list(map(align, expected, found))
    words = list(map(Counts.of, alignments))
    gap = "" if ignore_spaces else " "
    characters = list(map(character_counts, map(gap.join, expected), map(gap.join, found)))
    confusions = Counter(step for steps in alignments for step in steps if step[0] != step[1])
    return {
        "wer": _error_rate(words, seed),
        "cer": _error_rate(characters, seed),
        "bleu": bleu(references, hypotheses, bleu_tokenizer),
        "matched_by": matching.method,
        "missing": matching.missing,
        "extra": matching.extra,
        **options,
        "ignore_spaces": ignore_spaces,
        "seed": seed,
        "confusions": [
            {"reference": step[0], "hypothesis": step[1], "count": count} for step, count in confusions.most_common()
        ],
        "utterances": [
            {"id": pair.id, "speaker": pair.speaker, "errors": counts.errors, **counts._asdict(), "alignment": steps}
            for pair, counts, steps in zip(pairs, words, alignments, strict=True)
        ],
    }


def _error_rate(counts: Sequence[Counts], seed: int) -> dict[str, Any]:
    sums = Counts(*map(sum, zip(*counts, strict=True)))
    interval = confidence_interval(counts, seed)
    return {"percent": 100 * sums.errors / sums.total, "interval": interval, "errors": sums.errors, **sums._asdict()}


def as_text(result: dict[str, Any], *, num_confusions: int, num_alignments: int) -> str:
    """The report on what `score` gave."""
    wrong = sorted((each for each in result["utterances"] if each["errors"]), key=lambda each: -each["errors"])
    sections = [_summary(result, len(wrong)), *_confusions(result["confusions"], num_confusions)]
    if shown := wrong[:num_alignments]:
        sections.append([f"Alignments with the most errors ({len(shown)} of {len(wrong)})"])
        sections += map(_alignment, shown)
    return "\n\n".join("\n".join(line.rstrip() for line in section) for section in sections)


def _summary(result: dict[str, Any], num_wrong: int) -> list[str]:
    lines = []
    for key, unit in ("wer", "word"), ("cer", "character"):
        rate = result[key]
        interval = "  (95% interval {:.2f} to {:.2f})".format(*rate["interval"]) if rate["interval"] else ""
        kinds = ", ".join(_counted(rate[f"{kind}s"], kind) for kind in ("substitution", "deletion", "insertion"))
        lines.append(f"{key.upper()}  {rate['percent']:6.2f}%{interval}")
        lines.append(f"      {_errors_in(rate, unit)}: {kinds}")
    lines += [f"BLEU {result['bleu']['score']:6.2f}   ({result['bleu']['signature']})", ""]
    utterances = _counted(len(result["utterances"]), "utterance")
    lines.append(f"{utterances}, matched by {result['matched_by']}; {num_wrong} with errors.")
    if missing := result["missing"]:
        lines.append(f"{len(missing)} have no hypothesis, and count as deleted: {examples(missing)}.")
    if extra := result["extra"]:
        lines.append(f"{len(extra)} hypotheses have no reference, and are left out: {examples(extra)}.")
    if ignored := [name for name in ("case", "punctuation") if result[f"ignore_{name}"]]:
        lines.append(f"Ignored: {' and '.join(ignored)}.")
    if result["ignore_spaces"]:
        lines.append("The CER counts no spaces.")
    if count := sum(each["count"] for each in result["confusions"] if _differs_only_in_form(each)):
        lines.append(
            f"{_counted(count, 'substitution')} of case or punctuation alone: see --ignore-case, --ignore-punctuation."
        )
    return lines


def _errors_in(counts: dict[str, Any], unit: str) -> str:
    return f"{_counted(counts['errors'], 'error')} in {_counted(counts['total'], unit)}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _differs_only_in_form(confusion: dict[str, Any]) -> bool:
    words = confusion["reference"], confusion["hypothesis"]
    if None in words:
        return False
    expected, found = (normalized([word], ignore_case=True, ignore_punctuation=True) for word in words)
    return expected == found


def _confusions(confusions: list[dict[str, Any]], limit: int) -> Iterator[list[str]]:
    kinds: dict[str, list[str]] = {"substitutions": [], "deletions": [], "insertions": []}
    for each in confusions:
        expected, found = each["reference"], each["hypothesis"]
        kind = "insertions" if expected is None else "deletions" if found is None else "substitutions"
        kinds[kind].append(f"{each['count']:6}  {' -> '.join(_shown(word) for word in (expected, found) if word)}")
    return ([f"Commonest {kind}", *lines[:limit]] for kind, lines in kinds.items() if lines[:limit])


def _alignment(utterance: dict[str, Any]) -> list[str]:
    """The two texts above each other, with S, D or I below each error, in blocks that fit the width."""
    lines = [f"{_shown(utterance['id'])}: {_errors_in(utterance, 'word')}"]
    rows, used = list[str](), _WIDTH
    for step in utterance["alignment"]:
        width = max(cell_len(_shown(word or "*")) for word in step)
        if used + width >= _WIDTH:
            lines, rows, used = lines + rows, ["  REF", "  HYP", "     "], len("  REF")
        cells = [*(_shown(word) if word else "*" * width for word in step), _mark(step)]
        rows = [f"{row} {cell}{' ' * (width - cell_len(cell))}" for row, cell in zip(rows, cells, strict=True)]
        used += 1 + width
    return lines + rows


def _mark(step: Step) -> str:
    expected, found = step
    return "I" if expected is None else "D" if found is None else "" if expected == found else "S"


def _shown(text: str) -> str:
    """A control character must not reach the terminal, and an invisible one would hide why two words differ."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
