"""Single steps with explicit state give what the model gives for whole sequences."""

import numpy as np
import pytest
import tensorflow as tf
from nets import assert_close
from rasr_models import DECODERS, LANGUAGE_MODELS, Trained, features

from returnn_tf.engine.model import run_context
from returnn_tf.export.stepping import DecoderStepper, LanguageModelStepper
from returnn_tf.network import Mode
from returnn_tf.tensor import batch_dim


@pytest.mark.parametrize("name", ["transducer", "rf"])
def test_hypotheses_of_several_sequences_in_one_call(name, tmp_path):
    trained, sequences = Trained(tmp_path, DECODERS[name]), features(3, 5)
    wanted = [pair for n_best in trained.n_best_lists(sequences) for pair in n_best[:2]]
    graph = trained.model.resolve(Mode(losses=False, search=True), ["output"])
    stepper = DecoderStepper(graph, "output", lambda: run_context(trained.config, graph, trained.store))
    start, step = (tf.function(each, autograph=False) for each in (stepper.start, stepper.step))
    padded = np.stack([np.pad(x, [(0, 5 - len(x)), (0, 0)], constant_values=7) for x in sequences])
    context, state = start({"data": tf.constant(padded), "data_lengths": tf.constant([3, 5])})
    assert context["max_steps"].numpy().tolist() == [3, 5]

    state = {key: tf.repeat(x, 2, 0) for key, x in state.items()}
    labels, scores = np.int32([[-9, *each, *[0] * 5][:6] for _, each in wanted]), []
    for index in range(5):
        outputs, state = step(context, state, {"labels": tf.constant(labels[:, index])})
        scores.append(outputs["log_probs"].numpy()[range(4), labels[:, index + 1]])
    for row, (score, hypothesis) in enumerate(wanted):
        steps = min(len(hypothesis) + 1, [3, 5][row // 2])
        total = np.sum(scores[:steps], 0)[row]
        assert total / (steps if name == "rf" else 1) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize("name", ["lstm", "rf transformer"])
def test_a_language_model_in_pieces_with_its_rows_swapped(name, tmp_path):
    trained, words = Trained(tmp_path, LANGUAGE_MODELS[name]), np.int32([[1, 4, 2, 0, 3], [2, 2, 1, 3, 4]])
    wanted = trained.outputs(words, "delayed")
    graph = trained.model.resolve(Mode(losses=False), ["output"])
    stepper = LanguageModelStepper(
        graph,
        lambda: run_context(trained.config, graph, trained.store),
        lambda run, network: {"probs": network["output"].with_first(batch_dim).raw},
    )

    def piece(x):
        return {"delayed": tf.constant(x), "delayed_lengths": tf.constant([x.shape[1]] * 2)}

    start, step = (tf.function(each, autograph=False) for each in (stepper.start, stepper.step))
    first, state = step(*start(piece(words)), piece(words[:, :3]))
    second, _ = step({}, {key: x[::-1] for key, x in state.items()}, piece(words[::-1, 3:]))
    assert_close(list(np.concatenate([first["probs"], second["probs"][::-1]], 1)), wanted, 1e-5)
