"""Adding the copies of repeated nodes, so that no runtime can merge them back or run them early.

ONNX has no control edges, and a dependence through a shape is folded away when sizes are fixed. So
a segment's copies read their kept operands less a zero that is computed from the gradients so far.
"""

from __future__ import annotations

import itertools

import onnx_ir as ir

from ampc.autodiff.rules.random import masked
from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import prune
from ampc.graph.query import name_of, op_name, operands, reads, results
from ampc.graph.tensors import FLOAT
from ampc.training.recompute.choose import Choice
from ampc.training.recompute.joint import Joint, drawn_mask, is_float


def rebuild(model: ir.Model, joint: Joint, choice: Choice) -> None:
    """Have the backward pass read copies of the chosen values."""
    # In this order every forward value exists by the time that a copy reads it.
    model.graph.extend(joint.backward)
    copier = _Copier(model, joint, choice)
    for node in joint.backward:
        for index, value in enumerate(node.inputs):
            if value is not None and value in choice.copied:
                node.replace_input_with(index, copier.copy_of(value, node))
        copier.passed(node)
    prune(model.graph)


class _Copier:
    def __init__(self, model: ir.Model, joint: Joint, choice: Choice) -> None:
        self._model, self._joint, self._choice = model, joint, choice
        self._position = {node: index for index, node in enumerate(joint.forward)}
        self._copies: dict[ir.Value, ir.Value] = {}
        self._unread: dict[ir.Value, None] = {joint.loss: None}
        """What the backward pass has computed since the last zero, and not yet used."""
        self._last_zero: Tensor | None = None
        self._zeros: dict[tuple[int, ir.DataType], Tensor] = {}
        self._delayed: dict[tuple[int, ir.Value], ir.Value] = {}

    def passed(self, node: ir.Node) -> None:
        """Note that the backward pass has got past ``node``."""
        if op_name(node) in ops.VIEWS | ops.SHAPE_READERS | {"Transpose"}:
            return  # a runtime may fold it into its reader, unless something else reads it too
        for value in reads(node):
            while value not in self._unread and (source := _viewed(value)) is not None:
                value = source
            self._unread.pop(value, None)
        fresh = (value for value in results(node) if value in self._joint.from_batch)
        self._unread |= dict.fromkeys(filter(is_float, fresh))

    def copy_of(self, wanted: ir.Value, reader: ir.Node) -> ir.Value:
        missing, pending = set[ir.Node](), [wanted]
        while pending:
            value = pending.pop()
            node, is_due = value.producer(), value in self._choice.copied
            if node is not None and is_due and node not in missing and value not in self._copies:
                missing.add(node)
                pending += operands(node)
        for node in sorted(missing, key=self._position.__getitem__):
            self._copy(node, reader)
        return self._copies[wanted]

    def _copy(self, node: ir.Node, reader: ir.Node) -> None:
        notes = {marks.ROLE: marks.Role.BACKWARD}
        b = Builder(self._model, before=reader, prefix=f"{name_of(node)}/again", notes=notes)
        inputs = [value and self._copies.get(value, value) for value in node.inputs]
        if not any(value in self._copies for value in node.inputs):
            anchor = self._joint.anchor(node)
            assert anchor is not None
            delayed = self._delay(b, anchor, self._choice.repeated[node])
            inputs = [delayed if value is anchor else value for value in inputs]
        if (mask := drawn_mask(node)) is not None:
            x, ratio, training = (b.wrap(value) if value else None for value in inputs)
            assert x and training
            self._copies[node.outputs[0]] = masked(x, b.wrap(mask), ratio, training).value
            return
        copy = ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()))
        copy.resize_outputs(len(node.outputs))
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = None if old.name else ""
        if marks.ORIGINS in node.meta:
            copy.meta[marks.ORIGINS] = node.meta[marks.ORIGINS]
        b.add(copy)
        for old, new in zip(results(node), results(copy), strict=True):
            new.type, new.shape = old.type, old.shape
            if old in self._choice.copied:
                self._copies[old] = new

    def _delay(self, b: Builder, value: ir.Value, segment: int) -> ir.Value:
        if (segment, value) not in self._delayed:
            x = b.wrap(value)
            self._delayed[segment, value] = (x - self._zero(b, segment, x.dtype)).value
        return self._delayed[segment, value]

    def _zero(self, b: Builder, segment: int, dtype: ir.DataType) -> Tensor:
        if (segment, FLOAT) not in self._zeros:
            if self._unread or self._last_zero is None:
                self._last_zero = _zero_after(b, list(self._unread))
                self._unread = {}
            self._zeros[segment, FLOAT] = self._last_zero
        if (segment, dtype) not in self._zeros:
            self._zeros[segment, dtype] = b.wrap(self._zeros[segment, FLOAT]).cast(dtype)
        return self._zeros[segment, dtype]


def _viewed(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return node.inputs[0] if node and op_name(node) in ops.VIEWS | {"Transpose"} else None


def _zero_after(b: Builder, values: list[ir.Value]) -> Tensor:
    """A zero that needs one element of each of ``values``, whatever they hold, if any."""
    tensors = sorted(map(b.wrap, values), key=lambda tensor: tensor.dtype)
    parts = []
    for _, alike in itertools.groupby(tensors, key=lambda tensor: tensor.dtype):
        firsts = [b.Slice(b.Reshape(tensor, [-1]), [0], [1]) for tensor in alike]
        parts.append((firsts[0] if len(firsts) == 1 else b.Concat(*firsts, axis=0)).cast(FLOAT))
    total = b.ReduceSum(parts[0] if len(parts) == 1 else b.Concat(*parts, axis=0), keepdims=0)
    return b.Less(total, total).cast(FLOAT)
