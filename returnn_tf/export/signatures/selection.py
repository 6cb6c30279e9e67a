"""Which signatures and vocabularies a model's export has."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from returnn_tf.base import UserError
from returnn_tf.base.errors import Unavailable, located, unknown
from returnn_tf.base.log import log
from returnn_tf.base.settings import Settings
from returnn_tf.datasets import Dataset, Vocabulary
from returnn_tf.datasets.vocabulary import SentencePieces
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.vocabularies import input_vocabulary_of
from returnn_tf.export.signatures.network import NetworkSignatures, Ops
from returnn_tf.export.signatures.signature import Signature
from returnn_tf.export.signatures.steps import StepSignatures
from returnn_tf.export.signatures.streams import stream_signature

__all__ = ["SIGNATURES_OF_KIND", "Contents"]

SIGNATURES_OF_KIND = {"forward": ["forward"], "search": ["search"], "step": ["encode", "step"], "stream": ["stream"]}


class Contents:
    """What an export of `model` holds.

    Args:
        model: The model, with its checkpoint.
        dataset: Gives vocabularies and audio options.
        kinds: Some of "forward", "search", "step" and "stream". By default all that the model has.
        ops: Which ops the signatures may hold.
        from_audio: Whether they take samples.

    Attributes:
        signatures: Some of "forward", "search", "encode", "step" and "stream".
        vocabularies: By data key.
        network: What the first two signatures are made by.
        steps: What the next two are made by, if the export has them.
    """

    def __init__(
        self,
        model: ModelRuntime,
        dataset: Dataset | None,
        kinds: Collection[str] | None,
        ops: Ops,
        from_audio: bool,
    ) -> None:
        for kind in sorted({*(kinds or ())} - {*SIGNATURES_OF_KIND}):
            raise unknown("kind of signature", kind, SIGNATURES_OF_KIND)
        found = {key: input_vocabulary_of(key, model.extern_data, dataset) for key in model.extern_data}
        self.vocabularies = {key: vocabulary for key, vocabulary in found.items() if vocabulary}
        if dataset:
            model.sample_rates.impose(dataset)
        self.network = NetworkSignatures(model, dataset, ops, needs_forward="forward" in (kinds or ()))
        self.steps: StepSignatures | None = None
        self.signatures: dict[str, Signature] = {}
        wanted = kinds or (["forward", "search", "step"] if self.network.can_search() else ["forward"])
        if not kinds and "search" in wanted:
            if self.network.is_transducer() or self.network.is_fused():
                names_forward = model.config.settings.is_set(Settings.forward_output_layer)
                wanted = ["forward", "search"] if names_forward else ["search"]
            elif self.network.decodes_ctc():
                wanted = ["forward", "search"]
            if self.network.is_transducer() or self.network.decodes_ctc():
                wanted = [*wanted, "stream"]
        if "step" in wanted and self.network.is_fused():
            raise UserError("'step' would lack the scores that the keys for fusion add.", "Export only 'search'.")
        self._spare = set() if kinds or "search" not in wanted else {"forward", "step", "stream"}
        if model.config.settings.is_set(Settings.forward_output_layer):
            self._spare.discard("forward")
        self._trace(wanted)
        if from_audio and self.signatures:
            self._take_audio(dataset)
        if "stream" in wanted:
            with self.working_on("stream"):
                stream = stream_signature(self.network.model, dataset, self.network.target(), from_audio)
                self.signatures["stream"] = stream

    @contextmanager
    def working_on(self, kind: str) -> Iterator[None]:
        """A model that searches is useful without the other kinds. Unless asked for, they may be `Unavailable`."""
        try:
            with located(f"signature {kind!r}"):
                yield
        except Unavailable as error:
            if kind not in self._spare:
                raise
            report = log.info if kind == "stream" else log.warning  # Most models are not meant to stream.
            report("leaving out the %s: %s", ", for ".join(error.where), error.message)
            for name in SIGNATURES_OF_KIND[kind]:
                self.signatures.pop(name, None)

    def assets(self) -> dict[str, dict[str, bytes]]:
        """For each data key, the files that tell a caller how to make it or to read it, by their names."""
        files = {key: _vocabulary_files(vocabulary) for key, vocabulary in self.vocabularies.items()}
        if self.network.lexicon:
            files["search_lexicon"] = _vocabulary_files(self.network.lexicon)
        for signature in self.signatures.values():
            for key, rate in signature.sample_rates.items():
                files[key] = {"audio.json": json.dumps({"sample_rate": rate}).encode()}
        stems = {key: "".join(c if c.isalnum() else "_" for c in key) for key in files}
        return {key: {f"{stems[key]}.{name}": x for name, x in own.items()} for key, own in files.items()}

    def _trace(self, wanted: Collection[str]) -> None:
        if "forward" in wanted:
            with self.working_on("forward"):
                self.signatures["forward"] = self.network.forward()
        if "search" in wanted or "step" in wanted:
            with self.working_on("search"):
                search = self.network.search()  # which also loads the parameters for "step"
            self.signatures |= {"search": search} if "search" in wanted else {}
        if "step" in wanted:
            with self.working_on("step"):
                self.steps = StepSignatures(self.network.model, self.network.target())
                self.signatures |= {"encode": self.steps.encode(), "step": self.steps.step()}

    def _take_audio(self, dataset: Dataset | None) -> None:
        from returnn_tf.export.signatures.audio import features_of, with_audio  # needs the extra "audio"

        features = features_of(dataset)
        if not any(key in signature.inputs for signature in self.signatures.values() for key in features):
            raise UserError(f"--from-audio makes the data keys {list(features)}, but the network reads none of them.")
        self.signatures = {name: with_audio(signature, features) for name, signature in self.signatures.items()}


def _vocabulary_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """JSON that `vocab_file` reads too, and a SentencePiece model as it is."""
    files = {"vocab.json": json.dumps(vocabulary.ids, ensure_ascii=False, indent=0, default=int).encode()}
    if isinstance(vocabulary, SentencePieces):
        files["sentencepiece.model"] = vocabulary.sp.serialized_model_proto()
    return files
