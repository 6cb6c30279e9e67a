"""Which op libraries a program must load to run our graphs."""

from __future__ import annotations

from returnn_tf import native_ops
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import unknown
from returnn_tf.export.rasr.building import build_graph
from returnn_tf.export.rasr.compiling import model_to_compile
from returnn_tf.export.rasr.options import GraphOptions

__all__ = ["libraries_for_config", "libraries_for_op"]

_IN_THE_LIBRARY = """NativeLstm2 LstmGenericBase LstmLowMem EditDistanceOp FastBaumWelchOp FastBaumWelchPackedOp
    FastViterbiOp GetCtcFsaFastBwOp GetCtcFsaFastBwPackedOp"""
_WITH_GRADIENT_OP = "NativeLstm2", "LstmGenericBase", "LstmLowMem"
_WITHOUT_A_KERNEL = """TwoDLSTM Chunking UnChunking SubtensorBatchedIndex SparseToDense MaxAndArgmaxSparse
    CrossEntropySoftmaxAndGradientZSparse MultiEndFastBaumWelchOp SegmentFastBaumWelchOp NextEditDistanceRowOp
    NextEditDistanceReduceOp OptimalCompletionEditDistanceOp OptimalCompletionEditDistancePerSuccessorOp"""


def libraries_for_op(name: str) -> dict[str, str]:
    """For the op that upstream calls `name`: the files that upstream makes for it, each with the one that stands in.

    Upstream has a second file for an op's gradient, and job managers expect that. Our one library has all ops.
    """
    if name in _WITHOUT_A_KERNEL.split():
        raise UserError(f"there is no native op for {name!r}.", "Use --config to see what a model's graphs need.")
    if name not in _IN_THE_LIBRARY.split():
        raise unknown("native op", name, _IN_THE_LIBRARY.split())
    if not native_ops.is_set_up():
        raise UserError("the op library is not built.", "Install g++ or clang++, and then reinstall returnn-tf.")
    ops = [name, f"GradOf{name}"] if name in _WITH_GRADIENT_OP else [name]
    return {f"{op}.so": str(native_ops.library_path()) for op in ops}


def libraries_for_config(config: Config) -> list[str]:
    """For any graph of the config. The steps of a search use native ops even where training does not."""
    model, options = model_to_compile(config), GraphOptions()
    network = options.resolve(model)
    if any(node.spec.name == "choice" for node in network.nodes):
        return [str(native_ops.library_path())] if native_ops.is_set_up() else []
    return build_graph(model, options).libraries
