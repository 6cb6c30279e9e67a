"""The config: a Python file whose global variables are the settings, plus `++key value` from the command line.

JSON and key-value files load too.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import difflib
import numbers
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import CodeType, FrameType, ModuleType
from typing import Any

from returnn_tf.base.blame import CONFIG_CODE, config_mistakes
from returnn_tf.base.config_formats import format_of, parse_json, parse_lines, place
from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_text
from returnn_tf.base.settings import KNOWN_KEYS, Settings

__all__ = ["Config", "compile_config", "global_config", "set_global_config"]

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_EXPRESSION_NAMES = {kind.__name__: kind for kind in (dict, float, int, list, range)}

_MODULE_NAME = "__returnn_config__"
_global: ContextVar[Config | None] = ContextVar("the global config", default=None)
_loaded: weakref.WeakValueDictionary[int, Config] = weakref.WeakValueDictionary()
"""What `from_files` has made, oldest first, by the id of its namespace."""


class Config:
    """Settings by key, with the access methods that RETURNN configs call on their global `config`.

    `typed_dict` is the config's global namespace, so functions in the config see later changes. `overrides` is the
    text of `++key value` pairs. A key that is set to None counts as not set for the typed getters.
    """

    def __init__(self, items: Mapping[str, Any] | None = None, overrides: Mapping[str, str] | None = None) -> None:
        self.typed_dict: dict[str, Any] = dict(items or {})
        self.files: builtins.list[str] = []
        self.definitions: dict[tuple[str, str], Any] = {}  # its layer and loss classes, by their kind and name
        self._overrides = dict(overrides or {})  # and the text of the lines of key-value files
        self._values: dict[str, Any] = {}  # overrides that are no text
        self._command_line = frozenset(self._overrides)
        self._loading: builtins.list[str] = []
        self._asked: builtins.set[str] = builtins.set()
        self._read_by_code: builtins.set[str] = builtins.set()

    @classmethod
    def from_files(
        cls,
        paths: Sequence[PathLike],
        overrides: Mapping[str, str] | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        items: Mapping[str, Any] | None = None,
    ) -> Config:
        """Run the files in turn, in a namespace that starts with `items`.

        They can ask `config` for the `overrides`, which are text, and the `values`. Afterwards both replace theirs.
        """
        config = cls(items, overrides)
        config._values = {key: _normalized(key, value) for key, value in (values or {}).items()}
        config._command_line |= config._values.keys()
        with config.as_global():
            for path in paths:
                config.load_file(path)
        for key in config._command_line & config.typed_dict.keys():
            if key in config._values:
                config.set(key, config._values[key])
            else:
                config.set(key, _normalized(key, _typed_like(config.typed_dict[key], key, config._overrides[key])))
        _loaded[id(config.typed_dict)] = config
        return config

    @contextmanager
    def as_global(self) -> Iterator[None]:
        """Make this the config that `global_config` gives in a block."""
        token = _global.set(self)
        try:
            yield
        finally:
            _global.reset(token)

    @property
    def settings(self) -> Settings:
        """The keys that the framework knows, as typed attributes."""
        return Settings(self)

    def copy(self, **changes: Any) -> Config:
        """A config with a namespace of its own, and with these keys changed.

        Functions that the files define go on seeing this config's variables. For changes that they must see too,
        use `temporarily`.
        """
        other = copy.copy(self)
        other.typed_dict, other.files = self.typed_dict | changes, [*self.files]
        other._overrides = dict(self._overrides)
        return other

    @contextmanager
    def temporarily(self, **changes: Any) -> Iterator[None]:
        """Change these keys for a block. Afterwards each key is as before, whatever the block has done to it."""
        saved = dict(self.typed_dict)
        self.update(changes)
        try:
            yield
        finally:
            for key in self.typed_dict.keys() - saved.keys():
                del self.typed_dict[key]
            self.update(saved)

    def load_file(self, path: PathLike) -> None:
        """Run one more file in this config's namespace."""
        text = read_text(path)
        self.files.append(str(path))
        match format_of(path, text):
            case "json":
                self.update(parse_json(path, text))
            case "lines":
                self._load_lines(path, text)
            case "python":
                self._run(path, text)

    def _load_lines(self, path: PathLike, text: str) -> None:
        """A line acts like `++key value`. The key "include" names further files."""
        if (real_path := os.path.realpath(path)) in self._loading:
            raise UserError(f"{str(path)!r} includes itself.")
        self._loading.append(real_path)
        try:
            for number, key, value in parse_lines(path, text):
                with located(place(path, number)):
                    self._add_line(key, value)
        finally:
            self._loading.pop()

    def _add_line(self, key: str, value: str) -> None:
        if key == "include":
            for name in value.split(","):
                self.load_file(name.strip())
        elif key in self.typed_dict:
            self.set(key, _typed_like(self.typed_dict[key], key, value))
        elif value.lower() in ("true", "false"):
            self.set(key, _TRUTH[value.lower()])
        elif key not in self._command_line:
            self._overrides[key] = value

    def _run(self, path: PathLike, text: str) -> None:
        code, names_read = _compile_python(path, text)
        self._read_by_code |= names_read
        self.update({"config": self, "__file__": str(path), "__name__": _MODULE_NAME, CONFIG_CODE: True})
        sys.modules.setdefault(_MODULE_NAME, _ConfigModule(_MODULE_NAME))
        with self.as_global(), config_mistakes():
            exec(code, self.typed_dict)

    def suspicious_keys(self) -> Iterator[tuple[str, str | None]]:
        """Keys that nothing has read and that look like mistakes, each with the key that was probably meant.

        Configs are full of unused variables, so those count only if they nearly match a key that is not set.
        """
        known = KNOWN_KEYS | self._asked
        missed = known - {*self.given_keys()}
        for key in sorted({*self.given_keys()} - self._asked - self._read_by_code):
            if key in self._command_line and key not in self.typed_dict:
                yield key, None if key in known else next(iter(difflib.get_close_matches(key, known, n=1)), None)
            elif key not in known and (meant := difflib.get_close_matches(key, missed, n=1, cutoff=0.88)):
                yield key, meant[0]

    @property
    def command_line_keys(self) -> frozenset[str]:
        """Those that `++key value`, or a keyword in its place, has set."""
        return self._command_line

    def given_keys(self) -> builtins.list[str]:
        """All that the files define, and all overrides."""
        return [*{**self.typed_dict, **self._values, **self._overrides}]

    def has(self, key: str) -> builtins.bool:
        self._asked.add(key)
        return key in self.typed_dict or key in self._values or key in self._overrides

    def set(self, key: str, value: Any) -> None:
        self.typed_dict[key] = value

    def update(self, items: Mapping[str, Any]) -> None:
        self.typed_dict.update(items)

    def typed_value(self, key: str, default: Any = None) -> Any:
        """The value as it is. Text from the command line is read as a Python literal if it is one."""
        if not self.has(key):
            return default
        if self._is_text(key):
            return _normalized(key, _literal_or_text(self._overrides[key]))
        return _normalized(key, self.typed_dict[key] if key in self.typed_dict else self._values[key])

    opt_typed_value = typed_value

    def is_true(self, key: str, default: builtins.bool = False) -> builtins.bool:
        """Whether the value, of any type, is true."""
        value = self.typed_value(key, default)
        return _TRUTH.get(value.lower(), value != "") if isinstance(value, str) else builtins.bool(value)

    def value(self, key: str, default: Any = None) -> Any:
        """The value as text; the items of a list are joined by commas."""
        value = self.typed_value(key)
        if value is None:
            return _normalized(key, default)
        if self._is_text(key):
            return _normalized(key, self._overrides[key])
        return ",".join(map(str, value)) if isinstance(value, builtins.list | tuple) else str(value)

    def int(self, key: str, default: Any = None) -> Any:
        return self._converted(key, default, _to_int, "a whole number")

    def float(self, key: str, default: Any = None) -> Any:
        return self._converted(key, default, builtins.float, "a number")

    def bool(self, key: str, default: Any = None) -> Any:
        return self._converted(key, default, lambda value: _TRUTH[str(value).lower()], "True or False")

    def list(self, key: str, default: Sequence[Any] = ()) -> builtins.list[Any]:
        """The value as a list: a single value becomes one item, and command-line text is split at commas."""
        value = self.typed_value(key)
        if value is None:
            return [*(default or ())]
        if isinstance(value, str) and self._is_text(key):
            return [*value.split(",")]
        return [*value] if isinstance(value, builtins.list | tuple) else [value]

    def _is_text(self, key: str) -> builtins.bool:
        """Whether the value is the text of `++key value` or of a key-value file, and no Python object."""
        return key not in self.typed_dict and key not in self._values

    def _converted(self, key: str, default: Any, convert: Callable[[Any], Any], expected: str) -> Any:
        value = self.typed_value(key)
        try:
            return default if value is None else convert(value)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise UserError(f"expected {expected}, got {value!r}.", where=f"config key {key!r}") from error


class _ConfigModule(ModuleType):
    """The global config's variables, where `pickle` and `dataclasses` look for the module of a config's code."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return config.typed_dict if (config := global_config()) else {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self.__dict__:
            raise AttributeError(f"the config does not define {name!r}")
        return self.__dict__[name]


def global_config() -> Config | None:
    """The config that the running code belongs to, in a process that may hold several.

    That is the one of the innermost `as_global` block. Outside such a block, as in a thread that a dataset has
    started, it is the config whose function is running, or else the one that was loaded last.
    """
    if config := _global.get():
        return config
    frame: FrameType | None = sys._getframe()
    while frame:
        if config := _loaded.get(id(frame.f_globals)):
            return config
        frame = frame.f_back
    return next(reversed([*_loaded.values()]), None)


def set_global_config(config: Config | None) -> None:
    """Make `config` the global one, until the end of the `as_global` block if this is called in one."""
    _global.set(config)
    if config:
        _loaded[id(config.typed_dict)] = config


def compile_config(path: PathLike) -> tuple[CodeType, set[str]]:
    """Check a config's syntax without running it. Returns its code and the names of the variables that it reads."""
    source = read_text(path)
    if (kind := format_of(path, source)) != "python":
        (parse_json if kind == "json" else parse_lines)(path, source)
    return _compile_python(path, source if kind == "python" else "")


def _compile_python(path: PathLike, source: str) -> tuple[CodeType, set[str]]:
    try:
        tree = ast.parse(source, str(path))
        # Tools paste functions into configs with their type hints, but without the imports that those need.
        code = compile(tree, str(path), "exec", __future__.annotations.compiler_flag, dont_inherit=True)
    except SyntaxError as error:
        raise UserError(f"SyntaxError: {error.msg}", (error.text or "").strip(), place(path, error.lineno)) from error
    except ValueError as error:  # null bytes, before Python 3.12
        raise UserError(f"this is not Python text: {error}.", where=place(path)) from error
    return code, {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _normalized(key: str, value: Any) -> Any:
    """The task counts in any letter case. The getters give it in lower case; the config's variable stays as it is."""
    return value.lower() if key == "task" and isinstance(value, str) else value


def _to_int(value: Any) -> int:
    if not isinstance(value, str) and value != int(value):
        raise ValueError(value)
    return int(value)


def _literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        return text


def _typed_like(old: Any, key: str, text: str) -> Any:
    """The value of `++key text` where the config gave `old`: text stays text, and anything else is an expression."""
    if isinstance(old, str):
        return text
    if old is None:
        return _literal_or_text(text)
    if isinstance(old, bool) and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    try:
        return eval(text, {"__builtins__": _EXPRESSION_NAMES})
    except Exception as error:
        if not isinstance(old, numbers.Number):
            return text
        with suppress(ValueError):
            return float(text)  # "inf", or digits with a leading zero
        raise UserError(f"expected a value like the config's {old!r}, got {text!r}.", where=f"++{key}") from error
