from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.edit import copy_model
from ampc.passes import facts
from ampc.passes.calibrate import baseline_of
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.blame import blame, suspects
from ampc.precision.casting import apply_plan
from ampc.precision.costs import work
from ampc.precision.placement import place
from ampc.precision.plan import Decision, Plan
from ampc.precision.plan_file import PlanFile
from ampc.runtime.calibration import Baseline
from ampc.runtime.compare import OutputError, worst_error
from ampc.support.options.precision import MeetTolerance
from ampc.support.settings import tolerance_for

# A plan that uses up its tolerance on these inputs would exceed it on the next. Shares of it:
_AIM = 0.6
_TOO_CLOSE = 0.8
_WORTH_REDRAWING = 0.4
_WORK_FOR_A_MARGIN = 0.1  # the share of 16-bit work that a mere margin may cost
_ROUNDS_ON_FEW_BATCHES = 3


@register(
    "meet-tolerance",
    MeetTolerance,
    needs=(facts.CLASSIFICATION, facts.PLAN),
    provides=(facts.PLAN, facts.PINNED_PLAN, facts.PLAN_ERRORS),
    analysis=True,
)
def run(context: Context, options: MeetTolerance) -> bool:
    """Measure the plan's error, and return to fp32 the nodes to blame while it is too large."""
    limit = tolerance_for(context.settings.dtype, options.tolerance)
    if (baseline := baseline_of(context)) is None:
        return False
    searcher = _Searcher(context, baseline, limit)
    plan = given = context.get(facts.PLAN)
    errors = searcher.measure(plan)
    if _WORTH_REDRAWING * limit < _worst(errors) <= limit:
        safer = searcher.with_margin(plan, [_worst_batch(errors)])
        if safer is not None:
            plan, errors = safer, searcher.measure(safer)
    worst_batches: set[int] = set()
    while _worst(errors) > limit:
        worst_batches.add(_worst_batch(errors))
        few = len(worst_batches) <= _ROUNDS_ON_FEW_BATCHES
        repaired = searcher.repair(plan, sorted(worst_batches) if few else range(len(errors)))
        if repaired is None:
            break
        plan, errors = repaired, searcher.measure(repaired)
    if plan.decisions != given.decisions:
        title = "the plan that 'meet-tolerance' repaired"
        context.put(facts.PLAN, plan)
        context.put(facts.PINNED_PLAN, PlanFile.of(plan, context.settings, title))
    context.put(facts.PLAN_ERRORS, facts.Trial(errors, searcher.runs))
    return False


def _worst(errors: list[list[OutputError]]) -> float:
    return max(map(worst_error, errors))


def _worst_batch(errors: list[list[OutputError]]) -> int:
    return max(range(len(errors)), key=lambda index: worst_error(errors[index]))


def _low_work(plan: Plan) -> float:
    return sum(work(site.node) for site in plan.site_graph.with_op(*ops.HEAVY) if plan.is_low(site))


class _Searcher:
    def __init__(self, context: Context, baseline: Baseline, limit: float) -> None:
        self.context, self.baseline, self.limit = context, baseline, limit
        self.blamed = Decision(
            False, "tolerance", f"in 16 bits the error would reach or near {limit:g}"
        )
        self.runs = 0

    def _lowered(self, plan: Plan) -> ir.Model:
        if self.runs:
            gc.collect()  # the last trial's graph is cyclic, and the collector is paused
        self.runs += 1
        trial = copy_model(self.context.model)
        apply_plan(plan.for_copy(trial))
        return trial

    def measure(self, plan: Plan) -> list[list[OutputError]]:
        return self.baseline.errors(self._lowered(plan))

    def risk(self, plan: Plan, batches: Iterable[int], enough: float) -> float:
        error = self.baseline.unlucky_error(self._lowered(plan), batches, enough)
        count = sum(decision.low for decision in plan.decisions)
        self.context.progress(f"run {self.runs}: error {error:.2g} with {count} nodes in 16 bits")
        return error

    def with_margin(self, plan: Plan, batches: Sequence[int]) -> Plan | None:
        """A safer form of a plan that only just passes, if one is needed and costs little."""
        too_close = _TOO_CLOSE * self.limit
        if self.risk(plan, batches, too_close) <= too_close:
            return None
        least_work = (1 - _WORK_FOR_A_MARGIN) * _low_work(plan)
        for share in (_AIM, _TOO_CLOSE):  # a narrow margin is better than none
            if (safer := self.repair(plan, batches, share, least_work)) is not None:
                return safer
        return None

    def repair(
        self, plan: Plan, batches: Sequence[int], share: float = _AIM, least_work: float = 0
    ) -> Plan | None:
        """A plan within ``share`` of the limit on ``batches``, with ``least_work`` in 16 bits."""
        found = self.context.get(facts.CLASSIFICATION)
        units = suspects(found, plan)
        all_kept = plan.keeping({site for unit in units for site in unit}, self.blamed)
        if not units or (floor := self.risk(all_kept, batches, self.limit)) > self.limit:
            return None
        aim = floor + share * (self.limit - floor)
        kept = blame(
            units,
            lambda sites, most: self.risk(plan.keeping(sites, self.blamed), batches, most),
            floor,
            aim,
            lambda sites: _low_work(plan.keeping(sites, self.blamed)) >= least_work,
        )
        if not kept:
            return None
        repaired = plan.keeping(kept, self.blamed)
        # Placing again around what was returned saves the casts that no longer pay.
        reopened = [None if d.low and d.cause == "placement" else d for d in repaired.decisions]
        tidied = place(
            replace(found, decisions=reopened), plan.placement, self.context.settings.level
        )
        allowed = max(aim, _TOO_CLOSE * self.limit)
        return tidied if self.risk(tidied, batches, allowed) <= allowed else repaired
