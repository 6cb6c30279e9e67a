"""The utterances of a speech corpus, in the formats of the field. See docs/guide/corpora.md.

Listing a corpus opens no audio and runs no command. `datasets.audio.utterances` reads the samples.
"""

from returnn_tf.datasets.corpora.formats import is_corpus, read_corpus
from returnn_tf.datasets.corpora.utterance import Utterance

__all__ = ["Utterance", "is_corpus", "read_corpus"]
