"""Use ONNX files as their users and RASR do. This file runs in a fresh process, and imports nothing of ours."""

from __future__ import annotations

import functools
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

__all__ = ["Folder", "Session", "replay"]

Arrays = dict[str, np.ndarray]


class Session:
    """One ONNX file, as a function from arrays by name to arrays by name."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # An error is raised anyway.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.shapes = {each.name: each.shape for each in self._session.get_inputs()}
        self.metadata = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        results = self._session.run(None, {name: np.asarray(inputs[name], order="C") for name in self.shapes})
        return {each.name: np.asarray(x) for each, x in zip(self._session.get_outputs(), results, strict=True)}

    def step(self, inputs: Mapping[str, Any]) -> Arrays:
        """The outputs, with each new state under the name of the old one."""
        return {name.removeprefix("next_"): x for name, x in self(inputs).items()}


class Folder:
    """The files of an export. `folder["rasr/ctc"]` is the session of rasr/ctc.onnx."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._load = functools.lru_cache(maxsize=4)(Session)

    def __getitem__(self, name: str) -> Session:
        return self._load(self.path / f"{name}.onnx")


def replay(folders: Mapping[str, Any], calls: Sequence[tuple[str, dict[str, Any]]]) -> list[Arrays]:
    """Call a function of this file for each call. Its argument "weights" chooses among the `folders`."""
    loaded = {weights: Folder(path) for weights, path in folders.items()}
    return [globals()[function](loaded[given.pop("weights", "float32")], **given) for function, given in calls]


def call(folder: Folder, name: str, inputs: Arrays) -> Arrays:
    """The outputs of the signature or the file `name`."""
    return folder["model" if name == "forward" else name](inputs)


def streamed(folder: Folder, name: str, pieces: Sequence[Arrays], state: Arrays) -> Arrays:
    """The outputs of the file `name` for each of the `pieces` in turn, with its number after their names."""
    steps: Arrays = {}
    for index, piece in enumerate(pieces):
        state = folder[name].step(state | piece)
        steps |= {f"{key} {index}": x for key, x in state.items() if not key.startswith("state_")}
    return steps


def forced(folder: Folder, name: str, inputs: Arrays, labels: np.ndarray) -> Arrays:
    """Encode, and step along the `labels` [1, batch, beam, steps]."""
    _, batch, beam, steps = labels.shape
    given = folder[name](inputs)
    given |= {key: x.repeat(beam, 0) for key, x in given.items() if key.startswith("state_")}
    log_probs, end_flags = [], []
    for step in range(steps):
        given |= folder["step"].step(given | {"labels": labels[0, :, :, step - 1].ravel()})
        log_probs.append(given["log_probs"].reshape(batch, beam, -1))
        if "state_end_flag" in given:
            end_flags.append(given["state_end_flag"].reshape(batch, beam))
    found: dict[str, list[np.ndarray]] = {"log_probs_0": log_probs, "end_flag": end_flags}
    return {key: np.stack(each, 2) for key, each in found.items() if each}


def stateful(folder: Folder, inputs: Arrays, labels: np.ndarray) -> Arrays:
    """`forced` for one segment, by the calls of RASR's `stateful-onnx`. It knows the states from the metadata alone."""

    def run(name: str, states: Arrays, **others: np.ndarray) -> Arrays:
        session = folder[f"rasr/{name}"]
        outputs = session(others | {key: states[state] for key, state in session.metadata.items() if state in states})
        return {session.metadata.get(key, key): x for key, x in outputs.items()}

    frames = folder["rasr/encoder"](inputs)["outputs"]
    encoder = {"encoder_states": frames, "encoder_states_size": np.array([frames.shape[1]], np.int32)}
    states = {name: x.repeat(labels.shape[2], 0) for name, x in run("state_initializer", {}, **encoder).items()}
    scores = [run("scorer", states)["scores"]]
    for tokens in labels[0, 0].T[:-1]:
        states = run("state_updater", states, token=tokens, **encoder)
        scores.append(run("scorer", states)["scores"])
    return {"log_probs_0": -np.stack(scores, 1)[None]}


def state_managed(folder: Folder, inputs: Arrays, labels: np.ndarray, start: int) -> Arrays:
    """`forced` for one segment, by the calls of RASR's `state-managed-onnx`. It keeps the last frame of each output."""
    frames, session, paths = folder["rasr/encoder"](inputs)["outputs"], folder["rasr/decoder"], labels[0, 0]
    outputs, shapes = _managed_states(session)
    states = {name: np.zeros([1, *shape], np.float32) for name, shape in shapes.items()}
    scores = []
    for step, tokens in enumerate([np.array([start], np.int32), *paths.T[:-1]]):
        ones, rows = np.ones_like(tokens), np.arange(len(paths)) % len(tokens)  # All paths share the first call.
        given = {"token": tokens[:, None], "token_length": ones, "prefix_length": step * ones, "encoder_states": frames}
        results = session(given | states)
        scores.append(results["scores"][rows, 0])
        for name, shape in shapes.items():
            axis = 1 + shape.index(0)
            states[name] = np.concatenate([states[name], results[outputs[name]].take([-1], axis)], axis)[rows]
    return {"log_probs_0": -np.stack(scores, 1)[None]}


def no_context(folder: Folder, inputs: Arrays) -> Arrays:
    """The scores of RASR's `no-context-onnx`, which passes on the encoder's frames one by one."""
    [frames] = folder["rasr/encoder"](inputs)["outputs"]
    return {"outputs": np.stack([folder["rasr/ctc_head"]({"input_feature": x[None]})["scores"] for x in frames], 1)}


def fixed_context(folder: Folder, inputs: Arrays, labels: np.ndarray, first: list[int], skipped: int | None) -> Arrays:
    """`forced` for one segment, by the calls of RASR's `fixed-context-onnx`. `first` is the history at the start."""
    [frames], paths = folder["rasr/encoder"](inputs)["outputs"], labels[0, 0].tolist()
    scores = []
    for step in range(labels.shape[-1]):
        history = [[*first, *(label for label in path[:step] if label != skipped)][-len(first) :] for path in paths]
        given = {"input_feature": frames[None, min(step, len(frames) - 1)], "history": np.array(history, np.int32)}
        scores.append(folder["rasr/joint"](given)["scores"])
    return {"log_probs_0": -np.stack(scores, 1)[None]}


def python_scorer(folder: Folder, inputs: Arrays, labels: np.ndarray) -> Arrays:
    """`forced` for one segment, by the calls that RASR makes of a label scorer in Python."""
    scorer = runpy.run_path(str(folder.path / "rasr/label_scorer.py"))["TransducerScorer"]()
    scorer.reset()
    contexts = [scorer.get_initial_scoring_context()] * labels.shape[2]
    scorer.add_inputs(inputs["features"][0])
    scorer.signal_no_more_features()
    scores: list[np.ndarray] = []
    for tokens in labels[0, 0].T.tolist():
        results = scorer.compute_scores_with_times(contexts)
        scores.append(np.array([result[0] for result in results]) if all(results) else scores[-1])
        contexts = [scorer.extended_scoring_context(*pair, None) for pair in zip(contexts, tokens, strict=True)]
    return {"log_probs_0": -np.stack(scores, 1)[None]}


def in_pieces(folder: Folder, sentences: list[np.ndarray]) -> Arrays:
    """The scores of a language model that gets a third of each sentence and then, in other rows, the rest."""
    session = folder["rasr/lm"]
    outputs, shapes = _managed_states(session)
    states = [{name: np.zeros(shape, np.float32) for name, shape in shapes.items()} for _ in sentences]
    scores: list[list[np.ndarray]] = [[] for _ in sentences]
    for piece, rows in enumerate([range(len(sentences)), range(len(sentences))[::-1]]):
        words = [np.split(sentences[row], [max(len(sentences[row]) // 3, 1)])[piece] for row in rows]
        given = {name: _stacked([states[row][name] for row in rows], left=True) for name in outputs}
        given |= {"word": _stacked(words, left=False), "word_length": np.array(list(map(len, words)), np.int32)}
        results = session(given | {"prefix_length": np.array([len(scores[row]) for row in rows], np.int32)})
        for index, row in enumerate(rows):
            scores[row].extend(results["nn_output"][index, : len(words[index])])
            for name, shape in shapes.items():
                new, old = results[outputs[name]][index], states[row][name]
                if 0 in shape:  # Only the new frames of a history are taken.
                    start, axis = given[name].shape[1 + shape.index(0)], shape.index(0)
                    new = np.concatenate([old, new.take(range(start, start + len(words[index])), axis)], axis)
                states[row][name] = new
    return {"scores": np.concatenate(scores)}


def _managed_states(session: Session) -> tuple[dict[str, str], dict[str, list[int]]]:
    """For each input that RASR's state manager fills: its output, and the shape of a row at the start."""
    outputs = {key.removeprefix("STATE_"): output for key, output in session.metadata.items()}
    shapes = {name: [size if isinstance(size, int) else 0 for size in session.shapes[name][1:]] for name in outputs}
    return outputs, shapes


def _stacked(arrays: Sequence[np.ndarray], left: bool) -> np.ndarray:
    """Padded with zeros to one shape."""
    shape = np.max([x.shape for x in arrays], axis=0)
    return np.stack([np.pad(x, [(n, 0) if left else (0, n) for n in shape - x.shape]) for x in arrays])
