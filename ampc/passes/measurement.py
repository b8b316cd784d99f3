"""A model's error, as reports show it. Reading it loads no runtime."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ampc.runtime.compare import OutputError, over_batches, worst_error

if TYPE_CHECKING:
    from ampc.runtime.calibration import Baseline


@dataclass(frozen=True)
class Measurement:
    """A model's error against its reference under true rounding."""

    outputs: list[OutputError]
    tolerance: float
    batches: int
    synthetic: bool
    device: str
    """``cpu`` means that 16-bit rounding was emulated."""
    method: str
    """The same in words, which name a software adapter as such."""
    runs: int = 1
    target: str = "cuda"
    """Whose kernels were run, or emulated."""
    software_adapter: bool = False
    """The device is a WebGPU adapter that is no GPU."""

    @classmethod
    def of(
        cls, errors: list[list[OutputError]], baseline: Baseline, tolerance: float, runs: int = 1
    ) -> Measurement:
        """From the errors of each of the baseline's batches."""
        device = baseline.device
        return cls(
            over_batches(errors),
            tolerance,
            len(baseline),
            baseline.synthetic,
            device.name,
            device.method,
            runs,
            device.target.name,
            device.is_software,
        )

    @property
    def error(self) -> float:
        return worst_error(self.outputs)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance
