"""Ops that rearrange, repeat, cut or pad a tensor."""

from __future__ import annotations

from ampc.autodiff.rules.indexing import scatter_rows
from ampc.autodiff.shapes import (
    END,
    Size,
    entry,
    flip,
    in_fp32,
    inverse,
    pad,
    positions,
    reshape,
    reshape_like,
    size,
    sizes,
    sum_over,
    transpose,
    unbroadcast,
    zeros_like,
)
from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.shapes.symbolic import known_ints
from ampc.graph.tensors import FLOAT, INT64
from ampc.support.errors import AmpcError


@gradient_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshaping(op: Forward, dy: Tensor) -> Gradients:
    return reshape_like(dy, op.x)


@gradient_rule("Transpose")
def transposition(op: Forward, dy: Tensor) -> Gradients:
    order = op.attribute("perm")
    return op.b.Transpose(dy) if order is None else transpose(dy, inverse(order))


@gradient_rule("Expand")
def expand(op: Forward, dy: Tensor) -> Gradients:
    return unbroadcast(dy, op.x)


@gradient_rule("Tile")
def tile(op: Forward, dy: Tensor) -> Gradients:
    x, repeats = op.inputs
    shape: list[Size] = []
    copies = []
    for axis, length in enumerate(sizes(x)):
        if (number := entry(repeats, axis)) != 1:
            copies.append(len(shape))
            shape.append(number)
        shape.append(length)
    return sum_over(reshape(dy, *shape), copies, keep=False)


@gradient_rule("Concat")
def concat(op: Forward, dy: Tensor) -> Gradients:
    b, axis = op.b, op.attribute("axis")
    lengths = b.vector(*(size(x, axis) for x in op.inputs))
    return b.multi("Split", len(op.inputs), dy, lengths, axis=axis)


@gradient_rule("Split")
def split(op: Forward, *given: Tensor | None) -> Gradients:
    found = dict(enumerate(given))
    parts = [found.get(i) or zeros_like(op.b.wrap(y)) for i, y in enumerate(op.node.outputs)]
    return op.b.Concat(*parts, axis=op.attribute("axis", 0))


@gradient_rule("Slice")
def slicing(op: Forward, dy: Tensor) -> Gradients:
    b, (x, starts, ends, *_), steps = op.b, op.inputs, op.optional(4)
    if not isinstance(number := starts.shape[0], int):
        raise AmpcError("its axes are known only at run time")
    firsts: dict[int, Size] = {}
    strides: dict[int, int] = {}
    for index, axis in enumerate(op.axes(3) or range(number)):
        start, end = entry(starts, index), entry(ends, index)
        step, length = 1 if steps is None else entry(steps, index), size(x, axis)
        if isinstance(step, int) and step > 0:
            firsts[axis], strides[axis] = _first_taken(start, length), step
        elif start == step == -1 and isinstance(end, int) and end <= -(2**31) + 1:
            dy = flip(dy, [axis])
        else:
            bounds = (b.vector(start), b.vector(end), [0], b.vector(step))
            dy = scatter_rows(dy, b.Slice(positions(b, length), *bounds), axis, length, unique=True)
    dy = _interleave_zeros(dy, {axis: step for axis, step in strides.items() if step > 1})
    return pad(dy, {a: (n, _minus(size(x, a) - size(dy, a), n)) for a, n in firsts.items()})


def _minus(left: Size, right: Size) -> Size:
    return left if right == 0 else left - right


def _first_taken(start: Size, length: Size) -> Size:
    if isinstance(start, Tensor):
        b = start.builder
        return b.Min(b.Max(b.Where(start < 0, start + length, start), 0), length)
    if isinstance(length, int):
        return slice(start, END).indices(length)[0]
    if start == 0:
        return 0
    return length.builder.Min(length, start) if start > 0 else length.builder.Max(length + start, 0)


def _interleave_zeros(x: Tensor, strides: dict[int, int]) -> Tensor:
    """Follow each entry along an axis with one zero fewer than that axis's stride."""
    if not strides:
        return x
    lengths = sizes(x)
    added = {axis + 1 + n: strides[axis] for n, axis in enumerate(sorted(strides))}
    spaced = pad(x.builder.Unsqueeze(x, list(added)), {a: (0, n - 1) for a, n in added.items()})
    return reshape(spaced, *(n * strides.get(axis, 1) for axis, n in enumerate(lengths)))


@gradient_rule("Pad")
def padding(op: Forward, dy: Tensor) -> Gradients:
    b, (x, pads, *_), mode = op.b, op.inputs, op.attribute("mode", "constant")
    if mode == "constant":
        stated = known_ints(pads.value)
        dx = b.Pad(dy, -pads if stated is None else [-n for n in stated], None, op.optional(3))
        if not op.needs(2):
            return dx
        border = b.Pad(zeros_like(x), pads, 1, op.optional(3))
        return dx, None, reshape_like(b.ReduceSum(dy * border), op.inputs[2])
    axes = op.axes(3) or range(x.rank)
    for index, axis in enumerate(axes):
        widths = entry(pads, index), entry(pads, index + len(axes))
        if widths != (0, 0):  # padding the positions shows where each entry came from
            source = in_fp32(positions(b, size(x, axis)), "holds positions").cast(FLOAT)
            origins = source.builder.Pad(source, b.vector(*widths), mode=mode).cast(INT64)
            dy = scatter_rows(dy, origins, axis, size(x, axis))
    return dy


@gradient_rule("Trilu", "ReverseSequence")
def self_adjoint(op: Forward, dy: Tensor) -> Gradients:
    return op.b.op(op.node.op_type, dy, op.optional(1), **op.node.attributes)


@gradient_rule("DepthToSpace")
def depth_to_space(op: Forward, dy: Tensor) -> Gradients:
    block = op.attribute("blocksize")
    if op.attribute("mode", "DCR") == "DCR":
        return op.b.SpaceToDepth(dy, blocksize=block)
    height, width = sizes(op.x, 2)
    blocks = reshape(dy, *sizes(dy, 0, 2), height, block, width, block)
    return reshape_like(transpose(blocks, [0, 1, 3, 5, 2, 4]), op.x)


@gradient_rule("SpaceToDepth")
def space_to_depth(op: Forward, dy: Tensor) -> Gradients:
    return op.b.DepthToSpace(dy, blocksize=op.attribute("blocksize"), mode=op.attribute("mode"))
