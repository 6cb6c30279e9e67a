"""The registry of layer classes. All that the builder knows of a class comes from its function's signature."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from returnn_tf.base.registry import Registry, keyword_options

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Mode:
    """What a network is built for: with or without its losses, and with true labels or by beam search.

    `is_side_search` marks the search of an extra network beside a main network that follows the true labels.
    """

    losses: bool = True
    search: bool = False
    is_side_search: bool = False

    @property
    def runs_along_targets(self) -> bool:
        """Whether a loop with a target takes one step for each of its labels."""
        return self.losses and (self.is_side_search or not self.search)


SEARCH = Mode(losses=False, search=True)


@dataclasses.dataclass(frozen=True)
class Unit:
    """The layers inside a layer. Their result is that of the one named "output"."""

    class Kind(enum.Enum):
        INLINE = "they only have names of their own, and are built with the layers around them"
        LOOP = "they describe one step, and the layer builds them"
        WRAPPED = "the layer builds them; they see the names around it, without `base:`"
        BRANCHES = "like WRAPPED, but each is a result, and none has an input of its own"

    kind: Kind
    layers: Mapping[str, Any]
    param_scope: str = ""
    concat_sources: bool = True


@dataclasses.dataclass(frozen=True)
class RegionPlan:
    """The names of the values that a layer passes to a closed body, and of those that it takes back."""

    given: Sequence[str]
    results: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one layer takes part in one mode, decided from its options before anything is built."""

    options: dict[str, Any]
    unit: Unit | None = None
    reads_target: bool = False
    needs_target: bool = False  # without the option "target", it has the default one
    mentions: Sequence[str] = ()  # names of further layers, for `LayerContext.layer`
    own_parts: Sequence[str] = ()  # of a layer with a unit: what "<layer>/<name>" means besides the unit's layers
    stays_in_loop: bool = False
    grows: bool = False  # in a loop, its output has one more frame in each step
    whole_sequences: bool = False
    regions: Mapping[str, RegionPlan] = dataclasses.field(default_factory=dict)  # by the options that hold their dicts


class Inputs(enum.Enum):
    """What the parameter after `ctx` says about the layers in "from"."""

    NONE = "(ctx)"
    JOINED = "(ctx, x): concatenated, after dropout"
    SEPARATE = "(ctx, *sources)"


class Signature:
    """The options of a layer or a loss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.options = keyword_options(function)
        parameters = inspect.signature(function).parameters.values()
        self.positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY][1:]

    @functools.cached_property
    def _hints(self) -> dict[str, list[Any]]:
        """The type of each option, and all types inside that."""
        return {option: list(_walk(hint)) for option, hint in typing.get_type_hints(self.function).items()}

    def annotated_with(self, option: str, kind: type) -> bool:
        """Whether `kind` occurs anywhere in the type of `option`."""
        return any(hint is kind for hint in self._hints.get(option, ()))

    def keywords(self, option: str) -> set[str]:
        """The strings that the type of `option` lists as literals. They are not names of layers."""
        literals = (hint for hint in self._hints.get(option, ()) if typing.get_origin(hint) is Literal)
        return {word for hint in literals for word in typing.get_args(hint)}


class LayerSpec(Signature):
    """A layer class; see `layer`."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        whole_sequences: bool = False,
        stateful: bool = False,
        plan: Callable[[dict[str, Any], Mode], Plan] | None = None,
    ) -> None:
        super().__init__(function)
        self.name = name
        self.whole_sequences = whole_sequences or stateful
        self.stateful = stateful
        self.plan = plan or (lambda options, mode: Plan(options))
        self.inputs = Inputs.NONE
        if self.positional:
            is_variadic = self.positional[0].kind is inspect.Parameter.VAR_POSITIONAL
            self.inputs = Inputs.SEPARATE if is_variadic else Inputs.JOINED

    @property
    def needs_input(self) -> bool:
        return self.inputs is Inputs.JOINED and self.positional[0].default is inspect.Parameter.empty


class LossSpec(Signature):
    """A loss; see `loss`."""

    def __init__(
        self,
        function: Callable[..., Any],
        whole_sequences: bool,
        extra_labels: Callable[..., int],
        mentions: Sequence[str] = (),
    ) -> None:
        super().__init__(function)
        self.takes_target = len(self.positional) > 1
        self.needs_target = self.takes_target and self.positional[1].default is inspect.Parameter.empty
        self.mentions = mentions
        self.whole_sequences = whole_sequences
        self.extra_labels = extra_labels


LAYERS: Registry[LayerSpec] = Registry("layer class")
LOSSES: Registry[LossSpec] = Registry("loss")


def layer(
    name: str,
    *,
    whole_sequences: bool = False,
    stateful: bool = False,
    plan: Callable[[dict[str, Any], Mode], Plan] | None = None,
) -> Callable[[F], F]:
    """Register a function `(ctx, x, *, options) -> Tensor` as the layer class `name`.

    In the config, an option annotated with `Tensor` is given as the name of a layer.
    `whole_sequences` says that frames depend on each other, so that batches must not cut sequences; `stateful`, that
    inside a loop the result depends on earlier steps. `plan` is for layers whose inputs depend on the mode.
    """

    def register(function: F) -> F:
        LAYERS[name] = LayerSpec(name, function, whole_sequences=whole_sequences, stateful=stateful, plan=plan)
        return function

    return register


def loss(
    name: str,
    *,
    whole_sequences: bool = False,
    extra_labels: Callable[[Mapping[str, Any]], int] = lambda options: 0,
    mentions: Sequence[str] = (),
) -> Callable[[F], F]:
    """Register a function `(ctx, output[, target], *, options) -> LossTerms` as the loss `name`.

    `extra_labels(options)` is the number of outputs, such as a blank, that the layer needs beyond the target's.
    A `target` with a default is passed only if the layer has one. `mentions` are for `LayerContext.layer`: names of the
    form "data:KEY", or "input" for what the layer itself reads.
    """

    def register(function: F) -> F:
        LOSSES[name] = LossSpec(function, whole_sequences, extra_labels, mentions)
        return function

    return register


def _walk(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in typing.get_args(hint):
        yield from _walk(argument)
