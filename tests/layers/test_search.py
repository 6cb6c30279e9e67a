"""The options of beam search, on a bigram model and against a search in plain Python."""

import numpy as np
import pytest
from layer_cases import softmax
from nets import Net, RandomStore, assert_close, assert_gradients_match_differences, sequences

from returnn_tf.base import UserError

BATCH = sequences((4, 6, 2, 5))
CHOICE = {"class": "choice", "from": "probs", "target": "classes", "beam_size": 3, "initial_output": 0}


def network(choice=(), unit=(), loop=(), **more):
    """The next label depends on the last one and on the speaker. The search takes at most a step for each frame."""
    unit = {
        "bigram": {"class": "linear", "from": "prev:output", "n_out": 3, "with_bias": False},
        "logits": {"class": "combine", "kind": "add", "from": ["bigram", "base:bias"]},
        "probs": {"class": "activation", "activation": "softmax", "from": "logits"},
        "output": CHOICE | dict(choice),
        "end": {"class": "compare", "from": "output", "value": 0},
        **dict(unit),
    }
    rec = {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": "max_len_from('base:data')"}
    return {"bias": {"class": "linear", "from": "data:speaker", "n_out": 3}, "output": rec | dict(loop), **more}


def log_probs(net, sequence):
    """[last label, next label]"""
    p = net.params
    return np.log(softmax(p["output/rec/bigram/W"] + sequence["speaker"] @ p["bias/W"] + p["bias/b"]))


def python_search(table, limit, size=3, exponent=1.0, include_eos=False, prob_scale=1.0, base_scale=1.0):
    """The final (labels, score) pairs, and the beam's scores after each step. No exponent: no normalisation."""
    beam, history = [(0.0, ())], []
    for step in range(limit):
        candidates = []
        for score, labels in beam:
            if 0 in labels:
                candidates.append((base_scale * score * ((step + 1) / step) ** (exponent or 0), labels))
            else:
                row = table[labels[-1] if labels else 0]
                candidates += [(base_scale * score + prob_scale * row[k], (*labels, k)) for k in range(len(row))]
        beam = sorted(candidates, reverse=True)[:size]
        history.append([score for score, _ in beam])
        if all(0 in labels for _, labels in beam):
            break
    shown = [[k for k in labels if k or include_eos] for _, labels in beam]
    divisor = 1 if exponent is None else max(map(len, shown)) + (not include_eos)
    return [(labels, score / divisor) for labels, (score, _) in zip(shown, beam, strict=True)], history


def n_best(result, index, name="output"):
    return [
        (list(labels), score)
        for labels, score in zip(result.outputs[name][index], result.scores[name][index], strict=True)
    ]


def assert_same_lists(found, wanted):
    assert [labels for labels, _ in found] == [labels for labels, _ in wanted]
    assert_close([score for _, score in found], [score for _, score in wanted])


LOG_PROBS = {"log_probs": {"class": "activation", "activation": "log_softmax", "from": "logits"}}


def scaled_like_builtin(scores_in, scores_base, **_):
    return scores_base + 0.5 * scores_in


@pytest.mark.parametrize(
    ("choice", "loop", "reference"),
    [
        ({}, {}, {}),
        ({"length_normalization_exponent": 0.5, "from": "logits", "input_type": "logits"}, {}, {"exponent": 0.5}),
        (
            {"from": "log_probs", "input_type": "log_prob", "beam_size": 2},
            {"include_eos": True},
            {"include_eos": True, "size": 2},
        ),
        (
            {"length_normalization": False, "prob_scale": 2.0, "base_beam_score_scale": 0.9},
            {},
            {"exponent": None, "prob_scale": 2.0, "base_scale": 0.9},
        ),
        ({"custom_score_combine": scaled_like_builtin}, {}, {"prob_scale": 0.5}),
    ],
)
def test_each_sequence_gets_the_result_of_a_search_of_its_own(choice, loop, reference):
    net = Net(network(choice, LOG_PROBS, loop), search=True)
    batch = sequences(np.random.default_rng(1).integers(1, 9, 20))
    result = net(batch)
    for index, sequence in enumerate(batch):
        wanted, _ = python_search(log_probs(net, sequence), len(sequence["data"]), **reference)
        assert_same_lists(n_best(result, index), wanted)


def test_layers_that_read_the_beam():
    unit = {
        "scores": {"class": "choice_get_beam_scores", "from": "output"},
        "sources": {"class": "choice_get_src_beams", "from": "output"},
        **{f"raw_{name}": {"class": "decide_keep_beam", "from": name} for name in ("scores", "sources", "output")},
    }
    more = {
        "best": {"class": "decide", "from": "output", "loss": "edit_distance", "target": "classes"},
        "best_per_label": {"class": "decide", "from": "output", "length_normalization": True},
        "final": {"class": "choice_get_beam_scores", "from": "output"},
    }
    inner = ["output/scores", "output/raw_scores", "output/raw_sources", "output/raw_output"]
    layers = network({"length_normalization": False}, unit, {"include_eos": True}, **more)
    net = Net(layers, outputs=["output", *more, *inner], search=True, losses=True)
    result = net(BATCH)
    for index, sequence in enumerate(BATCH):
        found = {name.removeprefix("output/"): values[index] for name, values in result.outputs.items()}
        wanted, history = python_search(log_probs(net, sequence), len(sequence["data"]), 3, None, True)
        assert list(found["best"]) == wanted[0][0]
        assert list(found["best_per_label"]) == max(wanted, key=lambda pair: pair[1] / len(pair[0]))[0]
        assert_close([found["final"], [steps[-1] for steps in found["scores"]]], [[score for _, score in wanted]] * 2)
        for slot, scores in enumerate(found["raw_scores"]):
            assert_close(scores, np.array(history)[: len(scores), slot])
        assert all(sources[0] == 0 for sources in found["raw_sources"])
    assert result.losses["best"]["count"] == sum(len(sequence["classes"]) for sequence in BATCH)


@pytest.mark.parametrize("cheating", [True, "exclusive"])
def test_cheating_keeps_the_target_last_in_the_beam(cheating):
    net = Net(network({"cheating": cheating, "length_normalization": False}), search=True)
    result = net(BATCH)
    for index, sequence in enumerate(BATCH):
        target, (*others, (labels, score)) = sequence["classes"], n_best(result, index)
        assert labels == list(target[:-1])
        assert_close(score, log_probs(net, sequence)[np.r_[0, target[:-1]], target].sum())
        if cheating == "exclusive":
            assert labels not in [each for each, _ in others]


SECOND = {"second_probs": {"class": "softmax", "from": "prev:output", "n_out": 2}}


def second_table(net):
    return np.log(softmax(net.params["output/rec/second_probs/W"] + net.params["output/rec/second_probs/b"]))


def assert_best_pairs(net, second_name, table_of_pairs):
    """After two steps, a beam of 36 holds all sequences of pairs, with the scores that the model gives them."""
    result = net(BATCH)
    for index, sequence in enumerate(BATCH):
        table = table_of_pairs(log_probs(net, sequence), second_table(net))
        pairs = zip(n_best(result, index), result.outputs[second_name][index], strict=True)
        found = {(*first, *second): score for (first, score), second in pairs}
        assert len(found) == 36
        assert_close(found, {(a, b, c, d): table[0, a, c] + table[a, b, d] for a, b, c, d in found})


TWO_STEPS = {"max_seq_len": 2}
NEVER = {"end": {"class": "compare", "from": "output", "value": 5}}
WIDE = {"beam_size": 36, "length_normalization": False}


def test_one_choice_with_two_sources():
    choice = WIDE | {"from": ["probs", "second_probs"], "target": None, "source_beam_sizes": [3, 2]}
    net = Net(network(choice, SECOND | NEVER, TWO_STEPS), outputs=["output", "output/output/out_1"], search=True)
    assert_best_pairs(net, "output/output/out_1", lambda first, second: first[:, :, None] + second[:, None])


def test_two_choices_in_a_step():
    unit = {
        "second_probs": SECOND["second_probs"] | {"from": "output"},
        "second": {"class": "choice", "from": "second_probs", **WIDE},
    }
    net = Net(
        network(WIDE | {"beam_size": 18}, unit | NEVER, TWO_STEPS), outputs=["output", "output/second"], search=True
    )
    assert_best_pairs(net, "output/second", lambda first, second: first[:, :, None] + second[None])


def test_a_choice_that_does_not_search_adds_the_score_of_its_target():
    unit = {
        "second_probs": {"class": "softmax", "from": "output", "n_out": 3},
        "second": CHOICE | {"from": "second_probs", "target": "frames", "search": False, "length_normalization": False},
    }
    net = Net(
        network(WIDE | {"beam_size": 9}, unit | NEVER, TWO_STEPS), outputs=["output", "output/second"], search=True
    )
    result = net(BATCH)
    for index, sequence in enumerate(BATCH):
        first, second, forced = log_probs(net, sequence), second_table(net), sequence["frames"]
        for (a, b), score in n_best(result, index):
            assert_close(score, first[0, a] + first[a, b] + second[a, forced[0]] + second[b, forced[1]])


def test_keep_beams_continues_each_first_label_greedily():
    net = Net(network({"keep_beams": True, "length_normalization": False}, NEVER, TWO_STEPS), search=True)
    result = net(BATCH)
    for index, sequence in enumerate(BATCH):
        table = log_probs(net, sequence)
        assert [labels for labels, _ in n_best(result, index)] == [
            [k, table[k].argmax()] for k in np.argsort(-table[0])
        ]


def first_label_shares(net):
    labels = np.ravel([np.ravel(each)[0] for each in net(BATCH[:1] * 3000).output])
    return np.bincount(labels, minlength=3) / len(labels)


def test_sampling_follows_the_model():
    choice = {"beam_size": 1, "random_sample_scale": 1.0, "base_beam_score_scale": 0.0}
    net = Net(network(choice, NEVER, TWO_STEPS), search=True)
    assert_close(first_label_shares(net), np.exp(log_probs(net, BATCH[0])[0]), 0.03)


@pytest.mark.parametrize("share", [0.0, 0.6])
def test_scheduled_sampling_mixes_samples_with_the_target(share):
    net = Net(network({"scheduled_sampling": {"gold_mixin_prob": share} if share else True}))
    wanted = (1 - share) * np.exp(log_probs(net, BATCH[0])[0]) + share * np.eye(3)[BATCH[0]["classes"][0]]
    assert_close(first_label_shares(net), wanted, 0.03)


def test_regression_feeds_its_input_back():
    unit = {
        "next": {"class": "linear", "from": "prev:output", "n_out": 4, "activation": "tanh"},
        "output": {"class": "choice", "from": "next", "target": "data", "beam_size": 1, "input_type": "regression"},
    }
    net = Net({"output": {"class": "rec", "from": [], "unit": unit, "max_seq_len": 2}}, search=True)
    weights, bias = net.params["output/rec/next/W"], net.params["output/rec/next/b"]
    assert_close(net(BATCH).output[1], np.tanh([bias, np.tanh(bias) @ weights + bias]))


def test_code_that_looks_at_axes_sees_the_beam_in_the_batch():
    def add(source, **_):
        assert source(0).shape.rank == source(1).shape.rank == 2
        return source(0)[:, :] + source(1)[:, :]

    store = RandomStore()
    plain = Net(network(), search=True, store=store)(BATCH)
    unit = {"logits": {"class": "eval", "from": ["bigram", "base:bias"], "eval": add}}
    assert_close(list(Net(network(unit=unit), search=True, store=store)(BATCH)), list(plain))


def test_a_second_search_continues_the_beam_of_the_first():
    unit = {
        "probs": {"class": "softmax", "from": "base:summary", "n_out": 3},
        "output": CHOICE | {"beam_size": 9, "length_normalization": False},
    }
    more = {
        "embed": {"class": "linear", "from": "output", "n_out": 2, "with_bias": False},
        "summary": {"class": "reduce", "from": "embed", "mode": "sum", "axis": "T"},
        "second": {"class": "rec", "from": [], "unit": unit, "max_seq_len": 1},
    }
    net = Net(network({"length_normalization": False}, **more), outputs=["output", "second"], search=True)
    result, p = net(BATCH), net.params
    for index in range(len(BATCH)):
        wanted = [
            ([label], score + extra)
            for labels, score in n_best(result, index)
            for label, extra in enumerate(
                np.log(softmax(p["embed/W"][labels].sum(0) @ p["second/rec/probs/W"] + p["second/rec/probs/b"]))
            )
        ]
        assert_same_lists(n_best(result, index, "second"), sorted(wanted, key=lambda pair: -pair[1]))


def levenshtein(a, b):
    if not len(a) or not len(b):
        return len(a) + len(b)
    return min(levenshtein(a[1:], b) + 1, levenshtein(a, b[1:]) + 1, levenshtein(a[1:], b[1:]) + (a[0] != b[0]))


def search_of_length(table, length):
    """The final (labels, score) pairs of a search in which no label ends a hypothesis."""
    beam = [(0.0, (0,))]
    for _ in range(length):
        longer = [(score + table[labels[-1], k], (*labels, k)) for score, labels in beam for k in range(len(table))]
        beam = sorted(longer, reverse=True)[:3]
    return [(labels[1:], score / (length + 1)) for score, labels in beam]


@pytest.mark.parametrize("is_free", [False, True])
def test_minimum_risk_training(is_free):
    """The hypotheses are as long as the target, unless the layers of the extra network have no target."""
    options = {"loss": {"class": "edit_distance"}, "loss_kind": "error", "norm_scores_stop_gradient": False}
    risk = {"class": "copy", "from": "extra.search:output", "loss": "expected_loss", "loss_opts": options}
    own_entry = {"extra.search:output": network({"target": None})["output"]} if is_free else {}
    net = Net(network(risk=risk, **own_entry), outputs=[], gradients=True, train=True)
    total = 0
    for sequence in BATCH:
        table = log_probs(net, sequence)
        free, fixed = python_search(table, len(sequence["data"]))[0], search_of_length(table, len(sequence["classes"]))
        labels, scores = zip(*(free if is_free else fixed), strict=True)
        risks = np.array([levenshtein(each, sequence["classes"]) for each in labels])
        total += softmax(np.array(scores)) @ (risks - risks.mean()) / 3
    assert_close(net(BATCH).objective, total)
    assert_gradients_match_differences(net, BATCH)


def test_a_search_without_a_limit_is_refused():
    with pytest.raises(UserError, match=r"(?s)layer 'output' \(rec\).*Set 'max_seq_len'"):
        Net(network(loop={"max_seq_len": None}), search=True)
