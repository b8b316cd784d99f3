"""Learning-rate schedules: callables from the number of steps applied so far to the next rate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ampc.support.config import as_table, check_keys
from ampc.support.errors import AmpcError, require_count, require_number
from ampc.support.settings import choose

__all__ = ["Cosine", "Linear", "Schedule", "StepDecay", "Warmup", "from_table", "to_table"]


@dataclass(frozen=True)
class Schedule:
    """Rises in a line to ``learning_rate`` over ``warmup_steps``; subclasses say what follows."""

    kind: ClassVar[str]
    learning_rate: float
    warmup_steps: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        require_number("learning_rate", self.learning_rate, lambda x: x >= 0, "at least 0")
        require_count("warmup_steps", self.warmup_steps, least=0)

    def __call__(self, applied_steps: int) -> float:
        if applied_steps < self.warmup_steps:
            return self.learning_rate * (applied_steps + 1) / self.warmup_steps
        return self._after_warmup(applied_steps - self.warmup_steps)

    def _after_warmup(self, steps: int) -> float:
        return float(self.learning_rate)


@dataclass(frozen=True)
class Warmup(Schedule):
    """Stays at ``learning_rate`` after the warm-up."""

    kind = "warmup"
    warmup_steps: int = field(default=0, kw_only=False)


@dataclass(frozen=True)
class _Decay(Schedule):
    total_steps: int
    """Counts the warm-up too."""
    final_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("total_steps", self.total_steps)
        require_number("final_rate", self.final_rate, lambda x: x >= 0, "at least 0")
        if self.warmup_steps >= self.total_steps:
            raise AmpcError(
                f"warmup_steps ({self.warmup_steps}) must be below total_steps ({self.total_steps})"
            )

    def _after_warmup(self, steps: int) -> float:
        done = min(steps / (self.total_steps - self.warmup_steps), 1.0)
        return self.final_rate + (self.learning_rate - self.final_rate) * self._remaining(done)

    def _remaining(self, done: float) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Linear(_Decay):
    """Falls in a line to ``final_rate`` at ``total_steps``, and stays there."""

    kind = "linear"

    def _remaining(self, done: float) -> float:
        return 1 - done


@dataclass(frozen=True)
class Cosine(_Decay):
    """Falls along half a cosine to ``final_rate`` at ``total_steps``, and stays there."""

    kind = "cosine"

    def _remaining(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Is multiplied by ``gamma`` every ``step_size`` steps after the warm-up."""

    kind = "step"
    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("step_size", self.step_size)
        require_number("gamma", self.gamma, lambda x: 0 < x <= 1, "above 0 and at most 1")

    def _after_warmup(self, steps: int) -> float:
        return self.learning_rate * self.gamma ** (steps // self.step_size)


KINDS: dict[str, type[Schedule]] = {made.kind: made for made in (Warmup, Linear, Cosine, StepDecay)}


def to_table(schedule: Schedule) -> dict[str, Any]:
    """The schedule as plain data, for JSON or TOML."""
    if type(schedule) not in KINDS.values():
        raise AmpcError(
            f"a {type(schedule).__name__} cannot be stored in a step; give it to the Trainer"
        )
    settings = dataclasses.asdict(schedule).items()
    plain = {key: item.item() if hasattr(item, "item") else item for key, item in settings}
    return {"kind": schedule.kind, **plain}


def from_table(
    table: Mapping[str, Any], where: str = "schedule", defaults: Mapping[str, Any] | None = None
) -> Schedule:
    """The inverse of ``to_table``. ``defaults`` fill whichever gaps this kind has."""
    settings = as_table(table, where)
    if "kind" not in settings:
        raise AmpcError(f"{where} needs a kind: {', '.join(KINDS)}")
    made = KINDS[choose("schedule", settings.pop("kind"), KINDS, {"constant": "warmup"})]
    fields = {item.name: item for item in dataclasses.fields(made)}
    check_keys(settings, fields, f"{where} ({made.kind})")
    settings = {key: item for key, item in (defaults or {}).items() if key in fields} | settings
    for name, item in fields.items():
        if item.default is dataclasses.MISSING and name not in settings:
            raise AmpcError(f"{where}: a {made.kind} schedule needs {name}")
    return made(**settings)
