"""Other names for the modules that configs import."""

_FRONTEND = """_cache array_ assert_ attention build_from_dict cond const container control_flow_ctx conv
    decoder.transformer device dims dropout dtype encoder.base encoder.conformer encoder.transformer gradient
    label_smoothing linear loop loss math_ matmul module normalization parameter rand rec reduce run_ctx signal state
    tensor_array _numpy_backend backend encoder.conformer_v2 encoder.e_branchformer parametrizations parametrize
    piecewise_linear stepwise_scheduler types amp checkpoint hooks packed static_traceable"""

ALIASES = {
    "returnn.frontend": "returnn_tf.compat.frontend",
    **{f"returnn.frontend.{name}": "returnn_tf.compat.frontend" for name in _FRONTEND.split()},
    **{f"returnn.frontend.{name}": f"returnn_tf.frontend.{name}" for name in ("audio", "init", "nested")},
    **{f"returnn.frontend.audio.{name}": "returnn_tf.frontend.audio" for name in ("mel", "specaugment")},
    **{f"returnn.tensor.{name}": "returnn_tf.compat.modules.tensor" for name in ("dim", "tensor", "tensor_dict")},
    "returnn": "returnn_tf.compat.versions",
    "returnn.__main__": "returnn_tf.compat.programs.startup",
    "returnn.tensor.marked_dim": "returnn_tf.tensor.marked_dim",
    "returnn.rnn": "returnn_tf.compat.programs.startup",
    "returnn.sprint.interface": "returnn_tf.compat.programs.rasr_forwarding",
    "returnn.engine.base": "returnn_tf.compat.programs.engine",
    "returnn.tf.engine": "returnn_tf.compat.programs.engine",
    "returnn.tf.layers.base": "returnn_tf.compat.modules.tf__layers__basic",
}
"""Upstream's modules whose names are all in one module of ours."""

OLD_NAMES = {
    "CachedDataset2": "returnn.datasets.cached2",
    "Config": "returnn.config",
    "Dataset": "returnn.datasets.basic",
    "EngineBase": "returnn.engine.base",
    "GeneratingDataset": "returnn.datasets.generating",
    "HDFDataset": "returnn.datasets.hdf",
    "HyperParamTuning": "returnn.tf.hyper_param_tuning",
    "LmDataset": "returnn.datasets.lm",
    "Log": "returnn.log",
    "MetaDataset": "returnn.datasets.meta",
    "NumpyDumpDataset": "returnn.datasets.numpy_dump",
    "Pretrain": "returnn.pretrain",
    "SprintCache": "returnn.sprint.cache",
    "SprintDataset": "returnn.datasets.sprint",
    "SprintInterface": "returnn.sprint.interface",
    "TFCompat": "returnn.tf.compat",
    "TFEngine": "returnn.tf.engine",
    "TFHorovod": "returnn.tf.horovod",
    "TFNativeOp": "returnn.tf.native_op",
    "TFNetwork": "returnn.tf.network",
    "TFNetworkLayer": "returnn.tf.layers.basic",
    "TFUtil": "returnn.tf.util.basic",
    "Util": "returnn.util.basic",
    "better_exchook": "returnn.util.better_exchook",
    "extern": "returnn.extern",
}
"""From before 2020, when RETURNN was a folder of flat modules. They also work behind "returnn."."""

NOT_OFFERED = """EngineBatch TFKenLM TFNetworkRecLayer
    TFNetworkSegModLayer TFNetworkSigProcLayer TFSprint TFUpdater"""
"""Old modules that we lack. Importing one says so, and never finds a copy of RETURNN on `sys.path`."""
