"""`forward_callback`: hand each sequence's outputs to an object of the config."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.engine.data import inference_source, sort_by_length
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.nan_check import find_nan, refuse_nan
from returnn_tf.engine.parallel_batches import ParallelRunner
from returnn_tf.network import Mode, Network
from returnn_tf.network.options import as_list
from returnn_tf.tensor import Dim, RunContext, Template, batch_dim, ops

__all__ = ["CallbackForwarding", "ForwardCallbackIface"]

_WHERE = "config key 'forward_callback'"


class ForwardCallbackIface:
    def init(self, *, model: rf.Module | None) -> None:
        """Called first. The model computes on NumPy, with the parameters of the checkpoint. A layer dict gives None."""

    def process_seq(self, *, seq_tag: str, outputs: rf.TensorDict) -> None:
        """Called for each sequence. Its outputs hold NumPy arrays, without the batch axis and its padding."""

    def finish(self) -> None:
        """Called last."""


class CallbackForwarding:
    """Runs `forward_step`, or the output layers of a dict, on the dataset of the config key `data_key`."""

    def __init__(self, config: Config, data_key: str) -> None:
        source = inference_source(config, data_key, config.settings.forward_batch_size)
        if config.settings.backend == "torch" and config.settings.sort_dataset:
            sort_by_length(source.dataset)
        given = config.settings.forward_callback
        is_factory = isinstance(given, type) or (callable(given) and not hasattr(given, "process_seq"))
        self._callback = given() if is_factory else given
        if not all(hasattr(self._callback, method) for method in ("init", "process_seq", "finish")):
            raise UserError(
                f"expected a ForwardCallbackIface, or a function that makes one, not {given!r}.", None, _WHERE
            )
        self._model = model = ModelRuntime.trained(config)
        if model.module is not None:
            self._graph = graph = model.resolve(Mode(losses=False), [])
        else:
            search = data_key == "search_data" or config.settings.forward_use_search
            self._graph = graph = model.resolve(Mode(losses=False, search=search), _output_layers(model, search))
        self._templates: dict[str, Template] = {}
        self._size_dims: dict[Dim, list[Dim]] = {}
        self._prepare = functools.partial(model.prepare, graph, self._fetch, target=inference_target(config, graph))
        self._runner = ParallelRunner(model, self._prepare(), source, graph)

    def _fetch(self, run: RunContext, network: Network) -> Any:
        """All values and lengths, with the batch first."""
        marked = self._graph.marked_outputs
        outputs = {name: network[name] for name in (self._graph.refs if self._model.module is None else marked)}
        self._templates = {name: marked.get(name) or x.with_dims(x.dims) for name, x in outputs.items()}
        dynamic = [dim for x in outputs.values() for dim in x.dims if dim.is_dynamic]
        sizes = {dim: ops.ensure_dims(run.sizes(dim), batch_dim).with_first(batch_dim) for dim in dynamic}
        self._size_dims = {dim: x.dims_without(batch_dim) for dim, x in sizes.items()}
        for name, x in outputs.items():
            if batch_dim not in x.dims:
                raise UserError(f"the output {name!r} is {x}, which has no value for each sequence.", where=_WHERE)
        values = {name: x.with_first(batch_dim).raw for name, x in outputs.items()}
        return values, [x.raw for x in sizes.values()], find_nan(network, self._graph.nodes, outputs)

    def run(self) -> None:
        if (module := self._model.module) is not None:
            self._model.show_parameters()
        with rf.use_config(self._model.config):
            before = _attributes(module)
            self._callback.init(model=module)
            after = _attributes(module)
            if after.keys() != before.keys() or any(value is not before[key] for key, value in after.items()):
                self._model.take_parameters_back()
                self._runner.use_step(self._prepare())  # The trace is that of the model as it was.
            self._runner.run(self._model.loaded_epoch, "forward", self._process)
            self._callback.finish()

    def _process(self, batch: Batch, fetched: Any) -> None:
        values, lengths, has_nan = fetched
        refuse_nan(has_nan)
        for row, tag in enumerate(batch.tags):
            sizes = {dim: each[row] for dim, each in zip(self._size_dims, lengths, strict=True)}
            dims = {dim: Dim(None, name=dim.name) for dim in sizes}
            tensor = functools.partial(_unpadded, dims, sizes)
            for dim, own in dims.items():
                own.dyn_size_ext = tensor("lengths", Template(self._size_dims[dim], "int32"), sizes[dim])
            outputs = {name: tensor(name, self._templates[name], array[row]) for name, array in values.items()}
            self._callback.process_seq(seq_tag=tag, outputs=rf.TensorDict(outputs))


def _attributes(model: rf.Module | None) -> dict[tuple[str, str], Any]:
    """Those of all modules and parameters. A parameter that is read or assigned to has its array among them."""
    owners = [] if model is None else [*model.named_modules(), *model.named_parameters()]
    return {(path, name): value for path, owner in owners for name, value in vars(owner).items()}


def _output_layers(model: ModelRuntime, search: bool) -> list[str]:
    """The layer that the task would write, and those with `is_output_layer`."""
    settings = model.config.settings
    written = as_list(settings.search_output_layer if search else settings.forward_output_layer)
    layers = model.stage.layers or settings.network or {}
    marked = [name for name, each in layers.items() if isinstance(each, Mapping) and each.get("is_output_layer")]
    return [*dict.fromkeys([*written, *(name for name in marked if search or not layers[name].get("only_on_search"))])]


def _unpadded(
    own: dict[Dim, Dim], sizes: dict[Dim, np.ndarray], name: str, like: Template, array: np.ndarray
) -> rf.Tensor:
    """One sequence's `array` as a tensor, in dims of its `own`."""
    dims = [dim for dim in like.dims if dim is not batch_dim]
    array = np.asarray(array)[tuple(slice(sizes[dim].max(initial=0) if dim in sizes else None) for dim in dims)]
    return rf.Tensor(name, [own.get(d, d) for d in dims], like.dtype, sparse_dim=like.sparse_dim, raw_tensor=array)
