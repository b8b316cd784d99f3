"""Nodes that WebGPU's kernels are registered for, and do not run."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, op_name, results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT

_EXACT = 2048


def quirk(node: ir.Node, dtype: ir.DataType) -> str | None:
    op = op_name(node)
    if op == "MaxPool" and len(results(node)) > 1:
        return "its kernel gives no indices"
    if op == "Dropout" and ops.is_random(node):
        return "it has no kernel, and in a browser none on the CPU either"
    if op == "ConvTranspose" and (weight := dims_of(node.inputs[1])):
        groups = attribute(node, "group", 1)
        if len(weight) > 4:
            return "its kernel takes at most two spatial axes"
        if groups > 1 and weight[1] == 1 and weight[0] != groups:
            return "its kernel is wrong where a group's channels all add up to one"
    if dtype == FLOAT:
        return None
    if op == "Resize" and attribute(node, "mode") == "cubic":
        return "its 16-bit kernel fails in cubic mode"
    if op == "ConvTranspose" and not _has_exact_positions(node):
        return f"its 16-bit kernel counts positions in fp16, which is exact only to {_EXACT}"
    if op == "ThresholdedRelu":
        return "its 16-bit kernel fails"
    if op == "ScatterND" and attribute(node, "reduction", "none") != "none":
        return "its 16-bit kernel takes no reduction"
    if ops.is_random(node):
        return "random numbers cannot be drawn in 16 bits"
    return None


def _has_exact_positions(node: ir.Node) -> bool:
    dims = dims_of(node.outputs[0])
    return dims is not None and all(isinstance(dim, int) and dim <= _EXACT for dim in dims[2:])
