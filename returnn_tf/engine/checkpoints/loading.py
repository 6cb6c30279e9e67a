"""Where parameters get their values: a checkpoint, the network of the epoch before, and preloaded files."""

from __future__ import annotations

import dataclasses
import os
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tree

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, suggest
from returnn_tf.base.log import log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.base.settings import Settings
from returnn_tf.engine.checkpoints.conversions import Arrays, find_value, overlaid, under_present_names
from returnn_tf.engine.checkpoints.files import Checkpoint, Variables, start_epoch
from returnn_tf.engine.stages import Stage, Stages
from returnn_tf.network import Network
from returnn_tf.network.graph import Node, Ref

__all__ = ["LoadedCheckpoints", "ParameterLoader", "parsed_entry", "preload_entries", "preloads_for_inference"]

T = TypeVar("T")

_KEYS_WITH_FILES = "preload_from_files", "network", "train_network", "eval_network"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Preload:
    """One entry of `preload_from_files`."""

    filename: str
    prefix: str = ""
    init_for_train: bool = False
    ignore_missing: bool = False
    ignore_params: Collection[str] = ()
    ignore_params_prefixes: Sequence[str] = ()
    var_name_mapping: Mapping[str, str] | None = None
    custom_missing_load_func: Callable[..., np.ndarray | None] | None = None

    def stored_names(self, params: Variables) -> dict[str, str]:
        """The parameters that it is for, each with its name in the file."""
        names = {name: name.replace(self.prefix, "") for name in params if self.prefix in name}
        prefixes = tuple(self.ignore_params_prefixes)
        return {name: n for name, n in names.items() if n not in self.ignore_params and not n.startswith(prefixes)}

    def load(self, params: Variables, names: Mapping[str, str], former_names: Mapping[str, str]) -> set[str]:
        """Assign the parameters `names`, and return those that the file had."""
        checkpoint, loaded = Checkpoint.named(self.filename), set()
        in_file = self.stored_names({former: params[name] for name, former in former_names.items() if name in names})
        formerly = {names[name]: in_file[former_names[name]] for name in names if former_names.get(name) in in_file}
        with checkpoint.arrays() as stored:
            present = under_present_names(stored, formerly, names.values())
            for name, stored_name in names.items():
                value = self._find(
                    stored_name, tuple(params[name].shape), present if stored_name in formerly else stored
                )
                if value is not None or not self.ignore_missing:
                    checkpoint.assign(params[name], stored_name, value, stored)
                    loaded.add(name)
        if not loaded:
            raise UserError(f"{self.filename!r} has none of the parameters, such as {next(iter(names.values()))!r}.")
        log.info("preloaded %d of %d parameters from %s", len(loaded), len(names), checkpoint.prefix)
        return loaded

    def _find(self, name: str, shape: tuple[int, ...], stored: Arrays) -> np.ndarray | None:
        value = find_value(name if name in stored else (self.var_name_mapping or {}).get(name, name), shape, stored)
        if value is None and self.custom_missing_load_func:
            return self.custom_missing_load_func(name=name, shape=shape, reader=stored)
        return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LoadOnInit(_Preload):
    """A sub-network's `load_on_init`. The file has its parameters without `params_prefix`, by default its scope."""

    params_prefix: str

    def stored_names(self, params: Variables) -> dict[str, str]:
        start = self.params_prefix
        inner = {name.removeprefix(start): param for name, param in params.items() if name.startswith(start)}
        return {start + name: stored for name, stored in super().stored_names(inner).items()}


class _HeldCheckpoint(Mapping[str, np.ndarray]):
    """A checkpoint's arrays in memory. `values_of` gives those that a parameter stands for."""

    def __init__(self, checkpoint: Checkpoint, values_of: Callable[[str], np.ndarray]) -> None:
        self.prefix, self._values_of = checkpoint.name, values_of
        with checkpoint.arrays() as stored:
            self._values: dict[str, np.ndarray | None] = dict(stored)

    def share_with(self, params: Variables) -> None:
        """Let the parameters that have been filled stand for their arrays, so that no value is in memory twice."""
        self._values |= {name: None for name in params if name in self._values}

    def __getitem__(self, name: str) -> np.ndarray:
        values = self._values[name]
        return self._values_of(name) if values is None else np.asarray(values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class ParameterLoader:
    """Fills each parameter once, when a trace first uses it.

    `source` is a checkpoint or an earlier network's values. It must have every parameter in its shape, unless it is of
    another network than `new_stage`'s. `values_of` reads a variable that has been filled.
    """

    def __init__(
        self,
        config: Config,
        source: Checkpoint | Arrays | None,
        new_stage: Stage | None = None,
        resumes: bool = False,
        *,
        values_of: Callable[[str], np.ndarray],
    ) -> None:
        self._values_of = values_of
        self._source, self._new_stage, self._resumes = source, new_stage, resumes
        self._is_first = True
        self.missing: set[str] = set()  # The source lacks them, and may.
        self._ignores_missing = config.settings.load_ignore_missing_vars
        self.preloaded: list[Checkpoint] = []
        is_training = config.settings.task == "train"
        entries = {} if resumes else _preloads(config)
        self._preloads = {where: entry for where, entry in entries.items() if entry.init_for_train == is_training}

    def fill(self, params: Variables, network: Network) -> None:
        """Training that goes on trusts its own values; anything else prefers the files that the config names."""
        on_init, self._former_names = _loads_on_init(network), network.former_names
        if self._resumes:
            unfilled = params.keys() - self._from_source(params, network)
            self._preload({name: params[name] for name in unfilled}, on_init, must_match=False)
        else:
            left = self._preload(params, on_init | self._preloads, must_match=self._is_first)
            self._from_source(left, network)
        self._is_first = False
        if isinstance(self._source, _HeldCheckpoint):
            self._source.share_with(params)

    def hold_source(self) -> None:
        """Read the whole checkpoint now, and not a part for each trace."""
        if isinstance(self._source, Checkpoint):
            self._source = _HeldCheckpoint(self._source, self._values_of)

    def _preload(self, params: Variables, entries: Mapping[str, _Preload], *, must_match: bool) -> Variables:
        """Returns the parameters that no entry gave."""
        left = dict(params)
        for where, entry in entries.items():
            with located(where):
                names = entry.stored_names(params)
                if must_match and not names:
                    hint = suggest(entry.prefix, {name.partition("/")[0] for name in params})
                    raise UserError(f"no parameter of the network is left by the prefix {entry.prefix!r}.", hint)
                if names := {name: names[name] for name in names if name in left}:
                    self.preloaded.append(Checkpoint.named(entry.filename))
                    for name in entry.load(params, names, self._former_names):
                        del left[name]
        return left

    def _from_source(self, params: Variables, network: Network) -> set[str]:
        source = self._source
        if source is None or not params:
            return set()
        opened: AbstractContextManager[Arrays] = (
            source.arrays() if isinstance(source, Checkpoint) else nullcontext(source)
        )
        with opened as stored:
            filled = _run_importers(params, network.owners, stored)
            present = under_present_names(stored, network.former_names, network.owners)
            for name in params.keys() - filled:
                node = network.owners.get(name)
                value = find_value(name, params[name].shape, present)
                if value is None and node and node.options.get("non_critical_for_restore"):
                    self.missing.add(name)
                    continue
                if mode := self._copy_mode(node):
                    value = _adapted(name, params[name], value, mode, _parts(name, params[name].shape, network))
                    if value is None:
                        continue
                elif value is None and self._ignores_missing:
                    log.warning("the checkpoint lacks %r, which keeps its initial value.", name)
                    continue
                Checkpoint(getattr(source, "prefix", "")).assign(params[name], name, value, stored)
                filled.add(name)
        return filled

    def _copy_mode(self, node: Node | None) -> str | None:
        """None if the parameter must be there as it is."""
        own = next(filter(None, (each.common.custom_param_importer for each in node.lineage())), None) if node else None
        if not (stage := self._new_stage):
            return own
        is_output = node and any(each.path == "output" or each.common.loss for each in node.lineage())
        return "reset" if is_output and not stage.keeps_outputs else own or stage.copy_mode or "ifpossible"


class LoadedCheckpoints:
    """The checkpoints that a config reads in any of its tasks, which training must not delete."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._has_all_stages = False
        settings = config.settings
        self._paths = {settings.load, settings.import_model_train_epoch1}
        self._epochs = [settings.given(Settings.load_epoch), settings.given(Settings.epoch)]
        if first := start_epoch(config):
            self._epochs.append(first - 1)
        self._paths.update(_files_loaded_by({key: settings[key] for key in _KEYS_WITH_FILES}))

    def add_stage(self, stage: Stage) -> None:
        self._paths.update(_files_loaded_by(stage.layers))

    def add_stages_after(self, epoch: int) -> None:
        """A later network may load an early epoch. Networks can be slow to make, so only the first call makes them."""
        config = self._config
        if self._has_all_stages or not (config.settings.get_network or config.settings.pretrain):
            return
        self._has_all_stages, stages = True, Stages(config)
        with config.temporarily():
            for later in range(epoch + 1, config.settings.num_epochs + 1):
                self.add_stage(stages[later])

    def includes(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.epoch and checkpoint.epoch in self._epochs and not checkpoint.is_mid_epoch:
            return True
        return any(checkpoint.shares_files_with(Checkpoint.at(path)) for path in self._paths if path)


def _files_loaded_by(options: Mapping[str, object]) -> Iterator[str]:
    """The checkpoints under each `load_on_init` and `preload_from_files`, at any depth."""
    queue, seen = [options], {id(options)}
    while queue:
        for key, value in queue.pop().items():
            if key in ("load_on_init", "preload_from_files"):
                entries = value.values() if key == "preload_from_files" and isinstance(value, Mapping) else [value]
                paths = (entry.get("filename") if isinstance(entry, Mapping) else entry for entry in entries)
                yield from (os.fspath(path) for path in paths if isinstance(path, str | os.PathLike))
            elif isinstance(value, Mapping) and id(value) not in seen:
                seen.add(id(value))
                queue.append(value)


def preloads_for_inference(config: Config) -> bool:
    """Whether the tasks other than training take some parameters from other files than the checkpoint."""
    return any(not options.get("init_for_train") for options in preload_entries(config).values())


def preload_entries(config: Config) -> dict[str, Mapping[str, Any]]:
    """The options of each entry of `preload_from_files` by its place in the config, in the order of their keys."""
    given = config.settings.preload_from_files or {}
    if not isinstance(given, Mapping):
        raise UserError(f"expected a dict of dicts, got {given!r:.60}.", where="config key 'preload_from_files'")
    entries = {f"preload_from_files[{key!r}]": given[key] for key in sorted(given) if given[key] is not None}
    for where, options in entries.items():
        if not isinstance(options, Mapping):
            raise UserError(f"expected a dict with a 'filename', got {options!r:.60}.", where=where)
    return entries


def parsed_entry(kind: type[T], options: Mapping[str, Any], where: str) -> T:
    """The dataclass `kind` with these options."""
    with located(where):
        check_options(options, keyword_options(kind))
        return kind(**options)


def _preloads(config: Config) -> dict[str, _Preload]:
    return {where: parsed_entry(_Preload, options, where) for where, options in preload_entries(config).items()}


def _loads_on_init(network: Network) -> dict[str, _Preload]:
    entries: dict[str, _Preload] = {}
    for node in dict.fromkeys(each for owner in network.owners.values() for each in owner.lineage()):
        if given := node.options.get("load_on_init"):
            options = dict(given) if isinstance(given, Mapping) else {"filename": given}
            defaults = {
                "params_prefix": f"{node.param_scope}/".lstrip("/"),
                "prefix": options.pop("load_if_prefix", ""),
            }
            entries[node.where] = parsed_entry(_LoadOnInit, defaults | options, node.where)
    return entries


def _run_importers(params: Variables, owners: Mapping[str, Node], stored: Arrays) -> set[str]:
    """Call each `custom_param_importer` that is a function, and return the parameters that were left to those."""
    lineages = (owners[name].lineage() for name in params if name in owners)
    handled: set[str] = set()
    for node in dict.fromkeys(
        each for line in lineages for each in line if callable(each.common.custom_param_importer)
    ):
        scope = f"{node.param_scope}/"
        own = {name.removeprefix(scope): param for name, param in params.items() if name.startswith(scope)}
        values = {name.removeprefix(scope): stored[name] for name in stored if name.startswith(scope)}
        # Assignments take effect at once, so a session only has to give values.
        session = types.SimpleNamespace(run=lambda fetches: tree.map_structure(np.asarray, fetches))
        layer = types.SimpleNamespace(name=node.name, params=own)
        node.common.custom_param_importer(layer=layer, values_dict=values, session=session)
        handled.update(scope + name for name in own)
    return handled


def _adapted(
    name: str, param: tf.Variable, old: np.ndarray | None, mode: str, parts: Sequence[Sequence[int]]
) -> np.ndarray | None:
    if old is None or mode == "reset":
        return None
    if old.shape == param.shape:
        return old
    is_copied = mode == "subset" and old.ndim == param.shape.rank
    fate = "keeps the overlap" if is_copied else "starts afresh"
    log.info("the parameter %r changes from %s to %s, and %s.", name, list(old.shape), list(param.shape), fate)
    return overlaid(param.numpy(), old, parts) if is_copied else None


def _parts(name: str, shape: Sequence[int], network: Network) -> list[list[int]]:
    """The sections of each axis: a native LSTM's gates, and the sources that a linear layer concatenates."""
    parts, node = [[size] for size in shape], network.owners.get(name)
    if name.endswith(("rec/W", "rec/W_re", "rec/b")):
        parts[-1] = [shape[-1] // 4] * 4
    elif node and node.spec.name in ("linear", "softmax") and name.endswith("/W"):
        axis, sizes = int(bool(node.options.get("use_transposed_weights"))), _source_sizes(node.sources, network)
        parts[axis] = sizes if all(sizes) and sum(sizes) == shape[axis] else parts[axis]
    return parts


def _source_sizes(sources: Sequence[Ref], network: Network) -> list[int]:
    sizes: list[int] = []
    for ref in sources:
        if ref.node.spec.name in ("copy", "dropout"):
            sizes += _source_sizes(ref.node.sources, network)
        else:
            sizes.append(network.feature_size(ref.node.origin or ref) or 0)
    return sizes
