"""Nodes that CUDA's kernels are registered for, and do not run."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.query import attribute, op_name, operand

_USUAL_ACTIVATIONS = {
    "RNN": {"tanh", "relu"},
    "GRU": {"sigmoid", "tanh"},
    "LSTM": {"sigmoid", "tanh"},
}


def quirk(node: ir.Node, dtype: ir.DataType) -> str | None:
    op = op_name(node)
    reduces = op == "ScatterND" and attribute(node, "reduction", "none") != "none"
    if reduces and dtype == ir.DataType.BFLOAT16:
        return "its bfloat16 kernel fails when given a reduction"
    if op == "BatchNormalization" and attribute(node, "training_mode", 0):
        return "its kernel fails in training mode"
    if op in ("ArgMax", "ArgMin") and attribute(node, "select_last_index", 0):
        return "its kernel does not take select_last_index"
    if op in _USUAL_ACTIVATIONS and _is_unusual_recurrence(node):
        return "cuDNN does not take its activations, clipping or peepholes"
    if op == "ConvTranspose":
        pads = list(attribute(node, "pads", ()))
        if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
            return "its kernel does not take unequal pads"
    return None


def _is_unusual_recurrence(node: ir.Node) -> bool:
    named = {name.lower() for name in attribute(node, "activations", ())}
    extras = ("activation_alpha", "activation_beta", "clip", "input_forget")
    return (
        not named <= _USUAL_ACTIVATIONS[node.op_type]
        or any(attribute(node, name) for name in extras)
        or operand(node, 7) is not None
    )
