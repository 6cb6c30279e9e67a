"""Signatures that take samples, and make the dataset's features in the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.datasets import Dataset
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.datasets.audio.graph_features import GraphFeatures
from returnn_tf.export.signatures.padding import checked_lengths
from returnn_tf.export.signatures.signature import Signature, Tensors
from returnn_tf.export.verification import Arrays
from returnn_tf.tensor import lengths_key

__all__ = ["features_of", "with_audio"]


def features_of(dataset: Dataset | None) -> dict[str, GraphFeatures]:
    """For each data key that the dataset makes of audio."""
    encoders = dataset.encoders if dataset else {}
    extractors = {key: each for key, each in encoders.items() if isinstance(each, ExtractAudioFeatures)}
    if not dataset or not extractors:
        hint = "It takes them from 'dev', 'eval', 'forward_data', 'search_data' or 'train': the first that is defined."
        raise UserError("--from-audio needs a dataset with 'audio' options, such as an OggZipDataset.", hint)
    features = {}
    with located(f"dataset {dataset.name!r}"):
        for key, extractor in extractors.items():
            if key in dataset.context_frames:
                raise UserError("--from-audio does not implement 'context_window'.")
            features[key] = GraphFeatures(extractor, extractor.sample_rate or _sample_rate(dataset))
            log.info("the input %r takes samples at %d Hz.", key, features[key].sample_rate)
    return features


def _sample_rate(dataset: Dataset) -> int:
    if not (rate := dataset.rate_choice.rate()):
        raise UserError("the sample rate is not known.", "Set 'sample_rate' in the audio options.")
    return rate


def with_audio(signature: Signature, features: Mapping[str, GraphFeatures]) -> Signature:
    """`signature` with samples, [batch, time] or [batch, time, channels], for each data key in `features`."""
    features = {key: each for key, each in features.items() if key in signature.inputs}
    if not features:
        return signature
    specs = {}
    for key, each in features.items():
        shape = [None, None, *each.extractor.frame_shape]
        if signature.inputs[key].shape != shape:
            message = f"the audio options give frames of {shape[2:]}, but it is {signature.templates[key]}."
            raise UserError(message, where=f"extern_data[{key!r}]")
        specs[key] = tf.TensorSpec(shape[:-1], tf.float32)

    def function(given: Tensors) -> Tensors:
        batch = dict(given)
        for key, each in features.items():
            name = lengths_key(key)
            frames, batch[name] = each(
                given[key], checked_lengths(name, given[name], given[key], 1, each.samples_for(1))
            )
            batch[key] = tf.cast(frames, signature.inputs[key].dtype)
        return signature.function(batch)

    def reference(given: Arrays) -> Arrays:
        batch = dict(given)
        for key, each in features.items():
            clips = (clip[:length] for clip, length in zip(given[key], given[lengths_key(key)], strict=True))
            frames = [each.extractor.get_audio_features(clip, each.sample_rate) for clip in clips]
            batch |= _padded(key, frames, signature.inputs[key].dtype.name)
        assert signature.reference
        return signature.reference(batch)

    def example(batch: Arrays) -> Arrays:
        """Noise that swells and fades, with as many frames as the batch has."""
        given, random = signature.example(batch), np.random.default_rng(0)
        for key, each in features.items():
            sizes = [each.samples_for(count * each.extractor.join_frames) for count in given[lengths_key(key)].tolist()]
            noise = [random.uniform(-1, 1, [*specs[key].shape[2:], size]) for size in sizes]
            given |= _padded(key, [(x * np.sin(np.linspace(1, 9, x.shape[-1]))).T for x in noise], "float32")
        return given

    inputs, rates = {**signature.inputs, **specs}, {key: each.sample_rate for key, each in features.items()}
    return dataclasses.replace(
        signature, inputs=inputs, function=function, reference=reference, example=example, sample_rates=rates
    )


def _padded(key: str, rows: list[np.ndarray], dtype: str) -> Arrays:
    lengths = np.array([len(row) for row in rows], np.int32)
    values = np.zeros([len(rows), lengths.max(), *rows[0].shape[1:]], dtype)
    values[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return {key: values, lengths_key(key): lengths}
