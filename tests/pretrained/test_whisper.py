"""A tiny random Whisper against its forward pass in NumPy."""

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
import tensorflow as tf
import tiny_whisper as tiny
from tiny_whisper import END, ENGLISH, GERMAN, NO_TIMESTAMPS, PREVIOUS, START, TRANSCRIBE, TRANSLATE

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.cli import loading
from returnn_tf.export import verification
from returnn_tf.export.saved_model.text import spelt_words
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


def test_fine_tuning_starts_from_the_files_and_hears_clips_at_their_rate(tmp_path):
    texts = ["ab", "c"]
    for name, clip in zip("xy", CLIPS, strict=True):
        soundfile.write(tmp_path / f"{name}.wav", clip[::2], 8000, "FLOAT")
    (tmp_path / "train.tsv").write_text("x.wav\tab\ny.wav\tc\n")
    whisper = rf.load_whisper(tiny.write(tmp_path, generation={"suppress_tokens": []}))
    audio = {key: value for key, value in whisper.audio_options.items() if key != "sample_rate"}
    data = {"class": "AudioFileDataset", "path": str(tmp_path / "train.tsv"), "audio": audio}

    def train_step(*, model, extern_data):
        model.loss(extern_data["data"], extern_data["classes"]).mark_as_loss("ce")

    config = {
        "extern_data": whisper.extern_data,
        "get_model": lambda **_: whisper,
        "train_step": train_step,
        "forward_step": whisper.forward_step,
        "train": data | {"targets": whisper.tokenizer, "repeat_epoch": 60},
        "whisper_language": "en",
        "optimizer": {"class": "adam"},
        "learning_rate": 0.02,
        "max_seqs": 2,
        "batch_size": 20000,
        "num_epochs": 1,
    }
    tuned = returnn_tf.train(config)
    heard = [soxr.resample(clip[::2], 8000, 16000) for clip in CLIPS]
    assert [best.text for (best,) in tuned.search(data=heard)] == texts
    with pytest.raises(UserError, match="8000, but the pretrained model was trained on audio at 16000"):
        returnn_tf.train(config, sample_rate=8000)


def test_an_exported_search_detects_the_language_and_refuses_long_clips(model, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "run_fresh", lambda function, *arguments: function(*arguments))
    model.export(tmp_path, format="onnx", signatures=["search"])
    session = onnxruntime.InferenceSession(tmp_path / "search.onnx")
    samples = np.float32([CLIPS[0], np.pad(CLIPS[1], (0, 3900), constant_values=1)])
    found = session.run(["output", "output_lengths"], {"data": samples, "data_lengths": np.int32([6400, 2500])})
    for (labels,), (length,), clip in zip(*found, CLIPS, strict=True):
        assert labels[:length].tolist() == greedy(clip, [START, language_of(clip), TRANSCRIBE, NO_TIMESTAMPS])
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"data": np.zeros([1, 6401], "float32"), "data_lengths": np.int32([6401])})


def test_a_saved_model_spells_the_tokens(folder):
    tokens = tf.constant([[START, 94, 95, 96, 94, 0], [tiny.TIME, 94, 95, tiny.TIME + 1, 0, 0]])
    texts = spelt_words(rf.load_whisper(folder).tokenizer, tokens, tf.constant([6, 4])).numpy()
    assert [text.decode() for text in texts] == ["é !", "<|0.00|> \N{REPLACEMENT CHARACTER}<|0.02|>"]


def test_commands_take_a_model_in_place_of_a_config(folder, monkeypatch):
    monkeypatch.setattr(loading, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(loading.compat, "install", lambda: None)
    settings = loading.load_config([folder], {"beam_size": "4"}).settings
    assert (settings.sample_rate, settings.beam_size) == (16000, 4)


def test_the_tokenizer(folder):
    tokenizer = rf.load_whisper(folder).tokenizer
    assert tokenizer.get_seq("!é") == [94, 0, 95, 96]
    assert tokenizer.text(tokenizer.text_tokens("<|en|>")) == "<|en|>"
    tokens = [tiny.TIME, 94, 0, tiny.TIME + 5, END]
    assert (tokenizer.get_seq_words(tokens), tokenizer.text(tokens)) == ("<|0.00|> !<|0.10|>", " !")
    assert tokenizer.get_seq_words([START, 94, 95, 96, 94, 95]) == "é \N{REPLACEMENT CHARACTER}"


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
