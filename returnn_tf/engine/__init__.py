"""Run what a config asks for: training, evaluation, forwarding and search. See docs/guide/training.md."""

from returnn_tf.engine.reporting.net_dict import as_net_dict_config
from returnn_tf.engine.reporting.summary import Summary, summarize
from returnn_tf.engine.tasks.dispatch import run_task, run_training

__all__ = ["Summary", "as_net_dict_config", "run_task", "run_training", "summarize"]
