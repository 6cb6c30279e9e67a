"""Subwords of a SentencePiece model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from random import Random

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_bytes
from returnn_tf.datasets.vocabulary.joining import spell_piece
from returnn_tf.datasets.vocabulary.sampling import make_sampler
from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["SentencePieces"]


class SentencePieces(Vocabulary):
    """The model gives the special labels. The other options are those of `sentencepiece.SentencePieceProcessor`."""

    unit = "subwords"

    def __init__(
        self,
        *,
        model_file: PathLike | None = None,
        model_proto: bytes | None = None,
        add_bos: bool = False,
        add_eos: bool = False,
        reverse: bool = False,
        enable_sampling: bool = False,
        nbest_size: int = -1,
        alpha: float = 0.1,
        control_symbols: Mapping[str, str | int] | None = None,
        user_defined_symbols: Mapping[str, str | int] | None = None,
    ) -> None:
        try:
            import sentencepiece
        except ImportError as error:
            raise UserError("SentencePieces needs sentencepiece.", "pip install 'returnn-tf[text]'") from error
        where = f"file {str(model_file)!r}" if model_file else "vocabulary"
        if not (model := read_bytes(model_file) if model_file else model_proto):
            raise UserError("there is no SentencePiece model.", "Give one as 'model_file'.", where)
        try:
            self.sp = sentencepiece.SentencePieceProcessor(
                model_proto=model,
                add_bos=add_bos,
                add_eos=add_eos,
                reverse=reverse,
                enable_sampling=enable_sampling,
                nbest_size=nbest_size,
                alpha=alpha,
            )
        except (RuntimeError, ValueError) as error:
            raise UserError("this is not a whole SentencePiece model.", "Give the '.model' file.", where) from error
        self.is_random, self.is_reversed, self._random = enable_sampling, reverse, Random(0)
        if enable_sampling:
            with located(where):
                self._sample = make_sampler(sentencepiece.SentencePieceProcessor(model_proto=model), alpha, nbest_size)
        self._first_ids = [self.sp.bos_id()] if add_bos else []
        self._last_ids = [self.sp.eos_id()] if add_eos else []
        if -1 in self._first_ids + self._last_ids:
            raise UserError("the model lacks the label that 'add_bos' or 'add_eos' asks for.", where=where)
        super().__init__(
            labels=self.sp.id_to_piece(list(range(self.sp.vocab_size()))),
            unknown_label=self.sp.unk_id(),
            bos_label=self.sp.bos_id(),
            eos_label=self.sp.eos_id(),
            pad_label=self.sp.pad_id(),
            control_symbols=control_symbols,
            user_defined_symbols=user_defined_symbols,
        )

    @property
    def added_ids(self) -> tuple[list[int], list[int]]:
        """The labels that `add_bos` puts before each sentence, and `add_eos` after it."""
        return self._first_ids, self._last_ids

    def set_random_seed(self, seed: int) -> None:
        self._random = Random(int(seed))

    def get_seq(self, sentence: str) -> list[int]:
        if not self.is_random:
            return self.sp.encode(sentence, out_type=int)
        ids = self._sample(sentence, self._random)
        return self._first_ids + (ids[::-1] if self.is_reversed else ids) + self._last_ids

    @cached_property
    def piece_spellings(self) -> list[bytes]:
        return [b"" if self.sp.is_control(idx) else spell_piece(piece) for idx, piece in enumerate(self.labels)]
