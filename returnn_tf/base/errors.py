"""The errors for mistakes that the user can correct. Any other exception is a bug, and keeps its traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_LISTED = 12


class UserError(Exception):
    """A mistake in a config, on the command line or in data. Shown without a traceback; the exit status is 2.

    `message` says what arrived and what fits, `hint` what to try, and `where` names the place, outermost first.

    Example:
        >>> try:
        ...     returnn_tf.load("missing.config")
        ... except returnn_tf.UserError as error:
        ...     "missing.config" in str(error)
        True
    """

    def __init__(self, message: str, hint: str | None = None, where: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.where = [where] if where else []

    def __str__(self) -> str:
        head = f"error in {', '.join(self.where)}:" if self.where else "error:"
        return "\n  ".join([head, *self.message.splitlines(), *(self.hint or "").splitlines()])


class Unavailable(UserError):
    """A model or a dataset does not have what was asked of it, though nothing need be wrong with it.

    Examples are a layer or a data key that does not exist, and a decoder that cannot be cut into steps. Code that
    only tries whether something is there catches this, and nothing wider. Uncaught, it is a mistake like any other.
    """


class EagerOnly(UserError):
    """A step of rf does what a graph cannot, such as deciding in Python by a value.

    The tasks catch this, and run the step eagerly. For what needs a graph, such as an export, it is a mistake.
    """


@contextmanager
def located(where: str) -> Iterator[None]:
    """Add `where` in front of the place of any UserError raised in the block."""
    try:
        yield
    except UserError as error:
        if where not in error.where:
            error.where.insert(0, where)
        raise


def suggest(name: object, choices: Iterable[object]) -> str:
    """A hint for a name that was not found: the closest choice, or else a short list of them."""
    by_lower_case = {str(choice).lower(): str(choice) for choice in choices}
    if close := difflib.get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    names = sorted(by_lower_case.values())
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:_MAX_LISTED])}{', ...' if len(names) > _MAX_LISTED else '.'}"


def unknown(kind: str, name: object, choices: Iterable[object]) -> UserError:
    """The error for a `kind` of thing ("layer class", "data key") whose `name` is not among `choices`."""
    return UserError(f"unknown {kind} {name!r}.", suggest(name, choices))
