"""Find input files, and read them as people save them."""

from __future__ import annotations

import glob
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.base.outputs import refuse_if_output
from returnn_tf.base.text import decode_blocks

PathLike = str | os.PathLike[str]

MAX_UNPACKED_BYTES = 2**30
"""The most that a gzipped file may unpack to, if it is read into memory whole."""

MAX_LINE_LENGTH = 2**27
"""In bytes or characters. A whole corpus on one line, such as the 100 MB of text8, still fits."""

# Text packs to a third or a tenth. A file that is large and packs far better is refused before it takes the memory.
_MAX_RATIO, _ANY_RATIO_UP_TO = 250, 2**26
_BLOCK_BYTES = 2**20


def require_file(path: PathLike) -> Path:
    """Return `path` if a file is there; otherwise raise an error that suggests one of its neighbours."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{str(path)!r} is a folder, not a file.")
    if not path.exists():
        folder = path.absolute().parent
        hint = suggest(path.name, os.listdir(folder)) if folder.is_dir() else f"There is no folder {str(folder)!r}."
        raise UserError(f"the file {str(path)!r} does not exist.", hint)
    refuse_if_output(path)
    return path


def has_extension(path: PathLike, *extensions: str) -> bool:
    """Whether the name ends in one of `extensions`, such as ".pkl.gz", in any letter case."""
    return os.fspath(path).lower().endswith(extensions)


def with_extension(stem: Path, extension: str) -> Path:
    """`stem` followed by `extension`, in the letter case in which that exists. Lower case comes first."""
    if (path := stem.with_name(stem.name + extension)).exists():
        return path
    others = sorted(stem.parent.glob(f"{glob.escape(stem.name)}.*"))
    return next((other for other in others if other.name[len(stem.name) :].lower() == extension), path)


def is_gzipped(file: io.BufferedReader) -> bool:
    return file.peek().startswith(b"\x1f\x8b")


def read_head(path: PathLike, size: int) -> tuple[bytes, int]:
    """The first `size` bytes of the content, and about how many stored bytes they take."""
    return next(_blocks(path, size), (b"", 0))


def read_bytes(path: PathLike) -> bytes:
    """The content of a file, unpacked if it is gzipped, then to at most `MAX_UNPACKED_BYTES`."""
    content = io.BytesIO()
    content.writelines(_bounded_blocks(path))
    return content.getvalue()


def read_text(path: PathLike) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte order mark, with every line end as a newline."""
    return "".join(decode_blocks(_bounded_blocks(path), f"file {str(path)!r}"))


def read_line_blocks(path: PathLike) -> Iterator[tuple[list[str], int]]:
    """The lines of a text file of any size, many at a time, each time with the position in the file as it is stored."""
    where, position = f"file {str(path)!r}", 0

    def blocks() -> Iterator[bytes]:
        nonlocal position
        for block, position in _blocks(path):  # noqa: B007
            yield block

    unfinished: list[str] = []
    num_lines = length = 0
    for text in decode_blocks(blocks(), where):
        *lines, rest = text.split("\n")
        if (length := length + len(lines[0] if lines else rest)) > MAX_LINE_LENGTH:
            raise line_too_long(f"{where}, line {num_lines + 1}")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            num_lines, unfinished, length = num_lines + len(lines), [], len(rest)
            yield lines, position
        unfinished.append(rest)
    if length:
        yield ["".join(unfinished)], position


def line_too_long(where: str) -> UserError:
    return UserError(f"this line is longer than {MAX_LINE_LENGTH // 2**20} MiB.", "Is this a text file?", where)


def _blocks(path: PathLike, block_bytes: int | None = None) -> Iterator[tuple[bytes, int]]:
    """Each block with the number of stored bytes that have been read."""
    try:
        with require_file(path).open("rb") as file:
            stream, size = gzip.GzipFile(fileobj=file) if is_gzipped(file) else file, 0
            while block := stream.read(block_bytes or _BLOCK_BYTES):
                size += len(block)
                yield block, file.tell() if file.seekable() else size  # A pipe cannot tell its position.
    except (OSError, EOFError, zlib.error) as error:
        hint = "Was it written or copied to its end?" if isinstance(error, EOFError) else None
        raise UserError(f"cannot read it: {error}.", hint, f"file {str(path)!r}") from error


def _bounded_blocks(path: PathLike) -> Iterator[bytes]:
    size = 0
    for block, stored in _blocks(path):
        size += len(block)
        is_too_dense = size > max(_ANY_RATIO_UP_TO, _MAX_RATIO * stored)
        if is_too_dense or size > max(MAX_UNPACKED_BYTES, stored):
            limit = f"{_MAX_RATIO} times its size" if is_too_dense else "1 GiB"
            hint = "If that is meant, unpack it first."
            raise UserError(f"it unpacks to more than {limit}.", hint, f"file {str(path)!r}")
        yield block
