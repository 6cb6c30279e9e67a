"""Write files so that nobody's work is lost.

A command claims each output before its work starts, and writes it while the claim lasts:

    with claimed("out.txt", overwrite=arguments.overwrite, inputs=[arguments.source]):
        write_text("out.txt", work())

Whatever writes through `atomic_path` obeys the claim on its path. Without a claim it replaces the file, which is meant
for the program's own records, such as the learning-rate file. Either way, a crash leaves the old file or the new one.
"""

from __future__ import annotations

import errno
import filecmp
import gzip
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from returnn_tf.base.errors import UserError
from returnn_tf.base.leftovers import remove, removed_afterwards, scratch_folder
from returnn_tf.base.locks import Locked, locked

__all__ = [
    "NO_ROOM",
    "atomic_path",
    "claimed",
    "partial_folder",
    "refuse_if_input",
    "refuse_if_output",
    "remove_stale_partials",
    "reserved",
    "write_errors_reported",
    "write_text",
]

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
"""The error numbers of a full disk, a full quota and a limit on the size of files."""

_PathLike = str | os.PathLike[str]
_LOCK = ".returnn_tf-lock"
_LONGEST_NAME = 200


@dataclass
class _Claim:
    path: Path
    may_replace: bool
    may_repeat: bool = False
    hint: str = ""
    guards_old_file: bool = False
    is_being_written: bool = False


_claims: dict[Path, _Claim] = {}
_swept_folders: set[Path] = set()
os.register_at_fork(after_in_child=_claims.clear)


@contextmanager
def claimed(
    path: _PathLike | None,
    *,
    overwrite: bool = False,
    inputs: object = (),
    option: str = "--overwrite",
    may_repeat: bool = False,
) -> Iterator[None]:
    """Keep an output to this job for the block, or refuse with a `UserError`.

    Args:
        path: The output. An empty file counts as none, because job managers hand such over. None or "" claims nothing.
        overwrite: Whether the user asked to replace an existing file. It stays until the new one is complete.
        inputs: What the job reads, which is never replaced: paths, also within nested lists and dicts of options.
            Files that it opens during the block need not be listed, see `refuse_if_output`.
        option: How the user asks to overwrite, for the error message.
        may_repeat: Accept an existing file if the new one turns out the same. Job managers run interrupted jobs again.
    """
    if not path or _is_stream(Path(path)):
        yield
        return
    where, hint = f"output file {os.fspath(path)!r}", f"Choose another name, or add {option} to replace it."
    claim = _Claim(Path(os.path.realpath(path)), overwrite, may_repeat, hint)
    if os.path.isdir(claim.path):
        raise UserError("it is a folder.", "Name a file.", where)
    refuse_if_input(path, inputs)
    with _holding(claim, where):
        claim.guards_old_file = _has_content(claim.path)
        if claim.guards_old_file and not (overwrite or may_repeat):
            raise UserError("it exists already.", hint, where)
        yield


@contextmanager
def reserved(path: _PathLike, wait_seconds: float = 0) -> Iterator[None]:
    """Keep other jobs from writing `path` for the block, without asking what is there.

    That is for reading a file and writing it back with more, and for outputs of several files, whose writer checks
    them itself. Another job that holds it is waited for, up to `wait_seconds`.
    """
    with _holding(_Claim(_place_of(path), may_replace=True), f"output {os.fspath(path)!r}", wait_seconds):
        yield


def refuse_if_input(output: _PathLike, inputs: object) -> None:
    """Raise a `UserError` if `output` is one of the files in `inputs`, under whatever name."""
    if _has_content(Path(output)) and any(_is_same_file(Path(output), each) for each in _paths_in(inputs)):
        where = f"output file {os.fspath(output)!r}"
        raise UserError("it is also an input of this command.", "Choose another name.", where)


def refuse_if_output(path: _PathLike) -> None:
    """For readers: raise a `UserError` if this job is going to replace the file `path`."""
    for claim in list(_claims.values()):
        if claim.guards_old_file:
            refuse_if_input(claim.path, path)


@contextmanager
def atomic_path(path: _PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to. It becomes `path` if the block succeeds, and is removed otherwise."""
    where = f"file {os.fspath(path)!r}"
    with write_errors_reported(path), ExitStack() as stack:
        if _is_stream(Path(path)):
            folder = stack.enter_context(scratch_folder())
            yield folder / "output"
            with (folder / "output").open("rb") as file, open(path, "ab") as stream:
                shutil.copyfileobj(file, stream)
            return
        if not (claim := _claims.get(_place_of(path)) or _claims.get(Path(os.path.realpath(path)))):
            claim = _Claim(_place_of(path), may_replace=True)
            stack.enter_context(_holding(claim, where))
        if claim.is_being_written:
            raise UserError("another part of this process is writing it.", "Give each output its own name.", where)
        claim.is_being_written = True
        stack.callback(setattr, claim, "is_being_written", False)
        partial = stack.enter_context(removed_afterwards(_partial_of(claim.path)))
        with write_errors_reported(path, any_cause=True):
            partial.touch()
        yield partial
        with write_errors_reported(path, any_cause=True):
            _publish(partial, claim, where)
        claim.guards_old_file = False


def write_text(path: _PathLike, text: str) -> None:
    """Write UTF-8 text through `atomic_path`, gzipped if the name ends in `.gz`."""
    is_packed = os.fspath(path).lower().endswith(".gz")
    with atomic_path(path) as partial:
        partial.write_bytes(gzip.compress(text.encode(), mtime=0) if is_packed else text.encode())


@contextmanager
def partial_folder(path: _PathLike) -> Iterator[Path]:
    """Yield an empty folder beside `path`, for an output of several files, which the block moves into place.

    Meanwhile `path` is reserved. The folder is cleared away like any partial file.
    """
    target = _place_of(path)
    with write_errors_reported(path), ExitStack() as stack:
        if target not in _claims:
            stack.enter_context(reserved(path))
        folder = stack.enter_context(removed_afterwards(_partial_of(target)))
        with write_errors_reported(path, any_cause=True):
            folder.mkdir()
        yield folder


@contextmanager
def write_errors_reported(path: _PathLike, *, any_cause: bool = False) -> Iterator[None]:
    """Turn a full disk or quota, or with `any_cause` each `OSError`, into a short error that names `path`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError) or not (any_cause or error.errno in NO_ROOM):
            raise
        cause = os.strerror(error.errno) if error.errno else error
        raise UserError(f"cannot write it: {cause}.", where=f"file {os.fspath(path)!r}") from error


@contextmanager
def _holding(claim: _Claim, where: str, wait_seconds: float = 0) -> Iterator[None]:
    folder, stem = claim.path.parent, _stem_of(claim.path)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            was_left = stack.enter_context(locked(folder / (stem + _LOCK), wait_seconds))
        except OSError as error:
            raise UserError(f"cannot write it: {error.strerror}.", where=where) from error
        except Locked as error:
            hint = f"Give each job's output its own name.{error.remedy}"
            raise UserError(f"{error.holder} is writing it.", hint, where) from None
        if was_left or folder not in _swept_folders:
            remove_stale_partials(folder, stem)
        _claims[claim.path] = claim
        stack.callback(_claims.pop, claim.path, None)
        yield


def remove_stale_partials(folder: Path, own_stem: str | None = None) -> None:
    """Remove the partial files of killed jobs: those whose lock nobody holds, and those of an output that we hold."""
    _swept_folders.add(folder)
    names = []
    with suppress(OSError):
        names = [name for name in os.listdir(folder) if name.startswith(".")]
    others = {name.removesuffix(_LOCK) for name in names if name.endswith(_LOCK)}
    for stem in others | ({own_stem} if own_stem else set()):
        partials = [name for name in names if re.fullmatch(rf"{re.escape(stem)}\.\d+\.partial", name)]
        # A lock without a partial file is left for a while: probing it could turn away a job that is just starting.
        with suppress(Locked, OSError), ExitStack() as stack:
            if stem != own_stem and partials:
                stack.enter_context(locked(folder / (stem + _LOCK)))
            for name in partials:
                remove(folder / name)


def _publish(partial: Path, claim: _Claim, where: str) -> None:
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    with suppress(OSError):
        shutil.copymode(claim.path, partial)
    if claim.may_replace:
        partial.replace(claim.path)
    elif not _move_unless_taken(partial, claim.path):
        if not claim.may_repeat:  # Some program that knows nothing of our locks has written it since it was claimed.
            kept = partial.rename(claim.path.with_name(f"{_stem_of(claim.path)[1:]}.{os.getpid()}.new"))
            raise UserError("another program has written it meanwhile.", f"Our result is in {str(kept)!r}.", where)
        if not filecmp.cmp(partial, claim.path, shallow=False):
            raise UserError("it exists already, with other content.", claim.hint, where)
        return
    claim.may_replace = True  # The file is this job's own now.


def _move_unless_taken(partial: Path, path: Path) -> bool:
    try:
        os.link(partial, path)  # Unlike a rename, this fails if the name is taken.
    except OSError:  # It is taken, perhaps by an empty file, or the file system has no hard links.
        if _has_content(path):
            return False
        partial.replace(path)
    return True


def _place_of(path: _PathLike) -> Path:
    """The full path, which may still be a link. The program's own records replace a link, and spare its target."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


def _stem_of(path: Path) -> str:
    """How the names of the hidden files beside an output start. They must not outgrow the limit on a name."""
    name = os.fsencode(path.name)
    return "." + (path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest())


def _partial_of(path: Path) -> Path:
    return path.with_name(f"{_stem_of(path)}.{os.getpid()}.partial")


def _has_content(path: Path) -> bool:
    return os.path.exists(path) and (path.is_dir() or path.stat().st_size > 0)


def _is_stream(path: Path) -> bool:
    """Such as a pipe, /dev/null or /dev/stdout, which must be written to and not replaced."""
    if re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)", str(path)):
        return True
    return os.path.exists(path) and not (path.is_file() or path.is_dir())


def _is_same_file(path: Path, other: str) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):
        return False


def _paths_in(value: object) -> Iterable[str]:
    """Each string that could name a file."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        return {text, *text.split(",")}
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | set) else ()
    return (path for item in items for path in _paths_in(item))
