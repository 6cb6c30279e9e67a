"""What a step function can ask about the step, and where it puts its losses and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import current, is_on_numpy, needs_eager, primitive
from returnn_tf.frontend.containers import TensorDict
from returnn_tf.frontend.settings import setting
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim, batch_dim, current_run

__all__ = [
    "Loss",
    "RunCtx",
    "get_run_ctx",
    "get_run_ctx_step",
    "init_forward_step_run_ctx",
    "init_train_step_run_ctx",
    "reset_run_ctx",
]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A marked `loss`: its `total` over the real frames, and the `count` by which reports divide that.

    `name`, `scale`, `as_error`, `use_normalized_loss` and `custom_inv_norm_factor` are as given to
    `RunCtx.mark_as_loss`.

    Example:
        >>> context = rf.RunCtx(stage="train_step")
        >>> context.mark_as_loss(rf.convert_to_tensor([1.0, 2.0]), "ce")
        >>> context.losses["ce"].get_mean_loss().item()
        1.5
    """

    total: Tensor
    count: Tensor
    scale: float
    as_error: bool
    use_normalized_loss: bool
    loss: Tensor
    name: str
    custom_inv_norm_factor: Tensor | None

    def get_inv_norm_factor(self) -> Tensor:
        """What the mean divides by."""
        return self.count

    def get_scaled_reduced_loss(self) -> Tensor:
        """What it adds to the objective."""
        return (self.get_mean_loss() if self.use_normalized_loss else self.total) * self.scale

    def by_sequence(self) -> tuple[Tensor, Tensor]:
        """`total` and `count`, not summed over the batch dim."""
        given = self.custom_inv_norm_factor
        terms = self.loss, rf.ones_like(self.loss) if given is None else rf.convert_to_tensor(given)
        total, count = (
            rf.reduce_sum(rf.cast(x, "float32"), axis=[d for d in x.dims if d is not batch_dim]) for x in terms
        )
        return total, count

    def get_summed_loss(self) -> Tensor:
        """The sum over all real frames."""
        return self.total

    def get_mean_loss(self) -> Tensor:
        """The sum, divided by `count`."""
        return self.total / self.count


class RunCtx:
    """What a step function can ask about its step, and where it puts its losses and outputs.

    `get_run_ctx` gives the present one. Its `losses` and `outputs` hold what has been marked.

    Args:
        stage: "init", "train_step" (for evaluation too, without the `train_flag`) or "forward_step".
        train_flag: Whether dropout and the like are on.
        step: The number of training steps done.
        epoch: The number of the epoch, from 1, or a function that gives it.
        expected_outputs: Templates to check the outputs against: the config key `model_outputs`.

    Example:
        >>> context = rf.RunCtx(stage="train_step")
        >>> context.mark_as_loss(rf.convert_to_tensor([1.0, 2.0]), "ce", scale=0.5)
        >>> context.total_loss().raw_tensor.tolist()
        1.5
    """

    def __init__(
        self,
        *,
        stage: str,
        train_flag: bool = False,
        step: int = 0,
        epoch: int | Callable[[], int] = 1,
        expected_outputs: TensorDict | None = None,
    ) -> None:
        self.stage = stage
        self.expected_outputs = expected_outputs
        self.wanted_outputs: Sequence[str] = ()  # The step may leave out others. If there are none, all are wanted.
        self.ctc_searches: list[tuple[Tensor, dict[str, Any]]] = []  # the log probabilities and the options of each
        self.losses: dict[str, Loss] = {}
        self.outputs = TensorDict()
        self.num_static_seeds = 0  # that `get_static_step_based_seed` has given
        self._step, self._epoch = step, epoch
        self._flags: dict[Any, bool] = {None: train_flag}

    @property
    def train_flag(self) -> bool:
        """Whether this step trains. It is a Python bool, because training and evaluation have separate graphs."""
        return self._flags[None]

    def is_train_flag_enabled(self, *, func: Any) -> bool:
        """The train flag, or the one that `train_flag_ctx` set for `func`."""
        return self._flags.get(getattr(func, "__func__", func), self.train_flag)

    @contextmanager
    def train_flag_ctx(
        self, train_flag: bool, *, func: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    ) -> Iterator[None]:
        """Run a block with another train flag: in general, or only for the functions `func`."""
        saved = self._flags
        self._flags = saved | dict.fromkeys(func if isinstance(func, Sequence) else [func], bool(train_flag))
        try:
            yield
        finally:
            self._flags = saved

    @property
    def step(self) -> Any:
        """The number of training steps done: an int or, in a graph, a tensor."""
        if is_on_numpy():
            return self._step
        return int(current_run().step) if rf.is_executing_eagerly() else primitive("global_train_step")

    def get_step_tensor(self) -> Tensor:
        """`step` as a tensor, on any back end."""
        return rf.convert_to_tensor(self.step, dtype="int64")

    @property
    def epoch(self) -> int:
        """The number of the epoch, from 1. If a step reads it, training traces that step anew for each epoch."""
        return self._epoch() if callable(self._epoch) else self._epoch

    def get_epoch_tensor(self) -> Tensor:
        """`epoch` as a tensor."""
        return rf.convert_to_tensor(self.epoch, dtype="int64")

    def mark_as_loss(
        self,
        loss: Tensor,
        name: str,
        *,
        dims: Sequence[Dim] | None = None,
        scale: float = 1.0,
        as_error: bool = False,
        use_normalized_loss: bool = False,
        use_flatten_frames: bool = True,
        custom_inv_norm_factor: Tensor | None = None,
    ) -> None:
        """Add a loss to what training minimises, and report its mean.

        Args:
            loss: A value for each frame or sequence. Padding is left out.
            name: The name in the log and among the scores.
            dims: The dims of `loss`, if that is a `raw_tensor`.
            scale: Its weight in the objective.
            as_error: Only report it.
            use_normalized_loss: Minimise the mean, and not the sum.
            use_flatten_frames: Has no effect, as it would not change the result.
            custom_inv_norm_factor: The mean divides by the sum of this, and not by the number of values.
        """
        self._check_mark("train_step", "loss", name, self.losses)
        if isinstance(scale, Tensor):
            scale = _scale_as_number(scale, name)
        loss, given = rf.convert_to_tensor(loss, dims=dims), custom_inv_norm_factor
        count = rf.convert_to_tensor(loss.num_elements() if given is None else given)
        total, count = (rf.reduce_sum(rf.cast(x, "float32"), axis=x.dims) for x in (loss, count))
        self.losses[name] = Loss(total, count, scale, as_error, use_normalized_loss, loss, name, given)

    def total_loss(self) -> Tensor | float:
        """The objective: the weighted sum of the marked losses."""
        terms = [loss for loss in self.losses.values() if not loss.as_error]
        return sum(each.get_scaled_reduced_loss() for each in terms)

    def mark_as_output(self, tensor: Tensor, name: str, *, dims: Sequence[Dim] | None = None) -> None:
        """Hand `tensor` to the task, with its axes in the order `dims`, that of `model_outputs`, or batch first."""
        self._check_mark("forward_step", "output", name, self.outputs.data)
        tensor, expected = rf.convert_to_tensor(tensor, dims=dims), self.expected_outputs
        if expected is not None and name not in expected:
            raise unknown("key of 'model_outputs'", name, expected)
        order = sorted(tensor.dims, key=lambda dim: (not dim.is_batch, dim.is_static(), dim is tensor.feature_dim))
        if dims is None and expected is not None:
            rest = [dim for dim in order if dim not in expected[name].dims]
            dims = [dim if dim in order else _take_like(dim, rest) for dim in expected[name].dims]
        tensor = tensor.copy_transpose(order if dims is None else dims).copy(name)
        if expected is not None and (tensor.batch_shape, tensor.dtype) != (
            expected[name].batch_shape,
            expected[name].dtype,
        ):
            raise UserError(f"the output is {tensor}, but 'model_outputs' says {expected[name]}.")
        self.outputs.data[name] = tensor

    def mark_as_default_output(self, tensor: Tensor, *, shape: Sequence[Dim] | None = None) -> None:
        """`mark_as_output` under the name "output", with the axes in the order `shape`."""
        self.mark_as_output(tensor, "output", dims=shape)

    def check_outputs_complete(self) -> None:
        """Fail if one of the `expected_outputs` has not been marked."""
        if missing := [name for name in self.expected_outputs or () if name not in self.outputs]:
            raise UserError(f"'model_outputs' lists {missing}, which forward_step did not mark as outputs.")

    def _check_mark(self, stage: str, kind: str, name: str, marked: dict[str, Any]) -> None:
        if self.stage != stage:
            raise UserError(f"the {kind} {name!r} is marked outside of {stage}.")
        if name in marked:
            raise UserError(f"the {kind} {name!r} is marked twice.")
        if current().place() is not None:
            raise needs_eager(f"the {kind} {name!r} is marked in a loop or branch.", "Return it, and mark it outside.")


def _scale_as_number(scale: Tensor, name: str) -> float:
    """A schedule that is computed from the step is a number under PyTorch, and a tensor in a graph."""
    cause, remedy = f"the scale of the loss {name!r} must be a number.", "Multiply the loss by the tensor."
    if not (scale.dims or current().is_eager):
        raise needs_eager(cause, remedy)
    if scale.dims or getattr(scale.raw_tensor, "needs_gradient", False):
        raise UserError(cause, remedy)
    return float(scale)


def _take_like(dim: Dim, free: list[Dim]) -> Dim:
    """`model_outputs` is written before the model runs, so it has dims of its own for those that the model makes."""
    found = next((other for other in free if other.size == dim.size), dim)
    free[:] = [other for other in free if other is not found]
    return found


_current: ContextVar[RunCtx | None] = ContextVar("rf run context", default=None)


def get_run_ctx() -> RunCtx:
    """The `RunCtx` of the present step. Outside of a step its stage is "init".

    Example:
        >>> rf.get_run_ctx().train_flag
        False
    """
    context = _current.get() or RunCtx(stage="init")
    _current.set(context)
    return context


def get_run_ctx_step() -> Tensor:
    """The number of training steps done, as a tensor.

    Example:
        >>> rf.init_train_step_run_ctx(step=7)
        >>> rf.get_run_ctx_step().item()
        7
    """
    return get_run_ctx().get_step_tensor()


def running(context: RunCtx | None) -> AbstractContextManager[None]:
    return setting(_current, context)


def init_train_step_run_ctx(*, train_flag: bool = True, step: int = 0, epoch: int = 1) -> None:
    """Start a training step by hand, on NumPy. The engine makes its own contexts.

    Args:
        train_flag: Whether dropout and the like are on. False is evaluation.
        step: The number of training steps done.
        epoch: The number of the epoch.

    Example:
        >>> rf.init_train_step_run_ctx(step=7)
        >>> rf.get_run_ctx().train_flag, rf.get_run_ctx().step
        (True, 7)
    """
    _current.set(RunCtx(stage="train_step", train_flag=train_flag, step=step, epoch=epoch))


def init_forward_step_run_ctx(*, expected_outputs: TensorDict | None = None, step: int = 0, epoch: int = 1) -> None:
    """Start a forward step by hand, on NumPy. The arguments are those of `RunCtx`.

    Example:
        >>> rf.init_forward_step_run_ctx()
        >>> rf.convert_to_tensor([1, 2]).mark_as_default_output()
        >>> rf.get_run_ctx().outputs["output"].raw_tensor.tolist()
        [1, 2]
    """
    _current.set(RunCtx(stage="forward_step", expected_outputs=expected_outputs, step=step, epoch=epoch))


def reset_run_ctx() -> None:
    """End a step that was started by hand, and drop its losses and outputs.

    Example:
        >>> rf.init_train_step_run_ctx()
        >>> rf.reset_run_ctx()
        >>> rf.get_run_ctx().stage
        'init'
    """
    _current.set(None)
