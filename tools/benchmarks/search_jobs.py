"""The searches of bench_search.py, in returnn_tf and in CTranslate2. Each runs in a process of its own.

Usage: search_jobs.py ours|peer|convert translation|llama DTYPE FOLDER ROUNDS. It prints the times as JSON.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

LLAMA, LLAMA_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
LLAMA_UNUSED_LABEL = 5  # as the end label, so that no search ends early
SENTENCES, WORDS, BEAM = 8, 30, 12
LAYERS, WIDTH, HEADS, VOCAB = 6, 512, 8, 8000

Search = Callable[[int], list[int]]
"""Searches one batch for so many steps, and gives the lengths of the hypotheses."""


def translation_flops() -> float:
    """Those of the products with weights."""
    encoder = SENTENCES * WORDS * LAYERS * (12 + 2) * WIDTH**2  # with the decoder's keys and values
    decoder = SENTENCES * BEAM * WORDS * (LAYERS * 14 * WIDTH**2 + WIDTH * VOCAB)
    return 2 * (encoder + decoder)


def source_labels(steps: int) -> np.ndarray:
    return np.random.default_rng(0).integers(3, VOCAB, (SENTENCES, steps), np.int32)


def ours(model: str, dtype: str) -> Search:
    """The length of the input says how many steps to take. Of the Llama's input, only the first token is read."""
    from returnn_tf.base.cpus import num_threads
    from returnn_tf.base.memory import keep_freed_memory, share_heaps
    from returnn_tf.cli.loading import import_tensorflow_quietly

    keep_freed_memory()  # These three are as in the command.
    import_tensorflow_quietly()
    share_heaps(num_threads())

    import returnn_tf
    import returnn_tf.frontend as rf

    time_dim, is_llama = rf.Dim(None, name="time"), model == "llama"
    llama = rf.load_llama(LLAMA) if is_llama else None
    vocab = llama.vocab_dim if llama else rf.Dim(VOCAB, name="vocab")

    def get_model(**_: Any) -> rf.Module:
        parts = rf.Module()
        if llama:
            parts.decoder = llama
            return parts
        width = rf.Dim(WIDTH, name="model")
        parts.encoder = rf.TransformerEncoder(vocab, width, num_layers=LAYERS, num_heads=HEADS)
        parts.decoder = rf.TransformerDecoder(width, vocab, width, num_layers=LAYERS, num_heads=HEADS)
        return parts

    def forward_step(*, model: Any, extern_data: rf.TensorDict, **_: Any) -> None:
        labels, decoder, encoder = extern_data["data"], model.decoder, None
        if not is_llama:
            encoder = decoder.transform_encoder(model.encoder(labels, spatial_dim=time_dim), axis=time_dim)

        def step(label: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, rf.State]:
            logits, state = decoder(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)
            return rf.log_softmax(logits, axis=vocab), state

        found = rf.beam_search(
            step,
            initial_state=decoder.default_initial_state(batch_dims=[rf.batch_dim]),
            batch_dims=[rf.batch_dim],
            vocab_dim=vocab,
            beam_size=1 if is_llama else BEAM,
            bos_label=rf.gather(labels, indices=0, axis=time_dim) if is_llama else 1,
            eos_label=LLAMA_UNUSED_LABEL if is_llama else 2,
            max_seq_len=time_dim.get_size_tensor(),
        )
        found.spatial_dim.get_size_tensor().mark_as_default_output()

    data = {"dims": [rf.batch_dim, time_dim], "sparse_dim": vocab, "dtype": "int32"}
    config = {"extern_data": {"data": data}, "get_model": get_model, "forward_step": forward_step}
    settings = {"behavior_version": 24, "allow_random_model_init": True, "batch_size": 10**6, "weights_dtype": dtype}
    loaded = returnn_tf.load(config | settings)
    return lambda steps: np.ravel(loaded.forward(data=list(source_labels(steps)[: 1 if is_llama else None]))).tolist()


def peer(model: str, dtype: str, folder: str) -> Search:
    sys.modules.update(torch=None, transformers=None)  # Only its converters need these, but it would import them.
    import ctranslate2

    options = {"compute_type": dtype, "intra_threads": len(os.sched_getaffinity(0))}
    if model == "llama":
        generator = ctranslate2.Generator(folder, **options)

        def generate(steps: int) -> list[int]:
            limits = {"min_length": steps, "max_length": steps, "include_prompt_in_result": False}
            return [len(generator.generate_batch([["The"]], **limits)[0].sequences[0])]

        return generate
    translator = ctranslate2.Translator(folder, **options)

    def translate(steps: int) -> list[int]:
        limits = {"min_decoding_length": steps, "max_decoding_length": steps}
        results = translator.translate_batch(source_labels(steps).astype(str).tolist(), beam_size=BEAM, **limits)
        return [len(result.hypotheses[0]) for result in results]

    return translate


def convert(model: str, folder: str) -> None:
    """Write CTranslate2's form of the model. That for translation has random weights of the same sizes as ours."""
    if model == "translation":
        sys.modules.update(torch=None, transformers=None)
    import ctranslate2

    if model == "llama":
        ctranslate2.converters.TransformersConverter(LLAMA).convert(folder, quantization="float32", force=True)
        return
    spec, rng = ctranslate2.specs.TransformerSpec.from_config(LAYERS, HEADS), np.random.default_rng(0)
    shapes = {spec.encoder.embeddings[0]: (VOCAB, WIDTH), spec.decoder.embeddings: (VOCAB, WIDTH)}
    shapes[spec.decoder.projection] = VOCAB, WIDTH
    norms = [spec.encoder.layer_norm, spec.decoder.layer_norm]
    for layer in [*spec.encoder.layer, *spec.decoder.layer]:
        parts = {layer.self_attention: [3, 1]} | ({layer.attention: [1, 2, 1]} if hasattr(layer, "attention") else {})
        for part, factors in parts.items():
            shapes |= {linear: (factor * WIDTH, WIDTH) for linear, factor in zip(part.linear, factors, strict=True)}
        shapes |= {layer.ffn.linear_0: (4 * WIDTH, WIDTH), layer.ffn.linear_1: (WIDTH, 4 * WIDTH)}
        norms += [part.layer_norm for part in [*parts, layer.ffn]]
    for part, (outputs, inputs) in shapes.items():
        part.weight = rng.standard_normal((outputs, inputs), np.float32) * inputs**-0.5
        if outputs != VOCAB:
            part.bias = np.zeros(outputs, np.float32)
    for norm in norms:
        norm.gamma, norm.beta = np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)
    vocabulary = ["<unk>", "<s>", "</s>", *map(str, range(3, VOCAB))]
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.validate()
    spec.optimize()
    spec.save(folder)


def main() -> None:
    program, model, dtype, folder, rounds = sys.argv[1:]
    if program == "convert":
        convert(model, folder)
        return
    search = ours(model, dtype) if program == "ours" else peer(model, dtype, folder)
    search(1)
    first_token, steps, seconds = time.time(), LLAMA_TOKENS if model == "llama" else WORDS, []
    for _ in range(int(rounds)):
        start = time.perf_counter()
        lengths = search(steps)
        seconds.append(time.perf_counter() - start)
        if set(lengths) != {steps}:
            sys.exit(f"the hypotheses have the lengths {lengths}, so not all {steps} steps were timed")
    print(json.dumps({"first_token": first_token, "seconds": min(seconds)}))


if __name__ == "__main__":
    main()
