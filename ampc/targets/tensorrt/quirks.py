"""Nodes whose ops TensorRT has, in forms that its parser or its builder refuses."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, op_name, operand, results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT

HEAD_SIZES = range(16, 256 + 1, 8)
"""For which the builder has a kernel for attention."""

_ONE_RESULT = ops.named(
    "LayerNormalization SimplifiedLayerNormalization MaxPool BatchNormalization"
)
_SEQUENCE_LENGTHS = 4


def quirk(node: ir.Node, dtype: ir.DataType) -> str | None:
    op = op_name(node)
    if op in _ONE_RESULT and len(results(node)) > 1:
        return "its layer gives only the first result"
    if op in ("ScatterND", "ScatterElements") and attribute(node, "reduction", "none") != "none":
        return "its layer takes no reduction"
    if op in ("MaxPool", "AveragePool", "LpPool") and max(attribute(node, "dilations", [1])) > 1:
        return "its layer takes no dilations"
    if op == "Dropout" and ops.is_random(node):
        return "it has no training mode"
    if op == "LogSoftmax":
        return "it becomes the logarithm of a softmax, which underflows"
    if op == "Attention":
        return _attention(node)
    if op == "RotaryEmbedding" and operand(node, 3) is None and _shares_tables(node):
        return "its layer does not stretch the tables to the batch"
    if op in ops.RECURRENT and dtype != FLOAT and operand(node, _SEQUENCE_LENGTHS) is not None:
        return "with sequence lengths it builds only in fp32"
    return None


def _attention(node: ir.Node) -> str | None:
    """The op builds only as one fused kernel. The ops that define it always build."""
    if len(results(node)) > 1 or any(value is not None for value in node.inputs[4:]):
        return "its layer takes no cache, and gives only the first result"
    if attribute(node, "softcap") or (attribute(node, "is_causal") and operand(node, 3)):
        return "its layer takes neither a cap on the scores, nor a mask beside is_causal"
    query, value = dims_of(node.inputs[0]), dims_of(node.inputs[2])
    if not query or not value or len(query) != 4:
        return "its operands must have an axis for the heads"
    heads, features = query[1], query[3]
    is_sized = isinstance(heads, int) and isinstance(features, int) and features == value[3]
    if not is_sized or heads == 1 or features not in HEAD_SIZES:
        return "it has no kernel for these heads"
    return None


def _shares_tables(node: ir.Node) -> bool:
    x, table = dims_of(node.inputs[0]), dims_of(node.inputs[1])
    return bool(x and table and table[0] == 1 and x[0] != 1)
