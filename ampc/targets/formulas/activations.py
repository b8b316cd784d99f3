"""Elementwise functions whose steps are 16-bit, so that ``1 - exp(-x)`` cancels near zero."""

from __future__ import annotations

import math
from collections.abc import Callable

from ampc.graph.builder import Tensor
from ampc.graph.query import op_name
from ampc.graph.tensors import FLOAT
from ampc.targets.arithmetic import Formula, Kernel

Function = Callable[[Tensor], Tensor]

# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def exp(x: Tensor) -> Tensor:
    return x.builder.Pow(2.0, x * math.log2(math.e))


def sinh(x: Tensor) -> Tensor:
    return (exp(x) - exp(-x)) * 0.5


def cosh(x: Tensor) -> Tensor:
    return (exp(x) + exp(-x)) * 0.5


def asinh(x: Tensor) -> Tensor:
    b = x.builder
    return b.Sign(x) * b.Log(b.Abs(x) + b.Sqrt(x * x + 1.0))


def acosh(x: Tensor) -> Tensor:
    return x.builder.Log(x + x.builder.Sqrt(x * x - 1.0))


def atanh(x: Tensor) -> Tensor:
    return x.builder.Log((1.0 + x) / (1.0 - x)) * 0.5


def erf(x: Tensor) -> Tensor:
    b = x.builder
    size = b.Abs(x)
    t = 1.0 / (1.0 + _ERF_SCALE * size)
    polynomial = _ERF_POLYNOMIAL[0] * t
    for coefficient in _ERF_POLYNOMIAL[1:]:
        polynomial = (polynomial + coefficient) * t
    return b.Sign(x) * (1.0 - polynomial * b.Exp(-size * size))


def tanh(x: Tensor) -> Tensor:
    b = x.builder
    decay = b.Exp(-2.0 * b.Abs(x))
    return b.Sign(x) * (1.0 - decay) / (1.0 + decay)


def sigmoid(x: Tensor) -> Tensor:
    return 1.0 / (1.0 + x.builder.Exp(-x))


def softplus(x: Tensor) -> Tensor:
    b = x.builder
    return b.Relu(x) + b.Log(1.0 + b.Exp(-b.Abs(x)))


def of_operand(function: Function) -> Formula:
    return lambda k: function(k.operand(0))


def gelu(erf_of: Function, tanh_of: Function) -> Formula:
    """Any of the Gelu ops, on these two functions."""

    def formula(k: Kernel) -> Tensor:
        x, bias = k.operand(0), k.optional(1)
        x = x if bias is None else x + bias
        if k.attribute("approximate") == "tanh" or op_name(k.node) == "com.microsoft.FastGelu":
            slope = math.sqrt(2 / math.pi)
            return x * (0.5 + 0.5 * tanh_of(x * (0.044715 * slope * x * x + slope)))
        return 0.5 * x * (1.0 + erf_of(x * math.sqrt(0.5)))

    return formula


def quick_gelu(k: Kernel) -> Tensor:
    return k.operand(0) * sigmoid(k.operand(0) * k.attribute("alpha", 1.702))


def elu(k: Kernel) -> Tensor:
    """Elu or Selu."""
    x, b, is_selu = k.operand(0), k.low, k.node.op_type == "Selu"
    alpha = k.attribute("alpha", 1.6732631921768188 if is_selu else 1.0)
    gamma = k.attribute("gamma", 1.0507010221481323) if is_selu else 1.0
    return b.Where(x > 0.0, x, (b.Exp(x) - 1.0) * alpha) * gamma


def relu_without_nan(k: Kernel) -> Tensor:
    return k.wide.Where(k.operand(0) > 0.0, k.operand(0), 0.0)


def sign_without_nan(k: Kernel) -> Tensor:
    x = k.wide.wrap(k.operand(0))
    return (x > 0.0).cast(FLOAT) - (x < 0.0).cast(FLOAT)


def softmax(k: Kernel) -> Tensor:
    x, b, axis = k.operand(0), k.low, [k.attribute("axis", -1)]
    powers = exp(x - b.ReduceMax(x, axis))
    return powers / b.ReduceSum(powers, axis)


def rounded_times(count: int) -> Formula:
    """For a short formula in 16 bits with nothing in it that cancels or overflows."""

    def formula(k: Kernel) -> Tensor:
        result = k.exactly()
        for turn in range(1, count):
            shift = k.dither * 2 ** (-turn / count)  # each on a grid of its own
            result = k.wide.wrap(k.round(result * shift)) / shift
        return result

    return formula
