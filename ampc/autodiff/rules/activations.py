"""Activation functions and softmaxes."""

from __future__ import annotations

import math

from ampc.autodiff.shapes import sum_over
from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, produced_by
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
    b, x = op.b, op.x
    if op.attribute("approximate", "none") == "tanh":
        # Gelu is x * sigmoid(z). Past 10 its slope is 0 or 1, and the cube would overflow.
        x = b.Max(b.Min(x, 10), -10)
        rate = 2 * math.sqrt(2 / math.pi)
        linear = x * rate
        cubic = x * x * (x * (0.044715 * rate))
        gate = b.Sigmoid(linear + cubic)
        return dy * (gate * (1 + (1 - gate) * (linear + cubic * 3)))
    u = x * math.sqrt(0.5)
    bell = b.Exp(-u * u)
    return dy * ((b.Erf(u) + u * bell * (2 / math.sqrt(math.pi)) + 1) * 0.5)


@gradient_rule("Softmax")
def softmax(op: Forward, dy: Tensor) -> Gradients:
    y = _without_nan(op.y)
    return y * (dy - sum_over(dy * y, [op.attribute("axis", -1)]))


def _without_nan(y: Tensor) -> Tensor:
    """Attention zeroes the NaN of a fully masked row, which must not return in the gradient."""
    readers = [node for node in y.value.consumers() if op_name(node) not in ("IsNaN", "Shape")]
    if len(readers) == 1 and op_name(guard := readers[0]) == "Where":
        test = produced_by(guard.inputs[0], "IsNaN")
        is_guard = test and test.inputs[0] is y.value and scalar_constant(guard.inputs[1]) == 0
        if is_guard and guard.graph is y.value.graph and guard.outputs[0].shape == y.value.shape:
            return y.builder.wrap(guard.outputs[0])
    return y


@gradient_rule("LogSoftmax")
def log_softmax(op: Forward, dy: Tensor) -> Gradients:
    axis = op.attribute("axis", -1)
    return dy - op.b.Softmax(op.x, axis=axis) * sum_over(dy, [axis])
