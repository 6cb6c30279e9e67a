"""A transducer's networks as the unit of a layer, which is how a layer dict writes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.stepping import find_shapes, placeholder, take_step
from returnn_tf.layers.search.beam_search import reordered
from returnn_tf.layers.search.score_fusion import normalized
from returnn_tf.network import LayerContext
from returnn_tf.network.beams import Beam
from returnn_tf.network.builder import Builder
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.network.state import Step
from returnn_tf.network.stepper import State
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, ops

__all__ = ["UnitNetworks", "logits_of_joint", "unit_of"]

_COUNT, _LM = "count", "lm_log_probs"


def unit_of(options: Mapping[str, Any], source: str, search: bool) -> dict[str, Any]:
    """The layers of one label position. A search gives "encoder", "has_label" and the unit's input their values."""

    def on_labels(layers: Mapping[str, Any]) -> dict[str, Any]:
        if not search:
            return {"class": "subnetwork", "from": "data:source", "subnetwork": layers}
        unit = {"class": "subnetwork", "from": "data", "subnetwork": layers}
        return {"class": "masked_computation", "from": "data:source", "mask": "has_label", "unit": unit}

    has_lm = search and options.get("lm")
    return {
        "encoder": {"class": "copy", "from": f"base:{source}"},
        "has_label": {"class": "constant", "value": True},
        "prediction": on_labels(options["prediction"]),
        **({"lm": on_labels(options["lm"])} if has_lm else {}),
        "joint": {"class": "subnetwork", "from": ["encoder", "prediction"], "subnetwork": options["joint"]},
        "output": {"class": "copy", "from": "joint", "extra_deps": ["prediction", *(["lm"] if has_lm else [])]},
    }


def logits_of_joint(x: Tensor, class_dim: Dim) -> Tensor:
    """The joint network's output over `class_dim`. A softmax at its end is taken back."""
    x = ops.logits_of(x) or x
    if not x.feature_dim or x.feature_dim.size != class_dim.size:
        hint = "Set 'n_out' of its layer 'output'. Unless there is a 'blank_index', the blank is one more class."
        raise UserError(f"'joint' must give logits for {class_dim.size} classes, but gives {x}.", hint)
    return x.renamed({x.feature_dim: class_dim})


class UnitNetworks:
    """The `Networks` of the layer `transducer`. Their state is that of the unit's layers, and their last outputs."""

    def __init__(
        self, ctx: LayerContext, features: Dim, class_dim: Dim, label_dim: Dim, blank: int, beam_size: int
    ) -> None:
        self.ctx, self.label_dim, self._class_dim, self._blank = ctx, label_dim, class_dim, blank
        self.dims = [batch_dim, ctx.new_dim("beam", beam_size, DimKind.BEAM)]
        self.frame_dims = [batch_dim, features]
        ctx.builder.beams[self.dims[1]] = Beam(ops.full(Template(self.dims, "float32"), 0))
        self._named = {node.name: node for node in ctx.node.body if node.parent is ctx.node}
        self._on_labels = [self._named[name] for name in ("prediction", "lm") if name in self._named]
        self._joint = [node for node in ctx.node.body if self._named["joint"] in node.lineage()]
        # What the joint network reads of the prediction network, by the names of its state.
        self._read = {repr(ref): ref for node in self._joint for ref in node.needs if self._is_on_labels(ref.node)}
        self._shapes = find_shapes(self._scratch_step, self._on_labels)
        traced = self._shapes.builder
        self._templates: dict[str, Template] = {key: traced.get(ref) for key, ref in self._read.items()}
        self._templates |= self._shapes.carried
        self.lm_dim = traced.get(Ref(self._named["lm"])).require_feature_dim() if "lm" in self._named else None
        if self.lm_dim:
            self._templates[_LM] = Template([*self.dims, self.lm_dim], "float32")

    @property
    def state_shapes(self) -> dict[str, tf.TensorShape]:
        return {key: tf.TensorShape(like.shape) for key, like in self._templates.items()} | {_COUNT: tf.TensorShape([])}

    def first_state(self) -> State:
        initial = self._shapes.step.initial
        old = {key: initial[key](self.ctx.builder, like) for key, like in self._shapes.carried.items()}
        blanks = ops.full(Template(self.dims, "int32"), self._blank).raw
        return self._after(old, tf.constant(0), blanks, tf.ones_like(blanks, tf.bool))

    def next_state(
        self, state: State, sources: tf.Tensor | None, labels: tf.Tensor, has_label: tf.Tensor, step: tf.Tensor
    ) -> State:
        old, beam_dim = {key: self._value(state, key) for key in self._shapes.carried}, self.dims[1]
        with self.ctx.run.scope(step):
            if sources is not None:
                order = Tensor(sources, self.dims, sparse_dim=beam_dim)
                old = {key: x.with_raw(reordered(x, beam_dim, order)) for key, x in old.items()}
            return self._after(old, state[_COUNT], labels, has_label)

    def logits(self, state: State, frame: tf.Tensor, wanted: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        builder = self.ctx.builder.child(step=Step(step, Tensor(step), beam_dim=self.dims[1]))
        builder.values.update({ref: self._value(state, key) for key, ref in self._read.items()})
        builder.values[Ref(self._named["encoder"])] = Tensor(frame, self.frame_dims, feature_dim=self.frame_dims[1])
        with self.ctx.run.scope(step):
            for node in self._joint:
                builder.build(node)
                if node.origin or (builder.step and builder.step.new):
                    raise UserError("a joint network cannot keep state.", "Move it to 'prediction'.", node.where)
            logits = logits_of_joint(builder.get(Ref(self._named["joint"])), self._class_dim)
            return ops.expand_to(logits, [*self.dims, self._class_dim]).raw

    def lm_log_probs(self, state: State) -> tf.Tensor | None:
        return state.get(_LM)

    def _is_on_labels(self, node: Node) -> bool:
        return any(each in self._on_labels for each in node.lineage())

    def _value(self, state: State, key: str) -> Tensor:
        return Tensor.of(self._templates[key], state[key])

    def _scratch_step(self) -> Builder:
        count, labels, has_label = (
            placeholder(Template(dims, dtype)).raw
            for dims, dtype in [([], "int32"), (self.dims, "int32"), (self.dims, "bool")]
        )
        return self._step(self.ctx.builder.child(scratch=True), count, labels, has_label)

    def _step(self, parent: Builder, count: tf.Tensor, labels: tf.Tensor, has_label: tf.Tensor) -> Builder:
        builder = parent.child(step=Step(count, Tensor(count), beam_dim=self.dims[1]))
        [source] = [node for node in self.ctx.node.body if node.role is Role.SOURCE]
        builder.values[Ref(source)] = Tensor(labels, self.dims, sparse_dim=self._class_dim)
        builder.values[Ref(self._named["has_label"])] = Tensor(has_label, self.dims)
        return builder

    def _after(self, old: dict[str, Tensor], count: tf.Tensor, labels: tf.Tensor, has_label: tf.Tensor) -> State:
        builder = self._step(self.ctx.builder, count, labels, has_label)
        assert builder.step
        builder.step.old = old
        with self.ctx.run.scope(count):
            take_step(builder, self._on_labels)
            new = builder.step.new | {key: builder.get(ref) for key, ref in self._read.items()}
            if "lm" in self._named:
                new[_LM] = normalized(builder.get(Ref(self._named["lm"])))
            fitted = {key: ops.expand_to(ops.adapt(new[key], like), like.dims) for key, like in self._templates.items()}
        return {key: x.raw for key, x in fitted.items()} | {_COUNT: count + 1}
