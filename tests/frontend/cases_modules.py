"""The modules on both back ends, against upstream's recorded values or a computation in plain NumPy."""

import json
from pathlib import Path

import numpy as np
import rf_models
from rf_cases import Case
from rf_models import MODELS, Inputs, as_array, parameter_value

RECORDED = json.loads(Path(rf_models.__file__).with_suffix(".json").read_text())


def as_case(name, model):
    def make(rf, d):
        module, call = model.make(rf, d, **model.options)
        return with_values(module), call

    def expected(_):
        return [np.array(values) for values in RECORDED[name]["results"]]

    # Upstream's values are those of a whole batch, which these take their statistics over or read the padding of.
    sees_padding = model.version < 29 or name in ("norm-untracked", "batch_norm_training-unmasked")
    options = {"version": model.version, "train": model.train, "sees_padding": sees_padding}
    return Case(make, inputs=Inputs, expected=expected, as_array=as_array, **options)


def with_values(module):
    for path, parameter in module.named_parameters():
        parameter.assign(parameter_value(path, parameter.batch_shape))
    return module


def parts(rf, d):
    module = rf.ModuleList(
        rf.ConformerConvBlock(d.features, kernel_size=2, norm=rf.tanh),
        rf.TransformerEncoderLayer(d.features, num_heads=2),
        rf.ParameterList(rf.Parameter([d.features])),
    )

    def call(d):
        x = module[1](module[0](d.x, spatial_dim=d.time), spatial_dim=d.time)
        return rf.sequential(x * module[2][0], rf.relu, rf.sqrt)

    return with_values(module), call


def parts_by_hand(d):
    def linear(x, name, size):
        return x @ parameter_value(f"{name}.weight", [x.shape[-1], size]) + parameter_value(f"{name}.bias", [size])

    def norm(x, name):
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return normal * parameter_value(f"{name}.scale", [6]) + parameter_value(f"{name}.bias", [6])

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    result = np.zeros([2, 7, 6])
    for row, length in enumerate([7, 4]):
        values, gates = np.split(linear(d.x.raw_tensor[row, :length], "0.positionwise_conv1", 12), 2, axis=-1)
        x = np.pad(values * sigmoid(gates), [(0, 1), (0, 0)])
        now, later = parameter_value("0.depthwise_conv.filter", [6, 1, 2])[:, 0].T
        x = np.tanh(x[:-1] * now + x[1:] * later + parameter_value("0.depthwise_conv.bias", [6]))
        x = linear(x * sigmoid(x), "0.positionwise_conv2", 6)
        heads = []
        for head in np.split(linear(norm(x, "1.self_att_layer_norm"), "1.self_att.qkv", 18), 2, axis=-1):
            query, key, value = np.split(head, 3, axis=-1)
            weights = np.exp(query @ key.T / np.sqrt(3))
            heads.append(weights / weights.sum(-1, keepdims=True) @ value)
        x = x + linear(np.concatenate(heads, -1), "1.self_att.proj", 6)
        x = x + linear(np.maximum(linear(norm(x, "1.ff_layer_norm"), "1.ff.linear_ff", 24), 0), "1.ff.linear_out", 6)
        result[row, :length] = np.sqrt(np.maximum(x * parameter_value("2.0", [6]), 0))
    return result


def decoder_in_scan(rf, d):
    """Step by step over sequences of different lengths, less the same at once. All results are zero."""
    layer = rf.build_dict(rf.TransformerDecoderLayer, self_att=rf.RelPosCausalSelfAttention, num_heads=2)
    module = rf.TransformerDecoder(None, d.vocab, d.width, num_layers=2, layer=layer)

    def call(d):
        def step(label, state):
            return module(label, spatial_dim=rf.single_step_dim, state=state)

        start, frame = module.default_initial_state(batch_dims=[d.batch]), rf.Tensor("frame", [d.batch, d.vocab])
        steps, _, _ = rf.scan(spatial_dim=d.label_time, xs=d.labels, ys=frame, initial=start, body=step)
        return steps - module(d.labels, spatial_dim=d.label_time, state=start)[0]

    return with_values(module), call


# These take the longest, and would add no layer to those of their other versions.
SKIPPED = "conformer_training-v23", "conformer_training-v24", "conformer_training-v29", "transformer_decoder-v19"
CASES = {f"module-{name}": as_case(name, model) for name, model in MODELS.items() if name not in SKIPPED}
CASES["module-parts"] = Case(parts, inputs=Inputs, expected=parts_by_hand, as_array=as_array)
CASES["module-decoder-in-scan"] = Case(decoder_in_scan, inputs=Inputs, expected=lambda d: np.zeros([2, 3, 5]))

TESTED_ELSEWHERE = {
    "test_cache.py": "Cache",
    "../pretrained/test_llama.py": "llama_folder load_llama",
    "../pretrained/test_wav2vec2.py": "load_wav2vec2",
    "../pretrained/test_whisper.py": "load_whisper",
    "test_tracing.py": "PyTracer check_py_traces_rf_to_pt_equal compare_traces",
    "modules/test_beam_search.py": "beam_search",
    "../engine/test_ctc_search.py": "ctc_search",
    "modules/test_parts.py": "ISeqFramewiseEncoder LstmState SelfAttentionBase",
}
