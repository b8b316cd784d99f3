"""How much of an estimated error the next plan may have, given how the last ones did."""

from __future__ import annotations

import math
from typing import NamedTuple

from ampc.precision.plan import Plan
from ampc.precision.shares import Estimate

_GUESS_AT = 0.9  # of the aim, since a guess that lands just above it is a trial lost
_UNEXPLAINED = 4.0  # times the estimate: an error that small, independent roundings do not make
_POWERS = (0.7, 2.5)  # a smooth metric grows as the outputs' error does, or as its square


class Outcome(NamedTuple):
    expected: float
    measured: float


class Guesses:
    """What the trials so far say of an estimate. The first is of a plan with too large an error."""

    def __init__(self, estimate: Estimate, plan: Plan, error: float) -> None:
        self._is_to_scale = estimate.is_to_scale
        self._first = self._last = self._exceeding = Outcome(estimate.error(plan), error)
        self._fitting: Outcome | None = None
        self._worst_factor = error / self._first.expected

    def add(self, outcome: Outcome, fits: bool) -> None:
        self._last = outcome
        if fits:
            self._fitting = outcome
        else:
            self._exceeding = outcome
        if outcome.expected:
            self._worst_factor = max(self._worst_factor, outcome.measured / outcome.expected)

    def allowed(self, aim: float) -> float:
        """The estimated error that the next guess may have."""
        least = self._fitting.expected if self._fitting else 0.0
        expected, measured = self._last
        if self._is_to_scale and self._last is self._first:
            measured = max(measured, expected)  # that run may have been lucky
        if measured:
            power = min(max(self._power(self._last), 1), 2) if not self._is_to_scale else 1
            found: float = expected * (_GUESS_AT * aim / measured) ** (1 / power)
            if least < found < self._exceeding.expected:
                return found
        return (least + self._exceeding.expected) / 2

    def predicts(self, expected: float, aim: float) -> bool:
        """Whether a plan is expected to be within ``aim``, with no help from a lucky trial."""
        factor = max(self._first.measured / self._first.expected, 1)
        return self._is_to_scale and expected * factor <= aim

    @property
    def are_refuted(self) -> bool:
        """A guess had an error that the estimate knows nothing of."""
        expected, measured = self._last
        is_far_above = self._is_to_scale and measured > _UNEXPLAINED * expected
        return not expected or not math.isfinite(measured) or is_far_above

    @property
    def are_trusted(self) -> bool:
        """If not, the best guess may keep nodes in fp32 that were never to blame."""
        if self._is_to_scale:
            return self._worst_factor <= _UNEXPLAINED
        return self._fitting is not None and _POWERS[0] <= self._power(self._fitting) <= _POWERS[1]

    def _power(self, outcome: Outcome) -> float:
        """Of the estimate, that the measured error has fallen by since the first plan."""
        if not all(outcome) or outcome.expected == self._first.expected:
            return 0.0
        expected, measured = (math.log(a / b) for a, b in zip(outcome, self._first, strict=True))
        return measured / expected
