import gc
import os

import pytest

# Before any test imports TensorFlow, as the command line does it: tests count the lines on the terminal.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not os.environ.get("ALL_CASES"):
        pytest.skip("runs with ALL_CASES=1, as in `make test-all`")


def pytest_collection_finish():
    """Tracing makes millions of objects. By default, the collector would visit all modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_make_parametrize_id(val, argname):
    """Packed bytes hold the time of packing, and all workers must give a test the same name."""
    return argname if isinstance(val, bytes) else None
