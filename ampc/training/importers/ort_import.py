"""Recovering the forward graph from onnxruntime-training's ``training_model.onnx``.

Its backward pass is in ops that stock ONNX Runtime lacks, so that is dropped and built again.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.edit import keep_outputs, set_attribute
from ampc.graph.query import name_of, nodes, op_name, operands, produced_by
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import scalar_constant
from ampc.rewrite.decompositions.activations import quick_gelu, runtime_gelu
from ampc.rewrite.driver import Driver
from ampc.support.errors import AmpcError

_ACCUMULATORS = ("com.microsoft.InPlaceAccumulator", "com.microsoft.InPlaceAccumulatorV2")
_BUFFER_SUFFIX = "_grad.accumulation.buffer"

_RENAMED = {
    "com.microsoft.BatchNormInternal": ("BatchNormalization", 3),
    "com.microsoft.ConcatTraining": ("Concat", 1),
    "com.microsoft.SoftmaxCrossEntropyLossInternal": ("SoftmaxCrossEntropyLoss", 2),
    "com.microsoft.NegativeLogLikelihoodLossInternal": ("NegativeLogLikelihoodLoss", 1),
    "com.microsoft.BitmaskDropout": ("Dropout", 1),
}
"""Standard ops with more outputs for the backward pass: the op, and how many outputs it has."""
_KEPT_FOR_BACKWARD = ("LayerNormalization", "MaxPool", "SoftmaxCrossEntropyLoss")


@dataclass(frozen=True)
class Artifacts:
    loss: str
    trainable: tuple[str, ...]


def strip_backward(model: ir.Model) -> Artifacts | None:
    """Cut such a model down to its forward pass. None, and no change, for any other model."""
    graph = model.graph
    accumulators = [node for node in graph if op_name(node) in _ACCUMULATORS]
    if not accumulators:
        return None
    outputs = [value for value in graph.outputs if not produced_by(value, *_ACCUMULATORS)]
    if not outputs:
        raise AmpcError("the onnxruntime-training model has no output for its loss")
    buffers = (name_of(operands(node)[0]) for node in accumulators)
    trainable = tuple(name.removesuffix(_BUFFER_SUFFIX) for name in buffers)
    keep_outputs(graph, outputs)
    for node in nodes(graph):
        _rename(node)
    return Artifacts(name_of(outputs[0]), trainable)


def expand_fused(model: ir.Model) -> None:
    """Write ONNX Runtime's activations as standard ops, which takes opset 20."""
    Driver(model, [runtime_gelu, quick_gelu]).sweep()
    for domain in set(model.opset_imports) - {"", *(node.domain for node in nodes(model.graph))}:
        del model.opset_imports[domain]
    infer_model(model)


def _rename(node: ir.Node) -> None:
    if op_name(node) in _RENAMED:
        node.op_type, count = _RENAMED[op_name(node)]
        node.domain, node.version = "", None
        node.resize_outputs(min(count, len(node.outputs)))
        if "Loss" in node.op_type and len(node.inputs) > 3:
            if (ignored := scalar_constant(node.inputs[3])) is not None:
                set_attribute(node, "ignore_index", int(ignored))
            node.resize_inputs(3)
    is_read = (value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if op_name(node) in _KEPT_FOR_BACKWARD and not any(is_read):
        node.resize_outputs(1)
