"""Call several SavedModels in one fresh process, which imports only TensorFlow."""

import functools

import tensorflow as tf


def call_all(calls):
    """The outputs of each call, which is a folder, the name of a signature, and its inputs."""
    load, results = functools.lru_cache(1)(tf.saved_model.load), []
    for folder, name, inputs in calls:
        outputs = load(folder).signatures[name](**{key: tf.constant(array) for key, array in inputs.items()})
        results.append({key: output.numpy() for key, output in outputs.items()})
    return results
