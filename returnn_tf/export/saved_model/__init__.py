"""SavedModels for plain TensorFlow and TensorFlow Serving. See docs/guide/export.md."""

from returnn_tf.export.saved_model.writing import SavedModelExporter

__all__ = ["SavedModelExporter"]
