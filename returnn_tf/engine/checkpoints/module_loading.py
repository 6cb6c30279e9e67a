"""Where an rf model's parameters get their values under the back ends "torch" and "tensorflow".

Those name a parameter by its path of attributes, and have their own rules for `preload_from_files`.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.base.blame import user_code
from returnn_tf.base.errors import located, suggest, unknown
from returnn_tf.base.log import log
from returnn_tf.engine.checkpoints.conversions import dotted_name
from returnn_tf.engine.checkpoints.files import Checkpoint, Variables
from returnn_tf.engine.checkpoints.formats import Stored
from returnn_tf.engine.checkpoints.loading import parsed_entry, preload_entries
from returnn_tf.engine.module_layout import ModuleParameter, module_parameters
from returnn_tf.network import Network

__all__ = ["ModuleLoader"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Preload:
    """One entry of `preload_from_files`. Without a `filename`, it lets the parameters that it matches start afresh."""

    filename: str | os.PathLike[str] | None
    prefix: str = ""
    pattern: str | None = None
    checkpoint_key: str | None = "model"
    init_for_train: bool | str = False
    ignore_missing: bool = False
    ignore_params: Collection[str] = ()
    ignore_params_prefixes: Sequence[str] = ()
    var_name_mapping: Mapping[str, str] | None = None
    custom_missing_load_func: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.init_for_train not in (True, False, None, "always"):
            raise UserError(f"expected True, False or 'always' for 'init_for_train', got {self.init_for_train!r}.")
        if self.filename is None and self.pattern is None and not self.prefix:
            raise UserError("an entry without a file needs a 'pattern' or a 'prefix'.")

    def covers(self, path: str) -> bool:
        if self.filename is None and self.pattern is not None:
            return fnmatch.fnmatchcase(path, self.pattern)
        return path.startswith(self.prefix or "")

    def paths_in(self, stored: Stored) -> dict[str, str]:
        """The file's names, by the paths in the model that they stand for. The options speak of those paths."""
        names = {(self.prefix or "") + dotted_name(name): name for name in stored}
        prefixes = tuple(self.ignore_params_prefixes)
        names = {
            path: n for path, n in names.items() if path not in self.ignore_params and not path.startswith(prefixes)
        }
        for path, old in (self.var_name_mapping or {}).items():
            if old not in names:
                raise unknown("name in 'var_name_mapping'", old, names)
            names[path] = names.pop(old)
        return names


class _Place(NamedTuple):
    """Where a value is stored."""

    checkpoint: Checkpoint
    key: str | None
    name: str


class _Gap(NamedTuple):
    """A file that should have had a parameter, and the paths that it does have."""

    where: str
    paths: Collection[str]


class ModuleLoader:
    """Settles at once which file each parameter comes from, and reads it when a trace first uses it.

    It has the methods of `ParameterLoader`. `resumes` says that training goes on after its first step.
    `values_of` reads a variable that has been filled.
    """

    def __init__(
        self,
        config: Config,
        module: rf.Module,
        checkpoint: Checkpoint | None,
        resumes: bool,
        values_of: Callable[[str], np.ndarray],
    ) -> None:
        self._values_of = values_of
        self.preloaded: list[Checkpoint] = []
        self.missing: set[str] = set()
        self._parameters = {each.variable: each for each in module_parameters(module)}
        self._sources: dict[str, _Place | np.ndarray | tf.Variable] = {}
        self._gaps: dict[str, _Gap] = {}
        self._unsaved: set[str] = set()
        if checkpoint:
            self._plan_checkpoint(checkpoint)
        is_training = config.settings.task == "train"
        if not (checkpoint or is_training or config.settings.allow_random_model_init) and preload_entries(config):
            self._note_missing(self._parameters, _Gap("config key 'preload_from_files'", ()))
        # Where several entries have a parameter, the first by its key wins.
        for where, entry in reversed(_preloads(config).items()):
            if entry.init_for_train:
                is_due = entry.init_for_train == "always" or (is_training and not resumes)
            else:
                is_due = not is_training or (config.settings.backend == "tensorflow" and not resumes)
            if is_due:
                with located(where):
                    self._plan_preload(entry, where)
        self._run_hooks(config, module)

    def fill(self, params: Variables, network: Network) -> None:
        # A step that runs eagerly asks for all parameters as optional ones, and fails later if it uses a missing one.
        optional = {name for name, node in network.owners.items() if node.options.get("non_critical_for_restore")}
        self.missing |= (skipped := optional & self._gaps.keys())
        params = {name: param for name, param in params.items() if name not in skipped}
        for name, value in self._values(params):
            params[name].assign(tf.cast(value, params[name].dtype))
        self._sources |= params  # From now on the variables stand for the values, so that none is in memory twice.

    def hold_source(self) -> None:
        """Read now what is still in files."""
        self._sources |= dict(self._values([name for name, it in self._sources.items() if isinstance(it, _Place)]))

    def hold_all(self) -> None:
        """Settle the parameters that no trace has used, too. A checkpoint has to have them all."""
        self.hold_source()
        self._require(self._parameters)
        self._sources |= {
            name: it.parameter.array() for name, it in self._parameters.items() if name not in self._sources
        }

    def to_save(self, variables: Variables, *, with_aliases: bool) -> dict[str, Any]:
        """After `hold_all`: all values by their paths. With `with_aliases`, a shared one stands under each of its."""
        return {
            path: variables.get(name, self._sources[name])
            for name, each in self._parameters.items()
            if name not in self._unsaved
            for path in (each.paths if with_aliases else [dotted_name(name)])
        }

    def show_in_module(self) -> None:
        """Let the module compute on NumPy with the present values. Each is read when it is first needed."""

        def read(name: str, *like: Any) -> np.ndarray:
            with tf.init_scope():  # A trace asks for initial values too.
                return np.array(dict(self._values([name]))[name])

        for name in self._sources.keys() & self._parameters.keys():
            self._parameters[name].parameter.initial = functools.partial(read, name)  # type: ignore[assignment]

    def take_from_module(self, stores: Sequence[Variables] = ()) -> None:
        """After `show_in_module`: take over what code has assigned there. `stores` have the variables so far."""
        for name, each in self._parameters.items():
            value = each.parameter.array()
            for variable in (store[name] for store in stores if name in store):
                variable.assign(tf.cast(value, variable.dtype))
            if not isinstance(self._sources.get(name), tf.Variable):
                self._sources[name] = value
        self.show_in_module()  # which frees the copies

    def _plan_checkpoint(self, checkpoint: Checkpoint) -> None:
        with checkpoint.arrays() as stored:
            names = {dotted_name(name): name for name in stored}
            found = self._take(checkpoint, "", stored, names)
        self._note_missing(self._parameters.keys() - found, _Gap(f"checkpoint {checkpoint.name!r}", names))

    def _plan_preload(self, entry: _Preload, where: str) -> None:
        covered = {name for name, each in self._parameters.items() if any(map(entry.covers, each.paths))}
        if entry.filename is None:
            self._gaps = {name: gap for name, gap in self._gaps.items() if name not in covered}
            return
        if not covered:
            hint = suggest(entry.prefix, {each.paths[0].partition(".")[0] + "." for each in self._parameters.values()})
            raise UserError(f"no parameter of the model starts with the prefix {entry.prefix!r}.", hint)
        checkpoint = Checkpoint.named(entry.filename)
        with checkpoint.arrays(entry.checkpoint_key) as stored:
            names = entry.paths_in(stored)
            if not (found := self._take(checkpoint, entry.checkpoint_key, stored, names)) & covered:
                example = self._parameters[min(covered)].paths[0]
                raise UserError(
                    f"{checkpoint.name!r} has none of the parameters, such as {example!r}.", suggest(example, names)
                )
            if entry.init_for_train == "always":
                self._freeze(found)
            if entry.custom_missing_load_func:
                self._make_up(entry.custom_missing_load_func, found, {path: stored[n] for path, n in names.items()})
        if not entry.ignore_missing:
            self._note_missing(covered - self._sources.keys(), _Gap(f"{where}, checkpoint {checkpoint.name!r}", names))
        self.preloaded.append(checkpoint)
        log.info("preloading %d of %d parameters from %s", len(found), len(covered), checkpoint.name)

    def _take(self, checkpoint: Checkpoint, key: str | None, stored: Stored, names: Mapping[str, str]) -> set[str]:
        """Make the file the source of the parameters that it has, and return those."""
        found = set()
        for variable, each in self._parameters.items():
            # PyTorch loads a shared parameter once for each of its paths, so the last one counts.
            if name := next((names[path] for path in reversed(each.paths) if path in names), None):
                self._sources[variable] = _Place(checkpoint, key, name)
                self._gaps.pop(variable, None)
                found.add(variable)
        return found

    def _note_missing(self, variables: Iterable[str], gap: _Gap) -> None:
        for name in variables:
            if not self._parameters[name].parameter.non_critical_for_restore:
                self._gaps[name] = gap

    def _freeze(self, variables: Collection[str]) -> None:
        """These always come from their file, so they are neither trained nor saved."""
        self._unsaved.update(variables)
        for name in variables:
            self._parameters[name].parameter.trainable = False

    def _make_up(self, function: Callable[..., Any], found: Collection[str], state: Mapping[str, np.ndarray]) -> None:
        for name, each in self._parameters.items():
            if name not in found:
                with user_code("'custom_missing_load_func'"):
                    value = function(name=each.paths[0], shape=each.shape, preload_model_state=state)
                if value is not None:
                    self._sources[name] = _fitting(np.asarray(value), each, "'custom_missing_load_func'")
                    self._gaps.pop(name, None)

    def _run_hooks(self, config: Config, module: rf.Module) -> None:
        """`load_model_post_hooks` get the model on NumPy, and what they assign to its parameters counts."""
        if not (hooks := config.settings.load_model_post_hooks) or config.settings.backend != "torch":
            return
        self._require(self._parameters)
        self.show_in_module()
        with rf.use_config(config), user_code("config key 'load_model_post_hooks'"):
            for hook in hooks:
                hook(model=module)
            self.take_from_module()

    def _require(self, variables: Iterable[str]) -> None:
        for name in variables:
            if gap := self._gaps.get(name):
                path = self._parameters[name].paths[0]
                raise UserError(f"the model's parameter {path!r} is not in it.", suggest(path, gap.paths), gap.where)

    def _values(self, variables: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Those of `variables` that have a source. Each file is opened once."""
        self._require(variables)
        by_file: dict[tuple[str, str | None], dict[str, _Place]] = defaultdict(dict)
        for name in variables:
            if isinstance(source := self._sources.get(name), _Place):
                by_file[source.checkpoint.name, source.key][name] = source
            elif source is not None:
                yield name, self._values_of(name) if isinstance(source, tf.Variable) else np.asarray(source)
        for (file, key), places in by_file.items():
            with next(iter(places.values())).checkpoint.arrays(key) as stored:
                for name, place in places.items():
                    if place.name not in stored:
                        raise UserError("it has changed since it was first read.", where=f"checkpoint {file!r}")
                    yield name, _fitting(stored[place.name], self._parameters[name], f"checkpoint {file!r}")


def _fitting(value: np.ndarray, parameter: ModuleParameter, where: str) -> np.ndarray:
    if value.shape != parameter.shape:
        shapes = f"has the shape {list(value.shape)}, but the model needs {list(parameter.shape)}"
        raise UserError(f"{parameter.paths[0]!r} {shapes}.", where=where)
    return value.astype(parameter.parameter.dtype, copy=False)


def _preloads(config: Config) -> dict[str, _Preload]:
    return {where: parsed_entry(_Preload, options, where) for where, options in preload_entries(config).items()}
