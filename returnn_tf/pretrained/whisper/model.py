"""Whisper as an rf module: its logits, its loss and its search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules import TransformerDecoder
from returnn_tf.frontend.modules.search import SearchResult, beam_search
from returnn_tf.frontend.settings import current_settings
from returnn_tf.pretrained.whisper.network import AudioEncoder, checked
from returnn_tf.pretrained.whisper.request import DETECT, Request
from returnn_tf.pretrained.whisper.rules import TokenRules
from returnn_tf.pretrained.whisper.tokens import WhisperTokenizer

if TYPE_CHECKING:
    from returnn_tf.engine.model import ModelRuntime
    from returnn_tf.speech.recognizer import Recognizer

__all__ = ["Whisper"]

_CACHE_BYTES = 300 << 20  # for the encoder's keys and values of one batch


class Whisper(rf.Module):
    """What `rf.load_whisper` gives. Samples are [batch, time] or [batch, time, 1], in -1..1, at `sample_rate`.

    The config keys `whisper_*` say which language, task and prompt the loss and the search have.

    Attributes:
        encoder: From samples to frames.
        decoder: From tokens to the logits of the next ones.
        audio_options: For the `audio` of a dataset: the samples as they are.
        tokenizer: A vocabulary, for the `targets` of a dataset.
        rules: Which tokens a search may choose.
        alignment_heads: The layer and the index of each head of the cross-attention that follows the time.
        defaults: The language and the task that hold unless the config names others.
        extern_data: For the config key: "data" has the samples, and "classes" the tokens.
    """

    def __init__(
        self,
        encoder: AudioEncoder,
        decoder: TransformerDecoder,
        tokenizer: WhisperTokenizer,
        rules: TokenRules,
        alignment_heads: Sequence[tuple[int, int]],
        defaults: tuple[str | None, str],
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.tokenizer, self.rules = encoder, decoder, tokenizer, rules
        self.alignment_heads, self.defaults = alignment_heads, defaults
        self.vocab_dim, self.sample_rate = decoder.vocab_dim, encoder.framing.sample_rate
        self.audio_options = {"features": "raw", "sample_rate": self.sample_rate, "peak_normalization": False}
        self.max_tokens: int = decoder.pos_enc.position_dim.dimension
        token_dims = [rf.batch_dim, rf.Dim(None, name="tokens")]
        self.extern_data = {
            "data": {"dims": [rf.batch_dim, rf.Dim(None, name="samples")], "dtype": "float32"},
            "classes": {"dims": token_dims, "sparse_dim": self.vocab_dim, "vocab": tokenizer},
        }

    @property
    def max_seqs(self) -> int:
        """How many windows a search should take at once. More of them share the reading of the weights."""
        floats = 2 * len(self.decoder.layers) * self.encoder.frame_dim.dimension * self.decoder.model_dim.dimension
        return min(max(_CACHE_BYTES // (4 * floats), 1), 8)

    def request(self) -> Request:
        """What the config in force asks for."""
        return Request.of(current_settings(), self.tokenizer, self.max_tokens, self.defaults)

    def encode(self, samples: rf.Tensor) -> rf.State:
        """Each decoder layer's keys and values of the audio: what `decoder` takes as its `encoder`."""
        if samples.dims[2:] and samples.dims[2].size == 1:
            samples = rf.squeeze(samples, samples.dims[2])
        if len(samples.dims) != 2 or not rf.is_float_dtype(samples.dtype):
            raise UserError(f"Whisper takes samples [batch, time], not {samples}.", "Use the features 'raw'.")
        frames = self.encoder(samples, spatial_dim=samples.dims[1])
        return self.decoder.transform_encoder(frames, axis=self.encoder.frame_dim)

    def __call__(self, samples: rf.Tensor, tokens: rf.Tensor) -> rf.Tensor:
        """The logits after each of `tokens` [batch, tokens], which begin with the special ones."""
        return self.decode(self.encode(samples), tokens)[0]

    def decode(self, encoder: rf.State, tokens: rf.Tensor) -> tuple[rf.Tensor, rf.State]:
        """The logits after each of `tokens` [batch, tokens], and the decoder's state after all."""
        token_dim, message = tokens.dims[1], f"Whisper's decoder holds at most {self.max_tokens} tokens"
        tokens = checked(tokens, token_dim.get_size_tensor() <= self.max_tokens, message)
        state = self.decoder.default_initial_state(batch_dims=[rf.batch_dim])
        return self.decoder(
            rf.set_sparse_dim(tokens, self.vocab_dim), spatial_dim=token_dim, state=state, encoder=encoder
        )

    def loss(self, samples: rf.Tensor, text: rf.Tensor) -> rf.Tensor:
        """The cross entropy of each token of `text` [batch, tokens], and of the special ones before and after it."""
        request, special = self.request(), self.tokenizer.special
        if special.languages and request.language == DETECT:
            raise UserError("the loss needs the language of the speech.", "Set it, as in whisper_language = 'en'.")
        start, text = self._start(request, request.language, timestamps=False), rf.set_sparse_dim(text, None)
        inputs, input_dim = rf.concat((start, start.dims[1]), (text, text.dims[1]))
        inputs = inputs.copy_transpose([rf.batch_dim, input_dim])
        positions = rf.range_over_dim(input_dim)
        following = rf.gather(inputs, indices=positions + 1, axis=input_dim, clip_to_valid=True)
        is_last = rf.compare_bc(positions + 1, "==", input_dim.get_size_tensor())
        targets = rf.set_sparse_dim(rf.where(is_last, special.end, following), self.vocab_dim)
        logits = self(samples, inputs)
        losses = rf.cross_entropy(estimated=logits, estimated_type="logits", target=targets, axis=self.vocab_dim)
        return rf.where(positions >= len(request.context) - 1, losses, 0.0)  # A prompt is not to be learned.

    def first_impression(self, encoder: rf.State) -> tuple[rf.Tensor, rf.Tensor]:
        """The token of the likeliest language, or `DETECT` if the model has none; and the probability of no speech."""
        special = self.tokenizer.special
        logits, _ = self.decode(encoder, _constant([special.start]))
        logits = rf.squeeze(logits, logits.remaining_dims([rf.batch_dim, self.vocab_dim])[0])
        no_speech = rf.gather(rf.softmax(logits, axis=self.vocab_dim), indices=special.no_speech, axis=self.vocab_dim)
        if not special.languages:
            return rf.constant(DETECT, dims=[rf.batch_dim], dtype="int32"), no_speech
        languages = rf.convert_to_tensor(np.array([*special.languages.values()], np.int32))
        best = rf.reduce_argmax(rf.gather(logits, indices=languages, axis=self.vocab_dim), axis=languages.dims[0])
        return rf.gather(languages, indices=best, axis=languages.dims[0]), no_speech

    def prompted(self, encoder: rf.State, language: rf.Tensor | int, *, timestamps: bool) -> tuple[rf.State, rf.Tensor]:
        """The decoder's state after all tokens that come before the text but the last one, and that one."""
        start = self._start(self.request(), language, timestamps=timestamps)
        last = rf.gather(start, indices=start.dims[1].dimension - 1, axis=start.dims[1])
        if start.dims[1].dimension == 1:
            return self.decoder.default_initial_state(batch_dims=[rf.batch_dim]), last
        before, before_dim = rf.slice(start, axis=start.dims[1], end=-1)
        return self.decode(encoder, before.copy_transpose([rf.batch_dim, before_dim]))[1], last

    def continued(self, encoder: rf.State, state: rf.State, last: rf.Tensor, *, timestamps: bool) -> SearchResult:
        """The search from what `prompted` gives. A score is the mean log probability of the tokens and the end."""

        def step(token: rf.Tensor, states: tuple[rf.State, rf.State]) -> tuple[rf.Tensor, Any]:
            logits, state = self.decoder(token, spatial_dim=rf.single_step_dim, state=states[0], encoder=encoder)
            log_probs, seen = self.rules.apply(
                logits, token, states[1], vocab_dim=self.vocab_dim, timestamps=timestamps
            )
            return log_probs, (state, seen)

        labels, totals, label_dim, beam_dim = beam_search(
            step,
            initial_state=(state, self.rules.initial_state()),
            batch_dims=[rf.batch_dim],
            vocab_dim=self.vocab_dim,
            beam_size=current_settings().beam_size,
            bos_label=last,
            eos_label=self.tokenizer.special.end,
            max_seq_len=self.room(self.request(), timestamps=timestamps),
        )
        # The beam is pruned by the sums. By the means, a hypothesis that repeats itself would outlast all others.
        lengths = label_dim.get_size_tensor()
        means = rf.where(totals > -1e29, totals / rf.cast(lengths + 1, "float32"), totals)
        scores, order, rank_dim = rf.top_k(means, axis=beam_dim, k=beam_dim.dimension)
        ranked_dim = rf.Dim(rf.gather(lengths, indices=order, axis=beam_dim), name="hypothesis")
        padded_dim = rf.Dim(label_dim.get_dim_value_tensor(), name="padded")
        labels = rf.gather(
            rf.replace_dim(labels, in_dim=label_dim, out_dim=padded_dim)[0], indices=order, axis=beam_dim
        )
        return SearchResult(
            rf.replace_dim(labels, in_dim=padded_dim, out_dim=ranked_dim)[0], scores, ranked_dim, rank_dim
        )

    def search(self, samples: rf.Tensor) -> SearchResult:
        """The `beam_size` best token sequences of each clip, without the special tokens before and after the text."""
        return self.search_encoded(self.encode(samples))

    def search_encoded(self, encoder: rf.State) -> SearchResult:
        """`search` on what `encode` has given."""
        timestamps = current_settings().whisper_timestamps
        language: rf.Tensor | int = self.request().language
        if self.tokenizer.special.languages and language == DETECT:
            language, _ = self.first_impression(encoder)
        return self.continued(encoder, *self.prompted(encoder, language, timestamps=timestamps), timestamps=timestamps)

    def forward_step(self, *, extern_data: rf.TensorDict, **_: Any) -> None:
        """For the config key. It gives "output" and "scores" of `search`, or "logits" for the tokens in "classes"."""
        wanted, encoder = rf.get_run_ctx().wanted_outputs, self.encode(extern_data["data"])
        if "logits" in wanted:
            tokens = extern_data["classes"]
            self.decode(encoder, tokens)[0].mark_as_output("logits", shape=[*tokens.dims, self.vocab_dim])
        if set(wanted) != {"logits"}:
            labels, scores, label_dim, beam_dim = self.search_encoded(encoder)
            labels.mark_as_default_output(shape=[rf.batch_dim, beam_dim, label_dim])
            scores.mark_as_output("scores", shape=[rf.batch_dim, beam_dim])

    def make_recognizer(self, runtime: ModelRuntime) -> Recognizer:
        """What `transcribe` and `align` use."""
        from returnn_tf.pretrained.whisper.recognizer import WhisperRecognizer
        from returnn_tf.pretrained.whisper.windows import WindowDecoder

        return WhisperRecognizer(WindowDecoder(self, runtime))

    def room(self, request: Request, *, timestamps: bool) -> int:
        """How many tokens a text may have."""
        return self.max_tokens - len(self._start_tokens(request, timestamps=timestamps))

    def _start_tokens(self, request: Request, *, timestamps: bool) -> list[int]:
        """With `DETECT` for the language."""
        task = [] if request.task is None else [DETECT, request.task]
        return [*request.context, *task, *([] if timestamps else [self.tokenizer.special.no_timestamps])]

    def _start(self, request: Request, language: rf.Tensor | int, *, timestamps: bool) -> rf.Tensor:
        """All tokens before the text: [batch, tokens]."""
        tokens = _constant(self._start_tokens(request, timestamps=timestamps))
        return rf.where(tokens == DETECT, language, tokens).copy_transpose(tokens.dims)


def _constant(tokens: Sequence[int]) -> rf.Tensor:
    """The same for each sequence: [batch, tokens]."""
    token_dim = rf.Dim(len(tokens), name="start")
    row = rf.convert_to_tensor(np.array(tokens, np.int32), dims=[token_dim])
    return rf.expand_dim(row, rf.batch_dim).copy_transpose([rf.batch_dim, token_dim])
