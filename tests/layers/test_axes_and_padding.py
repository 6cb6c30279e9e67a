"""Which axis a name or a size means, and labels that a layer must never see."""

import numpy as np
import pytest
import tensorflow as tf
from nets import Net, assert_close, sequences

from returnn_tf.tensor import batch_dim

BATCH = sequences()


@pytest.mark.parametrize(("shape", "axes"), [((2, 2, 3), (1, 2)), ((3, 2, 2), (0, 2)), ((2, 3, 2), (1, 2))])
def test_a_vector_pairs_with_the_first_axis_of_its_size(shape, axes):
    layers = {
        "grid": {"class": "variable", "shape": shape},
        "line": {"class": "variable", "shape": (2,)},
        "output": {"class": "combine", "kind": "add", "from": ["grid", "line"]},
    }
    net = Net(layers)
    assert_close(net(BATCH).output[0], net.params["grid/grid"] + np.expand_dims(net.params["line/line"], axes))


@pytest.mark.parametrize(
    ("rows", "count"),
    [({"class": "flatten_batch"}, 5 + 7 + 2), ({"class": "merge_dims", "axes": "BT"}, 3 * 7), ({"class": "copy"}, 3)],
)
def test_the_batch_dim_names_a_batch_that_was_flattened_or_merged(rows, count):
    layers = {
        "rows": rows,
        "output": {"class": "length", "from": "rows", "axis": batch_dim},
        "numbers": {"class": "range_in_axis", "from": "rows", "axis": batch_dim},
        "last": {"class": "reduce", "from": "numbers", "mode": "max", "axis": batch_dim},
    }
    outputs = Net(layers, outputs=["output", "last"])(BATCH).outputs
    assert (outputs["output"][0], outputs["last"][0]) == (count, count - 1)


def without_blank(labels):
    """Label 2 is the blank, and the embedding has no row for it."""
    return {
        "emit": {"class": "compare", "from": labels, "kind": "not_equal", "value": 2},
        "narrow": {"class": "reinterpret_data", "from": labels, "set_sparse_dim": 2},
        "output": {"class": "masked_computation", "from": "narrow", "mask": "emit", "unit": EMBEDDING},
    }


EMBEDDING = {"class": "linear", "from": "data", "n_out": 2, "with_bias": False}
ROWS = [[0, 1, 0, 1], [0, 2, 2, 2], [2, 2, 1, 2]]
LABELS = [{"frames": np.int32(row)} for row in ROWS]


def test_a_mask_leaves_no_masked_labels_in_the_padding():
    net = Net(without_blank("data:frames"), mask_padding=False)
    assert_close(net(LABELS).output, [net.params["output/W"][[it for it in row if it != 2]] for row in ROWS])


@pytest.mark.parametrize("move_out", [True, False])
def test_a_mask_in_a_loop_keeps_masked_labels_from_its_unit(move_out):
    loop = {"class": "rec", "from": "data:frames", "unit": without_blank("data:source")}
    net = Net({"output": loop | {"optimize_move_layers_out": move_out}}, mask_padding=False)
    table = np.vstack([net.params["output/rec/output/W"], [0, 0]])
    assert_close(net(LABELS).output, [table[[0, 1, 0, 1]], table[[0, 0, 0, 0]], table[[2, 2, 1, 1]]])


def test_an_embedding_does_not_look_up_the_padding():
    layers = {"shifted": {"class": "eval", "from": "data:frames", "eval": "source(0) - 1"}}
    net = Net(layers | {"output": EMBEDDING | {"from": "shifted"}})
    rows = [[1, 2, 1], [2]]
    result = net([{"frames": np.int32(row)} for row in rows])
    assert_close(result.output, [net.params["output/W"][np.int32(row) - 1] for row in rows])


def test_without_mask_padding_a_norm_passes_the_padding_on():
    layers = {
        "scaled": {"class": "linear", "n_out": 4, "with_bias": False},
        "norm": {"class": "math_norm", "from": "scaled", "p": 2, "axes": "F", "keep_dims": True},
        "output": {"class": "window", "from": "norm", "window_size": 3, "loss": "as_is"},
    }
    net = Net(layers, mask_padding=False, gradients=True)
    assert_close(net(BATCH, padding=2).output[0][-1, -1], [np.linalg.norm(2 * net.params["scaled/W"].sum(0))])
    assert np.isfinite(net(BATCH, padding=0).gradients["scaled/W"]).all()


@pytest.mark.parametrize("dims", [(3, -1), (2, -1, 2)])
def test_split_dims_goes_by_each_sequences_own_length(dims):
    net = Net({"output": {"class": "split_dims", "axis": "T", "dims": dims, "pad_value": 7}})
    filled = [np.pad(x["data"], [(0, -len(x["data"]) % -np.prod(dims)), (0, 0)], constant_values=7) for x in BATCH]
    assert_close(net(BATCH, padding=50).output, [x.reshape(*dims, 4) for x in filled])


def test_split_dims_without_padding_refuses_a_sequence_that_does_not_fit():
    net = Net({"output": {"class": "split_dims", "axis": "T", "dims": (-1, 2), "pad_to_multiples": False}})
    assert [len(x) for x in net(sequences([4, 2])).output] == [2, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be multiples of 2"):
        net(sequences([4, 3]))


def test_gather_gives_zeros_past_the_end_of_a_sequence_alone_and_in_a_batch():
    net = Net({"output": {"class": "gather", "axis": "T", "position": 4}})
    wanted = [BATCH[0]["data"][4], BATCH[1]["data"][4], np.zeros(4)]
    assert_close(net(BATCH, padding=50).output, wanted)
    assert_close([net([each]).output[0] for each in BATCH], wanted)
