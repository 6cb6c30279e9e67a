"""The layer context: all that a layer function can ask of the network around it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from returnn_tf.base import Config, Settings
from returnn_tf.base.errors import UserError
from returnn_tf.network.graph import Node, Ref
from returnn_tf.network.initializers import InitSpec, parse_initializer
from returnn_tf.network.options import parse_loss
from returnn_tf.network.regularizers import with_param_noise
from returnn_tf.network.sharing import Declaration, find_variable
from returnn_tf.network.state import Initial, Step
from returnn_tf.nn.fused_step import FusedStep
from returnn_tf.nn.kernels import may_fuse_search
from returnn_tf.tensor import Dim, DimKind, RunContext, Template, Tensor, current_run, ops

if TYPE_CHECKING:
    from returnn_tf.network.builder import Builder


class LayerContext:
    """The first argument of a layer or loss function.

    In a loop, a layer is built either for one `step`, or for all steps at once, which then lie along `step_dim`.
    """

    def __init__(self, builder: Builder, node: Node) -> None:
        self.builder = builder
        self.node = node
        self.run: RunContext = current_run()
        self.common = node.common
        self.step = builder.step
        self.step_dim = builder.step_dim
        inputs = (builder.values.get(ref) for ref in (*node.needs, *node.imports))
        self.beam_dim = builder.beams.newest(x.beam_dim for x in inputs if x)
        self._draws = itertools.count()

    def get(self, ref: Ref) -> Tensor:
        """One of the layer's inputs, in the newest beam among them."""
        return self.builder.beams.follow(self.builder.get(ref), self.beam_dim)

    @property
    def settings(self) -> Settings:
        """The keys of the config. In a run without one, their defaults."""
        return (self.run.config or Config()).settings

    @property
    def fused_step(self) -> FusedStep | None:
        """In a step of a search on native ops: where the layer may defer its work to."""
        return self.builder.fusion.step if self.builder.fusion and may_fuse_search() else None

    def layer(self, name: str) -> Tensor:
        """The output of a layer that the `Plan` mentions."""
        return self.get(self.node.mentions[name])

    def provide(self, part: str, value: Tensor) -> None:
        """Make `value` available as "<layer>/<part>"."""
        self.builder.values[Ref(self.node, part)] = value

    def pass_on_output_loss(self, index: int = 0) -> None:
        """Provide the part "output_loss" of a source, such as a `fast_bw` layer, as this layer's too."""
        if not -len(self.node.sources) <= index < len(self.node.sources):
            raise UserError(f"there is no source {index} to take the output loss from.")
        if value := self.builder.values.get(Ref(self.node.sources[index].node, "output_loss")):
            self.provide("output_loss", value)

    def targets(self) -> list[Tensor]:
        """The values of the targets, for a layer whose `Plan` reads them."""
        refs = [target for target in self.node.targets if isinstance(target, Ref)]
        if not refs:
            raise UserError("the option 'target' is missing.")
        return [self.get(ref) for ref in refs]

    def new_dim(self, name: str, size: int | None = None, kind: DimKind | None = None) -> Dim:
        """A dim that belongs to this layer: the same one in every trace."""
        return Dim.generated(f"{self.node.path}:{name}", size, kind)

    def name_axis(self, dim: Dim, pattern: str) -> None:
        """Let "stag:" find `dim` by the name that RETURNN gives it here: `pattern`, with the layer's name for "{}".

        A derived dim cannot carry that name itself, since all layers with the same formula share it.
        """
        if not self.run.exact_dims and (dim.formula or dim.is_generated):
            names = self.run.axis_names.setdefault(dim, [])
            names += {pattern.format(self.node.name)} - {*names}

    def out_dim(self, default: Dim | None = None) -> Dim:
        """The output's feature dim, from `out_dim`, `n_out`, `out_type` or the target, or else `default`."""
        if self.common.out_dim:
            return self.common.out_dim
        if self.common.size:
            return self.new_dim("feature", self.common.size)
        if default:
            return default
        if not self.node.targets:
            raise UserError("the size of the output is unknown.", "Set 'n_out', or a 'target' to take it from.")
        target = self.node.targets[0]
        template = self.builder.get(target) if isinstance(target, Ref) else target
        dim = template.sparse_dim or template.require_feature_dim()
        if self.common.loss:
            spec, _, options = parse_loss(self.common.loss, self.common.loss_opts)
            dim += spec.extra_labels(options)
        return self.new_dim("feature", dim.size) if dim.is_generated else dim

    def variable(self, name: str, shape: Sequence[Dim | int], init: InitSpec, trainable: bool = True) -> tf.Variable:
        """The variable `name` in this layer's scope of the checkpoint. Use `param` unless you assign to it."""
        return find_variable(self, self._declared(name, shape, init, trainable))[1]

    def param(self, name: str, shape: Sequence[Dim | int], init: InitSpec = "glorot_uniform") -> tf.Tensor:
        """The value of the trainable parameter `name`."""
        stored_as, variable = find_variable(self, self._declared(name, shape, init, trainable=True))
        if self.builder.is_scratch or not stored_as:
            return variable
        value = self.run.read(stored_as, variable)
        return with_param_noise(self, name, value) if self.run.train else value

    def assign(self, variable: tf.Variable, value: tf.Tensor) -> None:
        """Give a variable that is not trained a new value: after this training step or, inside a loop, at once."""
        if not isinstance(variable, tf.Variable):
            self.run.keep(variable, value)
        elif self.builder.is_in_loop:
            variable.assign(value)
        else:
            self.run.updates.append((variable, value))

    def random_seed(self) -> tf.Tensor:
        """A new seed for `tf.random.stateless_*`. It differs between layers, calls, steps and iterations of loops."""
        return self.run.random_seed(f"{self.node.path} {next(self._draws)}")

    def require_step(self) -> Step:
        if not self.step:
            raise UserError("the input has no time axis, and the layer is not in a loop.")
        return self.step

    def step_index(self) -> Tensor:
        """The number of earlier steps: a scalar or, under a mask, one for each hypothesis."""
        index = self.require_step().index
        self.beam_dim = self.builder.beams.newest([self.beam_dim, index.beam_dim])
        return self.builder.beams.follow(index, self.beam_dim)

    def state(self, name: str, template: Template, initial: Initial = None, param_name: str = "") -> Tensor:
        """The value that `set_state` was given one step ago; see `initial_value`. An unbound dim starts empty."""
        step, key = self.require_step(), self._state_key(name)
        step.initial[key] = lambda builder, like: LayerContext(builder, self.node).initial_value(
            initial, like, param_name or f"initial_{name}"
        )
        if key not in step.old:
            return ops.full(template, 0)
        old = step.old[key]
        self.beam_dim = self.builder.beams.newest([self.beam_dim, old.beam_dim])
        return ops.adapt(self.builder.beams.follow(old, self.beam_dim), template)

    def set_state(self, name: str, value: Tensor) -> None:
        self.require_step().new[self._state_key(name)] = value

    def initial_value(self, initial: Initial, template: Template, param_name: str) -> Tensor:
        """A tensor like `template` that holds `initial`. If that is "var", it is learned as `param_name`."""
        if isinstance(initial, Ref):
            if initial not in self.builder.values:
                raise UserError(f"the initial value {initial!r} is not known before the loop.", "Take one by 'base:'.")
            value = self.builder.values.get(Ref(initial.node, "last_state:*")) or self.builder.get(initial)
            value = self.builder.beams.follow(value, template.beam_dim)
        elif callable(initial):
            value = initial(template)
        elif initial == "var":
            size = math.prod(dim.size or 0 for dim in template.own_dims)
            value = Tensor(ops.unflatten(self.param(param_name, [size], 0), template.own_dims), template.own_dims)
        elif isinstance(initial, str) and initial not in ("zeros", "ones"):
            raise UserError(f"the initial value {initial!r} is not implemented here.")
        else:
            return ops.full(template, float(initial == "ones") if isinstance(initial, str) else initial or 0)
        value = ops.adapt(value.cast(template.dtype), template)
        if not set(value.dims) <= set(template.dims):
            raise UserError(f"the initial value is {value}, but {template} is needed.")
        return Tensor.of(template, ops.expand_to(value, template.dims).raw)

    def sequence_dim(self, x: Template, axis: ops.AxisSpec = "T") -> Dim | None:
        """The dim that a layer with state runs along, or None if it is to take one step of the enclosing loop."""
        is_loop_axis = axis is single_step_dim or (axis in ("T", "t") and not x.time_dim)
        is_loop_axis |= isinstance(axis, Dim) and axis is self.builder.loop_dim and axis not in x.dims
        if is_loop_axis and (self.step or self.step_dim):
            return self.step_dim
        return ops.find_dim(x, axis)

    def _state_key(self, name: str) -> str:
        return f"{self.node.path}#{name}"

    def _declared(self, name: str, shape: Sequence[Dim | int], init: InitSpec, trainable: bool) -> Declaration:
        sizes = [size.size if isinstance(size, Dim) else size for size in shape]
        known = [size for size in sizes if size is not None]
        if len(known) < len(sizes):
            raise UserError(f"the parameter {name!r} would have the shape {list(shape)}, which is not fixed.")
        trainable = trainable and all(node.common.trainable for node in self.node.lineage())
        full_name = f"{self.node.param_scope}/{name}".lstrip("/")
        return Declaration(self.node, full_name, known, parse_initializer(init), trainable)


single_step_dim = Dim(1, name="single-step", kind=DimKind.SPATIAL)
"""As the `axis` of a layer with state: the steps of the enclosing loop."""
