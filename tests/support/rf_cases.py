"""What a case of rf's conformance suite is. The suite takes the dict `CASES` from each `tests/frontend/cases_*.py`.

A case gets the namespace `rf`, and covers the names that it calls there. Names that give no values are listed in
such a file's `TESTED_ELSEWHERE`, under the test file that calls them. Nothing here imports returnn_tf, because
`record_rf_functions.py` runs the same cases on upstream.
"""

import dataclasses
import runpy
from collections.abc import Callable
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "frontend"
RECORDING = Path(__file__).with_name("rf_functions.npz")


class Inputs:
    """Three sequences, with `junk` in their padding and `extra` frames of it. No two axes have the same size."""

    def __init__(self, rf, junk=0.5, extra=0):
        random = np.random.RandomState(0)

        def time(name, lengths):
            return rf.Dim(rf.convert_to_tensor(np.int32(lengths), dims=[self.batch]), name=name), lengths

        def tensor(values, lengths, dims, **options):
            values = np.pad(values, [(0, 0), (0, extra), *[(0, 0)] * (values.ndim - 2)])
            for row, length in zip(values, lengths, strict=True):
                row[length:] = junk if values.dtype.kind == "f" else junk > 1
            return rf.convert_to_tensor(values, dims=[self.batch, *dims], **options)

        def floats(*shape):
            return random.randn(*shape).astype("float32")

        self.batch, self.f, self.v = rf.batch_dim, rf.Dim(4, name="f"), rf.Dim(6, name="v")
        self.batch.dyn_size_ext = rf.convert_to_tensor(np.int32(3), dims=[])
        (self.t, frames), (self.u, tokens) = time("t", [9, 4, 7]), time("u", [2, 1, 5])
        self.x = tensor(floats(3, 9, 4), frames, [self.t, self.f], feature_dim=self.f)
        self.y = tensor(floats(3, 5, 4), tokens, [self.u, self.f], feature_dim=self.f)
        self.frames = tensor(random.randint(0, 6, (3, 9)).astype("int32"), frames, [self.t], sparse_dim=self.v)
        self.labels = tensor(random.randint(0, 5, (3, 5)).astype("int32"), tokens, [self.u], sparse_dim=self.v)
        self.w = rf.convert_to_tensor(floats(4, 6), dims=[self.f, self.v])


@dataclasses.dataclass
class Case:
    """`make(rf, inputs)` gives a module or None, and a function of the inputs that returns a tensor or a list.

    `inputs(rf)` has tensors and dims as its attributes. The results are compared with upstream's, where these are
    recorded, or else with `expected(inputs)`, whose axes are in the order of `as_array` or else of `as_arrays`.
    Unless it `sees_padding`, other padding must change nothing.
    """

    make: Callable
    version: int = 30
    train: bool = False
    inputs: Callable = Inputs
    expected: Callable | None = None
    sees_padding: bool = False
    recorded: bool = False
    as_array: Callable | None = None


def collect():
    files = [runpy.run_path(str(path)) for path in sorted(FOLDER.glob("cases_*.py"))]
    elsewhere = [item for file in files for item in file.get("TESTED_ELSEWHERE", {}).items()]
    return {name: case for file in files for name, case in file["CASES"].items()}, elsewhere


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def as_arrays(rf, tensor, to_array=np.asarray):
    """The values, with zeros as padding and in an order of axes that all back ends agree on, then the lengths."""

    def longest(dim):
        return dim.dimension if dim.dimension is not None else int(to_array(dim.get_size_tensor().raw_tensor).max())

    def array(x):
        dims = sorted(x.dims, key=lambda dim: (dim.name != "batch" and not dim.is_batch_dim(), longest(dim)))
        values = to_array(x.copy_transpose(dims).raw_tensor)[tuple(slice(longest(dim)) for dim in dims)]
        return values, dims

    needed = {each for dim in tensor.dims if dim.need_masking() for each in dim.dyn_size_ext.dims}
    tensor = rf.expand_dims(tensor, list(needed - tensor.dims_set))
    values, dims = array(tensor.copy_masked(False if tensor.dtype == "bool" else 0))
    return [values, *(array(dim.get_size_tensor())[0] for dim in dims if dim.need_masking())]


def objective(rf, results):
    """A number that depends on all real values, for gradients."""
    return sum(rf.reduce_sum(rf.sin(x.copy_masked(0)), axis=x.dims) for x in results if x.dtype == "float32")
