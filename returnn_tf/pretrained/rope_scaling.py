"""Rotary positions that are scaled for texts longer than those of pretraining.

Each kind divides some of the frequencies by a `factor`. They differ in which ones.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.pretrained.hub import Description

__all__ = ["ROPE_TYPES", "Rope", "rope_of"]

ROPE_TYPES = None, "default", "linear", "llama3", "yarn"
"""With "dynamic" and "longrope" the frequencies change with the text's length, so a KV cache would hold wrong keys."""


class Rope(NamedTuple):
    """The `frequencies` of the pairs of features in a head, and a factor for the energies of attention."""

    frequencies: list[float]
    energy_scale: float = 1.0


def rope_of(config: Description, head_size: int) -> Rope:
    """`config` has the entries of config.json, with the rotary ones among them. Its "rope_type" is in `ROPE_TYPES`."""
    kind, base = config.get("rope_type", "default"), config.number("rope_theta", 1e4)
    frequencies = float(base) ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return Rope(frequencies.tolist())
    factor = config.real("factor")
    if kind == "yarn":
        slowed = _yarn_shares(config, base, head_size)
    else:
        slowed = _llama3_shares(config, frequencies) if kind == "llama3" else np.ones_like(frequencies)
    frequencies *= 1 - slowed + slowed / factor
    return Rope(frequencies.tolist(), _yarn_amplitude(config, factor) ** 2 if kind == "yarn" else 1.0)


def _original_length(config: Description) -> int:
    return config.number("original_max_position_embeddings", config.get("max_position_embeddings"))


def _llama3_shares(config: Description, frequencies: np.ndarray) -> np.ndarray:
    """How much of each frequency is slowed: all if it turns seldom within the original length, and none if often."""
    seldom, often = config.real("low_freq_factor"), config.real("high_freq_factor")
    if often < seldom:
        raise UserError("config.json has a high_freq_factor below its low_freq_factor.")
    return np.interp(_original_length(config) * frequencies / (2 * math.pi), [seldom, often], [1.0, 0.0])


def _yarn_shares(config: Description, base: float, head_size: int) -> np.ndarray:
    """Likewise (Peng et al., 2023), but the share grows evenly with the number of the pair."""
    turns = np.array([config.number("beta_fast", 32.0), config.number("beta_slow", 1.0)])
    first, last = head_size / 2 * np.log(_original_length(config) / (2 * math.pi * turns)) / math.log(base)
    if config.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_amplitude(config: Description, factor: float) -> float:
    """What YaRN multiplies both the queries and the keys by."""
    if config.get("attention_factor") is not None:
        return config.real("attention_factor")
    growth = math.log(max(factor, 1)) / 10
    if config.get("mscale") and config.get("mscale_all_dim"):
        return (1 + growth * config.real("mscale")) / (1 + growth * config.real("mscale_all_dim"))
    return 1 + growth
