"""The C++ decoder, which has no Python in its process, gets the model's own results from compiled graphs."""

import collections
import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nets import assert_close
from rasr_models import ACOUSTIC_MODELS, DECODERS, LANGUAGE_MODELS, Trained, cheap_checks, features

from returnn_tf import native_ops
from returnn_tf.cli.tools import compile_native_op
from returnn_tf.export.rasr import client

TOOLS = Path(__file__).parents[2] / "tools"
SEGMENTS = features(7, 1, 4, 7)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++").split()[0]),
        reason="the decoder needs Linux and a C++ compiler",
    ),
]


@pytest.fixture(scope="module")
def program():
    return runpy.run_path(str(TOOLS / "decoder" / "build.py"))["build"]()


@pytest.fixture
def decode(program, tmp_path, monkeypatch):
    """Runs a command on the model that is saved in `tmp_path`, and gives its blocks of lines of numbers."""

    def run(command, text, *flags, status=0):
        (tmp_path / "input").write_bytes(text.encode())
        files = ["--graph=graph.meta", "--checkpoint=model.001", "--input=input"]
        words = [program, command, *files, f"--libraries={native_ops.library_path() or ''}", *map(str, flags)]
        environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stderr
        if status:
            return done.stderr.splitlines()[-1]
        blocks = done.stdout.removesuffix("\n").removesuffix("\n" * (command != "lm")).split("\n\n")
        return [[np.float64(line.split()) for line in block.split("\n")] for block in blocks]

    with cheap_checks(monkeypatch):
        yield run


def as_text(segments):
    return "\n\n".join("\n".join(" ".join(map(str, frame)) for frame in segment) for segment in segments)


@pytest.mark.parametrize("name", ACOUSTIC_MODELS)
def test_acoustic_model(name, decode, tmp_path):
    trained = Trained(tmp_path, ACOUSTIC_MODELS[name])
    wanted = trained.outputs(SEGMENTS)
    trained.save()
    trained.compile()
    as_windows_saves_it = "\ufeff" + as_text(SEGMENTS).replace("\n", "\r\n")
    assert_close([np.stack(block) for block in decode("acoustic", as_windows_saves_it)], wanted, 1e-5)


def test_ctc_search_sums_all_alignments(decode, tmp_path):
    trained, segments = Trained(tmp_path, ACOUSTIC_MODELS["blstm"]), features(8)
    [probs], totals = trained.outputs(segments), collections.Counter()
    for path in itertools.product(range(5), repeat=4):
        totals[tuple(label for label, _ in itertools.groupby(path) if label != 2)] += probs[range(4), path].prod()
    trained.save()
    trained.compile()
    [found] = decode("ctc", as_text(segments), "--blank=2", "--beam-size=400")
    assert {tuple(map(int, line[1:])): np.exp(line[0]) for line in found} == pytest.approx(dict(totals), rel=1e-4)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_model(name, decode, tmp_path):
    random = np.random.default_rng(0)
    sentences = [random.integers(5, size=length, dtype="int32") for length in (9, 2, 12, 5, 7)]
    trained = Trained(tmp_path, LANGUAGE_MODELS[name])
    probs = trained.outputs([words[:-1] for words in sentences], "delayed")
    trained.save()
    trained.compile()
    flags = ["--state-lengths=extern_data/placeholders/known/known", "--output=output/rec/output_batch_major"]
    [found] = decode("lm", as_text([sentences]), "--max-batch-size=3", *flags * (name == "transformer"))
    assert_close(found, [p[np.arange(len(p)), words[1:]] for p, words in zip(probs, sentences, strict=True)], 1e-5)


@pytest.mark.parametrize("name", DECODERS)
def test_search(name, decode, tmp_path, capfd):
    trained, json_path = Trained(tmp_path, DECODERS[name]), tmp_path / "graph.json"
    wanted = trained.n_best_lists(SEGMENTS)
    trained.save()
    counts = ["--update_i_in_graph"] * (name == "transducer")
    graph = trained.compile("--rec_step_by_step=output", "--rec_step_by_step_output_file", json_path, *counts)
    description = json.loads(json_path.read_text())
    rules, choice = description["search"], description["stochastic_vars"]["output"]
    flags = [
        "--beam-size",
        choice["beam_size"],
        "--scale",
        choice["scale"],
        "--length-exponent",
        rules["length_exponent"],
    ]
    flags += ["--by-longest"] * rules["by_longest"] + ["--include-eos"] * rules["include_eos"]

    def check(n_best_lists):
        assert [[labels for _, labels in each] for each in n_best_lists] == [[x for _, x in each] for each in wanted]
        assert_close(*([[score for score, _ in each] for each in lists] for lists in (n_best_lists, wanted)), 1e-4)

    plain, eager = [], ["--start-label=99", "--write-position"]
    for more in {"transducer": [plain, eager], "attention": [plain], "rf": [plain]}.get(name, [eager]):
        blocks = decode("search", as_text(SEGMENTS), *flags, "--max-batch-size=2", *more)
        check([[(line[0], line[1:].tolist()) for line in block] for block in blocks])

    if name not in ("attention", "late"):
        return
    np.savez(tmp_path / "input.npz", *SEGMENTS)
    capfd.readouterr()
    files = [f"--graph={graph}", f"--checkpoint={trained.prefix}", f"--json={json_path}"]
    assert client.main([*files, f"--input={tmp_path}/input.npz", "--max_batch_size=2"]) == 0
    lines = map(json.loads, capfd.readouterr().out.splitlines())
    check([[(each["score"], each["labels"]) for each in line["n_best"]] for line in lines])


@pytest.mark.skipif(not native_ops.library_path(), reason="the op library is not built")
def test_listed_libraries_and_bad_input(decode, tmp_path):
    trained = Trained(tmp_path, ACOUSTIC_MODELS["blstm"])
    trained.outputs(SEGMENTS[:1])
    trained.save()
    trained.compile()
    assert compile_native_op.main([f"--config={trained.path}", f"--output_file={tmp_path}/libraries"]) == 0
    [listed] = (tmp_path / "libraries").read_text().split()
    assert Path(listed).read_bytes() == Path(native_ops.library_path()).read_bytes()
    text = as_text(SEGMENTS)
    assert "--libraries" in decode("acoustic", text, "--libraries=", status=2)
    assert "line 2: expected a number, but got 'x'" in decode("acoustic", "1 2 3 4\n1 x 3 4", status=2)
    assert "no flag --beam-size" in decode("acoustic", text, "--beam-size=2", status=2)
    assert "no state variables" in decode("lm", "1 2", status=2)
