"""Replacing written-out norms and Gelus with their ops, whose kernels work in fp32 inside."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder
from ampc.graph.edit import remove_node, take_over
from ampc.graph.opset import obstacle, opset_of, raise_opset
from ampc.graph.query import nodes
from ampc.rewrite.gelu import Gelu, find_gelus
from ampc.rewrite.legalize import losing_kernels
from ampc.rewrite.norms import Norm, find_norms
from ampc.targets import Target


def fuse(model: ir.Model, target: Target, may_raise_opset: bool) -> int:
    """Returns the number of patterns replaced."""
    needed = sorted({pattern.opset for pattern in _find(model)}, reverse=True)
    for version in needed if may_raise_opset else ():
        leaves_the_cpu = opset_of(model) < 22 <= version and any(
            node.op_type in ops.NOT_ON_THE_CPU_FROM_22 for node in nodes(model.graph)
        )
        if not (
            leaves_the_cpu or obstacle(model, version) or losing_kernels(model, target, version)
        ):
            raise_opset(model, version)
            break
    count = 0
    successors: dict[ir.Value, ir.Value] = {}  # one pattern's result may be the next one's input
    for pattern in _find(model) if needed else ():
        if pattern.opset > opset_of(model) or any(node.graph is None for node in pattern.nodes):
            continue
        fused = pattern.build(Builder.replacing(model, *pattern.nodes))
        producer = fused.producer()
        assert producer is not None
        for index, value in enumerate(producer.inputs):
            if value in successors:
                producer.replace_input_with(index, successors[value])
        successors[pattern.nodes[-1].outputs[0]] = fused
        take_over(model, pattern.nodes[-1].outputs[0], fused)
        for node in pattern.nodes:
            remove_node(node)
        count += 1
    return count


def _find(model: ir.Model) -> list[Norm | Gelu]:
    found: list[Norm | Gelu] = []
    for node in nodes(model.graph):
        if node.op_type in ("Sqrt", "Pow", "Erf", "Tanh"):
            found += (*find_norms([node]), *find_gelus([node]))
    return found
