"""The language model that the key `search_neural_lm` names: a config of its own, with its own checkpoint."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.datasets import Vocabulary
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.vocabulary import as_vocabulary
from returnn_tf.engine.checkpoints.loading import parsed_entry
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.networks import Networks
from returnn_tf.engine.stages import config_layers
from returnn_tf.engine.vocabularies import vocabulary_of
from returnn_tf.frontend.lowering.backend import variable_name
from returnn_tf.frontend.modules.fusion import ShallowFusion
from returnn_tf.network import Mode
from returnn_tf.network.graph import Node
from returnn_tf.nn.shallow_fusion import check_lm_labels

__all__ = ["WHERE", "NeuralLm", "neural_lm_of"]

WHERE = "config key 'search_neural_lm'"

_FOR_TRAINING = "loss", "loss_opts", "loss_scale", "target", "is_output_layer"
_LAST_VERSION_THAT_CHANGES = {"dot": 3, "merge_dims": 6, "conv": 10, "batch_norm": 12, "window": 18, "pad": 21}
_LAST_VERSION_THAT_CHANGES["zoneoutlstm"] = 17

_loaded: weakref.WeakKeyDictionary[Networks, NeuralLm] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Entry:
    """The value of the key."""

    config: str | os.PathLike[str] | Mapping[str, Any]
    checkpoint: str | os.PathLike[str] | None = None
    bos_label: int | None = None
    eos_label: int | None = None


def neural_lm_of(model: ModelRuntime) -> NeuralLm | None:
    """The language model for the searches of `model`, if its config names one. It is loaded once."""
    if not (given := model.config.settings.search_neural_lm):
        return None
    if model.networks not in _loaded:
        entry = parsed_entry(_Entry, given if isinstance(given, Mapping) else {"config": given}, WHERE)
        with located(WHERE):
            _loaded[model.networks] = NeuralLm(model, entry)
    return _loaded[model.networks]


class NeuralLm:
    """A language model for the searches of `model`. Both are layer dicts, or both are rf.

    Attributes:
        bos_label: Its first input.
        eos_label: The label that ends its texts, if there is one.
        scale: The factor of its log probabilities.
        num_labels: The size of its vocabulary.
        layers: For layer dicts: a network that gives its scores after the label "data", in a loop.
        fusion: For rf: what the searches take. Its parameters have become those of an attribute of `model`'s module.
    """

    def __init__(self, model: ModelRuntime, entry: _Entry) -> None:
        self._config = config = _load_config(model.config, entry)
        self.scale: float = model.config.settings.search_neural_lm_scale
        with self._own_config():
            runtime = ModelRuntime.trained(config)
            if (runtime.module is None) != (model.module is None):
                kinds = ["a layer dict", "an rf model"][:: 1 if runtime.module is None else -1]
                raise UserError(f"it is {kinds[0]}, which cannot be fused with {kinds[1]}.", "Write both the same way.")
            key, dim = _input_of(runtime)
            self.num_labels = dim.size or 0
            self._labels, (bos, eos) = runtime.labels.known(key, runtime.extern_data), _special_labels(runtime, key)
            self.bos_label = bos if entry.bos_label is None else entry.bos_label
            self.eos_label = eos if entry.eos_label is None else entry.eos_label
            if self.bos_label is None:
                hint = "Give the key as {'config': PATH, 'bos_label': ID, 'eos_label': ID}."
                raise UserError("its config does not say with which label a text begins.", hint)
            if model.module is None:
                self.layers = self._as_layers(runtime, key, model.config.settings.behavior_version or 0)
            else:
                self.fusion = self._attached(runtime, model.module, dim)
        log.info("the neural LM begins with the label %s, and ends with %s.", self.bos_label, self.eos_label)

    def check_labels(self, model: ModelRuntime, target: str) -> None:
        """Refuse it unless its labels are those of the data key `target`, as far as either side knows them."""
        if target not in model.extern_data or not (dim := model.extern_data[target].sparse_dim):
            return
        own = model.labels.known(target, model.extern_data)
        with located(WHERE):
            require_same_labels(target, own, self._labels, "the model and the language model")
            check_lm_labels(self.num_labels, dim.size or 0, self.bos_label, self.eos_label)

    @contextmanager
    def _own_config(self) -> Iterator[None]:
        with self._config.as_global(), rf.use_config(self._config):
            yield

    def _as_layers(self, runtime: ModelRuntime, key: str, version: int) -> dict[str, Any]:
        if not runtime.checkpoint:
            raise UserError("it has no checkpoint.")
        own_version = self._config.settings.behavior_version or 0
        for node in runtime.resolve(Mode(losses=False), ["output"]).nodes:
            if version != own_version and min(version, own_version) < _last_version_that_changes(node):
                versions = f"the 'behavior_version' {own_version} and the model's {version}"
                raise UserError(f"it computes differently under its {versions}.", "Give both the same.", node.where)

        def for_search(value: Any) -> Any:
            """Without losses and targets, and with "data" for the input."""
            if isinstance(value, str):
                return re.sub(rf"^((?:base:)*)data:{re.escape(key)}$", r"\1data", value)
            if type(value) in (list, tuple):
                return type(value)(map(for_search, value))
            if not isinstance(value, Mapping):
                return value
            is_layer = isinstance(value.get("class"), str)
            entries = {name: for_search(x) for name, x in value.items() if not (is_layer and name in _FOR_TRAINING)}
            is_sized = (
                is_layer and not {"n_out", "out_dim"} & value.keys() and (value.get("target") or value.get("loss"))
            )
            return entries | (
                {"n_out": self.num_labels} if is_sized and value["class"] in ("linear", "softmax") else {}
            )

        layers = for_search(runtime.stage.layers or config_layers(self._config, "network"))
        labels = {"class": "lm_input", "from": "data", "bos_label": self.bos_label, "num_labels": self.num_labels}
        output = {"class": "subnetwork", "from": "labels", "subnetwork": layers}
        return {"labels": labels, "output": output | {"load_on_init": runtime.checkpoint.name}}

    def _attached(self, runtime: ModelRuntime, module: rf.Module, vocab_dim: rf.Dim) -> ShallowFusion:
        lm: Any = runtime.module
        if not {"spatial_dim", "state"} <= inspect.signature(lm.__call__).parameters.keys():
            hint = "Like rf.TransformerDecoder, it needs a call with 'spatial_dim' and 'state'."
            raise UserError("its model cannot be run label by label.", hint)
        if runtime.checkpoint or self._config.settings.preload_from_files:
            runtime.compile(runtime.graph_of_parameters())
        for path, parameter in lm.named_parameters():
            if (name := variable_name(path)) in runtime.store.variables:
                parameter.initial = runtime.store.values_of(name)
            parameter.non_critical_for_restore = True  # The checkpoint of `module` lacks it.
        module.search_neural_lm = lm  # type: ignore[attr-defined]
        stepped = _UnderOwnConfig(lm, getattr(lm, "vocab_dim", None) or vocab_dim, self._own_config)
        return ShallowFusion(stepped, scale=self.scale, bos_label=self.bos_label, eos_label=self.eos_label)


@dataclasses.dataclass(frozen=True)
class _UnderOwnConfig:
    """A module that sees the keys with which it was trained, such as its behaviour version."""

    module: Any
    vocab_dim: rf.Dim
    own_config: Any

    def default_initial_state(self, **options: Any) -> Any:
        with self.own_config():
            return self.module.default_initial_state(**options)

    def __call__(self, label: rf.Tensor, **options: Any) -> Any:
        with self.own_config():
            return self.module(label, **options)


def _load_config(like: Config, entry: _Entry) -> Config:
    """For the task "eval", in which a config keeps no state for RASR."""
    values = {"task": "eval"} | ({"load": os.fspath(entry.checkpoint)} if entry.checkpoint else {})
    if isinstance(entry.config, Mapping):
        return type(like).from_files([], None, values, items=entry.config)
    if not isinstance(entry.config, str | os.PathLike):
        raise UserError(f"expected the path of a language model's config, got {entry.config!r:.60}.")
    return type(like).from_files([entry.config], None, values)


def _input_of(runtime: ModelRuntime) -> tuple[str, rf.Dim]:
    """The data key with the labels that it reads, and their dim."""
    extern_data = runtime.extern_data
    if runtime.module is not None:
        keys = sorted((key for key in extern_data if extern_data[key].sparse_dim), key=lambda key: key != "data")[:1]
    else:
        graph = runtime.resolve(Mode(losses=False), ["output"])
        keys = [] if any(node.spec.name == "choice" for node in graph.nodes) else graph.data_keys
    if len(keys) != 1 or not (dim := extern_data[keys[0]].sparse_dim):
        hint = "A layer dict reads them as LmDataset's 'delayed' gives them, and has no 'choice'."
        raise UserError("a language model must read one data key, with the labels so far.", hint)
    return keys[0], dim


def _special_labels(runtime: ModelRuntime, key: str) -> tuple[int | None, int | None]:
    """The begin and the end label: as the training set puts them, or else as the vocabulary names them."""
    dataset = runtime.config.settings.train
    while isinstance(dataset, Mapping) and "dataset" in dataset:
        dataset = dataset["dataset"]
    options = dataset if isinstance(dataset, Mapping) else {}
    vocabulary: Vocabulary | None = None
    with suppress(UserError):  # The model may be used where the training's files are missing.
        given = options.get("orth_vocab")
        vocabulary = as_vocabulary(given) if given else vocabulary_of(key, runtime.extern_data, None)
    ids = {label: index for index, label in enumerate(runtime.labels.known(key, runtime.extern_data))}
    ends = [*vocabulary.seq_postfix[-1:], vocabulary.eos_label_id] if vocabulary else []
    ends += [ids.get(options.get("seq_end_symbol") or "[END]"), ids.get("</s>")]
    eos = next((label for label in ends if label is not None), None)
    if options.get("add_delayed_seq_data"):
        return ids.get(options.get("delayed_seq_data_start_symbol", "[START]")), eos
    if vocabulary and vocabulary.bos_label_id is not None:
        return vocabulary.bos_label_id, eos
    return None if "<s>" in ids else eos, eos


def _last_version_that_changes(node: Node) -> int:
    names = [node.spec.name, str(node.options.get("unit")).lower(), "batch_norm" if node.common.batch_norm else ""]
    return max(_LAST_VERSION_THAT_CHANGES.get(name, 0) for name in names)
