"""A tiny Whisper in Hugging Face's files, and its forward pass in plain NumPy."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

RATE, FRAME, STEP, WINDOW = 16000, 400, 160, 6400
BYTES = [chr(byte) for byte in range(33, 127)] + ["Ġ", "Ã", "©"]  # As tokenizer.json writes a space, and those of é.
SPECIAL = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, TIME = range(97, 108)
CONFIG = {
    "model_type": "whisper",
    "vocab_size": TIME + 21,
    "num_mel_bins": 10,
    "d_model": 12,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 7,
    "max_source_positions": 20,
    "decoder_layers": 2,
    "decoder_attention_heads": 3,
    "decoder_ffn_dim": 9,
    "max_target_positions": 16,
}
GENERATION = {
    "suppress_tokens": [*range(0, 97, 3), *range(START, NO_TIMESTAMPS)],
    "begin_suppress_tokens": [*range(1, 97, 3), END],
    "max_initial_timestamp_index": 4,
    "alignment_heads": [[0, 2], [1, 0], [1, 1]],
}


def random_weights(config=CONFIG):
    width = config["d_model"]
    shapes = {
        "encoder.conv1": [width, config["num_mel_bins"], 3],
        "encoder.conv2": [width, width, 3],
        "encoder.embed_positions": [config["max_source_positions"], width],
        "decoder.embed_positions": [config["max_target_positions"], width],
        "decoder.embed_tokens": [config["vocab_size"], width],
    }
    for part, attentions in [("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])]:
        hidden = config[f"{part}_ffn_dim"]
        layer = {"fc1": [hidden, width], "fc2": [width, hidden], "final_layer_norm": [width]}
        layer |= {f"{each}.{name}_proj": [width, width] for each in attentions for name in ("q", "k", "v", "out")}
        layer |= {f"{each}_layer_norm": [width] for each in attentions}
        shapes |= {f"{part}.layers.{i}.{name}": layer[name] for i in range(config[f"{part}_layers"]) for name in layer}
        shapes[f"{part}.layer_norm"] = [width]
    random = np.random.default_rng(3)
    weights = {f"model.{name}.weight": random.normal(len(shape) == 1, 0.4, shape) for name, shape in shapes.items()}
    biased = [name for name in shapes if "embed" not in name and "k_proj" not in name]
    weights |= {f"model.{name}.bias": random.normal(0, 0.1, shapes[name][0]) for name in biased}
    return {name: values.astype(np.float16) for name, values in weights.items()}


def write(folder, config=CONFIG, generation=GENERATION, weights=None):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": END + index, "content": f"<|{name}|>", "special": True, **flags}
            for index, name in enumerate(SPECIAL.split())
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(BYTES)}, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in [("config", config), ("generation_config", generation), ("tokenizer", tokenizer)]:
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(random_weights(config) if weights is None else weights, folder / "model.safetensors")
    return folder


def log_mel(samples, bands):
    """[frames, bands], with Slaney's filters."""
    padded = np.pad(np.pad(samples.astype(float), (0, WINDOW - len(samples))), FRAME // 2, "reflect")
    frames = [padded[start : start + FRAME] * np.hanning(FRAME + 1)[:-1] for start in range(0, WINDOW, STEP)]
    mels = np.linspace(0, 15 + 27 * math.log(8, 6.4), bands + 2)
    edges, hertz = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27)), np.arange(201)[:, None] * 40
    rising, falling = (hertz - edges[:-2]) / np.diff(edges)[:-1], (edges[2:] - hertz) / np.diff(edges)[1:]
    filters = np.minimum(rising, falling).clip(0) * 2 / (edges[2:] - edges[:-2])
    levels = np.log10((np.abs(np.fft.rfft(frames)) ** 2 @ filters).clip(1e-10))
    return (levels.clip(levels.max() - 8) + 4) / 4


def forward(samples, tokens, config=CONFIG):
    """For one clip: the logits [tokens, vocabulary], and each layer's cross-attention [heads, tokens, frames]."""
    weights = {name.removeprefix("model."): x.astype(float) for name, x in random_weights(config).items()}
    cross_attention = []

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def gelu(x):
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    def conv(x, name, stride):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(1, 1), (0, 0)]), 3, axis=0)[::stride]
        return gelu(np.einsum("tik,oik->to", windows, weights[f"{name}.weight"]) + weights[f"{name}.bias"])

    def attention(x, name, heads, source=None, causal=False):
        x = norm(x, f"{name}_layer_norm")
        inputs = {"q": x, "k": x if source is None else source, "v": x if source is None else source}
        q, k, v = (np.stack(np.split(linear(y, f"{name}.{key}_proj"), heads, -1)) for key, y in inputs.items())
        shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1]))
        shares = np.tril(shares) if causal else shares
        shares /= shares.sum(-1, keepdims=True)
        if source is not None:
            cross_attention.append(shares)
        return linear(np.concatenate(shares @ v, -1), f"{name}.out_proj")

    def transformer(x, part, encoded=None):
        x, heads = x + weights[f"{part}.embed_positions.weight"][: len(x)], config[f"{part}_attention_heads"]
        for at in (f"{part}.layers.{index}" for index in range(config[f"{part}_layers"])):
            x = x + attention(x, f"{at}.self_attn", heads, causal=encoded is not None)
            x = x if encoded is None else x + attention(x, f"{at}.encoder_attn", heads, encoded)
            x = x + linear(gelu(linear(norm(x, f"{at}.final_layer_norm"), f"{at}.fc1")), f"{at}.fc2")
        return norm(x, f"{part}.layer_norm")

    x = conv(conv(log_mel(samples, config["num_mel_bins"]), "encoder.conv1", 1), "encoder.conv2", 2)
    embedding = weights["decoder.embed_tokens.weight"]
    return transformer(embedding[tokens], "decoder", transformer(x, "encoder")) @ embedding.T, cross_attention
