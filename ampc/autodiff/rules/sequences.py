"""Sequences whose items are known in advance, as exporters write for splits and stacks."""

from __future__ import annotations

import onnx_ir as ir

from ampc.autodiff.saving import has_steady_shape
from ampc.autodiff.shapes import count, move_axes, plus, reshape, size, sizes
from ampc.autodiff.table import Forward, Gradients, expansion
from ampc.graph.builder import Builder, Tensor
from ampc.graph.control_flow import Tie, ties
from ampc.graph.edit import remove_node
from ampc.graph.query import attribute, operand, operands, produced_by
from ampc.graph.shapes.symbolic import known_ints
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
        return _restacked(op)
    parts = [b.Unsqueeze(item, [axis]) if op.attribute("new_axis") else item for item in items]
    return b.Concat(*parts, axis=axis)


def _restacked(op: Forward) -> Tensor | None:
    """Items that were sliced off one tensor, joined again."""
    split = produced_by(op.node.inputs[0], "SplitToSequence")
    if split is None or operand(split, 1) is not None or attribute(split, "keepdims", 1):
        return None
    x, is_stack = op.b.wrap(operands(split)[0]), op.attribute("new_axis", 0)
    axis = op.attribute("axis") % (x.rank - 1 + is_stack)
    moved = move_axes(x, [attribute(split, "axis", 0) % x.rank], axis)
    if is_stack:
        return moved
    joined = count(moved, [axis, axis + 1])
    return reshape(moved, *sizes(moved, 0, axis), joined, *sizes(moved, axis + 2))


def stack_appended(op: Forward) -> list[Tensor] | None:
    """Rebuild a Loop that appends one tensor to an empty list each iteration, to stack them."""
    b, node, body = op.b, op.node, op.attribute("body")
    tie = next((tie for tie in ties(node) if tie.carried and _only_appends(node, tie)), None)
    if tie is None:
        return None
    index, append = tie.reads[0].position - 2, tie.reads[1].value().producer()
    assert append is not None
    item = Builder(b.model, body, prefix=b.prefix, notes=b.notes).Identity(append.inputs[1])
    body.outputs.pop(1 + index)
    body.outputs.insert(len(node.outputs), item.value)
    remove_node(append)
    body.inputs.pop(2 + index)
    node.attributes.clear()  # the body moves to the new node
    inputs = [value for position, value in enumerate(node.inputs) if position != 2 + index]
    rebuilt = ir.node("Loop", inputs, {"body": body}, num_outputs=len(node.outputs))
    b.add(rebuilt)
    *results, stack = map(b.wrap, rebuilt.outputs)
    results.insert(index, b.SplitToSequence(stack, keepdims=0))
    return results


def _only_appends(loop: ir.Node, tie: Tie) -> bool:
    (before, final), after = tie.defined, tie.reads[1].value()
    append = produced_by(after, "SequenceInsert")
    if append is None or not produced_by(tie.reads[0].value(), "SequenceEmpty"):
        return False
    if list(before.consumers()) != [append] or after.uses() or operand(append, 2) is not None:
        return False
    is_stacked = all(attribute(reader, "new_axis") for reader in final.consumers())
    return is_stacked or has_steady_shape(loop, operands(append)[1])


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
