#!/usr/bin/env python3
"""Beam search over a graph from `compile_tf_graph.py --rec_step_by_step`. This file needs only TensorFlow."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.framework.variable_pb2 import VariableDef

__all__ = ["CompiledGraph", "Hypothesis", "Search", "main", "read_proto"]

Arrays = dict[str, np.ndarray]
Variables = Mapping[str, Mapping[str, Any]]
"""For each variable, the names of its "initial_value", its "initializer" and its "snapshot"."""

_IMPOSSIBLE = -5e29


def read_proto(path: str, proto: Any) -> Any:
    """Fill `proto` from a file, which is text if its name ends in "txt"."""
    if path.lower().endswith("txt"):
        return text_format.Parse(Path(path).read_text("utf-8-sig"), proto)
    proto.ParseFromString(Path(path).read_bytes())
    return proto


class CompiledGraph:
    """A session, set up as RASR does it: load the libraries, initialise all variables, restore the checkpoint."""

    def __init__(
        self, meta: Any, checkpoint: str, libraries: Sequence[str], variables: Variables | None = None
    ) -> None:
        """`variables` names them for `write` and `read`. By default they have their names in the graph."""
        for library in libraries:
            tf.load_op_library(library)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(meta.graph_def, name="")
        self.run = tf.compat.v1.Session(graph=graph).run
        self.collections = {key: list(each.node_list.value) for key, each in meta.collection_def.items()}
        protos = map(VariableDef.FromString, meta.collection_def["variables"].bytes_list.value)
        own = {
            proto.variable_name: {
                "initial_value": proto.initial_value_name,
                "initializer": proto.initializer_name,
                "snapshot": proto.snapshot_name,
                "shape": graph.get_tensor_by_name(proto.snapshot_name).shape,
            }
            for proto in protos
        }
        self.variables = variables or own
        self.run([each["initializer"] for each in own.values()])
        self.run(meta.saver_def.restore_op_name, {meta.saver_def.filename_tensor_name: checkpoint})

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        feeds = {self.variables[name]["initial_value"]: value for name, value in values.items()}
        self.run([self.variables[name]["initializer"] for name in values], feeds)

    def read(self, names: Sequence[str]) -> Arrays:
        return self.run({name: self.variables[name]["snapshot"] for name in names})


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """`steps` has the labels of each step's choices, and `score` their summed scores. `state` is one row of each."""

    state: Arrays
    steps: tuple[tuple[int, ...], ...] = ()
    score: float = 0.0
    ended: bool = False


class Search:
    """The model's own beam search, from nothing but the `description` in the JSON file."""

    def __init__(self, graph: CompiledGraph, description: Mapping[str, Any], max_batch_size: int = 64) -> None:
        self._graph, self._description, self._max_batch_size = graph, description, max_batch_size
        self._choices = [description["stochastic_vars"][name] for name in description["stochastic_var_order"]]
        self._rules = description["search"]

    def __call__(
        self, inputs: Arrays, beam_size: int | None = None, max_steps: int | None = None
    ) -> list[tuple[float, list[Any]]]:
        """The n-best list of one sequence. With several choices, each step gives a list of labels."""
        limit = self._encode(inputs, max_steps)
        beam = [Hypothesis(self._graph.read(self._description["hypothesis_vars"]))]
        count = 0
        while count < limit and not all(each.ended for each in beam):
            beam = [each if each.ended else dataclasses.replace(each, steps=(*each.steps, ())) for each in beam]
            for choice in self._choices:
                beam = self._choose(beam, choice, beam_size or choice["beam_size"])
            beam, count = self._accept(beam), count + 1
        return self._results(beam, count)

    def _encode(self, inputs: Arrays, max_steps: int | None) -> int:
        feeds: dict[str, Any] = {}
        for key, given in self._description["inputs"].items():
            x, shape = inputs[key], given["shape"][1:]
            if x.ndim != len(shape) or any(size not in (None, own) for size, own in zip(shape, x.shape, strict=True)):
                raise ValueError(f"the input {key!r} has the shape {list(x.shape)}, but the graph takes {shape}.")
            if not np.can_cast(x.dtype, given["dtype"], "same_kind"):
                raise ValueError(f"the input {key!r} is {x.dtype}, but the graph takes {given['dtype']}.")
            lengths = ([own] for size, own in zip(shape, x.shape, strict=True) if size is None)
            feeds |= {given["tensor"]: x[None], **dict(zip(given["lengths"], lengths, strict=True))}
        self._graph.run(self._description["init_op"], feeds)
        if max_steps is not None:
            return max_steps
        if not (name := self._rules["max_steps_var"]):
            raise ValueError("the model does not limit the number of steps. Give --max_steps.")
        return int(self._graph.read([name])[name][0])

    def _run(self, op: str, hypotheses: list[Hypothesis], choices: list[Any], also: Sequence[str] = ()) -> list[Arrays]:
        """Run `op` with the newest step's labels for `choices`. Gives each hypothesis's row of the state and `also`."""
        names, rows = self._description["hypothesis_vars"], []
        for start in range(0, len(hypotheses), self._max_batch_size):
            part = hypotheses[start : start + self._max_batch_size]
            values = {name: np.concatenate([each.state[name] for each in part]) for name in names}
            for index, choice in enumerate(choices):
                values[choice["choice_state_var"]] = np.array([each.steps[-1][index] for each in part], np.int32)
            self._graph.write(values)
            self._graph.run(op)
            values = self._graph.read([*names, *also])
            rows += [{name: x[row : row + 1] for name, x in values.items()} for row in range(len(part))]
        return rows

    def _choose(self, beam: list[Hypothesis], choice: Mapping[str, Any], size: int) -> list[Hypothesis]:
        active, candidates = [each for each in beam if not each.ended], [each for each in beam if each.ended]
        earlier, scores_var = self._choices[: self._choices.index(choice)], choice["scores_state_var"]
        for parent, state in zip(active, self._run(choice["decode_op"], active, earlier, [scores_var]), strict=True):
            scores = choice["scale"] * state.pop(scores_var)[0]
            for label in np.argsort(-scores, kind="stable")[:size].tolist():
                steps = (*parent.steps[:-1], (*parent.steps[-1], label))
                candidates.append(Hypothesis(state, steps, parent.score + float(scores[label])))
        return sorted((each for each in candidates if each.score > _IMPOSSIBLE), key=self._rank, reverse=True)[:size]

    def _accept(self, beam: list[Hypothesis]) -> list[Hypothesis]:
        active, end = [each for each in beam if not each.ended], self._rules["end_flag_var"]
        states = self._run(self._description["update_op"], active, self._choices)
        return [each for each in beam if each.ended] + [
            dataclasses.replace(each, state=state, ended=bool(end and state[end][0]))
            for each, state in zip(active, states, strict=True)
        ]

    def _rank(self, hypothesis: Hypothesis) -> float:
        return hypothesis.score / max(len(hypothesis.steps), 1) ** self._rules["length_exponent"]

    def _results(self, beam: list[Hypothesis], count: int) -> list[tuple[float, list[Any]]]:
        rules, factor = self._rules, 1.0
        kept = [each.steps[: each.state[rules["length_var"]][0] if rules["length_var"] else None] for each in beam]
        if rules["by_longest"] and beam:
            factor = count ** rules["length_exponent"] / max(max(map(len, kept)) + (not rules["include_eos"]), 1)
        labels = [[step[0] if len(step) == 1 else list(step) for step in steps] for steps in kept]
        scores = [factor * self._rank(each) for each in beam]
        return sorted(zip(scores, labels, strict=True), key=lambda pair: -pair[0])


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--graph", required=True, help="the .meta or .metatxt file")
    parser.add_argument("--checkpoint", required=True, help="its prefix, such as checkpoints/model.016")
    parser.add_argument("--json", required=True, help="the file of --rec_step_by_step_output_file")
    inputs = "an .npz file with an array for each sequence, or an .npy file; one for each input, in sorted order"
    parser.add_argument("--input", required=True, nargs="+", help=inputs)
    parser.add_argument("--beam_size", type=_positive, help="default: the model's")
    parser.add_argument("--max_steps", type=_positive, help="default: the model's")
    parser.add_argument("--max_batch_size", type=_positive, default=64, help="hypotheses in one call")
    parser.add_argument("--plain", action="store_true", help="do without options that only the model's search follows")
    parser.add_argument("--libraries", nargs="*", help="op libraries (default: those that the JSON file lists)")
    try:
        _search_files(parser.parse_args(words))
    except (OSError, ValueError, tf.errors.OpError) as error:
        print(f"error: {str(getattr(error, 'message', error)).strip().splitlines()[0]}", file=sys.stderr)
        return 2
    return 0


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _search_files(arguments: argparse.Namespace) -> None:
    """Print a line of JSON for each sequence."""
    description = _read(arguments.json, "the JSON file of a step-by-step graph", _read_description)
    keys = sorted(description["inputs"])
    files = [_read(path, "an .npz or .npy file of numbers", _read_arrays) for path in arguments.input]
    if len(files) != len(keys) or any(file.keys() != files[0].keys() for file in files):
        raise ValueError(f"--input needs a file for each of {keys}, all with the same sequences.")
    if (lost := description["search"]["not_expressed"]) and not arguments.plain:
        raise ValueError(f"the model's search has {', '.join(lost)}, and this one has not. --plain searches without.")
    meta = _read(arguments.graph, "a meta graph", _read_meta)
    if not os.path.exists(f"{arguments.checkpoint}.index"):
        raise ValueError(f"there is no checkpoint {arguments.checkpoint!r}: the file with '.index' added is missing.")
    libraries = description["required_libraries"] if arguments.libraries is None else arguments.libraries
    graph = CompiledGraph(meta, arguments.checkpoint, libraries, description["state_vars"])
    search = Search(graph, description, arguments.max_batch_size)
    for tag in files[0]:
        inputs = {key: file[tag] for key, file in zip(keys, files, strict=True)}
        n_best = search(inputs, arguments.beam_size, arguments.max_steps)
        print(json.dumps({"tag": tag, "n_best": [{"score": score, "labels": labels} for score, labels in n_best]}))


def _read(path: str, kind: str, reader: Any) -> Any:
    try:
        return reader(path)
    except (ValueError, EOFError, zipfile.BadZipFile, message.DecodeError, text_format.ParseError) as error:
        raise ValueError(f"{path!r} is not {kind}: {error}") from error


def _read_description(path: str) -> dict[str, Any]:
    description = json.loads(Path(path).read_bytes())
    if not isinstance(description, dict) or "hypothesis_vars" not in description:
        raise ValueError("it lacks 'hypothesis_vars'.")
    return description


def _read_meta(path: str) -> Any:
    meta = read_proto(path, tf.compat.v1.MetaGraphDef())
    if not meta.HasField("saver_def"):
        raise ValueError("it has no saver.")
    return meta


def _read_arrays(path: str) -> Arrays:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"": loaded}
    with loaded:
        return dict(loaded)


if __name__ == "__main__":
    sys.exit(main())
