"""The norm of the gradients, and whether all are finite, in few passes and without float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ampc.graph.builder import Builder, Tensor
from ampc.training.buckets import join, split
from ampc.training.scaling import is_finite

_LONGEST_ROW, _SHORTEST_ROW = 2**13, 2**6

_SHRINKS_SQUARES = 2.0**-80
"""Times this, the squares of 2**31 finite numbers have a finite sum."""
_SHRINKS_SUMS = 2.0**-40
"""Times this, 2**39 finite numbers have a finite sum."""


@dataclass(frozen=True)
class Gradient:
    """A flat fp32 gradient."""

    tensor: Tensor
    is_bounded: bool
    """Whether it was fp16, so that its squares cannot overflow a sum."""


def norm(b: Builder, flat: Tensor) -> Tensor:
    """A scalar, which is infinite if the squares overflow."""
    return b.Sqrt(_total(b, _squares(b, _blocks(b, flat))))


def norm_and_finite(b: Builder, gradients: Sequence[Gradient]) -> tuple[Tensor, Tensor]:
    """Their joint norm, which is infinite if the squares overflow, and whether all are finite."""
    squares, witnesses = [], []
    for gradient in gradients:
        blocks = _blocks(b, gradient.tensor)
        own = _squares(b, blocks)
        squares += own
        witnesses += own if gradient.is_bounded else [_shrunk_sums(b, block) for block in blocks]
    joint = b.Sqrt(_total(b, squares))
    if all(gradient.is_bounded for gradient in gradients):
        return joint, is_finite(joint)
    return joint, is_finite(b.Abs(_total(b, witnesses)))


def shrink_for(plain_norm: Tensor) -> Tensor:
    """1 where a norm is finite. Elsewhere, a factor that makes it so if the elements are."""
    return plain_norm.builder.Where(is_finite(plain_norm), 1.0, _SHRINKS_SQUARES)


def shrunk_norm(
    b: Builder, gradients: Sequence[Gradient]
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """The joint norm times a factor, that factor (None for 1), and each gradient times it.

    This norm is finite exactly if every element is. A bounded gradient is returned as it is.
    """
    squares = [_squares(b, _blocks(b, gradient.tensor)) for gradient in gradients]
    plain = _total(b, [part for own in squares for part in own])
    if all(gradient.is_bounded for gradient in gradients):
        return b.Sqrt(plain), None, [gradient.tensor for gradient in gradients]
    shrink, tensors, bounded, again = shrink_for(plain), [], [], []
    for gradient, own in zip(gradients, squares, strict=True):
        if gradient.is_bounded:
            tensors.append(gradient.tensor)
            bounded += own
        else:
            tensors.append(gradient.tensor * shrink)
            again += _squares(b, _blocks(b, tensors[-1]))
    again += [join(b, bounded) * (shrink * shrink)] if bounded else []
    return b.Sqrt(_total(b, again)), shrink, tensors


def _blocks(b: Builder, flat: Tensor) -> list[Tensor]:
    """A long vector as a matrix, and what is left over; a short one as it is.

    Rows are reduced in parallel, and one fp32 sum of millions of squares would lose the small ones.
    """
    (size,) = flat.shape
    assert isinstance(size, int)
    if size <= _LONGEST_ROW:
        return [flat]
    widths = (width for width in range(_LONGEST_ROW, _SHORTEST_ROW - 1, -1) if size % width == 0)
    width = next(widths, _LONGEST_ROW)
    rows, rest = divmod(size, width)
    body, *tail = split(b, flat, [rows * width, rest] if rest else [size])
    return [b.Reshape(body, [rows, width]), *tail]


def _squares(b: Builder, blocks: Sequence[Tensor]) -> list[Tensor]:
    """Short vectors with the sum of the squares of ``blocks``. ReduceL2 is slow on CUDA."""
    return [x * x if x.rank == 1 else b.ReduceSumSquare(x, [1], keepdims=0) for x in blocks]


def _shrunk_sums(b: Builder, block: Tensor) -> Tensor:
    """A short vector that is finite exactly if ``block`` is, and whose sum cannot overflow."""
    if block.rank == 1:
        return block * _SHRINKS_SUMS
    return b.Reshape(_column_sums(b, block, _SHRINKS_SUMS), [-1])


def _total(b: Builder, vectors: Sequence[Tensor]) -> Tensor:
    return b.Reshape(_column_sums(b, b.Reshape(join(b, vectors), [-1, 1]), 1.0), [])


def _column_sums(b: Builder, matrix: Tensor, weight: float) -> Tensor:
    """By a product: CUDA's ReduceSum adds in any order here, and ranks must agree on each bit."""
    return b.Expand(weight, [1, matrix.shape[0]]) @ matrix
