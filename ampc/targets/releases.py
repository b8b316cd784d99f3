"""The oldest ONNX Runtime that reads a model's opset and IR version."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.opset import opset_of
from ampc.graph.query import nodes, op_name, operand

# Each release that raised the newest opset or IR version that it loads.
_RELEASES = (
    ("1.6", 13, 7), ("1.8", 14, 7), ("1.10", 15, 8), ("1.11", 16, 8), ("1.12", 17, 8),
    ("1.14", 18, 8), ("1.16", 19, 9), ("1.17", 20, 9), ("1.18", 21, 10), ("1.21", 22, 10),
    ("1.23", 23, 11), ("1.24", 25, 13),
)  # fmt: skip

FIRST_WITH_RUNTIME_OPS = 23
"""ONNX Runtime 1.21 loads its own Attention with one mask for all heads, and gets it wrong."""
_ATTENTIONS = ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention")
_MASK = 5


def runtime_needed(model: ir.Model, target: str) -> str:
    """In words. An older release may still lack a 16-bit kernel that the target's table has."""
    opset, version = opset_of(model), model.ir_version
    if target == "tensorrt":
        return f"a strongly typed TensorRT network, from a parser that reads opset {opset}"
    is_masked = any(op_name(n) in _ATTENTIONS and operand(n, _MASK) for n in nodes(model.graph))
    age = max(opset, FIRST_WITH_RUNTIME_OPS * is_masked)
    fits = (name for name, newest, format_ in _RELEASES if age <= newest and version <= format_)
    release = next(fits, None)
    runtime = f"{release} or newer" if release else f"newer than {_RELEASES[-1][0]}"
    if age > opset:
        return f"ONNX Runtime {runtime}, for its fused attention"
    return f"ONNX Runtime {runtime}, for opset {opset} and IR version {version}"
