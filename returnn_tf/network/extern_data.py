"""Extern data: what the config says that the dataset provides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.config import Config
from returnn_tf.base.errors import Unavailable, UserError, located, suggest, unknown
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, current_run, lengths_key
from returnn_tf.tensor.ops import find_dim, with_same_lengths

_ALWAYS_THERE = {"seq_tag": Template([batch_dim], "string"), "seq_idx": Template([batch_dim], "int32")}
_UNSET: Any = object()


class ExternData(Mapping[str, Template]):
    """The template of each data key. `vocabs` holds the options of the vocabularies that the config gives.

    A key without a batch axis has one here, since datasets and callers give a value for each sequence. `bind` drops it.
    """

    def __init__(
        self, options: Mapping[str, Any], *, default_input: str = "data", default_target: str = "classes"
    ) -> None:
        self.default_input = default_input
        self.default_target = default_target
        self.vocabs: dict[str, Any] = {}
        self._unbatched: set[str] = set()
        self._templates: dict[str, Template] = {}
        for key, given in options.items():
            with located(f"extern_data[{key!r}]"):
                self._templates[key] = given if isinstance(given, Template) else self._parse(key, given)

    @classmethod
    def from_config(cls, config: Config) -> ExternData:
        """From `extern_data` or, in older configs, from `num_inputs` and `num_outputs`."""
        settings = config.settings
        default_input, target, options = settings.default_input, settings.target, settings.extern_data
        if options is None:
            outputs = settings.num_outputs
            options = dict(outputs) if isinstance(outputs, Mapping) else {target: outputs} if outputs else {}
            if settings.num_inputs is not None:
                ndim = 1 if settings.sparse_input else 2
                options.setdefault(default_input, (settings.num_inputs, ndim))
        if not options or not isinstance(options, Mapping):
            example = 'extern_data = {"data": {"dim": 40}, "classes": {"dim": 10, "sparse": True}}'
            raise UserError("the config does not describe its data.", f"Add, for example: {example}")
        return cls(options, default_input=default_input, default_target=target)

    def __getitem__(self, key: str) -> Template:
        return self._templates[key] if key in self._templates else _ALWAYS_THERE[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._templates)

    def __len__(self) -> int:
        return len(self._templates)

    def require(self, key: str) -> Template:
        if key not in self:
            raise Unavailable(f"unknown data key {key!r}: 'extern_data' does not list it.", suggest(key, self))
        return self[key]

    def as_bound(self, key: str) -> Template:
        """The template of what `bind` gives for `key`."""
        return self[key].with_dims(self[key].own_dims) if key in self._unbatched else self[key]

    def bind(self, batch: Mapping[str, tf.Tensor], keys: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Give a batch (see `feed_spec`), or its `keys`, their dims, and tell the current run their lengths."""
        run = current_run()
        inputs = {}
        for key in keys or [key for key in batch if key in self]:
            x = Tensor.of(self[key], tf.convert_to_tensor(batch[key]))
            if not run.is_bound(batch_dim):
                run.bind(batch_dim, Tensor(tf.convert_to_tensor(x.width(batch_dim))), x.width(batch_dim))
            x = _same_for_all(key, x) if key in self._unbatched else x
            for index, dim in enumerate(dim for dim in x.dims if dim.is_dynamic):
                # Keys that are declared to share a dim must really have the same lengths.
                own = Dim(name=f"data:{key}") if run.is_bound(dim) else dim
                lengths = Tensor(tf.convert_to_tensor(batch[lengths_key(key, index)]), [batch_dim])
                run.bind(own, _same_for_all(key, lengths) if key in self._unbatched else lengths, x.width(dim))
                x = with_same_lengths(x.renamed({dim: own}), own, dim)
            inputs[key] = x
        return inputs

    def _parse(self, key: str, given: Any) -> Template:
        if isinstance(given, int):
            given = given, 2 if key == "data" else 1
        if isinstance(given, Sequence) and len(given) == 2:
            size, ndim = given
            given = {"dim": size, "sparse": True} if ndim == 1 else {"shape": (*[None] * (ndim - 1), size)}
        if not isinstance(given, Mapping):
            raise UserError(f"expected a dict such as {{'dim': 40}}, or a pair (dim, ndim), not {given!r}.")
        if given.get("vocab") is not None:
            self.vocabs[key] = given["vocab"]
        template = parse_template(f"extern_data:{key}", given)
        if template.dims[:1] != (batch_dim,):
            if batch_dim not in template.dims:
                self._unbatched.add(key)
            dims = [batch_dim, *template.dims_without(batch_dim)]
            return template.with_dims(dims)
        return template


def _same_for_all(key: str, x: Tensor) -> Tensor:
    """The first row of `x`. When the graph runs, it fails unless all rows are equal."""
    message = f"the data key {key!r} has no batch axis in extern_data, but its values differ between sequences."
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(tf.equal(x.raw, x.raw[:1])), [message])]):
        return x.with_raw(tf.identity(x.raw)[0], x.own_dims)


def parse_template(name: str, options: Mapping[str, Any]) -> Template:
    """The template that a dict such as {"dim": 40} describes. New dims are named after `name`."""
    check_options(options, keyword_options(_template), also=["name", "vocab", "available_for_inference"])
    return _template(name, **{key: value for key, value in options.items() if key in keyword_options(_template)})


def _template(
    name: str,
    *,
    dim: int | None = _UNSET,
    shape: Sequence[int | None] | None = None,
    dims: Sequence[Dim] | None = None,
    dim_tags: Sequence[Dim] | None = None,
    dtype: str | None = None,
    sparse: bool = False,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    batch_dim_axis: int | None = 0,
    time_dim_axis: int | None = _UNSET,
    feature_dim_axis: int | None = None,
    same_dim_tags_as: Mapping[Any, Dim] | None = None,
) -> Template:
    is_dim_given, dim = dim is not _UNSET, None if dim is _UNSET else dim
    if sparse and not sparse_dim:
        sparse_dim = Dim.generated(f"{name}:sparse-dim", dim, DimKind.FEATURE)
    dims = dims or dim_tags
    if dims is None:
        if shape is None and not is_dim_given and not sparse_dim:
            raise UserError("the size of the features is missing.", "Give 'dim' or 'shape'.")
        if shape is None:
            shape = [*([] if time_dim_axis is None else [None]), *([] if sparse_dim else [dim])]
        dims = _dims_of_shape(name, shape, batch_dim_axis, has_features=not sparse_dim)
    for option, axis in {"time_dim_axis": time_dim_axis, "feature_dim_axis": feature_dim_axis}.items():
        if isinstance(axis, int) and not -len(dims) <= axis < len(dims):
            raise UserError(f"{option!r} is {axis}, but there are {len(dims)} axes.")
    dtype = dtype or ("int32" if sparse_dim else "float32")
    try:
        dtype = tf.as_dtype(dtype).name
    except TypeError:
        raise unknown("dtype", dtype, ["float32", "float64", "int32", "int64", "uint8", "bool", "string"]) from None
    template = Template(
        dims,
        dtype,
        sparse_dim=sparse_dim,
        time_dim=dims[time_dim_axis] if isinstance(time_dim_axis, int) else None,
        feature_dim=feature_dim if feature_dim_axis is None else dims[feature_dim_axis],
    )
    described = template.sparse_dim or template.feature_dim
    if dim is not None and described and described.size != dim:
        raise UserError(f"'dim' is {dim}, but the other options describe {template}.")
    shared = {find_dim(template, axis): other for axis, other in (same_dim_tags_as or {}).items()}
    if any(old.size != new.size for old, new in shared.items()):
        raise UserError(f"the dims in 'same_dim_tags_as' do not have the sizes of {template}.")
    return template.with_renamed(shared)


def _dims_of_shape(name: str, shape: Sequence[int | None], batch_axis: int | None, has_features: bool) -> list[Dim]:
    """Configs find these dims by parts of their names ("stag:extern_data:data"), so the names are upstream's."""
    dims = []
    for axis, size in enumerate(shape):
        if size is None:
            dims.append(Dim.generated(f"{f'spatial{axis + 1}' if None in shape[:axis] else 'time'}:var:{name}"))
        elif has_features and all(later is None for later in shape[axis + 1 :]):
            dims.append(Dim.generated(f"feature:{name}", size))
        else:
            dims.append(Dim.generated(f"spatial{axis}:static{size}:{name}", size, DimKind.SPATIAL))
    if batch_axis is not None:
        dims.insert(batch_axis, batch_dim)
    return dims
