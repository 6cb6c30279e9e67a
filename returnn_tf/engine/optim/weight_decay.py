"""Which parameters of an rf model get the optimizer's weight decay, under the back ends "torch" and "tensorflow"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.base.blame import user_code
from returnn_tf.base.errors import located, unknown
from returnn_tf.engine.module_layout import ModuleParameter

__all__ = ["DECAY_OPTIONS", "decayed_parameters", "module_classes"]

DECAY_OPTIONS = _BLACKLIST, _CHECK = "weight_decay_modules_blacklist", "weight_decay_custom_include_check"


def decayed_parameters(parameters: Sequence[ModuleParameter], options: Mapping[str, Any]) -> list[ModuleParameter]:
    """All but those whose name ends in "bias", and the blacklisted modules' own. The custom check overrules that."""
    with located(f"config key 'optimizer', {_BLACKLIST!r}"):
        blacklist = module_classes(options.get(_BLACKLIST) or ())

    def is_decayed(each: ModuleParameter) -> bool:
        if check := options.get(_CHECK):
            with user_code(where := f"config key 'optimizer', {_CHECK!r}"):
                # Despite the argument's name, RETURNN passes only the last part of the path.
                answer = check(
                    module=each.owner, rf_module=each.owner, full_param_name=each.attribute, param=each.parameter
                )
            if not isinstance(answer, bool | None):
                raise UserError(f"expected True, False or None from it, got {answer!r:.60}.", where=where)
            if answer is not None:
                return answer
        return not each.attribute.endswith("bias") and not isinstance(each.owner, blacklist)

    return list(filter(is_decayed, parameters))


def module_classes(given: Any) -> tuple[type, ...]:
    """PyTorch's own classes match nothing in an rf model, and are left out."""
    if not isinstance(given, list | tuple):
        raise UserError(f"expected a list of module classes or of their names, got {given!r:.60}.")
    classes = []
    for entry in given:
        if (entry if isinstance(entry, str) else str(getattr(entry, "__module__", ""))).startswith("torch."):
            continue
        is_named = isinstance(entry, str) and entry.startswith("rf.")
        found = getattr(rf, entry.rpartition(".")[2], None) if is_named else entry
        if is_named and found is None:
            raise unknown("module class", entry, (f"rf.{name}" for name in rf.__all__))
        if not (isinstance(found, type) and issubclass(found, rf.Module)):
            raise UserError(f"expected a module class, or a name such as 'rf.Embedding', got {entry!r:.60}.")
        classes.append(found)
    return tuple(classes)
