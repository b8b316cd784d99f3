"""The sites that the target's runtime turns into one kernel, unless a Cast lands among them."""

from __future__ import annotations

from collections.abc import Iterator

from ampc.precision.sites import Site, SiteGraph
from ampc.rewrite.driver import Driver
from ampc.rewrite.fusions.gelu import gelu


def fused_groups(site_graph: SiteGraph, pairs: bool) -> Iterator[list[Site]]:
    """Written-out Gelus, which are one op in all but name, and with ``pairs`` the others."""
    for match in Driver(site_graph.model, [gelu]).find():
        yield [site for node in match.nodes for site in site_graph.of_node.get(node, ())]
    for fusion in site_graph.target.fusions if pairs else ():
        for first in site_graph.with_op(*fusion.first):
            readers = site_graph.readers.get(first.writes[0], []) if first.writes else []
            is_pair = len(readers) == 1 and readers[0].op in fusion.second
            if is_pair and fusion.holds(first.node, readers[0].node):
                yield [first, readers[0]]
