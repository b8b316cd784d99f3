"""What a model does with an input, which says what values are valid for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph.control_flow import Read, ties
from ampc.graph.query import attribute, element_type, op_name, operand, results
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.tensors import FLOATS, scalar_constant

_MOVES = {
    "Cast", "Clip", "Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "Pad", "Reshape", "SequenceAt", "Slice", "Split", "SplitToSequence", "Squeeze",
    "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
_ORDERINGS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_EMBEDDING = "com.microsoft.EmbedLayerNormalization"
_TABLES = {
    ("Gather", 1): (0, 0),
    ("GatherElements", 1): (0, 0),
    ("ScatterElements", 1): (0, 0),
    ("com.microsoft.GatherBlockQuantized", 1): (0, 0),
    ("ai.onnx.ml.ArrayFeatureExtractor", 1): (0, -1),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    (_EMBEDDING, 0): (2, 0),
    (_EMBEDDING, 1): (4, 0),
    (_EMBEDDING, 8): (3, 0),
}
"""From an op and its operand of indices to the operand and the default axis that they index."""
_CACHES = {
    "Attention": (4, 5),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
}
_MASK_FILL = 1000  # `(1 - x) * fill` with a fill at least this large turns a 0/1 mask into a bias


class Table(NamedTuple):
    """The input, times ``scale`` plus ``offset``, indexes an axis of ``rows``."""

    rows: Dim
    scale: float
    offset: float
    stored: ir.Value | None = None
    """The table, if it is a float constant whose first axis is the one."""


@dataclass
class Uses:
    tables: list[Table] = field(default_factory=list)
    lengths: list[Dim] = field(default_factory=list)
    """The axes along which the input counts valid positions."""
    is_mask: bool = False
    bounds_range: bool = False
    """If so even a float must be whole, or rounding would change how long the range is."""
    cache_axis: int | None = None
    """The axis along which the model appends to the input, so that it may be empty."""


def uses_of(source: ir.Value) -> Uses:
    """Follows ``source`` through data movement and arithmetic with constants, into subgraphs."""
    uses = Uses(cache_axis=_cache_axis(source))
    seen, pending = {source}, [(source, 1.0, 0.0)]
    while pending:
        value, scale, offset = pending.pop()
        uses.is_mask |= abs(scale) >= _MASK_FILL and offset == -scale
        for node, position in value.uses():
            _record(uses, node, position, scale, offset)
            for follower, times, plus in _followers(node, position):
                if follower not in seen:
                    seen.add(follower)
                    pending.append((follower, scale * times, offset * times + plus))
    return uses


def _dim(value: ir.Value | None, axis: int) -> Dim:
    dims = dims_of(value) or ()
    return dims[axis] if -len(dims) <= axis < len(dims) else None


def _cache_axis(source: ir.Value) -> int | None:
    for node, position in source.uses():
        if op_name(node) == "Concat" and len(node.inputs) > 1 and position == 0:
            return int(attribute(node, "axis", 1))
        if position in _CACHES.get(op_name(node), ()):
            return 2
    return None


def _record(uses: Uses, node: ir.Node, position: int, scale: float, offset: float) -> None:
    op = op_name(node)
    other = operand(node, 1 - position) if position < 2 else None
    if (op, position) in _TABLES:
        table, axis = _TABLES[op, position]
        source, axis = operand(node, table), attribute(node, "axis", axis)
        is_stored = op in ("Gather", _EMBEDDING) and axis == 0 and element_type(source) in FLOATS
        stored = source if is_stored and source and source.const_value is not None else None
        uses.tables.append(Table(_dim(source, axis), scale, offset, stored))
    elif (op, position) == ("OneHot", 0) and (depth := scalar_constant(other)):
        uses.tables.append(Table(int(depth), scale, offset))
    elif op in ("LSTM", "GRU", "RNN") and position == 4:
        uses.lengths.append(_dim(operand(node, 0), attribute(node, "layout", 0)))
    elif (op, position) == ("ReverseSequence", 1):
        uses.lengths.append(_dim(other, attribute(node, "time_axis", 0)))
    elif op in _ORDERINGS and scalar_constant(other) is None:
        uses.lengths.append(_dim(other, -1))
    elif op == "Equal" and (classes := _class_count(other)):
        uses.tables.append(Table(classes, scale, offset))
    elif op == "Range":
        uses.bounds_range = True
    elif op == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
        uses.is_mask |= scale in (1, -1)


def _class_count(value: ir.Value | None) -> int | None:
    """The length of a constant ``0, 1, 2...``, with which labels are compared to be one-hot."""
    tensor = None if value is None else value.const_value
    if tensor is None or not tensor.dtype.is_integer() or tensor.size < 2:
        return None
    return tensor.size if tensor.numpy().ravel().tolist() == list(range(tensor.size)) else None


def _followers(node: ir.Node, position: int) -> Iterator[tuple[ir.Value, float, float]]:
    """The values that hold an operand's numbers, each with a factor and an addend."""
    op = op_name(node)
    is_move = op in _MOVES and position == 0 and attribute(node, "to") != ir.DataType.BOOL
    if is_move or op in ("Concat", "Min", "Max") or (op == "Where" and position > 0):
        yield from ((value, 1, 0) for value in results(node))
    elif op in _ARITHMETIC:
        number = scalar_constant(operand(node, 1 - position))
        if number is not None and op in ("Add", "Sub"):
            sign = -1 if op == "Sub" else 1
            yield node.outputs[0], *((1, sign * number) if position == 0 else (sign, number))
        elif number and (op == "Mul" or position == 0):
            yield node.outputs[0], number if op == "Mul" else 1 / number, 0
    else:
        for tie in ties(node):
            if Read(node, position) in tie.reads:
                yield tie.defined[0], 1, 0
