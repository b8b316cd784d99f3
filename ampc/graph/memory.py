"""How much memory a run of a graph takes."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.query import element_type
from ampc.graph.shapes.seen import Sizes


def byte_count(value: ir.Value, sizes: Sizes) -> int:
    dtype = element_type(value)
    bits = 0 if dtype is None or dtype == ir.DataType.STRING else dtype.bitwidth
    return bits * sizes.elements(value) // 8
