"""A dataset's features for a stream: which samples a frame reads."""

from __future__ import annotations

from returnn_tf.base.errors import Unavailable
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.datasets.audio.features import DELTA_WINDOW
from returnn_tf.datasets.audio.graph_features import GraphFeatures
from returnn_tf.streaming.timing import Length, Window

__all__ = ["CausalFeatures"]

_CAUSAL = "raw", "log_mel_filterbank", "db_mel_filterbank", "linear_spectrogram"


class CausalFeatures(GraphFeatures):
    """Features of which no option needs the whole recording. Others are `Unavailable`.

    Attributes:
        window: The samples of each frame.
        length: The number of frames.
    """

    def __init__(self, extractor: ExtractAudioFeatures, sample_rate: int) -> None:
        _require_causal(extractor)
        super().__init__(extractor, sample_rate)
        size, step, margin = (1, 1, 0) if self.is_raw else (self.fft_size, self.step, self.margin)
        # The deltas of the frames at the ends come from the first and the last whole window of frames.
        group, neighbours = extractor.join_frames, DELTA_WINDOW - 1 if extractor.with_delta else 0
        before = margin + bool(extractor.preemphasis) + neighbours * step
        reach = size - margin + (neighbours + group - 1) * step
        self.window = Window(before, reach, step * group, min_width=self.samples_for(1))
        self.length = Length().then(1, 2 * margin - size + step, step).then(1, group - 1, group)


def _require_causal(extractor: ExtractAudioFeatures) -> None:
    def refusal(option: str, cause: str, hint: str) -> Unavailable:
        return Unavailable(f"{cause}, so the model cannot stream.", hint, f"the audio option {option!r}")

    for option in ("pre_process", "features", "post_process"):
        if callable(getattr(extractor, option)):
            raise refusal(option, "it is not known how far a function looks ahead", "Compute that in the model.")
    if extractor.peak_normalization:
        hint = "It is on by default. Set it to False, and train again."
        raise refusal("peak_normalization", "it needs the loudest sample of the whole recording", hint)
    if extractor.features not in _CAUSAL:
        cause = f"{extractor.features!r} has a floor that depends on the loudest frame of the whole recording"
        raise refusal("features", cause, f"Train with one of {', '.join(map(repr, _CAUSAL))}.")
    for option in ("norm_mean", "norm_std_dev"):
        if isinstance(getattr(extractor, option), str):
            raise refusal(option, "'per_seq' needs the whole recording", "Give numbers, and train again.")
