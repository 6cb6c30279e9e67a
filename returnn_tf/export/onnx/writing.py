"""The exporter of ONNX files."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from returnn_tf.base.errors import unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import write_errors_reported
from returnn_tf.datasets import Dataset
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.export.exporter import Exporter, OutputFolder
from returnn_tf.export.onnx.files import write_onnx
from returnn_tf.export.onnx.rasr import rasr_setups
from returnn_tf.export.onnx.replay import replay
from returnn_tf.export.signatures.selection import SIGNATURES_OF_KIND, Contents
from returnn_tf.export.signatures.trials import trials_for
from returnn_tf.export.verification import Draft, Trial

__all__ = ["OnnxExporter"]

_FILES = ["model", "search", "encode", "step", "stream"]
_PARTS = {"assets", "rasr", *(f"{name}{ending}" for name in _FILES for ending in (".onnx", ".onnx.data"))}
_WEIGHTS = "float32", "int8"
_INT8_TOLERANCE = 0.1


class OnnxExporter(Exporter):
    """Writes `model` as ONNX files, when it is given to `run_export`.

    Args:
        model: The model, with its checkpoint.
        folder: A new or empty folder.
        signatures: Some of "forward", "search", "step" and "stream". By default all that the model has.
        from_audio: Whether the files take samples.
        weights: "float32" or "int8".
        rasr: Whether to add the files for RASR, if the model is of a kind that it knows.
        dataset: Gives vocabularies and audio options, and its first sequences for the check.
        overwrite: Whether the folder may hold an earlier export.
    """

    def __init__(
        self,
        model: ModelRuntime,
        folder: PathLike,
        *,
        signatures: Collection[str] | None = None,
        from_audio: bool = False,
        weights: str = "float32",
        rasr: bool = True,
        dataset: Dataset | None = None,
        overwrite: bool = False,
    ) -> None:
        if weights not in _WEIGHTS:
            raise unknown("type of weights", weights, _WEIGHTS)
        self._model, self._dataset, self._kinds = model, dataset, signatures
        self._from_audio, self._weights, self._rasr = from_audio, weights, rasr
        self._folder, self._output = Path(folder).resolve(), OutputFolder(folder, _PARTS, overwrite)

    def reserve(self) -> AbstractContextManager[Path]:
        return self._output.reserve()

    def write(self, scratch: Path) -> Draft:
        """Files with int8 weights can only be checked roughly. So the same in float32 are written and checked too."""
        contents = Contents(self._model, self._dataset, self._kinds, "onnx", self._from_audio)
        for kind, names in SIGNATURES_OF_KIND.items():
            with contents.working_on(kind):
                self._write_signatures(scratch, contents, [name for name in names if name in contents.signatures])
        if "forward" not in contents.signatures and "search" in contents.signatures:
            self._write_signatures(scratch, contents, ["search"], "model")
        trials = trials_for(contents.signatures, self._dataset)
        files = {f"assets/{name}": x for own in contents.assets().values() for name, x in own.items()}
        for setup in rasr_setups(contents, trials, scratch / "float32", self._folder / "rasr") if self._rasr else ():
            for name, (function, metadata) in setup.models.items():
                self._write_model(scratch, f"rasr/{name}", function, metadata)
            files |= {f"rasr/{name}": text.encode() for name, text in setup.texts.items()}
            trials = trials + setup.trials
        with write_errors_reported(self._folder):
            for path, content in ((scratch / each / name, x) for each in self._types for name, x in files.items()):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        folders = {weights: str((scratch / weights).absolute()) for weights in self._types}
        return Draft(replay, folders, [*trials, *(_with_int8(trials) if "int8" in folders else ())])

    def publish(self, scratch: Path) -> None:
        self._output.publish(scratch / self._weights)

    @property
    def _types(self) -> list[str]:
        return sorted({"float32", self._weights})

    def _write_signatures(self, scratch: Path, contents: Contents, names: Sequence[str], stem: str = "") -> None:
        """All of them or none."""
        stems = {name: stem or name.replace("forward", "model") for name in names}
        try:
            for name in names:
                signature = contents.signatures[name]
                metadata = {f"{key}_sample_rate": str(rate) for key, rate in signature.sample_rates.items()}
                self._write_model(scratch, f"{stems[name]}.onnx", signature.traced(stems[name]), metadata)
        except BaseException:
            for path in [path for each in stems.values() for path in scratch.glob(f"*/{each}.onnx*")]:
                path.unlink()
            raise

    def _write_model(self, scratch: Path, name: str, function: Any, metadata: Mapping[str, str]) -> None:
        for weights in self._types:
            write_onnx(scratch / weights / name, function, metadata, int8=weights == "int8")


def _with_int8(trials: Sequence[Trial]) -> Iterator[Trial]:
    """The same calls of the files with int8 weights. Only floats are compared, and not those of a search."""
    for trial in trials:
        is_search = trial.arguments.get("name") in ("search", "stream")
        expected = {name: x for name, x in trial.expected.items() if x.dtype.kind == "f" and not is_search}

        def view(arrays: Any, trial: Trial = trial, names: Collection[str] = expected) -> Any:
            return {name: x for name, x in trial.view(arrays).items() if name in names}

        yield dataclasses.replace(
            trial,
            subject=f"{trial.subject} with int8 weights",
            arguments=trial.arguments | {"weights": "int8"},
            expected=expected,
            view=view,
            hint="This model does not bear the rounding. Export it with float32 weights.",
            before_saving=None,
            tolerance=_INT8_TOLERANCE,
        )
