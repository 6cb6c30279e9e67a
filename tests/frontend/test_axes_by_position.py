"""The methods of `Tensor` and `TensorDict` that count axes by position, and the helpers of `returnn.frontend`."""

import numpy as np
import pytest
from rf_cases import Inputs

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.compat import frontend as shell
from returnn_tf.compat.modules.util__basic import NotSpecified


def test_positions_and_layouts():
    d = Inputs(rf)
    x = d.x.copy_swap_axes(0, 2)
    assert (x.feature_dim_axis, x.time_dim_axis, x.batch_dim_axis) == (0, 1, 2)
    assert x.get_axes_from_description(["B", d.f]) == [2, 0] and x.find_matching_dim_map(d.x, [0, 1]) == {0: 2, 1: 1}
    assert (x.get_dim(1), x.get_sequence_lengths().tolist()) == (9, [9, 4, 7])
    assert np.array_equal(x.copy_as_batch_major().copy_with_feature_last().placeholder, d.x.raw_tensor)
    assert np.array_equal(x.get_sequence_mask_broadcast(), np.arange(9)[None, :, None] < [9, 4, 7])
    sums = rf.reduce_sum(d.x, axis=d.t)
    assert sums.copy_compatible_to(x).raw_tensor.shape == (4, 1, 3)
    assert sums.copy_compatible_to_dims(x.dims, unbroadcast=True).dims == x.dims
    assert x.copy_template_excluding_axis(-2).dims == (d.f, d.batch)
    assert x.copy_template_replace_dim_tag(0, d.v).feature_dim is d.v


def test_a_raw_tensor_takes_other_dims_in_a_graph():
    rows, columns = rf.Dim(2, name="rows"), rf.Dim(2, name="columns")

    def transposed(x):
        y = x.copy_template_new_dim_tags([columns, rows])
        y.raw_tensor = x.raw_tensor
        return x + 10 * y

    x = rf.convert_to_tensor([[1, 2], [3, 4]], dims=[rows, columns])
    assert rf.compile(transposed, x)(x).raw_tensor.tolist() == [[11, 32], [23, 44]]


def test_tensor_dict_to_raw_arrays_and_back():
    d = Inputs(rf)
    data = rf.TensorDict({"x": d.x})
    raws = data.as_raw_tensor_dict()
    assert {key: np.shape(raw) for key, raw in raws.items()} == {"x": (3, 9, 4), "x:size0": (), "x:size1": (3,)}
    data.reset_content()
    assert d.x.raw_tensor is None and d.t.dyn_size_ext.raw_tensor is None
    data.assign_from_raw_tensor_dict_(raws | {"x:size1": np.int32([1, 2, 9])})
    assert rf.reduce_sum(rf.ones_like(data["x"]), axis=[d.t, d.f]).raw_tensor.tolist() == [4, 8, 36]


def test_stacking_needs_enough_items():
    one = rf.convert_to_tensor(1)
    with pytest.raises(UserError, match="fewer items"):
        rf.TensorArray(one).push_back(one).stack(axis=Inputs(rf).t)


def test_rope_turns_pairs_of_features():
    features, angles = rf.Dim(4, name="features"), np.float32([0.3, 1.1])
    x, encoding = (
        rf.convert_to_tensor(v, dims=[features]) for v in ([1.0, 2, 3, 4], np.r_[np.sin(angles), np.cos(angles)])
    )
    expected = (np.complex64([1 + 2j, 3 + 4j]) * np.exp(1j * angles)).view("float32")
    np.testing.assert_allclose(shell._apply_rope(x, encoding, features).raw_tensor, expected, rtol=1e-5)


def test_relative_shift_gives_each_query_its_distances():
    queries, keys, distances = rf.Dim(3, name="queries"), rf.Dim(3, name="keys"), rf.Dim(5, name="distances")
    x = rf.expand_dim(rf.range_over_dim(distances) - 2, queries)
    shifted = shell._rel_pos_enc_shift(x, queries, distances, keys).copy_transpose([queries, keys])
    assert shifted.raw_tensor.tolist() == [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]]


def test_not_specified_stands_for_the_default():
    width, unset = rf.Dim(4, name="width"), dict.fromkeys(["ff", "ff_dim", "ff_activation"], NotSpecified)
    layer = rf.ConformerEncoderLayer(width, num_heads=2, conv_kernel_size=NotSpecified, **unset)
    for block in layer.ffn1, shell.make_ff(out_dim=width, dropout=0.1, **unset):
        assert (block.linear_ff.out_dim.dimension, block.activation) == (16, rf.swish)


def test_operators_give_outer_products_only_by_the_rules_of_pytorch():
    a, b = rf.convert_to_tensor([1, 2]), rf.convert_to_tensor([10, 20, 30])
    with rf.use_config({"backend": "torch"}):
        assert (a + b).copy_transpose([*a.dims, *b.dims]).raw_tensor.tolist() == [[11, 21, 31], [12, 22, 32]]
    with pytest.raises(UserError, match="has all the dims"):
        a + b


def test_a_search_reads_what_it_has_put_into_the_padding():
    d = Inputs(rf)
    x = d.x.copy_masked(-5.0)
    assert rf.TensorArray.unstack(x, axis=d.t)[8].raw_tensor[1:].tolist() == [[-5] * 4] * 2
    with rf.use_config({"backend": "torch"}):
        assert rf.gather(x, indices=8, axis=d.t).raw_tensor[1:].tolist() == [[-5] * 4] * 2


def test_axes_are_added_and_counted_without_the_batch():
    d = Inputs(rf)
    assert (d.x.shape, d.x.ndim, d.x.get_dynamic_axes(), d.x.is_batch_major) == ((None, 4), 2, [1], True)
    assert {axis: sizes.tolist() for axis, sizes in d.x.size_placeholder.items()} == {0: [9, 4, 7]}
    assert np.array_equal(d.x.copy_as_time_major().get_sequence_mask(), np.arange(9)[:, None] < [9, 4, 7])
    wide = d.x.copy_add_spatial_dim(dim=2).copy_add_feature_dim(0)
    assert np.array_equal(wide.raw_tensor, np.stack([d.x.raw_tensor] * 2, 2)[None]) and wide.feature_dim_axis == 0
    assert wide.copy_squeeze_axes([0]).batch_shape == (None, None, 2, 4)
    labels = rf.Tensor("labels", [d.batch, d.t], sparse_dim=d.v)
    assert labels.copy_as_time_major().copy_template_dense().dims == (d.t, d.batch, d.v)


def test_the_flat_content_of_a_packed_tensor_is_its_real_frames():
    d = Inputs(rf)
    flat, frames = shell.packed_flat_content(shell.pack(d.x.copy_as_time_major(), gap=2))
    expected = np.concatenate([row[:n] for row, n in zip(d.x.raw_tensor, [9, 4, 7], strict=True)])
    assert np.array_equal(flat.copy_transpose([frames, d.f]).raw_tensor, expected)
    back = shell.pack_import(flat, batch_dim=d.batch, spatial_dim=d.t, packed_dim=frames)
    assert np.array_equal(back.copy_masked(0).copy_transpose(d.x.dims).raw_tensor, d.x.copy_masked(0).raw_tensor)


@pytest.mark.parametrize("options", [{}, {"window_left": 3}, {"window_right": 0, "stride": 2}, {"padding": "valid"}])
def test_a_window_of_dynamic_size_equals_the_static_one(options):
    d = Inputs(rf)

    def windows(size, **more):
        found, dim = rf.window(d.x, spatial_dim=d.t, window_dim=size, pad_value=7.0, **options | more)
        return found.copy_masked(0).copy_transpose([d.batch, dim, size, d.f]).raw_tensor

    stride = rf.convert_to_tensor(options.get("stride", 1))
    assert np.array_equal(windows(rf.Dim(rf.convert_to_tensor(4), name="size"), stride=stride), windows(rf.Dim(4)))
