"""Results of passes that reports read, kept apart so that reading them loads no runtime."""

from __future__ import annotations

from dataclasses import dataclass

from ampc.runtime.compare import OutputError, worst_error


@dataclass(frozen=True)
class Original:
    weight_bytes: int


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

    @property
    def error(self) -> float:
        return worst_error(self.outputs)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance
