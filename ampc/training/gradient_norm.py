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
    return b.Sqrt(_repeatable_total(b, _all_squares(b, flat)))


def norm_and_finite(
    b: Builder, gradients: Sequence[Gradient], backs_off: bool
) -> tuple[Tensor, Tensor]:
    """Their joint norm, which is infinite if the squares overflow, and whether all are finite.

    Telling a huge number from infinity takes two more passes. A long gradient is spared those if
    the loss scale ``backs_off`` on overflow, which is then the right answer to either.
    """
    squares, witnesses = [], []
    for gradient in gradients:
        for block in _blocks(b, gradient.tensor):
            squares.append(_squares(b, block))
            is_enough = gradient.is_bounded or (backs_off and block.rank == 2)
            witnesses.append(squares[-1] if is_enough else _shrunk_sums(b, block))
    joint = b.Sqrt(_total(b, squares))
    if witnesses == squares:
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
    squares = [_all_squares(b, gradient.tensor) for gradient in gradients]
    plain = [part for own in squares for part in own]
    if all(gradient.is_bounded for gradient in gradients):
        return (
            b.Sqrt(_repeatable_total(b, plain)),
            None,
            [gradient.tensor for gradient in gradients],
        )
    shrink, tensors, bounded, again = shrink_for(_total(b, plain)), [], [], []
    for gradient, own in zip(gradients, squares, strict=True):
        if gradient.is_bounded:
            tensors.append(gradient.tensor)
            bounded += own
        else:
            tensors.append(gradient.tensor * shrink)
            again += _all_squares(b, tensors[-1])
    again += [join(b, bounded) * (shrink * shrink)] if bounded else []
    return b.Sqrt(_repeatable_total(b, again)), shrink, tensors


def _blocks(b: Builder, flat: Tensor) -> list[Tensor]:
    """A long vector as a matrix, and what is left over; a short one as it is.

    Rows are reduced in parallel, and one fp32 sum of millions of squares would lose the small ones.
    """
    size = _length(flat)
    if size <= _LONGEST_ROW:
        return [flat]
    widths = (width for width in range(_LONGEST_ROW, _SHORTEST_ROW - 1, -1) if size % width == 0)
    width = next(widths, _LONGEST_ROW)
    rows, rest = divmod(size, width)
    body, *tail = split(b, flat, [rows * width, rest] if rest else [size])
    return [b.Reshape(body, [rows, width]), *tail]


def _squares(b: Builder, block: Tensor) -> Tensor:
    """A short vector with the sum of the block's squares. ReduceL2 is slow on CUDA."""
    return block * block if block.rank == 1 else b.ReduceSumSquare(block, [1], keepdims=0)


def _all_squares(b: Builder, flat: Tensor) -> list[Tensor]:
    return [_squares(b, block) for block in _blocks(b, flat)]


def _shrunk_sums(b: Builder, block: Tensor) -> Tensor:
    """A short vector that is finite exactly if ``block`` is, and whose sum cannot overflow."""
    shrunk = block * _SHRINKS_SUMS
    return shrunk if block.rank == 1 else b.ReduceSum(shrunk, [1], keepdims=0)


def _total(b: Builder, vectors: Sequence[Tensor]) -> Tensor:
    return b.ReduceSum(join(b, vectors), keepdims=0)


def _repeatable_total(b: Builder, vectors: Sequence[Tensor]) -> Tensor:
    """For a clip, on whose every bit ranks must agree. CUDA adds up one long row in any order."""
    padding = [b.constant([0.0])] * (sum(map(_length, vectors)) % 2)
    halves = b.Reshape(join(b, [*vectors, *padding]), [2, -1])
    return b.ReduceSum(b.ReduceSum(halves, [1], keepdims=0), keepdims=0)


def _length(vector: Tensor) -> int:
    (length,) = vector.shape
    assert isinstance(length, int)
    return length
