"""Where a config's networks come from: its dicts, or its rf model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.datasets import Vocabulary
from returnn_tf.engine.data_dims import complete_data_dims
from returnn_tf.engine.dumps import standalone_dumps
from returnn_tf.engine.stages import Stages, config_layers
from returnn_tf.frontend.lowering.steps import RULES, graph_of_step, make_model
from returnn_tf.network import ExternData, Graph, Mode, resolve
from returnn_tf.network.options import as_list

__all__ = ["Networks", "default_outputs", "untrained_outputs"]


def _has_module(config: Config) -> bool:
    """Whether the model is rf code, and no layer dict."""
    return bool(config.settings.get_model) and not config.settings.compiled_from_rf


def default_outputs(config: Config) -> list[str] | None:
    """For `Networks.resolve`: what gives the network for inference, with all outputs, if the user names none."""
    if config.settings.compiled_from_rf:
        return ["output"]
    return [] if _has_module(config) else None


def untrained_outputs(config: Config) -> list[str] | None:
    """For `Networks.resolve`: None for the trained network, or the outputs of an rf model that cannot be trained."""
    if _has_module(config):
        return None if config.settings.train_step else []
    if not config.settings.compiled_from_rf or config.settings.train_network:
        return None
    return [name for name, layer in config_layers(config, "network").items() if layer.get("is_output_layer")]


class Networks:
    """The networks of one `epoch`. `get_model`, if the config has it, is called once, with that and the `step`.

    `model_at` has another epoch and step for `get_model`. Training changes `epoch` as it goes on, and `reads_epoch`
    says whether a step function has asked for that, so that its traces hold for one epoch only.
    """

    def __init__(
        self,
        config: Config,
        epoch: int,
        step: int,
        stages: Stages | None = None,
        model_at: tuple[int, int] | None = None,
    ) -> None:
        self.epoch, self.reads_epoch = epoch, False
        self.stage = (stages or Stages(config)).enter(epoch)
        complete_data_dims(config)
        self.extern_data = ExternData.from_config(config)
        self._config = config
        self.module = None
        if _has_module(config):
            if self.stage.layers:
                raise UserError("it has both 'network' and 'get_model'.", "Remove one of them.", "the config")
            self._attach_vocabularies()
            self.module = make_model(config, *(model_at or (epoch, step)))

    def _read_epoch(self) -> int:
        self.reads_epoch = True
        return self.epoch

    def _attach_vocabularies(self) -> None:
        """rf code finds them at the dims of the labels."""
        for key, given in self.extern_data.vocabs.items():
            if labels := self.extern_data[key].sparse_dim:
                with located(f"extern_data[{key!r}]"):
                    labels.vocab = Vocabulary.create_vocab(**given) if isinstance(given, Mapping) else given

    def resolve(
        self,
        mode: Mode,
        outputs: Sequence[str] | None = None,
        *,
        train: bool = False,
        dumps: bool = False,
        more_layers: Mapping[str, Any] | None = None,
    ) -> Graph:
        """The network that gives `outputs`, and perhaps its `dumps`; without them, the one that is trained.

        `more_layers` are added to a layer dict.
        """
        if self.module is not None:
            function = "train_step" if outputs is None else "forward_step"
            return graph_of_step(self._config, self.module, self.extern_data, function, outputs or (), self._read_epoch)
        if outputs is None and self._config.settings.compiled_from_rf:
            layers = config_layers(self._config, "train_network" if train else "eval_network")
        else:
            layers = self.stage.layers or config_layers(self._config, "network")
        if self._config.settings.compiled_from_rf and mode.search and outputs and "scores" in layers:
            outputs = [*outputs, "scores"]  # Only these say which dim of the labels is the beam.
        if dumps and outputs is not None:
            outputs = [*outputs, *standalone_dumps(layers, mode)]
        if mode.losses and not mode.search and self._config.settings.task == "train":
            layers = _with_search_copies(layers, self._config.settings.search_train_network_layers)
        graph = resolve({**layers, **more_layers} if more_layers else layers, self.extern_data, mode, outputs)
        if self._config.settings.compiled_from_rf:
            graph.rules = RULES
        return graph


def _with_search_copies(layers: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    """Add the layers `names`, and those between them, once more as "extra.search:<name>"."""
    if missing := [name for name in names if name not in layers]:
        with located("config key 'search_train_network_layers'"):
            raise unknown("layer", missing[0], layers)

    def sources(name: str) -> list[str]:
        given = (source.partition("/")[0] for source in as_list(layers[name].get("from")))
        return [source for source in given if source in layers]

    below, queue = set(names), list(names)
    while queue:
        new = set(sources(queue.pop())) - below
        below, queue = below | new, [*queue, *new]
    copied = set(names)
    while between := {name for name in below - copied if copied.intersection(sources(name))}:
        copied |= between
    entries = {f"extra.search:{name}": layers.get(f"extra.search:{name}", layers[name]) for name in sorted(copied)}
    return {
        **layers,
        **{name: {**it, "only_on_search": False, "is_output_layer": True} for name, it in entries.items()},
    }
