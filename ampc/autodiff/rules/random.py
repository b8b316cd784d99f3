"""Dropout, and the ops that only draw numbers."""

from __future__ import annotations

import onnx_ir as ir

from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.edit import fresh_name
from ampc.graph.ops import is_random
from ampc.graph.query import name_of
from ampc.graph.tensors import BOOL, scalar_constant


def second_result(model: ir.Model, node: ir.Node, dtype: ir.DataType) -> ir.Value:
    """The optional second result of a node, which has the first's shape. Added if omitted."""
    node.resize_outputs(2)
    first, second = node.outputs
    second.name = second.name or fresh_name(model, f"{name_of(node)}:1")
    second.type, second.shape = ir.TensorType(dtype), first.shape
    return second


def masked(x: Tensor, mask: Tensor, ratio: Tensor | None, training: Tensor) -> Tensor:
    """What Dropout makes of ``x`` once it has drawn ``mask``."""
    b = x.builder
    fixed = 0.5 if ratio is None else scalar_constant(ratio.value)
    if fixed is None:
        assert ratio is not None
        gain = 1 / (1 - b.wrap(ratio).cast(x.dtype))
    else:
        gain = b.constant(1 / (1 - fixed), x.dtype)
    if scalar_constant(training.value) is None:
        gain = b.Where(training, gain, 1)
    return b.Where(mask, x * gain, 0)  # a product that made x can take the gain in


@gradient_rule("Dropout")
def dropout(op: Forward, dy: Tensor) -> Gradients:
    if not is_random(op.node):
        return dy
    mask = op.b.wrap(second_result(op.b.model, op.node, BOOL))
    return masked(dy, mask, op.optional(1), op.inputs[-1])
