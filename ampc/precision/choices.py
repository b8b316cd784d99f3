"""The nodes that a user's op lists and globs pick out."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.edit import given_name
from ampc.graph.query import name_of, nodes, op_name, values
from ampc.precision.op_lists import OpLists, moved_ops
from ampc.precision.sites import Site, SiteGraph
from ampc.support.patterns import select

_SCOPES = "pkg.torch.onnx.name_scopes"


def labels(node: ir.Node) -> list[str]:
    """What a glob may match: the names and exporter scopes of a node and of those it came from."""
    found = []
    for member in marks.lineage(node):
        found.append(name_of(member))
        notes = member.metadata_props
        found += filter(None, re.findall(r"'([^']*)'", notes.get(_SCOPES, "")))
        found += [notes["namespace"]] if "namespace" in notes else []
    return found


def matching_nodes(model: ir.Model, patterns: Sequence[str], setting: str) -> set[ir.Node]:
    if not patterns:
        return set()
    labelled = {node: labels(node) for node in nodes(model.graph)}
    given = model.meta.get(marks.GIVEN_NODES, ())
    known = {label for found in (*labelled.values(), *map(labels, given)) for label in found}
    matched = select(patterns, known, setting, "node or scope")
    return {node for node, found in labelled.items() if not matched.isdisjoint(found)}


class Choices:
    """A node that replaces or differentiates another inherits what was chosen for that one."""

    def __init__(self, site_graph: SiteGraph, op_lists: OpLists) -> None:
        model = site_graph.model
        self._moves = moved_ops(op_lists)
        self._kept_nodes = matching_nodes(model, op_lists.fp32_nodes, "fp32_nodes")
        self._guarded = matching_nodes(model, op_lists.only, "only") if op_lists.only else None
        self._kept_tensors: set[str] = set()
        if op_lists.fp32_tensors:
            names = {name_of(value) for value in values(model.graph)}
            names.update(model.meta.get(marks.GIVEN_TENSORS, ()))
            self._kept_tensors = select(op_lists.fp32_tensors, names, "fp32_tensors", "tensor")

    def objection(self, site: Site) -> str | None:
        """Why the user wants this site in fp32."""
        node = site.node
        if node in self._kept_nodes:
            return "it matches fp32_nodes"
        if self._guarded is not None and node not in self._guarded:
            return "it is outside the region that `only` guards"
        if self._kept_tensors:
            touched = [*map(given_name, (*site.inputs, *site.writes)), *_former_results(node)]
            if name := next((name for name in touched if name in self._kept_tensors), None):
                return f"{name!r} matches fp32_tensors"
        for member in marks.lineage(node) if self._moves else ():
            if self._moves.get(op_name(member)) == "fp32":
                return f"{op_name(member)} was moved to the fp32 list"
        return None

    def moved_to(self, site: Site) -> str | None:
        return self._moves.get(site.op)

    def frees(self, site: Site) -> bool:
        """Whether it comes from an op that the user moved off the fp32 list."""
        origins = site.node.meta.get(marks.ORIGINS, ()) if self._moves else ()
        is_backward = marks.role(site.node) == marks.Role.BACKWARD
        return is_backward and any(op_name(origin) in self._moves for origin in origins[:1])


def _former_results(node: ir.Node) -> list[str]:
    return [given_name(v) for origin in node.meta.get(marks.ORIGINS, ()) for v in origin.outputs]
