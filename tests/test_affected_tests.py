"""`make test-changed` finds the tests that mirror a changed file."""

import pytest
from affected_tests import ALWAYS, selection


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (["returnn_tf/frontend/modules/lstm.py"], {"tests/frontend/modules"}),
        (["returnn_tf/frontend/modules/lstm.py", "returnn_tf/frontend/functions/dims.py"], {"tests/frontend"}),
        (["native_ops/kernels/cpu/lstm.cc", "native_ops/kernels/cuda/lstm.cu"], {"tests/native_ops", "tests/gpu"}),
        (["tests/base/test_log.py", "tests/base/test_deleted.py"], {"tests/base/test_log.py"}),
        (["README.md", "docs/guide/rf.md", "tests/support/nets.py"], set()),
    ],
)
def test_selection(changed, expected):
    assert set(selection(changed)) == {*ALWAYS, *expected}
