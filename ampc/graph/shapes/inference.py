"""Gives every value a type and, where it can, a shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import onnx_ir as ir

from ampc.graph.control_flow import Tie, ties
from ampc.graph.query import attribute, element_type, name_of, op_name, operand, subgraphs
from ampc.graph.schemas import signature_of
from ampc.graph.shapes import symbolic
from ampc.graph.shapes.dims import Dim, Dims, common, dims_of, unknown_symbol
from ampc.graph.shapes.node_inference import Inferred, infer_outputs
from ampc.graph.tensors import FLOATS
from ampc.graph.verify import InvalidGraph

INFERRED_SHAPE = "ampc.inferred_shape"
"""In an output's ``meta``, since its ``shape`` stays as the model declares it."""

_DEEPEST_GUESS = 4  # each guessed Loop may infer its body again, so nesting multiplies the work


def infer_model(model: ir.Model) -> None:
    """Infer a sorted model afresh. Annotations only fill gaps, and none do if one is stale."""
    declared_outputs = [(v, v.type, v.shape) for v in model.graph.outputs]
    for value in model.graph.inputs:
        if value.type is None and value.const_value is None:
            raise InvalidGraph(f"the input {value.name!r} has no type")
    inference = Inference(model.opset_imports, trust_annotations=True)
    inference.graph(model.graph)
    if inference.met_stale_annotation:
        Inference(model.opset_imports).graph(model.graph)
    for value, kind, shape in declared_outputs:
        if kind is not None and element_type(value) not in (None, _element(kind)):
            raise InvalidGraph(f"the output {value.name!r} is declared {kind} but is {value.type}")
        value.type = kind or value.type
        value.meta[INFERRED_SHAPE] = value.shape
        if shape is not None and not _conflict(dims_of(value), dims_of(ir.Value(shape=shape))):
            value.shape = shape


def _element(kind: Any) -> ir.DataType | None:
    return None if type(kind) is ir.OpaqueType else cast(ir.DataType, kind.dtype)


def _conflict(inferred: Dims | None, declared: Dims | None) -> bool:
    if inferred is None or declared is None:
        return False
    return len(inferred) != len(declared) or any(
        isinstance(a, int) and isinstance(b, int) and b >= 0 and a != b
        for a, b in zip(inferred, declared, strict=True)
    )


def _sharpened(dims: Dims | None, known: Dims | None) -> Dims | None:
    if known is None or _conflict(dims, known):
        return dims
    return tuple(b if a is None else a for a, b in zip(known, dims or known, strict=True))


def _is_unknown(dim: Dim) -> bool:
    return dim is None or (isinstance(dim, int) and dim < 0)


class Inference:
    def __init__(self, opsets: Mapping[str, int], trust_annotations: bool = False) -> None:
        self.opsets = opsets
        self.trust_annotations = trust_annotations
        self.met_stale_annotation = False
        self._annotations: dict[ir.Value, Dims | None] = {}
        self._shapes: dict[Dims, ir.Shape] = {}
        self._depth = 0

    def graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and (value.type is None or not value.is_graph_input()):
                value.type = ir.TensorType(tensor.dtype)
                value.shape = cast(ir.Shape, tensor.shape)
        for node in graph:
            self.node(node)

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
        for index, (value, (kind, dims)) in enumerate(zip(node.outputs, outputs, strict=True)):
            if not value.name:
                continue
            is_settled = dims is not None and None not in dims
            if index == 0 and not (is_settled or complaint or node.domain):
                dims = _sharpened(dims, symbolic.result_dims(node))
            self._assign(value, (kind, dims))
        if node.outputs and not node.domain and element_type(node.outputs[0]) not in FLOATS:
            entries = symbolic.result_contents(node)
            if entries is not None or symbolic.CONTENTS in node.outputs[0].meta:
                node.outputs[0].meta[symbolic.CONTENTS] = entries
        return complaint

    def _assign(self, value: ir.Value, inferred: Inferred) -> None:
        kind, dims = inferred
        if kind is not None:
            if self.trust_annotations and value.type is not None:
                self.met_stale_annotation |= element_type(value) not in (None, _element(kind))
            value.type = kind
        if self.trust_annotations:
            if (declared := self._annotations.setdefault(value, dims_of(value))) is not None:
                dims = self._filled(dims, declared)
        elif dims is None and self._depth and (value.is_graph_input() or value.is_graph_output()):
            declared = dims_of(value)  # ONNX Runtime needs the ranks that a body declares
            dims = None if declared is None else (None,) * len(declared)
        if dims is None or type(value.type) is not ir.TensorType:
            value.shape = None  # the tensors of a sequence may differ in shape
            return
        if dims not in self._shapes:
            dims = tuple(
                unknown_symbol(name_of(value), axis) if _is_unknown(dim) else dim
                for axis, dim in enumerate(dims)
            )
            self._shapes[dims] = ir.Shape(dims, frozen=True)
        value.shape = self._shapes[dims]

    def _filled(self, dims: Dims | None, declared: Dims) -> Dims:
        if dims is None or dims == declared:
            return declared
        # A number declared for what follows a dynamic input is left from before it was dynamic.
        if _conflict(dims, declared) or any(
            isinstance(a, str) and not a.startswith("unk") and isinstance(b, int) and b >= 0
            for a, b in zip(dims, declared, strict=True)
        ):
            self.met_stale_annotation = True
            return dims
        return tuple(b if a is None else a for a, b in zip(dims, declared, strict=True))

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
                self.graph(graph)
            self._sequence_map(node)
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
                length = (symbolic.contents(operand(node, 0)) or (None,))[0]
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
        trusted = self.trust_annotations
        while True:
            # What a Loop's body declares often describes only the first iteration.
            self.trust_annotations = trusted and not may_change
            for tie, dims in zip(carried, shapes, strict=True):
                inner = tie.defined[0]
                self._assign(inner, (inner.type or tie.reads[0].value().type, dims))
            self.graph(body)
            self.trust_annotations = trusted
            settled = [
                common(dims, dims_of(tie.reads[1].value()))
                for tie, dims in zip(carried, shapes, strict=True)
            ]
            if settled == shapes or not may_change:
                return shapes
            shapes = settled
