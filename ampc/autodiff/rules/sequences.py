"""Sequences whose items are known in advance, as exporters write for splits and stacks."""

from __future__ import annotations

import onnx_ir as ir

from ampc.autodiff.shapes import plus, size
from ampc.autodiff.table import Forward, Gradients, expansion
from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, operand, operands, produced_by
from ampc.graph.symbolic import known_ints
from ampc.graph.tensors import INT64


def _items(sequence: ir.Value | None) -> list[ir.Value] | None:
    """The tensors of a sequence that was built by listing or appending them."""
    appended: list[ir.Value] = []
    while (node := produced_by(sequence, "SequenceInsert")) and operand(node, 2) is None:
        sequence, item = operands(node)
        appended.append(item)
    node = produced_by(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if node is None else operands(node) + appended[::-1]


@expansion("ConcatFromSequence")
def concat_from_sequence(op: Forward) -> Gradients:
    b, items, axis = op.b, _items(op.node.inputs[0]), op.attribute("axis")
    if not items:
        return None
    parts = [b.Unsqueeze(item, [axis]) if op.attribute("new_axis") else item for item in items]
    return b.Concat(*parts, axis=axis)


@expansion("SequenceAt")
def sequence_at(op: Forward) -> Gradients:
    b, (sequence, position) = op.b, operands(op.node)
    index, items = known_ints(position), _items(sequence)
    if index and items:
        return b.wrap(items[index[0]])
    split = produced_by(sequence, "SplitToSequence")
    if split is None:
        return None
    x, lengths, axis = b.wrap(operands(split)[0]), operand(split, 1), attribute(split, "axis", 0)
    if lengths is None:
        item = b.Gather(x, position, axis=axis)
        return b.Unsqueeze(item, [axis]) if attribute(split, "keepdims", 1) else item
    if index is None:
        return None
    return _piece(x, b.wrap(lengths), axis, index[0])


def _piece(x: Tensor, lengths: Tensor, axis: int, index: int) -> Tensor | None:
    b, stated = x.builder, known_ints(lengths.value)
    if lengths.rank == 1:
        number = lengths.shape[0]
        if not isinstance(number, int):
            return None
        return b.multi("Split", number, x, lengths.cast(INT64), axis=axis)[index]
    step = b.constant(stated) if stated else b.Unsqueeze(lengths, [0]).cast(INT64)
    start = step * index
    if index < 0:  # the last piece may be short
        start = start + (step + plus(size(x, axis), -1)) / step * step
    return b.Slice(x, start, start + step, [axis])
