"""The back end that turns primitives into layers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import returnn_tf.frontend as rf
from returnn_tf import tensor as core
from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import SearchProblem, TransducerProblem, building, needs_eager, preferring_numpy
from returnn_tf.frontend.lowering import control, search, transducer
from returnn_tf.frontend.lowering.origins import note_origin
from returnn_tf.frontend.lowering.places import Entry, Place
from returnn_tf.frontend.module import Module
from returnn_tf.frontend.numpy_backend import arrays
from returnn_tf.frontend.parameter import Parameter
from returnn_tf.frontend.precision import policy_applied
from returnn_tf.frontend.settings import current_settings
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.network.assembly import Assembly
from returnn_tf.tensor import Dim
from returnn_tf.tensor.target import Site
from returnn_tf.tensor.tf_internals import scratch_graph

if TYPE_CHECKING:
    from returnn_tf.frontend.run_context import Loss

_PURE = ("length", "range_in_axis", "global_train_step")
"""Primitives without inputs, of which a graph needs only one for each dim."""
_OPAQUE = ("body", "joint", "if_true", "if_false", "value", "init")
"""Options that, unless they are tensors, hold nothing that an entry has to wait for."""


class LayerGraph:
    """One layer dict in the making, in the current run context.

    `inputs` describes the data, and `read` gives one key of it, with its dims bound, when that is first used.
    For `is_stepwise`, see `Graph`.
    """

    is_eager = False

    def __init__(
        self,
        model: Module | None,
        inputs: Mapping[str, core.Template],
        read: Callable[[str], core.Tensor],
        *,
        is_stepwise: bool = False,
    ) -> None:
        self.owns_hypotheses = not is_stepwise
        self.assembly = Assembly()
        self.top = Place(None)
        self.failure: UserError | None = None  # see `needs_eager`
        self._keys_read: set[str] = set()
        self._places, self._target = [self.top], self.top
        self._inputs, self._read = inputs, read
        self._key_of = {dim: key for key in reversed(list(inputs)) for dim in inputs[key].dims if dim.size is None}
        self._paths = parameter_paths(model)
        self._numbers = itertools.count()
        self._sources: dict[Entry, list[Entry]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let rf calls add to this graph. Afterwards its tensors are of no more use."""
        try:
            with building(self), preferring_numpy(False):
                yield
            if self.failure:
                raise self.failure
        finally:
            self.top.close()

    def input(self, key: str, like: core.Template | None = None) -> Tensor:
        like = like or self._inputs[key]
        marks = {"sparse_dim": like.sparse_dim, "feature_dim": like.feature_dim}
        return Entry(f"data:{key}", self.top).like(Tensor(key, like.dims, like.dtype, **marks))

    def value(self, x: Tensor) -> core.Tensor:
        """What the builder made of `x`."""
        return self.assembly[self.entry(x).name]

    def apply(
        self, kind: str, sources: Sequence[Tensor], options: dict[str, Any], parts: Sequence[str]
    ) -> list[Tensor]:
        if kind in _PURE:
            with self.at(None):
                found = self._once((kind, *options.values()), lambda: self.add(kind, (), options))
            return [self.tensor(found)]
        entry = self.add(kind, sources, options)
        if kind == "assert":
            entry.place.effects.append(entry)
        return [self.tensor(entry), *(self.tensor(entry, part) for part in parts)]

    def add(self, kind: str, sources: Sequence[Tensor], options: Mapping[str, Any], name: str | None = None) -> Entry:
        """Add an entry, and build it. Tensors, also among the `options`, become names of layers."""
        inputs: list[Entry] = []
        dims: dict[Dim, None] = {}

        def written(value: Any) -> Any:
            if isinstance(value, Tensor | Entry):
                inputs.append(value if isinstance(value, Entry) else self.entry(value))
                return inputs[-1].name
            if isinstance(value, Dim):
                dims[value] = None
            if isinstance(value, dict):
                return {written(key): written(item) for key, item in value.items()}
            return type(value)(map(written, value)) if isinstance(value, list | tuple) else value

        layer = {"class": kind, "from": written(list(sources))}
        layer |= {k: v if k in _OPAQUE and not isinstance(v, Tensor) else written(v) for k, v in options.items()}
        given = {dim for x in sources for dim in x.dims}
        if waits := [entry for dim in dims if dim not in given for entry in self._definers(dim)]:
            layer["depends_on"] = list(dict.fromkeys(map(written, waits)))
        place = max([self._target, *(entry.place for entry in inputs)], key=lambda place: place.depth)
        place.captured.update({entry.name: entry for entry in inputs if entry.place is not place})
        entry = Entry(name or self.new_name(kind), place)
        new_dims = [dim for dim in dims if not self.knows(dim)]
        with place.entered(), policy_applied(place.run):
            self._build(entry, layer)
        place.layers[entry.name] = layer
        note_origin(layer)
        self._sources[entry] = inputs
        place.definers.update({dim: entry for dim in new_dims if place.run.is_bound(dim)})
        return entry

    def _build(self, entry: Entry, layer: dict[str, Any]) -> None:
        try:
            self.assembly.add(entry.name, layer, is_trial=entry.place is not self.top)
        except UserError as error:
            # The user wrote a call, not a layer. Without a place, the error gets the line of that call.
            error.message, error.where = f"{error.message} (in a {layer['class']!r} layer)", []
            raise

    def sources_of(self, entry: Entry) -> list[Entry]:
        return next((sources for each, sources in self._sources.items() if each.name == _layer_of(entry)), [])

    def readers_of(self, entry: Entry) -> list[Entry]:
        """Those that can still be used, which the ones in a finished loop or branch cannot."""
        readers = (each for each, sources in self._sources.items() if entry.name in map(_layer_of, sources))
        return [each for each in readers if each.place in self._places]

    def new_name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def tensor(self, entry: Entry, part: str = "") -> Tensor:
        entry = Entry(f"{entry.name}/{part}", entry.place) if part else entry
        value = self.assembly[entry.name]
        return Tensor.holding(entry, value.dims, value.dtype, entry.name)

    def tensor_of(self, raw: Entry) -> Tensor:
        return self.tensor(self.entry(Tensor.holding(raw, (), "float32", raw.name)))

    def entry(self, x: Tensor) -> Entry:
        """The layer that holds `x`. An array becomes a constant."""
        raw = x.raw_tensor
        if x.is_eager:
            key = (raw.tobytes(), x.dtype) if not x.dims else (id(raw), x.dims)
            return self._once(key, lambda: self._constant(x))
        if not isinstance(raw, Entry):
            raise UserError(f"{x} has no value.")
        if raw.place not in self._places:
            hint = "Return it from there, and keep no tensor in a module or a global variable."
            raise UserError(f"{x} belongs to another graph, or to a loop or branch that has ended.", hint)
        if raw.name.startswith("data:"):
            self._read_input(raw.name.removeprefix("data:"))
        return raw

    def _constant(self, x: Tensor) -> Entry:
        for dim in x.dims:
            if not self.knows(dim):
                self._import_lengths(dim)
        value = x.raw_tensor if x.dims else x.raw_tensor.item()
        with self.at(None):
            return self.add("constant", (), {"value": value, "shape": list(x.dims), "dtype": x.dtype})

    def _import_lengths(self, dim: Dim) -> None:
        sizes, width = arrays.sizes(dim), arrays.width(dim)
        saved = lengths.declared.pop(dim, None)
        try:
            with self.at(None):
                self.add("range_from_length", [sizes], {"out_spatial_dim": dim, "min_width": width})
        finally:
            lengths.declared.update({} if saved is None else {dim: saved})

    def _read_input(self, key: str) -> None:
        if key not in self._keys_read:
            self._keys_read.add(key)
            with self.top.entered():
                self.assembly.give_data(key, self._read(key))
            for dim in self._inputs[key].dims:
                self.top.definers.setdefault(dim, Entry(f"data:{key}", self.top))

    def _once(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        for place in self._places:
            if key in place.memo:
                return place.memo[key]
        entry = make()
        entry.place.memo[key] = entry
        return entry

    def knows(self, dim: Dim) -> bool:
        if dim.size is not None or dim in self._key_of or any(dim in place.definers for place in self._places):
            return True
        return lengths.is_declared(dim) or (dim.formula is not None and all(map(self.knows, lengths.operands(dim))))

    def _definers(self, dim: Dim) -> list[Entry]:
        """The entries that give `dim` its lengths. There are none if it has none yet."""
        if dim.size is not None or not self.knows(dim):
            return []
        for place in self._places:
            if dim in place.definers:
                return [place.definers[dim]]
        if dim in self._key_of:
            self._read_input(self._key_of[dim])
        elif lengths.is_declared(dim):
            self._import_lengths(dim)
        else:
            return [entry for operand in lengths.operands(dim) for entry in self._definers(operand)]
        return self._definers(dim)

    def length(self, dim: Dim, with_padding: bool) -> Tensor:
        return self.apply("length", (), {"axis": dim, "with_padding": with_padding}, ())[0]

    def value_of(self, parameter: Parameter) -> Entry:
        assigned = self.top.memo.get(("assigned", id(parameter)))
        return self._variable(parameter) if assigned is None else assigned

    def _variable(self, parameter: Parameter) -> Entry:
        path = path_of(parameter, self._paths)
        if parameter.dtype != "float32" and "int" not in parameter.dtype and parameter.dtype != "bool":
            message = (
                f"the parameter {path!r} is {parameter.dtype}, but only float32, integers and bools are implemented."
            )
            raise UserError(message)

        def make() -> Entry:
            options = {"shape": list(parameter.dims), "init": parameter.initial_spec(), "param_name": "param"}
            options |= {"name_scope": path.replace(".", "/"), "trainable": parameter.is_trained}
            options |= {} if parameter.dtype == "float32" else {"dtype": parameter.dtype}
            options |= {"non_critical_for_restore": True} if parameter.non_critical_for_restore else {}
            if parameter.weight_decay and current_settings().has_net_dict_rules:  # The other engines never read it.
                options["L2"] = parameter.weight_decay / 2
            with self.at(None):
                return self.add("variable", (), options, f"{path.replace('/', '.')}.param")

        return self._once(("variable", path), make)

    def assign(self, parameter: Parameter, value: Tensor) -> None:
        if self.place() is not None:
            raise needs_eager("a parameter is assigned to in a loop or branch.", "Return the value.")
        entry = self.add("variable_assign", (), {"var": self._variable(parameter), "value": rf.stop_gradient(value)})
        self.top.memo["assigned", id(parameter)] = entry
        self.top.effects.append(entry)

    def watch(self, x: Tensor) -> None:
        if x.is_eager:  # Equal scalars would share one constant, and so one gradient.
            x._raw = self._constant(x)

    def gradient(self, y: Tensor, x: Tensor) -> Tensor:
        return self.tensor(self.add("gradient", (), {"y": y, "x": x}))

    def cond(self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return control.branch(self, condition, if_true, if_false)

    def while_loop(self, condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any) -> Any:
        return control.while_loop(self, condition, body, initial)

    def beam_search(self, problem: SearchProblem) -> tuple[Tensor, Tensor, Dim]:
        return search.beam_search(self, problem)

    def transducer_search(self, problem: TransducerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor, Dim]:
        return transducer.transducer_search(self, problem)

    def place(self) -> Place | None:
        return None if self._target is self.top else self._target

    @contextmanager
    def at(self, place: Place | None) -> Iterator[None]:
        saved, self._target = self._target, place or self.top
        try:
            with self._target.run:
                yield
        finally:
            self._target = saved

    @contextmanager
    def body(self) -> Iterator[Place]:
        """Write the dict of a loop or branch. It is built in a scratch graph, only so that its dims are known."""
        outer = self._places[-1]
        with outer.entered(), scratch_graph(), outer.run.scope(), outer.run.at(Site(is_scratch=True)):
            place = Place(outer)
        self._places.append(place)
        try:
            with self.at(place):
                yield place
        finally:
            self._places.pop().close()

    def add_loss(self, name: str, loss: Loss) -> None:
        options = {key: getattr(loss, key) for key in ("count", "as_error", "use_normalized_loss")}
        self.finished(loss.total, name, loss="counted", loss_scale=loss.scale, loss_opts=options)

    def add_output(self, name: str, x: Tensor) -> None:
        self.finished(x, name, is_output_layer=True)

    def finished(self, x: Tensor, name: str, **options: Any) -> None:
        """Make `x` the result `name` of the dict, which then also needs all checks and assignments."""
        if name in self.top.layers or "/" in name or name.startswith(("#", "data:")):
            raise UserError(f"{name!r} cannot be the name of a loss or an output.", "Choose another, without '/'.")
        if x.sparse_dim is not self.value(x).sparse_dim and x.sparse_dim:
            x = self.tensor(self.add("reinterpret_data", [x], {"set_sparse_dim": x.sparse_dim}))
        elif self.value(x).sparse_dim and not x.sparse_dim:
            x = self.tensor(self.add("reinterpret_data", [x], {"set_sparse": False}))
        self.add("identity", [x], {"after": self.top.effects[:], **options}, name)


def _layer_of(entry: Entry) -> str:
    """The name of its layer, of which it may be a part."""
    return entry.name.partition("/")[0]


def parameter_paths(model: Module | None) -> dict[int, str]:
    """The attribute path of each parameter, by its id."""
    return {id(parameter): path for path, parameter in model.named_parameters()} if model is not None else {}


def path_of(parameter: Parameter, paths: Mapping[int, str]) -> str:
    if id(parameter) not in paths:
        raise UserError(f"{parameter} is no attribute of the model.", "Make all parameters in __init__.")
    return paths[id(parameter)]


def variable_name(path: str) -> str:
    """The name in the store, and in a checkpoint, of the parameter at an attribute path."""
    return f"{path.replace('.', '/')}/param"
