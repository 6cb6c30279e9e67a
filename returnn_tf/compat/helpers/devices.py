"""Which devices TensorFlow has, and how many threads it uses."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, TextIO

import tensorflow as tf

__all__ = [
    "get_device_attr",
    "get_tf_list_local_devices",
    "is_gpu_available",
    "print_available_devices",
    "setup_tf_thread_pools",
]


def is_gpu_available() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def get_tf_list_local_devices() -> list[tf.config.LogicalDevice]:
    """Each has a `name` and a `device_type`."""
    return tf.config.list_logical_devices()


def print_available_devices(tf_session_opts: Mapping[str, Any] | None = None, file: TextIO | None = None) -> None:
    for device in get_tf_list_local_devices():
        print(device.name, _details(device.name), file=file or sys.stdout)


def get_device_attr(dev: str) -> tf.Tensor:
    """A description of the device, as a string tensor."""
    return tf.constant(_details(dev))


def _details(name: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    device = tf.config.get_visible_devices(spec.device_type)[spec.device_index or 0]
    return ", ".join(f"{key}: {value}" for key, value in tf.config.experimental.get_device_details(device).items())


def setup_tf_thread_pools(
    num_threads: int | None = None, log_file: TextIO | None = None, tf_session_opts: Mapping[str, Any] | None = None
) -> None:
    """Works only before the first op. Without a number, TensorFlow takes one thread for each core."""
    options = tf_session_opts or {}
    if count := options.get("intra_op_parallelism_threads") or num_threads:
        tf.config.threading.set_intra_op_parallelism_threads(count)
    if count := options.get("inter_op_parallelism_threads") or num_threads:
        tf.config.threading.set_inter_op_parallelism_threads(count)
