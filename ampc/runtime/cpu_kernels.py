"""Running on the CPU what only has CUDA kernels from opset 22, where bf16 convolutions begin."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, remove_node, take_over
from ampc.graph.ops import NOT_ON_THE_CPU_FROM_22
from ampc.graph.opset import opset_of, restamp_opset
from ampc.graph.query import attribute, nodes, op_name, operands
from ampc.graph.tensors import BOOL


def with_cpu_kernels(model: ir.Model) -> ir.Model:
    """``model``, or an equivalent copy that the CPU provider can load."""
    if opset_of(model) < 22 or not any(
        op_name(node) in NOT_ON_THE_CPU_FROM_22 for node in nodes(model.graph)
    ):
        return model
    copy = copy_model(model)
    if not restamp_opset(copy, 21):
        for node in nodes(copy.graph):
            if op_name(node) == "RandomUniformLike":
                _draw_with_dropout(copy, node)
    return copy


def _draw_with_dropout(model: ir.Model, noise: ir.Node) -> None:
    """``uniform >= ratio`` is a dropout mask, and Dropout does have a CPU kernel."""
    tests = noise.outputs[0].consumers()
    is_unit = (attribute(noise, "low", 0), attribute(noise, "high", 1)) == (0, 1)
    if not is_unit or [op_name(test) for test in tests] != ["GreaterOrEqual"]:
        return
    b, seed = Builder(model, before=tests[0]), attribute(noise, "seed")
    arguments = (operands(noise)[0], operands(tests[0])[1], b.constant(True, BOOL))
    _, mask = b.multi("Dropout", 2, *arguments, seed=None if seed is None else int(seed))
    take_over(model, tests[0].outputs[0], mask.value)
    remove_node(tests[0])
    remove_node(noise)
