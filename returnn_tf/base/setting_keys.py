"""How a config key is declared: its type, its default and one line of docs. `Settings` has the declarations."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

if TYPE_CHECKING:
    from returnn_tf.base.config import Config
    from returnn_tf.base.settings import Settings

T = TypeVar("T")
D = TypeVar("D")


@dataclasses.dataclass
class Key(Generic[T]):
    """One config key. On a `Settings` object, the attribute gives the config's present value, converted to `T`."""

    topic: str
    type: str
    default: Any
    doc: str
    read: Callable[[Config, str, Any], T]
    name: str = ""

    def __set_name__(self, owner: builtins.type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, settings: None, owner: builtins.type) -> Key[T]: ...
    @overload
    def __get__(self, settings: Settings, owner: builtins.type) -> T: ...
    def __get__(self, settings: Settings | None, owner: builtins.type) -> Any:
        return self if settings is None else self.read(settings.config, self.name, self.default)


@dataclasses.dataclass(frozen=True)
class Topic:
    """Declares the keys of one section of the reference. A key that is set to None has its default, unless `any`."""

    title: str

    def int(self, default: D, doc: str) -> Key[builtins.int | D]:
        return Key(self.title, "int", default, doc, lambda config, *key: config.int(*key))

    def float(self, default: D, doc: str) -> Key[builtins.float | D]:
        return Key(self.title, "float", default, doc, lambda config, *key: config.float(*key))

    def bool(self, default: D, doc: str) -> Key[builtins.bool | D]:
        """True or False, and an error for any other value."""
        return Key(self.title, "bool", default, doc, lambda config, *key: config.bool(*key))

    def flag(self, doc: str) -> Key[builtins.bool]:
        """Off by default, and switched on by any true value."""
        return Key(self.title, "bool", False, doc, lambda config, *key: config.is_true(*key))

    def text(self, default: D, doc: str) -> Key[str | D]:
        return Key(self.title, "str", default, doc, lambda config, *key: config.value(*key))

    def list(self, item_type: str, default: Sequence[Any], doc: str) -> Key[builtins.list[Any]]:
        """One item, or a list of them."""
        return Key(self.title, f"{item_type} or list", default, doc, lambda config, *key: config.list(*key))

    def any(self, type: str, doc: str, default: Any = None) -> Key[Any]:
        """The value as it is, for its reader to check. `type` says in words what fits."""
        return Key(self.title, type, default, doc, lambda config, *key: config.typed_value(*key))

    def feature(self, type: str, doc: str) -> Key[Any]:
        """Like `any`, but None for each value that means "off", such as the text "false"."""
        return Key(self.title, type, None, doc, _value_if_true)


def _value_if_true(config: Config, key: str, default: None) -> Any:
    return config.typed_value(key) if config.is_true(key) else default
