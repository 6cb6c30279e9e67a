"""Modules and functions described by dicts, so that a config can hold them."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, suggest

__all__ = ["build_dict", "build_from_dict"]


def build_from_dict(d: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Make the module or function that a dict describes.

    Args:
        d: Its "class" is a name such as "rf.Linear" or "package.module.Name". The other items are keyword arguments.
        args: Positional arguments for the class.
        kwargs: Further keyword arguments.

    Returns:
        An instance of the class. For a function, that function with the arguments bound.

    Example:
        >>> norm = rf.build_from_dict({"class": "rf.LayerNorm", "eps": 0.01}, rf.Dim(8, name="features"))
        >>> norm, norm.eps
        (<LayerNorm>, 0.01)
    """
    options = dict(d)
    path = options.pop("class", None)
    if not isinstance(path, str) or "." not in path:
        raise UserError(f"expected a dict with a 'class' such as 'rf.Linear', not {d!r:.80}.")
    module_name, _, name = path.rpartition(".")
    module = rf if module_name == "rf" else importlib.import_module(module_name)
    if not hasattr(module, name):
        raise UserError(f"{module_name} has no {name!r}.", suggest(name, dir(module)))
    target = getattr(module, name)
    if isinstance(target, type):
        return target(*args, **options, **kwargs)
    return functools.partial(target, *args, **options, **kwargs) if args or options or kwargs else target


def build_dict(cls: Callable[..., Any], **kwargs: Any) -> dict[str, Any]:
    """Describe the call `cls(**kwargs)` as a dict, for `build_from_dict` or for a module's option.

    Example:
        >>> rf.build_dict(rf.LayerNorm, eps=0.01)
        {'class': 'rf.LayerNorm', 'eps': 0.01}
    """
    names = [f"rf.{name}" for name in rf.__all__ if getattr(rf, name) is cls]
    return {"class": names[0] if names else f"{cls.__module__}.{cls.__name__}", **kwargs}
