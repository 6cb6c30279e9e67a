"""What the searches with a neural language model share, for layer dicts and rf."""

from __future__ import annotations

from returnn_tf.base import Settings, UserError

__all__ = ["check_lm_labels", "ctc_beam_size"]


def ctc_beam_size(given: int | None, settings: Settings) -> int:
    """That of a CTC search with a language model, for which a greedy search is no good default."""
    return given or (settings.beam_size if settings.is_set(Settings.beam_size) else 8)


def check_lm_labels(
    lm_size: int | None, num_labels: int, bos_label: int | None, eos_label: int | None, blank: int | None = None
) -> None:
    """A language model has the search's labels, perhaps but for a last `blank`. Its begin and end label may follow."""
    size = lm_size or 0
    for name, label in {"begin": bos_label, "end": eos_label}.items():
        if label is not None and not 0 <= label < size:
            raise UserError(f"the {name} label of the language model is {label}, but it has {lm_size} labels.")
    if size < num_labels - (blank == num_labels - 1) or any(
        label not in (bos_label, eos_label) for label in range(num_labels, size)
    ):
        raise UserError(
            f"the language model has {lm_size} labels, but the model that it is fused with has {num_labels}.",
            "Train both with the same vocabulary. Only a begin and an end label may follow in the language model's.",
        )
