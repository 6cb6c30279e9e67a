"""A language model that keeps state between calls, for RASR's `lm.type = onnx`."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.engine.model import run_context
from returnn_tf.engine.outputs import batch_major
from returnn_tf.export.onnx.rasr.setup import Setup, Source, model_options
from returnn_tf.export.portability import ops_watched
from returnn_tf.export.rasr.config_text import Sections
from returnn_tf.export.rasr.scores import as_log_probs, scale_of
from returnn_tf.export.rasr.search_config import RULED_OUT
from returnn_tf.export.rasr.word_lists import word_lists
from returnn_tf.export.signatures.signature import Tensors, traced
from returnn_tf.export.stepping import LanguageModelStepper
from returnn_tf.export.stepping.language_model import KEEP_HINT, counters_of
from returnn_tf.export.verification import Trial
from returnn_tf.network import Network
from returnn_tf.tensor import RunContext, lengths_key

__all__ = ["language_model_setup"]

_PER_ROW = tf.TensorSpec([None], tf.int32)


def language_model_setup(source: Source) -> Setup:
    network, signature = source.contents.network, source.contents.signatures["forward"]
    counters = counters_of(signature.templates)
    words, *others = (key for key in signature.templates if key not in counters)
    outputs, inputs = source.trials_of("forward")[0].expected, source.trials_of("forward")[0].arguments["inputs"]
    scores = outputs.get("output", np.zeros([]))
    if others or scores.ndim != 3 or scores.dtype != np.float32 or scores.shape[:2] != inputs[words].shape:
        raise Unavailable("a language model for RASR reads only words, and gives scores after each.")
    scale, size = scale_of(scores[inputs[lengths_key(words)].argmax()]), scores.shape[-1]
    model, (graph, layers) = network.model, network.forward_graph()
    vocabulary = source.vocabulary(words) or source.vocabulary()
    lists = word_lists(vocabulary, size, add_unknown=True)
    # Without an unknown word, RASR would score such words as label 0. So it gets one more label, which is ruled out.
    lacks_unknown = word_lists(vocabulary, size).unknown is None

    def costs_of(output: tf.Tensor) -> tf.Tensor:
        known = -as_log_probs(output, scale)
        padding = [[0, 0]] * (known.shape.rank - 1) + [[0, 1]]
        return tf.pad(known, padding, constant_values=RULED_OUT) if lacks_unknown else known

    def costs(run: RunContext, built: Network) -> Tensors:
        layer = "output" if "output" in layers or not layers else layers[0]
        return {"nn_output": costs_of(batch_major(run, built[layer], layer)[0])}

    def run() -> RunContext:
        return run_context(model.config, graph, model.store, step=model.steps_done, target=network.target())

    def as_batch(given: Tensors) -> Tensors:
        labels = tf.where(given["word"] < size, given["word"], 0) if lacks_unknown else given["word"]
        batch = {words: tf.cast(labels, signature.inputs[words].dtype), lengths_key(words): given["word_length"]}
        return batch | (dict.fromkeys(counters, given["prefix_length"]) if counters else {})

    stepper, setup = LanguageModelStepper(graph, run, costs), Setup()
    specs = {"word": tf.TensorSpec([None, None], tf.int32), "word_length": _PER_ROW}
    specs |= {"prefix_length": _PER_ROW} if counters else {}
    roles = [name.replace("_", "-") for name in (*specs, "nn_output")]
    traced("start", lambda given: stepper.start(as_batch(given))[1], specs)
    names = {f"state_{number}": name for number, name in enumerate(stepper.state_spec)}
    managers = {"transformer" if None in spec.shape[1:] else "lstm" for spec in stepper.state_spec.values()}
    if not managers:
        raise Unavailable("it keeps no state from one call to the next.", KEEP_HINT)
    if len(managers) > 1:
        raise Unavailable("it keeps both vectors and histories, but RASR manages only one kind of state.")

    def step(given: Tensors) -> Tensors:
        with ops_watched(network.target()):
            results, state = stepper.step({}, {name: given[key] for key, name in names.items()}, as_batch(given))
        return results | {key: state[name] for key, name in names.items()}

    specs |= {key: stepper.state_spec[name] for key, name in names.items()}
    setup.add_model("lm", step, specs, {f"STATE_{key}": f"next_{key}" for key in names})
    assert signature.reference
    for batch in (trial.arguments["inputs"] for trial in source.trials_of("forward")):
        is_real = np.arange(batch[words].shape[1]) < batch[lengths_key(words)][:, None]
        whole = signature.reference(batch | {key: 0 * batch[key] for key in counters})["output"][is_real]
        sentences = [row[mask].astype(np.int32) for row, mask in zip(batch[words], is_real, strict=True) if mask.any()]
        expected = {"scores": costs_of(whole).numpy()}
        setup.trials.append(Trial("rasr/lm.onnx", "in_pieces", {"sentences": sentences}, expected, hint=KEEP_HINT))
    sections: Sections = {
        "*.lm": {
            "type": "onnx",
            "vocab-file": "$(lm-folder)/lm_vocabulary.txt",
            "vocab-unknown-word": lists.unknown,
            "state-manager.type": managers.pop(),
            **model_options("lm", *roles, folder="lm-folder"),
        }
    }
    config = source.config("A language model. lm_lexicon.xml is a lexicon of its own words.", sections, "lm-folder")
    setup.texts = {"lm.config": config, "lm_vocabulary.txt": lists.vocabulary, "lm_lexicon.xml": lists.lexicon}
    return setup
