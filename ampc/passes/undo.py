"""Running a pipeline again without the rewrites that broke its check."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from ampc.graph.io.load import SOURCES
from ampc.graph.shapes.seen import remember_sizes, sizes_seen
from ampc.passes import facts
from ampc.passes.calibrate import judging_baseline
from ampc.passes.context import Context
from ampc.passes.manager import Call, Observer, run_passes
from ampc.passes.measurement import Measurement
from ampc.rewrite.attention.rewrites import LOOSE
from ampc.rewrite.journal import journal_of
from ampc.rewrite.rule import CLEAN, RESCALE, REWRITES
from ampc.support.errors import listing
from ampc.support.options.precision import Measure

if TYPE_CHECKING:
    from ampc.runtime.calibration import Baseline

_PLANNING = ("classify", "place", "apply-plan", "meet-tolerance", "cast")
_FOR_REWRITES = 0.3  # the share of the tolerance that they may take from 16 bits


def run_checked(
    context: Context,
    calls: Sequence[Call],
    reload: Callable[[], ir.Model],
    observe: Observer | None = None,
) -> Context:
    """Run the passes. Returns the context that holds the result, which may be a new one."""
    names = [call.name for call in calls]
    if "calibrate" not in names or "measure" not in names or "apply-plan" in names:
        run_passes(context, calls, observe)  # a saved plan fits only the graph it was made for
        return context
    start = len(names) - names[::-1].index("calibrate")
    end = next((i for i, name in enumerate(names) if name in _PLANNING), len(names))
    calibrated = context

    def watch(name: str, now: Context) -> None:
        nonlocal calibrated
        if name == "calibrate":
            calibrated = _copy(now)
        if observe is not None:
            observe(name, now)

    run_passes(context, calls, watch)
    check = context.find(facts.MEASUREMENT)
    if check is None or replace(check, validation=None).passed or not _applied(context.model):
        return context
    baseline = judging_baseline(context, Measure(**context.options["measure"]))
    if baseline is None or end < start:
        return context
    rewriting = [call for call in calls[start:end] if call.name != "measure"]
    replay = _Replay(calibrated, reload, calls[: start - 1], rewriting, baseline)
    if (found := replay.culprits()) is None:
        return context
    culprits, broken = found
    again = replay.resumed(culprits)
    if held_out := context.find(facts.HELD_OUT):
        again.put(facts.HELD_OUT, held_out)
    again.put(facts.UNDONE, tuple(culprits))
    them = "rewrites" if len(culprits) > 1 else "rewrite"
    again.warn(f"undid the {them} {listing(culprits)}: even in fp32, {broken.failure}")
    run_passes(again, calls[start:], observe)
    return again


@dataclass(frozen=True)
class _Replay:
    calibrated: Context
    """As calibration left it, but for its model, which has changed since."""
    reload: Callable[[], ir.Model]
    before: Sequence[Call]
    rewriting: Sequence[Call]
    baseline: Baseline

    def resumed(self, without: Collection[str]) -> Context:
        """The state just after calibration, without running the model or reading the data again."""
        gc.collect()  # earlier graphs are cyclic, and the collector is paused
        fresh, old = Context(self.reload(), self.calibrated.settings), self.calibrated.model
        run_passes(fresh, self.before or [Call("normalize")])
        fresh.model.meta[SOURCES] = old.meta.get(SOURCES, ())
        remember_sizes(fresh.model, sizes_seen(old))
        journal_of(fresh.model, without).applied.clear()
        return replace(_copy(self.calibrated), model=fresh.model)

    def culprits(self) -> tuple[list[str], Measurement] | None:
        """The rewrites to leave out, and the fp32 model's error with them. None if not to blame."""
        applied, broken = self._measure(())
        if broken.passed:
            return None
        if LOOSE in applied and self._measure([LOOSE])[1].worst.used <= _FOR_REWRITES:
            return [LOOSE], broken  # the one that may change the meaning is tried first
        without: list[str] = []
        while applied:  # one that is left out may leave its nodes to another
            without += applied
            applied, plain = self._measure(without)
        if not without or not plain.passed:
            return None
        for name in list(without):
            others = [other for other in without if other != name]
            if others and self._measure(others)[1].worst.used <= _FOR_REWRITES:
                without = others
        return without, broken

    def _measure(self, without: Collection[str]) -> tuple[list[str], Measurement]:
        context = self.resumed(without)
        run_passes(context, self.rewriting)
        applied = _applied(context.model)
        context.progress(f"checking the rewrites in fp32: {', '.join(applied) or 'none'}")
        return applied, Measurement.of(self.baseline.errors(context.model), self.baseline)


def _applied(model: ir.Model) -> list[str]:
    """The rewrites that changed the fp32 graph, and may be left out."""
    names = dict.fromkeys(entry.rewrite for entry in journal_of(model).applied)
    stages = {name: REWRITES[name].stage for name in names if name in REWRITES}
    optional = [name for name, stage in stages.items() if stage.is_optional and stage is not CLEAN]
    return [name for name in names if name in optional or name == RESCALE]


def _copy(context: Context) -> Context:
    kept = ("warnings", "notes", "timings", "facts", "expired", "options", "refiners")
    return replace(context, **{name: copy.copy(getattr(context, name)) for name in kept})
