"""The translation of each TensorFlow op to ONNX. Importing this package registers them."""

from returnn_tf.export.onnx.operators import arithmetic, composites, control, indexing, products, shapes, windows

__all__ = ["arithmetic", "composites", "control", "indexing", "products", "shapes", "windows"]
