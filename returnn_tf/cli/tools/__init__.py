"""The tools. Each is a subcommand of `returnn-tf`, and a script in the checkout's `tools/` under RETURNN's name."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

__all__ = ["SCRIPTS", "TOOLS", "run_tool"]

TOOLS = {
    "vocab": "train a vocabulary of subwords, characters or words",
    "score": "give error rates and BLEU, with a report",
    "inspect-checkpoint": "list or print what a checkpoint holds",
    "average-checkpoints": "average the parameters of checkpoints",
    "plot-scores": "plot the scores of runs",
    "attention-weights": "write a decoder's attention weights",
    "dump-dataset": "show the sequences of a dataset",
    "hdf-dump": "write a dataset to an HDF file",
    "ngram": "estimate an n-gram language model",
    "word-error-rate": "score the output of a search",
    "bliss-to-ogg-zip": "convert a Bliss corpus",
    "compile-tf-graph": "write a graph for RASR",
    "compile-native-op": "list the op libraries of such a graph",
    "search-compiled-graph": "run a beam search over such a graph",
    "make-root": "make a returnn_root for Sisyphus",
}
"""What each does. Its module here has the same name, with underscores."""

SCRIPTS = {
    "tf_inspect_checkpoint.py": "inspect-checkpoint",
    "tf_avg_checkpoints.py": "average-checkpoints",
    "torch_avg_checkpoints.py": "average-checkpoints",
    "plot-scores.py": "plot-scores",
    "get-attention-weights.py": "attention-weights",
    "dump-dataset.py": "dump-dataset",
    "hdf_dump.py": "hdf-dump",
    "calculate-word-error-rate.py": "word-error-rate",
    "bliss-to-ogg-zip.py": "bliss-to-ogg-zip",
    "compile_tf_graph.py": "compile-tf-graph",
    "compile_native_op.py": "compile-native-op",
    "search_compiled_graph.py": "search-compiled-graph",
}
"""The names under which job managers call the tools, in the folder `tools` of a `returnn_root`."""


def run_tool(name: str, words: Sequence[str]) -> int:
    """Run one of `TOOLS` with the arguments `words`, and return its exit status."""
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").main(words, f"returnn-tf {name}")
