"""`returnn.util.debug`."""

from __future__ import annotations

from returnn_tf.compat.modules.util__better_exchook import init_faulthandler
from returnn_tf.compat.modules.util__better_exchook import install as init_better_exchook
from returnn_tf.frontend.debug import PyTracer, check_py_traces_rf_to_pt_equal, compare_traces

__all__ = [
    "PyTracer",
    "check_py_traces_rf_to_pt_equal",
    "compare_traces",
    "init_better_exchook",
    "init_faulthandler",
    "install_lib_sig_segfault",
    "install_native_signal_handler",
]

install_lib_sig_segfault = install_native_signal_handler = init_faulthandler
