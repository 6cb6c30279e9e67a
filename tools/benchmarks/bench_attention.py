"""Attention over whole sequences, forward and backward, beside PyTorch. The results are compared first.

PyTorch gets `scaled_dot_product_attention`. It has no form for relative positions, which it takes as a further mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import torch
from timing import best_times, format_ms, print_table

from returnn_tf import native_ops

SIZE = 64  # of a head


class Case(NamedTuple):
    batch: int
    frames: int
    heads: int
    causal: bool = False
    relative: bool = False
    drop_rate: float = 0.0


CASES = {
    "Conformer: relative positions, dropout": Case(12, 130, 4, relative=True, drop_rate=0.1),
    "Language model: causal, dropout": Case(24, 80, 8, causal=True, drop_rate=0.1),
    "Long, plain": Case(1, 2000, 4),
    "Long, causal": Case(1, 2000, 4, causal=True),
}


def ours(case: Case, arrays: list[np.ndarray]) -> Callable[[], np.ndarray]:
    tensors = [tf.constant(array) for array in arrays]

    @tf.function(autograph=False)
    def gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        options = {"scale": SIZE**-0.5, "causal": case.causal, "drop_rate": case.drop_rate, "seed": [1, 2]}
        options |= {"distance_keys": inputs[3], "zero_distance": case.frames - 1} if case.relative else {}
        return tf.gradients(tf.nn.l2_loss(native_ops.attention(*inputs[:3], **options)), list(inputs))

    return lambda: gradients(*tensors)[0].numpy()


def pytorch(case: Case, arrays: list[np.ndarray]) -> Callable[[], np.ndarray]:
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]

    def run() -> np.ndarray:
        query, keys, values, *table = (x.transpose(1, 2) for x in tensors)
        bias, frames = None, case.frames
        if table:
            by_distance = torch.nn.functional.pad((query * SIZE**-0.5) @ table[0].transpose(2, 3), (1, 0))
            bias = by_distance.flatten(2)[..., frames:].unflatten(2, (frames, -1))[..., :frames]
        y = torch.nn.functional.scaled_dot_product_attention(query, keys, values, bias, case.drop_rate, case.causal)
        return torch.autograd.grad(y.square().sum() / 2, tensors)[0].numpy()

    return run


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for name, case in CASES.items():
        shapes = [(case.batch, case.frames, case.heads, SIZE)] * 3
        shapes += [(1, 2 * case.frames - 1, case.heads, SIZE)] if case.relative else []
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        without_dropout = case._replace(drop_rate=0.0)
        np.testing.assert_allclose(ours(without_dropout, arrays)(), pytorch(without_dropout, arrays)(), atol=1e-3)
        times = best_times({"ours": ours(case, arrays), "peer": pytorch(case, arrays)}, rounds=3, seconds_per_turn=0.1)
        ratio = times["peer"] / times["ours"]
        rows.append([name, str(case[:3]), format_ms(times["ours"]), format_ms(times["peer"]), f"{ratio:.2f}x"])
    print_table(["Attention", "Sequences, frames, heads", "Ours (ms)", "PyTorch (ms)", "Ratio"], rows)


if __name__ == "__main__":
    main()
