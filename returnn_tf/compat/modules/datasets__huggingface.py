"""`returnn.datasets.huggingface`."""

from __future__ import annotations

from pathlib import Path

from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.json_text import read_json_object
from returnn_tf.datasets.sources.huggingface import HuggingFaceDataset

__all__ = ["HuggingFaceDataset", "get_arrow_shard_files_from_hf_dataset_dir"]


def get_arrow_shard_files_from_hf_dataset_dir(hf_data_dir: PathLike) -> list[str]:
    """The Arrow files of a folder that `save_to_disk` has written, in their order."""
    shards = read_json_object(Path(hf_data_dir, "state.json"))["_data_files"]
    return [str(require_file(Path(hf_data_dir, shard["filename"]))) for shard in shards]
