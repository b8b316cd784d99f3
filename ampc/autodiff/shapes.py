"""What rules share: giving a gradient the shape of its value, with static or dynamic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.shapes.dims import Dim, dims_of, product
from ampc.graph.shapes.size import is_never_one
from ampc.graph.shapes.symbolic import contents, known_ints
from ampc.graph.tensors import INT64, SMALL
from ampc.support.errors import AmpcError

Size = int | Tensor
"""A number, or an int64 vector of one that is computed from shapes."""

END = 2**63 - 1


def in_fp32(tensor: Tensor, reason: str) -> Tensor:
    """``tensor``, with operators whose nodes are never lowered to 16 bits."""
    return tensor.builder.noting({marks.KEEP_FP32: reason}).wrap(tensor)


def assume_shape(tensor: Tensor, like: ir.Value) -> Tensor:
    """Record that ``tensor`` has the shape of ``like``, which inference cannot always tell."""
    known, wanted = dims_of(tensor.value), dims_of(like)
    if wanted is None or known == wanted:
        return tensor
    known = (None,) * len(wanted) if known is None else known
    pairs = list(zip(known, wanted, strict=False))
    if len(known) != len(wanted) or any(type(a) is type(b) is int and a != b for a, b in pairs):
        raise AmpcError(f"the gradient of {like.name!r} has shape {known}, not {wanted}")
    if tensor.value.producer() is not None:
        tensor.value.shape = ir.Shape([a if b is None else b for a, b in pairs])
    return tensor


def same_size(left: Dim, right: Dim) -> bool:
    return left is not None and left == right


def same_shape(left: Tensor, right: Tensor) -> bool:
    dims = dims_of(left.value)
    return dims is not None and None not in dims and dims == dims_of(right.value)


def size(x: Tensor, axis: int) -> Size:
    dim = x.shape[axis]
    return dim if isinstance(dim, int) else x.builder.size(x, axis)


def sizes(x: Tensor, start: int = 0, end: int | None = None) -> list[Size]:
    return [size(x, axis) for axis in range(x.rank)[start:end]]


def entry(vector: Tensor, index: int) -> Size:
    """One entry of an integer vector."""
    known = contents(vector.value)
    if known is not None and isinstance(number := known[index], int):
        return number
    return vector.builder.Slice(vector, [index], [index + 1]).cast(INT64)


def count(x: Tensor, axes: Sequence[int]) -> Size:
    """The product of some sizes."""
    total = product(x.shape[axis] for axis in axes)
    return total if isinstance(total, int) else times([size(x, axis) for axis in axes])


def times(factors: Sequence[Size]) -> Size:
    total: Size = 1
    for factor in sorted(factors, key=lambda item: isinstance(item, Tensor)):
        total = total * factor
    return total


def plus(length: Size, number: int) -> Size:
    return length + number if number else length


def divided(total: Size, parts: int) -> Size:
    return total // parts if isinstance(total, int) else total / parts


def reshape(x: Tensor, *parts: Size | Sequence[int]) -> Tensor:
    """One size may be -1, but only in an otherwise constant shape."""
    b = x.builder
    shape = b.vector(*parts)
    stated = known_ints(shape.value)
    return b.Reshape(x, shape, allowzero=None if stated is not None and 0 not in stated else 1)


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    if same_shape(x, like):
        return x
    return assume_shape(reshape(x, x.builder.shape(like)), like.value)


def expand_like(x: Tensor, like: Tensor) -> Tensor:
    return x if same_shape(x, like) else x.builder.Expand(x, x.builder.shape(like))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.builder.Unsqueeze(x, list(axes)) if axes else x


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.builder.Transpose(x, perm=list(order))


def move_axes(x: Tensor, sources: Sequence[int], start: int) -> Tensor:
    """Put the axes ``sources`` together from position ``start`` on."""
    rest = [axis for axis in range(x.rank) if axis not in sources]
    return transpose(x, [*rest[:start], *sources, *rest[start:]])


def inverse(order: Sequence[int]) -> list[int]:
    return [int(axis) for axis in np.argsort(order)]


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    n = len(axes)
    return x.builder.Slice(x, [-1] * n, [-END] * n, list(axes), [-1] * n) if axes else x


def pad(x: Tensor, widths: Mapping[int, tuple[Size, Size]], fill: float = 0.0) -> Tensor:
    """Widen, or with negative widths crop, the given axes."""
    pairs = [widths.get(axis, (0, 0)) for axis in range(x.rank)]
    if all(pair == (0, 0) for pair in pairs):
        return x
    b = x.builder
    return b.Pad(x, b.vector(*(p[0] for p in pairs), *(p[1] for p in pairs)), fill or None)


def zeros(b: Builder, shape: Tensor, dtype: ir.DataType) -> Tensor:
    return b.ConstantOfShape(shape, value=ir.Tensor(np.zeros(1, dtype.numpy())))


def zeros_like(x: Tensor) -> Tensor:
    return assume_shape(zeros(x.builder, x.builder.shape(x), x.dtype), x.value)


def positions(b: Builder, length: Size) -> Tensor:
    """0, 1, ... up to ``length``."""
    if isinstance(length, int) and length <= SMALL:
        return b.constant(np.arange(length), INT64)
    limit = b.constant(length, INT64) if isinstance(length, int) else b.Squeeze(length, [0])
    return b.Range(0, limit, 1)


def identity_matrix(b: Builder, length: Size, dtype: ir.DataType) -> Tensor:
    steps = positions(b, length)
    return b.Equal(unsqueeze(steps, [1]), steps).cast(dtype)


def sum_over(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return x.builder.ReduceSum(x, list(axes), keepdims=int(keep)) if axes else x


def divide_by_count(x: Tensor, number: Size) -> Tensor:
    if isinstance(number, int) and number <= 1024:
        return x * (1 / max(number, 1))
    wide = in_fp32(x, "divides by a count that 16 bits may not hold")
    b = wide.builder
    divided = wide / (number if isinstance(number, int) else b.Squeeze(number, [0]).cast(x.dtype))
    return x.builder.wrap(divided)


def per_channel(vector: Tensor, rank: int) -> Tensor:
    """A vector, shaped to broadcast along axis 1."""
    return unsqueeze(vector, range(1, rank - 1))


def channel_sum(x: Tensor) -> Tensor:
    return sum_over(x, [0, *range(2, x.rank)], keep=False)


def unbroadcast(gradient: Tensor, like: Tensor) -> Tensor:
    """Sum ``gradient`` over the axes along which ``like`` was broadcast to its shape."""
    b, full, dims = gradient.builder, dims_of(gradient.value), dims_of(like.value)
    if full is None or dims is None:
        raised = b.Expand(like, b.Shape(gradient) * 0 + 1)  # to the gradient's rank
        return _sum_where_single(gradient, like, b.Shape(raised))
    lead = len(full) - len(dims)
    padded = (1,) * lead + dims
    if any(_may_be_single(dim, whole) for dim, whole in zip(padded, full, strict=True)):
        return _sum_where_single(gradient, like, b.vector([1] * lead, b.shape(like)))
    axes = [axis for axis, dim in enumerate(padded) if dim == 1 and full[axis] != 1]
    if axes == list(range(lead)):
        return sum_over(gradient, axes, keep=False)
    total = sum_over(gradient, axes)
    return b.Squeeze(total, list(range(lead))) if lead else total


def _may_be_single(dim: Dim, whole: Dim) -> bool:
    if isinstance(dim, int) or whole == 1:
        return False
    return not (same_size(dim, whole) or is_never_one(dim))


def _sum_where_single(gradient: Tensor, like: Tensor, shape: Tensor) -> Tensor:
    b = gradient.builder
    axes = b.Reshape(b.NonZero(b.Equal(shape, 1)), [-1])
    total = b.ReduceSum(gradient, axes, noop_with_empty_axes=1)
    total.value.shape = None
    return reshape_like(total, like)
