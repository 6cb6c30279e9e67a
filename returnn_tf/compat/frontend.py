"""`returnn.frontend` and its sub-modules: all of rf, and those helpers of upstream's that models import besides."""

from __future__ import annotations

import builtins
import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.compat import packed_tensors, parameter_files
from returnn_tf.compat.packed_tensors import *  # noqa: F403
from returnn_tf.compat.parameter_files import *  # noqa: F403
from returnn_tf.frontend import *  # noqa: F403
from returnn_tf.frontend.eager.values import Value
from returnn_tf.frontend.lowering.places import Entry
from returnn_tf.frontend.module import HookHandle
from returnn_tf.frontend.modules.attention import _broadcasts_dropout
from returnn_tf.frontend.modules.conformer import ConformerPositionwiseFeedForward, _batch_norm_masking
from returnn_tf.frontend.modules.e_branchformer import EBranchformerMerge
from returnn_tf.frontend.modules.parts import Part, build_own, given
from returnn_tf.frontend.settings import current_settings

__all__ = [
    "GetModelFunc",
    "ItemKeyType",
    "Merge",
    "NumpyBackend",
    "RawTensorTypes",
    "RemovableHandle",
    "StepFunc",
    "_apply_rope",
    "_apply_rope_real",
    "_att_dropout_broadcast_default",
    "_get_cls",
    "_rel_pos_enc_shift",
    "batch_norm_distributed_default",
    "conv_norm_use_mask_default",
    "get_raw_tensor_type",
    "is_backend_raw_tensor_dim_tag_independent",
    "is_static_traceable",
    "make_ff",
    "make_norm",
    "select_backend_numpy",
    "select_backend_returnn_layers_tf",
    "select_backend_tf",
    "select_backend_torch",
    "set_static_traceable",
    "set_static_traceable_ctx",
    "static_traceable_generation",
]
__all__ += rf.__all__
__all__ += packed_tensors.__all__
__all__ += parameter_files.__all__

# For type hints.
RawTensorTypes = int | float | complex | np.number | np.ndarray | bool | str
ItemKeyType = RawTensorTypes | rf.Tensor | builtins.slice
GetModelFunc, StepFunc = Callable[..., rf.Module], Callable[..., None]

Merge = EBranchformerMerge
RemovableHandle = HookHandle
conv_norm_use_mask_default = _batch_norm_masking


def select_backend_numpy() -> None:
    """Compute on NumPy, even in a step."""
    rf.select_backend("numpy")


def select_backend_tf() -> None:
    """Compute on TensorFlow in a step, and on NumPy outside. This is the default."""
    rf.select_backend("tensorflow")


select_backend_torch = select_backend_returnn_layers_tf = select_backend_tf


def is_static_traceable() -> bool:
    """Whether a step must be written for fixed shapes. Our graphs have dynamic ones."""
    return False


def set_static_traceable(flag: bool) -> None:
    """Asks for code that a CUDA graph can record. It changes no distribution, and so here nothing."""


def set_static_traceable_ctx(flag: bool = True) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def static_traceable_generation() -> int:
    """How often `is_static_traceable` has become true."""
    return 0


def get_raw_tensor_type() -> type:
    """The class of a `raw_tensor` in the present back end."""
    return {"numpy": np.ndarray, "tensorflow": Value}.get(rf.get_selected_backend(), Entry)


def is_backend_raw_tensor_dim_tag_independent() -> bool:
    """Whether a `raw_tensor` can be given to a tensor with other dims. It can."""
    return True


def batch_norm_distributed_default() -> bool:
    """The config key `rf_batch_norm_distributed`."""
    return bool(current_settings().rf_batch_norm_distributed)


class NumpyBackend:
    """For code that makes a tensor of an array by naming the back end."""

    convert_to_tensor = staticmethod(rf.convert_to_tensor)


def make_norm(norm: Part, out_dim: rf.Dim) -> Any:
    """A norm over `out_dim` with parameters of its own, from a class, a dict, a module or a function."""
    return build_own("norm", norm, out_dim)


def make_ff(*, out_dim: rf.Dim, ff: Any, ff_dim: Any, ff_activation: Any, dropout: float) -> rf.Module:
    """A feed-forward block as `ConformerEncoderLayer` makes it from these options."""
    options = given(ff=ff, out_dim=out_dim, ff_dim=ff_dim, activation=ff_activation, dropout=dropout)
    return build_own("ff", options.pop("ff", ConformerPositionwiseFeedForward), **options)


def _get_cls(name: str) -> Any:
    """What the "class" of a dict for `build_from_dict` names."""
    module, _, attribute = name.rpartition(".")
    return getattr(rf if module == "rf" else importlib.import_module(module), attribute)


def _att_dropout_broadcast_default() -> bool:
    return _broadcasts_dropout(None)


def _apply_rope(x: rf.Tensor, pos_enc: rf.Tensor, feat_dim: rf.Dim) -> rf.Tensor:
    """Turn features 2i and 2i + 1 of `x` by the i-th angle. `pos_enc` has the sines of all angles, then the cosines."""
    feature = rf.range_over_dim(feat_dim)
    side = 2 * (feature % 2) - 1
    sines = rf.gather(pos_enc, indices=feature // 2, axis=feat_dim)
    cosines = rf.gather(pos_enc, indices=feature // 2 + feat_dim.dimension // 2, axis=feat_dim)
    return x * cosines + rf.gather(x, indices=feature - side, axis=feat_dim) * (sines * side)


_apply_rope_real = _apply_rope


def _rel_pos_enc_shift(x: rf.Tensor, axis: rf.Dim, pos_emb_spatial_dim: rf.Dim, hist_dim: rf.Dim) -> rf.Tensor:
    """From a value for each query along `axis` and each distance, to one for each query and key along `hist_dim`."""
    if pos_emb_spatial_dim is hist_dim:
        return x
    distance = rf.combine_bc(rf.range_over_dim(hist_dim), "-", rf.range_over_dim(axis)) + axis.get_dim_value_tensor()
    whole = rf.Dim(pos_emb_spatial_dim.get_dim_value_tensor(), name="distance")
    return rf.gather(
        rf.reshape(x, [pos_emb_spatial_dim], [whole]), indices=distance - 1, axis=whole, clip_to_valid=True
    )
