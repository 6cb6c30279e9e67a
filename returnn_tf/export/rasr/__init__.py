"""Graphs for RASR: acoustic models, language models and step-by-step decoders. See docs/guide/rasr.md."""

from returnn_tf.export.rasr.compiling import OutputFiles, RasrExporter
from returnn_tf.export.rasr.options import GraphOptions

__all__ = ["GraphOptions", "OutputFiles", "RasrExporter"]
