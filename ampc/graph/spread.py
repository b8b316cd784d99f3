"""Whether a tensor's rows can be constant, which makes a norm's inverse deviation huge."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import op_name, operand, operands

_LEAST_DEVIATION = 1e-3
_LONGEST_CHAIN = 8
_KEEP_ROWS = ops.VIEWS | ops.named("Cast Dropout Gather Slice")


def reads_flat_rows(norm: ir.Node) -> bool:
    """Whether it may. A norm that takes in a residual sum has several terms."""
    positions = (0, 1, bias) if (bias := ops.SKIP_NORM_BIAS.get(op_name(norm))) else (0,)
    terms = (operand(norm, position) for position in positions)
    return not any(is_never_flat(term) for term in terms if term is not None)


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
        sources = operands(node)[:1] if op in _KEEP_ROWS else []
    return any(is_never_flat(source, depth - 1) for source in sources)
