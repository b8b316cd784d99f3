"""Nodes that WebGPU's kernels are registered for, and do not run."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, op_name, results
from ampc.graph.tensors import FLOAT


def quirk(node: ir.Node, dtype: ir.DataType) -> str | None:
    op = op_name(node)
    if op == "MaxPool" and len(results(node)) > 1:
        return "its kernel gives no indices"
    if dtype == FLOAT:
        return None
    if op == "Resize" and attribute(node, "mode") == "cubic":
        return "its 16-bit kernel fails in cubic mode"
    if ops.is_random(node):
        return "random numbers cannot be drawn in 16 bits"
    return None
