"""The exporter of graphs for RASR."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import Unavailable, unknown
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.base.log import log
from returnn_tf.base.outputs import atomic_path, claimed
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.devices import select_device
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.preflight import check_supported
from returnn_tf.engine.stages import final_epoch
from returnn_tf.export.exporter import Exporter
from returnn_tf.export.rasr.building import BuiltGraph, build_graph
from returnn_tf.export.rasr.configs import ENDINGS, GraphConfig
from returnn_tf.export.rasr.options import GraphOptions
from returnn_tf.export.rasr.replay import replay
from returnn_tf.export.rasr.trials import TrialStore, trials_for
from returnn_tf.export.verification import Draft, Trial
from returnn_tf.network.params import other_names

__all__ = ["OutputFiles", "RasrExporter", "model_to_compile"]

_WITH_SAVER, _BARE, _EVENTS = (".meta", ".metatxt"), (".pb", ".pbtxt"), ".logdir"


@dataclasses.dataclass(frozen=True)
class OutputFiles:
    """The paths to write. The ending of `graph` gives its format."""

    graph: str | None = None
    description: str | None = None
    params: str | None = None
    state_vars: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.suffix not in (*_WITH_SAVER, *_BARE, _EVENTS):
            raise unknown("ending of the graph's file", self.suffix, [*_WITH_SAVER, *_BARE, _EVENTS])
        paths = [Path(path).resolve() for path in self.paths]
        if len(set(paths)) < len(paths):
            raise UserError("two of the outputs have the same file.")

    @property
    def paths(self) -> list[str]:
        return [path for path in (self.graph, self.description, self.params, self.state_vars) if path]

    @property
    def for_rasr(self) -> dict[str, str]:
        """Where RASR's config and labels go, by their endings. RASR loads only a binary meta graph."""
        return {ending: f"{self.graph}{ending}" for ending in ENDINGS} if self.graph and self.suffix == ".meta" else {}

    @property
    def suffix(self) -> str:
        return Path(self.graph).suffix.lower() if self.graph else ".meta"


def model_to_compile(config: Config, epoch: int | None = None) -> ModelRuntime:
    """The network of `epoch`, by default the last one, without a checkpoint."""
    check_supported(config, "summary")
    select_device(config)  # Where TensorFlow sees a GPU, stock ops stand in for some native ones.
    model = ModelRuntime(config, None, epoch or final_epoch(config))
    return (
        ModelRuntime(config, None, model.stages.num_pretrain_epochs + 1)
        if not epoch and model.stage.is_pretraining
        else model
    )


class RasrExporter(Exporter):
    """Compiles `config` to the `files`, when it is given to `run_export`. Then `built` has the graph.

    `rasr_texts` then has RASR's config and labels, by their paths, if it is an acoustic model or a language model.

    The graph holds no parameters. For the check it restores random ones, and must give what the model gives with them.
    """

    built: BuiltGraph

    def __init__(self, config: Config, options: GraphOptions, files: OutputFiles) -> None:
        if files.description and not options.decoder:
            raise UserError("--rec_step_by_step_output_file needs --rec_step_by_step.")
        self._config, self._options, self._files = config, options, files
        self._graph_name = f"graph{files.suffix}"
        self.rasr_texts: dict[str, str] = {}

    @contextmanager
    def reserve(self) -> Iterator[Path]:
        files = self._files
        with ExitStack() as claims:
            for path in [*files.paths, *files.for_rasr.values()]:
                if not (path == files.graph and files.suffix == _EVENTS):  # Event files are added, under new names.
                    # A job manager may run this again after an interruption, and then gets the same files.
                    claim = claimed(path, overwrite=files.overwrite, inputs=self._config.files, may_repeat=True)
                    claims.enter_context(claim)
            yield claims.enter_context(scratch_folder())

    def write(self, scratch: Path) -> Draft:
        model, suffix = model_to_compile(self._config, self._options.epoch), self._files.suffix
        self.built = built = build_graph(model, self._options, has_saver=suffix in _WITH_SAVER)
        store = TrialStore()
        trials = trials_for(model, self._options, built, store)
        trials += self._add_config(model, trials)
        path = scratch / self._graph_name
        path.write_bytes(_serialized(built.meta.graph_def if suffix in _BARE else built.meta, suffix))
        files: dict[str, Any] = {"meta": str(path), "checkpoint": f"{scratch}/model", "libraries": built.libraries}
        if suffix in _BARE:
            files["graph"], files["meta"] = str(path), f"{scratch}/saver.meta"
            rest = tf.compat.v1.MetaGraphDef(saver_def=built.meta.saver_def, collection_def=built.meta.collection_def)
            Path(files["meta"]).write_bytes(rest.SerializeToString())
        saved = {other: x for name, x in store.variables.items() for other in (name, *other_names(name))}
        Checkpoint(files["checkpoint"]).save({name: x for name, x in saved.items() if name in built.params}, 0)
        return Draft(replay, files, trials, self._config.settings.weights_dtype)

    def _add_config(self, model: ModelRuntime, trials: list[Trial]) -> list[Trial]:
        options, paths = self._options, self._files.for_rasr
        if not paths or options.decoder or options.search or options.train is not False:
            return []
        try:
            config = GraphConfig(model, self.built, trials)
        except Unavailable as error:
            log.info("there is no config for RASR, as %s", error.message)
            return []
        texts = config.texts(Path(str(self._files.graph)).absolute(), options.epoch or final_epoch(self._config))
        self.rasr_texts = {paths[ending]: text for ending, text in texts.items()}
        return [config.trial()]

    def publish(self, scratch: Path) -> None:
        built, files = self.built, self._files
        contents = {
            files.description: json.dumps(built.description, indent=2, sort_keys=True).encode() + b"\n",
            files.params: "".join(f"{name}\n" for name in built.layer_vars).encode(),
            files.state_vars: "".join(f"{name}\n" for name in built.state_vars).encode(),
        }
        contents |= {path: text.encode() for path, text in self.rasr_texts.items()}
        if files.suffix == _EVENTS:
            name, events = _event_file(built.meta.graph_def)
            contents[f"{files.graph}/{name}"] = events
        else:
            contents[files.graph] = (scratch / self._graph_name).read_bytes()
        with ExitStack() as all_or_none:
            for path, content in contents.items():
                if path:
                    all_or_none.enter_context(atomic_path(path)).write_bytes(content)


def _serialized(proto: Any, suffix: str) -> bytes:
    if suffix.endswith("txt"):
        return text_format.MessageToString(proto).encode()
    return proto.SerializeToString(deterministic=True)


def _event_file(graph_def: Any) -> tuple[str, bytes]:
    """The name and content of a file that shows the graph in TensorBoard."""
    with scratch_folder() as folder:
        with tf.Graph().as_default(), tf.compat.v1.summary.FileWriter(str(folder)) as writer:
            writer.add_graph(graph_def)
        [path] = folder.iterdir()
        return path.name, path.read_bytes()
