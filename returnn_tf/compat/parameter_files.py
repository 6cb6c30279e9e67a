"""The helpers of `returnn.frontend.checkpoint`: a model's parameters as a dict of arrays, by their paths."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, suggest
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.outputs import atomic_path
from returnn_tf.engine.checkpoints.files import Checkpoint

__all__ = ["check_params_complete", "load_params", "load_torch_checkpoint", "save_params"]


def save_params(
    values: Mapping[str, np.ndarray], filename: PathLike, *, step: int | None = None, epoch: int | None = None
) -> None:
    """Write `values` as an `.npz` file. That ending is added if the name lacks it."""
    counters = {name: count for name, count in {"_step": step, "_epoch": epoch}.items() if count is not None}
    with atomic_path(f"{str(filename).removesuffix('.npz')}.npz") as path, open(path, "wb") as file:
        np.savez(file, **{**values, **counters})  # type: ignore[arg-type]


def load_params(filename: PathLike) -> dict[str, np.ndarray]:
    """The `values` that `save_params` has written."""
    require_file(filename)
    try:
        with np.load(filename, allow_pickle=False) as file:
            return {name: file[name] for name in file if not name.startswith("_")}
    except Exception as error:  # Damage to the headers of the archive and its arrays raises a dozen kinds.
        raise UserError(f"it is no .npz file of arrays: {error!s:.200}", where=f"file {str(filename)!r}") from error


def load_torch_checkpoint(filename: PathLike) -> dict[str, np.ndarray]:
    """The parameters in a `.pt` file. No code in it is run."""
    with Checkpoint.named(filename).arrays() as stored:
        return {name: stored[name] for name in stored if not name.startswith("returnn_tf/")}


def check_params_complete(
    model: rf.Module, params: Mapping[str, np.ndarray], *, allow_missing: bool = False
) -> list[str]:
    """The paths of the model's parameters that `params` has. An array that fits none is an error."""
    shapes = {path: tuple(parameter.batch_shape) for path, parameter in model.named_parameters()}
    for path, array in params.items():
        if path not in shapes:
            raise UserError(f"the model has no parameter {path!r}.", suggest(path, shapes))
        if np.shape(array) != shapes[path]:
            raise UserError(
                f"{path!r} has the shape {list(np.shape(array))}, but the model needs {list(shapes[path])}."
            )
    if not allow_missing and (missing := [path for path in shapes if path not in params]):
        raise UserError(f"there are no values for {len(missing)} of the model's parameters, such as {missing[0]!r}.")
    return [path for path in shapes if path in params]
