"""List the tensors of a checkpoint, or print their values."""

from __future__ import annotations

import argparse
import ast
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from returnn_tf.base.errors import located, unknown
from returnn_tf.cli.loading import import_tensorflow_quietly
from returnn_tf.cli.tools.common import run

if TYPE_CHECKING:
    from returnn_tf.engine.checkpoints.formats import Stored

__all__ = ["main"]

_TYPE_NAMES = {"float16": "half", "float32": "float", "float64": "double"}


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--file_name", required=True, help="the checkpoint's prefix, or one of its files")
    parser.add_argument("--tensor_name", help="print this tensor, with its statistics")
    parser.add_argument("--all_tensors", nargs="?", const=True, type=truth, help="do that for each tensor")
    parser.add_argument(
        "--printoptions", nargs="*", default=[], type=print_option, metavar="KEY=VALUE", help="as NumPy names them"
    )
    return run(parser, _inspect, words)


def truth(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def print_option(text: str) -> tuple[str, Any]:
    key, _, given = text.partition("=")
    try:
        kind = type(np.get_printoptions().get(key))
        value: Any = truth(given) if kind is bool else given if kind is str else ast.literal_eval(given)
        with np.printoptions(**{key: value}):
            str(np.ones(2))
    except (SyntaxError, TypeError) as error:
        raise ValueError(text) from error
    return key, value


def _inspect(arguments: argparse.Namespace) -> None:
    import_tensorflow_quietly()
    from returnn_tf.engine.checkpoints.files import Checkpoint

    checkpoint, name = Checkpoint.named(arguments.file_name), arguments.tensor_name
    with checkpoint.arrays() as arrays, np.printoptions(**dict(arguments.printoptions)):
        if name and name not in arrays:
            with located(f"checkpoint {checkpoint.prefix!r}"):
                raise unknown("tensor", name, arrays)
        if name or arguments.all_tensors:
            for each in arrays if arguments.all_tensors else [name]:
                _print_tensor(each, arrays[each])
        else:
            _print_list(arrays)


def _print_list(stored: Stored) -> None:
    """The lines have the form that TensorFlow gives them."""
    for name in stored:
        dtype, shape = stored.dtypes[name].name, ",".join(map(str, stored.shapes[name]))
        print(f"{name} (DT_{_TYPE_NAMES.get(dtype, dtype).upper()}) [{shape}]")
    sizes = [math.prod(shape) for name, shape in stored.shapes.items() if stored.dtypes[name].is_floating]
    print(f"{sum(sizes):,} parameters in {len(sizes):,} tensors")


def _print_tensor(name: str, array: np.ndarray) -> None:
    print(f"tensor_name:  {name}\n{array}")
    if array.size and array.dtype.kind in "biuf":
        x = array.astype(np.float64)
        statistics = {
            "mean": x.mean(),
            "stddev": x.std(),
            "rms": np.sqrt(np.mean(x**2)),
            "min": x.min(),
            "max": x.max(),
        }
        print(*(f"{key}: {value:.8g}" for key, value in statistics.items()), sep="\n")
