"""The values of the config key `task`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from returnn_tf.base import Config
from returnn_tf.base.blame import user_code
from returnn_tf.base.cpus import num_threads
from returnn_tf.base.errors import located
from returnn_tf.base.memory import share_heaps
from returnn_tf.base.registry import Registry
from returnn_tf.base.stalls import stalls_reported
from returnn_tf.engine.devices import log_device, select_device, warn_about_unused_gpu
from returnn_tf.engine.distributed import joined_strategy, require_one_worker
from returnn_tf.engine.outputs import outputs_of_task
from returnn_tf.engine.preflight import check_supported, warn_about_suspicious_keys
from returnn_tf.engine.tasks.evaluate import Evaluation
from returnn_tf.engine.tasks.forward import Forwarding
from returnn_tf.engine.tasks.forward_callback import CallbackForwarding
from returnn_tf.engine.tasks.priors import Priors
from returnn_tf.engine.tasks.search import Search
from returnn_tf.engine.tasks.train import Training
from returnn_tf.engine.tasks.tuning import Tuning

__all__ = ["run_task", "run_training"]


class _Task(Protocol):
    """The constructor reads every setting and builds the network, so that mistakes show before the first batch."""

    def run(self) -> None: ...


_TASKS = Registry[Callable[..., _Task]](
    "task",
    {
        "train": Training,
        "eval": Evaluation,
        "forward": Forwarding,
        "search": Search,
        "compute_priors": Priors,
        "hyper_param_tuning": Tuning,
    },
)


def run_task(config: Config) -> None:
    """Run the config's task. Messages go to the logger "returnn_tf"."""
    if config.settings.task in ("forward", "search"):
        share_heaps(num_threads())
    _start_up(config)
    name = config.settings.task
    with located("config key 'task'"):
        prepare = _TASKS[name]
    check_supported(config, {"compute_priors": "forward", "hyper_param_tuning": "train"}.get(name, name))
    select_device(config)
    with stalls_reported(config.settings.stall_warning_seconds), outputs_of_task():
        if prepare is Training or prepare is Evaluation:
            with joined_strategy(config) as strategy:
                log_device(config, len(strategy.devices))
                _run(prepare(config, strategy), config)
        else:
            require_one_worker(config, name)
            log_device(config)
            has_callback = name in ("forward", "search") and config.settings.forward_callback
            _run(CallbackForwarding(config, f"{name}_data") if has_callback else prepare(config), config)


def run_training(config: Config) -> None:
    """The task "train" for a program that owns the process, and so keeps its signal handlers and devices."""
    _start_up(config)
    check_supported(config, "train")
    warn_about_unused_gpu(config)
    with stalls_reported(config.settings.stall_warning_seconds), outputs_of_task(), joined_strategy(config) as strategy:
        log_device(config, len(strategy.devices))
        _run(Training(config, strategy, handles_signals=False), config)


def _start_up(config: Config) -> None:
    if callback := config.settings.startup_callback:
        with user_code("config key 'startup_callback'"):
            callback(config=config)


def _run(task: _Task, config: Config) -> None:
    warn_about_suspicious_keys(config)
    task.run()
