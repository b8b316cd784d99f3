"""A step's gradient error, as reports show it. Reading it loads no runtime."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GradientCheck:
    """The 16-bit gradient against the fp32 one, at the starting weights."""

    error: float | None
    """Relative L2 over all parameters together, on the worst batch. None if it was not measured."""
    tolerance: float | None
    method: str
    """How it was measured, or why it was not."""
    parameter: str | None = None
    """The one that holds the most of the error."""
    loss_scale: float = 1.0
    batches: int = 0
    inputs: str = ""
    """What the batches were, in words."""
    estimated: bool = False
    """Large gradients were compared by random projections, and the largest left out."""

    @property
    def passed(self) -> bool:
        """A tolerance that could not be checked is not met."""
        return self.tolerance is None or (self.error is not None and self.error <= self.tolerance)
