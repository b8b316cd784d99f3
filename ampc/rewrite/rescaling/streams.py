"""Finding all that must change when a value is multiplied by a positive number."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import element_type, nodes, op_name
from ampc.graph.tensors import FLOAT, SMALL, is_constant
from ampc.rewrite.rescaling.laws import Law, law_of

_SCALAR = 4  # how far a lone number counts as being: it may belong to a pattern, such as a Gelu


@dataclass
class Stream:
    degrees: dict[ir.Value, float] = field(default_factory=dict)
    """Of the results that change."""
    needs: dict[tuple[ir.Node, int], float] = field(default_factory=dict)
    """The operands that their reader needs at another degree than they have."""
    norms: dict[ir.Node, float] = field(default_factory=dict)
    """The nodes in which the scale cancels, each with the degree that reaches it."""

    def degree(self, value: ir.Value | None) -> float:
        return self.degrees.get(value, 0) if value is not None else 0

    def conversions(self) -> list[tuple[ir.Value, float]]:
        """Each value and other degree that it is needed at: a scaled constant, or else a Mul."""
        read = ((node.inputs[position], need) for (node, position), need in self.needs.items())
        given = ((value, 0.0) for value in self.degrees if value.is_graph_output())
        return [(value, need) for value, need in dict.fromkeys([*read, *given]) if value]


def is_foldable(value: ir.Value | None) -> bool:
    """Whether it is a constant that can take a factor without being stored twice."""
    if value is None or value.const_value is None or not is_constant(value):
        return False
    if element_type(value) != FLOAT or value.const_value.size <= SMALL:
        return element_type(value) == FLOAT
    ways = {(op_name(node), position) for node, position in value.uses()}
    return len(ways) == 1 and not value.is_graph_output()


class StreamFinder:
    """For one state of a model. ``large`` are the values that overflow."""

    def __init__(self, model: ir.Model, large: Collection[ir.Value]) -> None:
        self._nodes = nodes(model.graph)
        self._positions = {node: index for index, node in enumerate(self._nodes)}
        self._law = functools.cache(law_of)
        self._distances: dict[ir.Value | None, int] = {}
        """From a weight that can give the value a degree of 1."""
        for node in self._nodes:
            law = self._law(node)
            if law.scaled and (lead := self._lead(node, law)) is not None:
                self._distances |= dict.fromkeys(law.scaled, lead[0] + 1)
        self.large = {value for value in large if value in self._distances}
        """Those of them that weights feed linearly."""

    def stream_through(self, seed: ir.Value) -> Stream | None:
        """The stream in which ``seed`` has a degree of 1. None if no weight feeds it linearly."""
        wanted: set[ir.Value] = set()
        stream, lacking = None, [seed] if seed in self._distances else []
        while lacking:
            self._want(lacking, wanted)
            stream = self._follow(wanted)
            lacking = [value for value in self._lacking(stream) if value not in wanted]
        return stream

    def _lead(self, node: ir.Node, law: Law) -> tuple[int, int] | None:
        """The distance to the nearest weight that can scale a node's results, and the operand."""
        found = []
        for position, power in (law.factors or law.terms).items():
            value = node.inputs[position]
            if value is not None and value.const_value is not None and is_foldable(value):
                size = value.const_value.size
                is_weight = law.factors or len(law.terms) == 1 or size > SMALL
                found += [(_SCALAR * (size == 1), position)] if is_weight else []
            elif power == 1 and value in self._distances and node.inputs.count(value) == 1:
                found.append((self._distances[value], position))
        return min(found, default=None)

    def _want(self, pending: list[ir.Value], wanted: set[ir.Value]) -> None:
        """Add these values, and all between them and their weights."""
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value in wanted or value not in self._distances:
                continue
            wanted.add(value)
            law = self._law(node)
            positions = [p for p in law.factors if node.inputs[p] in self.large]
            if law.factors and not positions and (lead := self._lead(node, law)):
                positions = [lead[1]]
            pending += filter(None, (node.inputs[p] for p in (*positions, *law.terms)))

    def _follow(self, wanted: set[ir.Value]) -> Stream:
        stream = Stream()
        seen = {node for value in wanted if (node := value.producer())}
        pending = sorted(self._positions[node] for node in seen)
        while pending:
            node = self._nodes[heapq.heappop(pending)]
            law = self._law(node)
            goes_on = op_name(node) in ops.LAYERS and not self.large.isdisjoint(law.scaled)
            is_wanted = goes_on or not wanted.isdisjoint(law.scaled)
            if degree := self._settle(stream, node, law, is_wanted):
                stream.degrees |= dict.fromkeys(law.scaled, degree)
                for reader in {r for value in law.scaled for r in value.consumers()} - seen:
                    seen.add(reader)
                    heapq.heappush(pending, self._positions[reader])
        return stream

    def _settle(self, stream: Stream, node: ir.Node, law: Law, is_wanted: bool) -> float:
        """Choose a node's degree, and record what that asks of its operands."""
        given = [stream.degree(value) for value in node.inputs]
        needs = {position: given[position] for position in law.factors}
        if law.factors:
            degree = sum(power * given[position] for position, power in law.factors.items())
            if not degree and any(needs.values()):  # a norm that is written out
                stream.norms[node] = max(given)
            elif (giver := self._giver(node, law, is_wanted)) is not None:
                needs[giver] += (is_wanted - degree) / law.factors[giver]
                degree = is_wanted
        else:
            degrees = (given[position] / power for position, power in law.terms.items())
            degree = 1 if is_wanted else next(filter(None, degrees), 0)
        needs |= {position: power * degree for position, power in law.terms.items()}
        for position, own in enumerate(given):
            if needs.get(position, 0) != own:
                stream.needs[node, position] = needs.get(position, 0)
        if law.is_norm and degree:
            stream.norms[node] = degree
        return degree

    def _giver(self, node: ir.Node, law: Law, is_wanted: bool) -> int | None:
        """The factor that brings a product to a degree of 1 if wanted, or that ends the stream."""
        stored = [position for position in law.factors if is_foldable(node.inputs[position])]
        if is_wanted:
            lead = self._lead(node, law)
            return stored[0] if stored else lead[1] if lead else None
        return stored[0] if stored and op_name(node) in ops.LAYERS else None

    def _lacking(self, stream: Stream) -> Iterator[ir.Value]:
        """Values whose own weights could spare the stream a Mul, or a second copy of a weight."""
        for value, need in stream.conversions():
            if need == 1 and value in self._distances and not stream.degree(value):
                yield value
            elif need == 1 and value.const_value is not None and value.const_value.size > SMALL:
                twins = value.consumers() if is_foldable(value) else ()
                yield from (v for node in twins for v in node.outputs if v in self._distances)
