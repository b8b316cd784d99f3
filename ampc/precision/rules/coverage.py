"""What calibration's own inputs did not show: nodes that never ran, and unusual inputs."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import name_of
from ampc.graph.shapes.seen import sizes_seen
from ampc.precision.costs import work
from ampc.precision.ranges import Extremes
from ampc.precision.rules.base import Findings, RuleContext, rule
from ampc.precision.sites import Site

_CHEAP = 0.02  # of all products' work, for inputs that may never come
_LEAST_MARGIN = 1.25
_MARGIN_FOR_A_ROW = 2  # a row will come, but its context may make it larger


@rule("unrun")
def never_ran(context: RuleContext) -> Findings:
    idle = context.ranges.idle if context.ranges else ()

    def is_idle(site: Site) -> bool:
        return bool(site.writes) and all(value.name in idle for value in site.writes)

    sites = context.site_graph.sites if idle else ()
    computed = [site for site in sites if site.op not in ops.NO_ARITHMETIC and is_idle(site)]
    results = [value for site in computed for value in site.writes]
    for site in (*computed, *context.downstream(results, lambda _: True, is_idle)):
        yield site, "it never ran on a value" if is_idle(site) else "what it reads never ran"


@rule("extreme")
def unusual_inputs(context: RuleContext) -> Findings:
    """Any row of a table is a valid input. Another magnitude is a guess, worth only a low price."""
    if (ranges := context.ranges) is None or not (ranges.rows or ranges.magnitudes):
        return
    protection = _Protection(context)
    if ranges.rows:
        margin = min(ranges.headroom, _MARGIN_FOR_A_ROW)
        yield from protection.keep(ranges.rows, margin, "on some row of an embedding table")
    budget = _CHEAP * sum(protection.work.values())
    for probe in ranges.magnitudes:
        for margin in (ranges.headroom, min(ranges.headroom, _LEAST_MARGIN)):
            if (price := protection.price(probe.runs[0], margin)) <= budget:
                budget -= price
                when = f"with {probe.inputs[0]!r} {probe.description}"
                yield from protection.keep(probe.runs[0], margin, when)
                break


class _Protection:
    def __init__(self, context: RuleContext) -> None:
        self._site_graph = site_graph = context.site_graph
        self._kept = set(context.kept)
        self._values = {
            name_of(value): value for value in (*site_graph.readers, *site_graph.writer)
        }
        sizes = sizes_seen(site_graph.model)
        self.work = {site: work(site.node, sizes) for site in site_graph.with_op(*ops.HEAVY)}

    def price(self, run: Extremes, margin: float) -> float:
        sites = {site for value in self._at_risk(run, margin) for site in self._around(value)}
        return sum(self.work.get(site, 0) for site in sites - self._kept if not site.obstacle)

    def keep(self, run: Extremes, margin: float, when: str) -> Findings:
        for value in self._at_risk(run, margin):
            self._kept.update(self._around(value))
            yield value, f"{value.name!r} peaks at {run.peaks[name_of(value)]:.3g} {when}"

    def _at_risk(self, run: Extremes, margin: float) -> list[ir.Value]:
        names = run.at_risk(self._site_graph.dtype, margin)
        return [self._values[name] for name in names if name in self._values]

    def _around(self, value: ir.Value) -> list[Site]:
        ends = (self._site_graph.writer.get(value), *self._site_graph.readers.get(value, ()))
        return [site for site in ends if site is not None]
