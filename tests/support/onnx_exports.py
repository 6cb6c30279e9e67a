"""Export a config's model with random parameters as ONNX, into `out` in the current folder."""

from pathlib import Path

import returnn_tf


def exported(config, **options):
    Path("my.config").write_text(config)
    model = returnn_tf.load("my.config", allow_random_model_init=True)
    model.export("out", format="onnx", **options)
    return model
