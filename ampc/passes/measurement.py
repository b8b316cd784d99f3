"""A model's error, as reports show it. Reading it loads no runtime."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ampc.runtime.compare import OutputError, over_batches, worst_first
from ampc.runtime.coverage import Coverage

if TYPE_CHECKING:
    from ampc.runtime.calibration import Baseline

_CLOSE = 0.4
_RUNS_WITHOUT_A_SEARCH = 2
_FEW_FLOATS = 8
_FEW_EXACT = 100  # none of so many differs, more often than not, where 1 in 150 would


@dataclass(frozen=True)
class Measurement:
    """A model's error against its reference under true rounding."""

    outputs: list[OutputError]
    """Those that count, in the model's order, and last the metric."""
    tolerance: float
    """Of the metric, and of each float output that has none of its own."""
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
    ignored: tuple[str, ...] = ()
    validation: Measurement | None = None
    """The same on data that nothing was tuned to."""
    coverage: Coverage = field(default_factory=Coverage)

    @classmethod
    def of(cls, errors: list[list[OutputError]], baseline: Baseline, runs: int = 1) -> Measurement:
        """From the errors of each of the baseline's batches."""
        device = baseline.device
        return cls(
            over_batches(errors),
            baseline.criterion.limit,
            baseline.batches_kept,
            baseline.synthetic,
            device.name,
            device.method,
            runs,
            device.target.name,
            device.is_software,
            baseline.criterion.ignored,
            coverage=baseline.tally.coverage(baseline.criterion.ignored),
        )

    @property
    def worst(self) -> OutputError:
        """The output that is furthest along its own tolerance, on the validation data too."""
        held_out = self.validation.outputs if self.validation else []
        return worst_first([*self.outputs, *held_out] or [OutputError("", 0.0)])[0]

    @property
    def error(self) -> float:
        return self.worst.error

    @property
    def passed(self) -> bool:
        return self.worst.passed

    @property
    def caveats(self) -> list[str]:
        """Where the data proved nothing, as sentences."""
        held_out = self.validation.caveats if self.validation else []
        return [*self.coverage.caveats(), *(f"validate: {caveat}" for caveat in held_out)]

    @property
    def failure(self) -> str:
        """What is wrong with the worst output, as a sentence."""
        worst = self.worst
        kind = "metric" if worst.scale == "metric" else "output"
        above = f"has an error of {worst.error:.2g}, above the tolerance of {worst.tolerance:g}"
        where = "" if worst in self.outputs else " on the validation data"
        return f"the {kind} {worst.name!r} {worst.problem or above}{where}"

    @property
    def doubt(self) -> str | None:
        """Why a pass on one batch says little about the next input, if that is so."""
        if self.batches > 1 or self.synthetic or self.validation or not self.passed:
            return None
        if self.worst.used > _CLOSE:
            return f"its error takes {self.worst.used:.0%} of the tolerance"
        if self.runs > _RUNS_WITHOUT_A_SEARCH:
            return "the plan was tuned to it"
        for found in self.outputs:
            least = _FEW_EXACT if found.scale == "mismatch" else _FEW_FLOATS
            if 0 < found.entries < least:
                return f"{found.name!r} has only {found.entries} value{'s' * (found.entries > 1)}"
        return None
