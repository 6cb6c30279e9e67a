"""Stand-ins for the modules of TensorFlow, which find each name in version 2 or else in version 1."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import tensorflow as tf

from returnn_tf.base.log import log
from returnn_tf.compat.active import active
from returnn_tf.compat.helpers import excluding
from returnn_tf.compat.tf1 import initializers, layers, randomness, variables
from returnn_tf.nn.weights import refuse_if_packed


class View(ModuleType):
    """The names of the `modules`, the earlier one's first. `own` maps names, with dots for depth, to replacements."""

    def __init__(self, name: str, modules: Sequence[ModuleType], own: Mapping[str, Any]) -> None:
        super().__init__(name)
        self.__modules = modules
        self.__own = own

    def __getattr__(self, key: str) -> Any:
        setattr(self, key, value := self.__find(key))
        return value

    def __dir__(self) -> list[str]:
        own = (name.partition(".")[0] for name in self.__own)
        return sorted({*own, *(key for module in self.__modules for key in dir(module))})

    def __find(self, key: str) -> Any:
        if key in self.__own:
            return self.__own[key]
        inner = {
            name.removeprefix(f"{key}."): value for name, value in self.__own.items() if name.startswith(f"{key}.")
        }
        is_gone = key in ("contrib", "initializers", "layers")
        found = [] if is_gone and inner else [getattr(each, key) for each in self.__modules if hasattr(each, key)]
        if inner or (found and type(found[0]) is type(tf.math) and key not in ("keras", "compat")):
            return View(f"{self.__name__}.{key}", found, inner)
        if not found:
            raise AttributeError(f"neither TensorFlow nor returnn_tf offers '{self.__name__}.{key}'")
        versions = list({id(each): _REPLACED.get(id(each), each) for each in found}.values())
        are_functions = all(isinstance(each, FunctionType) for each in versions)
        return _by_keywords(*versions) if len(versions) == 2 and are_functions else versions[0]


def _by_keywords(new: Callable[..., Any], old: Callable[..., Any]) -> Callable[..., Any]:
    """The function of version 2, except for a call with a keyword that only version 1 has, such as `keep_dims`."""
    only_old = inspect.signature(old).parameters.keys() - inspect.signature(new).parameters.keys()

    @functools.wraps(new)
    def either(*arguments: Any, **options: Any) -> Any:
        return (old if only_old & options.keys() else new)(*arguments, **options)

    return either


def _where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> tf.Tensor:
    """A vector picks whole rows in version 1, and runs along the last axis in version 2. The shapes tell which."""
    if not all(map(tf.is_tensor, (condition, x, y))):
        return tf.where(condition, x, y, name)
    if condition.shape.rank != 1 or x.shape.rank != y.shape.rank or (x.shape.rank or 0) < 2:
        return tf.where(condition, x, y, name)
    size, last, call = condition.shape[0], x.shape[-1], active.get()
    is_recent = call is not None and call.ctx.run.behavior_version > 0
    is_along_last = size == 1 or (size == last and (size is not None or is_recent))
    return tf.where(condition if is_along_last else condition[(..., *[None] * (x.shape.rank - 1))], x, y, name)


def _checking_for_packed_weights(gradients: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gradients)
    def checked(ys: Any, xs: Any, *arguments: Any, **options: Any) -> Any:
        for x in tf.nest.flatten(xs):
            refuse_if_packed(x)
        return gradients(ys, xs, *arguments, **options)

    return checked


@functools.cache
def _warn_of_summaries() -> None:
    log.warning("the config's code calls tf.summary, but these summaries are not written.")


def _no_summary(*arguments: Any, **options: Any) -> None:
    _warn_of_summaries()


def _already_so() -> None:
    """Layers always run in a graph, and the switch would change TensorFlow for the engine too."""


_REPLACED = {
    id(real): ours for real, ours in [*randomness.REPLACEMENTS, *variables.REPLACEMENTS, *excluding.REPLACEMENTS]
}
_REPLACED |= {id(real): _checking_for_packed_weights(real) for real in (tf.gradients, tf.compat.v1.gradients)}
_SWITCHES = ("eager_execution", "v2_behavior", "control_flow_v2", "v2_tensorshape", "resource_variables")
_EVERYWHERE = {f"summary.{kind}": _no_summary for kind in ("audio", "histogram", "image", "scalar", "text")}
_OLD = {**_EVERYWHERE, **layers.NAMES, **{f"disable_{switch}": _already_so for switch in _SWITCHES}}

v1 = View("tensorflow.compat.v1", [tf.compat.v1], _OLD | initializers.names(tf.compat.v1))
v2 = View("tensorflow.compat.v2", [tf.compat.v2], _EVERYWHERE | initializers.names(tf.compat.v2))
plain = View(
    "tensorflow",
    [tf, tf.compat.v1],
    _OLD | initializers.names(tf, tf.compat.v1) | {"where": _where, "name_scope": tf.compat.v1.name_scope},
)
for _view in (v1, v2, plain):
    vars(_view)["compat"] = View("tensorflow.compat", [tf.compat], {"v1": v1, "v2": v2})
