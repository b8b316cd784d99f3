"""The optimizers: their settings, and their formulas as graph code."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ampc.graph.builder import Builder, Tensor
from ampc.graph.tensors import FLOAT, largest
from ampc.support.config import as_names, as_table, check_keys
from ampc.support.errors import AmpcError, require_count, require_number
from ampc.support.patterns import select_aliased
from ampc.training.buckets import split
from ampc.training.optim.clipping import Clip

Factor = Tensor | float
Rule = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, list[Tensor]]]
"""From a bucket's parameters, gradient and slots to its next parameters and slots. The gradient
comes as a tensor and a scalar that it is yet to be multiplied by."""

_NOT_BY_GROUP = ("parameters", "use_multi_tensor", "bucket_size")


def _require_amount(name: str, value: Any) -> None:
    require_number(name, value, lambda x: 0 <= x <= largest(FLOAT), "a number of at least 0")


def _require_fraction(name: str, value: Any) -> None:
    require_number(
        name, value, lambda x: 0 <= x < 1 and float(np.float32(x)) < 1, "from 0 to below 1"
    )


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise AmpcError(f"{name} must be true or false, not {value!r}")
    return bool(value)


@dataclass(frozen=True)
class _Decay:
    coeff: float = 0.0

    def __post_init__(self) -> None:
        _require_amount("weight_decay", self.coeff)


@dataclass(frozen=True)
class L1Decay(_Decay):
    """Adds ``coeff * sign(parameter)`` to the gradient."""

    kind: ClassVar[str] = "l1"


@dataclass(frozen=True)
class L2Decay(_Decay):
    """Adds ``coeff * parameter`` to the gradient."""

    kind: ClassVar[str] = "l2"


@dataclass(frozen=True)
class Optimizer:
    """What all optimizers share."""

    kind: ClassVar[str]
    slots: ClassVar[tuple[str, ...]] = ()

    learning_rate: float | Callable[[int], float] = 0.001
    """A number, or a schedule: any callable from the updates applied so far to the next rate."""
    _: KW_ONLY
    parameters: Sequence[Mapping[str, Any]] | None = None
    """Groups: ``params`` holds globs, ``learning_rate`` multiplies the rate, and other keys replace
    these settings. A parameter in no group has the optimizer's own."""
    weight_decay: float | L1Decay | L2Decay | None = None
    grad_clip: Clip | None = None
    rescale_grad: float = 1.0
    use_multi_tensor: bool = True
    bucket_size: int = 2**24
    """The most elements that are packed together."""

    def __post_init__(self) -> None:
        _require_amount("learning_rate", self.first_rate)
        if not isinstance(self.weight_decay, _Decay | None):
            _require_amount("weight_decay", self.weight_decay)
        if not isinstance(self.grad_clip, Clip | None):
            raise AmpcError(
                "grad_clip must be a ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue, "
                f"not {self.grad_clip!r}"
            )
        require_number(
            "rescale_grad", self.rescale_grad, lambda x: 0 < x <= largest(FLOAT), "above 0"
        )
        require_flag("use_multi_tensor", self.use_multi_tensor)
        require_count("bucket_size", self.bucket_size)
        if not isinstance(self.parameters, list | tuple | None):
            raise AmpcError(f"parameters must be a list of groups, not {self.parameters!r}")
        self._groups()

    @property
    def first_rate(self) -> float:
        return self.learning_rate(0) if callable(self.learning_rate) else self.learning_rate

    def by_parameter(
        self, names: Collection[str], aliases: Mapping[str, Sequence[str]] | None = None
    ) -> dict[str, Optimizer]:
        """Each parameter's settings, in which ``learning_rate`` is its multiplier."""
        chosen: dict[str, Optimizer] = {}
        known = {name: (aliases or {}).get(name, ()) for name in names}
        for globs, settings in self._groups():
            for name in sorted(select_aliased(globs, known, "the group's", "trained parameter")):
                if name in chosen:
                    raise AmpcError(f"the parameter {name!r} is in more than one group")
                chosen[name] = settings
        default = dataclasses.replace(self, learning_rate=1.0, parameters=None)
        return {name: chosen.get(name, default) for name in names}

    @property
    def gradient_decay(self) -> float:
        """The coefficient of a decay that is added to the gradient."""
        decay = self.weight_decay
        return float(decay.coeff if isinstance(decay, _Decay) else decay or 0)

    def regularized(
        self, b: Builder, parameter: Tensor, grad: Tensor, factor: Factor
    ) -> tuple[Tensor, Factor]:
        """``grad * factor`` with decay and ``rescale_grad``, again as a tensor and a scalar."""
        coeff, rescale = self.gradient_decay, float(self.rescale_grad)
        if coeff and isinstance(self.weight_decay, L1Decay):
            return grad * factor + coeff * b.Sign(parameter), rescale
        if coeff:
            return grad * (factor * rescale) + coeff * parameter, 1.0
        return grad, factor * rescale

    def rule(self, b: Builder, rate: Tensor, steps: Tensor, applies: Tensor) -> Rule:
        """Build the scalars that all buckets of a group share, and return the rule for one.

        ``steps`` counts the updates applied, and this one. Unless ``applies``, the rate is 0 and
        the gradient times its factor is -0.0, the one number whose addition changes no bit. The
        rule must then change nothing.
        """
        raise NotImplementedError

    def _groups(self) -> list[tuple[tuple[str, ...], Optimizer]]:
        known = [item.name for item in dataclasses.fields(self) if item.name not in _NOT_BY_GROUP]
        groups = []
        for number, group in enumerate(self.parameters or (), start=1):
            where = f"{self.kind} parameter group {number}"
            own = as_table(group, where)
            check_keys(own, ["params", *known], where)
            globs = as_names(own.pop("params", None), f"{where}: params")
            if not globs:
                raise AmpcError(f"{where} needs 'params', a list of names or globs")
            _require_amount(f"{where}: learning_rate", own.setdefault("learning_rate", 1.0))
            groups.append((globs, dataclasses.replace(self, parameters=None, **own)))
        return groups


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent."""

    kind = "sgd"

    def rule(self, b: Builder, rate: Tensor, steps: Tensor, applies: Tensor) -> Rule:
        step_size = functools.cache(lambda factor: rate * factor)
        return lambda parameter, grad, factor, _: (parameter - step_size(factor) * grad, [])


@dataclass(frozen=True)
class Momentum(Optimizer):
    """Gradient descent with a velocity, in the heavy-ball form or Nesterov's."""

    kind = "momentum"
    slots = ("velocity",)

    momentum: float = 0.9
    _: KW_ONLY
    use_nesterov: bool = False

    def __post_init__(self) -> None:
        _require_fraction("momentum", self.momentum)
        require_flag("use_nesterov", self.use_nesterov)
        super().__post_init__()

    def rule(self, b: Builder, rate: Tensor, steps: Tensor, applies: Tensor) -> Rule:
        mu = b.Where(applies, float(self.momentum), 1.0)

        def update(parameter: Tensor, grad: Tensor, factor: Tensor, slots: Sequence[Tensor]) -> Any:
            grad = grad * factor
            velocity = mu * slots[0] + grad
            direction = grad + mu * velocity if self.use_nesterov else velocity
            return parameter - rate * direction, [velocity]

        return update


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, whose ``weight_decay`` is added to the gradient."""

    kind = "adam"
    slots = ("moment1", "moment2")

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        _require_fraction("beta1", self.beta1)
        _require_fraction("beta2", self.beta2)
        require_number("epsilon", self.epsilon, lambda x: 1e-30 <= x <= 1e30, "from 1e-30 to 1e30")
        super().__post_init__()

    def rule(self, b: Builder, rate: Tensor, steps: Tensor, applies: Tensor) -> Rule:
        betas = np.array([self.beta1, self.beta2], np.float32)
        beta1, beta2 = (b.Where(applies, float(beta), 1.0) for beta in betas)
        # The bias corrections go into two scalars, which saves two passes over each bucket.
        correction1, correction2 = split(b, 1.0 - b.Pow(betas, steps), [1, 1])
        root = b.Sqrt(correction2)
        step_size, epsilon = rate * root / correction1, float(self.epsilon) * root
        kept = self._kept(rate)

        @functools.cache
        def shares(factor: Tensor) -> tuple[Tensor, Tensor]:
            """The second goes in before squaring: a scaled gradient's square may overflow."""
            return factor * float(1 - betas[0]), factor * math.sqrt(1 - betas[1])

        def update(parameter: Tensor, grad: Tensor, factor: Tensor, slots: Sequence[Tensor]) -> Any:
            """ONNX Runtime computes the later operand first, so the longer chain goes there."""
            decayed = parameter * kept
            share1, root_of_share2 = shares(factor)
            moment1 = beta1 * slots[0] + grad * share1
            weighted = grad * root_of_share2
            moment2 = beta2 * slots[1] + weighted * weighted
            change = step_size * (moment1 / (b.Sqrt(moment2) + epsilon))
            return decayed - change, [moment1, moment2]

        return update

    def _kept(self, rate: Tensor) -> Factor:
        """The share of a weight that decoupled decay leaves."""
        return 1.0


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled decay: each step shrinks a weight by ``rate * weight_decay``."""

    kind = "adamw"

    _: KW_ONLY
    weight_decay: float | None = 0.01

    def __post_init__(self) -> None:
        if isinstance(self.weight_decay, _Decay):
            raise AmpcError(
                "AdamW's weight_decay is decoupled, and must be a number; "
                "Adam takes L1 and L2 decay"
            )
        super().__post_init__()

    @property
    def gradient_decay(self) -> float:
        return 0.0

    def _kept(self, rate: Tensor) -> Factor:
        return 1.0 - rate * float(self.weight_decay) if self.weight_decay else 1.0
