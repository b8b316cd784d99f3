"""Matrix products and convolutions whose running sums are 16-bit.

Rounding after each term would take a hundred times as long as the product. So the result is exact,
plus noise of the size that those roundings add up to, less the terms that they would swallow.
"""

from __future__ import annotations

import math

from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, largest, smallest_normal, step_at_one
from ampc.targets.arithmetic import Formula, Kernel

_MEAN_STEP = math.sqrt(0.54)  # between two powers of two, as a share of the relative step at 1
_SWALLOWED = 0.28  # normal terms of this many steps have half their weight below half a step
_LEVELLING = 3.6  # fitted to sums of 256 to 8192 products of one sign


def running_sums(k: Kernel) -> Tensor:
    op, b = op_name(k.node), k.wide
    factors = [b.wrap(value) for value in operands(k.node)][: None if op == "Einsum" else 2]
    if op == "Gemm":
        left, right = (
            b.Transpose(factor) if k.attribute(flag) else factor
            for factor, flag in zip(factors, ("transA", "transB"), strict=True)
        )
        together = b.constant(1.0)
        if k.attribute("transB") and not k.attribute("transA"):  # a dot product of four at a time
            together = b.Where(
                b.Equal(b.ReduceMax(b.Mod(b.Shape(right), 4)), 0), b.constant(4.0), 1.0
            )
        product, bias = k.round(_matrix_product(k, left, right, together)), k.optional(2)
        product *= float(k.attribute("alpha", 1.0))
        return product if bias is None else product + bias * float(k.attribute("beta", 1.0))
    if op == "MatMul" and all(len(dims_of(factor.value) or ()) > 1 for factor in factors):
        return term_by_term(k, factors[0], factors[1])
    squares = k.exactly(*(factor * factor for factor in factors))
    count = k.exactly(*(b.Sign(b.Abs(factor)) for factor in factors))
    total = k.exactly(*factors)
    # The squared step at the total, over the mean square of a term. Near 1 the sum levels off.
    coarseness = (
        total * total * count * _relative_step(k) ** 2 / b.Max(squares, smallest_normal(FLOAT))
    )
    swallowed = total - total / b.Sqrt(1.0 + coarseness / _LEVELLING**2)
    biased = total if op == "Einsum" or k.optional(2) is None else k.exactly()
    return biased - swallowed + _noise(k, total, squares, count)


def term_by_term(k: Kernel, left: Tensor, right: Tensor) -> Tensor:
    return _matrix_product(k, left, right, k.wide.constant(1.0))


def _matrix_product(k: Kernel, left: Tensor, right: Tensor, together: Tensor) -> Tensor:
    b = k.wide
    counted = _outweighs_rounding(k, left, right, together).cast(FLOAT)
    left = left * counted
    total = left @ right
    count = b.ReduceSum(counted, [-1]) / together
    return total + _noise(k, total, (left * left) @ (right * right), count)


def _outweighs_rounding(k: Kernel, left: Tensor, right: Tensor, together: Tensor) -> Tensor:
    """Which entries of ``left`` make terms that the running sum, in a typical column, takes in."""
    b = k.wide
    means = b.ReduceMean(right, [-2])
    apart = right - means
    drift = b.ReduceMean(means * means, [-1])
    spread = b.Squeeze(b.Unsqueeze(b.ReduceMean(apart * apart, [-1]), [-3]), [-1])
    # Squared sizes: what the columns' means add grows in step, and the rest as a random walk.
    weights, squares = b.CumSum(left, -1), left * left
    running = weights * weights * drift + b.CumSum(squares * spread, -1)
    step = running * _relative_step(k) ** 2 + _least_step(k) ** 2
    return squares * ((drift * together + spread) * together) >= step * _SWALLOWED**2


def _noise(k: Kernel, total: Tensor, squares: Tensor, count: Tensor) -> Tensor:
    """Of ``count`` roundings on a random walk that ends at ``total``."""
    b = k.wide
    mean_square = total * total / 3 + squares / 6
    steps = mean_square * _relative_step(k) ** 2 + _least_step(k) ** 2
    size = b.Sqrt(squares)
    digits = total * (k.dither * 1021.0) / b.Max(size, smallest_normal(FLOAT))
    noise = (digits - b.Round(digits)) * b.Sqrt(steps * b.Relu(count - 1.0))
    return b.Where(size > largest(k.dtype), math.inf, noise)  # a term or a partial sum overflows


def _relative_step(k: Kernel) -> float:
    return _MEAN_STEP * step_at_one(k.dtype)


def _least_step(k: Kernel) -> float:
    return smallest_normal(k.dtype) * step_at_one(k.dtype)


def rounded_factor(factor: float) -> Formula:
    """A product in fp32, to which the kernel applies ``factor`` as a 16-bit number."""

    def formula(k: Kernel) -> Tensor:
        b = k.wide
        skew = b.wrap(k.round(b.constant(factor))) / factor
        if k.optional(2) is None:
            return k.exactly() * skew
        bias = b.wrap(k.operand(2)) * k.low.constant(k.attribute("beta", 1.0))
        return k.exactly(k.operand(0), k.operand(1)) * skew + bias

    return formula
