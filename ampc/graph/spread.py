"""Whether a tensor's rows can be constant, which makes a norm's inverse deviation huge."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import op_name, operands

_LEAST_DEVIATION = 1e-3
_LONGEST_CHAIN = 8


def is_never_flat(value: ir.Value, depth: int = _LONGEST_CHAIN) -> bool:
    """Whether it has a stored term that differs along each row, such as a bias or an embedding."""
    if value.const_value is not None:
        array = np.atleast_1d(value.const_value.numpy())
        return bool(array.size) and float(array.std(axis=-1).min()) > _LEAST_DEVIATION
    node = value.producer()
    if node is None or not depth:
        return False
    op = op_name(node)
    if op in ("Add", "Sum", "Sub"):
        sources = operands(node)
    elif op == "Gemm":
        sources = operands(node)[2:]
    else:
        sources = operands(node)[:1] if op in ops.VIEWS | {"Gather", "Dropout", "Cast"} else []
    return any(is_never_flat(source, depth - 1) for source in sources)
