"""The seam between rf's functions and its back ends. A primitive is named by the layer class that it becomes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from returnn_tf.base.blame import calling_line
from returnn_tf.base.errors import EagerOnly, UserError, unknown
from returnn_tf.frontend.settings import setting
from returnn_tf.tensor import Dim, current_run

if TYPE_CHECKING:
    from returnn_tf.frontend.parameter import Parameter
    from returnn_tf.frontend.tensor import Tensor
    from returnn_tf.nn.transducer_search import Rules

__all__ = ["get_selected_backend", "is_executing_eagerly", "select_backend"]

_LAYER_NAMES = ("tensorflow-net-dict", "tensorflow", "returnn_layers_tf")


class SearchProblem(NamedTuple):
    """What `rf.beam_search` asks of a back end. `first_label` is [sequences..., beam], and `state` has these dims."""

    step: Callable[[Tensor, Any], tuple[Tensor, Any]]
    first_label: Tensor
    state: Any
    vocab_dim: Dim
    eos_label: int
    max_seq_len: Tensor
    length_normalization_exponent: float
    growing_dims: Sequence[Dim] = ()
    """Dims of the state that are known to change in each step. That saves a trace which would find it out."""


class TransducerState(NamedTuple):
    """What the networks of a transducer search have made of each hypothesis's labels so far."""

    prediction: Tensor
    lm_log_probs: Tensor | None
    prediction_state: Any
    lm_state: Any


class TransducerProblem(NamedTuple):
    """What `rf.transducer_search` asks of a back end. `dims` are the sequences and the beam, and `state` has them."""

    encoder: Tensor
    spatial_dim: Dim
    frame: Tensor
    """The template of one frame of the encoder."""
    dims: Sequence[Dim]
    predict: Callable[[Tensor, Tensor, TransducerState], TransducerState]
    """From a label, whether there is one, and the state, to the next state."""
    joint: Callable[[Tensor, Tensor], Tensor]
    state: TransducerState
    class_dim: Dim
    label_dim: Dim
    rules: Rules


class Backend(Protocol):
    owns_hypotheses: bool
    """Whether a search reorders its state itself. If not, it is exported for a caller that runs single steps."""
    is_eager: bool
    """Whether a primitive has its values when it returns."""

    def apply(
        self, kind: str, sources: Sequence[Tensor], options: dict[str, Any], parts: Sequence[str]
    ) -> list[Tensor]:
        """Run a primitive. Returns its output, followed by its further results `parts`."""

    def tensor_of(self, raw: Any) -> Tensor:
        """The tensor that one of this back end's raw tensors was made for."""

    def knows(self, dim: Dim) -> bool:
        """Whether the lengths of `dim` are known."""

    def length(self, dim: Dim, with_padding: bool) -> Tensor:
        """The lengths along `dim` or, `with_padding`, the size of its axis."""

    def value_of(self, parameter: Parameter) -> Any: ...

    def assign(self, parameter: Parameter, value: Tensor) -> None: ...

    def watch(self, x: Tensor) -> None:
        """Prepare for a `gradient` with respect to `x`."""

    def gradient(self, y: Tensor, x: Tensor) -> Tensor: ...

    def cond(self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any: ...

    def while_loop(self, condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any) -> Any: ...

    def beam_search(self, problem: SearchProblem) -> tuple[Tensor, Tensor, Dim]:
        """The labels of the hypotheses, their scores, and the dim with their lengths."""

    def transducer_search(self, problem: TransducerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor, Dim]:
        """The labels of the hypotheses, their scores, each label's frame and log probability, and the labels' dim."""

    def place(self) -> Any:
        """The loop or branch that is being built, or None."""

    def at(self, place: Any) -> AbstractContextManager[None]:
        """Build in an enclosing `place`, or as far out as the inputs allow."""


_graph: ContextVar[Backend | None] = ContextVar("graph", default=None)
_wants_numpy: ContextVar[bool] = ContextVar("wants NumPy", default=False)
_stops_gradients: ContextVar[bool] = ContextVar("stops gradients", default=False)


def current() -> Backend:
    """The back end of the step that is being traced or run, or else NumPy."""
    from returnn_tf.frontend.numpy_backend import EAGER

    graph = _graph.get()
    return EAGER if graph is None or _wants_numpy.get() else graph


def is_on_numpy() -> bool:
    return _graph.get() is None or _wants_numpy.get()


def needs_eager(
    cause: str, remedy: str = "Decide by rf.where or rf.cond, and loop by rf.while_loop or rf.beam_search."
) -> EagerOnly:
    """The error for what the user's present line cannot do in a graph. It fails the trace even if they catch it."""
    where, line = calling_line()
    error = EagerOnly(
        cause, f"{line}\nA task runs such a step eagerly, but this needs a graph. {remedy}".lstrip(), where
    )
    graph: Any = _graph.get()
    if graph is not None and not graph.is_eager:
        graph.failure = graph.failure or error
    return error


def has_other_replicas() -> bool:
    """Whether other devices run the present step too, each on a batch of its own."""
    return not is_on_numpy() and current_run().num_replicas > 1


def sum_over_replicas(x: Tensor) -> Tensor:
    """For the option `distributed`. With one device, the sum over all devices is its own."""
    if not has_other_replicas():
        return x
    if current().place() is not None or None in x.batch_shape:
        hint = "Devices may take different ways there, and their batches differ in size."
        raise UserError(f"{x} cannot be summed over devices in a loop or branch, nor with a dynamic dim.", hint)
    return primitive("sum_over_replicas", x)


def is_differentiable(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def stopping_gradients() -> AbstractContextManager[None]:
    return setting(_stops_gradients, True)


def building(graph: Backend | None) -> AbstractContextManager[None]:
    return setting(_graph, graph)


def preferring_numpy(wanted: bool = True) -> AbstractContextManager[None]:
    return setting(_wants_numpy, wanted)


def select_backend(name: str) -> None:
    """Choose the back end by its `name`: "numpy" computes at once, and "tensorflow-net-dict" builds layers.

    Layers need a graph, so outside of one NumPy computes in any case.

    Example:
        >>> rf.select_backend("numpy")
        >>> rf.get_selected_backend()
        'numpy'
    """
    if name not in ("numpy", *_LAYER_NAMES):
        raise unknown("back end", name, ["numpy", *_LAYER_NAMES])
    _wants_numpy.set(name == "numpy")


def is_executing_eagerly() -> bool:
    """Whether calls compute at once: on NumPy, or in a step that runs eagerly. It is false while a graph is built.

    Example:
        >>> rf.is_executing_eagerly()
        True
    """
    return current().is_eager


def get_selected_backend() -> str:
    """The back end that takes the calls now.

    It is "tensorflow-net-dict" while a graph is being built, "tensorflow" in a step that runs eagerly, or else "numpy".

    Example:
        >>> rf.get_selected_backend()
        'numpy'
    """
    return "numpy" if is_on_numpy() else "tensorflow" if current().is_eager else _LAYER_NAMES[0]


def primitive(kind: str, /, *sources: Tensor, **options: Any) -> Tensor:
    """One call of a primitive. The result has the feature dim and, if it fits, the labels of the first source."""
    [result] = primitive_with_parts(kind, (), *sources, **options)
    for source in reversed(sources):
        if source.marked_feature_dim in result.dims:
            result.feature_dim = source.marked_feature_dim
    if sources and (result.dtype == sources[0].dtype or "int" in result.dtype):
        result.sparse_dim = sources[0].sparse_dim
    return result


def primitive_with_parts(kind: str, parts: Sequence[str], /, *sources: Tensor, **options: Any) -> list[Tensor]:
    backend = current()
    results = backend.apply(kind, sources, options, parts)
    if _stops_gradients.get():
        stop = {"activation": "stop_gradient"}
        results = [backend.apply("activation", [x], stop, ())[0] if is_differentiable(x.dtype) else x for x in results]
    return results
