import functools

import numpy as np
import pytest
from path_sums import log_softmax
from rf_models import parameter_value
from transducer_paths import Found, all_hypotheses, assert_same_hypotheses, greedy, pruned

import returnn_tf.frontend as rf
from returnn_tf.base import UserError

CLASSES, CONTEXT, FEATURES = rf.Dim(3, name="classes"), rf.Dim(7, name="context"), rf.Dim(4, name="features")
TABLE = np.random.default_rng(0).normal(size=[7, 3]).astype("float32")
"""What the prediction network adds to a frame's logits, by a hash of the labels so far."""


def inputs(lengths, features=CLASSES, seed=1):
    """Frames whose padding is NaN."""
    values = np.random.default_rng(seed).normal(size=[len(lengths), max(lengths), features.dimension])
    values[np.arange(max(lengths)) >= np.array(lengths)[:, None]] = np.nan
    rf.batch_dim.dyn_size_ext = rf.convert_to_tensor(np.int32(len(lengths)), dims=[])
    TIME.dyn_size_ext = rf.convert_to_tensor(np.int32(lengths), dims=[rf.batch_dim])
    return rf.convert_to_tensor(values.astype("float32"), dims=[rf.batch_dim, TIME, features])


TIME = rf.Dim(None, name="time")


def in_order(result):
    assert isinstance(result, rf.TransducerResult)
    dims = [rf.batch_dim, result.beam_dim]
    along = [x.copy_transpose([*dims, result.spatial_dim]) for x in (result.labels, result.frames, result.log_probs)]
    return *along, result.scores.copy_transpose(dims), result.spatial_dim.get_size_tensor().copy_transpose(dims)


def hypotheses(results):
    sequences = zip(*(x.raw_tensor for x in results), strict=True)
    return [
        [Found(tuple(y[:n].tolist()), s, f[:n], p[:n]) for y, f, p, s, n in zip(*each, strict=True)]
        for each in sequences
    ]


def runner(backend, function, example, model=None):
    return rf.compile(function, example, model=model) if backend == "graph" else function


def table_search(frames, blank=0, **options):
    def prediction(label, context):
        context = rf.set_sparse_dim((3 * context + label + 1) % 7, None)
        return rf.gather(rf.convert_to_tensor(TABLE, dims=[CONTEXT, CLASSES]), indices=context, axis=CONTEXT), context

    networks = {"prediction": prediction, "initial_state": rf.zeros([], dtype="int32"), "joint": rf.add} | options
    return in_order(rf.transducer_search(frames, in_spatial_dim=TIME, class_dim=CLASSES, blank_index=blank, **networks))


def table_log_probs(frames, blank, frame, labels):
    context = functools.reduce(lambda context, label: (3 * context + label + 1) % 7, [blank, *labels], 0)
    return log_softmax(np.float64(frames[frame]) + TABLE[context])


@pytest.mark.parametrize("backend", ["numpy", "graph"])
@pytest.mark.parametrize(("monotonic", "blank", "lengths"), [(False, 0, [2, 0, 1]), (True, 2, [5, 0, 3])])
def test_a_wide_beam_sums_over_all_paths(backend, monotonic, blank, lengths):
    frames = inputs(lengths)
    options = {"beam_size": 70, "max_labels_per_frame": 2, "monotonic": monotonic, "label_bonus": 0.3}
    found = hypotheses(runner(backend, lambda x: table_search(x, blank, **options), frames)(frames))
    for row, length in enumerate(lengths):
        log_probs = functools.partial(table_log_probs, frames.raw_tensor[row], blank)
        wanted = all_hypotheses(log_probs, length, blank, 2, monotonic, lambda labels: 0.3 * len(labels))
        assert_same_hypotheses(found[row], wanted)


@pytest.mark.parametrize("monotonic", [False, True])
@pytest.mark.parametrize("beam_size", [1, 4])
def test_a_narrow_beam_is_that_of_a_plain_search_of_each_sequence_alone(monotonic, beam_size):
    options = {"beam_size": beam_size, "max_labels_per_frame": 3, "monotonic": monotonic}
    search = runner("graph", lambda x: table_search(x, 1, **options), inputs([2, 1]))
    for seed, lengths in enumerate([[30, 0, 11], [17], [0, 0], [25, 25, 3, 9]]):
        frames = inputs(lengths, seed=seed)
        for row, beam in enumerate(hypotheses(search(frames))):
            arguments = functools.partial(table_log_probs, frames.raw_tensor[row], 1), lengths[row], 1, 3
            wanted = greedy(*arguments, monotonic) if beam_size == 1 else pruned(*arguments, beam_size, monotonic)
            assert_same_hypotheses(beam, wanted)


def test_nan_in_a_frame_reaches_the_scores():
    frames = inputs([3, 2])
    frames.raw_tensor[0, 1, 1] = np.nan
    scores = table_search(frames)[3].raw_tensor
    assert np.isnan(scores[0]).all() and np.isfinite(scores[1]).all()


def with_values(module):
    for path, parameter in module.named_parameters():
        parameter.assign(parameter_value(path, parameter.batch_shape))
    return module


def lm_score(lm, labels):
    axis = rf.Dim(len(labels) + 1, name="labels")
    given = rf.convert_to_tensor(np.int32([1, *labels]), dims=[axis], sparse_dim=lm.vocab_dim)
    logits, _ = lm(given, spatial_dim=axis, state=lm.default_initial_state(batch_dims=[]))
    log_probs = log_softmax(logits.copy_transpose([axis, lm.vocab_dim]).raw_tensor)
    ended = labels if labels[-1:] == (0,) else [*labels, 0]  # The end label counts once.
    return log_probs[range(len(ended)), ended].sum()


@pytest.mark.parametrize(
    ("backend", "prediction", "with_lm"),
    [("graph", "lstm", False), ("numpy", "context", True)],
)
def test_the_search_scores_labels_as_the_loss_does(backend, prediction, with_lm):
    """With two frames, the limit of three labels cuts off no path of up to three labels."""
    vocab, model = rf.Dim(2, name="vocab"), rf.Module()
    if prediction == "lstm":
        network = rf.LstmPredictionNetwork(vocab + 1, 5, num_layers=2)
    else:
        network = rf.ContextPredictionNetwork(vocab + 1, 5, context_size=3)
    joint = rf.JointNetwork(FEATURES, network.out_dim, vocab + 1, hidden_dim=6)
    model.transducer = rf.Transducer(FEATURES, vocab, prediction=network, joint=joint)
    model.lm = rf.TransformerDecoder(None, rf.Dim(2, name="words"), 4, num_layers=1, num_heads=1)
    lm = rf.ShallowFusion(model.lm, scale=0.4, bos_label=1, eos_label=0) if with_lm else None
    frames = inputs([2, 1], FEATURES)

    def search(x):
        return in_order(model.transducer.search(x, in_spatial_dim=TIME, beam_size=150, max_labels_per_frame=3, lm=lm))

    for row, beam in enumerate(hypotheses(runner(backend, search, frames, with_values(model))(frames))):
        assert [each.score for each in beam] == sorted((each.score for each in beam), reverse=True)
        short = [each for each in beam if len(each.labels) <= 3 and each.score > -1e20]
        assert len(short) == 15
        lengths = rf.Dim(rf.convert_to_tensor(np.int32([len(each.labels) for each in short])), name="lengths")
        padded = np.int32([[*each.labels, 0, 0, 0][:3] for each in short])
        targets = rf.convert_to_tensor(padded, dims=[*lengths.get_size_tensor().dims, lengths], sparse_dim=vocab)
        time = rf.Dim(2 - row, name="time")
        own = rf.convert_to_tensor(frames.raw_tensor[row, : 2 - row], dims=[time, FEATURES])
        loss = model.transducer.loss(own, in_spatial_dim=time, targets=targets, targets_spatial_dim=lengths)
        fused = [0.4 * lm_score(model.lm, each.labels) if lm else 0 for each in short]
        np.testing.assert_allclose([each.score for each in short], fused - loss.raw_tensor, atol=1e-4)


def test_errors():
    frames, lm = inputs([2]), rf.TransformerDecoder(None, rf.Dim(2), 4, num_layers=1, num_heads=1)
    for options, message in [
        ({"blank": 3}, "'blank_index' is 3, but there are 3 classes"),
        ({"max_labels_per_frame": 0}, "'max_labels_per_frame' is a positive whole number, not 0"),
        ({"joint": lambda frame, output: rf.zeros([CONTEXT])}, "'joint' must give logits over"),
        ({"lm": lm}, "'lm' must be an rf.ShallowFusion"),
        ({"lm": rf.ShallowFusion(lm, scale=1, bos_label=0)}, "has 2 labels, but the model that it is fused with has 3"),
    ]:
        with pytest.raises(UserError, match=message):
            table_search(frames, **options)
    with pytest.raises(UserError, match="the encoder must have a dim of sequences"):
        table_search(rf.zeros([CLASSES]))
    with pytest.raises(UserError, match="'blank_index' is 3, which is no label of classes=3"):
        rf.Transducer(FEATURES, CLASSES, blank_index=3)
