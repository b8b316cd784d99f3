"""Activations."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.ops import named
from ampc.rewrite.decompositions.checks import is_fp32
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


@decomposition("elu", "Elu", "Selu", check=is_fp32, opset=8)
def elu(m: Match) -> Tensor:
    b, x, is_selu = m.b, m.operands[0], m.root.op_type == "Selu"
    alpha = m.attribute("alpha", 1.6732631921768188 if is_selu else 1.0)
    gamma = m.attribute("gamma", 1.0507010221481323) if is_selu else 1.0
    precise = b.noting({marks.KEEP_FP32: "exp(x) - 1 cancels near zero"})
    negative = precise.Exp(precise.Min(x, 0.0)) - 1.0
    return b.Mul(b.Relu(x) + b.wrap(negative) * alpha, gamma)


@decomposition("thresholded-relu", "ThresholdedRelu", check=is_fp32)
def thresholded_relu(m: Match) -> Tensor:
    x = m.operands[0]
    return m.b.Where(x > m.attribute("alpha", 1.0), x, 0.0)


@decomposition("mish", "Mish")
def mish(m: Match) -> Tensor:
    x = m.operands[0]
    return x * m.b.Tanh(m.b.Softplus(x))


@decomposition("runtime-gelu", *named("", "Gelu BiasGelu FastGelu"), opset=20)
def runtime_gelu(m: Match) -> Tensor:
    x, *bias = m.operands
    form = "tanh" if m.root.op_type == "FastGelu" else "none"
    return m.b.Gelu(x + bias[0] if bias else x, approximate=form)


@decomposition("quick-gelu", "com.microsoft.QuickGelu")
def quick_gelu(m: Match) -> Tensor:
    x = m.operands[0]
    return x * m.b.Sigmoid(x * m.attribute("alpha", 1.702))


@decomposition("log-softmax", "LogSoftmax", check=is_fp32, opset=18)
def log_softmax(m: Match) -> Tensor:
    b, axes = m.b.noting({marks.KEEP_FP32: "it sums exponentials"}), [m.attribute("axis", -1)]
    x = b.wrap(m.operands[0])
    shifted = x - b.ReduceMax(x, axes)
    return shifted - b.Log(b.ReduceSum(b.Exp(shifted), axes))
