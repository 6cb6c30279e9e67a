"""A trained model, for use from Python."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from returnn_tf.api.inputs import as_columns, as_source
from returnn_tf.api.scope import ConfigScope
from returnn_tf.base import Config, UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.log import RESULT, log
from returnn_tf.datasets import Dataset, Vocabulary
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.engine.data import Source, inference_source, sample_dataset, sort_by_length
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.networks import untrained_outputs
from returnn_tf.engine.preflight import check_supported, warn_about_unknown_keys
from returnn_tf.engine.searches import search_graph
from returnn_tf.engine.vocabularies import as_text, fitting, input_vocabulary_of, target_of, vocabulary_of
from returnn_tf.network import SEARCH, Mode, Network
from returnn_tf.network.params import other_names
from returnn_tf.streaming.stream import Stream
from returnn_tf.tensor import RunContext

if TYPE_CHECKING:
    from returnn_tf.speech.transcriber import Transcriber
    from returnn_tf.streaming.recognizer import StreamingRecognizer

__all__ = ["Hypothesis", "Model", "transcriber_of"]

T = TypeVar("T")
_ReadRow = Callable[[Mapping[str, BatchOutput], int], T]
"""Makes one sequence's result from the outputs of its batch, and its row in that."""

_IMPOSSIBLE = -1e20  # A beam that is wider than the number of hypotheses is filled up with scores below this.


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One entry of an n-best list.

    Attributes:
        labels: The label ids.
        text: The labels as text, or None if the model has no vocabulary for them.
        score: What the search ranked it by, usually a log probability. None for a layer that no beam search has made.

    Example:
        >>> returnn_tf.Hypothesis([2, 0], "c a", -0.5).text
        'c a'
    """

    labels: list[int]
    text: str | None
    score: float | None


class Model:
    """A network with its parameters, from a layer dict or from rf. `load` and `train` make one.

    Each method traces the network at its first call, and then serves inputs of any number and length. No call changes
    the model. Calls from several threads take turns.

    Example:
        >>> words = {"vocab_file": None, "labels": ["no", "yes"], "unknown_label": None}
        >>> model = returnn_tf.load({
        ...     "extern_data": {"data": {"dim": 2, "sparse": True, "vocab": words}},
        ...     "target": "data",
        ...     "network": {
        ...         "probs": {"class": "softmax", "from": "data", "n_out": 2, "bias_init": np.float32([0, 50])},
        ...         "output": {"class": "reduce", "from": "probs", "mode": "argmax", "axis": "F"},
        ...     },
        ...     "allow_random_model_init": True,
        ... })
        >>> [x.shape for x in model.forward("probs", data=["no no yes", [1]])]
        [(3, 2), (1, 2)]
        >>> model.search(data=["no yes"])
        [[Hypothesis(labels=[1, 1], text='yes yes', score=None)]]
        >>> model.parameters["probs/b"].tolist()
        [0.0, 50.0]
    """

    def __init__(self, scope: ConfigScope) -> None:
        self._scope = scope
        self._traces: dict[tuple[bool, tuple[str, ...]], Inference] = {}
        self._vocabularies: dict[tuple[str, str], Any] = {}
        with scope.entered() as config:
            if config.settings.task == "train":  # That would choose other preloads, and other layers.
                config.set("task", "forward")
            check_supported(config, "forward")
            runtime = ModelRuntime.trained(config)
            runtime.hold_checkpoint()
            self._runtime = runtime.stateless()
            warn_about_unknown_keys(config)

    def __repr__(self) -> str:
        checkpoint = self._runtime.checkpoint
        return f"<Model of {checkpoint.prefix!r}>" if checkpoint else "<Model with initial parameters>"

    @overload
    def forward(self, layer: str | None = None, /, **inputs: Iterable[Any]) -> list[np.ndarray]: ...
    @overload
    def forward(self, layer: list[str], /, **inputs: Iterable[Any]) -> list[dict[str, np.ndarray]]: ...
    def forward(self, layer: str | list[str] | None = None, /, **inputs: Iterable[Any]) -> list[Any]:
        """Compute a layer's output for some sequences.

        Args:
            layer: Any layer that `returnn-tf summary` lists, such as "encoder" or "output/att_weights", or a list of
                layers. By default the config's `forward_output_layer`.
            **inputs: For each data key that the layer needs, a list with an item for each sequence: an array without
                padding, or a text if the key has a vocabulary.

        Returns:
            An array for each sequence, in the order given and without padding. Axes whose length varies come first,
            and features last. For a list of layers, each sequence has a dict of such arrays.
        """
        with self._scope.entered() as config:
            inference, read = self._forwarding(config, layer)
            return self._on_inputs(inference, read, inputs, config.settings.forward_batch_size)

    def search(self, layer: str | None = None, /, **inputs: Iterable[Any]) -> list[list[Hypothesis]]:
        """Decode some sequences with the network's search.

        Args:
            layer: A layer of labels. By default the config's first `search_output_layer`, or, if that only takes the
                hypothesis with the best score from a beam, the whole beam.
            **inputs: As for `forward`.

        Returns:
            For each sequence, in the order given, its n-best list with the best hypothesis first. A layer without a
            beam gives lists of one.
        """
        with self._scope.entered() as config:
            return self._on_inputs(*self._searching(config, layer, None), inputs, None)

    def forward_dataset(self, dataset: Any = None, layer: str | list[str] | None = None) -> dict[str, Any]:
        """Like `forward`, for all sequences of a dataset. The results must fit into memory.

        Args:
            dataset: "train", "dev", "eval", or a dataset's dict. By default the config's `forward_data`.
            layer: As for `forward`.

        Returns:
            What `forward` gives for each sequence, by its tag and in the order of the corpus.
        """
        with self._scope.entered() as config:
            source = _configured_source(config, "forward_data", dataset, config.settings.forward_batch_size)
            return _by_tag(_results(*self._forwarding(config, layer), source, "forward"))

    def search_dataset(self, dataset: Any = None, layer: str | None = None) -> dict[str, list[Hypothesis]]:
        """Like `search`, for all sequences of a dataset, such as one of audio files.

        Args:
            dataset: "train", "dev", "eval", or a dataset's dict. By default the config's `search_data`.
            layer: As for `search`.

        Returns:
            Each sequence's n-best list, by its tag and in the order of the corpus.
        """
        with self._scope.entered() as config:
            source = _configured_source(config, "search_data", dataset, None)
            return _by_tag(_results(*self._searching(config, layer, source.dataset), source, "search"))

    def transcribe(self, audio: Any, *, sample_rate: int | None = None, return_errors: bool = False) -> Any:
        """Turn a recording of any length into text, with the time and the confidence of each word.

        Args:
            audio: The path of an audio file, or an array of samples: [samples] or [samples, channels], as floats from
                -1 to 1 or as int16. Or a list of these.
            sample_rate: That of the arrays, in hertz. By default they are taken to have the model's.
            return_errors: Give the `UserError` of a bad recording in place of its transcript, and go on.

        Returns:
            A `Transcript` or, for a list, a list of them.
        """
        from returnn_tf.api import speech

        recordings = speech.recordings_of(audio, sample_rate)
        with transcriber_of(self) as transcriber:
            return speech.shaped_like(audio, transcriber.transcribe(recordings), return_errors)

    def align(self, audio: Any, text: Any, *, sample_rate: int | None = None, return_errors: bool = False) -> Any:
        """Find when each word of a known transcript is spoken (forced alignment).

        Args:
            audio: As for `transcribe`.
            text: What is said in it or, for a list, a list of texts.
            sample_rate: As for `transcribe`.
            return_errors: Likewise.

        Returns:
            A `Transcript` with the words of `text` as they are written there or, for a list, a list of them.
        """
        from returnn_tf.api import speech

        recordings = speech.with_texts(speech.recordings_of(audio, sample_rate), audio, text)
        with transcriber_of(self) as transcriber:
            return speech.shaped_like(audio, transcriber.align(recordings), return_errors)

    def transcribe_corpus(
        self, path: PathLike, *, allow_commands: bool = False, return_errors: bool = False
    ) -> dict[str, Any]:
        """Like `transcribe`, for all utterances of a corpus, or all audio files in a folder.

        Args:
            path: A folder, or a corpus in any format that `AudioFileDataset` reads.
            allow_commands: Run the shell commands that the corpus gives in place of audio files.
            return_errors: As for `transcribe`.

        Returns:
            Each utterance's `Transcript`, by its id and in the order of the corpus. Times count from its own start.
        """
        from returnn_tf.api import speech

        with speech.corpus(path, allow_commands, needs_text=False) as by_id, transcriber_of(self) as transcriber:
            return dict(zip(by_id, speech.listed(transcriber.transcribe(by_id.values()), return_errors), strict=True))

    def align_corpus(
        self, path: PathLike, *, allow_commands: bool = False, return_errors: bool = False
    ) -> dict[str, Any]:
        """Like `align`, for a corpus with its transcripts. The rest is as for `transcribe_corpus`."""
        from returnn_tf.api import speech

        with speech.corpus(path, allow_commands, needs_text=True) as by_id, transcriber_of(self) as transcriber:
            return dict(zip(by_id, speech.listed(transcriber.align(by_id.values()), return_errors), strict=True))

    def stream(self, sample_rate: int | None = None) -> Stream:
        """Begin to transcribe a recording that comes in pieces. The final text is that of the whole recording.

        This takes a CTC model or a transducer that looks only a bounded way ahead. The error for any other names the
        layer that looks ahead.

        Args:
            sample_rate: That of the pieces, in hertz. By default they are taken to have the model's.

        Returns:
            A new `Stream`, to `feed` and to `finish`.
        """
        with self._scope.entered():
            recognizer = self._streaming_recognizer
            scope = self._scope.running if recognizer.stepper.is_pure() else self._scope.entered
            return Stream(recognizer, sample_rate, scope)

    @functools.cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """Copies of the parameters of the network that is trained, by their names in a checkpoint."""
        runtime, names = self._runtime, set[str]()

        def note_names(run: RunContext, network: Network) -> tuple[()]:
            names.update(each for name in network.owners for each in (name, *other_names(name)))
            return ()

        with self._scope.entered() as config:
            graph = runtime.resolve(Mode(losses=True), untrained_outputs(config))
            if runtime.prepare(graph, note_names).is_eager:
                names.update(runtime.store.variables)
        return {name: param.numpy() for name, param in runtime.store.variables.items() if name in names}

    def export(
        self,
        folder: PathLike,
        *,
        format: str = "saved_model",
        signatures: Collection[str] | None = None,
        native_ops: bool = False,
        from_audio: bool = False,
        weights: str | None = None,
        rasr: bool | None = None,
        overwrite: bool = False,
    ) -> float:
        """Write the model for use without this package, and check the result in a fresh process.

        Args:
            folder: A new or empty folder.
            format: "saved_model" or "onnx".
            signatures: Some of "forward", "search", "step" and "stream". By default all that the model has.
            native_ops: For a SavedModel: use our faster ops, and put their library into the folder.
            from_audio: Take samples, and make the features in the graph.
            weights: For ONNX: "float32", the default, or "int8".
            rasr: For ONNX: False leaves out the files for RASR.
            overwrite: Replace an earlier export in that folder.

        Returns:
            The largest difference between the outputs of the export and those of the model.
        """
        from returnn_tf.export.exporter import run_export  # Most programs never need these.
        from returnn_tf.export.formats import exporter_for

        own = {"native_ops": native_ops or None, "weights": weights, "rasr": rasr}
        make = exporter_for(format, {name: value for name, value in own.items() if value is not None})
        with self._scope.entered() as config:
            dataset = sample_dataset(config, is_needed=from_audio)
            options = {"signatures": signatures, "from_audio": from_audio, "dataset": dataset, "overwrite": overwrite}
            difference = run_export(make(self._runtime, folder, **options))
        log.log(
            RESULT, "wrote %s. In a fresh process, the largest difference from the model is %.2g.", folder, difference
        )
        return difference

    @functools.cached_property
    def _transcriber(self) -> Transcriber:
        from returnn_tf.speech.transcriber import Transcriber  # It needs the extra "audio".

        return Transcriber.of(self._runtime)

    @functools.cached_property
    def _streaming_recognizer(self) -> StreamingRecognizer:
        from returnn_tf.streaming.recognizer import StreamingRecognizer  # It needs the extra "audio".

        return StreamingRecognizer(self._runtime)

    def _forwarding(self, config: Config, layer: str | list[str] | None) -> tuple[Inference, _ReadRow[Any]]:
        layer = config.settings.forward_output_layer if layer is None else layer
        names = (layer,) if isinstance(layer, str) else tuple(layer)
        if not names or not all(isinstance(name, str) for name in names):
            raise UserError(f"expected the names of layers, got {layer!r:.60}.", "Give inputs by key: data=[...].")
        if (False, names) not in self._traces:
            graph = self._runtime.resolve(Mode(losses=False, search=config.settings.forward_use_search), names)
            self._traces[False, names] = Inference(self._runtime, graph, names)

        def read(outputs: Mapping[str, BatchOutput], row: int) -> Any:
            arrays = {name: outputs[name].unpadded(row).copy() for name in names}  # A view would keep its batch alive.
            return arrays[layer] if isinstance(layer, str) else arrays

        return self._traces[False, names], read

    def _searching(
        self, config: Config, layer: str | None, dataset: Dataset | None
    ) -> tuple[Inference, _ReadRow[list[Hypothesis]]]:
        config.settings.check_supported("search")
        name = self._default_search_layer if layer is None else layer
        if not isinstance(name, str):
            raise UserError(f"expected the name of a layer, got {name!r:.60}.", "Give inputs by key: data=[...].")
        if (True, (name,)) not in self._traces:
            graph = search_graph(self._runtime, [name], dataset=dataset)
            self._traces[True, (name,)] = Inference(self._runtime, graph, [name], search=True)
        inference, merge = self._traces[True, (name,)], config.settings.search_output_merge_bpe

        @functools.cache
        def fitting_vocabulary() -> Vocabulary | None:
            if name not in inference.label_layers:
                raise UserError("it gives no sequence of labels.", "Use `forward` for it.", f"layer {name!r}")
            return inference.lexicons.get(name) or fitting(given, inference.sizes[name])

        given = self._output_vocabulary(target_of(inference.graph, name), dataset)
        if not inference.step.is_eager:  # Otherwise only the first batch shows what the layer gives.
            fitting_vocabulary()

        def hypothesis(values: np.ndarray, score: float | None) -> Hypothesis:
            ids, vocabulary = np.atleast_1d(values), fitting_vocabulary()
            return Hypothesis(ids.tolist(), as_text(vocabulary, ids, merge) if vocabulary else None, score)

        def read(outputs: Mapping[str, BatchOutput], row: int) -> list[Hypothesis]:
            output = outputs[name]
            scores = output.scores[row].tolist() if output.has_scores else None
            if not isinstance(scores, list):
                return [hypothesis(output.unpadded(row), scores)]
            best, *others = sorted(range(len(scores)), key=lambda k: -scores[k])
            possible = [best, *(k for k in others if scores[k] > _IMPOSSIBLE)]
            return [hypothesis(output.unpadded(row, k), scores[k]) for k in possible]

        return inference, read

    @functools.cached_property
    def _default_search_layer(self) -> str:
        name = self._runtime.config.settings.search_output_layer[0]
        if self._runtime.module is not None:
            return name
        graph = search_graph(self._runtime, [name])
        for node in graph.nodes:
            if node.path == name and node.spec.name == "decide" and not node.options.get("length_normalization"):
                beam = repr(node.sources[0])
                if target_of(self._runtime.resolve(SEARCH, [beam]), beam) == target_of(graph, name):
                    return beam
        return name

    def _on_inputs(
        self, inference: Inference, read: _ReadRow[T], inputs: Mapping[str, Any], batch_size: Any
    ) -> list[T]:
        columns = as_columns(inputs, self._runtime.extern_data)
        if not any(columns.values()):
            return []
        templates = inference.step.for_keys(columns).templates
        source = as_source(columns, templates, self._input_vocabulary, self._runtime.config, batch_size)
        return [result for _, result in _results(inference, read, source, None)]

    @functools.cached_property
    def _sample_dataset(self) -> Dataset | None:
        if dataset := sample_dataset(self._runtime.config):
            dataset.finish_epoch()
        return dataset

    def _input_vocabulary(self, key: str) -> Vocabulary:
        if ("input", key) not in self._vocabularies:
            given = input_vocabulary_of(key, self._runtime.extern_data, self._sample_dataset)
            vocabulary, hint = self._as_trained(key, given), f"Give label ids, or a 'vocab' in extern_data[{key!r}]."
            if not vocabulary:
                raise UserError("there is no vocabulary that turns text into its labels.", hint)
            if vocabulary.is_random or (vocabulary.has_subwords and type(vocabulary) is Vocabulary):
                raise UserError("its vocabulary has no fixed way to split words into subwords.", hint)
            self._vocabularies["input", key] = vocabulary
        return self._vocabularies["input", key]

    def _output_vocabulary(self, key: str, dataset: Dataset | None) -> Vocabulary | None:
        """Opening one of the config's datasets can be slow, so that comes last."""
        extern_data = self._runtime.extern_data
        if dataset and (vocabulary := vocabulary_of(key, extern_data, dataset)):
            return self._as_trained(key, vocabulary)
        if ("output", key) not in self._vocabularies:
            vocabulary = self._as_trained(key, vocabulary_of(key, extern_data, None))
            self._vocabularies["output", key] = vocabulary or vocabulary_of(key, extern_data, self._sample_dataset)
        return self._vocabularies["output", key]

    def _as_trained(self, key: str, vocabulary: Vocabulary | None) -> Vocabulary | None:
        """`vocabulary` if it fits the labels that the checkpoint was trained with. Without one, those labels."""
        if not (labels := self._runtime.labels.recorded().get(key)):
            return vocabulary
        if not vocabulary:
            return Vocabulary.create_vocab_from_labels(labels)
        require_same_labels(key, labels, vocabulary.labels, "the checkpoint and the vocabulary")
        return vocabulary


@contextmanager
def transcriber_of(model: Model) -> Iterator[Transcriber]:
    """What transcribes with `model`, for use during the block."""
    with model._scope.entered():
        yield model._transcriber


def _configured_source(config: Config, key: str, dataset: Any, batch_size: Any) -> Source:
    with config.temporarily(**{key: config.settings[key] if dataset is None else dataset}):
        return inference_source(config, key, batch_size)


def _results(inference: Inference, read: _ReadRow[T], source: Source, title: str | None) -> list[tuple[str, T]]:
    """Each sequence's tag and result, in the order of the corpus."""
    found: list[tuple[int, str, T]] = []

    def collect(batch: Batch, outputs: Mapping[str, BatchOutput]) -> None:
        for row, tag in enumerate(batch.tags):
            found.append((batch.corpus_indices[row] if batch.corpus_indices else len(found), tag, read(outputs, row)))

    sort_by_length(source.dataset)
    inference.run(source, title, collect)
    return [(tag, result) for _, tag, result in sorted(found, key=lambda each: each[0])]


def _by_tag(results: Sequence[tuple[str, T]]) -> dict[str, T]:
    by_tag: dict[str, T] = {}
    for tag, result in results:
        if tag in by_tag:
            raise UserError(f"two sequences have the tag {tag!r}, and a dict keeps only one.", "Give each its own tag.")
        by_tag[tag] = result
    return by_tag
