"""Decode or align windows of audio, with all that word times and the guards need. Each is encoded once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.ndimage

import returnn_tf.frontend as rf
from returnn_tf.datasets import BatchOptions
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.frontend.modules.search import SearchResult
from returnn_tf.pretrained.whisper.network import alignment_weights
from returnn_tf.pretrained.whisper.request import DETECT
from returnn_tf.speech.dtw import label_spans
from returnn_tf.speech.runner import StepRunner

if TYPE_CHECKING:
    from returnn_tf.pretrained.whisper.model import Whisper

__all__ = ["Decoded", "WindowDecoder", "best_hypothesis"]

_SMOOTHED_FRAMES = 7
_OUTPUTS = "tokens", "probabilities", "similarity", "language", "no_speech", "score"


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The tokens of one window.

    Attributes:
        tokens: The text and any time stamps, without the end token.
        probabilities: Of each token of text, among all such.
        spans: [tokens, 2]: the seconds at which each starts and ends.
        language: Its token, or `DETECT` from a model that has none.
        no_speech: The model's probability that nobody speaks.
        score: The mean log probability of the tokens.
        is_cut_off: Whether the decoder was full before the text had ended.
    """

    tokens: np.ndarray
    probabilities: np.ndarray
    spans: np.ndarray
    language: int
    no_speech: float
    score: float
    is_cut_off: bool


class WindowDecoder:
    """Runs `whisper` on the parameters of `runtime`."""

    def __init__(self, whisper: Whisper, runtime: ModelRuntime) -> None:
        self.tokenizer, self.framing, self._whisper = whisper.tokenizer, whisper.encoder.framing, whisper
        with rf.use_config(runtime.config):
            self._request = whisper.request()
        inputs = whisper.extern_data | {"language": {"dims": [rf.batch_dim], "dtype": "int32"}}
        options = BatchOptions(batch_size=whisper.max_seqs * self.framing.window, max_seqs=whisper.max_seqs)
        runner = functools.partial(StepRunner, runtime, outputs=_OUTPUTS, extern_data=inputs, options=options)
        self._searches = {each: runner(functools.partial(self._step, timestamps=each)) for each in (False, True)}
        self._aligner = runner(functools.partial(self._step, timestamps=False, is_forced=True))

    def room(self, *, timestamps: bool) -> int:
        """How many tokens a window may have."""
        return self._whisper.room(self._request, timestamps=timestamps)

    def decode(self, clips: Sequence[np.ndarray], language: int = DETECT, *, timestamps: bool = False) -> list[Decoded]:
        """The best hypothesis of each clip. A language that the config names comes before `language`."""
        results = self._searches[timestamps](data=clips, language=[self._language(language)] * len(clips))
        return [self._decoded(result, clip, timestamps) for result, clip in zip(results, clips, strict=True)]

    def align(self, clip: np.ndarray, tokens: Sequence[int]) -> Decoded:
        """The times and probabilities of known tokens. Its score is 0."""
        known = np.array(tokens, np.int32)
        (result,) = self._aligner(data=[clip], classes=[known], language=[self._language(DETECT)])
        return self._decoded(result, clip, False)

    def _language(self, language: int) -> np.ndarray:
        return np.array(language if self._request.language == DETECT else self._request.language, np.int32)

    def _step(self, *, extern_data: rf.TensorDict, timestamps: bool, is_forced: bool = False, **_: Any) -> None:
        whisper, samples = self._whisper, extern_data["data"]
        encoder = whisper.encode(samples)
        language, no_speech = whisper.first_impression(encoder)
        language = rf.where(extern_data["language"] == DETECT, language, extern_data["language"])
        state, last = whisper.prompted(encoder, language, timestamps=timestamps)
        if is_forced:
            tokens, score = extern_data["classes"], rf.zeros([rf.batch_dim])
        else:
            tokens, score = best_hypothesis(whisper.continued(encoder, state, last, timestamps=timestamps))

        # Row i is the step that chooses token i. The last one chooses the end, and takes the silence after the text.
        token_dim, first_dim = tokens.dims[1], rf.Dim(1, name="first")
        tokens = rf.set_sparse_dim(tokens, None)
        inputs, row_dim = rf.concat((rf.expand_dim(last, first_dim), first_dim), (tokens, token_dim))
        frame_dim = whisper.encoder.frame_dim
        first_samples = rf.range_over_dim(frame_dim) * self.framing.encoder_step
        logits, similarity = alignment_weights(
            whisper.decoder,
            rf.set_sparse_dim(inputs, whisper.vocab_dim),
            spatial_dim=row_dim,
            state=state,
            encoder=encoder,
            heads=whisper.alignment_heads,
            is_audible=rf.compare_bc(first_samples, "<", samples.dims[1].get_size_tensor()),
        )
        logits, text_dim = rf.slice(logits, axis=whisper.vocab_dim, end=self.tokenizer.special.end)
        chosen = rf.gather(inputs, indices=rf.range_over_dim(row_dim) + 1, axis=row_dim, clip_to_valid=True)
        losses = rf.cross_entropy(
            estimated=logits,
            estimated_type="logits",
            target=rf.set_sparse_dim(rf.minimum(chosen, text_dim.dimension - 1), text_dim),
            axis=text_dim,
        )
        tokens.mark_as_output("tokens", shape=[rf.batch_dim, token_dim])
        rf.exp(-losses).mark_as_output("probabilities", shape=[rf.batch_dim, row_dim])
        similarity.mark_as_output("similarity", shape=[rf.batch_dim, row_dim, frame_dim])
        for name, value in [("language", language), ("no_speech", no_speech), ("score", score)]:
            value.mark_as_output(name, shape=[rf.batch_dim])

    def _decoded(self, result: Mapping[str, np.ndarray], clip: np.ndarray, timestamps: bool) -> Decoded:
        step, tokens = self.framing.encoder_step, result["tokens"]
        audible = result["similarity"][:, : -(-len(clip) // step)]
        frames = label_spans(scipy.ndimage.median_filter(audible, size=(1, _SMOOTHED_FRAMES)))[:-1]
        return Decoded(
            tokens,
            result["probabilities"][:-1],
            np.minimum(frames * step, len(clip)) / self.framing.sample_rate,
            int(result["language"]),
            float(result["no_speech"]),
            float(result["score"]),
            len(tokens) >= self.room(timestamps=timestamps),
        )


def best_hypothesis(found: SearchResult) -> tuple[rf.Tensor, rf.Tensor]:
    """The first hypothesis [batch, tokens], and its score."""
    first = functools.partial(rf.gather, indices=0, axis=found.beam_dim)
    token_dim = rf.Dim(first(found.spatial_dim.get_size_tensor()), name="tokens")
    tokens = rf.replace_dim_v2(first(found.labels), in_dim=found.spatial_dim, out_dim=token_dim)
    return tokens.copy_transpose([rf.batch_dim, token_dim]), first(found.scores)
