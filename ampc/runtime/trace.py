"""Looking at every float tensor of a run, each reduced to a few numbers as it is produced."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import set_attribute
from ampc.graph.opset import obstacle, opset_of, raise_opset
from ampc.graph.query import attribute, element_type, name_of, op_name, subgraphs, values
from ampc.graph.shapes.seen import shape_outputs, witnesses
from ampc.graph.tensors import FLOAT, LOW, Array
from ampc.runtime.devices import Device
from ampc.runtime.runner import Feeds, Runner, runnable

_SAMPLE_SIZE = 2048
_NEVER_RAN = -math.inf

Label = tuple[str, bool]
"""A tensor's name, and whether the entry flags NaN rather than bounds the magnitude."""


@dataclass(frozen=True)
class Trace:
    outputs: dict[str, Any]
    peaks: dict[str, float]
    """The largest magnitude of each tensor that ran and was not empty, ignoring an infinite end."""
    non_finite: set[str]
    samples: dict[str, Array]
    """Evenly spaced elements of each tensor of the main graph, if asked for."""
    shapes: dict[str, tuple[int, ...]]
    """Of the tensors from which all dynamic sizes follow."""
    idle: frozenset[str] = frozenset()
    """The tensors that held no value: their nodes did not run, or they were empty."""
    nan: frozenset[str] = frozenset()


class Tracer:
    def __init__(
        self,
        model: ir.Model,
        device: Device,
        *,
        sampling: bool = False,
        only: Collection[str] | None = None,
    ) -> None:
        watched = {
            name_of(value)
            for value in values(model.graph)
            if isinstance(value.type, ir.TensorType)
            and element_type(value) in (FLOAT, *LOW)
            and (value.const_value is None or value.is_graph_input())
            and (only is None or value.name in only)
        }
        copy = runnable(model, device)
        if opset_of(copy) < 11 and not obstacle(copy, 11):
            raise_opset(copy, 11)
        self._outputs = [name_of(value) for value in copy.graph.outputs]
        self._samples: dict[str, str] = {}
        self._sampling = sampling and opset_of(copy) >= 11
        self._shapes = shape_outputs(copy, witnesses(model) if only is None else ())
        vector, self._labels = self._instrument(copy, copy.graph, watched)
        self._vector = vector and vector.builder.output(vector).name
        self._runner = Runner(copy, device, prepared=True, as_written=True)

    def run(self, feeds: Feeds, time_limit: float | None = None) -> Trace:
        results = self._runner.run(feeds, time_limit)
        peaks: dict[str, float] = {}
        non_finite, nan = set(), set()
        entries = results[self._vector].tolist() if self._vector else []
        for (name, flags_nan), entry in zip(self._labels, entries, strict=True):
            if entry > 0 if flags_nan else entry == math.inf or math.isnan(entry):
                non_finite.add(name)
                if flags_nan:
                    nan.add(name)
            elif not flags_nan and entry != _NEVER_RAN:
                peaks[name] = max(peaks.get(name, 0.0), abs(entry))
        samples = {name: results[output] for name, output in self._samples.items()}
        shapes = {name: tuple(results[output].tolist()) for name, output in self._shapes.items()}
        outputs = {name: results[name] for name in self._outputs}
        idle = frozenset(name for name, _ in self._labels).difference(peaks, non_finite)
        return Trace(outputs, peaks, non_finite, samples, shapes, idle, frozenset(nan))

    def _instrument(
        self, model: ir.Model, graph: ir.Graph, watched: Collection[str]
    ) -> tuple[Tensor | None, list[Label]]:
        """One vector for the graph, whose entries all combine by taking the maximum."""
        b = Builder(model, graph, prefix="trace")
        names: list[str] = []
        ends: list[tuple[Tensor, Tensor, Tensor]] = []
        nested: list[Tensor] = []
        nested_labels: list[Label] = []
        order = list(graph)
        for node, following in zip([None, *order], [*order, None], strict=True):
            b.before = following
            for value in list(graph.inputs) if node is None else node.outputs:
                if value.name in watched:
                    flat = b.Reshape(value, [-1]).cast(FLOAT)
                    names.append(name_of(value))
                    # ReduceMax drops NaN; ReduceSum keeps it.
                    ends.append((b.ReduceMax(flat), b.ReduceMin(flat), b.ReduceSum(flat)))
                    if self._sampling and graph is model.graph:
                        self._samples[names[-1]] = b.output(_sample(b, flat)).name
            if node is not None and op_name(node) in ("If", "Loop", "Scan"):
                vector, labels = self._surface(b, node, watched)
                nested += [vector] if vector else []
                nested_labels += labels
        parts = []
        if ends:
            highs, lows, sums = (b.Concat(*column, axis=0) for column in zip(*ends, strict=True))
            parts = [highs, -lows, (~b.Equal(sums, sums)).cast(FLOAT)]
        labels = [(name, flag) for flag in (False, False, True) for name in names] + nested_labels
        return b.Concat(*parts, *nested, axis=0) if labels else None, labels

    def _surface(
        self, b: Builder, node: ir.Node, watched: Collection[str]
    ) -> tuple[Tensor | None, list[Label]]:
        """Bring the vectors of a node's subgraphs out through one more output."""
        bodies = subgraphs(node)
        found = [self._instrument(b.model, body, watched) for body in bodies]
        labels = [label for _, some in found for label in some]
        if not labels:
            return None, []
        for body, (own, _) in zip(bodies, found, strict=True):
            inner = Builder(b.model, body, prefix="trace")
            parts = [own if v is own else _unset(b, len(some)) for v, some in found if v]
            inner.output(inner.Concat(*parts, axis=0))
        node.resize_outputs(len(bodies[0].outputs) - (node.op_type == "Loop"))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                set_attribute(node, name, [*attribute(node, name), 0])
        surfaced = node.outputs[-1]
        surfaced.name, surfaced.type = f"{bodies[0].outputs[-1].name}/all", ir.TensorType(FLOAT)
        rows = b.Reshape(surfaced, [-1, len(labels)])
        by_attribute = opset_of(b.model) < 18
        largest = b.ReduceMax(rows, axes=[0]) if by_attribute else b.ReduceMax(rows, [0])
        return b.Reshape(largest, [len(labels)]), labels


def _unset(b: Builder, length: int) -> Tensor:
    return b.constant(np.full(length, _NEVER_RAN, np.float32))


def _sample(b: Builder, flat: Tensor) -> Tensor:
    # An odd stride does not fall in step with sizes that are powers of two.
    stride = b.Shape(flat) / (2 * _SAMPLE_SIZE) * 2 + 1
    return b.Slice(flat, [0], [2**62], [0], stride)


def first_overflow(model: ir.Model, feeds: Feeds, device: Device) -> ir.Node | None:
    """The first node to give infinity or NaN on these inputs."""
    return first_non_finite(model, Tracer(model, device).run(feeds).non_finite)


def first_non_finite(model: ir.Model, names: Collection[str]) -> ir.Node | None:
    """The first node with a result among ``names``, apart from infinite masks and padding."""
    by_design: set[ir.Value | None] = set()

    def search(graph: ir.Graph) -> ir.Node | None:
        for node in graph:
            for nested in subgraphs(node):
                if found := search(nested):
                    return found
            affected = [value for value in node.outputs if value.name in names]
            if affected and not _passes_on_infinity(node, by_design):
                return node
            by_design.update(affected)
        return None

    return search(model.graph)


def _passes_on_infinity(node: ir.Node, by_design: set[ir.Value | None]) -> bool:
    if op_name(node) not in ops.EXACT | {"Add", "Cast"}:
        return False
    return op_name(node) == "ConstantOfShape" or any(
        value in by_design or _is_infinite_constant(value) for value in node.inputs
    )


def _is_infinite_constant(value: ir.Value | None) -> bool:
    tensor = None if value is None or value.is_graph_input() else value.const_value
    if tensor is None or tensor.dtype not in (FLOAT, *LOW):
        return False
    return bool(np.isinf(tensor.numpy()).any())
