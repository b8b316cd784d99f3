"""A safety rule.

ampc convert models/conv.onnx -o conv.bf16.onnx --dtype bf16 --plugin passes/keep_wide_logits.py
"""

from collections.abc import Mapping

import onnx_ir as ir

import ampc

COARSEST_STEP = 0.01  # a logit that is off by this much moves its probability by 1%


@ampc.safety_rule("wide-logits")
def wide_logits(node: ir.Node, dtype: ir.DataType, peaks: Mapping[str, float]) -> str | None:
    """Keep a Softmax, and the node that feeds it, in fp32 where the logits round too coarsely."""
    logits = node.inputs[0] if node.op_type == "Softmax" else node.outputs[0]
    if not any(reader.op_type == "Softmax" for reader in logits.consumers()):
        return None
    step = peaks.get(logits.name, 0.0) * dtype.eps
    return (
        f"{logits.name!r} would be rounded to steps of {step:.2g}" if step > COARSEST_STEP else None
    )
