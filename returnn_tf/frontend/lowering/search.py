"""`rf.beam_search` as one layer, whose body is the step function alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import tree

import returnn_tf.frontend as rf
from returnn_tf.frontend.backend import SearchProblem
from returnn_tf.frontend.functions.shapes import laid_out
from returnn_tf.frontend.lowering.control import LoopBody
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.frontend.lowering.backend import LayerGraph


def beam_search(graph: LayerGraph, problem: SearchProblem) -> tuple[Tensor, Tensor, Dim]:
    log_probs_name = ""

    def step(old: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        nonlocal log_probs_name
        label, state = old
        log_probs, new_state = problem.step(label, state)
        log_probs_name = loop.name_of(log_probs)
        return label, _with_own_lengths(new_state, label)

    initial, spatial_dim = (problem.first_label, problem.state), Dim(None, name="hypothesis")
    loop = LoopBody(graph, step, initial)
    for dim in problem.growing_dims:
        loop.slots.make_dynamic(dim)
    if not graph.owns_hypotheses:
        loop.slots.make_dynamic(problem.first_label.dims[-1])
    options, slots = loop.traced(), loop.slots.of_leaf
    paths = {
        slots[index].name: "/".join(map(str, ["state", *path[1:]]))
        for index, (path, leaf) in enumerate(tree.flatten_with_path(initial))
        if index and index in slots and not isinstance(leaf, Dim)
    }
    entry = loop.add(
        "beam_search",
        label=slots[0].name,
        log_probs=log_probs_name,
        vocab_dim=problem.vocab_dim,
        eos_label=problem.eos_label,
        max_seq_len=problem.max_seq_len,
        length_normalization_exponent=problem.length_normalization_exponent,
        state_paths=paths,
        out_spatial_dim=spatial_dim,
        **options,
    )
    return rf.set_sparse_dim(graph.tensor(entry), problem.vocab_dim), graph.tensor(entry, "scores"), spatial_dim


def _with_own_lengths(state: Any, label: Tensor) -> Any:
    """A dim whose lengths differ between hypotheses becomes a new one, so that they are reordered with the state."""
    beam_dim = label.dims[-1]
    dynamic = (leaf for leaf in tree.flatten(state) if isinstance(leaf, Dim) and leaf.size is None)
    if not any(beam_dim in dim.get_size_tensor().dims for dim in dynamic):
        return state
    itself = rf.set_sparse_dim(laid_out(rf.range_over_dim(beam_dim), label.dims), beam_dim)
    return rf.nested.gather_nested(state, indices=itself)
