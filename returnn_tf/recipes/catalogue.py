"""The recipes by name."""

from __future__ import annotations

import dataclasses
import pkgutil
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from returnn_tf.base import Config, UserError
from returnn_tf.base.files import read_text
from returnn_tf.base.log import log
from returnn_tf.base.outputs import reserved, write_text

if TYPE_CHECKING:
    from returnn_tf.api import Model

__all__ = ["RECIPES", "Experiment", "Recipe"]

LoadConfig = Callable[[Path, dict[str, str]], Config]
"""Loads a config file with some `++key value` pairs, beside those that the user has given."""


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A recipe's config in its folder. The engine is imported late, because it brings TensorFlow."""

    config: Path
    load_config: LoadConfig

    def run(self, **overrides: str) -> None:
        """Run the config's task as the command does, so that a signal saves and stops a training."""
        from returnn_tf.engine import run_task

        run_task(self.load_config(self.config, overrides))

    def train(self) -> Model:
        from returnn_tf.api import load

        start = time.monotonic()
        self.run(task="train")
        log.info("training took %.0f s", time.monotonic() - start)
        return load(self.load_config(self.config, {"task": "search"}))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A config in this package, and the function that makes its data, runs it and scores the result.

    `driver` is given by name, because its module imports TensorFlow. It gets an `Experiment`,
    and then the user's folder if `corpus` says what that must hold. `files` are patterns for the names of what
    it writes beside the config. In a folder that has the config they are the recipe's own, and elsewhere the user's.
    """

    description: str
    config: str
    driver: str
    corpus: str | None = None
    files: tuple[str, ...] = ()

    def run(self, folder: Path, load_config: LoadConfig, corpus: str | None = None) -> None:
        if bool(corpus) != bool(self.corpus):
            need = f"needs --corpus DIR, with {self.corpus}" if self.corpus else "takes no --corpus"
            raise UserError(f"this recipe {need}.", where="the command line")
        path, text = folder / self.config, resources.files(__package__).joinpath(self.config).read_text("utf-8")
        with reserved(path):
            if not path.exists():
                self._require_room(folder)
                write_text(path, text)
            elif read_text(path) != text:
                log.warning("using %s, which differs from the recipe's. Delete its folder to start anew.", path)
            driver = pkgutil.resolve_name(f"{__package__}.{self.driver}")
            driver(Experiment(path, load_config), *[Path(corpus)] if corpus else [])

    def _require_room(self, folder: Path) -> None:
        if taken := sorted(file.name for pattern in self.files for file in folder.glob(pattern)):
            message = f"it has files that this recipe has not written, and would replace: {', '.join(taken)}."
            raise UserError(message, "Give --dir another folder.", f"folder {str(folder)!r}")


_G2P_FILES = "train.hdf", "dev.hdf", "test.hdf", "*.guesses.txt"
_AN4_CORPUS = "a checkout of cmusphinx/an4"
_AN4_FILES = "train.tsv", "dev.tsv", "test.tsv", "words.txt"
RECIPES = {
    "g2p": Recipe(
        "pronounce English words with a BLSTM and CTC",
        "g2p.config",
        "g2p:run_ctc",
        files=_G2P_FILES,
    ),
    "g2p-attention": Recipe(
        "the same with attention and beam search",
        "g2p-attention.config",
        "g2p_attention:run",
        files=(*_G2P_FILES, "attention.png"),
    ),
    "an4": Recipe(
        "recognise speech with CTC and attention",
        "an4.config",
        "an4:run",
        corpus=_AN4_CORPUS,
        files=_AN4_FILES,
    ),
    "an4-conformer": Recipe(
        "the same with a Conformer, CTC on phonemes, a lexicon and a trigram",
        "an4-conformer.config",
        "an4:run_with_lexicon_and_ngram",
        corpus=_AN4_CORPUS,
        files=(*_AN4_FILES, "lexicon.txt", "lm.arpa"),
    ),
    "an4-streaming": Recipe(
        "the same with a streaming transducer",
        "an4-streaming.config",
        "an4:run_with_lexicon",
        corpus=_AN4_CORPUS,
        files=(*_AN4_FILES, "lexicon.txt"),
    ),
    "an4-wav2vec2": Recipe(
        "the same by fine-tuning wav2vec 2.0",
        "an4-wav2vec2.config",
        "an4:run_with_ngram",
        corpus=_AN4_CORPUS,
        files=(*_AN4_FILES, "lm.arpa"),
    ),
    "llama": Recipe("continue a prompt with the language model SmolLM2", "llama.config", "llama:run"),
}
