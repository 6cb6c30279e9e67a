"""`task = "eval"`, and the evaluation after each epoch of training."""

from __future__ import annotations

import math
import os
import pprint
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from returnn_tf.base import Config, UserError
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import write_text
from returnn_tf.engine.checkpoints.loading import preloads_for_inference
from returnn_tf.engine.data import Source, eval_sources
from returnn_tf.engine.epoch_runner import EpochRunner
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.optim.learning_rate import LearningRateControl
from returnn_tf.engine.outputs import claim_output
from returnn_tf.engine.reporting.scores import format_scores
from returnn_tf.engine.strategy import ONE_DEVICE, Strategy
from returnn_tf.network import Mode

__all__ = ["Evaluation", "eval_runners", "evaluate", "scores_of_dataset"]

# Any other key may change the data or the model, also one that only the config's own code reads.
_KEYS_WITHOUT_EFFECT = {
    *("task", "load_epoch", "epoch", "num_epochs", "learning_rate_file", "eval_output_file", "overwrite_outputs"),
    *("log", "log_verbosity", "device", "batch_size", "max_seqs", "tf_distribute", "stall_warning_seconds"),
}


def eval_runners(model: ModelRuntime, sources: Sequence[Source]) -> list[EpochRunner]:
    """A pass for each dataset, all on one trace."""
    if not sources:
        return []
    graph, is_training = model.resolve(Mode(losses=True)), model.config.settings.task.lower() == "train"
    step = model.prepare(graph, target=None if is_training else inference_target(model.config, graph))
    return [EpochRunner(model, step, source) for source in sources]


def evaluate(
    runners: Sequence[EpochRunner],
    epoch: int,
    goes_on: Callable[[bool], bool] = bool,
    around: Callable[[EpochRunner], AbstractContextManager[object]] = nullcontext,
) -> dict[str, float]:
    """Score each dataset, each inside `around`, and return the scores by the names in the learning-rate file."""
    scores: dict[str, float] = {}
    for one in runners:
        name = one.source.name
        with around(one):
            one.run(epoch, f"epoch {epoch} {name}", goes_on=goes_on)
        if not one.stats.num_batches:
            log.warning("the dataset %r gave no batch, so it has no score.", name)
        scores |= one.scores.named(f"{name}_")
    if scores:
        log.log(RESULT, "epoch %d: %s", epoch, format_scores(scores))
    return scores


def scores_of_dataset(name: str, scores: Mapping[str, float]) -> dict[str, float]:
    """Those among an epoch's `scores` that were measured on the dataset `name`."""
    return {
        key: value
        for key, value in scores.items()
        if key.startswith((f"{name}_score", f"{name}_error", f"{name}_loss"))
    }


def _missing_scores(one: EpochRunner, known: Mapping[str, float]) -> dict[str, float]:
    """The scores of a pass that are not `known`. There are none if the known ones show that its data is other data."""
    name = one.source.name
    found, known = one.scores.named(f"{name}_"), scores_of_dataset(name, known)
    if all(key in found and math.isclose(found[key], known[key], rel_tol=1e-3, abs_tol=1e-6) for key in known):
        return {key: value for key, value in found.items() if key not in known}
    return {}


class Evaluation:
    """Scores a checkpoint on `dev`, `eval` and `eval_datasets`."""

    def __init__(self, config: Config, strategy: Strategy = ONE_DEVICE) -> None:
        self._output_file = config.settings.eval_output_file if strategy.is_chief else None
        claim_output(config, self._output_file, "dev", "eval", "eval_datasets")
        if not (sources := eval_sources(config, strategy)):
            raise UserError("there is no dataset to evaluate on.", "Define `dev`, `eval` or `eval_datasets`.")
        self._model = ModelRuntime.trained(config, strategy)
        strategy.require_same(self._model.steps_done, "the checkpoint's step", "All workers must see the same files.")
        self._runners = eval_runners(self._model, sources)
        self._config, self._is_chief = config, strategy.is_chief
        self._version = self._checkpoint_version()

    def run(self) -> None:
        evaluate(self._runners, self._model.loaded_epoch)
        if self._output_file:
            write_text(self._output_file, pprint.pformat(dict(self._results())) + "\n")
        is_exact = not inference_target(self._config).rounds_weights  # Only then are the scores those of training.
        if is_exact and self._is_chief and self._model.checkpoint and self._config.settings.learning_rate_file:
            self._complete_history()

    def _complete_history(self) -> None:
        """Add the scores that the learning-rate file lacks, if they are what training would have put there."""
        control, epoch = LearningRateControl(self._config), self._model.loaded_epoch
        runners = [one for one in self._runners if self._belongs_in_history(one.source.name)]

        def missing() -> dict[str, float]:
            known = control.history[epoch].scores if epoch in control.history else {}
            return {key: value for one in runners for key, value in _missing_scores(one, known).items()}

        if missing():  # or there is no need to lock, nor for the right to write
            with control.history.changing():
                # A restarted training may have abandoned the checkpoint since it was loaded.
                if self._checkpoint_version() == self._version and (scores := missing()):
                    control.rate(epoch)
                    control.history[epoch].scores.update(scores)

    def _belongs_in_history(self, name: str) -> bool:
        config = self._config
        changed = set(config.command_line_keys) - _KEYS_WITHOUT_EFFECT
        if "learning_rate_file" in config.command_line_keys:
            changed -= {"model"}
        if name in ("dev", "eval"):
            changed -= {"dev", "eval", "eval_datasets"} - {name}
        if config.settings.load or preloads_for_inference(config):
            cause = "the parameters are not those of this run's checkpoint alone"
        elif len(config.files) > 1:
            cause = f"{config.files[-1]!r} may change the data or the model of {config.files[0]!r}"
        elif changed:
            cause = f"the command line sets {', '.join(sorted(changed))}"
        else:
            return True
        log.info("the scores of %r are not added to the learning-rate file: %s.", name, cause)
        return False

    def _checkpoint_version(self) -> object:
        with suppress(OSError):
            status = os.stat(self._model.checkpoint.main_file) if self._model.checkpoint else None
            return status and (status.st_ino, status.st_mtime_ns)
        return None

    def _results(self) -> Iterator[tuple[str, dict[str, dict[str, float]]]]:
        """In the layout of upstream's `eval_output_file`."""
        for one in self._runners:
            scores = {f"cost:{name}": value for name, value in one.scores.means("score").items()}
            errors = {f"error:{name}": value for name, value in one.scores.means("error").items()}
            yield one.source.name, {"score": scores, "error": errors}
