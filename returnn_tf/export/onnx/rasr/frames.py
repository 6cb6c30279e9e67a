"""Models that score each frame by itself: CTC, and the hybrid of a network and an HMM."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.export.onnx.rasr.setup import (
    Features,
    Setup,
    Source,
    encoder_sections,
    model_options,
)
from returnn_tf.export.rasr.config_text import Sections, label_names, lines
from returnn_tf.export.rasr.scores import as_log_probs, scale_of
from returnn_tf.export.rasr.topology import ctc_search, ctc_topology
from returnn_tf.export.signatures.signature import Tensors
from returnn_tf.export.verification import Arrays, Trial
from returnn_tf.tensor import lengths_key

__all__ = ["FrameScores"]


class FrameScores:
    """The output of the signature "forward" as log probabilities. `ctc` is None for a hybrid model."""

    def __init__(self, source: Source) -> None:
        self._source, self.features = source, Features(source, "forward")
        outputs = source.trials_of("forward")[0].expected
        names = [name for name, x in outputs.items() if x.ndim == 3 and x.dtype == "float32"]
        names = [name for name in names if lengths_key(name) in outputs and lengths_key(name, 1) not in outputs]
        if "output" not in names and len(names) != 1:
            raise Unavailable("its output is no sequence of scores.")
        self._name = name = "output" if "output" in names else names[0]
        lengths = outputs[lengths_key(name)]
        frames = outputs[name][lengths.argmax(), : lengths.max()]
        self._scale, self.size = scale_of(frames), frames.shape[-1]
        network = source.contents.network
        self.ctc = ctc_topology(network.model, network.forward_graph()[1] or ["output"], self.size)
        if self._scale == "logits" and not self.ctc:
            raise Unavailable("its output is no distribution.", "Give it a softmax or a log softmax.")

    def log_probs(self, inputs: Tensors) -> tf.Tensor:
        """[1, frames, labels]."""
        outputs = self.features.run(inputs)
        return as_log_probs(outputs[self._name][:, : outputs[lengths_key(self._name)][0]], self._scale)

    def expected(self, batch: Arrays) -> tf.Tensor:
        """`log_probs` from the model itself."""
        assert self.features.signature.reference
        outputs = self.features.signature.reference(batch)
        return as_log_probs(outputs[self._name][:, : outputs[lengths_key(self._name)][0]], self._scale)

    def setup(self) -> Setup:
        """A label scorer takes negative log probabilities, but the flow node of a hybrid model positive ones."""
        setup, (name, output, sign) = Setup(), ("ctc", "outputs", -1) if self.ctc else ("hybrid", "output", 1)
        specs = self.features.specs
        if not self.ctc:  # The flow node feeds one segment too, but refuses a fixed size of the batch.
            specs = {key: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) for key, spec in specs.items()}
        setup.add_model(name, lambda inputs: {output: sign * self.log_probs(inputs)}, specs)

        def trial(inputs: Arrays, batch: Arrays) -> Trial:
            expected = {output: sign * self.expected(batch).numpy()}
            return Trial(f"rasr/{name}.onnx", "call", {"name": f"rasr/{name}", "inputs": inputs}, expected)

        setup.trials = self.features.trials(trial)
        setup.texts = self._ctc_texts() if self.ctc else self._hybrid_texts()
        return setup

    def _ctc_texts(self) -> dict[str, str]:
        assert self.ctc
        sections: Sections = {
            **ctc_search(self.ctc, "$(model-folder)/ctc_labels.txt"),
            "*.label-scorer": {"type": "encoder-only"},
            **encoder_sections("ctc"),
        }
        return {
            "ctc.config": self._source.config("A search with a CTC model, without a lexicon.", sections),
            "ctc_labels.txt": lines(*label_names(self._source.vocabulary(), self.size, self.ctc.blank)),
        }

    def _hybrid_texts(self) -> dict[str, str]:
        comment = """The model of a hybrid system, which gives log posteriors. Put this node into the feature flow:
<node name="onnx-fwd" filter="onnx-forward" id="$(id)"/>"""
        sections: Sections = {"*.onnx-fwd": model_options("hybrid", "features", "features-size", "output")}
        return {"hybrid.config": self._source.config(comment, sections)}
