"""Finds matches, and puts replacements in their place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.edit import remove_node
from ampc.graph.opset import opset_of
from ampc.graph.query import name_of, nodes, op_name, operands
from ampc.rewrite.journal import Entry, Journal
from ampc.rewrite.match import Match, Scope, matches, objection
from ampc.rewrite.pattern import kind_of
from ampc.rewrite.rule import Rewrite
from ampc.rewrite.splice import misfit, splice

Position = tuple[int, ...]


class Driver:
    """Applies some rewrites to one model."""

    def __init__(
        self,
        model: ir.Model,
        rewrites: Iterable[Rewrite],
        journal: Journal | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.scope = Scope(model, warn)
        self._journal = journal
        self._rewrites = [r for r in rewrites if journal is None or r.name not in journal.without]
        self._present: set[str] | None = None
        self._index: dict[str | tuple[str, ...], list[Rewrite]] = {}
        self.count = 0
        """The replacements so far."""
        self._positions: dict[ir.Node, Position] = {}
        self._counter = itertools.count()

    def survey(self) -> list[ir.Node]:
        """The model's nodes. From now on, rewrites that need an op that it lacks cost nothing."""
        members = nodes(self.scope.model.graph)
        self._present = set(map(op_name, members))
        self._index.clear()
        return members

    def sweep(self, wanted: Callable[[ir.Node], object] | None = None) -> int:
        """Try each node that is ``wanted``. Returns the number of replacements.

        What one rewrite builds is offered to the others, so that they can work in steps.
        """
        before = self.count
        for start in self._roots():
            pending: list[tuple[ir.Node, tuple[Rewrite, ...]]] = [(start, ())]
            while pending:
                node, makers = pending.pop()
                if node.graph is None or not (wanted is None or wanted(node)):
                    continue
                if m := self.apply(node, makers):
                    built = m.built if m.rewrite.stage.fuses else reversed(m.built)
                    pending += [(new, (*makers, m.rewrite)) for new in built]
        return self.count - before

    def find(self) -> Iterator[Match]:
        """The matches that a sweep would replace, at an opset that is new enough."""
        taken: set[ir.Node] = set()
        for node in self._roots():
            rewrites = () if node in taken else self._candidates(node)
            for m in (m for rewrite in rewrites for m in matches(self.scope, rewrite, node)):
                if taken.isdisjoint(m.nodes) and objection(m) is None:
                    taken.update(m.nodes)
                    yield m
                    break

    def apply(self, node: ir.Node, skipped: Sequence[Rewrite] = ()) -> Match | None:
        """Replace the first match that has this root and is not refused."""
        for rewrite in self._candidates(node):
            for m in matches(self.scope, rewrite, node) if rewrite not in skipped else ():
                if why := objection(m) or self._obstacle(m):
                    if self._journal is not None:
                        self._journal.refuse(rewrite.name, map(name_of, m.nodes), why)
                elif self._replace(m):
                    return m
        return None

    def _roots(self) -> list[ir.Node]:
        members = self.survey()
        rooted = {op for op in self._present or () if self._rooted_at(op)}
        roots = [node for node in members if op_name(node) in rooted] if rooted else []
        stage = self._rewrites[0].stage if roots else None
        return roots[::-1] if stage and stage.fuses and not stage.starts_first else roots

    def _candidates(self, node: ir.Node) -> list[Rewrite]:
        """The rewrites that the node's op and its operands' producers do not rule out."""
        if not node.outputs or not (rooted := self._rooted_at(op := op_name(node))):
            return []
        key = (op, *map(kind_of, node.inputs))
        if key not in self._index:
            kinds = set(key[1:])
            is_hidden = not kinds.isdisjoint(("Cast", "Identity"))
            self._index[key] = [
                rewrite
                for rewrite in rooted
                if (wanted := rewrite.outputs[0].neighbors()) is None
                or not kinds.isdisjoint(wanted)
                or (is_hidden and rewrite.stage.fuses)
            ]
        return self._index[key]

    def _rooted_at(self, op: str) -> list[Rewrite]:
        if op not in self._index:
            self._index[op] = [
                rewrite
                for rewrite in self._rewrites
                if ((roots := rewrite.outputs[0].roots()) is None or op in roots)
                and (self._present is None or rewrite.outputs[0].is_possible(self._present))
            ]
        return self._index[op]

    def _obstacle(self, m: Match) -> str | None:
        opset = opset_of(self.scope.model)
        if m.rewrite.opset > opset:
            return f"it needs opset {m.rewrite.opset}, and the model stays at {opset}"
        return self._place(m) if len(m.rewrite.outputs) > 1 else None

    def _place(self, m: Match) -> str | None:
        """Anchor several outputs ahead of all their readers, if all operands are ready by then."""
        if not self._positions:
            self._positions = {n: (i,) for i, n in enumerate(nodes(self.scope.model.graph))}
        position, inside = self._positions.__getitem__, set(m.nodes)
        deadlines = [max(m.nodes, key=position)]
        for value in m.outputs:
            for reader in value.consumers():
                if reader not in inside:
                    is_nested = reader.graph is not m.root.graph
                    deadlines.append((value.producer() or reader) if is_nested else reader)
        m.anchor = min(deadlines, key=position)
        for value in (value for node in m.nodes for value in operands(node)):
            source = value.producer()
            if source and source not in inside and position(source) >= position(m.anchor):
                return f"a result is needed before {name_of(value)!r} is computed"
        return None

    def _replace(self, m: Match) -> bool:
        given = m.rewrite.replace(m)
        new = [given] if isinstance(given, Tensor) else given
        if new is None or misfit(m, new):
            for node in reversed(m.built):
                remove_node(node)
            return False
        if self._journal is not None:
            self._journal.applied.append(Entry(m.rewrite.name, tuple(map(name_of, m.nodes))))
        splice(m, new)
        self.count += 1
        if self._positions:
            *outer, last = self._positions[m.anchor]
            self._positions |= {n: (*outer, last - 1, next(self._counter)) for n in m.built}
        if self._present is not None and not self._present.issuperset(map(op_name, m.built)):
            self._present.update(map(op_name, m.built))
            self._index.clear()
        return True
