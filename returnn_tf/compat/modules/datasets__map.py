"""`returnn.datasets.map`."""

from returnn_tf.datasets.sources.map_style import FromListDataset, MapDatasetBase, MapDatasetWrapper

__all__ = ["FromListDataset", "MapDatasetBase", "MapDatasetWrapper"]
