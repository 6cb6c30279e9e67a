"""Compare the label lists of datasets, files and vocabularies that must give each id the same meaning."""

from __future__ import annotations

import re
from collections.abc import Sequence

from returnn_tf.base.errors import UserError

__all__ = ["require_same_labels"]


def require_same_labels(key: str, labels: Sequence[str], other: Sequence[str], between: str) -> None:
    """Raise a `UserError` that names the first id with two meanings. `between` names both origins: "A and B".

    One list may go on where the other ends. A list that only numbers the classes fits a list of names.
    """
    if labels == other or _is_placeholder_for(labels, other) or _is_placeholder_for(other, labels):
        return
    for index, (one, another) in enumerate(zip(labels, other, strict=False)):
        if one != another and {one, another} != {"", "\0"}:  # Other programs' HDF files lose the byte label 0.
            message = f"the labels of {key!r} differ between {between}: the id {index} is {one!r} and {another!r}."
            raise UserError(message, "Make both with the same vocabulary.")


def _is_placeholder_for(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Tools write "classes-class-0", ... or "0", "1", ... for a dataset without labels. But digits may be real labels.

    They are taken as real if `names` has a number at another index, unless it is a vocabulary of just that size in
    which numbers are the smaller part.
    """
    if all(re.fullmatch(rf".*-class-{index}", str(label)) for index, label in enumerate(labels)):
        return True
    if any(str(label) != str(index) for index, label in enumerate(labels)):
        return False
    numbers = {index: str(name) for index, name in enumerate(names) if str(name).isdecimal()}
    is_vocabulary = len(names) == len(labels) and 2 * len(numbers) < len(names)
    return is_vocabulary or all(number == str(index) for index, number in numbers.items())
