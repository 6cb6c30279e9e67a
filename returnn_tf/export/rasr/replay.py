"""The half of the self-check that runs in a fresh process: it makes RASR's calls. It needs only TensorFlow."""

from __future__ import annotations

import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

__all__ = ["replay"]

Arrays = dict[str, np.ndarray]

_STATE = "_RETURNN_state_vars"
_END_FLAG = "IO/end_flag:0"
_HYPOTHESES_AT_ONCE = 3


def replay(files: Mapping[str, Any], trials: Sequence[tuple[str, dict[str, Any]]]) -> list[Arrays]:
    """Load the graph, and call a function of this file with the arguments of each trial, all in one session.

    `files` has "meta", "checkpoint", "libraries" and perhaps "graph", a bare graph that takes the place of the meta's.
    """
    client = runpy.run_path(str(Path(__file__).with_name("client.py")))
    meta = client["read_proto"](files["meta"], tf.compat.v1.MetaGraphDef())
    if "graph" in files:
        meta.graph_def.CopyFrom(client["read_proto"](files["graph"], tf.compat.v1.GraphDef()))
    graph = client["CompiledGraph"](meta, files["checkpoint"], files["libraries"])
    return [globals()[function](graph, **arguments) for function, arguments in trials]


def at_once(graph: Any, feeds: Arrays, names: Sequence[str]) -> Arrays:
    """The tensors `names`, from the first state."""
    graph.run([graph.variables[name]["initializer"] for name in graph.collections.get(_STATE, [])])
    return graph.run({name: f"{name}:0" for name in names}, feeds)


def in_two_calls(graph: Any, feeds: Arrays, words: str, lengths: str, histories: Sequence[str], name: str) -> Arrays:
    """The tensor `name` of a language model that gets a third of each sequence, and then, in other rows, the rest.

    `words` and `lengths` are keys of `feeds`. `histories` are the placeholders for the lengths of the state.
    """
    sequences = [row[:length] for row, length in zip(feeds[words], feeds[lengths], strict=True)]
    cuts, states = feeds[lengths] // 3, graph.collections[_STATE]

    def call(pieces: list[np.ndarray], order: slice, known: np.ndarray) -> np.ndarray:
        own = {words: _padded(pieces), lengths: np.array(list(map(len, pieces))), **dict.fromkeys(histories, known)}
        fed = {key: x[order] if np.ndim(x) else x for key, x in (feeds | own).items()}
        return graph.run([f"{name}:0", graph.collections["update_ops"]], fed)[0][order]

    graph.run([graph.variables[each]["initializer"] for each in states])
    first = call([x[:cut] for x, cut in zip(sequences, cuts, strict=True)], slice(None), 0 * cuts)
    shapes = {each: graph.variables[each]["shape"].as_list() for each in states}
    graph.write({each: _left_padded(x, shapes[each], cuts)[::-1] for each, x in graph.read(states).items()})
    second = call([x[cut:] for x, cut in zip(sequences, cuts, strict=True)], slice(None, None, -1), cuts)
    parts = zip(first, second, cuts, feeds[lengths], strict=True)
    return {name: _padded([np.concatenate([a[:cut], b[: length - cut]]) for a, b, cut, length in parts])}


def _padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    width = max(map(len, arrays))
    return np.stack([np.pad(x, [(0, width - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays])


def _left_padded(state: np.ndarray, shape: list[int | None], lengths: np.ndarray) -> np.ndarray:
    """A state with a time axis as RASR would write it: each row's real frames last, and zeros before them."""
    if None not in shape[1:]:
        return state
    axis = shape.index(None, 1)
    rows = [row[:length][::-1] for row, length in zip(np.moveaxis(state, axis, 1), lengths, strict=True)]
    return np.moveaxis(_padded(rows)[:, ::-1], 1, axis)


def forced(graph: Any, feeds: Arrays, labels: np.ndarray) -> Arrays:
    """Encode, and step along the `labels` [choices, batch, beam, steps], with a few hypotheses in each call."""
    collections, (batch, beam, steps) = graph.collections, labels[0].shape
    graph.run(collections["encode_ops"], feeds)
    first = graph.read(collections[_STATE])
    found: Arrays = {}
    if _END_FLAG in first:
        found["end_flag"] = np.zeros([batch, beam, steps], bool)
    parts = [range(start, min(start + _HYPOTHESES_AT_ONCE, beam)) for start in range(0, beam, _HYPOTHESES_AT_ONCE)]
    states = {part: {name: np.repeat(x, len(part), 0) for name, x in first.items()} for part in parts}
    choices = list(
        zip(*(collections[key] for key in ("decode_ops", "decoder_input_vars", "decoder_output_vars")), strict=True)
    )
    for step in range(steps):
        for part in parts:
            graph.write(states[part] | {choices[-1][1]: labels[-1][:, part, step - 1].ravel()})
            graph.run(collections["update_ops"])
            if _END_FLAG in first:
                found["end_flag"][:, part, step] = graph.read([_END_FLAG])[_END_FLAG].reshape(batch, -1)
            for index, (op, labels_var, scores_var) in enumerate(choices):
                graph.run(op)
                scores = graph.read([scores_var])[scores_var].reshape(batch, len(part), -1)
                shape = [batch, beam, steps, scores.shape[-1]]
                found.setdefault(f"log_probs_{index}", np.zeros(shape))[:, part, step] = scores
                graph.write({labels_var: labels[index][:, part, step].ravel()})
            states[part] = graph.read(collections[_STATE])
    return found
