import json

import numpy as np
import pytest
import tiny_llama
from safetensors.numpy import save_file
from tiny_llama import CONFIG
from tokenizers import Tokenizer, models, pre_tokenizers

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.pretrained import is_pretrained

TOKENS = [[3, 1, 4, 1, 5, 9], [2, 7, 8, 0, 0, 0]]
UNTIED = {**CONFIG, "tie_word_embeddings": False, "num_key_value_heads": 6}
SCALED = {**CONFIG, "num_hidden_layers": 1, "head_dim": 8}
LLAMA3 = {"low_freq_factor": 0.5, "high_freq_factor": 2, "original_max_position_embeddings": 16}
SCALINGS = [
    {"type": "linear", "factor": 2.5},
    {"rope_type": "llama3", "factor": 8, **LLAMA3},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
]
WEIGHTS = tiny_llama.random_weights(CONFIG)


@pytest.mark.parametrize(
    ("config", "backend"),
    [(CONFIG, "graph"), (CONFIG, "numpy"), (UNTIED, "numpy")]
    + [({**SCALED, "rope_scaling": scaling}, "numpy") for scaling in SCALINGS],
)
def test_logits_of_padded_prompts_and_of_a_further_step(tmp_path, config, backend):
    weights = tiny_llama.random_weights(config)
    model = rf.load_llama(tiny_llama.write(tmp_path, config, weights))
    batch, vocab = rf.Dim(2, name="batch"), model.vocab_dim
    time = rf.Dim(rf.convert_to_tensor(np.int32([6, 3]), dims=[batch]), name="time")

    def forward(tokens):
        logits, state = model(tokens, spatial_dim=time, state=model.default_initial_state(batch_dims=[batch]))
        step, _ = model(rf.gather(tokens, indices=1, axis=time), spatial_dim=rf.single_step_dim, state=state)
        return logits.copy_transpose([batch, time, vocab]), step.copy_transpose([batch, vocab])

    tokens = rf.convert_to_tensor(np.int32(TOKENS), dims=[batch, time], sparse_dim=vocab)
    logits, step = (rf.compile(forward, tokens, model=model) if backend == "graph" else forward)(tokens)
    for index, length in enumerate([6, 3]):
        expected = tiny_llama.logits(config, weights, [*TOKENS[index][:length], TOKENS[index][1]])
        np.testing.assert_allclose(logits.raw_tensor[index, :length], expected[:-1], atol=1e-4)
        np.testing.assert_allclose(step.raw_tensor[index], expected[-1], atol=1e-4)
    assert ("logits.weight" in dict(model.named_parameters())) == (config is UNTIED)


def test_shards_and_the_newer_config_format(tmp_path):
    config = {**CONFIG, "rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}
    del config["rope_theta"]
    files = {name: f"part{index % 2}.safetensors" for index, name in enumerate(WEIGHTS)}
    for file in set(files.values()):
        save_file({name: WEIGHTS[name].astype("float16") for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert rf.llama_folder(str(tmp_path)) == tmp_path
    model = rf.load_llama(str(tmp_path))
    assert model.layers[1].self_att.rope_frequencies == pytest.approx([1, 77**-0.5])
    np.testing.assert_allclose(
        model.logits.weight.raw_tensor, WEIGHTS["model.embed_tokens.weight"].astype(float), atol=1e-6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2"}, "model_type = 'qwen2'"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 8}}, "rope_type = 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "a positive number as 'low_freq_factor'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "attention_bias = True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "12"}, "a positive number as 'hidden_size'"),
        ({"intermediate_size": 8}, r"gate_proj.weight' has the shape \[7, 12\], but config.json asks for \[8, 12\]"),
        ({"tie_word_embeddings": False}, "lack the tensor 'lm_head.weight'"),
        ({"num_hidden_layers": 1}, "no use for its tensor 'layers.1"),
    ],
)
def test_refuses_by_name(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        rf.load_llama(tiny_llama.write(tmp_path, {**CONFIG, **change}, WEIGHTS))


def test_bad_files(tmp_path):
    tiny_llama.write(tmp_path, CONFIG, {**WEIGHTS, "model.norm.weight": np.ones(12, "int8")})
    with pytest.raises(UserError, match="has the type I8"):
        rf.load_llama(tmp_path)
    with pytest.raises(UserError, match="it has 11 labels"):
        rf.load_llama(tmp_path, vocab_dim=rf.Dim(12))
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(UserError, match=r"cannot read model\.safetensors"):
        rf.load_llama(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json', line 1:\n  this is not JSON"):
        rf.load_llama(tmp_path)
    with pytest.raises(UserError, match="is not a folder"):
        rf.load_llama(tmp_path / "missing")


def test_load_gives_logits_and_continuations_of_a_folder_that_is_gone_by_then(tmp_path):
    config = {**UNTIED, "num_hidden_layers": 1, "head_dim": 8, "rope_scaling": SCALINGS[2]}
    words = ["end", *"abcdefghij"]
    weights = tiny_llama.random_weights(config)
    prompts = [[3, 1, 4], [2]]
    greedy = [tiny_llama.greedy(config, weights, prompt, 5) for prompt in prompts]
    other_end = greedy[0][-1]
    tiny_llama.write(tmp_path, {**config, "eos_token_id": [0, other_end]}, weights)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = returnn_tf.load(tmp_path, max_new_tokens=5)
    (tmp_path / "model.safetensors").unlink()
    for prompt, logits in zip(prompts, model.forward(data=["c a d", [2]]), strict=True):
        np.testing.assert_allclose(logits, tiny_llama.logits(config, weights, prompt), atol=1e-4)
    for tokens, [best] in zip(greedy, model.search(data=prompts), strict=True):
        tokens = tokens[: tokens.index(other_end)] if other_end in tokens else tokens
        assert (best.labels, best.text) == (tokens, " ".join(words[token] for token in tokens))
    with pytest.raises(UserError, match="a prompt is empty"):
        model.search(data=[[1], []])


def test_int8_leaves_the_parameters_as_they_are_stored(tmp_path):
    config = {**UNTIED, "num_hidden_layers": 1}
    weights = tiny_llama.random_weights(config)
    model = returnn_tf.load(tiny_llama.write(tmp_path, config, weights), weights_dtype="int8")
    rounded = {name: values.astype("float32") for name, values in weights.items()}
    for name in (name for name in rounded if "proj" in name or "lm_head" in name):
        scales = np.abs(rounded[name]).max(1, keepdims=True) / np.float32(127)
        rounded[name] = np.round(rounded[name] / scales) * scales
    expected = tiny_llama.logits(config, rounded, TOKENS[0])
    assert np.abs(expected - tiny_llama.logits(config, weights, TOKENS[0])).max() > 0.01
    np.testing.assert_allclose(model.forward(data=TOKENS[:1])[0], expected, atol=1e-3)
    np.testing.assert_array_equal(model.parameters["logits/weight/param"].T, weights["lm_head.weight"].astype(float))
    np.testing.assert_allclose(model.forward(data=TOKENS[:1])[0], expected, atol=1e-3)


def test_a_file_that_changes_before_it_is_read_is_an_error(tmp_path):
    model = rf.load_llama(tiny_llama.write(tmp_path, CONFIG, WEIGHTS))
    with open(tmp_path / "model.safetensors", "r+b") as file:
        file.truncate(100)
    with pytest.raises(UserError, match="it has changed since the model was loaded"):
        model.final_layer_norm.scale.array()


def test_a_config_for_fine_tuning_does_not_fall_back_on_the_pretrained_weights(tmp_path):
    decoder = rf.load_llama(tiny_llama.write(tmp_path, CONFIG, WEIGHTS))
    config = {"get_model": lambda **_: decoder, "extern_data": {"data": {"dim": 11, "sparse": True}}}
    returnn_tf.load(config)
    with pytest.raises(UserError, match="there is no checkpoint"):
        returnn_tf.load(config, model=str(tmp_path / "tuned"))
    decoder.final_layer_norm.scale.initial = 1.0
    with pytest.raises(UserError, match="there is no checkpoint"):
        returnn_tf.load(config)


def test_names_of_models_are_told_from_paths_of_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "setups").mkdir()
    assert is_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert not any(map(is_pretrained, ["setups/typo", "setups", "typo/a.config", "a.config", "a/b/c", "./a", "/a"]))
    (tmp_path / "setups/config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="its model_type 'bert' is not supported"):
        returnn_tf.load("setups")
