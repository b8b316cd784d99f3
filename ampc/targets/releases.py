"""The oldest ONNX Runtime that reads a model's opset and IR version."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.opset import opset_of

# Each release that raised the newest opset or IR version that it loads.
_RELEASES = (
    ("1.6", 13, 7), ("1.8", 14, 7), ("1.10", 15, 8), ("1.11", 16, 8), ("1.12", 17, 8),
    ("1.14", 18, 8), ("1.16", 19, 9), ("1.17", 20, 9), ("1.18", 21, 10), ("1.21", 22, 10),
    ("1.23", 23, 11), ("1.24", 25, 13),
)  # fmt: skip


def runtime_needed(model: ir.Model, target: str) -> str:
    """In words. An older release may still lack a 16-bit kernel that the target's table has."""
    opset, version = opset_of(model), model.ir_version
    if target == "tensorrt":
        return f"a strongly typed TensorRT network, from a parser that reads opset {opset}"
    fits = (name for name, newest, format_ in _RELEASES if opset <= newest and version <= format_)
    release = next(fits, None)
    runtime = f"{release} or newer" if release else f"newer than {_RELEASES[-1][0]}"
    return f"ONNX Runtime {runtime}, for opset {opset} and IR version {version}"
