"""Times the transducer search beside a batched greedy loop in PyTorch, and what CTC and an LM add to a beam search.

The weights are random, and the inputs are made so that each sequence gets about as many labels as speech would. Needs
the `bench` extra. The exit status is 1 if the two greedy searches find different labels.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
from timing import best_times, format_ms, print_table

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base.memory import keep_freed_memory

BATCH, FRAMES, LABELS, BEAM, MAX_LABELS_PER_FRAME = 4, 250, 40, 8, 2
"""250 frames are 10 seconds, at 40 ms each."""
VOCAB, WIDTH = rf.Dim(1000, name="vocab"), rf.Dim(256, name="width")
CLASSES, TIME = VOCAB + 1, rf.Dim(None, name="time")
RANDOM = np.random.default_rng(0)


def loaded(module: rf.Module, search: Callable[[rf.TensorDict], Any], **inputs: rf.Dim) -> returnn_tf.Model:
    def forward_step(*, model: rf.Module, extern_data: rf.TensorDict) -> None:
        found = search(extern_data)
        found.labels.mark_as_default_output()
        found.scores.mark_as_output("scores")

    extern_data = {key: {"dims": [rf.batch_dim, TIME, dim]} for key, dim in inputs.items()}
    config = {"extern_data": extern_data, "get_model": lambda **_: module, "forward_step": forward_step}
    return returnn_tf.load(config, allow_random_model_init=True, behavior_version=38, batch_size=BATCH * FRAMES)


def greedy_in_pytorch(transducer: rf.Transducer) -> Callable[[np.ndarray], list[list[int]]]:
    """All sequences go through the frames together. The prediction network runs only if one of them has a label."""
    import torch

    p = {name: torch.from_numpy(np.array(x.raw_tensor)) for name, x in transducer.named_parameters()}
    blank = transducer.blank_index

    def predict(labels: Any, h: Any, c: Any) -> tuple[Any, Any, Any]:
        weights = (p[f"prediction.layers.0.{name}"] for name in ("ff_weight", "rec_weight", "bias"))
        h, c = torch.lstm_cell(p["prediction.embedding.weight"][labels], (h, c), *weights, no_bias)
        return h @ p["joint.prediction_projection.weight"], h, c

    @torch.inference_mode()
    def search(x: np.ndarray) -> list[list[int]]:
        frames = torch.from_numpy(x) @ p["joint.encoder_projection.weight"] + p["joint.encoder_projection.bias"]
        zeros, found = torch.zeros(len(x), WIDTH.dimension), [[] for _ in x]
        state = predict(torch.full([len(x)], blank), zeros, zeros)
        for frame in frames.unbind(1):
            emits = torch.ones(len(x), dtype=torch.bool)
            for _ in range(MAX_LABELS_PER_FRAME):
                hidden = torch.tanh(frame + state[0])
                labels = torch.addmm(p["joint.logits.bias"], hidden, p["joint.logits.weight"]).argmax(1)
                emits &= labels != blank
                if not emits.any():
                    break
                pairs = zip(predict(labels, *state[1:]), state, strict=True)
                state = tuple(torch.where(emits[:, None], new, old) for new, old in pairs)
                for row in emits.nonzero()[:, 0].tolist():
                    found[row].append(int(labels[row]))
        return found

    no_bias = torch.zeros(4 * WIDTH.dimension)
    return search


def transducer_rows() -> tuple[list[list[str]], bool]:
    transducer = rf.Transducer(WIDTH, VOCAB)
    for parameter in transducer.parameters():
        parameter.assign(np.float32(RANDOM.normal(size=parameter.batch_shape) / 16))
    transducer.joint.logits.weight.assign(4 * transducer.joint.logits.weight.raw_tensor)
    transducer.joint.logits.bias.assign(np.float32(np.arange(CLASSES.dimension) == transducer.blank_index) * 11.5)
    x = RANDOM.normal(size=(BATCH, FRAMES, WIDTH.dimension)).astype("float32")

    def ours(beam_size: int) -> Callable[[], list[list[int]]]:
        options = {"in_spatial_dim": TIME, "beam_size": beam_size, "max_labels_per_frame": MAX_LABELS_PER_FRAME}
        model = loaded(transducer, lambda data: transducer.search(data["data"], **options), data=WIDTH)
        return lambda: [n_best[0].labels for n_best in model.search(data=list(x))]

    peer = functools.partial(greedy_in_pytorch(transducer), x)
    searches = {"Greedy, a loop in PyTorch": peer, "Greedy": ours(1), "Beam 4": ours(4)}
    return rows_of(searches), peer() == searches["Greedy"]()


def attention_rows() -> list[list[str]]:
    module: Any = rf.Module()
    module.decoder = decoder = rf.TransformerDecoder(WIDTH, VOCAB, WIDTH, num_layers=6, num_heads=4)
    module.lm = rf.TransformerDecoder(None, VOCAB, WIDTH, num_layers=4, num_heads=4)
    for parameter in module.parameters():  # Then all labels are about as likely, and no hypothesis ends early.
        parameter.assign(np.float32(RANDOM.normal(size=parameter.batch_shape) / 50))
    lm = rf.ShallowFusion(module.lm, scale=0.3, bos_label=0, eos_label=0)
    paths = np.full((BATCH, FRAMES), VOCAB.dimension)
    paths[:, 3 :: FRAMES // LABELS][:, :LABELS] = RANDOM.integers(1, VOCAB.dimension, (BATCH, LABELS))
    logits = np.float32(RANDOM.normal(size=(*paths.shape, CLASSES.dimension)) + 40 * np.eye(CLASSES.dimension)[paths])
    frames = RANDOM.normal(size=(BATCH, FRAMES, WIDTH.dimension)).astype("float32")

    def search(data: rf.TensorDict, weight: float, lm: rf.ShallowFusion | None) -> rf.SearchResult:
        encoder = decoder.transform_encoder(data["data"], axis=TIME)

        def step(label: rf.Tensor, state: Any) -> tuple[rf.Tensor, Any]:
            scores, state = decoder(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)
            return rf.log_softmax(scores, axis=VOCAB), state

        ctc = rf.CtcPrefixScorer(data["logits"], in_spatial_dim=TIME, weight=weight) if weight else None
        rules = {"vocab_dim": VOCAB, "beam_size": BEAM, "bos_label": 0, "eos_label": 0, "max_seq_len": LABELS + 1}
        state = decoder.default_initial_state(batch_dims=[rf.batch_dim])
        return rf.beam_search(step, initial_state=state, batch_dims=[rf.batch_dim], ctc=ctc, lm=lm, **rules)

    def ours(weight: float, lm: rf.ShallowFusion | None) -> Callable[[], list[list[int]]]:
        model = loaded(module, functools.partial(search, weight=weight, lm=lm), data=WIDTH, logits=CLASSES)
        return lambda: [n_best[0].labels for n_best in model.search(data=list(frames), logits=list(logits))]

    kinds = {"Attention": (0, None), "With CTC": (0.3, None), "With CTC and an LM": (0.3, lm), "CTC and an LM": (1, lm)}
    return rows_of({name: ours(*options) for name, options in kinds.items()})


def rows_of(searches: dict[str, Callable[[], list[list[int]]]]) -> list[list[str]]:
    times = best_times(searches, rounds=3)
    first = next(iter(times.values()))
    return [
        [name, f"{np.mean(list(map(len, search()))):.0f}", format_ms(times[name]), f"{times[name] / first:.2f}"]
        for name, search in searches.items()
    ]


def main() -> int:
    keep_freed_memory()
    logging.getLogger("returnn_tf").setLevel(logging.ERROR)
    header = ["Labels", "ms", "Against the first"]
    rows, agrees = transducer_rows()
    print_table(["Transducer", *header], rows)
    print_table([f"Beam {BEAM}", *header], attention_rows())
    if not agrees:
        print("The greedy searches have found different labels.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
