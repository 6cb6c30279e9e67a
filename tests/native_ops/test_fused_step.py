"""The fused step against NumPy in float64."""

import math

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.native_ops import PackedMatrix, _library, fused_step
from returnn_tf.native_ops import step_values as values

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def normal(rng, *shape):
    return np.float32(rng.normal(size=shape))


def random_graph(rng, batch, beam):
    """Values that read any earlier ones, each with what it should be."""
    width = int(rng.choice([1, 6, 16, 35]))
    x, vector = normal(rng, batch, beam, width), normal(rng, width)
    made = [(values.Rows(width, tf.constant(x)), np.float64(x))]

    def add(value, expected):
        made.append((value, expected))
        return made[-1]

    def pick():
        fitting = [each for each in made if each[0].width == width]
        return fitting[-1 if rng.random() < 0.6 else rng.integers(len(fitting))]

    def product(outputs):
        (source, x), weights, bias = pick(), normal(rng, width, outputs) / width, normal(rng, outputs)
        return add(values.Product(outputs, source, PackedMatrix(weights), tf.constant(bias)), x @ weights + bias)

    def activated(source, x):
        name = rng.choice(list(ACTIVATIONS))
        return add(values.Activation(source.width, source, name), ACTIVATIONS[name](x))

    def combined(a, b, kind):
        a, b = (a, b) if rng.random() < 0.5 else (b, a)
        return add(values.Combination(width, a[0], b[0], kind), getattr(np, kind)(a[1], b[1]))

    for kind in rng.integers(6, size=10):
        if kind == 0:
            (source, x), rms, scale = pick(), rng.random() < 0.5, normal(rng, width)
            x = x if rms else x - x.mean(-1, keepdims=True)
            y = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.1) * scale + (0 if rms else vector)
            add(values.Norm(width, source, tf.constant(scale), None if rms else tf.constant(vector), 0.1, rms), y)
        elif kind == 1:
            activated(*product(width))
        elif kind == 2:
            combined(pick(), product(width), "add")
        elif kind == 3:
            whole, x = product(2 * width)
            starts = rng.permutation([0, width]).tolist()
            halves = [add(values.Columns(width, whole, start), x[..., start : start + width]) for start in starts]
            combined(activated(*halves[0]), halves[1], "multiply")
        elif kind == 4:
            combined(pick(), (values.Vector(width, tf.constant(vector)), vector), rng.choice(["add", "multiply"]))
        else:
            combined(pick(), activated(*pick()), "add")
    return made


def test_random_graphs(variant, rng):
    for _ in range(4 if variant == "fallback" else 25):
        batch, beam = rng.integers(1, 5, 2).tolist()
        made, is_active = random_graph(rng, batch, beam), np.int32(rng.random((batch, beam)) < 0.7)
        wanted = [made[-1], *(each for each in made if rng.random() < 0.15)]
        for found, (_, expected) in zip(fused_step([value for value, _ in wanted], is_active), wanted, strict=True):
            np.testing.assert_allclose(found, expected * is_active[..., None], rtol=2e-4, atol=2e-4)


def test_known_values_are_not_computed_again(backend):
    x = values.Rows(2, tf.ones([1, 1, 2]))
    hidden = values.Activation(2, x, "tanh")
    [y] = fused_step([values.Combination(2, hidden, x, "add")], [[1]], known={hidden: tf.fill([1, 1, 2], 5.0)})
    assert y.numpy().tolist() == [[[6, 6]]]


def rotated(x, position, frequencies):
    turned = (x[::2] + 1j * x[1::2]) * np.exp(1j * position * np.float64(frequencies))
    return np.stack([turned.real, turned.imag], -1).ravel()


class AttentionCase:
    def __init__(self, rng, heads, frames, steps, capacities, is_rotary=False, has_bias=False, batch=3, beam=2):
        self.heads, self.steps, self.capacity = values.Heads(*heads), steps, capacities[1]
        count, group, key_size, value_size = heads
        self.x = normal(rng, batch, beam, count, group * key_size + (key_size + value_size if steps else 0))
        self.lengths = np.int32([frames, 0, *rng.integers(frames + 1, size=batch)][:batch])
        self.shared = [normal(rng, batch, count, frames, size) for size in heads[2:]]
        for each in self.shared:
            each.swapaxes(1, 2)[np.arange(frames) >= self.lengths[:, None]] = np.nan
        self.stored = [normal(rng, batch, capacities[0], beam, count, size) for size in heads[2:]]
        self.slots = np.int32(rng.integers(beam, size=(batch, beam, steps)))
        self.slots[..., -1:] = np.arange(beam)[:, None]
        self.frequencies = np.float32(rng.random(key_size // 2)) if is_rotary else None
        self.bias = normal(rng, batch, beam, count, group, frames + steps) if has_bias else None
        self.is_active = np.ones((batch, beam), np.int32)
        self.is_active[-1:, 0] = 0

    def run(self, rows=slice(None)):
        def own(*arrays):
            return [None if each is None else tf.constant(each[rows]) for each in arrays]

        attention = values.Attention(
            self.heads.num_heads * self.heads.group * self.heads.value_size,
            values.Rows(math.prod(self.x.shape[2:]), *own(self.x)),
            self.heads,
            0.3,
            values.SharedFrames(*own(*self.shared, self.lengths)) if self.shared[0].shape[2] else None,
            values.Cache(*own(*self.stored, self.slots), tf.constant(self.capacity)) if self.steps else None,
            None if self.frequencies is None else tf.constant(self.frequencies),
            *own(self.bias),
        )
        caches = [values.NewCache(0, attention, part) for part in range(2 if self.steps else 0)]
        return [each.numpy() for each in fused_step([attention, *caches], self.is_active[rows])]

    def expected(self):
        _, group, key_size, value_size = self.heads
        y = np.zeros((*self.x.shape[:3], group, value_size))
        stored = [np.zeros((len(old), self.capacity, *old.shape[2:])) for old in self.stored]
        for new, old in zip(stored, self.stored, strict=True):
            new[:, : old.shape[1]] = old
        for b, k, h in np.argwhere(np.broadcast_to(self.is_active[..., None], y.shape[:3])):
            length, row = self.lengths[b], np.float64(self.x[b, k, h])
            parts = np.split(row, [key_size * (index + 1) for index in range(group + 1)])
            if self.frequencies is not None:
                parts[:-1] = [rotated(each, length + self.steps - 1, self.frequencies) for each in parts[:-1]]
            if self.steps:
                stored[0][b, self.steps - 1, k, h], stored[1][b, self.steps - 1, k, h] = parts[-2:]
            keys, frames = (
                np.concatenate([shared[b, h, :length], own[b, range(self.steps), self.slots[b, k], h]])
                for shared, own in zip(self.shared, stored, strict=True)
            )
            for g in range(group if len(keys) else 0):
                weights = np.exp(
                    0.3 * keys @ parts[g] + (0 if self.bias is None else self.bias[b, k, h, g, : len(keys)])
                )
                y[b, k, h, g] = weights @ frames / weights.sum()
        return [y.reshape(*y.shape[:2], math.prod(y.shape[2:])), *stored[: 2 if self.steps else 0]]


@pytest.mark.parametrize(
    "sizes",
    [
        ((2, 1, 5, 7), 9, 0, (0, 0)),
        ((1, 3, 64, 147), 21, 0, (0, 0), False, True),
        ((2, 1, 3, 1), 0, 1, (0, 4)),
        ((3, 3, 32, 64), 0, 19, (20, 20), True),
        ((2, 2, 6, 35), 5, 5, (4, 8), True, True),
        ((1, 1, 2, 2), 2, 2, (2, 2), True, True, 0),
    ],
)
def test_attention(variant, rng, sizes):
    case = AttentionCase(rng, *sizes)
    for found, expected in zip(case.run(), case.expected(), strict=True):
        np.testing.assert_allclose(found, expected, atol=3e-5)


def test_a_sequence_gets_the_same_bits_alone(kernel, rng):
    case = AttentionCase(rng, (4, 2, 32, 32), 300, 9, (16, 16), True, True, batch=5, beam=4)
    for together, alone in zip(case.run(), case.run(slice(3, 4)), strict=True):
        np.testing.assert_array_equal(together[3:4], alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": lambda x: x + 2}, "slots holds"),
        ({"lengths": lambda x: x + 1}, "shared_lengths holds 4"),
        ({"capacity": lambda x: 1}, "slots has 2 steps, but must have 1 to 1"),
        ({"x": lambda x: x[..., 1:]}, "the input of attention has 5 features, but must have 6"),
        ({"bias": lambda x: x[..., 1:]}, r"bias has shape \[3, 2, 1, 1, 4\]"),
    ],
)
def test_refuses_what_does_not_fit(kernel, rng, change, message):
    case = AttentionCase(rng, (1, 1, 2, 2), 3, 2, (2, 2), has_bias=True)
    vars(case).update({name: changed(getattr(case, name)) for name, changed in change.items()})
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"fused_step: {message}"):
        case.run()


@pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops are not built")
def test_a_stored_program_keeps_its_meaning_and_a_damaged_one_is_refused():
    """Exported graphs hold programs. This one gathers two features, and writes their ReLU to the result."""
    program = [16, 1, 2, 0, 2, 2, 1, 0, 0, 16, 2, 4, 2, 2, 2, 0, 0, 2, 1, 0, 0, 16, 1]

    def run(code):
        inputs = [tf.constant(code), tf.constant([[1]]), tf.constant([[[-1.0, 3.0]]])]
        return _library.ops().returnn_fused_step(inputs, 1)[0].numpy().tolist()

    assert run(program) == [[[0, 3]]]
    for position in range(1, len(program)):
        for number in (-1, 99):
            with pytest.raises(tf.errors.InvalidArgumentError, match="fused_step: "):
                run([*program[:position], number, *program[position + 1 :]])
