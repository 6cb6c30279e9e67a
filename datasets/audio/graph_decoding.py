"""The option `"decoder": "tensorflow-io"`: decode many clips at once, on the threads of `tf.data`."""

from __future__ import annotations

import atexit
import functools
import io
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import soundfile

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.audio import ogg, trailers
from returnn_tf.datasets.audio.decoding import is_whole_by_header, refuse_unread_audio
from returnn_tf.datasets.audio.samples import MAX_SAMPLES, Audio

__all__ = ["decode_in_graph", "require_decoder"]

# The encodings for which tensorflow-io gives the samples that libsndfile gives.
_CODECS = [("WAV", "PCM_16"), ("FLAC", "PCM_16"), ("OGG", "VORBIS")]
_WHERE = "option 'decoder'"


class _Header(NamedTuple):
    codec: int
    shape: tuple[int, int]
    sample_rate: int


def require_decoder() -> Callable[..., Any]:
    if multiprocessing.parent_process():
        raise UserError("tensorflow-io cannot run in a worker process.", "Remove the option.", _WHERE)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _decoder()
    except (ImportError, NotImplementedError, AttributeError) as error:
        hint = "It needs TensorFlow 2.16: pip install 'returnn-tf[io]'. Or remove the option."
        raise UserError(f"tensorflow-io does not load: {error!s:.200}.", hint, _WHERE) from error


def decode_in_graph(contents: Sequence[bytes]) -> list[Audio | None]:
    """None marks a clip that is left to the default decoder, which knows more encodings and explains what is wrong."""
    import tensorflow as tf

    results: list[Audio | None] = [None] * len(contents)
    if not (headers := {index: header for index, content in enumerate(contents) if (header := _header(content))}):
        return results
    try:
        decoded = require_decoder()([contents[index] for index in headers], [each.codec for each in headers.values()])
    except tf.errors.OpError:
        return results
    for (index, header), row in zip(headers.items(), decoded.numpy(), strict=True):
        if len(row) == header.shape[0] * header.shape[1]:
            results[index] = Audio(row if header.shape[1] == 1 else row.reshape(header.shape), header.sample_rate)
    return results


def _header(content: bytes) -> _Header | None:
    file = io.BytesIO(content)
    with suppress(UserError, soundfile.LibsndfileError), soundfile.SoundFile(file) as clip:
        codec = clip.format, clip.subtype
        if codec not in _CODECS or clip.frames * clip.channels > MAX_SAMPLES or not is_whole_by_header(clip):
            return None
        if clip.format == "OGG" and len(ogg.links(io.BytesIO(content))) != 1:
            return None
        clip.seek(clip.frames - 1)  # tensorflow-io would wait for ever for the missing end of a FLAC file.
        if len(clip.read(1)):
            if clip.format == "FLAC":  # The seek may have led into a second file.
                trailers.refuse_joined_file(file, 1)
            refuse_unread_audio(clip, file)
            return _Header(_CODECS.index(codec), (clip.frames, clip.channels), clip.samplerate)
    return None


@functools.cache
def _decoder() -> Callable[..., Any]:
    import tensorflow as tf
    import tensorflow_io as tfio

    def decode_one(content: tf.Tensor, codec: tf.Tensor) -> tf.Tensor:
        branches = [
            lambda: tf.cast(tfio.audio.decode_wav(content, dtype=tf.int16), tf.float32) / 2**15,
            lambda: tf.cast(tfio.audio.decode_flac(content, dtype=tf.int16), tf.float32) / 2**15,
            lambda: tfio.audio.decode_vorbis(content),
        ]
        return tf.reshape(tf.switch_case(codec, branches), [-1])

    def decode_all(contents: tf.Tensor, codecs: tf.Tensor) -> tf.RaggedTensor:
        clips = tf.data.Dataset.from_tensor_slices((contents, codecs)).map(decode_one, tf.data.AUTOTUNE)
        return clips.ragged_batch(tf.size(contents, tf.int64)).get_single_element()

    signature = [tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int32)]
    function = tf.function(decode_all, input_signature=signature, autograph=False)
    function.get_concrete_function()  # The library loads only now.
    atexit.register(_decoder.cache_clear)  # TensorFlow complains about a function that outlives it.
    return function
