"""What `import` gives config code: our modules under RETURNN's names, and TensorFlow with the names of version 1.

Config code is the config itself, and any module that it imports from outside the installed packages.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pkgutil
import site
import sys
import sysconfig
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from returnn_tf.base.blame import CONFIG_CODE
from returnn_tf.base.config import global_config
from returnn_tf.base.errors import suggest
from returnn_tf.compat import modules
from returnn_tf.compat.aliases import ALIASES, NOT_OFFERED, OLD_NAMES
from returnn_tf.compat.torch_names import is_torch_module, stand_in, torch_module

_ROOTS = frozenset({"returnn", *OLD_NAMES, *NOT_OFFERED.split()})


def install() -> None:
    """Like `shell_importable`, but for good. A command does this, since the process is its own."""
    _SHELL.open()


def install_package() -> ModuleType:
    """Make `returnn` importable for good, and return it. The program keeps its modules of RETURNN's old flat names."""
    sys.meta_path.insert(0, _Finder(roots={"returnn"}))
    return importlib.import_module("returnn")


@contextmanager
def shell_importable() -> Iterator[None]:
    """In the block, `returnn.a.b` is the module `a__b` of `returnn_tf.compat.modules`.

    Nothing is in `sys.modules` before it is imported, so code that walks over all modules loads nothing. Afterwards,
    the program has its own modules of these names back, such as those of an installed RETURNN.
    """
    _SHELL.open()
    try:
        yield
    finally:
        _SHELL.close()


class _Shell:
    """Is part of Python's import system as long as any block, of any thread, has it open."""

    def __init__(self) -> None:
        self._num_open = 0
        self._aside: dict[str, ModuleType] = {}  # ours while it is closed, and the program's while it is open
        self._lock = lock = threading.Lock()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    @functools.cached_property
    def _finder(self) -> _Finder:
        return _Finder()

    def open(self) -> None:
        with self._lock:
            self._num_open += 1
            if self._num_open == 1:
                self._swap_modules()
                # A new list, since another thread may be going through the old one.
                finders = [*sys.meta_path]
                finders.insert(finders.index(importlib.machinery.PathFinder), _ConfigCodeFinder)
                sys.meta_path = [self._finder, *finders]

    def close(self) -> None:
        with self._lock:
            self._num_open -= 1
            if self._num_open == 0:
                self._swap_modules()
                sys.meta_path = [each for each in sys.meta_path if each not in (self._finder, _ConfigCodeFinder)]

    def _swap_modules(self) -> None:
        prefixes = tuple(f"{root}." for root in _ROOTS if root in sys.modules)
        names = [name for name in [*sys.modules] if f"{name}.".startswith(prefixes)] if prefixes else []
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._aside)
        self._aside = taken


_SHELL = _Shell()


class ShellModule(ModuleType):
    """A module with one of upstream's names."""

    def __setattr__(self, key: str, value: Any) -> None:
        """Importing the sub-module `returnn.frontend.cond` must not hide the function `cond`."""
        if not (isinstance(value, ShellModule) and key in vars(self)):
            super().__setattr__(key, value)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, roots: Collection[str] = _ROOTS) -> None:
        self._roots = roots
        files = [module.name for module in pkgutil.iter_modules(modules.__path__)]
        self._sources = {f"returnn.{file.replace('__', '.')}": f"{modules.__name__}.{file}" for file in files}
        self._sources |= ALIASES
        for name, source in list(self._sources.items()):
            for old, new in OLD_NAMES.items():
                if f"{name}.".startswith(f"{new}."):
                    self._sources |= {prefix + old + name.removeprefix(new): source for prefix in ("", "returnn.")}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname.partition(".")[0] not in self._roots:
            return None
        if not self._offers(fullname):
            hint = suggest(fullname, self._sources)
            raise ModuleNotFoundError(f"returnn_tf does not offer the module {fullname!r}. {hint}", name=fullname)
        return importlib.util.spec_from_loader(fullname, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return ShellModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source = importlib.import_module(self._sources[name]) if name in self._sources else None
        offered = getattr(source, "__all__", [])
        public = [key for key in offered if not key.startswith("__")]
        vars(module).update({key: getattr(source, key) for key in offered}, __all__=public)

        def missing(key: str) -> Any:
            if is_torch_module(f"{name}.{key}"):
                return torch_module(f"{name}.{key}")
            if key in getattr(source, "VARIABLES", ()):
                return getattr(source, key)
            if self._offers(f"{name}.{key}"):
                with shell_importable():
                    return importlib.import_module(f"{name}.{key}")
            raise AttributeError(f"returnn_tf does not offer {key!r} in {name!r}. {suggest(key, offered)}")

        vars(module)["__getattr__"] = missing

    def _offers(self, fullname: str) -> bool:
        return any(f"{name}.".startswith(f"{fullname}.") for name in self._sources)


_REAL_TENSORFLOW = ("python", "keras", "core")
_BUILDING = "returnn_tf.frontend.functions.building"
_importing: ContextVar[str] = ContextVar("the module that config code imports", default="")
_defined_by_package: dict[str, dict[tuple[str, str], Any]] = {}


class _Builtins(dict[str, Any]):
    """Not a copy, so that a later change to `builtins`, such as a test's stand-in for `open`, still counts."""

    def __missing__(self, name: str) -> Any:
        return vars(builtins)[name]


def config_import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    """`__import__` for config code."""
    root, *path = name.split(".")
    if root == "tensorflow" and not level and not any(part in _REAL_TENSORFLOW for part in path[:1]):
        from returnn_tf.compat.tf1.views import plain

        found = functools.reduce(getattr, path, plain)
        return found if fromlist else plain
    if not level and is_torch_module(name):
        return torch_module(name, whole=bool(fromlist)) if root != "returnn" or fromlist else config_import(root)
    package = str((globals or {}).get("__package__")).partition(".")[0] if level else root
    try:
        with shell_importable(), _importing_for_config(package):
            module = builtins.__import__(name, globals, locals, fromlist, level)
    except (ImportError, AttributeError):
        if level or root != "returnn_common" or _importing.get() == root:
            raise
        return stand_in(name if fromlist else root)  # It is missing, or needs parts of RETURNN that we lack.
    try:
        # Python's own message would not say who lacks the name.
        for key in {*(fromlist or ())} - {"*"} if isinstance(module, ShellModule) else ():
            getattr(module, key)
    except AttributeError as error:
        raise ImportError(str(error), name=name) from None
    return module


@contextmanager
def _importing_for_config(package: str) -> Iterator[None]:
    """A module runs only once. So the classes that it registers are kept for each later config that imports it."""
    config = global_config()
    definitions = config.definitions if config else {}
    before, token = dict(definitions), _importing.set(package)
    try:
        yield
    finally:
        _importing.reset(token)
    if new := {key: entry for key, entry in definitions.items() if entry is not before.get(key)}:
        _defined_by_package.setdefault(package, {}).update(new)
    for key, entry in _defined_by_package.get(package, {}).items():
        definitions.setdefault(key, entry)


# The interpreter looks the last three up itself, when it pickles iterators and methods, and skips `__missing__`.
BUILTINS = _Builtins(__import__=config_import, getattr=getattr, iter=iter, reversed=reversed)


class _ConfigCodeFinder:
    """Finds what the usual finder would, and makes it config code if config code asked for it."""

    @staticmethod
    def find_spec(
        fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        root = fullname.partition(".")[0]
        if root == "returnn_tf" or not (root == _importing.get() or _is_imported_by_name()):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path, target)
        if not spec or not spec.origin or not spec.origin.endswith(".py") or _is_installed(Path(spec.origin)):
            return None
        spec.loader = _ConfigCodeLoader(fullname, spec.origin)
        return spec


def _is_imported_by_name() -> bool:
    """Whether config code asks for a module through `importlib`, itself or by the "class" of an `rf.build_dict`."""
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return CONFIG_CODE in frame.f_globals or frame.f_globals.get("__name__") == _BUILDING


class _ConfigCodeLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({"__builtins__": BUILTINS, CONFIG_CODE: True})
        super().exec_module(module)


def _is_installed(file: Path) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    return "site-packages" in file.parts or any(file.is_relative_to(folder) for folder in folders)
