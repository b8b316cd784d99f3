"""What calibration found."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranges:
    peaks: dict[str, float]
    """The largest finite magnitude of each float tensor, by name, over all batches."""
    batches: int
    synthetic: bool
    headroom: float
    """A tensor that comes within this factor of the type's largest number stays fp32."""
