"""Searches on all back ends, against plain searches in NumPy."""

import functools

import numpy as np
from path_sums import log_softmax
from rf_cases import Case
from rf_models import parameter_value
from transducer_paths import pruned

LENGTHS = [9, 4, 7]


def with_values(module):
    for path, parameter in module.named_parameters():
        parameter.assign(parameter_value(path, parameter.batch_shape))
    return module


def transducer(rf, d):
    prediction = rf.build_dict(rf.ContextPredictionNetwork, context_size=2)
    features = rf.Dim(4, name="features")
    module = rf.Transducer(features, d.v, prediction=prediction, prediction_dim=5, joint_dim=8, blank_index=5)

    def call(d):
        frames, _ = rf.replace_dim(d.x, in_dim=d.f, out_dim=features)
        return module.search(frames, in_spatial_dim=d.t, beam_size=2, max_labels_per_frame=2).scores

    return with_values(module), call


def transducer_by_hand(d):
    def log_probs(frames, frame, labels):
        context = enumerate([5, *labels][:-3:-1])
        embedded = sum(parameter_value(f"prediction.embeddings.{n}.weight", [6, 5])[label] for n, label in context)
        hidden = np.maximum(embedded, 0) @ parameter_value("joint.prediction_projection.weight", [5, 8])
        hidden += frames[frame] @ parameter_value("joint.encoder_projection.weight", [4, 8])
        hidden = np.tanh(hidden + parameter_value("joint.encoder_projection.bias", [8]))
        logits = hidden @ parameter_value("joint.logits.weight", [8, 6]) + parameter_value("joint.logits.bias", [6])
        return log_softmax(logits)

    rows = zip(d.x.raw_tensor, LENGTHS, strict=True)
    return np.array([[s for _, s in pruned(functools.partial(log_probs, x), n, 5, 2, 2)] for x, n in rows])


CASES = {"transducer search": Case(transducer, expected=transducer_by_hand)}

TESTED_ELSEWHERE = {
    "modules/test_transducer.py": "JointNetwork LstmPredictionNetwork ContextPredictionNetwork ShallowFusion "
    "transducer_search",
    "modules/test_fusion.py": "CtcPrefixScorer",
}
