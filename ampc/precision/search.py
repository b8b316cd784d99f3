"""Returning to fp32 what keeps a plan's error above the tolerance, as an evaluator measures it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.edit import copy_model
from ampc.graph.shapes.seen import sizes_seen
from ampc.precision.blame import blame, suspects
from ampc.precision.casting import apply_plan
from ampc.precision.costs import work
from ampc.precision.placement import place
from ampc.precision.plan import SUMMATION, Classification, Decision, Plan

# A plan that uses up its tolerance on these inputs would exceed it on the next. Shares of it:
_AIM = 0.6
_TOO_CLOSE = 0.8
_AIM_WITH_16_BIT_SUMS = 0.5  # their error varies more from one input to the next
_WORTH_REDRAWING = 0.4
_WORK_FOR_A_MARGIN = 0.1  # the share of 16-bit work that a mere margin may cost
_ROUNDS_ON_FEW_BATCHES = 3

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
    runs: int = 0
    first_errors: list[Errors] = field(default_factory=list)
    """Those of the plan that was given."""

    def settle(self, plan: Plan) -> tuple[Plan, list[Errors]]:
        """A plan within the limit, or else the nearest that was found, and its errors."""
        errors, worst, batch = self._measure(plan)
        self.first_errors = errors
        is_close = _WORTH_REDRAWING * self.limit < worst <= self.limit
        if is_close and (safer := self._with_margin(plan, [batch])) is not None:
            plan = safer
            errors, worst, batch = self._measure(plan)
        worst_batches: set[int] = set()
        while worst > self.limit:
            worst_batches.add(batch)
            few = len(worst_batches) <= _ROUNDS_ON_FEW_BATCHES
            repaired = self._repair(
                plan, sorted(worst_batches) if few else range(len(errors)), self._shares[0]
            )
            if repaired is None:
                break
            plan = repaired
            errors, worst, batch = self._measure(plan)
        return plan, errors

    @property
    def _sums_in_fp32(self) -> bool:
        return self.classification.site_graph.target.sums_products_in_fp32

    @property
    def _shares(self) -> tuple[float, ...]:
        """Of the limit: the one to aim at, and last the most to settle for."""
        return (_AIM, _TOO_CLOSE) if self._sums_in_fp32 else (_AIM_WITH_16_BIT_SUMS,)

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
        error = self.evaluator.unlucky_error(self._lowered(plan), batches, enough)
        count = sum(decision.low for decision in plan.decisions)
        self.progress(f"run {self.runs}: error {error:.2g} with {count} nodes in 16 bits")
        return error

    def _with_margin(self, plan: Plan, batches: Sequence[int]) -> Plan | None:
        """A safer form of a plan that only just passes, if one is needed and costs little."""
        too_close = self._shares[-1] * self.limit
        if self._risk(plan, batches, too_close) <= too_close:
            return None
        least_work = (1 - _WORK_FOR_A_MARGIN) * _low_work(plan) * self._sums_in_fp32
        for share in self._shares:  # a narrow margin is better than none
            if (safer := self._repair(plan, batches, share, least_work)) is not None:
                return safer
        return None

    def _repair(
        self, plan: Plan, batches: Sequence[int], share: float, least_work: float = 0
    ) -> Plan | None:
        """A plan within ``share`` of the limit on ``batches``, with ``least_work`` in 16 bits."""
        why = f"in 16 bits the error would reach or near {self.limit:g}"
        if not self._sums_in_fp32:
            blamed = Decision(False, SUMMATION, why)
            if repaired := self._return(plan, blamed, batches, share, least_work, _AIM):
                return repaired
        return self._return(plan, Decision(False, "tolerance", why), batches, share, least_work, 1)

    def _return(
        self,
        plan: Plan,
        blamed: Decision,
        batches: Sequence[int],
        share: float,
        least_work: float,
        highest_floor: float,
    ) -> Plan | None:
        """None if the error is over ``highest_floor`` of the limit with every suspect returned."""
        units = suspects(self.classification, plan, for_weights=blamed.cause != SUMMATION)
        all_kept = plan.keeping({site for unit in units for site in unit}, blamed)
        most = highest_floor * self.limit
        if not units or (floor := self._risk(all_kept, batches, most)) > most:
            return None
        aim = floor + share * (self.limit - floor)
        kept = blame(
            units,
            lambda sites, enough: self._risk(plan.keeping(sites, blamed), batches, enough),
            floor,
            aim,
            lambda sites: _low_work(plan.keeping(sites, blamed)) >= least_work,
        )
        if not kept:
            return None
        repaired = plan.keeping(kept, blamed)
        # Placing again around what was returned saves the casts that no longer pay.
        reopened = [None if d.low and d.cause == "placement" else d for d in repaired.decisions]
        tidied = place(replace(self.classification, decisions=reopened), plan.placement, self.level)
        allowed = max(aim, self._shares[-1] * self.limit)
        return tidied if self._risk(tidied, batches, allowed) <= allowed else repaired


def _low_work(plan: Plan) -> float:
    heavy = plan.site_graph.with_op(*ops.HEAVY)
    sizes = sizes_seen(plan.site_graph.model)
    return sum(work(site.node, sizes) for site in heavy if plan.is_low(site))
