"""The loss scale: its settings, the overflow check, and its branch-free update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.tensors import FLOAT, largest
from ampc.step.manifest import BAD_STEPS, GOOD_STEPS, STOP_UPDATE
from ampc.support.options.training import ScaleLoss
from ampc.support.settings import Settings
from ampc.training.state import State

DEFAULT_SCALE = 2.0**16
FLOOR = 1.0

_SMALLEST_BOUNDING_SCALE = 2.0**-16


@dataclass(frozen=True)
class Scaler:
    dynamic: bool
    initial: float
    incr_every_n_steps: int = ScaleLoss.incr_every_n_steps
    decr_every_n_nan_or_inf: int = ScaleLoss.decr_every_n_nan_or_inf
    incr_ratio: float = ScaleLoss.incr_ratio
    decr_ratio: float = ScaleLoss.decr_ratio

    @property
    def scales(self) -> bool:
        return self.dynamic or self.initial != 1

    def bounds(self, dtype: ir.DataType | None) -> bool:
        """Whether finite gradients of this type are, unscaled, too small to overflow a sum."""
        return dtype == ir.DataType.FLOAT16 and self.initial >= _SMALLEST_BOUNDING_SCALE

    def advance(self, state: State, scale: Tensor, finite: Tensor) -> None:
        """Add the scaler's state, and what it becomes after a step that was ``finite`` or not."""
        if not self.dynamic:
            state.advance(scale)
            return
        b = state.b
        stop = state.counter(STOP_UPDATE, np.False_)
        state.advance(stop)

        def waiting(role: str, limit: int, counts: Tensor) -> Tensor:
            """Count steps in a row on which ``counts``; false on the one that reaches ``limit``."""
            count = state.counter(role, np.int32(0))
            is_early = count < int(limit) - 1
            state.advance(count, b.Where(stop, count, b.Where(counts & is_early, count + 1, 0)))
            return is_early

        grown = scale * float(self.incr_ratio)
        grown = b.Where(grown <= largest(FLOAT), grown, scale)
        grown = b.Where(waiting(GOOD_STEPS, self.incr_every_n_steps, finite), scale, grown)
        shrunk = b.Max(scale * float(self.decr_ratio), FLOOR)
        if self.decr_every_n_nan_or_inf > 1:
            is_early = waiting(BAD_STEPS, self.decr_every_n_nan_or_inf, ~finite)
            shrunk = b.Where(is_early, scale, shrunk)
        state.advance(scale, b.Where(stop, scale, b.Where(finite, grown, shrunk)))


def choose_scaling(
    settings: Settings, dynamic: bool | None, initial: float | None, warn: Callable[[str], None]
) -> tuple[bool, float]:
    """Whether the scale is dynamic and where it starts, with None meaning the default for each."""
    if settings.dtype == "bfloat16" and dynamic:
        warn("bfloat16 has the range of float32, so dynamic loss scaling is turned off")
        return False, 1.0
    is_needed = settings.dtype == "float16" and settings.level != "O0"
    default = DEFAULT_SCALE if is_needed or dynamic else 1.0
    return bool(is_needed if dynamic is None else dynamic), float(initial or default)


def overflow_witness(b: Builder, gradients: Sequence[Tensor], bounded: Sequence[bool]) -> Tensor:
    """A scalar that is finite exactly if every element is, and never negative.

    A sum keeps NaN and infinity, but large finite numbers could overflow it. Times zero they
    cannot, while the others become NaN.
    """
    sums = [
        b.ReduceSum(gradient if is_bounded else gradient * 0.0, keepdims=0)
        for gradient, is_bounded in zip(gradients, bounded, strict=True)
    ]
    total = sums[0] if len(sums) == 1 else b.Sum(*sums)
    return b.Abs(total) if any(bounded) else total


def is_finite(magnitude: Tensor) -> Tensor:
    """False for NaN too."""
    return magnitude <= largest(magnitude.dtype)
