"""Returning to fp32 what keeps a plan's error above the tolerance, as an evaluator measures it."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.edit import copy_model
from ampc.graph.shapes.seen import sizes_seen
from ampc.precision.blame import Unit, blame, suspects
from ampc.precision.budget import Budget
from ampc.precision.casting import apply_plan
from ampc.precision.costs import work
from ampc.precision.guesses import Guesses, Outcome
from ampc.precision.placement import place
from ampc.precision.plan import SUMMATION, Classification, Decision, Plan
from ampc.precision.shares import Estimate
from ampc.precision.sites import Site

# A plan that uses up its tolerance on these inputs would exceed it on the next. Shares of it:
_AIM = 0.6
_TOO_CLOSE = 0.8
_AIM_WITH_16_BIT_SUMS = 0.5  # their error varies more from one input to the next
_WORTH_REDRAWING = 0.4
_WORK_FOR_A_MARGIN = 0.1  # the share of 16-bit work that a mere margin may cost
_WORK_FOR_A_WIDER_MARGIN = 0.02
_ROUNDS_ON_FEW_BATCHES = 3

_GUESSES = 4
_NEAR_ENOUGH = 0.75  # of the aim
_WORTH_A_TRIAL = 0.01  # of the 16-bit work

Errors = TypeVar("Errors")


class Evaluator(Protocol[Errors]):
    def errors(self, candidate: ir.Model) -> list[Errors]:
        """One for each batch."""

    def worst(self, errors: Errors) -> float: ...

    def unlucky_error(self, candidate: ir.Model, indices: Iterable[int], enough: float) -> float:
        """On these batches, over several draws of the rounding. It may stop above ``enough``."""


@dataclass
class Search(Generic[Errors]):
    classification: Classification
    evaluator: Evaluator[Errors]
    limit: float
    level: str
    progress: Callable[[str], None]
    estimator: Callable[[Plan, list[Errors]], Estimate | None] | None = None
    """Given a plan and its errors. Without an estimate, the search is by trials alone."""
    max_trials: int | None = None
    is_futile: Callable[[], bool] = lambda: False
    """Whether the model would fail even in fp32. It is asked once the given plan has failed."""
    runs: int = 0
    """Plans that were run: the trials, and those that were measured on every batch."""
    trials: int = 0
    was_cut_short: bool = False
    first_errors: list[Errors] = field(default_factory=list)
    """Those of the plan that was given."""
    shares: dict[int, float] = field(default_factory=dict)
    """Of the squared error, by the site's index, as first estimated."""

    def settle(self, plan: Plan) -> tuple[Plan, list[Errors]]:
        """A plan within the limit, or else the nearest that was found, and its errors."""
        errors, worst, batch = self._measure(plan)
        self.first_errors = errors
        if worst > self.limit and self.is_futile():
            return plan, errors
        is_close = _WORTH_REDRAWING * self.limit < worst <= self.limit
        if is_close and (safer := self._with_margin(plan, errors, batch)) is not None:
            plan = safer
            errors, worst, batch = self._measure(plan)
        worst_batches: set[int] = set()
        while worst > self.limit:
            worst_batches.add(batch)
            few = len(worst_batches) <= _ROUNDS_ON_FEW_BATCHES
            batches = sorted(worst_batches) if few else range(len(errors))
            problem = _Problem(plan, worst, batches, self._estimate(plan, errors, worst))
            if (
                repaired := self._repair(problem, self._aims[0]) or self._last_resort(plan)
            ) is None:
                break
            plan = repaired
            errors, worst, batch = self._measure(plan)
        return plan, errors

    @property
    def _sums_in_fp32(self) -> bool:
        site_graph = self.classification.site_graph
        return site_graph.target.sums_in_fp32(site_graph.dtype)

    @property
    def _aims(self) -> tuple[float, ...]:
        """Of the limit: the one to aim at, and last the most to settle for."""
        return (_AIM, _TOO_CLOSE) if self._sums_in_fp32 else (_AIM_WITH_16_BIT_SUMS,)

    @property
    def _remedies(self) -> list[tuple[Decision, float]]:
        """The mildest first, each with the share of the limit that it must be able to reach."""
        why = f"in 16 bits the error would reach or near {self.limit:g}"
        summation = [] if self._sums_in_fp32 else [(Decision(False, SUMMATION, why), _AIM)]
        return [*summation, (Decision(False, "tolerance", why), 1)]

    def _may_try(self) -> bool:
        self.was_cut_short |= self.trials == self.max_trials
        return not self.was_cut_short

    def _lowered(self, plan: Plan) -> ir.Model:
        if self.runs:
            gc.collect()  # the last trial's graph is cyclic, and the collector is paused
        self.runs += 1
        trial = copy_model(plan.site_graph.model)
        apply_plan(plan.for_copy(trial))
        return trial

    def _measure(self, plan: Plan) -> tuple[list[Errors], float, int]:
        """Also the worst error, and its batch."""
        errors = self.evaluator.errors(self._lowered(plan))
        sizes = list(map(self.evaluator.worst, errors))
        return errors, max(sizes), sizes.index(max(sizes))

    def _risk(self, plan: Plan, batches: Iterable[int], enough: float) -> float:
        """One trial. A plan that can no longer be tried counts as failing."""
        if not self._may_try():
            return math.inf
        self.trials += 1
        error = self.evaluator.unlucky_error(self._lowered(plan), batches, enough)
        count = sum(decision.low for decision in plan.decisions)
        self.progress(f"run {self.runs}: error {error:.2g} with {count} nodes in 16 bits")
        return error

    def _estimate(self, plan: Plan, errors: list[Errors], worst: float) -> Estimate | None:
        """A gradient knows nothing of an overflow, or of an output that must match exactly."""
        if self.estimator is None or not math.isfinite(worst) or not self._may_try():
            return None
        gc.collect()
        found = self.estimator(plan, errors)
        if found is None or not found.error(plan):
            return None
        self.shares = self.shares or found.shares(plan)
        return found

    def _with_margin(self, plan: Plan, errors: list[Errors], batch: int) -> Plan | None:
        """A safer form of a plan that only just passes, if one is needed and costs little."""
        too_close = self._aims[-1] * self.limit
        risk = self.evaluator.worst(errors[batch])
        if risk <= too_close and (risk := self._risk(plan, [batch], too_close)) <= too_close:
            return self._with_cheap_margin(plan, errors, batch, risk)
        least_work = (1 - _WORK_FOR_A_MARGIN) * _low_work(plan) * self._sums_in_fp32
        problem = _Problem(plan, risk, [batch], self._estimate(plan, errors, risk), least_work)
        for share in self._aims:  # a narrow margin is better than none
            if (safer := self._repair(problem, share)) is not None:
                return safer
        return None

    def _with_cheap_margin(
        self, plan: Plan, errors: list[Errors], batch: int, risk: float
    ) -> Plan | None:
        """A few nodes that make most of the error also make it vary most between inputs."""
        aim = self._aims[0] * self.limit
        if risk <= aim or (estimate := self._estimate(plan, errors, risk)) is None:
            return None
        least_work = (1 - _WORK_FOR_A_WIDER_MARGIN) * _low_work(plan)
        problem, blamed = _Problem(plan, risk, [batch], estimate, least_work), self._remedies[0][0]
        return self._by_estimate(problem, estimate, self._suspects(plan, blamed), blamed, aim)[0]

    def _repair(self, problem: _Problem, share: float) -> Plan | None:
        """A plan within ``share`` of the limit."""
        for blamed, highest_floor in self._remedies:
            if repaired := self._return(problem, blamed, share, highest_floor):
                return repaired
        return None

    def _last_resort(self, plan: Plan) -> Plan | None:
        """With no trial left, a result that is right is worth more than one that is fast."""
        for blamed, _ in self._remedies if self.was_cut_short else ():
            if units := self._suspects(plan, blamed):
                return plan.keeping(set().union(*units), blamed)
        return None

    def _suspects(self, plan: Plan, blamed: Decision) -> list[Unit]:
        return suspects(self.classification, plan, for_weights=blamed.cause != SUMMATION)

    def _return(
        self, problem: _Problem, blamed: Decision, share: float, highest_floor: float
    ) -> Plan | None:
        """None if the error is over ``highest_floor`` of the limit with every suspect returned."""
        plan, estimate, most = problem.plan, problem.estimate, highest_floor * self.limit
        if not (units := self._suspects(plan, blamed)):
            return None
        all_kept = plan.keeping(set().union(*units), blamed)
        needs_floor = estimate is None or estimate.error(all_kept) > 0
        floor = self._risk(all_kept, problem.batches, most) if needs_floor else 0.0
        best = None
        if estimate is not None and floor <= most:
            aim = floor + share * (self.limit - floor)
            best, is_final = self._by_estimate(problem, estimate, units, blamed, aim)
            if is_final:
                return best
            if best is None and not needs_floor:
                floor = self._risk(all_kept, problem.batches, most)
        if floor > most:
            return None
        aim = floor + share * (self.limit - floor)
        return self._by_trials(problem, units, blamed, floor, aim, best or all_kept)

    def _by_estimate(
        self, problem: _Problem, estimate: Estimate, units: list[Unit], blamed: Decision, aim: float
    ) -> tuple[Plan | None, bool]:
        """The best guess that a trial confirmed, and whether halving has nothing to add to it."""
        plan, best = problem.plan, None
        budget = Budget(plan, units, blamed, estimate, self.level)
        guesses = Guesses(estimate, plan, problem.error)
        for _ in range(_GUESSES):
            allowed = guesses.allowed(aim)
            if best is None and self.max_trials == self.trials + 1:
                allowed *= _NEAR_ENOUGH  # there will be no second chance
            guess = self._tidied(plan.keeping(budget.kept_for(allowed), blamed))
            expected = estimate.error(guess)
            if _low_work(guess) < problem.least_work:
                return best, guesses.are_trusted
            if best is not None and _low_work(guess) <= (1 + _WORTH_A_TRIAL) * _low_work(best):
                break
            # The estimate is of the usual error, and a trial is of the worst of several draws.
            most = max(aim, self._aims[-1] * self.limit) if guesses.predicts(expected, aim) else aim
            error = self._risk(guess, problem.batches, most)
            guesses.add(Outcome(expected, error), fits=error <= most)
            best = guess if error <= most else best
            if _NEAR_ENOUGH * aim <= error <= most or guesses.are_refuted:
                break
        if best is None:
            return None, False
        has_lost_little = _low_work(best) >= (1 - _WORTH_A_TRIAL) * _low_work(plan)
        return best, guesses.are_trusted or has_lost_little

    def _by_trials(
        self,
        problem: _Problem,
        units: list[Unit],
        blamed: Decision,
        floor: float,
        aim: float,
        start: Plan,
    ) -> Plan | None:
        """Lowers again what it can of the units that ``start``, which passes, has returned."""
        plan, batches = problem.plan, problem.batches

        def keeping(sites: set[Site]) -> Plan:
            return plan.keeping(sites, blamed)

        returned = [unit for unit in units if start.decisions[unit[0].index] == blamed]
        kept = blame(
            returned,
            lambda sites, enough: self._risk(keeping(sites), batches, enough),
            floor,
            aim,
            lambda sites: _low_work(keeping(sites)) >= problem.least_work,
        )
        if not kept:
            return None
        if kept == set().union(*returned):
            return start
        repaired = keeping(kept)
        tidied = self._tidied(repaired)
        allowed = max(aim, self._aims[-1] * self.limit)
        return tidied if self._risk(tidied, batches, allowed) <= allowed else repaired

    def _tidied(self, plan: Plan) -> Plan:
        """Placing again around what was returned saves the casts that no longer pay."""
        reopened = [None if d.low and d.cause == "placement" else d for d in plan.decisions]
        return place(replace(self.classification, decisions=reopened), plan.placement, self.level)


@dataclass(frozen=True)
class _Problem:
    """A plan whose ``error`` on ``batches`` is too large."""

    plan: Plan
    error: float
    batches: Sequence[int]
    estimate: Estimate | None
    least_work: float = 0
    """In 16 bits, below which the plan is better left as it is."""


def _low_work(plan: Plan) -> float:
    heavy = plan.site_graph.with_op(*ops.HEAVY)
    sizes = sizes_seen(plan.site_graph.model)
    return sum(work(site.node, sizes) for site in heavy if plan.is_low(site))
