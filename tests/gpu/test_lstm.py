"""The CUDA LSTM and its gradient against NumPy in float64."""

import ctypes

import numpy as np
import pytest
from cuda_devices import TOLERANCES, assert_close, rounded
from cuda_library import bind

FORMATS = ["float32", "tf32", "float16", "bfloat16"]


def make_inputs(rng, frames, batch, units, dtype):
    """The first sequence is full, the second empty, and the padding is NaN."""
    lengths = np.append([frames, 0], rng.integers(frames + 1, size=batch))[:batch]
    shapes = {
        "x": (frames, batch, 4 * units),
        "w": (units, 4 * units),
        "bias": 4 * units,
        "d_y": (frames, batch, units),
    }
    shapes |= dict.fromkeys(["h0", "c0", "d_h", "d_c"], (batch, units))
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    arrays["w"] /= max(units, 1) ** 0.5
    for name in "x", "d_y":
        arrays[name][np.arange(frames)[:, None] >= lengths] = np.nan
    return {name: rounded(array, dtype) for name, array in arrays.items()} | {"lengths": lengths}


def reference(reverse, x, w, bias, lengths, h0, c0, d_y, d_h, d_c):
    h, c, d_h, d_c = (array.copy() for array in (h0, c0, d_h, d_c))
    y, d_x, history = np.zeros_like(d_y), np.zeros_like(x), []
    for t in range(len(x))[:: -1 if reverse else 1]:
        real = t < lengths
        cell, *rest = np.split(x[t, real] + h[real] @ w + bias, 4, axis=1)
        cell, (input_gate, forget_gate, output_gate) = np.tanh(cell), 1 / (1 + np.exp(-np.array(rest)))
        before, c[real] = c[real], forget_gate * c[real] + input_gate * cell
        y[t, real] = h[real] = output_gate * np.tanh(c[real])
        history.append((t, real, cell, input_gate, forget_gate, output_gate, before, np.tanh(c[real])))
    for t, real, cell, input_gate, forget_gate, output_gate, before, squashed in history[::-1]:
        d_out = d_h[real] + d_y[t, real]
        d_cell = d_c[real] + d_out * output_gate * (1 - squashed**2)
        slopes = np.hstack([1 - cell**2, *(gate * (1 - gate) for gate in (input_gate, forget_gate, output_gate))])
        d_x[t, real] = slopes * np.hstack([d_cell * input_gate, d_cell * cell, d_cell * before, d_out * squashed])
        d_h[real], d_c[real] = d_x[t, real] @ w.T, d_cell * forget_gate
    return {"y": y, "h": h, "c": c, "d_x": d_x, "d_h0": d_h, "d_c0": d_c}


def run(device, inputs, reverse=False, dtype="float32", in_place=False, **options):
    x, d_y, state = inputs["x"], inputs["d_y"], inputs["h0"]
    shared = dict(zip(["frames", "batch", "units"], d_y.shape, strict=True), reverse=reverse)
    shared |= {name: inputs[name] for name in ("w", "lengths", "h0", "c0")}
    outputs = {"y": d_y, "h": state, "c": state, "gates": "x" if in_place else x, "cells": d_y.astype(np.float32)}
    out = device.run("lstm", dtype, options, **shared, x=x, bias=inputs["bias"], **outputs)
    shared |= {"y": out.y, "gates": out.gates, "cells": out.cells.astype(np.float32)}
    shared |= {name: inputs[name] for name in ("d_y", "d_h", "d_c")}
    back = device.run("lstm_grad", dtype, options, **shared, d_x="gates" if in_place else x, d_h0=state, d_c0=state)
    return vars(out) | vars(back)


def check(device, rng, shape, format="float32", reverse=False, **options):
    dtype = "float32" if format == "tf32" else format
    inputs = make_inputs(rng, *shape, dtype)
    actual = run(device, inputs, reverse, dtype, allow_tf32=format == "tf32", **options)
    for name, wanted in reference(reverse, **inputs).items():
        assert_close(actual[name], wanted, TOLERANCES["float16" if format == "tf32" else format])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("reverse", "stepwise"), [(False, False), (True, False), (True, True)])
def test_each_format(device, rng, format, reverse, stepwise):
    check(device, rng, (4, 19, 21), format, reverse, stepwise=stepwise)


@pytest.mark.parametrize("shape", [(0, 3, 5), (3, 0, 5), (3, 2, 0), (1, 1, 1), (3, 50, 9), (2, 3, 141), (1030, 1, 2)])
def test_odd_sizes_in_place(device, rng, shape):
    check(device, rng, shape, "tf32", in_place=True)


def test_random_sizes_on_random_cards(emulated, rng):
    for index in range(16):
        emulated.card.multiprocessors = emulated.card.free_multiprocessors = rng.integers(1, 9)
        emulated.card.architecture = rng.choice([70, 75, 80])
        check(emulated, rng, rng.integers(1, [5, 40, 50]), FORMATS[index % 4], reverse=index % 3 == 0)


@pytest.mark.parametrize(
    ("setting", "value", "persistent"),
    [
        ("seed", 7, True),
        ("multiprocessors", 1, False),
        ("shared_bytes", 4096, False),
        ("free_multiprocessors", 1, False),
    ],
)
def test_it_goes_step_by_step_only_where_the_card_is_too_small_or_refuses(emulated, rng, setting, value, persistent):
    setattr(emulated.card, setting, value)
    check(emulated, rng, (3, 9, 20))
    # Each direction packs its weights first.
    assert (emulated.card.cooperative_launches, emulated.card.launches) == ((2, 4) if persistent else (0, 10))


@pytest.mark.parametrize("shared_bytes", [20_000, 2**16])
def test_the_form_is_foretold(emulated, rng, shared_bytes):
    emulated.card.shared_bytes, foretold = shared_bytes, ctypes.c_bool()
    for units in 9, 40, 65:
        emulated.card.cooperative_launches = 0
        assert not emulated.library.rtf_cuda_lstm_is_persistent(units, 0, ctypes.byref(foretold))
        check(emulated, rng, (1, 3, units))
        assert foretold.value == (emulated.card.cooperative_launches == 2)


def test_the_bits_depend_on_neither_the_run_nor_the_form(device, rng):
    inputs = make_inputs(rng, 4, 19, 21, "float32")
    first = run(device, inputs, allow_tf32=True)
    for stepwise in False, True:
        np.testing.assert_equal(run(device, inputs, allow_tf32=True, stepwise=stepwise), first)


def test_lengths_out_of_range_are_clamped(device, rng):
    inputs = make_inputs(rng, 3, 2, 5, "float32")
    np.testing.assert_equal(run(device, inputs | {"lengths": np.array([99, -99])}, True), run(device, inputs, True))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(60, 32, 512), (20, 32, 1024), (10, 129, 500), (1100, 3, 67), (4, 5, 2500)])
def test_real_sizes(card, rng, format, shape):
    check(card, rng, shape, format, reverse=shape[1] % 2 == 1)


def test_two_directions_at_once_beside_other_work(card):
    torch, (frames, batch, units) = card.torch, (200, 32, 512)
    kept, runs = [], []

    def address(*shape, dtype=torch.float32):
        kept.append((torch.randn(shape, device="cuda") / units**0.5).to(dtype))
        return kept[-1].data_ptr()

    lengths = torch.full([batch], frames, dtype=torch.int32, device="cuda")
    fields = {"frames": frames, "batch": batch, "units": units, "lengths": lengths.data_ptr()}
    fields |= {"x": address(frames, batch, 4 * units), "w": address(units, 4 * units), "bias": address(4 * units)}
    fields |= {"h0": address(batch, units), "c0": address(batch, units)}
    outputs, streams = torch.zeros(2, frames, batch, units, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    for reverse, stream in enumerate(streams):
        own = {"y": outputs[reverse].data_ptr(), "h": address(batch, units), "c": address(batch, units)}
        own |= {"gates": address(frames, batch, 4 * units), "cells": address(frames, batch, units), "reverse": reverse}
        runs.append(bind(card.library, "lstm", fields | own, address, stream=stream.cuda_stream, allow_tf32=True))
    for launch in runs:
        torch.cuda.synchronize()
        launch()
    torch.cuda.synchronize()
    alone, other = outputs.clone(), torch.randn(4096, 4096, device="cuda")
    outputs.zero_()
    torch.cuda.synchronize()
    for _ in range(10):
        for launch in runs:
            launch()
            torch.matmul(other, other)
    torch.cuda.synchronize()
    assert alone.any() and torch.equal(outputs, alone)
