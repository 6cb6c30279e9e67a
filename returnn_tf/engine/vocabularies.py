"""Which vocabulary belongs to a model's data key or layer, and how its labels become text."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from returnn_tf.base.errors import located
from returnn_tf.datasets import Dataset, Vocabulary
from returnn_tf.datasets.vocabulary import HuggingFaceTokenizer, SentencePieces
from returnn_tf.network import ExternData, Graph
from returnn_tf.network.graph import Node

__all__ = [
    "BLANK",
    "as_text",
    "fitting",
    "input_vocabulary_of",
    "is_merged",
    "target_of",
    "target_of_node",
    "vocabulary_of",
]

BLANK = "<blank>"
"""The name of the label that CTC or a transducer has in addition to its vocabulary."""


def target_of(graph: Graph, layer: str) -> str:
    """The data key whose labels a layer gives: its own "target" or an enclosing layer's, or else the default one."""
    if layer in graph.ctc_targets:
        return graph.ctc_targets[layer]
    return target_of_node(graph, graph.refs[layer].node) if layer in graph.refs else graph.extern_data.default_target


def target_of_node(graph: Graph, node: Node) -> str:
    named = (each.common.target for each in node.lineage())
    keys = (target.removeprefix("data:") for target in named if isinstance(target, str))
    return next(filter(graph.extern_data.__contains__, keys), graph.extern_data.default_target)


def vocabulary_of(key: str, extern_data: ExternData, dataset: Dataset | None) -> Vocabulary | None:
    """The one that `extern_data` gives for a data key, or else one of the dataset's labels."""
    labels = extern_data[key].sparse_dim if key in extern_data else None
    given = extern_data.vocabs.get(key) or (labels.vocab if labels else None)
    if isinstance(given, Mapping):
        with located(f"extern_data[{key!r}]"):
            return Vocabulary.create_vocab(**given)
    if given is None and dataset and isinstance(dataset.encoders.get(key), SentencePieces | HuggingFaceTokenizer):
        return dataset.encoders[key]
    if given is None and dataset and dataset.can_serialize_data(key):
        return Vocabulary.create_vocab_from_labels(dataset.labels[key])
    return given


def input_vocabulary_of(key: str, extern_data: ExternData, dataset: Dataset | None) -> Vocabulary | None:
    """The one that turns text into a data key. The dataset's own comes first: it knows how a text is split and ends."""
    if not (labels := extern_data[key].sparse_dim):
        return None
    own = dataset.encoders.get(key) if dataset else None
    vocabulary = own if isinstance(own, Vocabulary) else vocabulary_of(key, extern_data, dataset)
    return vocabulary if vocabulary and vocabulary.num_labels <= (labels.size or vocabulary.num_labels) else None


def fitting(vocabulary: Vocabulary | None, size: int | None) -> Vocabulary | None:
    """`vocabulary` if it names `size` labels, perhaps but for the last, which is the blank of CTC or a transducer."""
    return vocabulary if vocabulary and size in (None, vocabulary.num_labels, vocabulary.num_labels + 1) else None


def is_merged(vocabulary: Vocabulary, setting: bool | None) -> bool:
    """Whether subwords are joined into words. Without `search_output_merge_bpe`, only those of SentencePiece are."""
    return bool(vocabulary.piece_spellings) if setting is None else setting


def as_text(vocabulary: Vocabulary, ids: np.ndarray, merge: bool | None) -> str:
    """The text of some label ids. `merge` is the setting that `is_merged` takes."""
    if vocabulary.num_labels in ids:  # This is an alignment, whose pieces make no words.
        return " ".join(vocabulary.id_to_label(label, BLANK) for label in ids.tolist())
    return vocabulary.get_seq_words(ids) if is_merged(vocabulary, merge) else vocabulary.get_seq_labels(ids)
