import gc

import pytest
import tensorflow as tf


@pytest.fixture(autouse=True, scope="session")
def cheap_tracing():
    assert len(tf.config.get_visible_devices("GPU")) == 2, "run these with `-p mock_gpu`, as test_mock.py does"
    tf.debugging.disable_traceback_filtering()
    gc.disable()


@pytest.fixture
def unoptimized():
    """The graph optimizer takes most of the time of a graph that runs once. The placer does not need it."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
