"""Matrix products and Einsum."""

from __future__ import annotations

import string

import onnx_ir as ir

from ampc.autodiff.shapes import (
    assume_shape,
    count,
    expand_like,
    identity_matrix,
    reshape,
    reshape_like,
    size,
    sizes,
    transpose,
    unbroadcast,
    unsqueeze,
)
from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph.builder import Tensor


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@gradient_rule("MatMul")
def matmul(op: Forward, dy: Tensor) -> Gradients:
    b, (left, right) = op.b, op.inputs
    if right.rank == 2:  # a layer's weight: one product over all rows, with no sum after it
        rows, d_rows = b.Flatten(left, axis=-1), b.Flatten(dy, axis=-1)
        return reshape_like(b.Gemm(d_rows, right, transB=1), left), b.Gemm(rows, d_rows, transA=1)
    if left.rank > 3 and None not in left.shape and left.shape[:-2] == right.shape[:-2]:
        # Attention. The runtime folds a swap into its product, unless it first merges the swap
        # with the Transpose that split the heads; a view between the two prevents that.
        lefts, rights, dys = map(_as_matrices, (left, right, dy))
        return reshape_like(dys @ _swapped(rights), left), reshape_like(
            _swapped(lefts) @ dys, right
        )
    if right.rank == 1:
        dy, right = unsqueeze(dy, [-1]), unsqueeze(right, [1])
    if left.rank == 1:
        dy, left = unsqueeze(dy, [-2]), unsqueeze(left, [0])
    d_left = _sum_batches(dy @ _swapped(right), dy, left)
    d_right = _sum_batches(_swapped(left) @ dy, dy, right)
    return [
        gradient if gradient.rank == x.rank else reshape_like(gradient, x)
        for gradient, x in zip((d_left, d_right), op.inputs, strict=True)
    ]


def _as_matrices(x: Tensor) -> Tensor:
    return reshape(x, count(x, range(x.rank - 2)), *sizes(x, -2))


def _sum_batches(product: Tensor, dy: Tensor, operand: Tensor) -> Tensor:
    known = ir.Value(shape=ir.Shape([*dy.shape[:-2], *operand.shape[-2:]]))
    return unbroadcast(assume_shape(product, known), operand)


@gradient_rule("Gemm")
def gemm(op: Forward, dy: Tensor) -> Gradients:
    b, (left, right, *bias) = op.b, op.inputs
    flip_left, flip_right = op.attribute("transA", 0), op.attribute("transB", 0)
    alpha = op.attribute("alpha")
    d_left = (
        b.Gemm(right, dy, transA=flip_right, transB=1, alpha=alpha)
        if flip_left
        else b.Gemm(dy, right, transB=1 - flip_right, alpha=alpha)
    )
    d_right = (
        b.Gemm(dy, left, transA=1, transB=flip_left, alpha=alpha)
        if flip_right
        else b.Gemm(left, dy, transA=1 - flip_left, alpha=alpha)
    )
    return [d_left, d_right, *(unbroadcast(dy, c) * op.attribute("beta", 1.0) for c in bias)]


@gradient_rule("Einsum")
def einsum(op: Forward, dy: Tensor) -> Gradients:
    terms, result = _spell_out(op.attribute("equation"), [x.rank for x in op.inputs])
    named = list(zip(terms, op.inputs, strict=True))
    return [
        _einsum_operand(term, x, [(result, dy), *named[:index], *named[index + 1 :]])
        if op.needs(index)
        else None
        for index, (term, x) in enumerate(named)
    ]


def _spell_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with letters in place of ellipses."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = inputs.split(",")
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(widths)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, widths, strict=True)]
    return terms, result.replace("...", spare)


def _einsum_operand(term: str, x: Tensor, factors: list[tuple[str, Tensor]]) -> Tensor:
    b = x.builder
    spare = (c for c in string.ascii_letters if all(c not in t for t in (term, *dict(factors))))
    labels = ""
    for axis, label in enumerate(term):
        if label in labels:  # a diagonal
            twin = next(spare)
            factors = [*factors, (label + twin, identity_matrix(b, size(x, axis), x.dtype))]
            label = twin
        labels += label
    present = "".join(t for t, _ in factors)
    kept = "".join(label for label in labels if label in present)
    scalars = [factor for t, factor in factors if not t]
    shaped = [(t, factor) for t, factor in factors if t]
    if shaped:
        equation = f"{','.join(t for t, _ in shaped)}->{kept}"
        scalars.append(b.Einsum(*(factor for _, factor in shaped), equation=equation))
    gradient = scalars.pop()
    for scalar in scalars:
        gradient = gradient * scalar
    gradient = unsqueeze(gradient, [axis for axis, c in enumerate(labels) if c not in kept])
    return unbroadcast(expand_like(gradient, x), x)
