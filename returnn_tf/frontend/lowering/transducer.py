"""`rf.transducer_search` as one layer, whose bodies are the prediction network and the joint network."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import returnn_tf.frontend as rf
from returnn_tf.frontend.backend import TransducerProblem
from returnn_tf.frontend.lowering.control import FunctionBody, LoopBody
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.frontend.lowering.backend import LayerGraph


def transducer_search(graph: LayerGraph, problem: TransducerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor, Dim]:
    def step(old: tuple[Tensor, Tensor, Any]) -> tuple[Tensor, Tensor, Any]:
        label, has_label, state = old
        return label, has_label, problem.predict(label, has_label, state)

    encoder, first = problem.encoder, problem.state
    label = rf.zeros(problem.dims, dtype="int32", sparse_dim=problem.class_dim)
    loop = LoopBody(graph, step, (label, rf.zeros(problem.dims, dtype="bool"), first))
    options = loop.traced()
    joint = FunctionBody(graph, problem.joint, [problem.frame, first.prediction])
    kept = ["label", "has_label", "prediction", *([] if first.lm_log_probs is None else ["lm_log_probs"])]
    names = {name: loop.slots.of_leaf[index].name for index, name in enumerate(kept)}
    names |= {"frame": joint.arguments[0], "joint_input": joint.arguments[1], "logits": joint.result}
    rules = dataclasses.asdict(problem.rules)
    del rules["num_classes"], rules["beam_size"]
    spatial_dim = Dim(None, name="hypothesis")
    entry = loop.add(
        "transducer_beam_search",
        sources=[encoder],
        other_bodies=[joint.place],
        axis=problem.spatial_dim,
        joint=joint.place.layers,
        names=names,
        class_dim=problem.class_dim,
        label_dim=problem.label_dim,
        rules=rules,
        out_spatial_dim=spatial_dim,
        **options,
    )
    labels, scores, frames, log_probs = (graph.tensor(entry, part) for part in ("", "scores", "frames", "log_probs"))
    return labels, scores, frames, log_probs, spatial_dim
