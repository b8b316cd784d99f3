"""Which forward nodes to run again.

The forward pass is divided into segments at its narrowest places, and the backward pass repeats one
segment at a time. Within those bounds a minimum cut weighs the bytes that are kept against the
traffic of computing them again. Several lengths of segment and prices of a byte are tried.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.memory import byte_count
from ampc.graph.min_cut import Network
from ampc.graph.query import op_name, operands, reads, results
from ampc.graph.shapes.seen import Sizes
from ampc.precision.costs import node_traffic
from ampc.training.recompute.joint import Joint

_LONG_AXIS = 256
"""Stands for each open size: recomputation is for batches whose tensors outweigh the weights."""
_PRICES = (4, 16, 256)
"""The bytes of traffic that it may be worth to keep one byte less."""
_NEARLY_LEAST = 1.15


@dataclass(frozen=True)
class Choice:
    repeated: dict[ir.Node, int]
    """Each node to run again, and its segment."""
    copied: frozenset[ir.Value]
    """Those of their results that are not kept all the same."""
    peak: int
    """Roughly the most bytes of activations that the backward pass holds."""
    traffic: float


def choose(joint: Joint) -> Choice:
    """The least traffic among the choices that save memory, and whose peak is nearly the least."""
    chooser = _Chooser(joint)
    keeping_all, choices = chooser.judged({}, (0,) * len(joint.forward)), list[Choice]()
    for segments in chooser.divisions():
        choices += [chooser.judged(chooser.cut(segments, price), segments) for price in _PRICES]
    choices = [choice for choice in choices if choice.peak < keeping_all.peak] or [keeping_all]
    least = min(choice.peak for choice in choices)
    close = (choice for choice in choices if choice.peak <= least * _NEARLY_LEAST)
    return min(close, key=lambda choice: choice.traffic)


class _Chooser:
    """Forward nodes go by their positions. ``segments`` gives each position's segment."""

    def __init__(self, joint: Joint) -> None:
        self.joint, sizes = joint, Sizes(stand_in=_LONG_AXIS)
        self.position = {node: index for index, node in enumerate(joint.forward)}
        self.bytes = {value: byte_count(value, sizes) for value in joint.activations}
        self.writer = {v: i for i, node in enumerate(joint.forward) for v in results(node)}
        self.readers: dict[ir.Value, list[int]] = {value: [] for value in self.bytes}
        for index, node in enumerate(joint.forward):
            for value in filter(self.bytes.__contains__, reads(node)):
                self.readers[value].append(index)
        self.traffic = {
            index: node_traffic(node, sizes)
            for index, node in enumerate(joint.forward)
            if joint.can_repeat(node)
        }
        """Of each node that can be repeated."""

    def divisions(self) -> Iterator[tuple[int, ...]]:
        """Ways to divide the forward pass, into ever shorter segments."""
        count = len(self.joint.forward)
        saved, change = [0] * count, [0] * (count + 1)
        for value in {self._stored(v) for v in self.bytes if v in self.joint.read_backward}:
            saved[self.writer[value]] += self.bytes[value]
        for value, size in self.bytes.items():
            change[self.writer[value] + 1] += size
            change[max(self.readers[value], default=self.writer[value]) + 1] -= size
        crossing = list(itertools.accumulate(change))
        # Beyond about the square root, more segments keep more at their ends than they save.
        most, parts, seen = 4 * math.sqrt(sum(map(bool, saved))), 1.5, set()
        while parts <= most:
            segments = _narrowest_division(saved, crossing, sum(saved) / parts)
            if segments not in seen:
                seen.add(segments)
                yield segments
            parts *= 1.4

    def cut(self, segments: tuple[int, ...], price: int) -> dict[ir.Node, int]:
        """The source's side is repeated. The last segment is not: it is needed at once."""
        network = Network()
        free = {i: network.vertex(i) for i in self.traffic if segments[i] < segments[-1]}
        for index, vertex in free.items():
            network.charge_if_any_on_source_side([vertex], int(self.traffic[index]))
        for value, size in self.bytes.items():
            if value in self.joint.pinned:
                continue
            readers = [free[index] for index in self.readers[value] if index in free]
            writer = None if self._crosses(value, segments) else free.get(self.writer[value])
            # It is kept if something late reads it, and its writer is not repeated.
            if value in self.joint.read_backward:
                if writer is not None:
                    network.charge_if_any_on_sink_side([writer], price * size)
            elif readers and writer is None:
                network.charge_if_any_on_source_side(readers, price * size)
            elif readers and writer is not None:  # these two less a constant
                network.charge_if_any_on_source_side([writer, *readers], price * size)
                network.charge_if_any_on_sink_side([writer], price * size)
        chosen = network.source_side()
        repeated: dict[ir.Node, int] = {}
        for index, vertex in free.items():
            node = self.joint.forward[index]
            if vertex not in chosen or all(self._crosses(v, segments) for v in results(node)):
                continue
            source = operands(node)[0]
            is_copy = source.producer() in repeated and not self._crosses(source, segments)
            if is_copy or not _is_view(node):  # a view of what is kept costs nothing to keep
                repeated[node] = segments[index]
        return repeated

    def judged(self, repeated: dict[ir.Node, int], segments: tuple[int, ...]) -> Choice:
        joint, kept, again = self.joint, Counter[int](), Counter[int]()
        needed = joint.read_backward | joint.pinned | {v for node in repeated for v in reads(node)}
        made = (value for node in repeated for value in results(node) if value not in joint.pinned)
        copied = frozenset(value for value in made if not self._crosses(value, segments))
        for value in {self._stored(value) for value in self.bytes if value in needed}:
            segment = segments[self.writer[value]]
            if value not in copied:
                kept[segment] += self.bytes[value]
            elif value in joint.read_backward or any(map(_is_view, value.consumers())):
                again[segment] += self.bytes[value]
        order = range(max(segments, default=0) + 1)
        so_far = itertools.accumulate(kept[segment] for segment in order)
        held = max(size + again[segment] for segment, size in enumerate(so_far))
        gradients = 2 * max(self.bytes.values(), default=0)  # a node's operand and its result
        traffic = sum(self.traffic[self.position[node]] for node in repeated)
        return Choice(repeated, copied, held + gradients, traffic)

    def _crosses(self, value: ir.Value, segments: tuple[int, ...]) -> bool:
        last = max(self.readers.get(value, ()), default=self.writer[value])
        return segments[last] != segments[self.writer[value]]

    def _stored(self, value: ir.Value) -> ir.Value:
        """The activation whose memory ``value`` is a view of."""
        while (node := value.producer()) and _is_view(node) and node.inputs[0] in self.bytes:
            value = node.inputs[0]
        return value


def _is_view(node: ir.Node) -> bool:
    return op_name(node) in ops.VIEWS


def _narrowest_division(saved: list[int], crossing: list[int], budget: float) -> tuple[int, ...]:
    """Segments that each save at most ``budget``, or one node's share, with the least crossing.

    ``crossing[i]`` is what passes from the nodes ahead of position ``i`` to the others.
    """
    before = list(itertools.accumulate(saved, initial=0))
    budget = max(budget, *saved)
    least, start_of, starts = [0], [0], deque([0])
    for end in range(1, len(before)):
        while before[end] - before[starts[0]] > budget:
            starts.popleft()
        start_of.append(starts[0])
        least.append(least[starts[0]] + crossing[end])
        while starts and least[starts[-1]] >= least[end]:
            starts.pop()
        starts.append(end)
    bounds, end = [0] * len(saved), start_of[-1]
    while end:
        bounds[end], end = 1, start_of[end]
    return tuple(itertools.accumulate(bounds))
