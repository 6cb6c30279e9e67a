"""Beam search over a graph for RASR. The search itself is one file that needs only TensorFlow, and can be copied."""

from __future__ import annotations

from collections.abc import Sequence

from returnn_tf.cli.loading import import_tensorflow_quietly

__all__ = ["main"]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    import_tensorflow_quietly()
    from returnn_tf.export.rasr import client

    return client.main(words, prog)
