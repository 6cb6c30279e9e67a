"""`returnn-tf doctor`: the facts of this machine, and whether its GPU computes what its CPU does."""

from returnn_tf.check.doctor.report import examine

__all__ = ["examine"]
