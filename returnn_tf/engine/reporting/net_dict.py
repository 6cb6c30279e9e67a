"""`returnn-tf summary --net-dict`: an rf config as a config with layer dicts."""

from __future__ import annotations

import types

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.base.log import log
from returnn_tf.engine.model import trace
from returnn_tf.engine.networks import Networks
from returnn_tf.engine.preflight import check_supported
from returnn_tf.engine.stages import final_epoch
from returnn_tf.frontend.lowering.dump import ConfigWriter
from returnn_tf.network import Mode, ShapeStore
from returnn_tf.tensor import Dim

__all__ = ["as_net_dict_config"]

_COMPILED = ("get_model", "train_step", "forward_step", "model_outputs", "extern_data", "behavior_version", "config")
_CODE = (types.ModuleType, type, Dim, rf.Tensor)
# Without it, a schedule or a dataset that holds code would silently give way to its key's default.
_STAND_IN = """
def {key}(*_, **__):
    raise NotImplementedError("{key} holds code. Copy it from the config that this one was made from.")"""


def as_net_dict_config(config: Config, epoch: int | None = None) -> str:
    """The config's plain settings, and a dict for each of training, evaluation and inference."""
    if not config.settings.get_model:
        raise UserError("--net-dict compiles an rf model, but the config has no 'get_model'.")
    check_supported(config, "summary")
    writer, networks = ConfigWriter(), Networks(config, epoch or final_epoch(config), 0)
    settings = {key: config.typed_value(key) for key in config.given_keys() if key not in _COMPILED and key[0] != "_"}
    lost = [key for key, value in settings.items() if not isinstance(value, _CODE) and not writer.assign(key, value)]
    stand_ins = [_STAND_IN.format(key=key) for key in lost]
    extern_data = networks.extern_data
    writer.assign("extern_data", dict(extern_data))
    lost += [
        f"the vocab of {k}"
        for k, v in extern_data.vocabs.items()
        if not writer.assign(f"extern_data[{k!r}]['vocab']", v)
    ]
    if lost:
        log.warning("these hold code, and must be copied over if a task needs them: %s.", ", ".join(lost))
    with rf.use_config(config):
        writer.assign("behavior_version", rf.behavior_version())
    writer.assign("compiled_from_rf", True)
    for key, stage in {"train_network": "train_step", "eval_network": "train_step", "network": "forward_step"}.items():
        if config.settings[stage]:
            graph = networks.resolve(Mode(), None if stage == "train_step" else [])
            trace(config, graph, ShapeStore(), lambda run, network: (), train=key == "train_network")
            writer.assign_layers(key, graph.as_net_dict())
    return "\n".join([str(writer), *stand_ins])
