"""The options that every layer, and every loss, takes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.registry import check_options
from returnn_tf.network.spec import LOSSES, LossSpec
from returnn_tf.tensor import Dim
from returnn_tf.tensor.marked_dim import MarkedDim
from returnn_tf.tensor.ops import AxisSpec


@dataclasses.dataclass(frozen=True)
class CommonOptions:
    """Besides "class" and "from"."""

    n_out: int | None = None
    out_dim: Dim | None = None
    out_type: Mapping[str, Any] | None = None
    out_shape: Collection[Dim | MarkedDim] | None = None
    target: str | Sequence[str] | None = None
    size_target: str | None = None
    loss: str | None = None
    loss_opts: Mapping[str, Any] | None = None
    loss_scale: float = 1.0
    loss_only_on_non_search: bool = False
    L2: float | None = None
    darc1: float | None = None
    spatial_smoothing: float = 0.0
    trainable: bool = True
    reuse_params: str | Mapping[str, Any] | None = None
    param_device: str | None = None
    param_variational_noise: float | None = None
    param_dropout: float | None = None
    param_dropout_min_ndim: int | None = None
    updater_opts: Mapping[str, Any] | None = None
    custom_param_importer: Any = None  # a mode of copying, or a function
    batch_norm: bool | Mapping[str, Any] = False
    name_scope: str | None = None
    is_output_layer: bool | None = None
    only_on_search: bool = False
    only_on_eval: bool = False
    register_as_extern_data: str | None = None
    initial_output: Any = None
    need_last: bool = False
    encapsulate: bool = False  # how upstream builds a unit; the result is the same
    copy_output_loss_from_source_idx: int | None = None
    control_dependencies_on_output: Callable[..., Any] | None = None
    debug_print_layer_output: bool | Mapping[str, Any] | None = None
    collocate_with: str | Sequence[str] | None = None
    depends_on: Sequence[str] = ()  # layers to build first, because they give lengths to dims in the options

    def __post_init__(self) -> None:
        if self.out_type is not None and not isinstance(self.out_type, Mapping):
            raise UserError(f"'out_type' is implemented only as a dict, not as a {type(self.out_type).__name__}.")
        if self.n_out is not None and not (hasattr(self.n_out, "__index__") and self.n_out > 0):
            raise UserError(f"'n_out' is a positive whole number, not {self.n_out!r}.")
        if self.L2 and not hasattr(self.L2, "__float__"):
            raise UserError(f"'L2' is a number, not {self.L2!r}.")

    @property
    def size(self) -> int | None:
        """The feature size that the config asks for, if it does."""
        return self.out_dim.size if self.out_dim else self.n_out or (self.out_type or {}).get("dim")


@dataclasses.dataclass(frozen=True)
class InputOptions:
    """For layers that take their sources concatenated. Dropout applies to that input."""

    in_dim: Dim | None = None
    dropout: float = 0.0
    dropout_axis: AxisSpec = None
    dropout_noise_shape: Mapping[Any, int | None] | Sequence[int | None] | None = None
    dropout_on_forward: bool = False


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """What `loss_opts` may hold for any loss."""

    scale: float = 1.0
    use_normalized_loss: bool = False
    custom_norm_factor: float | Callable[..., Any] | None = None  # in place of 1 / the number of frames
    custom_inv_norm_factor: str | None = None  # a layer whose sum takes the place of the number of frames
    use_flatten_frames: bool = True  # how upstream leaves out the padding; the result is the same

    def __post_init__(self) -> None:
        if self.custom_norm_factor is not None and self.custom_inv_norm_factor is not None:
            raise UserError("'custom_norm_factor' and 'custom_inv_norm_factor' exclude each other.")

    @property
    def changes_the_sum(self) -> bool:
        return dataclasses.replace(self, use_flatten_frames=True) != LossOptions()


@functools.cache
def field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def take_fields(cls: type, options: dict[str, Any]) -> Any:
    """Move the fields of the dataclass `cls` out of `options` into an instance."""
    return cls(**{name: options.pop(name) for name in field_names(cls) if name in options})


def parse_loss(name: object, options: Mapping[str, Any] | None) -> tuple[LossSpec, LossOptions, dict[str, Any]]:
    """The loss `name`, and its `options` checked and parted into the common ones and its own."""
    spec, own = LOSSES[name], dict(options or {})
    check_options(own, spec.options, also=field_names(LossOptions))
    return spec, take_fields(LossOptions, own), own


def as_list(value: Any) -> list[Any]:
    """An option that is given as nothing, one value or a list of them."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` applied to everything in nested lists, tuples and dicts."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(function, item) for item in value]
    return function(value)
