"""Turn what RASR sends for a segment into the data keys of ExternSprintDataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.text import trim
from returnn_tf.datasets.batching.windows import sliding_window
from returnn_tf.datasets.files.lists import read_seq_list
from returnn_tf.datasets.rasr.trainer import FedSegment
from returnn_tf.datasets.text.cleaners import get_post_processor
from returnn_tf.datasets.vocabulary import as_vocabulary

__all__ = ["SegmentConverter"]

_NUM_BYTES = 256


class SegmentConverter:
    """Takes the dataset's options of the same names."""

    def __init__(
        self,
        *,
        input_stddev: float,
        window: int,
        reduce_target_factor: int,
        orth_post_process: Any,
        bpe: Any,
        orth_vocab: Any,
        target_maps: Mapping[str, Any],
        str_add_final_zero: bool,
    ) -> None:
        if not np.all(np.asarray(input_stddev) > 0):
            raise UserError(f"'input_stddev' must be above 0, not {input_stddev!r}.")
        if not isinstance(reduce_target_factor, int) or reduce_target_factor < 1:
            raise UserError(f"'reduce_target_factor' is a whole number from 1, not {reduce_target_factor!r}.")
        self._deviation, self._window, self._frames_per_label = input_stddev, window, reduce_target_factor
        self._clean = get_post_processor(orth_post_process)
        self._adds_zero = str_add_final_zero
        bpe = {"class": "BytePairEncoding", **bpe} if isinstance(bpe, Mapping) and bpe else bpe
        given = {"bpe": bpe, "orth_classes": orth_vocab}
        self.vocabularies = {key: as_vocabulary(option) for key, option in given.items() if option}
        self.to_ids: dict[str, Callable[[str], list[int]]] = {}  # The dataset gives one for each vocabulary.
        self._maps = {
            key: ids if isinstance(ids, Mapping) else {text: index for index, text in enumerate(read_seq_list(ids))}
            for key, ids in target_maps.items()
        }

    def labels(self) -> dict[str, list[str]]:
        labels = {key: vocabulary.labels for key, vocabulary in self.vocabularies.items()}
        return labels | ({} if "orth" in self._maps else {"orth": [chr(byte) for byte in range(_NUM_BYTES)]})

    def dims(self, example: Mapping[str, np.ndarray], num_classes: int) -> dict[str, tuple[int, int]]:
        """The `num_outputs` of a dataset with such sequences."""
        counts = {"classes": num_classes} | {key: each.num_labels for key, each in self.vocabularies.items()}
        counts |= {key: len(ids) for key, ids in self._maps.items()}
        return {
            key: (array.shape[-1] if array.ndim > 1 else counts.get(key, _NUM_BYTES), array.ndim)
            for key, array in example.items()
        }

    def convert(self, segment: FedSegment, num_features: int, num_classes: int) -> dict[str, np.ndarray]:
        features = segment.arrays.get("data", np.zeros(()))
        if features.ndim != 2 or len(features) != num_features:
            raise UserError(f"RASR announced {num_features} features, but sent the shape {features.shape}.")
        frames = np.ascontiguousarray(features.T / self._deviation, np.float32)
        data = {"data": sliding_window(frames, self._window)}
        if (classes := segment.arrays.get("classes")) is not None:
            data["classes"] = self._alignment(classes, len(frames), num_classes)
        return data | self._from_texts({key: trim(text) for key, text in segment.texts.items()}, len(frames))

    def _alignment(self, classes: np.ndarray, num_frames: int, num_classes: int) -> np.ndarray:
        if classes.shape != (expected := -(-num_frames // self._frames_per_label),):
            message = f"its alignment has {classes.size} labels, but its {num_frames} frames need {expected}."
            raise UserError(message, "Check that the caches belong together, and 'reduce_target_factor'.")
        if num_classes > 0 and len(outside := classes[(classes < 0) | (classes >= num_classes)]):
            raise UserError(f"the label {outside[0]} is outside the range 0 to {num_classes - 1}.")
        return classes.astype(np.int32)

    def _from_texts(self, texts: dict[str, str], num_frames: int) -> dict[str, np.ndarray]:
        for key in [*self._maps, *["orth"] * bool(self.vocabularies)]:
            if key not in texts:
                raise UserError(
                    f"the options need the text {key!r}, which RASR did not send.", "Check its target-mode."
                )
        if "orth" in texts:
            texts["orth"] = self._clean(texts["orth"])
        data = {key: np.array(to_ids(texts["orth"]), np.int32) for key, to_ids in self.to_ids.items()}
        for key, text in texts.items():
            if key in self._maps:
                data[key] = self._mapped(key, text, num_frames)
                continue
            data[key] = np.array(bytearray(text.encode()), np.uint8)
            if self._adds_zero:
                data[f"{key}0"] = np.pad(data[key], (0, 1))
        return data

    def _mapped(self, key: str, text: str, num_frames: int) -> np.ndarray:
        """A single id is repeated for each frame."""
        if text not in self._maps[key]:
            with located("option 'target_maps'"):
                raise unknown(key, text, self._maps[key])
        value = np.asarray(self._maps[key][text])
        return value if value.ndim else np.full(num_frames, value)
