"""The three formats of get-attention-weights.py. Files have RETURNN's names."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base import Config
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import atomic_path, claimed, reserved
from returnn_tf.cli.tools.attention_reader import Attended, AttentionReader
from returnn_tf.cli.tools.figures import figure
from returnn_tf.datasets import HDFWriter, Vocabulary

__all__ = ["write_weights"]

_MAX_LABELS_SHOWN = 80


def write_weights(config: Config, flags: argparse.Namespace) -> None:
    count = _write_hdf(config, flags) if flags.output_format == "hdf" else _write_folder(config, flags)
    target = flags.output_file if flags.output_format == "hdf" else flags.dump_dir
    log.log(RESULT, "wrote the weights of %d sequences to %s.", count, target)


def _write_hdf(config: Config, flags: argparse.Namespace) -> int:
    count = 0
    with claimed(flags.output_file, overwrite=flags.overwrite, inputs=[config.files, flags.data]):
        reader = AttentionReader(config, flags)
        with HDFWriter(flags.output_file) as writer:
            for seq in itertools.chain.from_iterable(reader.batches()):
                [weights] = seq.weights.values()
                writer.add_batch([seq.tag], weights[None], [[size] for size in weights.shape[:2]])
                count += 1
    return count


def _write_folder(config: Config, flags: argparse.Namespace) -> int:
    """The names depend on the data, so each file is claimed when its turn comes."""
    reader, count = AttentionReader(config, flags), 0
    stem = f"{Path(flags.config_file).stem}_ep{reader.model.loaded_epoch:03d}"
    suffix = f"_dropout{flags.dropout:.2f}" if flags.dropout is not None else "_train" * flags.train_flag
    with reserved(flags.dump_dir / f"{stem}_{flags.output_format}{suffix}"):
        for batch in reader.batches():
            count += len(batch)
            if flags.output_format == "npy":
                path = flags.dump_dir / f"{stem}_data_{batch[0].index}_{batch[-1].index}.npy"
                with claimed(path, overwrite=flags.overwrite):
                    _write_arrays(path, batch)
                continue
            for seq, name, weights in [(each, *item) for each in batch for item in each.weights.items()]:
                path = flags.dump_dir / f"{stem}_plt_{seq.index:05d}_{name.replace('/', '_')}{suffix}.png"
                with claimed(path, overwrite=flags.overwrite):
                    _write_picture(path, seq, weights, reader.vocabulary)
    return count


def _write_arrays(path: Path, batch: Sequence[Attended]) -> None:
    """A dict of row number to that sequence's dict, which NumPy pickles."""
    rows: Any = {}
    for row, seq in enumerate(batch):
        steps, frames = next(iter(seq.weights.values())).shape[:2]
        rows[row] = {"tag": seq.tag, **seq.inputs, "output": seq.output, "output_len": steps, "encoder_len": frames}
        rows[row] |= {f"rec_{name}": weights for name, weights in seq.weights.items()}
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.save(file, rows)


def _write_picture(path: Path, seq: Attended, weights: np.ndarray, vocabulary: Vocabulary | None) -> None:
    """A panel for each head, with a row for each step."""
    heads = np.moveaxis(weights.reshape(*weights.shape[:2], int(np.prod(weights.shape[2:]))), -1, 0)
    has_labels = seq.output.ndim == 1 and seq.output.dtype.kind in "iu" and len(seq.output) <= _MAX_LABELS_SHOWN
    height = np.clip(1 + 0.16 * len(weights), 2.5, 14)
    with figure(path, 8, min(height * len(heads), 100)) as picture:
        picture.suptitle(seq.tag)
        for number, head in enumerate(heads if weights.size else (), start=1):
            axes = picture.add_subplot(len(heads), 1, number, xlabel="encoder frame", ylabel="decoder step")
            axes.imshow(head, aspect="auto", interpolation="nearest")
            axes.locator_params(integer=True)
            if vocabulary and has_labels:
                labels = [vocabulary.id_to_label(label, str(label)) for label in seq.output.tolist()]
                axes.set_yticks(range(len(labels)), labels)
