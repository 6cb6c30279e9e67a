"""`pretrain`: smaller networks for the first epochs, derived from the config's own."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.network.options import as_list

__all__ = ["COPY_MODES", "Pretrain", "WrapEpochValue"]

Layers = dict[str, Any]

COPY_MODES = (None, "ifpossible", "subset", "reset")
_MAX_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class WrapEpochValue:
    """A value in a network that is `func(epoch=...)` in each epoch of pretraining, and then keeps the last one."""

    func: Callable[..., Any]

    def get_value(self, epoch: int) -> Any:
        return self.func(epoch=epoch)


class Pretrain:
    """The networks of the epochs 1 to `num_epochs`. The last of them is the whole network."""

    def __init__(
        self,
        original_network_json: Layers,
        *,
        construction_algo: str | Callable[..., Layers | None] = "from_output",
        repetitions: int | Sequence[int] | Mapping[int | str, int] | None = None,
        copy_param_mode: str | None = None,
        copy_output_layer: bool | str | None = None,
        output_layers: Sequence[str] = ("output",),
        input_layers: Sequence[str] = ("data",),
        greedy: bool | None = None,
    ) -> None:
        if greedy:
            raise UserError("'greedy' exists only in RETURNN's Theano back end.")
        if copy_param_mode not in COPY_MODES:
            raise unknown("copy_param_mode", copy_param_mode, filter(None, COPY_MODES))
        self.copy_param_mode = copy_param_mode
        self.copy_output_layer = copy_output_layer not in (False, "reset")
        whole = original_network_json
        if callable(construction_algo):
            steps = [*_constructed(whole, construction_algo), whole]
        elif construction_algo == "from_output":
            steps = _with_new_parameters([*_shrinking(whole, output_layers, input_layers)][::-1], whole, output_layers)
        elif construction_algo == "from_input":
            steps = _with_new_parameters([*_growing(whole, output_layers)], whole, output_layers)
        elif construction_algo == "no_network_modifications":
            steps = [whole]
        else:
            raise unknown("construction_algo", construction_algo, ["from_output", "from_input"])
        counts = zip(steps, _counts(repetitions or 1, len(steps)), strict=True)
        self._networks = [step for step, count in counts for _ in range(step.get("#repetition", count))]
        if not self._networks:
            raise UserError("with these repetitions, no epoch is left for pretraining.")

    @classmethod
    def from_config(cls, config: Config, network: Layers) -> Pretrain:
        """`pretrain` is True, "default" or the options, each of which can also be a key `pretrain_<option>`."""
        given = config.settings.pretrain
        keys = ("construction_algo", "repetitions", "copy_output_layer", "greedy")
        options = {key: config.settings[f"pretrain_{key}"] for key in keys if f"pretrain_{key}" in config.settings}
        with located("config key 'pretrain'"):
            if not isinstance(given, Mapping) and given not in (True, "default"):
                raise UserError(f"expected 'default' or a dict of options, got {given!r:.60}.")
            options |= given if isinstance(given, Mapping) else {}
            check_options(options, keyword_options(cls.__init__))
            return cls(network, **options)

    @property
    def num_epochs(self) -> int:
        return len(self._networks)

    def network(self, epoch: int) -> Layers:
        epoch = min(epoch, self.num_epochs)
        layers = self._networks[epoch - 1]
        return {name: _in_epoch(layer, epoch) for name, layer in layers.items() if name != "#repetition"}


def _in_epoch(value: Any, epoch: int) -> Any:
    if isinstance(value, WrapEpochValue):
        return value.get_value(epoch)
    if isinstance(value, dict):
        return {key: _in_epoch(item, epoch) for key, item in value.items()}
    return type(value)(_in_epoch(item, epoch) for item in value) if type(value) in (list, tuple) else value


def _counts(repetitions: int | Sequence[int] | Mapping[int | str, int], num_steps: int) -> list[int]:
    if isinstance(repetitions, Mapping):
        by_step = {num_steps - 1 if key == "final" else key: count for key, count in repetitions.items()}
        default = by_step.pop("default", 1)
        if all(isinstance(step, int) and -num_steps <= step < num_steps for step in by_step):
            return [by_step.get(step, by_step.get(step - num_steps, default)) for step in range(num_steps)]
    elif len(counts := as_list(repetitions)) <= num_steps:
        return counts + counts[-1:] * (num_steps - len(counts))
    raise UserError(f"repetitions = {repetitions!r} does not fit the {num_steps} networks that are constructed.")


def _constructed(whole: Layers, construct: Callable[..., Layers | None]) -> Iterator[Layers]:
    for index in range(_MAX_STEPS):
        if not (layers := construct(idx=index, net_dict=copy.deepcopy(whole))):
            return
        yield layers
    raise UserError(f"construction_algo gave {_MAX_STEPS:,} networks.", "It must return None after the last one.")


def _sources(layer: Mapping[str, Any]) -> list[str]:
    return as_list(layer.get("from", "data"))


def _is_output(name: str, layers: Layers, outputs: Sequence[str]) -> bool:
    return name in outputs or layers[name].get("class") == "softmax" or "target" in layers[name]


def _shrinking(layers: Layers, outputs: Sequence[str], inputs: Sequence[str]) -> Iterator[Layers]:
    """Ever shallower networks: the output layers skip one more level of the layers below them."""
    if missing := [name for name in outputs if name not in layers]:
        raise unknown("layer", missing[0], layers)
    while True:
        below = {source for name in outputs for source in _sources(layers[name])}
        if not (skipped := (below & layers.keys()) - set(inputs)):
            return
        sources = sorted(below.union(*(_sources(layers[name]) for name in skipped)) - skipped)
        is_worth_it = any(layers[name].get("trainable", True) for name in skipped) and not set(sources) & set(inputs)
        layers = {name: layer for name, layer in layers.items() if name not in skipped}
        layers |= {name: layers[name] | {"from": sources} for name in outputs}
        if is_worth_it and set(sources) <= layers.keys():
            yield layers


def _growing(whole: Layers, outputs: Sequence[str]) -> Iterator[Layers]:
    """Ever deeper networks: one more level above the data, with the output layers on top of what is there."""
    layers = {name: layer for name, layer in whole.items() if not name.startswith("#")}
    tops = {name for name in layers if _is_output(name, layers, outputs)}
    present = {"data"}

    def readers() -> set[str]:
        return {name for name in layers.keys() - present if present.intersection(_sources(layers[name]))}

    def rewired(name: str) -> list[str]:
        kept = [s if s in present | tops or s not in layers else rewired(s) for s in _sources(layers[name])]
        return list(dict.fromkeys(itertools.chain.from_iterable(map(as_list, kept))))

    while frozen := {name for name in readers() if not layers[name].get("trainable", True)}:
        present |= frozen
    while level := readers():
        present |= level
        wiring = {name: rewired(name) for name in layers if name in present | tops}
        if not (changed := {name for name, sources in wiring.items() if sources != _sources(layers[name])}):
            return
        above_data = {name: {"from": [s for s in wiring[name] if s != "data"] or ["data"]} for name in changed}
        yield {name: layers[name] | above_data.get(name, {}) for name in wiring}


def _with_new_parameters(steps: list[Layers], whole: Layers, outputs: Sequence[str]) -> list[Layers]:
    """The steps that add a trainable hidden layer to the one before, and the whole network."""

    def adds(old: Layers, new: Layers) -> bool:
        added = (name for name in new.keys() - old.keys() if not name.startswith("#"))
        return any(new[name].get("trainable", True) and not _is_output(name, new, outputs) for name in added)

    return [*(new for old, new in itertools.pairwise([{}, *steps]) if adds(old, new)), whole]
