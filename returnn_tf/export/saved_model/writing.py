"""The exporter of SavedModels."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.datasets import Dataset
from returnn_tf.decoding.kenlm_file import kenlm_library
from returnn_tf.engine.checkpoints.files import file_error_cause
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.export.exporter import Exporter, OutputFolder
from returnn_tf.export.saved_model.replay import replay
from returnn_tf.export.saved_model.text import text_signatures
from returnn_tf.export.signatures.selection import Contents
from returnn_tf.export.signatures.signature import Signature
from returnn_tf.export.signatures.trials import trials_for
from returnn_tf.export.verification import Draft
from returnn_tf.native_ops.word_tables import assets_of

__all__ = ["SavedModelExporter"]

_PARTS = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}


class SavedModelExporter(Exporter):
    """Writes `model` as a SavedModel, when it is given to `run_export`.

    Args:
        model: The model, with its checkpoint.
        folder: A new or empty folder.
        signatures: Some of "forward", "search", "step" and "stream". By default all that the model has.
        native: Whether to use our ops, and to ship their library.
        from_audio: Whether the signatures take samples.
        dataset: Gives vocabularies and audio options, and its first sequences for the check.
        overwrite: Whether the folder may hold an earlier export.
    """

    def __init__(
        self,
        model: ModelRuntime,
        folder: PathLike,
        *,
        signatures: Collection[str] | None = None,
        native: bool = False,
        from_audio: bool = False,
        dataset: Dataset | None = None,
        overwrite: bool = False,
    ) -> None:
        if native and not native_ops.is_set_up():
            raise UserError("--native-ops needs the library of ops, which was not built.")
        self._model, self._dataset, self._kinds = model, dataset, signatures
        self._native, self._from_audio = native, from_audio
        self._output = OutputFolder(folder, _PARTS, overwrite)

    def reserve(self) -> AbstractContextManager[Path]:
        return self._output.reserve()

    def write(self, scratch: Path) -> Draft:
        model, dataset, folder = self._model, self._dataset, scratch / "new"
        contents = Contents(model, dataset, self._kinds, "native" if self._native else "stock", self._from_audio)
        merge = model.config.settings.search_output_merge_bpe
        signatures = contents.signatures | text_signatures(contents.signatures, contents.vocabularies, merge)
        if default := signatures.pop("forward", None) or signatures.get("search"):
            signatures = {"serving_default": default} | signatures
        functions = {name: signature.traced(name) for name, signature in signatures.items()}
        _save(folder, signatures, functions, model.store.variables, contents.assets())
        if self._native:
            (folder / "assets.extra").mkdir()
            shutil.copy(str(native_ops.library_path()), folder / "assets.extra")
        if _ngram_models(functions):
            shutil.copy(kenlm_library(), folder / "assets.extra")
        trials = trials_for(signatures, dataset)
        return Draft(replay, {"folder": str(folder.absolute())}, trials, model.config.settings.weights_dtype)

    def publish(self, scratch: Path) -> None:
        self._output.publish(scratch / "new")


def _save(
    folder: Path,
    signatures: Mapping[str, Signature],
    functions: Mapping[str, Any],
    parameters: Mapping[str, tf.Variable],
    assets: Mapping[str, Mapping[str, bytes]],
) -> None:
    ours = {id(variable) for variable in parameters.values()}
    root = tf.Module()
    root.parameters = dict(parameters)
    root.resources = [resource for signature in signatures.values() for resource in signature.resources]
    root.resources += [each for function in functions.values() for each in function.variables if id(each) not in ours]
    root.resources += _ngram_models(functions)
    with scratch_folder() as scratch:
        root.vocabularies = {
            key: [_asset(scratch / name, x) for name, x in files.items()] for key, files in assets.items()
        }
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(root, str(folder), functions, options)
        except (AssertionError, ValueError, tf.errors.OpError) as error:
            if isinstance(error, tf.errors.ResourceExhaustedError):
                raise UserError(f"cannot write the export: {file_error_cause(error)}.") from error
            raise UserError(f"TensorFlow cannot save it: {str(error).strip().splitlines()[0]:.400}") from error


def _ngram_models(functions: Mapping[str, Any]) -> list[tf.saved_model.Asset]:
    return assets_of([each for function in functions.values() for each in function.captured_inputs])


def _asset(path: Path, content: bytes) -> tf.saved_model.Asset:
    path.write_bytes(content)
    return tf.saved_model.Asset(str(path))
