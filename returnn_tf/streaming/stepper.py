"""A CTC model or a transducer as a `Stepper` that takes a recording in pieces."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.base.memory import collector_paused
from returnn_tf.base.settings import Settings
from returnn_tf.datasets import Vocabulary
from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.engine.ctc_search import ctc_decoder, ctc_graph
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime, Step, run_context
from returnn_tf.engine.searches import search_graph
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.frontend.lowering.origins import Origins
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import ExternData, Graph, Network, ShapeStore, build_on
from returnn_tf.network.builder import finish
from returnn_tf.network.graph import Node
from returnn_tf.network.stepper import Context, Outputs, State, Stepper
from returnn_tf.streaming.encoder import EncoderState, EncoderStep
from returnn_tf.streaming.plan import LooksAhead, StreamPlan
from returnn_tf.streaming.searches import CtcScores, GreedyCtc, PrefixCtc, SearchStep, Transducer
from returnn_tf.tensor import Dim, DimKind, Target, Template, feed_spec
from returnn_tf.tensor.tf_internals import scratch_graph

if TYPE_CHECKING:  # It needs the extra "audio".
    from returnn_tf.streaming.features import CausalFeatures

__all__ = ["IS_LAST", "StreamModel", "StreamStepper"]

IS_LAST = "is_last"


class StreamModel:
    """A model that is found to stream. One that does not is `Unavailable`, and the error says why.

    Args:
        model: The model.
        features: Makes the frames of its input, if the stream is to take samples.

    Attributes:
        key: The data key of its input.
        graph: Its search on whole recordings or, for CTC, its output "log_probs".
        plan: How the layers before the search stream.
        transducer: The search, unless the model is one of CTC.
        target: The data key whose labels it gives.
        piece_spec: Of the frames or samples of one step, without a batch axis.
    """

    def __init__(self, model: ModelRuntime, features: CausalFeatures | None) -> None:
        self.model, self.features, self.key = model, features, model.extern_data.default_input
        origins, name = Origins(), model.config.settings.search_output_layer[0]
        takes_all_marked = model.module is not None and not model.config.settings.is_set(Settings.search_output_layer)
        try:
            with origins.noting():
                if not self._try(search_graph(model, [] if takes_all_marked else [name])):
                    self._try(ctc_graph(model), name := "log_probs")
        except LooksAhead as error:
            error.where = origins.where(error.node.given, model.module) or error.where
            raise
        self.target = target_of(self.graph, name)
        like = model.extern_data[self.key]
        self.piece_spec = tf.TensorSpec([None, *(dim.size for dim in like.own_dims if dim.size)], like.dtype)
        if features:
            if self.piece_spec.shape[1:] != features.extractor.frame_shape:
                message = f"the audio options give frames of {list(features.extractor.frame_shape)}, but it is {like}."
                raise Unavailable(message, where=f"extern_data[{self.key!r}]")
            self.piece_spec = tf.TensorSpec([None, *features.extractor.frame_shape[:-1]], tf.float32)

    def frames_ready(self, total: int) -> int:
        """How many frames the search has got once the stream has had so many frames or samples."""
        return self.plan.clocks.counts(total)[self.plan.clock]

    def input_for(self, frames: int) -> int:
        """How many frames or samples of the stream give so many frames for the search, apart from the delay."""
        return int(frames / self.plan.clock.length.rate) + 1

    def ctc_decoder(self, vocabulary: Vocabulary | None) -> CtcDecoder:
        """The search of a CTC model, with the config's options."""
        return ctc_decoder(self.model, self.graph, vocabulary, self._num_classes)

    def _try(self, graph: Graph, ctc_output: str | None = None) -> bool:
        """Make the plan in a dry run of `graph`, unless that has no transducer and no `ctc_output` is named."""
        if not (ctc_output or graph.program or _transducer_search(graph)):
            return False
        self.graph, graph = graph, copy.copy(graph)
        specs = feed_spec({key: graph.extern_data[key] for key in graph.data_keys})
        with collector_paused(), scratch_graph("dry_run"), run_context(self.model.config, graph, ShapeStore()):
            network = build_on(graph, {key: tf.compat.v1.placeholder(x.dtype, x.shape) for key, x in specs.items()})
            search = _ctc_search(graph, ctc_output) if ctc_output else _transducer_search(graph)
            if not search:
                return False
            features = (self.features.window, self.features.length) if self.features else None
            self.plan = StreamPlan(graph, network, search, self.key, features)
            self.transducer = None if ctc_output else Transducer(network.context_of(search))
            self._num_classes = (network[ctc_output].require_feature_dim().size or 0) if ctc_output else 0
        return True


def _transducer_search(graph: Graph) -> Node | None:
    transducer = find_transducer_search(graph)
    for node in graph.nodes if not transducer else ():
        if beam_size_of(node) or node.spec.name == "beam_search":
            hint = "Streams are searched by CTC without a neural language model, or by a built-in transducer search."
            raise LooksAhead(node, "its search may read the whole recording for each label", hint)
    return transducer


def _ctc_search(graph: Graph, output: str) -> Node:
    node = graph.refs[output].node
    while node.spec.name != "ctc_search":  # rf copies what it marks.
        node = node.sources[0].node
    return node


class StreamStepper(Stepper):
    """`step` takes the next piece of one stream, and `is_last`. There is no context, and the first state is all zeros.

    Its outputs are the "labels" that have become final, the "tentative_labels" that follow them in the best hypothesis,
    and the "score" of that. A CTC model also gives the "log_probs" of the new frames.

    Args:
        stream: The model.
        target: What to build it for. By default as for forwarding.
        decoder: How to search a CTC model. Without one, it gives only its "log_probs".

    Attributes:
        input_spec: What `step` takes besides the state.
        is_pure: Tells whether a step changes nothing, and does not call Python.
    """

    def __init__(self, stream: StreamModel, target: Target | None = None, decoder: CtcDecoder | None = None) -> None:
        self._stream, model = stream, stream.model
        self._search: SearchStep = stream.transducer or CtcScores()
        if decoder:
            self._search = GreedyCtc(decoder) if decoder.beam_size == 1 else PrefixCtc(decoder)
        self._names = EncoderState(stream.plan, stream.piece_spec if stream.features else None)
        words = (re.sub(r"\W", "_", name, flags=re.ASCII).lower()[:24] for name in self._search.spec)
        self._search_keys = {
            f"search_{i}_{x}": key for i, (x, key) in enumerate(zip(words, self._search.spec, strict=True))
        }
        self.input_spec = {stream.key: stream.piece_spec, IS_LAST: tf.TensorSpec([], tf.bool)}
        self._step = self._compiled(target or inference_target(model.config, stream.graph))
        self.is_pure = self._step.is_pure
        self._steps_done = functools.partial(tf.constant, model.steps_done, tf.int64)

    @property
    def state_spec(self) -> dict[str, tf.TensorSpec]:
        return self._names.spec | {name: self._search.spec[key] for name, key in self._search_keys.items()}

    def start(self, inputs: Mapping[str, tf.Tensor]) -> tuple[Context, State]:
        return {}, {name: tf.zeros([size or 0 for size in x.shape], x.dtype) for name, x in self.state_spec.items()}

    def step(self, context: Context, state: State, inputs: Mapping[str, tf.Tensor]) -> tuple[Outputs, State]:
        batch = {**state, "piece": inputs[self._stream.key], IS_LAST: inputs[IS_LAST]}
        if tf.executing_eagerly():
            return self._step.on_devices([batch], self._steps_done(), 0)[0][1]
        return self._step.function(batch, self._steps_done())[1]

    def _compiled(self, target: Target) -> Step:
        """The step is a graph whose data keys are the piece and the state. So its parameters load as those of any."""
        stream, results = self._stream, []

        def program(graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
            encoder = EncoderStep(stream.plan, self._names, batch, batch["piece"], batch[IS_LAST], stream.features)
            old = {key: batch[name] for name, key in self._search_keys.items()}
            outputs, new = self._search(encoder, old, batch[IS_LAST])
            state = encoder.state | {name: new[key] for name, key in self._search_keys.items()}
            results.append((outputs, {name: tf.ensure_shape(x, specs[name].shape) for name, x in state.items()}))
            return finish(encoder.builder, {})

        specs = self.state_spec | {"piece": stream.piece_spec, IS_LAST: self.input_spec[IS_LAST]}
        data = ExternData({name: _without_lengths(spec) for name, spec in specs.items()})
        graph = Graph(data, [], [], {}, list(specs), False, stream.graph.rules, program=program)
        return stream.model.compile(graph, lambda run, network: results.pop(), target=target)


def _without_lengths(spec: tf.TensorSpec) -> Template:
    return Template([Dim(size, kind=DimKind.BATCH if size is None else None) for size in spec.shape], spec.dtype.name)
