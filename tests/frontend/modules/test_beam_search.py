import itertools

import numpy as np
import pytest
from rf_models import parameter_value

import returnn_tf.frontend as rf
from returnn_tf.base import UserError

EOS, BOS = 1, 2
VOCAB, CONTEXT = rf.Dim(3, name="vocab"), rf.Dim(7, name="context")
TABLE = np.log(np.random.default_rng(3).dirichlet([0.8] * 3, [3, 7])).astype("float32")
"""For each sequence, the log probabilities after each hash of the labels so far."""


def log_prob(table, labels):
    context, total = 0, 0.0
    for last, label in zip([BOS, *labels], labels, strict=False):
        context = (3 * context + last) % 7
        total += table[context, label]
    return total


def plain_search(table, limit, beam_size, exponent):
    def score(labels):
        return log_prob(table, labels) / max(len(labels), 1) ** exponent

    beam = [()]
    for _ in range(limit):
        longer = ([hyp] if EOS in hyp else [(*hyp, label) for label in range(3)] for hyp in beam)
        beam = sorted(itertools.chain(*longer), key=score, reverse=True)[:beam_size]
    return [([label for label in hyp if label != EOS], score(hyp)) for hyp in beam]


def hypotheses(labels, scores, lengths):
    triples = zip(labels.raw_tensor, scores.raw_tensor, lengths.raw_tensor, strict=True)
    return [[(y[:n].tolist(), score) for y, score, n in zip(*each, strict=True)] for each in triples]


def in_order(result, batch):
    assert isinstance(result, rf.SearchResult)
    dims = [batch, result.beam_dim]
    labels = result.labels.copy_transpose([*dims, result.spatial_dim])
    return labels, result.scores.copy_transpose(dims), result.spatial_dim.get_size_tensor().copy_transpose(dims)


def run(backend, function, *arguments, model=None):
    return (rf.compile(function, *arguments, model=model) if backend == "graph" else function)(*arguments)


@pytest.mark.parametrize("backend", ["numpy", "graph"])
@pytest.mark.parametrize(("beam_size", "exponent"), [(1, 0), (3, 1.0), (40, 0.5)])
def test_against_a_plain_search(backend, beam_size, exponent):
    """A beam of 40 holds every label sequence, and so has places to spare."""
    batch, limits = rf.Dim(3, name="batch"), [4, 2, 0]

    def search(table, limit):
        def step(label, context):
            context = rf.set_sparse_dim((3 * context + label) % 7, None)
            return rf.gather(table, indices=context, axis=CONTEXT), context

        options = {"beam_size": beam_size, "max_seq_len": limit, "length_normalization_exponent": exponent}
        labels = {"vocab_dim": VOCAB, "bos_label": BOS, "eos_label": EOS}
        start = rf.zeros([], dtype="int32")
        return in_order(rf.beam_search(step, initial_state=start, batch_dims=[batch], **labels, **options), batch)

    table = rf.convert_to_tensor(TABLE, dims=[batch, CONTEXT, VOCAB])
    found = hypotheses(*run(backend, search, table, rf.convert_to_tensor(np.int32(limits), dims=[batch])))
    for index, limit in enumerate(limits):
        expected = plain_search(TABLE[index], limit, beam_size, exponent)
        expected += [([], -1e30)] * (beam_size - len(expected))
        assert [labels for labels, _ in found[index]] == [labels for labels, _ in expected]
        assert [score for _, score in found[index]] == pytest.approx([score for _, score in expected], rel=1e-5)


@pytest.mark.parametrize("backend", ["numpy", "graph"])
def test_a_decoder_scores_its_hypotheses_as_it_does_whole_sequences(backend):
    batch, features, vocab = rf.Dim(2, name="batch"), rf.Dim(4, name="features"), rf.Dim(6, name="vocab")
    time = rf.Dim(rf.convert_to_tensor(np.int32([2, 5]), dims=[batch]), name="time")
    source = rf.convert_to_tensor(
        np.random.default_rng(1).normal(size=[2, 5, 4]), dims=[batch, time, features], dtype="float32"
    )
    decoder = rf.TransformerDecoder(features, vocab, 8, num_layers=1, num_heads=2, share_embedding=False)
    for path, parameter in decoder.named_parameters():
        parameter.assign(parameter_value(path, parameter.batch_shape))

    def search(source):
        encoder = decoder.transform_encoder(source, axis=time)

        def step(label, state):
            logits, state = decoder(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)
            return rf.log_softmax(logits, axis=vocab), state

        state = decoder.default_initial_state(batch_dims=[batch])
        options = {"beam_size": 3, "bos_label": 0, "eos_label": 0, "max_seq_len": 4}
        return in_order(
            rf.beam_search(step, initial_state=state, batch_dims=[batch], vocab_dim=vocab, **options), batch
        )

    found = hypotheses(*run(backend, search, source, model=decoder))
    assert max(len(labels) for beam in found for labels, _ in beam) > 2
    for index, beam in enumerate(found):
        for labels, score in beam:
            targets = [*labels, 0][:4]
            axis = rf.Dim(len(targets), name="labels")
            inputs = rf.convert_to_tensor(np.int32([[0, *targets[:-1]]] * 2), dims=[batch, axis], sparse_dim=vocab)
            state, encoder = (
                decoder.default_initial_state(batch_dims=[batch]),
                decoder.transform_encoder(source, axis=time),
            )
            logits, _ = decoder(inputs, spatial_dim=axis, state=state, encoder=encoder)
            log_probs = rf.log_softmax(logits, axis=vocab).copy_transpose([batch, axis, vocab]).raw_tensor
            assert score == pytest.approx(log_probs[index, range(len(targets)), targets].sum(), abs=1e-4)


def test_lengths_in_the_state_follow_their_hypotheses():
    """The step counts the labels 2 so far in the lengths of a dim. NumPy reorders the state by other code."""
    batch = rf.Dim(3, name="batch")

    def search(table):
        def step(label, counted):
            counted = rf.Dim(counted.get_size_tensor() + rf.cast(label == 2, "int32"), name="counted")
            return rf.gather(table, indices=counted.get_size_tensor(), axis=CONTEXT), counted

        options = {"vocab_dim": VOCAB, "beam_size": 4, "bos_label": 0, "eos_label": EOS, "max_seq_len": 5}
        return in_order(rf.beam_search(step, initial_state=rf.Dim(0), batch_dims=[batch], **options), batch)

    table = rf.convert_to_tensor(TABLE, dims=[batch, CONTEXT, VOCAB])
    found, expected = ([*itertools.chain(*hypotheses(*run(each, search, table)))] for each in ("graph", "numpy"))
    assert [labels for labels, _ in found] == [labels for labels, _ in expected]
    assert [score for _, score in found] == pytest.approx([score for _, score in expected], rel=1e-5)


def test_errors():
    options = {
        "initial_state": None,
        "batch_dims": [],
        "vocab_dim": VOCAB,
        "beam_size": 2,
        "bos_label": 0,
        "max_seq_len": 3,
    }
    with pytest.raises(UserError, match="'eos_label' is 3, which is no label of vocab=3"):
        rf.beam_search(None, eos_label=3, **options)
    with pytest.raises(UserError, match="'step' must give log probabilities over"):
        rf.beam_search(lambda label, state: (rf.zeros([CONTEXT]), state), eos_label=0, **options)
