"""What calibration found."""

from __future__ import annotations

from dataclasses import dataclass

DEFAULT_HEADROOM = 4.0


@dataclass(frozen=True)
class Ranges:
    peaks: dict[str, float]
    """The largest finite magnitude of each float tensor, by name, over all batches."""
    batches: int
    synthetic: bool
    headroom: float = DEFAULT_HEADROOM
    """A tensor that comes within this factor of the type's largest number stays fp32."""
