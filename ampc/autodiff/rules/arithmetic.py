"""Elementwise arithmetic, selection and elementary functions."""

from __future__ import annotations

import math

from ampc.autodiff.attention import guard_of
from ampc.autodiff.rules.activations import self_gated
from ampc.autodiff.shapes import assume_shape, unbroadcast
from ampc.autodiff.table import Forward, Gradients, gradient_rule, has_built_in_rule
from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, produced_by
from ampc.graph.tensors import scalar_constant


@gradient_rule("Identity")
def identity(op: Forward, dy: Tensor) -> Gradients:
    return dy


@gradient_rule("Cast", "CastLike")
def cast(op: Forward, dy: Tensor) -> Gradients:
    return dy.cast(op.x.dtype) if op.needs(0) else None


@gradient_rule("Add", "Sum", broadcasts=True)
def add(op: Forward, dy: Tensor) -> Gradients:
    return [dy] * len(op.inputs)


@gradient_rule("Sub")
def sub(op: Forward, dy: Tensor) -> Gradients:
    left, right = op.inputs
    return unbroadcast(dy, left), -unbroadcast(dy, right)


@gradient_rule("Mul", broadcasts=True)
def mul(op: Forward, dy: Tensor) -> Gradients:
    left, right = op.inputs
    if left.value is right.value:
        return dy * 2.0 * left
    return self_gated(op, dy) or (dy * right, dy * left)


@gradient_rule("Div")
def div(op: Forward, dy: Tensor) -> Gradients:
    top, bottom = op.inputs
    share = assume_shape(dy / bottom, op.y.value)
    d_bottom = -unbroadcast(assume_shape(share * op.y, op.y.value), bottom)  # with no square
    return unbroadcast(share, top), d_bottom


@gradient_rule("Mod", broadcasts=True)
def mod(op: Forward, dy: Tensor) -> Gradients:
    return dy, dy * op.b.Round((op.y - op.x) / op.inputs[1])


@gradient_rule("Pow", broadcasts=True)
def power(op: Forward, dy: Tensor) -> Gradients:
    b, (x, exponent) = op.b, op.inputs
    d_x = d_exponent = None
    fixed = scalar_constant(exponent.value)
    if op.needs(0) and fixed is None:
        p = exponent.cast(x.dtype)
        d_x = dy * p * b.Pow(x, b.Where(b.Equal(p, 0), 1, p) - 1)
    elif op.needs(0) and fixed:
        d_x = dy * fixed
        if fixed in (2, 3):
            d_x = d_x * x if fixed == 2 else d_x * x * x
        elif fixed != 1:
            d_x = d_x * b.Pow(x, fixed - 1)
    if op.needs(1):
        base = x.cast(exponent.dtype)
        d_exponent = (dy * op.y).cast(base.dtype) * b.Log(b.Where(b.Equal(base, 0), 1, base))
    return d_x, d_exponent


@gradient_rule("Max", "Min", broadcasts=True)
def extremum(op: Forward, dy: Tensor) -> Gradients:
    """The first operand wins a tie. Comparing with the result would fail once that is rounded."""
    b, (best, *others) = op.b, op.inputs
    takes_lead = []
    for other in others:
        takes_lead.append(other > best if op.node.op_type == "Max" else other < best)
        best = b.op(op.node.op_type, best, other)
    gradients = []
    for leads in reversed(takes_lead):
        gradients.append(b.Where(leads, dy, 0))
        dy = b.Where(leads, 0, dy)
    return [dy, *reversed(gradients)]


@gradient_rule("Where", broadcasts=True)
def where(op: Forward, dy: Tensor) -> Gradients:
    if marks.FILLS_MASK in op.node.meta and "Add" in map(op_name, marks.lineage(op.node)):
        return None, dy, None  # as through the Add of a mask that it stands for
    softmax = produced_by(op.node.inputs[2], "Softmax")
    if softmax and has_built_in_rule(softmax) and guard_of(softmax.outputs[0]) is op.node:
        return None, None, dy  # the softmax's rule multiplies those rows by zero
    return None, op.b.Where(op.x, dy, 0), op.b.Where(op.x, 0, dy)


@gradient_rule("Clip", broadcasts=True)
def clip(op: Forward, dy: Tensor) -> Gradients:
    b, x, low, high = op.b, op.x, op.optional(1), op.optional(2)
    d_low = d_high = None
    if high is not None:
        above = (x if low is None else b.Max(x, low)) > high
        d_high, dy = b.Where(above, dy, 0), b.Where(above, 0, dy)
    if low is not None:
        below = x < low
        d_low, dy = b.Where(below, dy, 0), b.Where(below, 0, dy)
    return [dy, d_low, d_high][: len(op.node.inputs)]


@gradient_rule("Neg")
def neg(op: Forward, dy: Tensor) -> Gradients:
    return -dy


@gradient_rule("Abs")
def absolute(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.b.Sign(op.x)


@gradient_rule("Reciprocal")
def reciprocal(op: Forward, dy: Tensor) -> Gradients:
    return -(dy * op.y) * op.y


@gradient_rule("Sqrt")
def sqrt(op: Forward, dy: Tensor) -> Gradients:
    return dy * 0.5 / op.y


@gradient_rule("Exp")
def exp(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.y


@gradient_rule("Log")
def log(op: Forward, dy: Tensor) -> Gradients:
    return dy / op.x


@gradient_rule("Erf")
def erf(op: Forward, dy: Tensor) -> Gradients:
    return dy * (op.b.Exp(-op.x * op.x) * (2 / math.sqrt(math.pi)))


@gradient_rule("Sin")
def sin(op: Forward, dy: Tensor) -> Gradients:
    return dy * op.b.Cos(op.x)


@gradient_rule("Cos")
def cos(op: Forward, dy: Tensor) -> Gradients:
    return -dy * op.b.Sin(op.x)


@gradient_rule("Tan")
def tan(op: Forward, dy: Tensor) -> Gradients:
    return dy + dy * op.y * op.y


@gradient_rule("Asin", "Acos")
def arcsine(op: Forward, dy: Tensor) -> Gradients:
    return (dy if op.node.op_type == "Asin" else -dy) / op.b.Sqrt((1 - op.x) * (1 + op.x))


@gradient_rule("Atan")
def atan(op: Forward, dy: Tensor) -> Gradients:
    return dy / (1 + op.x * op.x)


@gradient_rule("Sinh")
def sinh(op: Forward, dy: Tensor) -> Gradients:
    return dy * ((op.b.Exp(op.x) + op.b.Exp(-op.x)) * 0.5)


@gradient_rule("Cosh")
def cosh(op: Forward, dy: Tensor) -> Gradients:
    return dy * (op.y * op.b.Tanh(op.x))


@gradient_rule("Asinh")
def asinh(op: Forward, dy: Tensor) -> Gradients:
    return dy / op.b.Sqrt(op.x * op.x + 1)


@gradient_rule("Acosh")
def acosh(op: Forward, dy: Tensor) -> Gradients:
    return dy / op.b.Sqrt(op.x - 1) / op.b.Sqrt(op.x + 1)


@gradient_rule("Atanh")
def atanh(op: Forward, dy: Tensor) -> Gradients:
    return dy / ((1 - op.x) * (1 + op.x))
