"""The files that tell RASR the words of a neural language model."""

from __future__ import annotations

from typing import NamedTuple
from xml.etree import ElementTree

from returnn_tf.datasets import Vocabulary
from returnn_tf.export.rasr.config_text import label_names, lines

__all__ = ["WordLists", "word_lists"]

_BEGIN, _END, _UNKNOWN = "<s>", "</s>", "<unk>"


class WordLists(NamedTuple):
    """The text of RASR's `vocab-file`, a Bliss lexicon of the same words, and the unknown word, if there is one."""

    vocabulary: str
    lexicon: str
    unknown: str | None


def word_lists(vocabulary: Vocabulary | None, size: int, *, add_unknown: bool = False) -> WordLists:
    """RASR looks up the ends of a sentence by the names in its lexicon, so they get the usual names in addition.

    A vocabulary that names no begin label starts with the end label, and one that names neither has label 0 for both.
    With `add_unknown`, one that has no unknown word gets it as the label `size`.
    """
    ids = {name: index for index, name in enumerate(label_names(vocabulary, size))}
    named = [getattr(vocabulary, f"{kind}_label_id", None) for kind in ("bos", "eos", "unknown")]
    given = {name: index for name, index in zip((_BEGIN, _END, _UNKNOWN), named, strict=True) if index is not None}
    special = {name: ids[name] for name in (_BEGIN, _END, _UNKNOWN) if name in ids} | given
    special.setdefault(_BEGIN, special.setdefault(_END, 0))
    if add_unknown:
        special.setdefault(_UNKNOWN, size)
    lexicon = ElementTree.Element("lexicon")
    kinds = {_BEGIN: "sentence-begin", _END: "sentence-end", _UNKNOWN: "unknown"}
    for name in ids | special:
        lemma = ElementTree.SubElement(lexicon, "lemma", {"special": kinds[name]} if name in special else {})
        ElementTree.SubElement(lemma, "orth").text = name
        ElementTree.SubElement(ElementTree.SubElement(lemma, "synt"), "tok").text = name
    ElementTree.indent(lexicon)
    return WordLists(
        lines(*(f"{name} {index}" for name, index in (ids | special).items())),
        lines('<?xml version="1.0" encoding="UTF-8"?>', ElementTree.tostring(lexicon, "unicode")),
        _UNKNOWN if _UNKNOWN in special else None,
    )
