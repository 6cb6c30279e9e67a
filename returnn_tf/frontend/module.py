"""Modules: objects that hold parameters and other modules in their attributes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from returnn_tf.frontend.parameter import Parameter
from returnn_tf.tensor import Dim

__all__ = ["Functional", "Module", "setup_post_hook_on_method"]


class Module:
    """The base class of models and their parts: an object that holds parameters and other modules in attributes.

    A parameter is named by its shortest path of attributes, in checkpoints too. Lists, tuples and dicts of modules
    count.

    Example:
        >>> class Residual(rf.Module):
        ...     def __init__(self, dim):
        ...         self.linear = rf.Linear(dim, dim)
        ...     def __call__(self, x):
        ...         return x + self.linear(x)
        >>> [name for name, _ in Residual(rf.Dim(4, name="features")).named_parameters()]
        ['linear.weight', 'linear.bias']
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no __call__.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> Any:
        """The state before the first frame, for sequences over `batch_dims`. None if the module has no state."""
        return None

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules in this one's own attributes, with their names."""
        return ((name, value) for name, value in _members(vars(self)) if isinstance(value, Module))

    def children(self) -> Iterator[Module]:
        """The modules in this one's own attributes."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, *, recurse: bool = True, include_self: bool = True, memo: set[Module] | None = None, prefix: str = ""
    ) -> Iterator[tuple[str, Module]]:
        """Each module once, level by level, with its path ("encoder.layers.0"). Without `recurse`, only one level.

        The modules in `memo` are passed over, and those that are found are added to it.
        """
        found, seen = [(prefix.rstrip("."), self)], {id(self), *map(id, memo or ())}
        if memo is not None and self in memo:
            return iter(())
        for path, module in found if recurse else found[:]:
            for name, child in module.named_children():
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append((f"{path}.{name}".lstrip("."), child))
        if memo is not None:
            memo.update(module for _, module in found)
        return iter(found if include_self else found[1:])

    def modules(self, *, recurse: bool = True, include_self: bool = True) -> Iterator[Module]:
        """The modules of `named_modules`, without their paths."""
        return (module for _, module in self.named_modules(recurse=recurse, include_self=include_self))

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its path, once even if it is shared. Without `recurse`, only this module's own."""
        seen = set()
        for path, module in self.named_modules() if recurse else [("", self)]:
            for name, value in _members(vars(module)):
                if isinstance(value, Parameter) and id(value) not in seen:
                    seen.add(id(value))
                    yield f"{path}.{name}".lstrip("."), value

    def parameters(self, *, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters of `named_parameters`, without their paths."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    @property
    def has_parameters(self) -> bool:
        """Whether this module or one inside it has a parameter."""
        return any(True for _ in self.parameters())

    def get_deep(self, target: str) -> Any:
        """The attribute at the path `target`, such as "encoder.layers.0"."""
        return functools.reduce(_member, filter(None, target.split(".")), self)

    def set_deep(self, target: str, value: Any) -> None:
        """Set the attribute at the path `target` to `value`."""
        path, _, name = target.rpartition(".")
        setattr(self.get_deep(path), name, value)

    def apply(self, fn: Callable[[Module], None]) -> Module:
        """Call `fn` on each module, the innermost first."""
        for module in reversed(list(self.modules())):
            fn(module)
        return self

    def to(self, *, device: str | None = None, dtype: str | None = None) -> None:
        """`Parameter.to` for all parameters."""
        for parameter in self.parameters():
            parameter.to(device=device, dtype=dtype)

    def get_default_name(self) -> str:
        """The name of its class in snake case, such as "layer_norm"."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__.lstrip("_")).lower()

    def register_forward_hook(self, hook: Callable[..., Any], *, prepend: bool = False) -> HookHandle:
        """After each call, run `hook(module, args, kwargs, result)`. What it returns, unless None, is the new result.

        With `prepend`, it runs before the earlier hooks. The `remove` method of the returned handle ends it.
        """
        return setup_post_hook_on_method(self, "__call__", hook, prepend=prepend)


def setup_post_hook_on_method(obj: Any, attr: str, hook: Callable[..., Any], *, prepend: bool = False) -> HookHandle:
    """Run `hook` after each call of the method `attr` of any object `obj`. Other instances are not affected.

    `hook`, `prepend` and the returned handle are as for `Module.register_forward_hook`.

    Example:
        >>> norm = rf.LayerNorm(rf.Dim(2, name="features"))
        >>> handle = rf.setup_post_hook_on_method(norm, "get_default_name", lambda obj, args, kwargs, name: name * 2)
        >>> norm.get_default_name()
        'layer_normlayer_norm'
    """
    by_method = vars(obj).setdefault("_post_hooks", {})
    if attr not in by_method:
        obj.__class__ = with_attribute(type(obj), attr, _calling_hooks(getattr(type(obj), attr), attr))
    hooks = by_method.setdefault(attr, [])
    hooks.insert(0 if prepend else len(hooks), handle := HookHandle(hook, hooks))
    return handle


class HookHandle:
    """A hook in the list of a module's hooks."""

    def __init__(self, hook: Callable[..., Any], hooks: list[HookHandle]) -> None:
        self.hook, self._hooks = hook, hooks

    def remove(self) -> None:
        if self in self._hooks:
            self._hooks.remove(self)


def _calling_hooks(call: Callable[..., Any], attr: str) -> Callable[..., Any]:
    @functools.wraps(call)
    def with_hooks(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        result = call(module, *args, **kwargs)
        for handle in list(vars(module).get("_post_hooks", {}).get(attr, ())):
            changed = handle.hook(module, args, kwargs, result)
            result = result if changed is None else changed
        return result

    return with_hooks


def with_attribute(cls: type, name: str, value: Any) -> Any:
    """A subclass of the same name with one more attribute: Python looks for `__call__` and properties in the class."""
    return type(cls)(cls.__name__, (cls,), {name: value, "__module__": cls.__module__})


class Functional(Module):
    """The function `func` as a module. `attribs` become attributes, so that the parameters which it uses have names.

    Example:
        >>> scale = rf.Parameter([], initial=2.0)
        >>> module = rf.Functional(lambda x: x * scale, attribs={"scale": scale})
        >>> module(rf.convert_to_tensor([1.0, 2.0])).raw_tensor.tolist()
        [2.0, 4.0]
    """

    def __init__(self, func: Callable[..., Any], *, attribs: Mapping[str, Any] | None = None) -> None:
        self.func = func
        vars(self).update(attribs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


def _members(container: Any, prefix: str = "") -> Iterator[tuple[str, Module | Parameter]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, Module | Parameter):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple):
            yield from _members(value, f"{prefix}{key}.")


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, dict):
        return {str(key): value for key, value in owner.items()}[name]
    return owner[int(name)] if isinstance(owner, list | tuple) else getattr(owner, name)
