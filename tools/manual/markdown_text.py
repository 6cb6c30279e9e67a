"""Signatures and docstrings as Markdown."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterable
from typing import Any

WIDTH = 120
GENERATED = "`make reference` writes this page from the code."


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def code_block(opening: str, items: Iterable[str], closing: str) -> str:
    """A signature, whose lines break only between `items`."""
    text = opening + ", ".join(item.replace(" ", "\0") for item in items) + closing.replace(" ", "\0")
    return "```text\n{}\n```".format(wrapped(text, indent="    ").replace("\0", " "))


def source_link(title: str, value: Any) -> str:
    """A link from a page of the reference to the file that defines `value`."""
    path = value.__module__.replace(".", "/")
    path = re.sub(r"^returnn_tf/(?=(layers|datasets|native_ops)\b)", "", path)
    is_package = inspect.getfile(inspect.getmodule(value)).endswith("__init__.py")
    return f"[{title}](../../{path}{'/__init__' if is_package else ''}.py)"


def parameter_text(name: str, annotation: Any, default: Any) -> str:
    """`name: type = default`, without the modules of the types."""
    empty = inspect.Parameter.empty
    text = name if annotation is empty else f"{name}: {type_text(annotation)}"
    return text if default is empty else f"{text} = {_value_text(default)}"


def type_text(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(ops|tf|rf|typing|returnn_tf[a-z_.]*)\.|\b_(?=[A-Z])", "", text)


def _value_text(value: Any) -> str:
    if type(value) is object:
        return "unset"
    return value.__name__ if inspect.isclass(value) or inspect.isfunction(value) else repr(value)


def docstring_blocks(text: str) -> list[str]:
    """The paragraphs of a docstring in Google's style: `Args:` and the like become lists, and examples code."""
    blocks = []
    for paragraph in re.split(r"\n\n+", inspect.cleandoc(text)):
        title, _, body = paragraph.partition("\n")
        if title in ("Example:", "Examples:"):
            paragraph = body
        if paragraph.lstrip().startswith(">>>"):
            blocks.append(f"```pycon\n{textwrap.dedent(paragraph)}\n```")
        elif title in ("Args:", "Attributes:", "Raises:"):
            items = [item.partition(": ") for item in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            lines = [f"- `{name.replace(', ', '`, `')}`: {' '.join(rest.split())}" for name, _, rest in items]
            blocks += [] if title == "Args:" else [f"**{title}**"]
            blocks.append(_escaped("\n".join(wrapped(line, indent="  ") for line in lines)))
        elif title in ("Returns:", "Yields:"):
            blocks.append(_escaped(wrapped(f"**{title}** {' '.join(body.split())}")))
        else:
            blocks.append(paragraph if paragraph.startswith("    ") else _escaped(paragraph))
    return blocks


def _escaped(text: str) -> str:
    """Outside of code, Markdown would take "<layer>" for a tag."""
    return re.sub(r"(`[^`]*`)|<(?=\w)", lambda match: match[1] or "&lt;", text)
