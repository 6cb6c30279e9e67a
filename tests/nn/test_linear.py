"""Large matrices take other ways than small ones, with the same results."""

import runpy
import sys
from pathlib import Path

import pytest
from nets import Net, assert_close, sequences

from returnn_tf import native_ops

DECODERS = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "benchmarks" / "decoders.py"))


@pytest.mark.parametrize("native", [True, False])
def test_large_products_equal_plain_ones(monkeypatch, request, native):
    previous = native_ops.set_enabled(native)
    request.addfinalizer(lambda: native_ops.set_enabled(previous))
    network, results, op_types = DECODERS["attention"](3, 1, 2, 5), [], []
    for limit in (10**9, 1):
        monkeypatch.setattr(sys.modules["returnn_tf.nn.linear"], "_LARGE", limit)
        net = Net(network, gradients=True, train=True)
        results.append([(result.output, result.gradients) for result in map(net, [sequences(), sequences([2], 1)])])
        op_types.append([op.type for op in net.function.graph.get_operations()])
    assert_close([[*each] for each in results[1]], [[*each] for each in results[0]])
    assert op_types[1].count("TensorListFromTensor") > op_types[0].count("TensorListFromTensor")
    assert (op_types[1].count("ReturnnAffine") > op_types[0].count("ReturnnAffine")) == native
