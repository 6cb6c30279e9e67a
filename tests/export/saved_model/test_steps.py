"""The manual's own search over `encode` and `step` finds what `search` finds with a beam of 1."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from rasr_models import DECODERS, features

from returnn_tf.export import verification
from returnn_tf.export.stepping import STEP, DecoderStepper

MANUAL = (Path(__file__).parents[3] / "docs/guide/export.md").read_text()
[GREEDY] = [block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "def greedy" in block]
CONFIGS = {
    "attention": DECODERS["attention"] + "\nnetwork['output']['unit']['output'].update(beam_size=1)"
    "\nnetwork['output']['unit']['probs'].update(bias_init=[-0.5, 0, 0, 0, 0])",
    "rf": "del network\n" + DECODERS["rf"].replace("beam_size=3", "beam_size=1"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_search(exporter, name):
    call = exporter.export(CONFIGS[name] + "\ntrain = dev = None; random_seed = 3", "--signatures", "search,step")
    assert {"serving_default", "search", "encode", "step"} <= exporter.loaded.signatures.keys()
    names = {"tf": tf, "model": exporter.loaded}
    exec(GREEDY, names)
    num_labels = 0
    for x in features(4, 6, 5):
        found = call("search", data=x[None], data_lengths=[len(x)])
        expected = found["output"][0, 0, : found["output_lengths"][0, 0]].tolist()
        assert names["greedy"](data=tf.constant(x[None]), data_lengths=tf.constant([len(x)])) == expected
        num_labels += len(expected)
    assert num_labels > 3


def joined(requests):
    """As TensorFlow Serving batches them: all inputs of a request have equally many rows, and are padded with zeros."""
    assert all(len({len(x) for x in request.values()}) == 1 for request in requests)
    batch = {}
    for name in requests[0]:
        shape = np.max([request[name].shape for request in requests], axis=0)
        parts = [request[name] for request in requests]
        batch[name] = np.concatenate([np.pad(x, [(0, 0), *((0, n) for n in (shape - x.shape)[1:])]) for x in parts])
    return batch


@pytest.mark.parametrize("name", CONFIGS)
def test_requests_can_be_batched(exporter, name):
    call, requests = exporter.export(CONFIGS[name] + "\ntrain = dev = None", "--signatures", "step"), []

    def advanced(request):
        outputs = call("step", **request)
        return request | {key: x for key, x in outputs.items() if key != "log_probs"}, outputs["log_probs"]

    for x, labels in zip(features(7, 4), ([1, 2], [3]), strict=True):
        given = call("encode", data=x[None], data_lengths=[len(x)])
        given = {key: y.repeat(len(labels), 0) for key, y in given.items() if key != "max_steps"}
        requests.append(advanced(given | {"labels": np.int32(labels)})[0])
    alone = [advanced(request) for request in requests]
    np.testing.assert_allclose(advanced(joined(requests))[1], np.concatenate([x for _, x in alone]), atol=1e-5)
    uneven = joined([requests[0], alone[1][0]])
    if name == "rf":
        with pytest.raises(tf.errors.InvalidArgumentError, match="all rows at the same step"):
            advanced(uneven)
    else:
        np.testing.assert_allclose(advanced(uneven)[1][2:], advanced(alone[1][0])[1], atol=1e-5)


def test_step_needs_a_decoder(exporter):
    assert "no top-level 'rec' layer" in exporter.refusal("", "--signatures", "step")


ENDS_EARLY = DECODERS["attention"] + "\nnetwork['output']['unit']['probs'].update(bias_init=[1, 0, 0, 0, 0])"


@pytest.mark.parametrize(
    ("config", "lost", "complaint"),
    [
        (DECODERS["attention"], "state/", "is off by"),
        (ENDS_EARLY, "end_flag", "'end_flag' differs"),
        ("del network\n" + DECODERS["rf"], "state/", "is off by"),
    ],
    ids=["cell", "end flag", "rf position"],
)
def test_a_stepper_that_loses_state_is_caught(exporter, monkeypatch, config, lost, complaint):
    """The fault is in the export before it is saved, so only the model's own search can show it."""
    step = DecoderStepper.step

    def forgetful(self, context, state, inputs):
        outputs, new = step(self, context, state, inputs)
        fixed_size = {key: x for key, x in state.items() if None not in x.shape[1:] and "axis" not in key}
        return outputs, new | {key: x for key, x in fixed_size.items() if key.startswith(lost) and key != STEP}

    monkeypatch.setattr(DecoderStepper, "step", forgetful)
    monkeypatch.setattr(verification, "LENGTHS", [(7, 4)])
    error = exporter.refusal(config + "\ntrain = dev = None", "--signatures", "step")
    assert "signatures 'encode' and 'step'" in error
    assert complaint in error
    assert not Path("out").exists()
