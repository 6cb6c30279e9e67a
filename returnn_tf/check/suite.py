"""Run all checks on a config."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import EagerOnly
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.check.consistency import check_batching, check_loops, check_search
from returnn_tf.check.data import DryRun, invented_samples
from returnn_tf.check.lengths import LossLengths
from returnn_tf.check.probe import Probe
from returnn_tf.check.report import Outcome, Report, Status
from returnn_tf.check.training import TrainingStep, check_stages
from returnn_tf.check.weights import check_weights
from returnn_tf.engine.checkpoints.files import checkpoint_to_load, newest_checkpoint
from returnn_tf.engine.data import train_source
from returnn_tf.engine.devices import exact_float32, on_device
from returnn_tf.engine.inference_target import weights_dtype
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.networks import untrained_outputs
from returnn_tf.engine.optim.mixed_precision import compute_dtype
from returnn_tf.engine.preflight import check_supported
from returnn_tf.engine.stages import Stages
from returnn_tf.export.exporter import run_export
from returnn_tf.export.samples import Sample
from returnn_tf.export.saved_model import SavedModelExporter
from returnn_tf.native_ops import WeightsDtype
from returnn_tf.network import Mode

__all__ = ["check_config"]

_BATCHING, _LOOPS, _SEARCH = "alone = batched", "in loop = moved out", "search = forced"
_CHECKS = "data", "filters", "CTC alignment", "pretraining", "training step", "gradients", _BATCHING, _LOOPS, _SEARCH


def check_config(config: Config, *, export: bool = False) -> Report:
    """A network that cannot be built at all is a UserError. No file is written, and `config` stays as it is."""
    check_supported(config, config.settings.task)
    compute_dtype(config)  # It must be valid. But rounding, and overflows while a loss scale settles, are no faults.
    weights = weights_dtype(config)  # It has a check of its own, and would blur the others.
    with config.temporarily(tf_amp=None, weights_dtype=None), config.as_global(), on_device(config), exact_float32():
        return _Suite(config, weights).run(export)


class _Suite:
    def __init__(self, config: Config, weights: WeightsDtype) -> None:
        self._config, self._weights = config, weights
        self._checkpoint = checkpoint_to_load(config) or newest_checkpoint(config)
        stages = Stages(config)
        self._last_epoch = config.settings.num_epochs or stages.num_pretrain_epochs + 1
        grows = not self._checkpoint and not stages[1].has_network_of(stages[self._last_epoch])
        self._new_model = functools.partial(ModelRuntime, config, self._checkpoint, self._last_epoch if grows else None)
        self._outcomes: dict[str, Outcome] = {}

    def run(self, export: bool) -> Report:
        model, config = self._new_model(), self._config
        outputs = untrained_outputs(config)
        training = TrainingStep(model) if outputs is None else None
        probe = Probe(model, Mode(losses=True), outputs)
        templates = {**probe.templates, **(training.step.templates if training else {})}
        measure = LossLengths(config, training.graph, templates) if training else None
        real = self._dry_run_data(training, measure) if training and measure and config.settings.train else []
        samples, error = _first_that_fits([real] if real else invented_samples(templates, measure), probe)
        self._attempt("pretraining", lambda: check_stages(model, self._last_epoch), Status.FAILED)
        if error:
            self._outcomes["training step"] = _outcome_of(error, Status.FAILED)
        if not error or _lacks_rasr(error):
            self._compare(Probe(model, Mode(losses=False), ["output"]) if error else probe, samples)
        if export:
            self._attempt("exported = trained", lambda: _check_export(model))
        if training and not error:
            self._attempt("training step", lambda: training.outcomes(samples, self._new_model), Status.FAILED)
        params = f"the checkpoint {self._checkpoint.prefix!r}" if self._checkpoint else "initial parameters"
        skipped = dict.fromkeys(_CHECKS, Outcome(Status.SKIPPED, "not run" if training else "there is no train_step"))
        return Report(f"checked with {params}, on {'real' if real else 'random'} sequences", skipped | self._outcomes)

    def _dry_run_data(self, training: TrainingStep, measure: LossLengths) -> list[Sample]:
        try:
            dry_run = DryRun(train_source(self._config), training.step, measure)
        except UserError as error:
            self._outcomes["data"] = Outcome.of_error(error)
            return []
        self._outcomes |= dry_run.outcomes()
        return dry_run.samples

    def _compare(self, probe: Probe, samples: list[Sample]) -> None:
        self._attempt(_BATCHING, lambda: check_batching(probe, samples))
        self._attempt(_LOOPS, lambda: check_loops(probe, samples))
        self._attempt(_SEARCH, lambda: check_search(probe.model, probe.graph.nodes, samples[-1]))
        self._attempt("smaller weights", lambda: check_weights(probe, samples, self._weights))

    def _attempt(
        self, name: str, check: Callable[[], Outcome | Mapping[str, Outcome]], status: Status = Status.FINDING
    ) -> None:
        """An error in the check `name` gets `status`, and the others go on."""
        try:
            result = check()
        except UserError as error:
            result = _outcome_of(error, status)
        self._outcomes |= {name: result} if isinstance(result, Outcome) else result


def _first_that_fits(candidates: Iterable[list[Sample]], probe: Probe) -> tuple[list[Sample], UserError | None]:
    """The first samples on which the network runs, or else the very first with their error."""
    failures = []
    for samples in candidates:
        try:
            probe.read(samples)
        except UserError as error:
            failures.append((samples, error))
        else:
            return samples, None
    return failures[0]


def _lacks_rasr(error: UserError) -> bool:
    """That says something about this machine, not about the model."""
    return "RASR" in error.message and "not found" in error.message


def _outcome_of(error: UserError, status: Status) -> Outcome:
    if isinstance(error, EagerOnly):
        return Outcome(Status.SKIPPED, f"the step runs eagerly, because of {', '.join(error.where)}")
    return Outcome.of_error(error, Status.FINDING if _lacks_rasr(error) else status)


def _check_export(model: ModelRuntime) -> Outcome:
    with scratch_folder() as folder:
        difference = run_export(SavedModelExporter(model, f"{folder}/model"))
    return Outcome(Status.OK, f"the SavedModel differs by at most {difference:.1g}")
