"""A tiny Llama in Hugging Face's files, and its forward pass in plain NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 11,
    "hidden_size": 12,
    "intermediate_size": 7,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "rms_norm_eps": 0.05,
    "rope_theta": 30,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}


def random_weights(config):
    width, hidden, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config["head_dim"] * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width], "self_attn.o_proj": [width, queries]}
    layer |= {f"self_attn.{name}_proj": [rows, width] for name, rows in [("q", queries), ("k", keys), ("v", keys)]}
    layer |= {"mlp.gate_proj": [hidden, width], "mlp.up_proj": [hidden, width], "mlp.down_proj": [width, hidden]}
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {"model.embed_tokens": [vocab, width], "model.norm": [width]}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": [vocab, width]}
    random = np.random.default_rng(1)
    return {f"{name}.weight": random.normal(0, 0.6, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}


def write(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def rotations(config):
    """The frequency of each pair of features, and the factor of what is turned. YaRN has its default settings."""
    size, scaling = config["head_dim"], config.get("rope_scaling", {})
    kind, factor = scaling.get("rope_type", scaling.get("type")), scaling.get("factor", 1)
    plain = [config["rope_theta"] ** (-2 * pair / size) for pair in range(size // 2)]
    if kind in (None, "linear"):
        return np.array(plain) / factor, 1
    turns = [scaling["original_max_position_embeddings"] * frequency / (2 * np.pi) for frequency in plain]
    if kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = [min(max((count - low) / (high - low), 0), 1) for count in turns]
    else:
        last_fast = max(pair for pair, count in enumerate(turns) if count >= 32 or pair == 0)
        first_slow = min(pair for pair, count in enumerate(turns) if count <= 1)
        kept = [min(max((first_slow - pair) / (first_slow - last_fast), 0), 1) for pair in range(size // 2)]
    mixed = [share * each + (1 - share) * each / factor for share, each in zip(kept, plain, strict=True)]
    return mixed, 1 + 0.1 * np.log(factor) if kind == "yarn" else 1


def logits(config, weights, tokens):
    """For one sequence: [tokens, vocabulary]."""
    size, count = config["head_dim"], len(tokens)
    frequencies, amplitude = rotations(config)
    angles = np.outer(np.arange(count), frequencies)

    def w(name):
        return weights[f"{name}.weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w(name)

    def turned(head):
        return (head[:, : size // 2] + 1j * head[:, size // 2 :]) * amplitude * np.exp(1j * angles)

    x = w("model.embed_tokens")[tokens]
    for at in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = ((h @ w(f"{at}.self_attn.{name}_proj").T).reshape(count, -1, size).swapaxes(0, 1) for name in "qkv")
        heads = []
        for index, query in enumerate(q):
            group = index * len(k) // len(q)
            shares = np.tril(np.exp((turned(query) @ turned(k[group]).conj().T).real / np.sqrt(size)))
            heads.append(shares / shares.sum(-1, keepdims=True) @ v[group])
        x = x + np.concatenate(heads, -1) @ w(f"{at}.self_attn.o_proj").T
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (h @ w(f"{at}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w(f"{at}.mlp.down_proj").T
    return norm(x, "model.norm") @ w("model.embed_tokens" if config["tie_word_embeddings"] else "lm_head").T


def greedy(config, weights, prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        if (token := int(logits(config, weights, tokens)[-1].argmax())) == config["eos_token_id"]:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
