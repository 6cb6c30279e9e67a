"""The RASR config that goes with a compiled graph, and the tensor of log probabilities that it reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.base.log import log
from returnn_tf.datasets import Vocabulary
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.vocabularies import vocabulary_of
from returnn_tf.export.rasr.building import BuiltGraph
from returnn_tf.export.rasr.config_text import Sections, config_text, label_names, lines, path_text
from returnn_tf.export.rasr.names import input_names
from returnn_tf.export.rasr.scores import Scale, as_log_probs, scale_of
from returnn_tf.export.rasr.topology import CtcTopology, ctc_search, ctc_topology
from returnn_tf.export.rasr.variables import node_name
from returnn_tf.export.rasr.word_lists import word_lists
from returnn_tf.export.stepping.cutting import needed_by
from returnn_tf.export.stepping.language_model import counters_of
from returnn_tf.export.verification import Trial
from returnn_tf.tensor import lengths_key

__all__ = ["ENDINGS", "GraphConfig"]

ENDINGS = ".config", ".labels.txt"
"""Those that the files add to the name of the graph's file."""

_LOG_PROBS, _OUTPUT = "rasr/log_probs", "/output_batch_major"
_NODE = '<node name="tf-fwd" filter="tensorflow-forward" id="$(id)"/>'


class _Output(NamedTuple):
    tensor: tf.Tensor
    scale: Scale
    ctc: CtcTopology | None


class GraphConfig:
    """Adds log probabilities to the graph of an acoustic model or a language model. Any other is `Unavailable`.

    Args:
        model: The model.
        built: Its graph.
        trials: Those of the graph. Their results show whether an output is a softmax, its logarithm, or neither.
    """

    def __init__(self, model: ModelRuntime, built: BuiltGraph, trials: Sequence[Trial]) -> None:
        self._model, self._built = model, built
        self._trial = next(trial for trial in trials if trial.function == "at_once")
        self._output = self._find_output()
        self._key, self._history_lengths = self._find_inputs()
        graph = self._output.tensor.graph
        with graph.as_default(), tf.name_scope(""):
            with tf.name_scope("rasr_scores"):
                log_probs = as_log_probs(self._output.tensor, self._output.scale)
            added = needed_by([tf.identity(log_probs, _LOG_PROBS)], [self._output.tensor.name])
        built.meta.graph_def.node.extend(op.node_def for op in graph.get_operations() if op in added)

    def trial(self) -> Trial:
        """Of the new tensor."""
        trial, name, size = self._trial, self._output.tensor.op.name, self._output.tensor.shape[-1]
        expected = as_log_probs(trial.expected[name].reshape(-1, size), self._output.scale).numpy().ravel()
        return dataclasses.replace(
            trial,
            subject=_LOG_PROBS,
            arguments=trial.arguments | {"names": [_LOG_PROBS]},
            expected={name: expected},
            view=lambda results: {name: trial.view({name: results[_LOG_PROBS]})[name].ravel()},
        )

    def texts(self, graph_file: Path, epoch: int) -> dict[str, str]:
        """By their `ENDINGS`. The config loads the checkpoint of `epoch`."""
        extern_data, size = self._model.extern_data, self._output.tensor.shape[-1]
        checkpoint = Path(f"{self._model.config.settings.model or 'model'}.{epoch:03d}").absolute()
        loader = {
            "loader.type": "meta",
            "loader.meta-graph-file": path_text(graph_file),
            "loader.saved-model-file": path_text(checkpoint),
            "loader.required-libraries": ":".join(path_text(Path(each)) for each in self._built.libraries) or None,
        }
        labels_file = path_text(graph_file.with_name(graph_file.name + ENDINGS[1]))
        vocabulary = vocabulary_of(extern_data.default_target, extern_data, None)
        if extern_data[self._key].sparse_dim:
            return self._language_model(loader, labels_file, vocabulary_of(self._key, extern_data, None) or vocabulary)
        sections: Sections = {"*.tf-fwd": loader | self._maps("features", "log-posteriors")}
        comment = f"The model gives log posteriors. Put this node into the feature flow:\n{_NODE}"
        if not (ctc := self._output.ctc):
            return {".config": config_text(comment, sections)}
        sections |= ctc_search(ctc, labels_file)
        sections["*.label-scorer"] = {"type": "prior", "negate-input": True, "priori-scale": 0}
        return {
            ".config": config_text(comment, sections),
            ".labels.txt": lines(*label_names(vocabulary, size, ctc.blank)),
        }

    def _language_model(self, loader: dict, labels_file: str, vocabulary: Vocabulary | None) -> dict[str, str]:
        if not vocabulary:
            log.warning("extern_data has no 'vocab', so the words for RASR are named by their numbers.")
        words = word_lists(vocabulary, self._output.tensor.shape[-1])
        graph = self._output.tensor.graph
        has_history = any(None in each.shape[1:] for each in graph.get_collection("_RETURNN_state_vars"))
        options = {
            "type": "tfrnn",
            "transform-output-negate": True,
            "vocab-file": labels_file,
            "vocab-unknown-word": words.unknown,
            "state-manager.type": "transformer" if has_history else "lstm",
        }
        sections: Sections = {"*.lm": options | loader | self._maps("word", "softmax")}
        return {".config": config_text("A language model.", sections), ".labels.txt": words.vocabulary}

    def _maps(self, input_param: str, output_param: str) -> dict[str, str | None]:
        names = input_names({self._key: self._model.extern_data[self._key]})
        return {
            "input-map.info-0.param-name": input_param,
            "input-map.info-0.tensor-name": names[self._key],
            "input-map.info-0.seq-length-tensor-name": names[lengths_key(self._key)],
            "input-map.info-1.param-name": self._history_lengths and "state-lengths",
            "input-map.info-1.tensor-name": self._history_lengths,
            "output-map.info-0.param-name": output_param,
            "output-map.info-0.tensor-name": _LOG_PROBS,
        }

    def _find_output(self) -> _Output:
        """`forward_output_layer` if that gives scores for each frame, or else a layer for CTC."""
        wanted = node_name(self._model.config.settings.forward_output_layer)
        by_layer = {x.op.name.removesuffix(_OUTPUT).removesuffix("/rec"): x for x in self._built.outputs}
        for layer, x in sorted(by_layer.items(), key=lambda item: item[0] != wanted):
            if x.op.name.endswith(_OUTPUT) and x.dtype == tf.float32 and x.shape.rank == 3 and (x.shape[-1] or 0) > 1:
                scale = scale_of(self._trial.expected[x.op.name].reshape(-1, x.shape[-1]))
                if layer == wanted or scale != "logits":
                    ctc = ctc_topology(self._model, [layer], x.shape[-1])
                    if ctc or (layer == wanted and (scale != "logits" or self._built.state_vars)):
                        return _Output(x, scale, ctc)
        raise Unavailable("no output is a distribution for each frame.")

    def _find_inputs(self) -> tuple[str, str | None]:
        """The data key that the output needs, and a language model's placeholder for the lengths of its histories."""
        templates = {key: self._model.extern_data[key] for key in self._model.extern_data}
        names = input_names(templates)
        needed = {op.name for op in needed_by([self._output.tensor]) if op.type == "Placeholder"}
        counters = [names[key] for key in counters_of(templates) if names[key] in needed]
        counters += sorted(needed.difference(names.values()))
        keys = [key for key in templates if names[key] in needed.difference(counters)]
        if len(keys) != 1 or lengths_key(keys[0]) not in names:
            raise Unavailable(f"RASR feeds one sequence, but the output needs {keys}.")
        is_language_model = templates[keys[0]].sparse_dim is not None
        if len(counters) > is_language_model or (is_language_model and not self._built.state_vars):
            raise Unavailable("it is neither an acoustic model nor a language model that keeps state.")
        return keys[0], next(iter(counters), None)
