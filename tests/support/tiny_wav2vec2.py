"""A tiny wav2vec 2.0 in Hugging Face's files, and its forward pass in plain NumPy."""

import itertools
import json
import math

import numpy as np
from safetensors.numpy import save_file

POST_NORM = {
    "model_type": "wav2vec2",
    "vocab_size": 6,
    "pad_token_id": 1,
    "conv_dim": [5, 7],
    "conv_kernel": [10, 3],
    "conv_stride": [5, 2],
    "conv_bias": False,
    "feat_extract_norm": "group",
    "do_stable_layer_norm": False,
    "hidden_size": 12,
    "intermediate_size": 9,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "layer_norm_eps": 0.01,
}
PRE_NORM = POST_NORM | {
    "conv_bias": True,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
    "num_conv_pos_embeddings": 5,
}
TOKENS = ["A", "<pad>", "|", "B", "C", "'"]
POSITIONS = "wav2vec2.encoder.pos_conv_embed.conv"


def random_weights(config):
    width, hidden, taps = config["hidden_size"], config["intermediate_size"], config["num_conv_pos_embeddings"]
    with_bias, shapes, inputs = {}, {}, 1
    for index, (channels, size) in enumerate(zip(config["conv_dim"], config["conv_kernel"], strict=True)):
        at = f"feature_extractor.conv_layers.{index}"
        shapes[f"wav2vec2.{at}.conv.weight"] = [channels, inputs, size]
        shapes |= {f"wav2vec2.{at}.conv.bias": [channels]} if config["conv_bias"] else {}
        with_bias |= {f"{at}.layer_norm": [channels]} if index == 0 or config["feat_extract_norm"] == "layer" else {}
        inputs = channels
    with_bias |= {"feature_projection.layer_norm": [inputs], "feature_projection.projection": [width, inputs]}
    with_bias |= {"encoder.layer_norm": [width]}
    for at in (f"encoder.layers.{index}" for index in range(config["num_hidden_layers"])):
        with_bias |= {f"{at}.attention.{name}_proj": [width, width] for name in ("q", "k", "v", "out")}
        with_bias |= {f"{at}.layer_norm": [width], f"{at}.final_layer_norm": [width]}
        with_bias[f"{at}.feed_forward.intermediate_dense"] = [hidden, width]
        with_bias[f"{at}.feed_forward.output_dense"] = [width, hidden]
    with_bias = {f"wav2vec2.{name}": shape for name, shape in with_bias.items()}
    for name, shape in (with_bias | {"lm_head": [config["vocab_size"], width]}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes[f"{POSITIONS}.weight_v"] = [width, width // config["num_conv_pos_embedding_groups"], taps]
    shapes |= {f"{POSITIONS}.weight_g": [1, 1, taps], f"{POSITIONS}.bias": [width]}
    random = np.random.default_rng(2)
    weights = {name: random.normal(0, 0.1 if "bias" in name else 0.4, shape) for name, shape in shapes.items()}
    return {name: np.float32(values + name.endswith("norm.weight")) for name, values in weights.items()}


def write(folder, config, weights, **preprocessor):
    files = {"config": config, "preprocessor_config": {"sampling_rate": 8000, **preprocessor}}
    files["vocab"] = {token: index for index, token in enumerate(TOKENS)}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(weights, folder / "model.safetensors")
    return folder


def encoding(config, weights, samples, normalize=True):
    """For one clip that has at least one frame: [frames, hidden_size]."""
    w = {name.removeprefix("wav2vec2."): values.astype(float) for name, values in weights.items()}
    epsilon, heads = config["layer_norm_eps"], config["num_attention_heads"]

    def standard(x, axis, epsilon):
        return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)

    def norm(x, at, axis=-1, epsilon=epsilon):
        return standard(x, axis, epsilon) * w[f"{at}.weight"] + w[f"{at}.bias"]

    def linear(x, at):
        return x @ w[f"{at}.weight"].T + w[f"{at}.bias"]

    def gelu(x):
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    def convolved(x, filters, stride=1):
        windows = np.lib.stride_tricks.sliding_window_view(x, filters.shape[-1], axis=0)[::stride]
        return np.einsum("tck,ock->to", windows, filters)

    def attention(x, at):
        q, k, v = (linear(x, f"{at}.{name}_proj").reshape(len(x), heads, -1) for name in "qkv")
        shares = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        return linear(mixed.reshape(x.shape), f"{at}.out_proj")

    def feed_forward(x, at):
        return linear(gelu(linear(x, f"{at}.intermediate_dense")), f"{at}.output_dense")

    x = np.asarray(samples, float)[:, None]
    x = standard(x, 0, 1e-7) if normalize else x
    for index, stride in enumerate(config["conv_stride"]):
        at = f"feature_extractor.conv_layers.{index}"
        x = convolved(x, w[f"{at}.conv.weight"], stride) + w.get(f"{at}.conv.bias", 0)
        if f"{at}.layer_norm.weight" in w:
            x = norm(x, f"{at}.layer_norm", 0 if config["feat_extract_norm"] == "group" else 1, 1e-5)
        x = gelu(x)
    x = linear(norm(x, "feature_projection.layer_norm"), "feature_projection.projection")

    length, direction, bias = (w[f"encoder.pos_conv_embed.conv.{name}"] for name in ("weight_g", "weight_v", "bias"))
    filters, groups = length * direction / np.sqrt((direction**2).sum((0, 1))), config["num_conv_pos_embedding_groups"]
    padded = np.pad(x, [[filters.shape[-1] // 2] * 2, [0, 0]])
    positions = np.hstack(list(map(convolved, np.hsplit(padded, groups), np.split(filters, groups))))
    x = x + gelu(positions[: len(x)] + bias)

    is_pre_norm = config["do_stable_layer_norm"]
    x = x if is_pre_norm else norm(x, "encoder.layer_norm")
    for at in (f"encoder.layers.{index}" for index in range(config["num_hidden_layers"])):
        for part, name in [(attention, "layer_norm"), (feed_forward, "final_layer_norm")]:
            own, its_norm = f"{at}.{part.__name__}", f"{at}.{name}"
            x = x + part(norm(x, its_norm), own) if is_pre_norm else norm(x + part(x, own), its_norm)
    return norm(x, "encoder.layer_norm") if is_pre_norm else x


def logits(config, weights, samples, normalize=True):
    return encoding(config, weights, samples, normalize) @ weights["lm_head.weight"].T + weights["lm_head.bias"]


def greedy_text(logits):
    tokens = [TOKENS[label] for label, _ in itertools.groupby(logits.argmax(-1))]
    return " ".join("".join(tokens).replace("<pad>", "").replace("|", " ").split())
