"""Gives every value a type and, where the graph proves one, a shape.

The facts are the inputs' ranks and numeric sizes, which the runtime enforces, and the constants.
No other declared shape is used. A declared type is, where an op has no schema to give one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import onnx_ir as ir

from ampc.graph.control_flow import Tie, ties
from ampc.graph.query import attribute, element_type, name_of, op_name, operand, subgraphs, values
from ampc.graph.schemas import signature_of
from ampc.graph.shapes.declared import set_aside
from ampc.graph.shapes.dims import Dim, Dims, common, dims_of, run_time_size
from ampc.graph.shapes.equalities import (
    Equalities,
    demanded_by,
    demanded_by_reshape,
    smaller_operand,
)
from ampc.graph.shapes.folding import result_contents
from ampc.graph.shapes.node_inference import Inferred, infer_outputs
from ampc.graph.shapes.rules import MISJUDGED, result_dims
from ampc.graph.shapes.sequences import ITEMS, result_items
from ampc.graph.shapes.size import Size, Unknown, maximum
from ampc.graph.shapes.symbolic import CONTENTS, TRACKED, contents
from ampc.graph.shapes.windows import margins
from ampc.graph.verify import InvalidGraph

CLAIMED_RANK = "ampc.claimed_rank"
"""In the ``meta`` of a value whose rank is declared, but could not be proved."""

_DEEPEST_GUESS = 4  # each guessed Loop may infer its body again, so nesting multiplies the work
_MOST_ROUNDS = 12  # of the whole graph; what is still open then is only less exact


def infer_model(model: ir.Model) -> None:
    """Infer a sorted model afresh."""
    declared_types = [(value, value.type) for value in model.graph.outputs]
    for value in model.graph.inputs:
        if value.type is None and value.const_value is None:
            raise InvalidGraph(f"the input {value.name!r} has no type")
    set_aside(model)
    Inference(model.opset_imports).main_graph(model.graph)
    for value, kind in declared_types:
        if kind is not None and element_type(value) not in (None, _element(kind)):
            raise InvalidGraph(f"the output {value.name!r} is declared {kind} but is {value.type}")
        value.type = kind or value.type


def _element(kind: Any) -> ir.DataType | None:
    return None if type(kind) is ir.OpaqueType else cast(ir.DataType, kind.dtype)


def _sharpened(dims: Dims | None, known: Dims | None) -> Dims | None:
    if dims is None or known is None or len(dims) != len(known):
        return known if dims is None else dims
    return tuple(b if a is None else a for a, b in zip(dims, known, strict=True))


def _unknowns(graph: ir.Graph) -> set[Unknown]:
    """Those in the graph's shapes, and in the entries of its integer tensors."""
    lists = {
        dims for v in values(graph) for dims in (dims_of(v), v.meta.data.get(CONTENTS)) if dims
    }
    sizes = {dim for dims in lists for dim in dims if type(dim) is Size}
    return {unknown for dim in sizes for unknown in dim.unknowns()}


class Inference:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self._shapes: dict[Dims, ir.Shape] = {}
        self._equal = Equalities()
        self._depth = 0

    def main_graph(self, graph: ir.Graph) -> None:
        """Only here is every node sure to run, so that what it demands holds everywhere."""
        self._under_demands(graph)
        # An exporter computes a Conv's length ahead of the Conv, which alone proves it positive.
        # That length may shape the next Conv's input, so each round can settle more.
        convs = [node for node in graph if op_name(node) == "Conv"]
        for _ in range(_MOST_ROUNDS):
            found = {dim for node in convs for dim in margins(node) if type(dim) is Size}
            new = found - self._equal.margins
            if not new or all(smaller_operand(u, new) is None for u in _unknowns(graph)):
                break
            self._shapes, self._equal = {}, Equalities(self._equal.margins | new)
            self._under_demands(graph)

    def _under_demands(self, graph: ir.Graph) -> None:
        self._initializers(graph)
        for node in graph:
            for pair in () if node.domain else demanded_by(node):
                self._equal.learn(*pair)
            self.node(node)
        for node in graph:
            if node.op_type == "Reshape" and not node.domain:
                for pair in demanded_by_reshape(node, self._equal.resolve_all):
                    self._equal.learn(*pair)
        self._equal.apply(graph)

    def graph(self, graph: ir.Graph) -> None:
        self._initializers(graph)
        for node in graph:
            self.node(node)

    def _initializers(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and (value.type is None or not value.is_graph_input()):
                value.type = ir.TensorType(tensor.dtype)
                value.shape = cast(ir.Shape, tensor.shape)

    def node(self, node: ir.Node) -> str | None:
        """Infer one node. Returns ONNX's complaint about it, if there is one."""
        if subgraphs(node):
            self._control_flow(node)
            return None
        if op_name(node) == "Constant" and (tensor := attribute(node, "value")) is not None:
            node.outputs[0].const_value = tensor
            self._assign(node.outputs[0], (ir.TensorType(tensor.dtype), tensor.shape.numpy()))
            return None
        if any(value is not None and value.type is None for value in node.inputs):
            self._type_operands_from_peers(node)
        outputs, complaint = infer_outputs(node, self.opsets)
        is_misjudged = node.op_type in MISJUDGED
        is_open = any(dims is None or None in dims for _, dims in outputs)
        ruled = result_dims(node) if is_misjudged or (is_open and not complaint) else []
        for index, (value, (kind, dims)) in enumerate(zip(node.outputs, outputs, strict=True)):
            if index < len(ruled) and (known := ruled[index]) is not None:
                dims = known if is_misjudged else _sharpened(dims, known)
            if value.name:
                self._assign(value, (kind, dims))
        if node.domain or not node.outputs:
            return complaint
        if type(node.outputs[0].type) is ir.SequenceType:
            node.outputs[0].meta[ITEMS] = None if complaint else result_items(node)
        elif element_type(node.outputs[0]) in TRACKED:
            found = result_contents(node, self.opsets)
            for value, entries in zip(node.outputs, found, strict=False):
                value.meta[CONTENTS] = entries and self._equal.resolve_all(entries)
        return complaint

    def _assign(self, value: ir.Value, inferred: Inferred) -> None:
        kind, dims = inferred
        if kind is not None:
            value.type = kind
        if dims is None and value.shape is not None:
            value.meta[CLAIMED_RANK] = len(value.shape)
            if self._depth and (value.is_graph_input() or value.is_graph_output()):
                dims = (None,) * len(value.shape)  # ONNX Runtime needs the ranks a body declares
        if dims is None or type(value.type) is not ir.TensorType:
            value.shape = None  # the tensors of a sequence may differ in shape
            return
        dims = self._equal.resolve_all(dims)
        if (shape := self._shapes.get(dims)) is None:
            dims = tuple(
                run_time_size(name_of(value), axis)
                if dim is None or (isinstance(dim, int) and dim < 0)
                else dim
                for axis, dim in enumerate(dims)
            )
            shape = self._shapes[dims] = ir.Shape(dims, frozen=True)
        value.shape = shape

    def _type_operands_from_peers(self, node: ir.Node) -> None:
        """The result of an unknown op must have the type of what it is combined with."""
        signature = signature_of(node, self.opsets)
        if signature is None or signature.mixed:
            return
        present = [(signature.input_variable(i), v) for i, v in enumerate(node.inputs) if v]
        types = {variable: value.type for variable, value in present if value.type is not None}
        for variable, value in present:
            value.type = value.type or types.get(variable)

    def _control_flow(self, node: ir.Node) -> None:
        found = ties(node)
        self._depth += 1
        if op_name(node) == "If":
            self._branches(node, found)
        elif found:
            self._loop(node, found)
        else:
            for graph in subgraphs(node):
                for value in graph.inputs:
                    self._assign(value, (None, None))
                self.graph(graph)
            self._sequence_map(node)
            for value in node.outputs:
                self._assign(value, (None, None))
        self._depth -= 1

    def _sequence_map(self, node: ir.Node) -> None:
        if op_name(node) == "SequenceMap":
            for value, inner in zip(node.outputs, attribute(node, "body").outputs, strict=False):
                value.type = inner.type and ir.SequenceType(inner.type)

    def _branches(self, node: ir.Node, found: list[Tie]) -> None:
        for graph in subgraphs(node):
            self.graph(graph)
        for tie in found:
            yes, no = (read.value() for read in tie.reads)
            self._assign(tie.defined[0], (yes.type or no.type, common(dims_of(yes), dims_of(no))))

    def _loop(self, node: ir.Node, found: list[Tie]) -> None:
        body = attribute(node, "body")
        is_loop = node.op_type == "Loop"
        carried = [tie for tie in found if tie.carried]
        scanned = [tie for tie in found if not tie.carried and tie.reads[0].owner is node]
        stacked = [tie for tie in found if not tie.carried and tie.reads[0].owner is body]
        length: Dim = None
        if is_loop:
            for value, dtype in zip(
                body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False
            ):
                value.type = value.type or ir.TensorType(dtype)
            if operand(node, 1) is None:
                length = maximum((contents(operand(node, 0)) or (None,))[0], 0)
        input_axes = attribute(node, "scan_input_axes", [0] * len(scanned))
        for tie, axis in zip(scanned, input_axes, strict=False):
            whole, dims = tie.reads[0].value(), None
            if shape := list(dims_of(whole) or ()):
                length = shape.pop(axis)
                dims = tuple(shape)
            self._assign(tie.defined[0], (whole.type, dims))
        shapes = self._settle(body, carried, may_change=is_loop)
        for tie, dims in zip(carried, shapes, strict=True):
            self._assign(tie.defined[1], (tie.reads[1].value().type, dims))
        output_axes = attribute(node, "scan_output_axes", [0] * len(stacked))
        for tie, axis in zip(stacked, output_axes, strict=False):
            item = tie.reads[0].value()
            if (dims := dims_of(item)) is not None:
                position = axis % (len(dims) + 1)
                dims = (*dims[:position], length, *dims[position:])
            self._assign(tie.defined[0], (item.type, dims))

    def _settle(self, body: ir.Graph, carried: list[Tie], may_change: bool) -> list[Dims | None]:
        """Guess that carried values keep their shapes, and give up sizes until that holds."""
        guess = not may_change or self._depth <= _DEEPEST_GUESS
        shapes = [dims_of(tie.reads[0].value()) if guess else None for tie in carried]
        while True:
            for tie, dims in zip(carried, shapes, strict=True):
                inner = tie.defined[0]
                self._assign(inner, (inner.type or tie.reads[0].value().type, dims))
            self.graph(body)
            settled = [
                common(dims, dims_of(tie.reads[1].value()))
                for tie, dims in zip(carried, shapes, strict=True)
            ]
            if settled == shapes or not may_change:
                return shapes
            shapes = settled
