import numpy as np
import pytest
from ctc_paths import label_sequences
from fusion_models import DECODER, LM, Summing, text_log_prob
from path_sums import log_softmax

import returnn_tf.frontend as rf
from returnn_tf.base import UserError

VOCAB = rf.Dim(3, name="vocab")


def scorer(logits, **options):
    time = rf.Dim(len(logits), name="time")
    x = rf.convert_to_tensor(np.float32(logits), dims=[time, rf.Dim(logits.shape[1], name="classes")])
    return rf.CtcPrefixScorer(x, in_spatial_dim=time, **{"weight": 1.0, **options})


def search(step=None, initial_state=None, **options):
    rules = {"vocab_dim": VOCAB, "beam_size": 40, "bos_label": 0, "eos_label": 0, "max_seq_len": 9} | options
    found = rf.beam_search(step, initial_state=initial_state, batch_dims=[], **rules)
    rows = zip(found.labels.raw_tensor, found.spatial_dim.dyn_size, found.scores.raw_tensor, strict=True)
    return {tuple(labels[:length].tolist()): score for labels, length, score in rows if score > -1e20}


@pytest.mark.parametrize(("blank", "eos", "label_loop"), [(2, 2, True), (0, 0, False)])
def test_ctc_alone_gives_each_text_the_sum_over_its_paths(blank, eos, label_loop):
    logits = 3 * np.random.default_rng(blank).normal(size=(4, 3))
    found = search(ctc=scorer(logits, blank_index=blank, label_loop=label_loop), eos_label=eos)
    assert found == pytest.approx(label_sequences(log_softmax(logits), blank, label_loop), abs=1e-4)


def test_long_sharp_outputs_keep_their_precision():
    random, text = np.random.default_rng(0), (1, 1, 2, 1)
    path = np.zeros(3000, int)
    path[[5, 1200, 2500, 2998]] = text
    logits = 25 * np.eye(3)[path] + random.normal(size=(3000, 3))
    logits[path > 0, 0] = 23
    time, length = rf.Dim(3000, name="time"), rf.Dim(4, name="length")
    loss = rf.ctc_loss(
        logits=rf.convert_to_tensor(np.float32(logits), dims=[time, VOCAB], feature_dim=VOCAB),
        targets=rf.convert_to_tensor(np.int32(text), dims=[length], sparse_dim=VOCAB),
        input_spatial_dim=time,
        targets_spatial_dim=length,
        blank_index=0,
    )
    assert search(ctc=scorer(logits, blank_index=0), beam_size=3)[text] == pytest.approx(-loss.item(), abs=1e-3)


def test_one_language_model_is_added_and_another_subtracted():
    lms = [rf.ShallowFusion(Summing(table, VOCAB), scale=scale) for table, scale in [(LM, 0.5), (DECODER, -0.2)]]
    logits = np.random.default_rng(1).normal(size=(2, 3))
    texts = label_sequences(log_softmax(logits), 0).items()
    wanted = {y: score + 0.5 * text_log_prob(LM, y) - 0.2 * text_log_prob(DECODER, y) for y, score in texts}
    assert search(ctc=scorer(logits, blank_index=0), lm=lms) == pytest.approx(wanted, abs=1e-4)


def test_errors():
    ctc, lm = scorer(np.zeros((2, 4))), Summing(LM, VOCAB)
    for options, message in [
        ({"ctc": scorer(np.zeros((2, 6)))}, "the search has 3 labels, but CTC has 6 classes"),
        ({"ctc": scorer(np.zeros((2, 4)), weight=0.5)}, "without a 'step', the search needs a 'ctc' with the weight 1"),
        ({"ctc": ctc, "lm": lm}, "'lm' must be an rf.ShallowFusion"),
        ({"ctc": ctc, "lm": rf.ShallowFusion(lm, scale=1, eos_label=2)}, "is 2, but the search's is 0"),
    ]:
        with pytest.raises(UserError, match=message):
            search(**options)
