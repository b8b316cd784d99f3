"""Ranks that cannot be inferred from a node's operands, but that the node itself demands."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder
from ampc.graph.query import attribute, name_of, op_name, operand
from ampc.graph.shapes.dims import dims_of

_FIXED = {
    **dict.fromkeys(ops.RECURRENT, {0: 3, 1: 3, 2: 3, 3: 2, 5: 3, 6: 3}),  # noqa: RUF024
    "Gemm": {0: 2, 1: 2},
    "DepthToSpace": {0: 4},
    "SpaceToDepth": {0: 4},
}
_ALIKE = ops.named("Conv ConvTranspose GatherElements GridSample ScatterElements")
"""Their first two operands have one rank."""


def _demanded(node: ir.Node) -> dict[int, int]:
    """By operand."""
    op = op_name(node)
    if op in _ALIKE:
        known = [dims for value in node.inputs[:2] if (dims := dims_of(value)) is not None]
        return dict.fromkeys((0, 1), len(known[0])) if known else {}
    if op in ("AveragePool", "LpPool", "MaxPool"):
        return {0: len(attribute(node, "kernel_shape")) + 2}
    if op == "Transpose" and (order := attribute(node, "perm")):
        return {0: len(order)}
    return _FIXED.get(op, {})


def reveal_ranks(model: ir.Model, node: ir.Node) -> bool:
    """Have the node read each operand of unknown rank through a view of the rank it must have.

    The operand itself is left alone: where the node does not run, it may have another.
    """
    changed = False
    for index, rank in _demanded(node).items():
        value = operand(node, index)
        if value is not None and value.shape is None:
            prefix = f"{name_of(value)}/must_have_rank_{rank}"
            b = Builder(model, before=node, prefix=prefix, notes={marks.ROLE: marks.role(node)})
            view = b.Reshape(value, b.Reshape(b.Shape(value), [rank], allowzero=1), allowzero=1)
            node.replace_input_with(index, view.value)
            changed = True
    return changed
