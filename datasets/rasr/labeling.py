"""From the allophone states of an alignment to the classes that a network learns."""

from __future__ import annotations

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.text import split_words
from returnn_tf.datasets.files.lists import numbered_items, read_items, read_seq_list
from returnn_tf.datasets.rasr.payloads import Alignment

__all__ = ["AllophoneLabeling", "split_state"]

_ALLOPHONE_BITS = 26


class AllophoneLabeling:
    """The classes are those of `state_tying_file` or, without one, the lines of `phoneme_file`."""

    def __init__(
        self,
        *,
        silence_phone: str,
        allophone_file: PathLike,
        phoneme_file: PathLike | None = None,
        state_tying_file: PathLike | None = None,
    ) -> None:
        self.allophones = read_items(allophone_file)
        self._allophone_file = str(allophone_file)
        self._class_file = str(state_tying_file or phoneme_file)
        self._is_tied = bool(state_tying_file)
        if state_tying_file:
            self._classes = dict(_tied_state(state_tying_file, *item) for item in numbered_items(state_tying_file))
        elif phoneme_file:
            self._classes = {phoneme: index for index, phoneme in enumerate(read_seq_list(phoneme_file))}
        else:
            raise UserError("it needs 'state_tying_file' or 'phoneme_file'.")
        self.sil_label_idx = self._class_of(silence_phone + "{#+#}@i@f.0")
        self.num_labels = max(self._classes.values()) + 1

    def classes(self, alignment: Alignment) -> np.ndarray:
        ids = alignment.ids
        if alignment.are_emissions:
            if len(ids) and ids.max() >= self.num_labels:
                raise UserError(f"the label {ids.max()} is outside the range 0 to {self.num_labels - 1}.")
            return ids
        distinct, positions = np.unique(ids, return_inverse=True)
        # The alignment's own symbols stay right even if the allophone file has changed since.
        states = (alignment.symbols.get(each) or self._state(each) for each in distinct.tolist())
        return np.array([self._class_of(state) for state in states], np.int64)[positions]

    def _state(self, state_id: int) -> str:
        index, hmm_state = split_state(state_id)
        if index >= len(self.allophones):
            message = f"it uses allophone {index}, but {self._allophone_file!r} lists {len(self.allophones)}."
            raise UserError(message, "Take the allophone file with which the alignment was made.")
        return f"{self.allophones[index]}.{hmm_state}"

    def _class_of(self, state: str) -> int:
        name = state if self._is_tied else state.partition("{")[0]
        if name not in self._classes:
            raise UserError(f"{self._class_file!r} has no class for {name!r}.")
        return self._classes[name]


def split_state(state_id: int) -> tuple[int, int]:
    """The number of the allophone, and that of its HMM state."""
    hmm_state, allophone = divmod(state_id, 2**_ALLOPHONE_BITS)
    return allophone, hmm_state


def _tied_state(path: PathLike, number: int, line: str) -> tuple[str, int]:
    match split_words(line):
        case [state, label] if label.isdecimal() and len(label) < 10:
            return state, int(label)
    raise UserError(f"expected a state and its class, found {line!r:.60}.", where=f"file {str(path)!r}, line {number}")
