"""The words of a command line that set config keys: `++key value`, and the flags of RETURNN's `rnn.py`."""

from __future__ import annotations

from collections.abc import Sequence

from returnn_tf.base.errors import UserError

__all__ = ["FLAGS", "OVERRIDES_HELP", "split_overrides", "split_settings"]

OVERRIDES_HELP = "Any setting of the config can be changed with ++key value, as in ++num_epochs 3."

FLAGS = {
    ("-x", "--task"): "task",
    ("-n", "--num_epochs"): "num_epochs",
    ("-e", "--epoch"): "epoch",
    ("-L", "--load"): "load",
    ("-i", "--save_interval"): "save_interval",
    ("-r", "--learning_rate"): "learning_rate",
    ("-m", "--momentum"): "momentum",
    ("-b", "--batch_size"): "batch_size",
    ("-z", "--max_sequences"): "max_seqs",
    ("-c", "--chunking"): "chunking",
    ("-w", "--window"): "window",
    ("-E", "--eval"): "eval",
    ("-k", "--output_file"): "output_file",
    ("-u", "--device"): "device",
    ("-l", "--log"): "log",
    ("-v", "--verbose"): "log_verbosity",
    # The framework reads none of the rest, but a config's own code may.
    ("-a", "--activation"): "activation",
    ("-d", "--description"): "description",
    ("-f", "--gate_factors"): "gate_factors",
    ("-g", "--lreg"): "lreg",
    ("-j", "--dropout"): "dropout",
    ("-o", "--order"): "order",
    ("-p", "--loss"): "loss",
    ("-q", "--cache"): "cache",
    ("-s", "--hidden_sizes"): "hidden_sizes",
    ("-t", "--truncate"): "truncate",
    ("-y", "--hidden_type"): "hidden_type",
}
"""The short and the long form of each flag, and the key that it sets."""

_KEY_OF_FLAG = {form: key for forms, key in FLAGS.items() for form in forms}
_WHERE = "the command line"


def split_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The other words, and the text of each `++key value` or `++key=value`."""
    rest, overrides = [], {}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("++"):
            rest.append(word)
            continue
        key, equals, inline = word[2:].partition("=")
        value = inline if equals else next(remaining, None)
        if not key or value is None or value.startswith("++"):
            raise UserError(f"{word} needs a key and a value.", OVERRIDES_HELP, _WHERE)
        # Upstream's users write a negative number as +-1.
        overrides[key] = value[1:] if value.startswith("+-") else value
    return rest, overrides


def split_settings(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Like `split_overrides`, but `FLAGS` set keys too, and `--config FILE` stands for `FILE`."""
    others, overrides = split_overrides(words)
    rest, flagged = [], {}
    remaining = iter(others)
    for word in remaining:
        flag, _, inline = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if flag not in _KEY_OF_FLAG and flag != "--config":
            rest.append(word)
        elif (value := inline or next(remaining, None)) is None:
            raise UserError(f"{flag} needs a value.", where=_WHERE)
        elif flag == "--config":
            rest.append(value)
        else:
            flagged[_KEY_OF_FLAG[flag]] = value
    return rest, flagged | overrides
