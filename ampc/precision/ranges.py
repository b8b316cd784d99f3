"""What calibration found."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.tensors import largest, smallest_normal

_FEW_DIGITS_LEFT = 16  # how far below the smallest normal number a tensor is as good as lost


@dataclass(frozen=True)
class Extremes:
    """The peaks of a run on unusual inputs, for the tensors that the usual ones left in range."""

    peaks: dict[str, float]
    level: float = 0.0
    """The largest input, if the run was at another magnitude."""

    def at_risk(self, dtype: ir.DataType, margin: float = 1.0) -> list[str]:
        """The tensors within this factor of overflow, or of vanishing if the input was quiet."""
        if 0 < self.level < 1:
            least = smallest_normal(dtype) / _FEW_DIGITS_LEFT * margin
            return [name for name, peak in self.peaks.items() if 0 < peak < least]
        most = largest(dtype) / margin
        return [name for name, peak in self.peaks.items() if peak > most]


@dataclass(frozen=True)
class MagnitudeProbe:
    inputs: tuple[str, ...]
    description: str
    """Such as ``from 0 to 255``."""
    is_likely: bool
    """Whether such inputs are so common that a user must be told if they fail."""
    runs: tuple[Extremes, ...]
    """First as described, then ever nearer to the usual magnitude until every tensor fits."""


@dataclass(frozen=True)
class Ranges:
    peaks: dict[str, float]
    """The largest finite magnitude of each float tensor, by name, over all batches."""
    batches: int
    synthetic: bool
    headroom: float
    """A tensor that comes within this factor of the type's largest number stays fp32."""
    idle: frozenset[str] = frozenset()
    """The tensors that never held a value: their nodes did not run, or they were empty."""
    made_up: frozenset[str] = frozenset()
    """The tensors that the data did not reach, and whose peaks are from synthetic inputs."""
    rows: Extremes | None = None
    """On other rows of the embedding tables."""
    magnitudes: tuple[MagnitudeProbe, ...] = ()
