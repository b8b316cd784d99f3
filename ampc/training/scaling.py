"""The loss scale: its settings, and its branch-free update."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampc.graph.builder import Tensor
from ampc.graph.tensors import FLOAT, largest
from ampc.step.manifest import BAD_STEPS, GOOD_STEPS, STOP_UPDATE
from ampc.support.options.training import ScaleLoss
from ampc.support.settings import Settings
from ampc.training.state import State

DEFAULT_SCALE = 2.0**16
FLOOR = 1.0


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

    @property
    def unscaling_may_overflow(self) -> bool:
        """A dynamic scale never shrinks below 1."""
        return self.initial < FLOOR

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


def is_finite(magnitude: Tensor) -> Tensor:
    """False for NaN too."""
    return magnitude <= largest(magnitude.dtype)
