"""Where a plan's error comes from: the roundings that it makes, and what each adds.

Roundings are small and independent, so the squared error of a plan is the sum of their variances at
the outputs. Which terms are in that sum depends on which sites are 16-bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.control_flow import Read
from ampc.graph.query import attribute
from ampc.graph.tensors import SMALL, is_constant
from ampc.precision.plan import Plan
from ampc.precision.sites import Site


class Cause(NamedTuple):
    """The sites, by index, of which any one brings a rounding about. The first answers for it."""

    sites: tuple[int, ...]
    is_weight: bool = False
    """A site that computes in fp32 may still have this one stored in 16 bits."""
    is_certain: bool = False
    """The user wants the value in 16 bits, as an input or an output."""
    unless: int | None = None
    """A site that hands the numbers on unchanged. If it is 16-bit, they are rounded already."""

    def applies(self, plan: Plan) -> bool:
        if self.unless is not None and plan.decisions[self.unless].low:
            return False
        sites = map(plan.site_graph.sites.__getitem__, self.sites)
        return self.is_certain or any(
            plan.is_low(site) or (self.is_weight and plan.has_low_weights(site)) for site in sites
        )


@dataclass(frozen=True)
class Estimate:
    """For the plan that it was made for, and for any that returns more of its sites to fp32."""

    variances: list[tuple[Cause, float]]
    is_to_scale: bool = True
    """Under a user's metric it ranks the sites, but does not predict the metric's number."""

    def error(self, plan: Plan) -> float:
        return math.sqrt(sum(size for cause, size in self.variances if cause.applies(plan)))

    def shares(self, plan: Plan) -> dict[int, float]:
        """Of the plan's squared error, by the site's index."""
        total = self.error(plan) ** 2
        found: dict[int, float] = {}
        for cause, size in self.variances:
            if cause.sites and size and cause.applies(plan):
                found[cause.sites[0]] = found.get(cause.sites[0], 0.0) + size / total
        return found


class Rounded(NamedTuple):
    """A read that gets a rounded tensor, since a 16-bit site wrote it or it is cast for one."""

    read: Read
    computed: Cause
    """For the numbers that its writer computed."""
    handed_on: Cause
    """For those that its writer only took from an operand."""


def rounded_reads(plan: Plan) -> Iterator[Rounded]:
    site_graph = plan.site_graph
    for value, reads in site_graph.reads.items():
        if is_constant(value) or type(value.type) is not ir.TensorType:
            continue
        writer = site_graph.writer.get(value)
        for read, reader in reads:
            computed = handed_on = _cause(plan, [writer or site_graph.enters_low(value), reader])
            if writer is not None and plan.is_low(writer):
                handed_on = _cause(plan, [reader])._replace(unless=writer.index)
                computed = handed_on if only_moves(writer) else computed
            if computed.sites or computed.is_certain:
                yield Rounded(read, computed, handed_on)


def rounded_constants(plan: Plan) -> Iterator[tuple[ir.Value, Cause]]:
    for value, reads in plan.site_graph.reads.items():
        if is_constant(value) and value.const_value is not None:
            readers = [reader for _, reader in reads]
            if (cause := _cause(plan, readers, value.const_value.size > SMALL)).applies(plan):
                yield value, cause


def only_moves(site: Site) -> bool:
    """Its results hold numbers that it read, so rounding them is rounding those."""
    return site.op in ops.EXACT and attribute(site.node, "reduction", "none") == "none"


def _cause(plan: Plan, ends: list[Site | bool], is_weight: bool = False) -> Cause:
    sites = [end.index for end in ends if isinstance(end, Site)]
    rounding = [index for index in sites if Cause((index,), is_weight).applies(plan)]
    return Cause(tuple(dict.fromkeys(rounding)), is_weight, True in ends)
