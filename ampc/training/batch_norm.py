"""BatchNormalization in training mode, which CUDA cannot run, written out in other ops."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import attribute, describe, nodes, op_name, operands, results
from ampc.rewrite.decompositions.norms import batch_norm, normalize_batch
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.support.errors import AmpcError

TRAINING_MODE_OPSET = 14


def has_older_training_norms(model: ir.Model) -> bool:
    """Before it had the attribute, the op showed training mode by giving statistics."""
    return opset_of(model) < TRAINING_MODE_OPSET and any(
        op_name(node) == "BatchNormalization" and len(results(node)) > 1
        for node in nodes(model.graph)
    )


def training_norms(model: ir.Model) -> list[ir.Node]:
    found = [
        node
        for node in nodes(model.graph)
        if op_name(node) == "BatchNormalization" and attribute(node, "training_mode", 0)
    ]
    for node in found:
        if node.graph is not model.graph:
            raise AmpcError(
                f"the {describe(node)} is in training mode inside If, Loop or Scan, where its "
                "running statistics cannot be state; export that layer in evaluation mode"
            )
    return found


def running_statistics(model: ir.Model) -> list[ir.Value]:
    found = (value for node in training_norms(model) for value in operands(node)[3:])
    return list(dict.fromkeys(found))


def decompose_norms(model: ir.Model) -> dict[str, Tensor]:
    """Returns what each running statistic becomes, by its name."""
    updated: dict[str, Tensor] = {}

    def write_out(m: Match) -> list[Tensor]:
        stored = m.operands[3:]  # a layer that is applied twice moves them twice
        y, *moved = normalize_batch(m, [updated.get(s.name, s) for s in stored])
        updated.update(zip((s.name for s in stored), moved, strict=True))
        return [y, *moved]

    driver = Driver(model, [dataclasses.replace(batch_norm, replace=write_out)])
    for node in training_norms(model):
        if driver.apply(node) is None:
            raise AmpcError(f"the rank of the {describe(node)} is unknown; declare its shape")
    return updated
