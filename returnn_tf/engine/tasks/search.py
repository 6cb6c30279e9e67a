"""`task = "search"`: decode a dataset, and write the hypotheses as text."""

from __future__ import annotations

from collections.abc import Mapping

from returnn_tf.base import Config
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.settings import Settings
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.engine.data import inference_source, sort_by_length
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.searches import search_graph
from returnn_tf.engine.tasks.search_file import Result, SearchFile
from returnn_tf.engine.tasks.search_output import SearchOutput
from returnn_tf.engine.vocabularies import target_of, vocabulary_of
from returnn_tf.network import Mode

__all__ = ["Search"]


class Search:
    """Runs the network with beam search on `search_data`."""

    def __init__(self, config: Config) -> None:
        settings = config.settings
        self._source = inference_source(config, "search_data")
        dataset = self._source.dataset
        sort_by_length(dataset)
        names = settings.search_output_layer
        self._by_layer = len(names) > 1 or isinstance(settings.given(Settings.search_output_layer), list | tuple)
        path = settings.search_output_file
        self._file = SearchFile(config, path, by_layer=self._by_layer) if path else None
        self._is_text = settings.search_output_file_format.lower() == "txt"
        self._results: list[Result] = []
        model = ModelRuntime.trained(config)

        graph = search_graph(model, names, dumps=True, dataset=dataset)
        targets = {name: target_of(graph, name) for name in names}
        if (do_eval := settings.search_do_eval) is None:
            do_eval = set(targets.values()) <= set(dataset.get_data_keys())
        self._references = {key for key in targets.values() if do_eval and key in model.extern_data}
        if do_eval:
            graph = search_graph(model, names, Mode(losses=True, search=True), dumps=True, dataset=dataset)
        self._inference = Inference(model, graph, names, search=True, more_keys=self._references)

        targets = {name: target_of(graph, name) for name in names}  # The trace of an rf model may have shown more.
        merge = settings.search_output_merge_bpe
        if merge is None and settings.search_output_file_format.lower() == "py":
            merge = False  # The tools of i6_core take that format, and join its pieces themselves.
        self._outputs = {
            name: SearchOutput(self._inference, name, key, vocabulary_of(key, model.extern_data, dataset), merge)
            for name, key in targets.items()
        }

    def run(self) -> None:
        if not self._file:
            log.warning("there is no search_output_file, so the results are only logged, at log_verbosity 4.")
        scores = self._inference.run(self._source, "search", self._collect)
        if self._file:
            self._file.write(self._results)
        if scores.named():
            log.log(RESULT, "search: %s", scores)
        for output in self._outputs.values():
            output.report()

    def _collect(self, batch: Batch, fetched: Mapping[str, BatchOutput]) -> None:
        for name, output in self._outputs.items():
            if output.target in self._references:
                output.count_errors(fetched[name], batch.tensors)
        for row, tag in enumerate(batch.tags):
            by_layer = {name: output.entry(fetched[name], row, self._is_text) for name, output in self._outputs.items()}
            index = batch.corpus_indices[row] if batch.corpus_indices else len(self._results)
            self._results.append(Result(index, tag, by_layer if self._by_layer else next(iter(by_layer.values()))))
            if self._file:
                self._file.check(self._results[-1])
            log.debug("%s: %s", tag, self._results[-1].value)
