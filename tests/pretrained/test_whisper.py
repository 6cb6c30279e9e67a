"""A tiny random Whisper against its forward pass in NumPy."""

import numpy as np
import pytest
import tiny_whisper as tiny
from tiny_whisper import END, ENGLISH, GERMAN, NO_TIMESTAMPS, PREVIOUS, START, TRANSCRIBE, TRANSLATE

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.pretrained.whisper.windows import WindowDecoder
from returnn_tf.speech.dtw import label_spans

RANDOM = np.random.default_rng(0)
CLIPS = [np.float32(RANDOM.normal(size=size) * np.linspace(0, gain, size)) for size, gain in [(6400, 1), (2500, 0.01)]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def model(folder):
    return returnn_tf.load(folder)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def next_log_probs(clip, start, text):
    logits = tiny.forward(clip, [*start, *text])[0][-1]
    logits[tiny.GENERATION["suppress_tokens"] + ([] if text else tiny.GENERATION["begin_suppress_tokens"])] = -np.inf
    return log_softmax(logits)


def greedy(clip, start):
    text = []
    while len(start + text) < 16 and (token := int(next_log_probs(clip, start, text).argmax())) != END:
        text.append(token)
    return text


def language_of(clip):
    return ENGLISH + int(tiny.forward(clip, [START])[0][0, ENGLISH : GERMAN + 1].argmax())


def as_batch(rows, dtype):
    time = rf.Dim(rf.convert_to_tensor(np.int32([len(row) for row in rows]), dims=[rf.batch_dim]), name="time")
    padded = [np.pad(row, (0, max(map(len, rows)) - len(row)), constant_values=1) for row in rows]
    return rf.convert_to_tensor(np.array(padded, dtype), dims=[rf.batch_dim, time])


def test_logits_and_their_limits(model):
    found = model.forward(data=CLIPS, classes=["<|startoftranscript|><|de|>!#", [START] * 16])
    for logits, clip, tokens in zip(found, CLIPS, [[START, GERMAN, 0, 2], [START] * 16], strict=True):
        np.testing.assert_allclose(logits, tiny.forward(clip, tokens)[0], atol=1e-4)
    with pytest.raises(UserError, match=r"at most 0\.4 seconds at once\. Use transcribe"):
        model.forward(data=[np.zeros(6401)], classes=[[START]])
    with pytest.raises(UserError, match="at most 16 tokens"):
        model.forward(data=CLIPS[:1], classes=[[START] * 17])


def test_what_the_recognizer_gets_of_a_window(model):
    with model._scope.entered():
        found = WindowDecoder(model._runtime.module, model._runtime).decode(CLIPS)
    for decoded, clip in zip(found, CLIPS, strict=True):
        start = [START, language_of(clip), TRANSCRIBE, NO_TIMESTAMPS]
        text = greedy(clip, start)
        assert (decoded.tokens.tolist(), decoded.language) == (text, start[1])
        logits, attention = tiny.forward(clip, start + text)
        assert decoded.no_speech == pytest.approx(np.exp(log_softmax(logits[0]))[tiny.NO_SPEECH], rel=1e-3)
        expected = [np.exp(log_softmax(logits[3 + i, :END]))[token] for i, token in enumerate(text) if token < END]
        np.testing.assert_allclose(decoded.probabilities[decoded.tokens < END], expected, rtol=1e-3)
        frames = -(-len(clip) // 320)
        heads = np.array([attention[layer][head, 3:, :frames] for layer, head in tiny.GENERATION["alignment_heads"]])
        heads /= heads.sum(-1, keepdims=True)
        similarity = ((heads - heads.mean(1, keepdims=True)) / heads.std(1, keepdims=True)).mean(0)
        around = np.lib.stride_tricks.sliding_window_view(np.pad(similarity, [(0, 0), (3, 3)], "symmetric"), 7, axis=1)
        np.testing.assert_allclose(decoded.spans[:, 0], label_spans(np.median(around, -1))[:-1, 0] * 0.02)


def test_a_beam_with_a_prompt_a_language_and_a_task_runs_on_the_fused_step(folder):
    model = returnn_tf.load(folder, beam_size=3, whisper_prompt="#!", whisper_language="de", whisper_task="translate")
    start = [PREVIOUS, 94, 2, 0, START, GERMAN, TRANSLATE, NO_TIMESTAMPS]
    for hypotheses, clip in zip(model.search(data=CLIPS), CLIPS, strict=True):
        assert len({tuple(each.labels) for each in hypotheses}) == 3
        for each in hypotheses:
            tokens = [*each.labels, END][:8]
            total = sum(next_log_probs(clip, start, tokens[:i])[token] for i, token in enumerate(tokens))
            assert each.score == pytest.approx(total / (len(each.labels) + 1), abs=1e-4)
    (inference,) = model._traces.values()
    (loop,) = (
        each for each in inference.step.tf_graph.as_graph_def().library.function if "body" in each.signature.name
    )
    ops = [node.op for node in loop.node_def]
    assert ops.count("ReturnnFusedStep") == 1
    assert not {"MatMul", "BatchMatMulV2", "Einsum", "Softmax", "Transpose", "ReturnnAttention"} & set(ops)


def test_a_model_for_english_only_has_no_tokens_for_language_and_task(tmp_path):
    whisper = rf.load_whisper(tiny.write(tmp_path, generation=tiny.GENERATION | {"is_multilingual": False}))
    found = whisper.search(as_batch(CLIPS[1:], "float32"))
    assert found.labels.raw_tensor.ravel().tolist() == greedy(CLIPS[1], [START, NO_TIMESTAMPS])
    for keys in [{"whisper_language": "de"}, {"whisper_task": "translate"}]:
        with rf.use_config(Config(keys)), pytest.raises(UserError, match="only English"):
            whisper.request()


def test_the_loss_covers_the_start_the_text_and_the_end_but_no_prompt(folder):
    whisper, texts = rf.load_whisper(folder), [[5], [7, 8, 9]]
    inputs = as_batch(CLIPS, "float32"), as_batch(texts, "int32")
    with pytest.raises(UserError, match="whisper_language"):
        whisper.loss(*inputs)
    with rf.use_config(Config({"whisper_language": "de", "whisper_prompt": "!"})):
        losses = whisper.loss(*inputs)
    totals = rf.reduce_sum(losses, axis=losses.remaining_dims(rf.batch_dim)).raw_tensor
    for total, clip, text in zip(totals, CLIPS, texts, strict=True):
        tokens = [PREVIOUS, 94, 0, START, GERMAN, TRANSCRIBE, NO_TIMESTAMPS, *text, END]
        log_probs = log_softmax(tiny.forward(clip, tokens)[0])
        assert total == pytest.approx(-sum(log_probs[i - 1, tokens[i]] for i in range(4, len(tokens))), abs=1e-3)


def test_the_tokenizer(folder):
    tokenizer = rf.load_whisper(folder).tokenizer
    assert tokenizer.get_seq("!é") == [94, 0, 95, 96]
    assert tokenizer.text(tokenizer.text_tokens("<|en|>")) == "<|en|>"
    tokens = [tiny.TIME, 94, 0, tiny.TIME + 5, END]
    assert (tokenizer.get_seq_labels(tokens), tokenizer.get_seq_words(tokens)) == ("<|0.00|> !<|0.10|>", "!")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"whisper_language": "german"}, "whisper_language.*language code 'german'"),
        ({"whisper_task": "summarize"}, "whisper_task.*'summarize'"),
        ({"whisper_prompt": "1234567"}, "whisper_prompt.*8 tokens.*at most 7"),
    ],
)
def test_wrong_keys(folder, keys, message):
    with rf.use_config(Config(keys)), pytest.raises(UserError, match=f"(?s){message}"):
        rf.load_whisper(folder).request()


@pytest.mark.parametrize(
    ("config", "generation", "message"),
    [
        ({"activation_function": "relu"}, {}, "activation_function = 'relu'"),
        ({"num_mel_bins": 128}, {}, r"conv1.weight' has the shape \[12, 10, 3\]"),
        ({"decoder_layers": 1}, {"alignment_heads": None}, "no use for its tensor 'decoder.layers.1"),
        ({}, {"alignment_heads": [[2, 0]]}, r"\[2, 0\] in 'alignment_heads'"),
        ({}, {"suppress_tokens": [500]}, "list of tokens as 'suppress_tokens'"),
        ({}, {"repetition_penalty": 1.2}, "repetition_penalty = 1.2"),
    ],
)
def test_wrong_files(tmp_path, config, generation, message):
    tiny.write(tmp_path, tiny.CONFIG | config, tiny.GENERATION | generation, tiny.random_weights())
    with pytest.raises(UserError, match=message):
        rf.load_whisper(tmp_path)
