"""rf's ready-made modules. They run on both back ends."""

# ruff: noqa: F403
import inspect

from returnn_tf.frontend.modules.attention import *
from returnn_tf.frontend.modules.conformer import *
from returnn_tf.frontend.modules.containers import *
from returnn_tf.frontend.modules.convolution import *
from returnn_tf.frontend.modules.ctc import *
from returnn_tf.frontend.modules.e_branchformer import *
from returnn_tf.frontend.modules.feed_forward import *
from returnn_tf.frontend.modules.fusion import *
from returnn_tf.frontend.modules.interfaces import *
from returnn_tf.frontend.modules.kept_state import *
from returnn_tf.frontend.modules.linear import *
from returnn_tf.frontend.modules.lstm import *
from returnn_tf.frontend.modules.normalization import *
from returnn_tf.frontend.modules.positional_attention import *
from returnn_tf.frontend.modules.positions import *
from returnn_tf.frontend.modules.schedules import *
from returnn_tf.frontend.modules.search import *
from returnn_tf.frontend.modules.transducer import *
from returnn_tf.frontend.modules.transducer_search import *
from returnn_tf.frontend.modules.transformer import *
from returnn_tf.frontend.modules.transformer_layers import *

# Without this the files would be exported too, and `lstm` would hide the function `rf.lstm`.
__all__ = [name for name, value in list(vars().items()) if name[0] != "_" and not inspect.ismodule(value)]
