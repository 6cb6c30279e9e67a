"""A transducer's networks as two closed bodies, which is how rf writes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from returnn_tf.layers.control.regions import LoopState, with_dims
from returnn_tf.layers.search.beam_search import laid_out, reordered, site_of_step
from returnn_tf.layers.search.independence import region_is_independent
from returnn_tf.network import LayerContext
from returnn_tf.network.graph import Region
from returnn_tf.network.stepper import State
from returnn_tf.tensor import Dim, Tensor, ops

__all__ = ["RegionNetworks"]


@dataclasses.dataclass(frozen=True)
class RegionNetworks:
    """The `Networks` of the layer `transducer_beam_search`, whose options these are."""

    ctx: LayerContext
    frame_dims: list[Dim]
    initial: Mapping[str, Tensor]
    inputs: Mapping[str, Tensor]
    body: Region
    state: LoopState
    lengths: Mapping[Dim, tuple[str, str]] | None
    joint: Region
    names: Mapping[str, str]
    class_dim: Dim
    label_dim: Dim

    @property
    def dims(self) -> list[Dim]:
        """The sequences and the beam."""
        return list(self.initial[self.names["label"]].dims)

    @property
    def state_shapes(self) -> dict[str, tf.TensorShape]:
        return {name: tf.TensorShape([dim.size for dim in dims]) for name, (dims, _) in self._kept.items()}

    @property
    def _kept(self) -> LoopState:
        given = self.names["label"], self.names["has_label"]
        return {name: entry for name, entry in self.state.items() if name not in given}

    def first_state(self) -> State:
        return {name: self.initial[name].raw for name in self._kept}

    def logits(self, state: State, frame: tf.Tensor, wanted: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        names, run = self.names, self.ctx.run
        with run.scope(step), run.at(site_of_step(self.ctx, step, self.dims[1])):
            given = {
                names["frame"]: Tensor(frame, self.frame_dims),
                names["joint_input"]: self._value(state, names["prediction"]),
            }
            logits = self._built(self.joint, given, wanted)[names["logits"]]
            return ops.expand_to(logits, [*self.dims, self.class_dim]).raw

    def lm_log_probs(self, state: State) -> tf.Tensor | None:
        return state[self.names["lm_log_probs"]] if "lm_log_probs" in self.names else None

    def next_state(
        self, state: State, sources: tf.Tensor | None, labels: tf.Tensor, has_label: tf.Tensor, step: tf.Tensor
    ) -> State:
        run, beam_dim = self.ctx.run, self.dims[1]
        with run.scope(step), run.at(site_of_step(self.ctx, step, beam_dim)):
            if sources is not None:
                order = Tensor(sources, self.dims, sparse_dim=beam_dim)
                state = {name: reordered(self._value(state, name), beam_dim, order) for name in state}
            raws = state | {self.names["label"]: labels, self.names["has_label"]: has_label}
            layers = self._built(self.body, with_dims(raws, self.state, self.lengths), has_label)
            return {name: laid_out(layers[following], dims).raw for name, (dims, following) in self._kept.items()}

    def _value(self, state: State, name: str) -> Tensor:
        return Tensor(state[name], self.state[name][0])

    def _built(self, region: Region, given: Mapping[str, Tensor], wanted: tf.Tensor) -> dict[str, Tensor]:
        active = Tensor(wanted, self.dims) if region_is_independent(region.order, self.dims) else None
        return self.ctx.builder.build_region(region, {**self.inputs, **given}, is_loop=True, active=active)
