"""The sizes that a model's weights imply for the open axes of its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from ampc.graph.query import attribute, nodes, op_name, operand, operands
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.tensors import small_constant

Place = tuple[ir.Value, int]
Demand = tuple[ir.Value, int, int]
"""A value, one of its axes, and the size that the axis must have."""

_BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "PRelu"}
)
_SAME_SHAPE = {
    "Abs", "BatchNormalization", "Cast", "Clip", "Dropout", "Elu", "Erf", "Exp", "Gelu",
    "GroupNormalization", "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization",
    "LayerNormalization", "LeakyRelu", "Log", "LogSoftmax", "LRN", "Neg", "Relu",
    "RMSNormalization", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh",
}  # fmt: skip
_WINDOWED = frozenset({"Conv", "MaxPool", "AveragePool"})
_SIGNAL_LENGTH = 8000


def implied_sizes(graph: ir.Graph) -> dict[Place, int]:
    """Sizes for axes of the graph's inputs, found by walking back from each node that fixes one."""
    found: dict[Place, int] = {}
    every = nodes(graph)
    demands = [demand for node in every for demand in _demands(node)]
    demands += (demand for node in every for demand in _wishes(node))
    pending = demands[::-1]
    while pending:
        value, axis, size = pending.pop()
        dims = dims_of(value)
        if dims is None or size < 1 or not -len(dims) <= axis < len(dims):
            continue
        axis %= len(dims)
        if not is_fixed(dims[axis]) and (value, axis) not in found:
            found[value, axis] = size
            if (producer := value.producer()) is not None:
                pending += _carried_back(producer, len(dims), axis, size)
    inputs = set(graph.inputs)
    return {place: size for place, size in found.items() if place[0] in inputs}


def is_fixed(dim: object) -> bool:
    return isinstance(dim, int) and dim >= 0


def _fixed(value: ir.Value | None, axis: int) -> int:
    """The size of an axis, or 0 if it is open."""
    dims = dims_of(value) or ()
    dim = dims[axis] if -len(dims) <= axis < len(dims) else None
    return max(dim, 0) if isinstance(dim, int) else 0


def _demands(node: ir.Node) -> Iterator[Demand]:
    op, first, second = op_name(node), operand(node, 0), operand(node, 1)
    if first is None or second is None:
        return
    if op == "Conv":
        yield first, 1, _fixed(second, 1) * attribute(node, "group", 1)
    elif op in ("ConvTranspose", "BatchNormalization", "InstanceNormalization"):
        yield first, 1, _fixed(second, 0)
    elif op in ("MatMul", "Gemm"):
        left = -2 if attribute(node, "transA") else -1
        right = -1 if attribute(node, "transB") or len(dims_of(second) or ()) == 1 else -2
        yield first, left, _fixed(second, right)
        yield second, right, _fixed(first, left)
    elif op in ("LSTM", "GRU", "RNN", "LayerNormalization", "RMSNormalization"):
        yield first, -1, _fixed(second, -1)
    elif op in _BROADCASTING:
        for other in operands(node):
            for axis in range(-len(dims_of(other) or ()), 0):
                if (size := _fixed(other, axis)) > 1:
                    yield from ((value, axis, size) for value in operands(node))


def _wishes(node: ir.Node) -> Iterator[Demand]:
    """A strided convolution over one channel starts a front end that shrinks audio many times."""
    if op_name(node) == "Conv" and len(dims_of(operand(node, 1)) or ()) == 3:
        signal = operands(node)[0]
        if _fixed(signal, 1) == 1 and attribute(node, "strides", [1])[0] > 1:
            yield signal, 2, _SIGNAL_LENGTH


def _carried_back(node: ir.Node, rank: int, axis: int, size: int) -> Iterator[Demand]:
    """What a node's inputs must be for an axis of its result to have ``size``."""
    op, inputs = op_name(node), operands(node)
    if op in _BROADCASTING:
        yield from ((value, axis - rank, size) for value in inputs)
    elif op in _SAME_SHAPE or (op in _WINDOWED and axis < (1 if op == "Conv" else 2)):
        yield inputs[0], axis, size
    elif op == "Transpose":
        yield inputs[0], attribute(node, "perm", range(rank)[::-1])[axis], size
    elif op in _WINDOWED and axis >= 2:
        yield inputs[0], axis, _before_window(node, rank - 2, axis - 2, size)
    elif op == "Concat" and attribute(node, "axis", 1) % rank == axis:
        open_parts = [value for value in inputs if not _fixed(value, axis)]
        if len(open_parts) == 1:
            yield open_parts[0], axis, size - sum(_fixed(value, axis) for value in inputs)
    elif op == "Unsqueeze":
        stored = small_constant(operand(node, 1))
        added = attribute(node, "axes") if stored is None else stored.ravel().tolist()
        if added is not None:
            yield inputs[0], axis - sum(index % rank < axis for index in added), size
    elif op in ("Flatten", "Reshape") and axis == rank - 1:
        yield from _before_flattening(inputs[0], dims_of(inputs[0]) or (), axis, size)


def _before_window(node: ir.Node, spatial: int, index: int, size: int) -> int:
    stride: int = attribute(node, "strides", [1] * spatial)[index]
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return size * stride
    kernel = attribute(node, "kernel_shape")
    width = kernel[index] if kernel else _fixed(operand(node, 1), index + 2)
    reach = (width - 1) * attribute(node, "dilations", [1] * spatial)[index] + 1
    padding = sum(attribute(node, "pads", [0] * 2 * spatial)[index::spatial])
    least: int = (size - 1) * stride + reach - padding
    is_round_size_valid = least <= size * stride < least + stride
    return size * stride if is_round_size_valid and not attribute(node, "ceil_mode") else least


def _before_flattening(value: ir.Value, dims: Dims, start: int, size: int) -> Iterator[Demand]:
    """Supposes that the open axes among those that were merged are equal, as an image's are."""
    merged = range(start, len(dims))
    open_axes = [axis for axis in merged if not is_fixed(dims[axis])]
    known = math.prod(_fixed(value, axis) or 1 for axis in merged)
    if open_axes:
        side = round((size / known) ** (1 / len(open_axes)))
        if known * side ** len(open_axes) == size:
            yield from ((value, axis, side) for axis in open_axes)
