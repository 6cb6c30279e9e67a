"""Normalise transcripts before they become labels: the options `orth_post_process` and `targets_post_process`.

The names and the results are RETURNN's, since its users' vocabularies were made with them.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.base.literals import parse_literal

__all__ = ["get_post_processor"]

_Cleaner = Callable[[str], str]

_ABBREVIATIONS = dict(
    pair.split("=")
    for pair in """capt=captain co=company col=colonel dr=doctor drs=doctors esq=esquire ft=fort gen=general
    hon=honorable jr=junior lt=lieutenant ltd=limited maj=major mr=mister mrs=misses ms=miss rev=reverend
    sgt=sergeant st=saint""".split()  # noqa: SIM905
)
_MAX_DIGITS = 36  # The package `inflect` has no names for larger numbers.


def get_post_processor(option: Any) -> _Cleaner:
    """`option` is nothing, a function, a name, a call such as "get_replace('a', 'b')", or a list of these."""
    if not option:
        return str
    if callable(option):
        return functools.partial(_checked_call, option)
    if isinstance(option, list | tuple):
        return _chain(*map(get_post_processor, option))
    if not isinstance(option, str):
        raise UserError(f"expected a text cleaner's name, a function or a list, not {option!r:.60}.")
    if option in _CLEANERS:
        return _CLEANERS[option]
    if not re.search("[(,]", option):
        raise unknown("text cleaner", option, _CLEANERS)
    # Bare names become strings, so that the expression is a literal with two known calls.
    quoted = re.sub(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(\w+)\b(?!\s*[('"])""", _quote_name, option)
    return get_post_processor(parse_literal(quoted, f"the text cleaners {option!r}", _MAKERS))


def _quote_name(token: re.Match[str]) -> str:
    return repr(token[1]) if token[1] else token[0]


def _checked_call(function: _Cleaner, text: str) -> str:
    if not isinstance(cleaned := function(text), str):
        raise UserError(f"the function that cleans the text returned {cleaned!r:.40}, not a string.")
    return cleaned


def _chain(*cleaners: _Cleaner) -> _Cleaner:
    return lambda text: functools.reduce(lambda result, cleaner: cleaner(result), cleaners, text)


def _package(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {name!r}.", f"Install it: pip install {name}") from error


def _single_spaces(text: str) -> str:
    """To turn the other kinds of space, such as U+00A0, into the plain one is what these cleaners are for."""
    return " ".join(text.split())


def _ascii(text: str) -> str:
    return text if text.isascii() else _package("unidecode", "turning this text into ASCII").unidecode(text)


def _lower_but_tags(text: str) -> str:
    """Words that start like [NOISE] or <UNK> stay."""
    return re.sub(r"\S+", lambda word: word[0] if re.match(r"\[.*]|<.*>", word[0]) else word[0].lower(), text)


def _long_forms(text: str) -> str:
    return re.sub(r"\b([A-Za-z]+)\.", lambda word: _ABBREVIATIONS.get(word[1].lower(), word[0]), text)


def _spoken_numbers(text: str, space: str = "") -> str:
    if re.search(rf"[0-9](,?[0-9]){{{_MAX_DIGITS}}}", text):
        raise UserError(f"cannot spell a number of more than {_MAX_DIGITS} digits.")
    rules: dict[str, Any] = {
        r"[0-9][0-9,]+[0-9]": lambda number: number[0].replace(",", ""),
        r"£([0-9,]*[0-9])": r"\1 pounds",
        r"\$([0-9.,]*[0-9])": lambda price: _dollars(price[1]),
        r"([0-9]+)\.([0-9]+)": r"\1 point \2",
        r"[0-9]+(st|nd|rd|th)": lambda ordinal: _spell(ordinal[0]),
        r"[0-9]+": lambda number: space + _cardinal(number[0]) + space,
    }
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text


def _dollars(price: str) -> str:
    if price.count(".") > 1:
        return f"{price} dollars"
    amounts = zip((int(part.replace(",", "") or 0) for part in price.split(".")), ("dollar", "cent"), strict=False)
    return ", ".join(f"{count} {unit}{'s' * (count > 1)}" for count, unit in amounts if count) or "zero dollars"


def _cardinal(digits: str) -> str:
    number = int(digits)
    if digits.startswith("0") or number == 747:
        return " ".join(map(_spell, digits))
    if not 1000 < number < 3000 or 2000 <= number < 2010:
        return _spell(digits, andword="")
    # Other numbers in this range are read as years.
    century, year = divmod(number, 100)
    return f"{_spell(century)} {'hundred' if not year else 'oh ' * (year < 10) + _spell(year)}"


@functools.lru_cache(maxsize=4096)
def _spell(number: int | str, **options: str) -> str:
    return _package("inflect", "spelling out numbers").engine().number_to_words(number, **options)


_ENGLISH = _chain(functools.partial(_spoken_numbers, space=" "), _long_forms, _single_spaces)
_CLEANERS: dict[str, _Cleaner] = {
    "lowercase": str.lower,
    "lowercase_keep_special": _lower_but_tags,
    "collapse_whitespace": _single_spaces,
    "convert_to_ascii": _ascii,
    "expand_abbreviations": _long_forms,
    "normalize_numbers": _spoken_numbers,
    "basic_cleaners": _chain(str.lower, _single_spaces),
    "transliteration_cleaners": _chain(_ascii, str.lower, _single_spaces),
    "english_cleaners": _chain(_ascii, str.lower, _ENGLISH),
    "english_cleaners_keep_special": _chain(_ascii, _lower_but_tags, _ENGLISH),
}
_MAKERS: dict[str, Callable[..., _Cleaner]] = {
    "get_replace": lambda old, new: lambda text: text.replace(old, new),
    "get_remove_chars": lambda chars: _chain(*(_MAKERS["get_replace"](char, " ") for char in chars), _single_spaces),
}
