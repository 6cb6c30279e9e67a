"""The config as config code knows it."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from returnn_tf.base import Config
from returnn_tf.compat.importer import BUILTINS, shell_importable

if TYPE_CHECKING:
    from returnn_tf.base.files import PathLike
    from returnn_tf.network.callbacks import Call


class ShellConfig(Config):
    """Its files run as config code, and their callbacks get RETURNN's objects."""

    @contextmanager
    def as_global(self) -> Iterator[None]:
        """In the block, RETURNN's names can also be imported by installed packages that the config uses."""
        with super().as_global(), shell_importable():
            yield

    def load_file(self, path: PathLike) -> None:
        self.set("__builtins__", BUILTINS)
        super().load_file(path)

    @property
    def call_type(self) -> type[Call]:
        from returnn_tf.compat.objects.call import ShellCall

        return ShellCall

    @property
    def dict(self) -> Mapping[str, Any]:
        """The text of the command line's `++key value` pairs."""
        return {key: text.split(",") for key, text in self._overrides.items()}

    def is_typed(self, key: str) -> bool:
        return self.has(key) and not self._is_text(key)

    def is_of_type(self, key: str, types: Any) -> bool:
        return self.is_typed(key) and isinstance(self.typed_value(key), types)

    def get_of_type(self, key: str, types: Any, default: Any = None) -> Any:
        return self.typed_value(key) if self.is_of_type(key, types) else default

    def bool_or_other(self, key: str, default: Any = None) -> Any:
        value = self.typed_value(key, default)
        return self.bool(key) if isinstance(value, str) and value.lower() in ("true", "false") else value

    def int_list(self, key: str, default: Any = ()) -> builtins.list[int]:
        return [int(item) for item in self.list(key, default)]

    def float_list(self, key: str, default: Any = ()) -> builtins.list[float]:
        return [float(item) for item in self.list(key, default)]
