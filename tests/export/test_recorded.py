"""Both exports give what upstream gave. The recordings are not in this repository, so they may be absent."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from saved_model_calls import call_all

from returnn_tf.base.literals import read_literal
from returnn_tf.cli import main
from returnn_tf.datasets import init_dataset
from returnn_tf.export import exporter
from returnn_tf.export.onnx import replay
from returnn_tf.export.saved_model import writing
from returnn_tf.export.verification import run_fresh

pytestmark = pytest.mark.slow

SUITE = Path(__file__).resolve().parents[3] / "shared" / "parity"
CASES = sorted(path.stem for path in SUITE.glob("cases/*.config"))
OTHER_BATCH_SIZE = 3
SORTED_DEV = {"class": "HDFDataset", "files": ["dev.hdf"], "seq_ordering": "sorted_reverse"}  # as a search reads it


class Case:
    """Exports a case and runs our own task. `calls` are the whole dev set or its single sequences, then the others."""

    def __init__(self, name, format, monkeypatch):
        self.recording = SUITE / "recorded" / name
        text = (SUITE / "base.config").read_text() + (SUITE / "cases" / f"{name}.config").read_text()
        Path("case.config").write_text(f"{text}\nload = {str(self.recording / 'model.001')!r}\n")
        self.searches = "search_output_layer" in text
        signature, inputs = "search" if self.searches else "serving_default", {}

        def note_inputs(signatures, dataset):
            inputs.update(signatures[signature].inputs)
            return []

        monkeypatch.setattr(writing, "trials_for", note_inputs)
        monkeypatch.setattr(exporter, "verify", lambda draft: 0)
        kind = "search" if self.searches else "forward"
        assert main(["export", "case.config", "--output", name, "--format", format]) == 0
        if format == "onnx":
            signature = "search" if self.searches else "model"
            inputs = replay.Folder(name)[signature].shapes
        self.labels = init_dataset("dev.hdf").labels[re.findall(r'^target = "(\w+)"', text, re.MULTILINE)[-1]]
        self.dev = _sequences("dev.hdf")
        tags = list(self.dev)
        self.recorded_groups = [[tag] for tag in tags] if self.searches else [tags]
        tags = list(_sequences(SORTED_DEV))
        self.other_groups = [tags[start : start + OTHER_BATCH_SIZE] for start in range(0, len(tags), OTHER_BATCH_SIZE)]
        groups = self.recorded_groups + self.other_groups
        self.calls = [(os.path.abspath(name), signature, self._batch(group, inputs)) for group in groups]
        self.ours = self._run_task(kind, f"{name}.out")

    def _batch(self, tags, inputs):
        batch = {}
        for key in inputs.keys() & self.dev[tags[0]].keys():
            rows = [self.dev[tag][key] for tag in tags]
            batch[f"{key}_lengths"] = lengths = np.int32([len(row) for row in rows])
            batch[key] = np.zeros([len(rows), lengths.max(), *rows[0].shape[1:]], rows[0].dtype)
            batch[key][np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
        return batch

    def _run_task(self, task, path):
        settings = {"task": task, f"{task}_data": repr(SORTED_DEV), "max_seqs": str(OTHER_BATCH_SIZE)}
        settings |= {"search_output_file": path, "search_output_file_format": "py"} if self.searches else {}
        settings |= {"search_do_eval": "False"} if self.searches else {"output_file": path}
        assert main(["case.config", *(f"++{key}={value}" for key, value in settings.items())]) == 0
        return read_literal(path) if self.searches else {tag: x["data"] for tag, x in _sequences(path).items()}


def _sequences(source):
    dataset = init_dataset(source)
    dataset.init_seq_order(1)
    return {seq.seq_tag: seq.features for seq in dataset.sequences()}


@pytest.fixture(scope="module", params=["saved_model", "onnx"])
def results(request, tmp_path_factory):
    """One process that imports only TensorFlow serves all SavedModels."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("recorded"))
        shutil.copytree(SUITE / "data", ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
        cases = {name: Case(name, request.param, monkeypatch) for name in CASES}
    calls = [call for case in cases.values() for call in case.calls]
    if request.param == "onnx":
        outputs = (replay.Folder(path)[name](inputs) for path, name, inputs in calls)
    else:
        outputs = iter(run_fresh(call_all, calls))
    return {name: (case, [next(outputs) for _ in case.calls]) for name, case in cases.items()}


def _by_tag(groups, outputs):
    pairs = zip(groups, outputs, strict=True)
    return {tag: {key: x[row] for key, x in out.items()} for tags, out in pairs for row, tag in enumerate(tags)}


def _assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 + 5e-4 * np.abs(expected).max())


def _n_best(out, labels):
    rows = zip(out["output"], out["output_lengths"], strict=True)
    return [" ".join(labels[label] for label in row[:length]) for row, length in rows]


@pytest.mark.exhaustive
@pytest.mark.skipif(not CASES, reason="the recordings from upstream are not at ../shared/parity")
def test_exports_agree_with_upstream_and_with_our_tasks(results):
    for name, (case, outputs) in results.items():
        print("case", name)
        count = len(case.recorded_groups)
        as_recorded, others = (
            _by_tag(case.recorded_groups, outputs[:count]),
            _by_tag(case.other_groups, outputs[count:]),
        )
        arrays, texts = np.load(case.recording / "arrays.npz"), json.loads((case.recording / "texts.json").read_text())
        for tag in case.dev:
            first, other = as_recorded[tag], others[tag]
            if case.searches:
                assert _n_best(first, case.labels) == texts[f"search {tag}"]
                _assert_close(first["scores"], arrays[f"search score {tag}"])
                assert _n_best(other, case.labels) == [text for _, text in case.ours[tag]]
                _assert_close(other["scores"], [score for score, _ in case.ours[tag]])
            else:
                _assert_close(first["output"][: first["output_lengths"]], arrays[f"forward {tag}"])
                _assert_close(other["output"][: other["output_lengths"]], case.ours[tag])
