"""A precision and a reason for every site."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ampc.precision.sites import Site, SiteGraph, find_sites

SUMMATION = "summation"
"""The cause for a site that computes in fp32, while its weights are stored in 16 bits."""


class Decision(NamedTuple):
    low: bool
    cause: str
    """One word, such as ``kernel``, ``user``, ``list``, ``placement`` or a safety rule's name."""
    detail: str


@dataclass(frozen=True)
class Classification:
    """What kernels, the user, the safety rules and the lists settle. None is left to placement."""

    site_graph: SiteGraph
    decisions: list[Decision | None]
    ties: list[list[Site]]
    """Sites that must end up with one type."""


@dataclass(frozen=True)
class Plan:
    site_graph: SiteGraph
    decisions: list[Decision]
    placement: str

    def is_low(self, site: Site) -> bool:
        return self.decisions[site.index].low

    def has_low_weights(self, site: Site) -> bool:
        return self.decisions[site.index].cause == SUMMATION

    def keeping(self, sites: Collection[Site], decision: Decision) -> Plan:
        """This plan with ``sites`` decided otherwise."""
        decisions = list(self.decisions)
        for site in sites:
            decisions[site.index] = decision
        return Plan(self.site_graph, decisions, self.placement)

    def for_copy(self, model: ir.Model) -> Plan:
        site_graph = self.site_graph
        copied = find_sites(model, site_graph.dtype, site_graph.target, site_graph.low_io)
        return Plan(copied, self.decisions, self.placement)


class Groups:
    """Sites merged into groups that are decided together: a union-find over their indices."""

    def __init__(self, count: int, ties: Iterable[list[Site]] = ()) -> None:
        self._parent = list(range(count))
        for sites in ties:
            for site in sites[1:]:
                self.merge(sites[0].index, site.index)

    def leader(self, index: int) -> int:
        """The group's first site."""
        parent = self._parent
        while parent[index] != index:
            parent[index] = index = parent[parent[index]]
        return index

    def merge(self, left: int, right: int) -> None:
        first, second = sorted((self.leader(left), self.leader(right)))
        self._parent[second] = first
