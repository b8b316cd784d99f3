"""What calibration found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ampc.graph.tensors import largest, smallest_normal

_FEW_DIGITS_LEFT = 16  # how far below the smallest normal number a tensor is as good as lost

Scaled = Mapping[str, tuple[str, float]]
"""For each new tensor, the measured one that it is a multiple of, and the factor."""


@dataclass(frozen=True)
class Extremes:
    """The peaks of a run on unusual inputs, for the tensors that the usual ones left in range."""

    peaks: dict[str, float]
    level: float = 0.0
    """The largest input, if the run was at another magnitude."""
    beyond: dict[str, float] = field(default_factory=dict)
    """The peaks of the other tensors, which matter only once those are rescaled."""

    def at_risk(self, dtype: ir.DataType, margin: float = 1.0) -> list[str]:
        """The tensors within this factor of overflow, or of vanishing if the input was quiet."""
        if 0 < self.level < 1:
            least = smallest_normal(dtype) / _FEW_DIGITS_LEFT * margin
            return [name for name, peak in self.peaks.items() if 0 < peak < least]
        most = largest(dtype) / margin
        return [name for name, peak in self.peaks.items() if peak > most]

    def rescaled(self, scaled: Scaled) -> Extremes:
        return replace(self, peaks=self.peaks | _multiples(self.peaks | self.beyond, scaled))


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

    def highest(self) -> dict[str, float]:
        """The peaks on all inputs that are known to be valid."""
        others = self.rows.peaks | self.rows.beyond if self.rows else {}
        return {name: max(peak, others.get(name, 0.0)) for name, peak in self.peaks.items()}

    def rescaled(self, scaled: Scaled) -> Ranges:
        def extended(names: frozenset[str]) -> frozenset[str]:
            return names | {name for name, (source, _) in scaled.items() if source in names}

        return replace(
            self,
            peaks=self.peaks | _multiples(self.peaks, scaled),
            idle=extended(self.idle),
            made_up=extended(self.made_up),
            rows=self.rows and self.rows.rescaled(scaled),
            magnitudes=tuple(
                replace(probe, runs=tuple(run.rescaled(scaled) for run in probe.runs))
                for probe in self.magnitudes
            ),
        )


def _multiples(peaks: Mapping[str, float], scaled: Scaled) -> dict[str, float]:
    return {name: peaks[old] * factor for name, (old, factor) in scaled.items() if old in peaks}
