"""What an exception in a layer means: a mistake in the layer's options or its config code, or a bug of ours."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from returnn_tf.base.annotations import misfit
from returnn_tf.base.blame import as_mistake, cause_of, is_refused_by_library, wrong_keyword
from returnn_tf.base.errors import UserError
from returnn_tf.network.graph import Node, Ref, Region, Role
from returnn_tf.network.options import CommonOptions, InputOptions, LossOptions
from returnn_tf.network.spec import LOSSES
from returnn_tf.tensor import Tensor

__all__ = ["blamed_on", "node_in_progress"]

_NAMES_OF_LAYERS: dict[type, Any] = {Tensor: (str, Ref), Ref: str, Region: Mapping}
_UNITS = "unit", "subnetwork", "true_layer", "false_layer"
_NOTE = "while building "
_in_progress: ContextVar[Node | None] = ContextVar("node in progress", default=None)


def node_in_progress() -> Node | None:
    """The innermost node that is being built."""
    return _in_progress.get()


@contextmanager
def blamed_on(node: Node, values: Mapping[Ref, Tensor] | None = None) -> Iterator[None]:
    """Name `node` in any failure of the block. `values` has its inputs, once they are built.

    The failure is the user's if an option does not fit its annotation, if config code is at fault, or if TensorFlow
    refuses the shapes or types. Anything else is a bug, and passes with a note.
    """
    token = _in_progress.set(node)
    try:
        yield
    except UserError as error:
        error.where = error.where or [node.where]
        raise
    except Exception as error:
        notes = getattr(error, "__notes__", [])
        if any(note.startswith(_NOTE) for note in notes):  # A layer inside this one has found it to be a bug.
            raise
        if not (mistake := _as_mistake(error, node)):
            error.__notes__ = [*notes, _NOTE + node.where]
            raise
        mistake.where.insert(0, node.where)
        if values is not None:
            inputs = ", ".join(f"{ref!r} {values.get(ref, '')}" for ref in node.sources) or "none"
            mistake.hint = f"{mistake.hint or ''}\nIts inputs: {inputs}.".lstrip()
        raise mistake from error
    finally:
        _in_progress.reset(token)


def _as_mistake(error: Exception, node: Node) -> UserError | None:
    layer = node.sources[0].node if node.role in (Role.LOSS, Role.PENALTY) else node
    nested = dict(_nested_options(layer.given))
    options = nested | dict(layer.given)
    if mistake := as_mistake(error, calls_user_code=any(map(callable, options.values()))):
        return mistake
    if wrong := _of_wrong_type(layer) or _degenerate(error, options):
        return UserError(f"the option {wrong}")
    if wrong := wrong_keyword(error, nested):
        return UserError(wrong)
    return UserError(cause_of(error)) if is_refused_by_library(error) else None


def _of_wrong_type(layer: Node) -> str | None:
    checks = [(layer.given, owner) for owner in (CommonOptions, InputOptions, layer.spec.function)]
    if isinstance(loss_options := layer.given.get("loss_opts"), Mapping):
        checks.append((loss_options, LossOptions))
        if (loss := layer.given.get("loss")) in LOSSES:
            checks.append((loss_options, LOSSES[loss].function))
    return next(filter(None, (misfit(options, owner, _NAMES_OF_LAYERS) for options, owner in checks)), None)


def _degenerate(error: Exception, options: Mapping[str, Any]) -> str | None:
    """An option that is 0 explains a division by zero, and an empty list also an item that is not there."""
    for name, value in options.items():
        is_empty = isinstance(value, list | tuple) and not value and name != "from"
        if is_empty and isinstance(error, ZeroDivisionError | IndexError | ValueError):
            return f"{name!r} is empty ({cause_of(error)})."
        if type(value) in (int, float) and value == 0 and isinstance(error, ZeroDivisionError):
            return f"{name!r} is 0 ({cause_of(error)})."
    return None


def _nested_options(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of options that are dicts themselves, such as `unit_opts`. The layers of a unit do not count."""
    for name, option in options.items():
        if isinstance(option, Mapping) and name not in _UNITS:
            yield from option.items()
            yield from _nested_options(option)
