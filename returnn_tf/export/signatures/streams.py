"""The signature `stream`, which takes a recording in pieces."""

from __future__ import annotations

import copy
import dataclasses
import functools

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.datasets import Dataset
from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime, Step
from returnn_tf.engine.outputs import batch_major
from returnn_tf.engine.vocabularies import vocabulary_of
from returnn_tf.export.portability import ops_watched
from returnn_tf.export.signatures.signature import Signature, Tensors
from returnn_tf.export.verification import Arrays
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import Graph, Network
from returnn_tf.streaming.stepper import StreamModel, StreamStepper
from returnn_tf.tensor import RunContext, Target, batch_dim, lengths_key

__all__ = ["stream_signature"]

_STATE = "state_"
_FRAMES_TO_TRY = 60  # for the search: several chunks of most models


def stream_signature(model: ModelRuntime, dataset: Dataset | None, target: Target, from_audio: bool) -> Signature:
    """A step of the `StreamStepper`. Its reference is the model's result for the whole of the first sequence."""
    key, features = model.extern_data.default_input, None
    if from_audio:  # These need the extra "audio".
        from returnn_tf.export.signatures.audio import features_of
        from returnn_tf.streaming.features import CausalFeatures

        if not (given := features_of(dataset).get(key)):
            raise Unavailable(f"--from-audio does not make the data key {key!r}, which a stream takes.")
        features = CausalFeatures(given.extractor, given.sample_rate)
    stream = StreamModel(model, features)
    decoder = (
        None if stream.transducer else stream.ctc_decoder(vocabulary_of(stream.target, model.extern_data, dataset))
    )
    if decoder and decoder.options.in_use:
        names = " and ".join(repr(f"search_{name}") for name in decoder.options.in_use)
        hint = "Export without them, and search the 'log_probs' of each step."
        raise Unavailable(f"a search with {names} cannot hand its state to a caller.", hint)
    with ops_watched(target):
        stepper = StreamStepper(stream, target, decoder)
    whole = _WholeRecording(stream, decoder)

    def step(inputs: Tensors) -> Tensors:
        outputs, state = stepper.step({}, {name: inputs[_STATE + name] for name in stepper.state_spec}, inputs)
        return outputs | {_STATE + name: x for name, x in state.items()}

    inputs = stepper.input_spec | {_STATE + name: spec for name, spec in stepper.state_spec.items()}
    rates = {key: features.sample_rate} if features else {}
    templates = {key: model.extern_data[key]}
    return Signature(inputs, step, whole.result, templates, whole.example, sample_rates=rates, takes_pieces=True)


@dataclasses.dataclass
class _WholeRecording:
    """The model as the tasks run it, on one recording in the layout of a piece."""

    stream: StreamModel
    decoder: CtcDecoder | None

    def example(self, batch: Arrays) -> Arrays:
        """The first sequence, repeated until it fills the buffers; for samples, noise that swells and fades."""
        stream, key = self.stream, self.stream.key
        frames = np.moveaxis(batch[key][0], self._time_axis, 0)[: batch[lengths_key(key)][0]]
        count = stream.input_for(_FRAMES_TO_TRY) + len(frames)
        if not stream.features:
            return {key: np.resize(frames, [count, *frames.shape[1:]])}
        noise = np.random.default_rng(count).uniform(-1, 1, [*stream.piece_spec.shape[1:], count])
        return {key: (noise * np.sin(np.linspace(1, 29, count))).T.astype(np.float32)}

    def result(self, inputs: Arrays) -> Arrays:
        stream, key = self.stream, self.stream.key
        frames = inputs[key]
        if stream.features:
            frames = stream.features.extractor.get_audio_features(frames, stream.features.sample_rate)
        values = tf.constant(np.moveaxis(frames, 0, self._time_axis)[None], stream.model.extern_data[key].dtype)
        _, found = stream.model.run(self._step, {key: values, lengths_key(key): tf.constant([len(frames)])})
        arrays = {name: x.numpy() for name, x in found.items()}
        if self.decoder:
            [best] = self.decoder.decode([arrays["log_probs"]])
            arrays |= {"labels": np.array(best.labels, np.int32), "score": np.array(best.score, np.float32)}
        return arrays

    @property
    def _time_axis(self) -> int:
        return [dim.size for dim in self.stream.model.extern_data[self.stream.key].own_dims].index(None)

    @functools.cached_property
    def _step(self) -> Step:
        model, graph = self.stream.model, copy.copy(self.stream.graph)
        fetch = _log_probs if self.decoder else functools.partial(_best_hypothesis, graph)
        return model.compile(graph, fetch, target=inference_target(model.config, graph))


def _log_probs(run: RunContext, network: Network) -> Tensors:
    values, [lengths] = batch_major(run, network["log_probs"], "log_probs")
    return {"log_probs": values[0, : lengths[0]]}


def _best_hypothesis(graph: Graph, run: RunContext, network: Network) -> Tensors:
    node = find_transducer_search(graph)
    assert node
    labels, scores = network[node.path], network[f"{node.path}/scores"]
    length = run.sizes(labels.require_time_dim()).with_first(batch_dim).raw[0, 0]
    return {"labels": labels.raw[0, 0, :length], "score": scores.raw[0, 0]}
