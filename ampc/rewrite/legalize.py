"""Choosing an opset at which the target has the kernels, and replacing the ops it then lacks."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder
from ampc.graph.edit import remove_node, take_over
from ampc.graph.opset import obstacle, opset_of, raise_opset
from ampc.graph.query import describe, element_type, nodes, results
from ampc.graph.schemas import signature, type_name
from ampc.graph.tensors import FLOAT
from ampc.rewrite.decompose import DECOMPOSITIONS, can_decompose
from ampc.targets import Target

_FIRST_WITH_BFLOAT16 = 13
LAST_WITH_ALL_KERNELS = 21
_FIRST_WITH_BFLOAT16_CONV = 22


def losing_kernels(model: ir.Model, target: Target, version: int) -> list[ir.Node]:
    """The nodes that the target runs at the model's opset, and would not at ``version``."""
    current, members = opset_of(model), [node for node in nodes(model.graph) if not node.domain]
    lost = {
        op
        for op in {node.op_type for node in members} - {"Upsample", "Scatter"}  # these get renamed
        if version > current and _runs(target, op, current) and not _runs(target, op, version)
    }
    return [node for node in members if node.op_type in lost]


def raise_for_bfloat16(model: ir.Model, target: Target, heavy_ops: Collection[str]) -> str | None:
    """Raise the opset as far as that brings bf16 kernels. Returns what stopped it, if anything."""
    present = {node.op_type for node in nodes(model.graph) if not node.domain}
    current = opset_of(model)
    wanted = {_FIRST_WITH_BFLOAT16}
    for op in present:
        last = _FIRST_WITH_BFLOAT16_CONV if op in heavy_ops else LAST_WITH_ALL_KERNELS
        versions = range(current, last + 1)
        wanted.add(
            next((v for v in versions if _runs(target, op, v, ir.DataType.BFLOAT16)), current)
        )
    stopped = None
    for version in sorted(wanted, reverse=True):
        stuck = [n for n in losing_kernels(model, target, version) if not can_decompose(n)]
        if current < _FIRST_WITH_BFLOAT16_CONV <= version:  # nor may a node lose its only kernel
            stuck += (
                node
                for node in nodes(model.graph)
                if node.op_type in ops.NOT_ON_THE_CPU_FROM_22
                and not _runs(target, node.op_type, version)
            )
        why = obstacle(model, version)
        if stuck and not why:
            why = f"the {describe(stuck[0])} would lose its kernel at opset {version}"
        if not why:
            raise_opset(model, version)
            break
        stopped = stopped or why
    return stopped


def lacking_kernels(model: ir.Model, target: Target) -> list[ir.Node]:
    """The nodes whose kernels ended before the model's opset."""
    opset = opset_of(model)
    if opset <= LAST_WITH_ALL_KERNELS:
        return []
    missing = {op for op in DECOMPOSITIONS if not _runs(target, op, opset)}
    return [node for node in nodes(model.graph) if not node.domain and node.op_type in missing]


def replace_unsupported(model: ir.Model, unsupported: list[ir.Node]) -> int:
    """Write these nodes out in other ops, where that can be done. Returns how many."""
    replaceable = [
        n for n in unsupported if can_decompose(n) and element_type(n.inputs[0]) == FLOAT
    ]
    for node in replaceable:
        built = DECOMPOSITIONS[node.op_type](Builder.replacing(model, node), node)
        for old, new in zip(results(node), built, strict=False):
            take_over(model, old, new.value)
        remove_node(node)
    return len(replaceable)


def _runs(target: Target, op: str, opset: int, dtype: ir.DataType = FLOAT) -> bool:
    """Whether the op has a kernel with its data in ``dtype``."""
    found = signature("", op, opset)
    if found is None:
        return False
    name = type_name(ir.TensorType(dtype)) or ""
    variables = (*found.outputs[:1], *found.inputs)
    data = [v for v in variables if "tensor(float)" in found.allowed.get(v, ())][:1]
    return target.runs(op, found, dict.fromkeys(data, name))
