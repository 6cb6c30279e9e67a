"""Text that grows while the audio comes in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.decoding.ctc_decoder import CtcResult
from returnn_tf.engine.model import explain
from returnn_tf.streaming.stepper import IS_LAST

if TYPE_CHECKING:  # It needs the extra "audio".
    from returnn_tf.streaming.recognizer import StreamingRecognizer

__all__ = ["Stream"]

_MOST_FRAMES = 256  # for the search, in one step. Attention takes time with the square of that.


class Stream:
    """One recording that is being heard. `Model.stream` makes it.

    Each stream has its own state, so a model may serve many at once. Use one stream from one thread at a time.

    Example:
        >>> letters = {"vocab_file": None, "labels": ["a", " "], "unknown_label": None}
        >>> scores = {"forward_weights_init": np.float32([[9, -9, 0]]), "bias_init": np.float32([0, 0, 1])}
        >>> stream = returnn_tf.load({
        ...     "extern_data": {"data": {"dim": 1}, "classes": {"dim": 2, "sparse": True, "vocab": letters}},
        ...     "network": {"output": {"class": "softmax", "from": "data", "loss": "ctc", **scores}},
        ...     "sample_rate": 16_000,
        ...     "allow_random_model_init": True,
        ... }).stream()
        >>> stream.feed(np.float32([1, 0, 1])).text
        'aa'
        >>> stream.feed(np.float32([1, -1, 1])).finish().text
        'aa a'
    """

    def __init__(
        self,
        recognizer: StreamingRecognizer,
        sample_rate: int | None,
        entered: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._recognizer, self._entered = recognizer, entered
        self._resampler = recognizer.resampler(sample_rate)
        self._state = recognizer.stepper.start({})[1]
        self._ctc = recognizer.decoder and recognizer.decoder.start()
        self._waiting: list[np.ndarray] = []
        self._num_samples = self._num_frames = 0
        self._settled, self._tentative = list[int](), list[int]()
        self._has_ended = False

    @property
    def text(self) -> str:
        """The best transcript of the audio so far. Its end may still change, unless the search is greedy."""
        return self._texts[0]

    @property
    def settled_text(self) -> str:
        """The start of `text` that no later audio can change. It only grows, and may end within a word."""
        return self._texts[1]

    def feed(self, samples: Any) -> Stream:
        """Hear the next piece of the recording, which may have any length.

        Args:
            samples: An array [samples] or [samples, channels]: floats from -1 to 1, or int16, int32 or uint8.

        Returns:
            The stream itself.
        """
        if self._has_ended:
            raise UserError("this stream has ended.", "Call the model's `stream` for the next recording.")
        mono = self._recognizer.mono(samples)
        self._take(self._resampler.resample_chunk(mono) if self._resampler else mono, is_last=False)
        return self

    def finish(self) -> Stream:
        """End the recording, and hear what the model was still waiting on. `text` is then final.

        Returns:
            The stream itself.
        """
        if not self._has_ended:
            nothing = np.zeros(0, np.float32)
            self._take(self._resampler.resample_chunk(nothing, last=True) if self._resampler else nothing, is_last=True)
            self._has_ended = True
            vars(self).pop("_texts", None)
        return self

    def _take(self, samples: np.ndarray, is_last: bool) -> None:
        """The model runs only when it has enough for another frame."""
        model = self._recognizer.model
        self._waiting += [samples] if len(samples) else []
        self._num_samples += len(samples)
        num_frames = model.frames_ready(self._num_samples)
        if not self._num_samples or not (is_last or num_frames > self._num_frames):
            return
        joined = np.concatenate([samples[:0], *self._waiting])
        blocks = np.array_split(joined, max(math.ceil(len(joined) / model.input_for(_MOST_FRAMES)), 1))
        self._waiting, self._num_frames = [], num_frames
        vars(self).pop("_texts", None)
        self._has_ended = True  # After a failure or an interruption, some audio would be missing.
        with self._entered():
            for block in blocks:
                self._step(block, is_last and block is blocks[-1])
        self._has_ended = False

    def _step(self, samples: np.ndarray, is_last: bool) -> None:
        model = self._recognizer.model
        piece = tf.constant(samples.reshape(len(samples), *model.piece_spec.shape[1:]), model.piece_spec.dtype)
        try:
            inputs = {model.key: piece, IS_LAST: tf.constant(is_last)}
            outputs, self._state = self._recognizer.stepper.step({}, self._state, inputs)
        except tf.errors.OpError as error:
            raise explain(error) from error
        if self._ctc:
            self._ctc.feed(outputs["log_probs"].numpy())
        elif np.isnan(outputs["score"].numpy()):
            raise UserError("the model's scores hold NaN.")
        else:
            self._settled += outputs["labels"].numpy().tolist()
            self._tentative = outputs["tentative_labels"].numpy().tolist()

    @functools.cached_property
    def _texts(self) -> tuple[str, str]:
        if self._ctc:
            best = self._ctc.best()
            settled = best if self._has_ended else self._ctc.settled()
        else:
            best, settled = CtcResult(self._settled + self._tentative, 0.0), CtcResult(self._settled, 0.0)
        text, start = self._spelled(best), self._spelled(settled)
        # Labels may be bytes, and a character whose last ones are still to come is not settled.
        return text, start if self._has_ended else start.rstrip("\ufffd")

    def _spelled(self, found: CtcResult) -> str:
        labels = self._recognizer.labels
        return labels.text(labels.words(found.labels) if found.words is None else found.words)
