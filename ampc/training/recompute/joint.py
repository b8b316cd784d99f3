"""A graph with its backward pass, as recomputation sees it."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import (
    ancestors,
    captured,
    element_type,
    op_name,
    operands,
    reads,
    results,
    subgraphs,
)
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOATS

_LATE_ROLES = (marks.Role.BACKWARD, marks.Role.UPDATE)


class Joint:
    """``fixed`` names the inputs that are not the batch, such as parameters."""

    def __init__(self, graph: ir.Graph, loss: ir.Value, fixed: Collection[str]) -> None:
        self.graph, self.loss = graph, loss
        self.forward: list[ir.Node] = []
        self.backward: list[ir.Node] = []
        self.from_batch = {value for value in graph.inputs if value.name not in fixed}
        """The values that change with the batch's numbers, and not only with its sizes."""
        for_loss, late = ancestors([loss]), set[ir.Node | None]()
        for node in graph:
            sources = reads(node)
            if op_name(node) not in ops.SHAPE_READERS and (
                ops.is_random(node) or not self.from_batch.isdisjoint(sources)
            ):
                self.from_batch.update(results(node))
            follows = any(value.producer() in late for value in sources)
            if node not in for_loss and (follows or marks.role(node) in _LATE_ROLES):
                late.add(node)
                self.backward.append(node)
            else:
                self.forward.append(node)
        self.activations = [
            value for node in self.forward for value in results(node) if value in self.from_batch
        ]
        self.read_backward = {value for node in self.backward for value in reads(node)}
        self.pinned = {value for node in self.backward for value in captured(node)}
        """Kept in any case."""
        self.pinned.update(graph.outputs)
        self.pinned.update(mask for node in self.forward if (mask := drawn_mask(node)) is not None)

    def can_repeat(self, node: ir.Node) -> bool:
        """Whether a copy would give the same, and can be made to wait for the backward pass."""
        op = op_name(node)
        if subgraphs(node) or node.domain not in ("", "com.microsoft") or not self.anchor(node):
            return False
        if any(
            type(value.type) is not ir.TensorType for value in (*operands(node), *results(node))
        ):
            return False
        if ops.is_random(node) or "Dropout" in op:
            return drawn_mask(node) is not None
        # What is decided from floats, such as a route or a size, is decided once.
        return op == "MaxPool" or all(map(is_float, results(node)))

    def anchor(self, node: ir.Node) -> ir.Value | None:
        """The operand through which a copy is made to wait."""
        floats = [value for value in operands(node) if is_float(value)]
        found = [value for value in floats if value in self.from_batch]
        if op_name(node) == "Where" and node.inputs[0] in self.from_batch:  # a mask as numbers
            found += [value for value in floats if static_dims(value) == ()]
        return next(iter(found), None)


def drawn_mask(node: ir.Node) -> ir.Value | None:
    is_dropout = op_name(node) == "Dropout" and ops.is_random(node)
    return node.outputs[1] if is_dropout and len(results(node)) == 2 else None


def is_float(value: ir.Value) -> bool:
    return type(value.type) is ir.TensorType and element_type(value) in FLOATS
