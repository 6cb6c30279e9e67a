"""ONNX files for ONNX Runtime and for RASR. See docs/guide/onnx.md."""

from returnn_tf.export.onnx.writing import OnnxExporter

__all__ = ["OnnxExporter"]
