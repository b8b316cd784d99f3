"""Deciding the sites that classification leaves open."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ampc.graph.tensors import is_constant
from ampc.precision.costs import cost_terms
from ampc.precision.cut import cheapest, fixed
from ampc.precision.fusions import fused_groups
from ampc.precision.plan import Classification, Decision, Groups, Plan
from ampc.precision.sites import Site, SiteGraph

_DETAILS = {
    "optimal": ("16 bits cost least here", "lowering it would cost more in casts than it saves"),
    "follow": ("it follows a 16-bit producer", "a producer is fp32, or none is 16-bit"),
    "promote": ("all its inputs are 16-bit", "an input is fp32"),
}


def place(found: Classification, placement: str, level: str) -> Plan:
    site_graph = found.site_graph
    groups = Groups(len(site_graph.sites), found.ties)
    settled = {i: decision.low for i, decision in enumerate(found.decisions) if decision}
    if len(settled) < len(site_graph.sites):
        _tie_fusions(site_graph, groups, settled, everything=placement == "optimal")
        if placement == "optimal":
            leaders = map(groups.leader, range(len(site_graph.sites)))
            ends = [fixed(settled[i]) if i in settled else i for i in leaders]
            settled |= cheapest(cost_terms(site_graph, level, ends))
        else:
            _propagate(site_graph, groups, settled, placement, level)
    lowered, kept = (
        Decision(low, "placement", _DETAILS[placement][not low]) for low in (True, False)
    )
    decisions = [
        decision or (lowered if settled.get(groups.leader(index)) else kept)
        for index, decision in enumerate(found.decisions)
    ]
    return Plan(site_graph, decisions, placement)


def _tie_fusions(
    site_graph: SiteGraph, groups: Groups, settled: dict[int, bool], everything: bool
) -> None:
    """Join each pattern that the provider fuses, unless its members are already at odds."""
    for sites in fused_groups(site_graph, pairs=everything):
        leaders = {groups.leader(site.index) for site in sites}
        kinds = {settled[leader] for leader in leaders if leader in settled}
        if len(kinds) <= 1:
            for leader in leaders:
                groups.merge(min(leaders), leader)
            settled.update((min(leaders), kind) for kind in kinds)


def _propagate(
    site_graph: SiteGraph, groups: Groups, settled: dict[int, bool], placement: str, level: str
) -> None:
    def votes(site: Site) -> Iterator[bool]:
        for value in (read.value() for read in site.reads):
            if (writer := site_graph.writer.get(value)) is not None:
                if (leader := groups.leader(writer.index)) in settled:  # not yet, around a loop
                    yield settled[leader]
            elif _is_weight(site_graph, value):
                if level == "O2" or placement == "promote":
                    yield level == "O2"
            elif site_graph.enters_low(value):
                yield True
            elif not is_constant(value) and (placement == "promote" or value.producer()):
                yield False

    for site in site_graph.sites:
        if (leader := groups.leader(site.index)) not in settled:
            cast = list(votes(site))
            settled[leader] = bool(cast) and all(cast)


def _is_weight(site_graph: SiteGraph, value: ir.Value) -> bool:
    """A constant of one number is no weight: it takes the type of what it is combined with."""
    tensor = value.const_value
    return site_graph.is_parameter(value) or (
        is_constant(value) and bool(tensor and tensor.size > 1)
    )
