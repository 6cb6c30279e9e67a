"""`returnn.util.basic`, once `Util`."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from pathlib import Path
from socket import gethostname as get_hostname
from types import ModuleType
from typing import Any

from returnn_tf.base import UserError
from returnn_tf.base.files import read_text
from returnn_tf.compat.importer import config_import
from returnn_tf.compat.numbers_dict import NumbersDict
from returnn_tf.compat.running_stats import Stats
from returnn_tf.compat.versions import (
    BackendEngine,
    BehaviorVersion,
    describe_returnn_version,
    describe_tensorflow_version,
)

__all__ = [
    "PY3",
    "BackendEngine",
    "BehaviorVersion",
    "DictRefKeys",
    "FrozenDict",
    "NotSpecified",
    "NumbersDict",
    "OptionalNotImplementedError",
    "Stats",
    "cf",
    "cleanup_env_var_path",
    "describe_returnn_version",
    "describe_tensorflow_version",
    "generic_import_module",
    "get_fwd_compat_kwargs",
    "get_hostname",
    "get_login_username",
    "hms",
    "hms_fraction",
    "human_bytes_size",
    "human_size",
    "init_thread_join_hack",
    "load_txt_vector",
    "model_epoch_from_filename",
    "prod",
    "py2_utf8_str_to_unicode",
    "unicode",
]

PY3 = True
unicode = py2_utf8_str_to_unicode = str


class NotSpecified:
    """A default that differs from None."""

    @classmethod
    def resolve(cls, value: Any, default: Any) -> Any:
        return default if value is cls else value


class OptionalNotImplementedError(NotImplementedError):
    """For a method that a class may leave out."""


class FrozenDict(dict[Any, Any]):
    """A dict that can be the key of another."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a FrozenDict cannot be changed.")


class DictRefKeys(MutableMapping[Any, Any]):
    """A dict that tells its keys apart by identity, so that tensors and other dicts can be keys."""

    def __init__(self, items: Any = None, /, **named: Any) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self.update(items or (), **named)

    def __getitem__(self, key: Any) -> Any:
        return self._pairs[id(key)][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._pairs[id(key)] = key, value

    def __delitem__(self, key: Any) -> None:
        del self._pairs[id(key)]

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self._pairs.values())

    def __len__(self) -> int:
        return len(self._pairs)


@functools.cache
def cf(filename: str) -> str:
    """The local copy that the cache manager `cf` makes. Without that program, or if it fails, the file itself."""
    done = shutil.which("cf") and subprocess.run(["cf", filename], capture_output=True, text=True)
    return done.stdout.strip() if done and not done.returncode and os.path.exists(done.stdout.strip()) else filename


def cleanup_env_var_path(env_var: str, path_prefix: str) -> None:
    """Remove the folders at and below `path_prefix` from a search path in the environment."""
    if env_var in os.environ:
        kept = [path for path in os.environ[env_var].split(":") if not Path(path).is_relative_to(path_prefix)]
        os.environ[env_var] = ":".join(kept)


def generic_import_module(filename: str) -> ModuleType:
    """Import config code by the name of its module, or by its path."""
    name = filename
    if "/" in filename:
        path = Path(filename).absolute()
        if not path.exists():
            raise UserError(f"there is no module at {filename!r}.")
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        name = ".".join(path.with_suffix("").relative_to(root).parts)
        if str(root) not in sys.path:
            sys.path.append(str(root))
    config_import(name)
    return importlib.import_module(name)


def hms(s: float) -> str:
    return f"{int(s) // 3600}:{int(s) // 60 % 60:02}:{int(s) % 60:02}"


def hms_fraction(s: float, decimals: int = 4) -> str:
    whole, dot, fraction = f"{s:.{decimals}f}".partition(".")
    return f"{hms(int(whole))}{dot}{fraction}"


def human_size(n: float, factor: int = 1000, frac: float = 0.8, prec: int = 1) -> str:
    """Such as "1.5M". A unit is taken once `n` exceeds the share `frac` of it."""
    for power, unit in zip([4, 3, 2, 1], "TGMK", strict=True):
        if n > frac * factor**power:
            return f"{n / factor**power:.{prec}f}{unit}"
    return str(n)


def human_bytes_size(n: float, factor: int = 1024, frac: float = 0.8, prec: int = 1) -> str:
    return f"{human_size(n, factor, frac, prec)}B"


def prod(ls: Iterable[Any]) -> Any:
    """The product of numbers, tensors or dims."""
    factors = list(ls)
    return functools.reduce(operator.mul, factors) if factors else 1


def get_login_username() -> str:
    """The name of the process's user, or in a container that has no names, the number."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def get_fwd_compat_kwargs() -> dict[str, Any]:
    """A keyword that no function has, to make sure that a callback takes `**kwargs`."""
    return {"__keyword_of_a_later_version": None}


def load_txt_vector(filename: str) -> list[float]:
    """The numbers of a text file, such as a prior. XML tags around them are passed over."""
    try:
        return [float(word) for word in re.sub("<[^>]*>", " ", read_text(filename)).split()]
    except ValueError as error:
        raise UserError(f"expected only numbers: {error}.", where=f"file {filename!r}") from error


def model_epoch_from_filename(filename: str) -> int | None:
    """The number in a checkpoint's name, or in the name of the one that it is a link to."""
    files = [file for suffix in (".meta", ".index", ".pt") if os.path.exists(file := f"{filename}{suffix}")]
    numbers = re.findall(r"\.(\d+)", os.path.basename(os.path.realpath(files[0]) if files else filename))
    return int(numbers[-1]) if numbers else None


def init_thread_join_hack() -> None:
    """Python 2 needed this to interrupt a thread that waits for another. Python 3 does not."""
