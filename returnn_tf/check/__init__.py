"""`returnn-tf check`: test a config's own model before it is trained. See docs/guide/check.md."""

from returnn_tf.check.report import Outcome, Report, Status
from returnn_tf.check.suite import check_config

__all__ = ["Outcome", "Report", "Status", "check_config"]
