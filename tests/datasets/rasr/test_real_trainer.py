"""The dataset and the criterion with RASR's own nn-trainer."""

from pathlib import Path

import numpy as np
import pytest
from real_rasr import needs_rasr, program, write_corpus

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.rasr.criterion import Criterion

pytestmark = [needs_rasr, pytest.mark.slow]

TRANSCRIPTS = ["A", "B A", "Ä B"]
ALIGNMENTS = [np.int32(each) for each in ([0, 1, 1, 0], [2, 2, 0, 1, 1, 1], [1, 1, 2, 2, 0])]
FEATURES = [np.random.default_rng(len(each)).normal(size=(len(each), 3)).astype("float32") for each in ALIGNMENTS]
LOG_PROBS = [x - np.logaddexp.reduce(x, 1, keepdims=True) for x in FEATURES]
NAMES = ["c/r/0", "c/r/1", "c/r/2"]

LEXICON = """<?xml version="1.0" encoding="UTF-8"?><lexicon><phoneme-inventory>
<phoneme><symbol>si</symbol><variation>none</variation></phoneme>
<phoneme><symbol>a</symbol><variation>none</variation></phoneme>
<phoneme><symbol>b</symbol><variation>none</variation></phoneme></phoneme-inventory>
<lemma special="silence"><orth>[SILENCE]</orth><orth/><phon>si</phon><synt/><eval/></lemma>
<lemma><orth>A</orth><orth>Ä</orth><phon>a</phon></lemma>
<lemma><orth>B</orth><phon>b</phon></lemma></lexicon>"""
# Each phoneme has one state, whose class is its place in the inventory.
MODEL = "lexicon.file=lexicon.xml state-tying.type=monophone hmm.states-per-phone=1 hmm.state-repetitions=1"
MODEL += " tdp.*.loop=0 tdp.*.forward=0 tdp.*.skip=infinity tdp.*.exit=0 tdp.entry-m1.loop=infinity encoding=UTF-8"
CONTROL_LOOP = "action=python-control"
SEGMENT_LOOP = "action=python-control python-control-loop-type=iterate-corpus extract-alignments=true"
TRAINER = "action=supervised-training buffer-type=utterance shuffle=false"
NETWORK = f"""{TRAINER} trainer=feed-forward-trainer estimator=dry-run neural-network.links=0->ours:0
ours.layer-type=python ours.dimension-input=3 ours.dimension-output=3 ours.links=0->top:0
top.layer-type=softmax top.dimension-input=3 top.dimension-output=3"""


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lexicon.xml").write_text(LEXICON, encoding="utf-8")
    corpus = write_corpus(FEATURES, TRANSCRIPTS, ALIGNMENTS)
    return lambda options: [*corpus, *(f"--*.{option}" for option in f"{MODEL} {options}".split())]


@pytest.fixture
def criterion(arguments):
    def make(options, **more):
        return Criterion(sprintExecPath=program("nn-trainer"), sprintConfigStr=arguments(options), timeout=60, **more)

    return make


@pytest.mark.parametrize("options", [f"{TRAINER} target-mode=target-generic trainer-output-dimension=3", SEGMENT_LOOP])
def test_the_dataset(arguments, options):
    trainer = {"sprintTrainerExecPath": program("nn-trainer"), "sprintConfigStr": arguments(options), "timeout": 60}
    dataset = init_dataset({"class": "ExternSprintDataset", **trainer})
    dataset.init_seq_order(1)
    found = {each.seq_tag: each.features for each in dataset.sequences()}
    assert list(found) == NAMES
    np.testing.assert_equal([each["data"] for each in found.values()], FEATURES)
    np.testing.assert_equal([each["classes"] for each in found.values()], ALIGNMENTS)
    assert [bytes(each["orth"].tolist()).decode().strip() for each in found.values()] == TRANSCRIPTS


@pytest.mark.parametrize("segment_order", [True, False])
def test_automata(criterion, segment_order):
    """Those of "B A" and "A" accept the words' phonemes, with optional silence around each."""

    def paths(automaton, frames):
        reached = {(0, "")}
        for _ in range(frames):
            reached = {(to, f"{path}{c}") for at, path in reached for start, to, c in automaton.arcs if start == at}
        return {path for at, path in reached if at == automaton.states - 1}

    found = criterion(CONTROL_LOOP, usePythonSegmentOrder=segment_order).automata(["c/r/1", "c/r/0"])
    assert paths(found[0], 3) == {"021", "201", "210", "221", "211"}
    assert paths(found[1], 2) == {"01", "10", "11"}


@pytest.mark.parametrize("options", [SEGMENT_LOOP, NETWORK], ids=["segment loop", "network"])
def test_the_cross_entropy(criterion, options):
    order = [2, 0, 0, 1]
    found = criterion(f"{options} training-criterion=cross-entropy").losses(
        [NAMES[i] for i in order], [LOG_PROBS[i] for i in order]
    )
    for (loss, signal), i in zip(found, order, strict=True):
        targets = np.eye(3)[ALIGNMENTS[i]]
        assert loss == pytest.approx(-(targets * LOG_PROBS[i]).sum(), rel=1e-5)
        np.testing.assert_allclose(signal, np.exp(LOG_PROBS[i]) - targets, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (CONTROL_LOOP, "control loop has no alignments"),
        (SEGMENT_LOOP, "neither a loss nor"),
        (NETWORK, "neither a loss nor"),
        (NETWORK.replace("estimator=dry-run", ""), "passes no error signal"),
        (SEGMENT_LOOP.replace("=true", "=false"), "no alignment of sequence 'c/r/0'"),
    ],
    ids=["control loop", "no criterion", "network without a criterion", "no estimator", "no alignment"],
)
def test_a_setup_that_gives_no_loss(criterion, options, message):
    with pytest.raises(UserError, match=message):
        criterion(options).losses(NAMES[:1], LOG_PROBS[:1])
