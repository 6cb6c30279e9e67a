"""Update rules with the formulas, options and defaults of `torch.optim`, for `backend = "torch"`."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import UserError
from returnn_tf.base.registry import Registry, check_options, keyword_options
from returnn_tf.engine.optim.weight_decay import DECAY_OPTIONS
from returnn_tf.native_ops import UpdateRule

__all__ = ["Target", "TorchOptimizer", "torch_optimizer", "torch_optimizer_class"]

_KERNEL_OPTIONS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
"""These choose among PyTorch's kernels, and change no result."""


class Target(NamedTuple):
    """A parameter to update, with its gradient and its state by the optimizer's `slots`."""

    param: tf.Variable
    gradient: tf.Tensor
    slots: Mapping[str, tf.Variable]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorchOptimizer:
    """The rule for parameters that have had the same number of updates. The slots have PyTorch's names."""

    slot_names: ClassVar[tuple[str, ...]] = ()
    weight_decay: float = 0.0
    maximize: bool = False

    @property
    def slots(self) -> dict[str, float]:
        """The state that it keeps for each parameter, with the initial values."""
        return dict.fromkeys(self.slot_names, 0.0)

    @property
    def decouples(self) -> bool:
        """Whether weight decay shrinks the parameter itself. Otherwise it is an L2 penalty in the gradient."""
        return bool(getattr(self, "decoupled_weight_decay", False))

    def apply(
        self, targets: Sequence[Target], rate: tf.Tensor, count: tf.Tensor, scale: tf.Tensor | None = None
    ) -> None:
        """`rate` and `count` are in float64, and `count` is 1 in the first update. `scale` multiplies the gradients."""
        factors = [tf.cast(factor, tf.float32) for factor in self._factors(rate, count)]
        kept = tf.cast(1 - rate * self.weight_decay, tf.float32)
        if native_ops.is_enabled() and (rule := self._fused_rule(*factors)):
            rule = rule._replace(gradient_scale=(-1.0 if self.maximize else 1.0) * (1.0 if scale is None else scale))
            rule = rule._replace(decay=1 - kept) if self.decouples else rule._replace(l2=self.weight_decay)
            params, gradients, states = zip(*targets, strict=True)
            native_ops.update_parameters(
                params, gradients, [[own[name] for name in self.slots] for own in states], rule
            )
            return
        for param, gradient, slots in targets:
            gradient = gradient if scale is None else scale * gradient
            gradient = -gradient if self.maximize else gradient
            if self.weight_decay and self.decouples:
                param.assign(kept * param, read_value=False)
            elif self.weight_decay:
                gradient += self.weight_decay * param
            self._update(Target(param, gradient, slots), *factors)

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        """The scalars that `_update` gets. Bias corrections need float64, and are the same for all targets."""
        return [rate]

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        raise NotImplementedError

    def _fused_rule(self, *factors: tf.Tensor) -> UpdateRule | None:
        """What `_update` does, for the one op that updates all targets on a CPU. None if that op cannot do it."""
        return None

    def scalar_state(self, count: int) -> dict[str, float]:
        """What PyTorch keeps for a parameter besides the slots."""
        return {"step": count}

    def group_options(self) -> dict[str, Any]:
        """The options as they stand in a group of PyTorch's state dict."""
        return _KERNEL_OPTIONS | dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SGD(TorchOptimizer):
    """b = momentum * b + (1 - dampening) * g, but g at first; w -= rate * b, or with `nesterov` (g + momentum * b)."""

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise UserError("'nesterov' needs a 'momentum', and no 'dampening'.")

    @property
    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.momentum else {}

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        return rate, tf.where(count > 1, 1.0 - self.dampening, 1.0)

    def _fused_rule(self, *factors: tf.Tensor) -> UpdateRule:
        rate, gain = factors
        if not self.momentum:
            return UpdateRule(g_rate=rate)
        rule = UpdateRule(beta1=self.momentum, m_gain=gain, m_rate=rate)
        return rule._replace(m_rate=rate * self.momentum, g_rate=rate) if self.nesterov else rule

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        (param, gradient, slots), (rate, gain) = target, factors
        if not self.momentum:
            tf.raw_ops.ResourceApplyGradientDescent(var=param.handle, alpha=rate, delta=gradient)
            return
        tf.raw_ops.ResourceApplyMomentum(
            var=param.handle,
            accum=slots["momentum_buffer"].handle,
            lr=rate,
            grad=gain * gradient if self.dampening else gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )

    def scalar_state(self, count: int) -> dict[str, float]:
        return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Moments(TorchOptimizer):
    """Keeps the running means m of g, and v of g^2. Below, m' = m / (1 - beta1^t) and v' = v / (1 - beta2^t)."""

    slot_names = ("exp_avg", "exp_avg_sq")
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decoupled_weight_decay: bool = False

    def _corrections(self, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """1 - beta1^t, and the root of 1 - beta2^t."""
        return 1 - self.betas[0] ** count, tf.sqrt(1 - self.betas[1] ** count)

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        """w -= step_size * m / (sqrt(v) + epsilon). With powers of 0, TensorFlow's op corrects no bias itself."""
        step_size, epsilon = factors
        tf.raw_ops.ResourceApplyAdam(
            var=target.param.handle,
            m=target.slots["exp_avg"].handle,
            v=target.slots["exp_avg_sq"].handle,
            beta1_power=0.0,
            beta2_power=0.0,
            lr=step_size,
            beta1=self.betas[0],
            beta2=self.betas[1],
            epsilon=epsilon,
            grad=target.gradient,
        )

    def _fused_rule(self, *factors: tf.Tensor) -> UpdateRule:
        (step_size, epsilon), (beta1, beta2) = factors, self.betas
        return UpdateRule(
            beta1=beta1, m_gain=1 - beta1, beta2=beta2, v_gain=1 - beta2, m_rate=step_size, epsilon=epsilon
        )

    def _moments(self, target: Target) -> tuple[tf.Tensor, tf.Tensor]:
        m = _running_mean(target.slots["exp_avg"], self.betas[0], target.gradient)
        return m, _running_mean(target.slots["exp_avg_sq"], self.betas[1], tf.square(target.gradient))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam(_Moments):
    """w -= rate * m' / (sqrt(v') + eps). With `amsgrad`, the greatest v so far stands for v."""

    amsgrad: bool = False

    @property
    def slots(self) -> dict[str, float]:
        return super().slots | ({"max_exp_avg_sq": 0.0} if self.amsgrad else {})

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        first, second = self._corrections(count)
        return rate * second / first, self.eps * second

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        if not self.amsgrad:
            super()._update(target, *factors)
            return
        (m, v), greatest, (step_size, epsilon) = self._moments(target), target.slots["max_exp_avg_sq"], factors
        target.param.assign_sub(step_size * m / (tf.sqrt(greatest.assign(tf.maximum(greatest, v))) + epsilon))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """w *= 1 - rate * weight_decay, and then Adam's update (Loshchilov and Hutter, 2019)."""

    weight_decay: float = 0.01
    decoupled_weight_decay: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class RAdam(_Moments):
    """Adam's step, rectified for the variance of v. While that is too high, w -= rate * m' (Liu et al., 2020)."""

    _DWARFING: ClassVar[float] = 2.0**64  # As epsilon and in the step size, it takes sqrt(v) out of the update.

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        (first, second), beta2 = self._corrections(count), self.betas[1]
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * count * beta2**count / (1 - beta2**count)
        rectifier = tf.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        dwarfing, epsilon = (tf.constant(each, tf.float64) for each in (self._DWARFING, self.eps))
        return rate / first * tf.where(rho > 5, rectifier * second, dwarfing), tf.where(rho > 5, epsilon, dwarfing)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NAdam(_Moments):
    """Adam with Nesterov's momentum, which warms up by `momentum_decay` (Dozat, 2016)."""

    momentum_decay: float = 0.004
    _TERMS: ClassVar[float] = 4096.0  # By then the product of the momenta has vanished.

    def _momentum(self, count: Any) -> Any:
        return self.betas[0] * (1 - 0.5 * 0.96 ** (count * self.momentum_decay))

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        now, later, (_, second) = self._momentum(count), self._momentum(count + 1), self._corrections(count)
        product = tf.reduce_prod(self._momentum(tf.range(tf.minimum(count, self._TERMS)) + 1))
        return (
            rate * second * (1 - now) / (1 - product),
            rate * second * later / (1 - product * later),
            self.eps * second,
        )

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        (m, v), (of_gradient, of_mean, epsilon) = self._moments(target), factors
        target.param.assign_sub((of_gradient * target.gradient + of_mean * m) / (tf.sqrt(v) + epsilon))

    def _fused_rule(self, *factors: tf.Tensor) -> UpdateRule:
        return super()._fused_rule(*factors[1:])._replace(g_rate=factors[0])

    def scalar_state(self, count: int) -> dict[str, float]:
        momenta = map(self._momentum, range(1, min(count, int(self._TERMS)) + 1))
        return {"step": count, "mu_product": math.prod(momenta)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adamax(TorchOptimizer):
    """u = max(beta2 * u, |g| + eps); w -= rate / (1 - beta1^t) * m / u, with the running mean m of g."""

    slot_names = ("exp_avg", "exp_inf")
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        return [rate / (1 - self.betas[0] ** count)]

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        param, gradient, slots = target
        greatest = slots["exp_inf"].assign(tf.maximum(self.betas[1] * slots["exp_inf"], tf.abs(gradient) + self.eps))
        param.assign_sub(factors[0] * _running_mean(slots["exp_avg"], self.betas[0], gradient) / greatest)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adagrad(TorchOptimizer):
    """s += g^2; w -= rate / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)"""

    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    @property
    def slots(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _factors(self, rate: tf.Tensor, count: tf.Tensor) -> Sequence[tf.Tensor]:
        return [rate / (1 + (count - 1) * self.lr_decay)]

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        param, gradient, slots = target
        param.assign_sub(factors[0] * gradient / (tf.sqrt(slots["sum"].assign_add(tf.square(gradient))) + self.eps))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adadelta(TorchOptimizer):
    """d = g * sqrt((u + eps) / (v + eps)); w -= rate * d, with running means v of g^2 and u of d^2."""

    slot_names = ("square_avg", "acc_delta")
    rho: float = 0.9
    eps: float = 1e-6

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        param, gradient, slots = target
        squares = _running_mean(slots["square_avg"], self.rho, tf.square(gradient))
        delta = gradient * tf.sqrt(slots["acc_delta"] + self.eps) / tf.sqrt(squares + self.eps)
        _running_mean(slots["acc_delta"], self.rho, tf.square(delta))
        param.assign_sub(factors[0] * delta)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RMSprop(TorchOptimizer):
    """b = momentum * b + g / (sqrt(v) + eps); w -= rate * b. v is a running mean of g^2 or, `centered`, variance."""

    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    @property
    def slots(self) -> dict[str, float]:
        needed = {"square_avg": True, "momentum_buffer": self.momentum, "grad_avg": self.centered}
        return {name: 0.0 for name, is_needed in needed.items() if is_needed}

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        param, gradient, slots = target
        spread = _running_mean(slots["square_avg"], self.alpha, tf.square(gradient))
        if self.centered:
            spread -= tf.square(_running_mean(slots["grad_avg"], self.alpha, gradient))
        direction = gradient / (tf.sqrt(spread) + self.eps)
        if self.momentum:
            direction = slots["momentum_buffer"].assign(self.momentum * slots["momentum_buffer"] + direction)
        param.assign_sub(factors[0] * direction)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lion(TorchOptimizer):
    """w -= rate * sign(beta1 * m + (1 - beta1) * g), and then m follows g by beta2 (Chen et al., 2023)."""

    slot_names = ("exp_avg",)
    betas: tuple[float, float] = (0.9, 0.99)
    decay_divisor: float = dataclasses.field(default=1.0, kw_only=False)

    @property
    def decouples(self) -> bool:
        return True

    def apply(
        self, targets: Sequence[Target], rate: tf.Tensor, count: tf.Tensor, scale: tf.Tensor | None = None
    ) -> None:
        scaled = dataclasses.replace(self, weight_decay=self.weight_decay / self.decay_divisor)
        TorchOptimizer.apply(scaled, targets, rate, count, scale)

    def _update(self, target: Target, *factors: tf.Tensor) -> None:
        (param, gradient, slots), (beta1, beta2) = target, self.betas
        param.assign_sub(factors[0] * tf.sign(beta1 * slots["exp_avg"] + (1 - beta1) * gradient))
        _running_mean(slots["exp_avg"], beta2, gradient)

    def scalar_state(self, count: int) -> dict[str, float]:
        return {}


def _running_mean(slot: tf.Variable, beta: float, value: tf.Tensor) -> tf.Tensor:
    return tf.convert_to_tensor(slot.assign(beta * slot + (1 - beta) * value))


_ALL = SGD, Adam, AdamW, RAdam, NAdam, Adamax, Adagrad, Adadelta, RMSprop, Lion
_CLASSES = Registry[type[TorchOptimizer]]("optimizer class", {each.__name__: each for each in _ALL})
_CLASSES.refuse(["Adafactor", "ASGD", "LBFGS", "Muon", "Rprop", "SparseAdam"], f"there are {', '.join(_CLASSES)}")


def torch_optimizer(given: Mapping[str, Any], learning_rate: float) -> TorchOptimizer:
    """The rule that a dict as in the config key `optimizer` describes."""
    kind = torch_optimizer_class(given.get("class"))
    if given.keys() & {"lr", "learning_rate"}:
        raise UserError("the learning rate does not belong here.", "Set the config key `learning_rate`.")
    unread = {"class", "use_triton", *_KERNEL_OPTIONS, *DECAY_OPTIONS}
    options = {"eps" if key == "epsilon" else key: value for key, value in given.items() if key not in unread}
    # Lion's option of this name means something else than Adam's.
    divisor = [learning_rate] if kind is Lion and options.pop("decoupled_weight_decay", 0) else []
    check_options(options, accepted := keyword_options(kind))
    return kind(*divisor, **{key: _checked(key, x, accepted[key].default) for key, x in options.items()})


def torch_optimizer_class(given: Any) -> type[TorchOptimizer]:
    if given is None:
        raise UserError("backend = 'torch' needs a dict with a 'class' here.", 'Try {"class": "adamw"}.')
    path = f"{given.__module__}.{given.__name__}" if isinstance(given, type) else given
    if not isinstance(path, str) or ("." in path and not path.startswith(("torch.optim.", "returnn.torch.optim."))):
        raise UserError(f"{path!r:.80} is PyTorch code, which cannot run here.", f"Choose from: {', '.join(_CLASSES)}.")
    return _CLASSES[path.rpartition(".")[2]]


def _checked(key: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        if value not in (True, False):
            raise UserError(f"expected True or False for {key!r}, got {value!r:.60}.")
        return bool(value)
    if isinstance(default, tuple):
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        if not (is_pair and all(isinstance(beta, numbers.Real) and 0 <= float(beta) < 1 for beta in value)):
            raise UserError(f"expected two numbers from 0 to below 1 for {key!r}, got {value!r:.60}.")
        return tuple(map(float, value))
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise UserError(f"expected a number from 0 up for {key!r}, got {value!r:.60}.")
    return float(value)
