"""Activation functions and softmaxes."""

from __future__ import annotations

import itertools
import math

import onnx_ir as ir

from ampc.autodiff.attention import guard_of, row_term
from ampc.autodiff.shapes import sum_over
from ampc.autodiff.table import Forward, Gradients, gradient_rule, has_built_in_rule
from ampc.graph.builder import Tensor
from ampc.graph.query import operands, produced_by
from ampc.graph.tensors import scalar_constant

_RUNTIME = "com.microsoft"


@gradient_rule("Relu")
def relu(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.b.Sign(op.y)  # comparisons have no bf16 kernels, and Where is slow on the CPU


@gradient_rule("LeakyRelu")
def leaky_relu(op: Forward, dy: Tensor) -> Gradients:
    return op.b.Where(op.x > 0, dy, dy * op.attribute("alpha", 0.01))


@gradient_rule("PRelu", broadcasts=True)
def prelu(op: Forward, dy: Tensor) -> Gradients:
    x, slope = op.inputs
    return op.b.Where(x > 0, dy, dy * slope), dy * op.b.Min(x, 0)


@gradient_rule("ThresholdedRelu")
def thresholded_relu(op: Forward, dy: Tensor) -> Gradients:
    return op.b.Where(op.x > op.attribute("alpha", 1.0), dy, 0)


@gradient_rule("Shrink")
def shrink(op: Forward, dy: Tensor) -> Gradients:
    return op.b.Where(op.b.Abs(op.x) > op.attribute("lambd", 0.5), dy, 0)


@gradient_rule("Elu")
def elu(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.b.Where(op.x > 0, 1, op.y + op.attribute("alpha", 1.0))


@gradient_rule("Selu")
def selu(op: Forward, dy: Tensor) -> Gradients:
    alpha, gamma = op.attribute("alpha", 1.6732632), op.attribute("gamma", 1.050701)
    return dy * op.b.Where(op.x > 0, gamma, op.y + alpha * gamma)


@gradient_rule("Celu")
def celu(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.b.Exp(op.b.Min(op.x, 0) / op.attribute("alpha", 1.0))


@gradient_rule("Sigmoid")
def sigmoid(op: Forward, dy: Tensor) -> Gradients:
    return dy * (op.y * (1 - op.y))


@gradient_rule("Tanh")
def tanh(op: Forward, dy: Tensor) -> Gradients:
    return dy * (1 - op.y * op.y)


@gradient_rule("HardSigmoid")
def hard_sigmoid(op: Forward, dy: Tensor) -> Gradients:
    return op.b.Where((op.y > 0) & (op.y < 1), dy * op.attribute("alpha", 0.2), 0)


@gradient_rule("HardSwish")
def hard_swish(op: Forward, dy: Tensor) -> Gradients:
    b, x = op.b, op.x
    return dy * b.Where(x > -3, b.Where(x < 3, x * (1 / 3) + 0.5, 1), 0)


@gradient_rule("Softplus")
def softplus(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.b.Sigmoid(op.x)


@gradient_rule("Softsign")
def softsign(op: Forward, dy: Tensor) -> Gradients:
    denominator = op.b.Abs(op.x) + 1
    return dy / denominator / denominator


@gradient_rule("Gelu")
def gelu(op: Forward, dy: Tensor) -> Gradients:
    """The constant factor goes on ``dy``, where the product that made it can take it in."""
    b, x = op.b, op.x
    if op.attribute("approximate", "none") == "tanh":
        # With y = x * sigmoid(z) and z = linear * x + cubic * x**3, the slope is
        # 1 - sigmoid(-z) * (1 - y * z'). Past the bound it is 0 or 1, and z' could overflow.
        linear = 2 * math.sqrt(2 / math.pi)
        square = b.Max(x * (-0.044715 * linear) * x, -2.5)
        closed = b.Sigmoid((square - linear) * x)
        return dy * 3 * (1 / 3 - closed * (op.y * (square - linear / 3) + 1 / 3))
    u = x * math.sqrt(0.5)
    return dy * 0.5 * (b.Erf(u) + x * math.sqrt(2 / math.pi) * b.Exp(-u * u) + 1)


def self_gated(op: Forward, dy: Tensor) -> Gradients:
    """Those of a Mul that is ``x * sigmoid(alpha * x)``, as SiLU is exported. None for another."""
    for index, (x, gate) in enumerate(itertools.permutations(op.inputs)):
        sigmoid = produced_by(gate.value, "Sigmoid")
        alpha = sigmoid and has_built_in_rule(sigmoid) and _ratio(operands(sigmoid)[0], x.value)
        if alpha:
            dx = dy * (gate + op.y * ((1 - gate) * alpha))
            return (None, dx) if index else (dx, None)
    return None


def _ratio(scaled: ir.Value, x: ir.Value) -> float | None:
    if scaled is x:
        return 1.0
    product = produced_by(scaled, "Mul")
    factors = [value for value in operands(product) if value is not x] if product else []
    return scalar_constant(factors[0]) if len(factors) == 1 else None


@gradient_rule("Softmax")
def softmax(op: Forward, dy: Tensor) -> Gradients:
    guard = guard_of(op.y.value)  # its NaN must not return in the gradient
    y = op.b.wrap(guard.outputs[0]) if guard else op.y
    return y * (dy - (row_term(op) or sum_over(dy * y, [op.attribute("axis", -1)])))


@gradient_rule("LogSoftmax")
def log_softmax(op: Forward, dy: Tensor) -> Gradients:
    axis = op.attribute("axis", -1)
    return dy - op.b.Softmax(op.x, axis=axis) * sum_over(dy, [axis])
