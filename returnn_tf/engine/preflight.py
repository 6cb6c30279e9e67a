"""What a task does before its work: refuse or mention the keys that it cannot follow."""

from __future__ import annotations

from returnn_tf.base import Config, UserError
from returnn_tf.base.log import log
from returnn_tf.base.settings import KNOWN_KEYS

__all__ = ["check_supported", "warn_about_suspicious_keys", "warn_about_unknown_keys"]


def check_supported(config: Config, task: str) -> None:
    """Refuse the keys that `task` would have to act on, and warn about the ones that it can do without."""
    config.settings.check_supported(task)
    if config.settings.backend == "torch" and (dtype := config.settings.default_float_dtype) != "float32":
        if dtype != "bfloat16":
            hint = "Parameters are always float32. For products in 16 bits, use torch_amp."
            raise UserError(f"{dtype!r} is not supported.", hint, "config key 'default_float_dtype'")
        log.warning("default_float_dtype = 'bfloat16' holds for the products in training. All else stays float32.")
    if task != "summary" and (ignored := config.settings.ignored_keys()):
        log.warning("these keys for debugging or resources have no effect: %s.", ", ".join(ignored))
    if task != "summary" and (unread := config.settings.unread_keys()):
        log.warning("with backend = %r these keys have no effect: %s.", config.settings.backend, ", ".join(unread))


def warn_about_suspicious_keys(config: Config) -> None:
    """Call this once a task has read all its settings."""
    for key, meant in config.suspicious_keys():
        _warn_about(key, meant)


def warn_about_unknown_keys(config: Config) -> None:
    """The same for a model whose use is still to come, and may read any key that we know."""
    for key, meant in config.suspicious_keys():
        if key not in KNOWN_KEYS:
            _warn_about(key, meant)


def _warn_about(key: str, meant: str | None) -> None:
    log.warning("nothing reads the key %r.%s", key, f" Did you mean {meant!r}?" if meant else "")
