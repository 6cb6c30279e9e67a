"""Update rules, with the formulas of TensorFlow 1's optimizers that RETURNN configs were tuned for."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import log
from returnn_tf.base.registry import Registry, check_options, keyword_options
from returnn_tf.native_ops import UpdateRule

__all__ = ["Gradient", "Optimizer", "optimizer_from_config"]

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Slots = Sequence[tf.Variable]


@dataclasses.dataclass(kw_only=True)
class Optimizer:
    """The rule for one parameter. `count` is 1 in the first update."""

    slot_names: ClassVar[tuple[str, ...]] = ()
    skips_unused_rows: ClassVar[bool] = False  # of an embedding
    learning_rate_multiplier: float = 1.0

    @property
    def slots(self) -> dict[str, float]:
        """The state that it keeps for each parameter, with the initial values."""
        return dict.fromkeys(self.slot_names, 0.0)

    def apply(self, param: tf.Variable, gradient: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        rate = rate * self.learning_rate_multiplier
        if _is_on_gpu(param) and not self.skips_unused_rows:  # The host would wait for the number of rows.
            gradient = tf.convert_to_tensor(gradient)
        if isinstance(gradient, tf.IndexedSlices):
            rows, positions = tf.unique(gradient.indices)
            summed = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
            self._apply_rows(param, tf.IndexedSlices(summed, rows, tf.shape(param)), slots, rate, count)
        else:
            self._apply(param, gradient, slots, rate, count)

    def fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule | None:
        """The same rule for dense gradients, as `native_ops.update_parameters` takes it. None if that cannot."""
        return self._fused_rule(rate * self.learning_rate_multiplier, count)

    def _fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule | None:
        return None

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        raise NotImplementedError

    def _apply_rows(self, param: tf.Variable, grad: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        """The rule for an embedding, of which the batch used some rows."""
        self._apply(param, tf.convert_to_tensor(grad), slots, rate, count)


class GradientDescent(Optimizer):
    """w -= rate * g"""

    skips_unused_rows = True

    def _fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule:
        return UpdateRule(g_rate=rate)

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyGradientDescent(var=param.handle, alpha=rate, delta=grad)

    def _apply_rows(self, param: tf.Variable, grad: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        param.scatter_sub(tf.IndexedSlices(rate * grad.values, grad.indices))


@dataclasses.dataclass(kw_only=True)
class Momentum(Optimizer):
    """a = momentum * a + g; w -= rate * a. Unused rows of an embedding keep their `a` and `w`."""

    slot_names = ("momentum",)
    skips_unused_rows = True
    momentum: float
    use_nesterov: bool = False

    def _fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule:
        rule = UpdateRule(beta1=self.momentum, m_gain=1.0, m_rate=rate)
        return rule._replace(m_rate=rate * self.momentum, g_rate=rate) if self.use_nesterov else rule

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyMomentum(grad=grad, **self._arguments(param, slots, rate))

    def _apply_rows(self, param: tf.Variable, grad: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        if _is_on_gpu(param):  # TensorFlow has no kernel there.
            total = self.momentum * tf.gather(slots[0], grad.indices) + grad.values
            slots[0].scatter_update(tf.IndexedSlices(total, grad.indices))
            direction = grad.values + self.momentum * total if self.use_nesterov else total
            param.scatter_sub(tf.IndexedSlices(rate * direction, grad.indices))
            return
        arguments = self._arguments(param, slots, rate)
        tf.raw_ops.ResourceSparseApplyMomentum(grad=grad.values, indices=grad.indices, **arguments)

    def _arguments(self, param: tf.Variable, slots: Slots, rate: tf.Tensor) -> dict[str, Any]:
        options = {"momentum": float(self.momentum), "use_nesterov": bool(self.use_nesterov)}
        return {"var": param.handle, "accum": slots[0].handle, "lr": rate, **options}


@dataclasses.dataclass(kw_only=True)
class Adam(Optimizer):
    """w -= rate * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + epsilon), with running means m of g, v of g^2."""

    slot_names = ("m", "v")
    nesterov: ClassVar[bool] = False
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-16

    def _fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule:
        rate *= tf.sqrt(1 - self.beta2**count) / (1 - self.beta1**count)
        # The bias corrections have the betas in float32, so the gains must too.
        m_gain, v_gain = (1 - float(np.float32(beta)) for beta in (self.beta1, self.beta2))
        rule = UpdateRule(beta1=self.beta1, m_gain=m_gain, beta2=self.beta2, v_gain=v_gain, epsilon=self.epsilon)
        return (
            rule._replace(m_rate=rate * self.beta1, g_rate=rate * m_gain)
            if self.nesterov
            else rule._replace(m_rate=rate)
        )

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyAdam(
            var=param.handle,
            m=slots[0].handle,
            v=slots[1].handle,
            beta1_power=self.beta1**count,
            beta2_power=self.beta2**count,
            lr=rate,
            beta1=float(self.beta1),
            beta2=float(self.beta2),
            epsilon=float(self.epsilon),
            grad=grad,
            use_nesterov=self.nesterov,
        )


class Nadam(Adam):
    """Adam with beta1 * m + (1 - beta1) * g in place of m. Unused rows of an embedding keep their `w`."""

    nesterov = True
    skips_unused_rows = True

    def _apply_rows(self, param: tf.Variable, grad: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        def running_mean(slot: tf.Variable, beta: float, values: tf.Tensor) -> tf.Tensor:
            slot.assign(beta * slot)
            slot.scatter_add(tf.IndexedSlices((1 - beta) * values, grad.indices))
            return tf.gather(slot, grad.indices)

        m = running_mean(slots[0], self.beta1, grad.values)
        v = running_mean(slots[1], self.beta2, tf.square(grad.values))
        direction = (self.beta1 * m + (1 - self.beta1) * grad.values) / (tf.sqrt(v) + self.epsilon)
        rate *= tf.sqrt(1 - self.beta2**count) / (1 - self.beta1**count)
        param.scatter_sub(tf.IndexedSlices(rate * direction, grad.indices))


@dataclasses.dataclass(kw_only=True)
class AdamW(Adam):
    """w -= rate * weight_decay * w, and then Adam's update (Loshchilov and Hutter, 2019)."""

    weight_decay: float = 0.004

    def _fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule:
        return super()._fused_rule(rate, count)._replace(decay=rate * self.weight_decay)

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        param.assign_sub(rate * self.weight_decay * param)
        super()._apply(param, grad, slots, rate, count)


@dataclasses.dataclass(kw_only=True)
class AMSGrad(Optimizer):
    """w -= rate * m / (sqrt(the greatest v so far) + epsilon). With `decay`, the rate is divided by sqrt(t)."""

    slot_names = ("m", "v", "v_max")
    beta1: float = 0.9
    beta2: float = 0.99
    epsilon: float = 1e-16
    decay: bool = False

    def _fused_rule(self, rate: tf.Tensor, count: tf.Tensor) -> UpdateRule:
        means = UpdateRule(beta1=self.beta1, m_gain=1 - self.beta1, beta2=self.beta2, v_gain=1 - self.beta2)
        return means._replace(m_rate=rate / tf.sqrt(count) if self.decay else rate, epsilon=self.epsilon)

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        m, v = _running_mean(slots[0], self.beta1, grad), _running_mean(slots[1], self.beta2, tf.square(grad))
        greatest = slots[2].assign(tf.maximum(slots[2], v))
        param.assign_sub((rate / tf.sqrt(count) if self.decay else rate) * m / (tf.sqrt(greatest) + self.epsilon))


class NormalizedSGD(Optimizer):
    """w -= rate * g / |g|"""

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        param.assign_sub(rate * tf.math.l2_normalize(grad))


class _TensorFlowRule(Optimizer):
    """A rule that is TensorFlow's op ResourceApply<name>, or ResourceSparseApply<name>, which leaves unused rows."""

    skips_unused_rows = True

    def _op(self, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        """The name, and the arguments besides the parameter, the gradient and the slots."""
        raise NotImplementedError

    def _apply(self, param: tf.Variable, grad: tf.Tensor, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        self._call("ResourceApply", param, slots, rate, grad=grad)

    def _apply_rows(self, param: tf.Variable, grad: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        self._call("ResourceSparseApply", param, slots, rate, grad=grad.values, indices=grad.indices)

    def _call(self, family: str, param: tf.Variable, slots: Slots, rate: tf.Tensor, **gradient: tf.Tensor) -> None:
        name, options = self._op(rate)
        handles = {kind: slot.handle for kind, slot in zip(self.slots, slots, strict=True)}
        getattr(tf.raw_ops, family + name)(var=param.handle, **handles, **gradient, **options)


@dataclasses.dataclass(kw_only=True)
class Adagrad(_TensorFlowRule):
    """a += g^2; w -= rate * g / sqrt(a)"""

    initial_accumulator_value: float = 0.1

    @property
    def slots(self) -> dict[str, float]:
        return {"accum": self.initial_accumulator_value}

    def _op(self, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        return "Adagrad", {"lr": rate}


@dataclasses.dataclass(kw_only=True)
class Adadelta(_TensorFlowRule):
    """d = g * sqrt((u + epsilon) / (a + epsilon)); w -= rate * d, with running means a of g^2 and u of d^2."""

    slot_names = ("accum", "accum_update")
    rho: float = 0.95
    epsilon: float = 1e-16

    def _op(self, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        return "Adadelta", {"lr": rate, "rho": float(self.rho), "epsilon": float(self.epsilon)}


@dataclasses.dataclass(kw_only=True)
class RMSProp(_TensorFlowRule):
    """d = momentum * d + rate * g / sqrt(s + epsilon); w -= d. s is a running mean of g^2 or, `centered`, variance."""

    decay: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-16
    centered: bool = False

    @property
    def slots(self) -> dict[str, float]:
        return {"ms": 1.0, "mom": 0.0} | ({"mg": 0.0} if self.centered else {})

    def _op(self, rate: tf.Tensor) -> tuple[str, dict[str, Any]]:
        options = {"rho": float(self.decay), "momentum": float(self.momentum), "epsilon": float(self.epsilon)}
        return "CenteredRMSProp" if self.centered else "RMSProp", {"lr": rate, **options}

    def _apply_rows(self, param: tf.Variable, grad: Gradient, slots: Slots, rate: tf.Tensor, count: tf.Tensor) -> None:
        if not _is_on_gpu(param):  # TensorFlow has a kernel for the CPU alone.
            super()._apply_rows(param, grad, slots, rate, count)
            return

        def decayed(slot: tf.Variable, factor: float, addend: tf.Tensor) -> tf.Tensor:
            rows = factor * tf.gather(slot, grad.indices) + addend
            slot.scatter_update(tf.IndexedSlices(rows, grad.indices))
            return rows

        square = decayed(slots[0], self.decay, (1 - self.decay) * tf.square(grad.values))
        if self.centered:
            square -= tf.square(decayed(slots[2], self.decay, (1 - self.decay) * grad.values))
        step = decayed(slots[1], self.momentum, rate * grad.values * tf.math.rsqrt(square + self.epsilon))
        param.scatter_sub(tf.IndexedSlices(step, grad.indices))


def _is_on_gpu(param: tf.Variable) -> bool:
    return tf.DeviceSpec.from_string(param.device).device_type == "GPU"


def _running_mean(slot: tf.Variable, beta: float, value: tf.Tensor) -> tf.Tensor:
    return slot.assign(beta * slot + (1 - beta) * value)


_ALL = GradientDescent, Momentum, Adam, Nadam, AdamW, AMSGrad, NormalizedSGD, Adagrad, Adadelta, RMSProp
_CLASSES = Registry[type[Optimizer]](
    "optimizer class",
    {"SGD": GradientDescent, "CustomGradientDescent": GradientDescent} | {each.__name__: each for each in _ALL},
)


def optimizer_from_config(config: Config, of_layer: str | Mapping[str, Any] | None = None) -> Optimizer:
    """That `of_layer`, or the config's `optimizer`, or else what the old switches such as `adam = True` say."""
    momentum = config.settings.momentum
    switched_on = [name for name in ("adam", "nadam", "adadelta", "adagrad", "rmsprop") if config.settings[name]]
    spec = config.settings.optimizer or [*switched_on, "momentum" if momentum else "sgd"][0]
    if spec == "rmsprop" and isinstance(decay := config.settings.rmsprop, float):
        spec = {"class": spec, "decay": decay}
    if isinstance(of_layer, Mapping):
        spec = {"class": spec.get("class") if isinstance(spec, Mapping) else spec, **of_layer}
    else:
        spec = of_layer or spec
    defaults = {"epsilon": config.settings.optimizer_epsilon, "momentum": momentum or None}
    with located("'optimizer'" if of_layer else "config key 'optimizer'"):
        if not isinstance(spec, str) and not (isinstance(spec, Mapping) and "class" in spec):
            raise UserError(f"expected a dict with a 'class', got {spec!r}.", 'Try {"class": "adam"}.')
        options: dict[str, Any] = {"class": spec} if isinstance(spec, str) else dict(spec)
        name = str(options.pop("class")).lower().removesuffix("optimizer")
        accepted = keyword_options(_CLASSES[name])
        if momentum and name == "sgd" and not of_layer:
            raise UserError("'sgd' with `momentum` is not supported.", "Use the class 'momentum'.")
        if momentum and "momentum" not in accepted and not of_layer:
            log.warning("momentum = %s has no effect on the optimizer %r.", momentum, name)
        options = {key: value for key, value in defaults.items() if key in accepted and value is not None} | options
        check_options(options, accepted)
        for key, value in options.items():
            if not isinstance(value, numbers.Real):
                raise UserError(f"expected a number for {key!r}, got {value!r}.")
        return _CLASSES[name](**options)
