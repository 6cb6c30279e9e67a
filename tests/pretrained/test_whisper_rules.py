"""The rules for Whisper's time stamps, on scripted scores."""

import numpy as np
import pytest

import returnn_tf.frontend as rf
from returnn_tf.pretrained.whisper.rules import TokenRules
from returnn_tf.pretrained.whisper.tokens import SpecialTokens

END, START, NO_TIMESTAMPS, T = 3, 4, 6, 7  # Tokens 0 to 2 are text, and T to T + 5 are time stamps.
RULES = TokenRules(SpecialTokens(END, START, 5, NO_TIMESTAMPS, {}, {}), [2, START, 5], [1, END], 2)
VOCAB = rf.Dim(T + 6, name="vocab")


def log_probs(history, logits, timestamps=True):
    state, scores = RULES.initial_state(), rf.convert_to_tensor(np.float32(logits), dims=[VOCAB])
    for token in [START, *history]:
        result, state = RULES.apply(scores, rf.convert_to_tensor(token), state, vocab_dim=VOCAB, timestamps=timestamps)
    return result.raw_tensor


def allowed(*arguments):
    return np.flatnonzero(log_probs(*arguments) > -1e20).tolist()


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([], [T, T + 1, T + 2]),
        ([T + 1], [0, 1, END]),
        ([T + 1, 0], [0, 1, END, T + 2, T + 3, T + 4, T + 5]),
        ([T + 1, 0, T + 3], [END, T + 3, T + 4, T + 5]),
        ([T + 1, 0, T + 3, T + 4], [0, 1, END]),
        ([T + 1, 0, T + 3, T + 4, 1, 1], [0, 1, END, T + 5]),
        ([T, 0, T + 5, T + 5, 1], [0, 1, END]),
    ],
)
def test_what_may_come_next(history, expected):
    assert allowed(history, [5] * T + [0] * 6) == expected


def test_the_time_stamps_count_together_against_the_best_other_token():
    logits = np.log([0.3, 0.1, 9, 0.1, 9, 9, 9, *[0.1] * 6])
    assert allowed([T + 1, 0], logits) == [T + 2, T + 3, T + 4, T + 5]
    np.testing.assert_allclose(np.exp(log_probs([T + 3, 0], logits)[[0, T + 4]]), [3 / 7, 1 / 7], rtol=1e-5)


def test_without_time_stamps_only_the_lists_hold():
    rest = [*range(NO_TIMESTAMPS, T + 6)]
    assert allowed([], np.zeros(T + 6), False) == [0, *rest]
    assert allowed([0], np.zeros(T + 6), False) == [0, 1, END, *rest]
