"""Following one held-out figure over a run: which step was best, and when to give up."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ampc.support.errors import AmpcError, did_you_mean
from ampc.trainer.trainer import Evaluation

FILE_NAME = "best.safetensors"

_FALLING = "min:"


def figure_of(evaluation: Evaluation, monitor: str) -> float:
    """The figure that ``monitor`` names. A user's own comes before a built-in one of its name."""
    built_in = {"loss": evaluation.loss, "accuracy": evaluation.accuracy}
    built_in["perplexity"] = evaluation.perplexity
    figures = {key: x for key, x in built_in.items() if x is not None} | evaluation.metrics
    if (name := monitor.removeprefix(_FALLING)) not in figures:
        raise AmpcError(f"the evaluation has no {name!r} to monitor{did_you_mean(name, figures)}")
    return figures[name]


@dataclass
class Best:
    """A checkpoint holds it, so that a resumed run goes on counting."""

    monitor: str
    data: str
    """The digest of the held-out data."""
    figure: float | None = None
    step: int | None = None
    misses: int = 0
    """The evaluations since ``step``."""
    last_step: int = -1
    is_kept: bool = False
    """Whether the state at ``step`` was saved."""

    def take(self, evaluation: Evaluation, step: int) -> bool:
        """Returns whether it is the best so far. A tie is not, nor is a figure that is NaN."""
        figure = figure_of(evaluation, self.monitor)
        if step <= self.last_step:
            return False
        self.last_step = step
        should_fall = self.monitor.startswith(_FALLING) or self.monitor in ("loss", "perplexity")
        sign = -1 if should_fall else 1
        if math.isnan(figure) or (self.figure is not None and sign * figure <= sign * self.figure):
            self.misses += 1
            return False
        self.figure, self.step, self.misses = figure, step, 0
        return True
