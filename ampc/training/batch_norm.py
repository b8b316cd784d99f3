"""BatchNormalization in training mode, which CUDA cannot run, written out in other ops."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import remove_node
from ampc.graph.query import attribute, describe, name_of, nodes, op_name, operands
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError

_FP32 = {marks.KEEP_FP32: "it computes batch statistics"}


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
    for node in training_norms(model):
        b = Builder.replacing(model, node)
        exact = b.noting(_FP32)
        x = b.wrap(operands(node)[0])
        scale, bias, *running = (exact.wrap(value) for value in operands(node)[1:])
        axes, per_channel = [0, *range(2, x.rank)], [-1] + [1] * (x.rank - 2)

        wide = exact.wrap(x).cast(FLOAT)
        mean = exact.ReduceMean(wide, axes, keepdims=0)
        centered = wide - exact.Reshape(mean, per_channel)
        variance = exact.ReduceMean(centered * centered, axes, keepdims=0)
        gain = scale.cast(FLOAT) / exact.Sqrt(variance + attribute(node, "epsilon", 1e-5))
        y = b.Mul(centered, exact.Reshape(gain, per_channel))
        y = y + exact.Reshape(bias.cast(FLOAT), per_channel)

        results, momentum = [y.cast(x.dtype)], attribute(node, "momentum", 0.9)
        for statistic, batch in zip(running, (mean, variance), strict=True):
            producer = batch.value.producer()
            assert producer is not None
            producer.meta[marks.AT_INFERENCE] = statistic.name
            before = updated.get(statistic.name, statistic)  # a layer may be applied twice
            after = exact.wrap(before) * momentum + batch.cast(before.dtype) * (1 - momentum)
            updated[statistic.name] = after
            results.append(after)
        for old, new in zip(node.outputs, results, strict=False):
            if name_of(old):
                b.replace(old, new)
        remove_node(node)
    return updated
