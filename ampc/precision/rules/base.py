"""What a rule is given, and the walks that several rules share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import nodes, operand, operands
from ampc.graph.shapes.reductions import terms
from ampc.graph.tensors import largest, scalar_constant
from ampc.precision.mask_fills import adds_its_fill
from ampc.precision.ranges import Ranges
from ampc.precision.sites import Site, SiteGraph

Findings = Iterable[tuple[Site | ir.Node | ir.Value, str]]
"""What to keep in fp32, and why. A value keeps its producer and all its readers."""

SiteTest = Callable[[Site], bool]


@dataclass(frozen=True)
class RuleContext:
    site_graph: SiteGraph
    ranges: Ranges | None
    kept: Collection[Site] = ()
    """What the rules before this one keep."""

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        return nodes(self.site_graph.model.graph)

    @functools.cached_property
    def limit(self) -> float:
        return largest(self.site_graph.dtype)

    @property
    def has_narrow_range(self) -> bool:
        return self.site_graph.dtype == ir.DataType.FLOAT16

    def peak(self, value: ir.Value) -> float | None:
        return self.ranges.peaks.get(value.name or "") if self.ranges else None

    def peak_on_data(self, value: ir.Value) -> float | None:
        """None where only synthetic inputs reached it."""
        ranges = self.ranges
        is_real = ranges and not ranges.synthetic and value.name not in ranges.made_up
        return self.peak(value) if is_real else None

    def forward(self, *names: str) -> Iterator[Site]:
        """Sites of these ops outside the backward pass, where the loss scaler guards the range.

        The sum that fills a mask is left out too: no 16-bit node ever reads it.
        """
        return (site for site in self.site_graph.with_op(*names) if site not in self._exempt)

    @functools.cached_property
    def _exempt(self) -> set[Site]:
        sites = self.site_graph.sites
        sums = {
            operands(s.node)[2].producer()
            for s in self.site_graph.with_op("Where")
            if adds_its_fill(s.node)
        }
        return {s for s in sites if marks.role(s.node) is marks.Role.BACKWARD or s.node in sums}

    def upstream(self, values: Iterable[ir.Value], enter: SiteTest) -> list[Site]:
        """The sites that ``values`` are computed by, as far back as ``enter`` allows."""
        found: dict[Site, None] = {}
        pending = list(values)
        while pending:
            site = self.site_graph.writer.get(pending.pop())
            if site is not None and site not in found and enter(site):
                found[site] = None
                pending += site.inputs
        return list(found)

    def downstream(
        self, values: Iterable[ir.Value], enter: SiteTest, leave: SiteTest
    ) -> list[Site]:
        """The sites that ``values`` flow into. The walk goes on only from those it may leave."""
        found: dict[Site, None] = {}
        pending = list(values)
        while pending:
            for site in self.site_graph.readers.get(pending.pop(), ()):
                if site not in found and enter(site):
                    found[site] = None
                    pending += site.writes if leave(site) else ()
        return list(found)


Rule = Callable[[RuleContext], Findings]

RULES: dict[str, Rule] = {}
"""Where two rules keep a site, the earlier one gives the reason."""


def rule(name: str) -> Callable[[Rule], Rule]:
    def add(body: Rule) -> Rule:
        RULES[name] = body
        return body

    return add


def is_light(site: Site) -> bool:
    """Whether keeping it in fp32 is cheap: it is not a matrix product or a convolution."""
    return site.op not in ops.HEAVY


def is_square(site: Site) -> bool:
    if site.op == "Pow":
        return scalar_constant(operand(site.node, 1)) == 2
    return site.op == "Mul" and site.node.inputs[0] is site.node.inputs[1]


def is_outer_product(site: Site) -> bool:
    """A matrix product that adds nothing up, and so is as cheap as an elementwise one."""
    return site.op in ("MatMul", "Gemm", "Einsum") and terms(site.node) == 1


def scalar_operands(site: Site) -> list[float]:
    return [n for n in map(scalar_constant, operands(site.node)) if n is not None]


def because(sites: Iterable[Site], why: str) -> Findings:
    return ((site, why) for site in sites)
