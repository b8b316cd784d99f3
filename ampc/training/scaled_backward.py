"""Multiplying a backward pass by the loss scale, when its seed is not there to be replaced.

Scaling a linear op's result is the same as scaling its operands (all of a sum's, one of a
product's). So each gradient is rebuilt from scaled copies, back to where the backward pass begins.
The result is right whichever factor of a product is picked; picking the one that carries the
gradient is what makes it useful, and lets the unscaled nodes be pruned.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name, prune
from ampc.graph.marks import Role
from ampc.graph.query import (
    ancestors,
    attribute,
    name_of,
    op_name,
    operands,
    reads,
    results,
)
from ampc.graph.tensors import FLOATS
from ampc.training.importers.roles import is_heavy, mark

_HOLDS_SCALE = "it holds the loss scale, or the gradient that the backward pass starts from"

_REARRANGING = ops.REARRANGES | {"Split", "Cast"}


class _Rank(NamedTuple):
    """The greater of a product's factors is the more likely to carry the gradient."""

    is_backward: bool
    """False for a forward value, or a view of one."""
    layers: int
    """The most backward MatMul-like ops on one path to it."""
    is_linear: bool
    """Whether linear ops alone lead to it, from a constant."""
    depth: int
    """The position of the last forward node that it depends on."""


def scale_gradients(model: ir.Model, gradients: Sequence[ir.Value], scale: ir.Value) -> None:
    """Make these outputs of the graph ``scale`` times what they were."""
    graph = model.graph
    ranks = _rank_values(graph)
    wanted: dict[ir.Value, None] = dict.fromkeys(gradients)
    carried: dict[ir.Node, list[int]] = {}
    for node in reversed(graph):
        if marks.role(node) is Role.BACKWARD and any(value in wanted for value in node.outputs):
            linear = _linear_operands(node, ranks)
            is_split = op_name(node) == "Split"
            if linear and (is_split or not any(v in wanted for v in node.outputs[1:])):
                carried[node] = [i for i in linear if not _is_zero(node.inputs[i])]
                wanted |= dict.fromkeys(_at(node, carried[node]))

    scaled: dict[ir.Value, ir.Value] = {}

    def scaled_copy(value: ir.Value, reader: ir.Node | None) -> ir.Value:
        if value not in scaled:
            notes = {marks.ROLE: Role.BACKWARD, marks.KEEP_FP32: _HOLDS_SCALE}
            b = Builder(model, before=reader, prefix="scale_loss", notes=notes)
            scaled[value] = (b.wrap(scale).cast(b.wrap(value).dtype) * value).value
        return scaled[value]

    copies = {}
    for node in [node for node in graph if node in carried]:
        inputs = list(node.inputs)
        for index, value in zip(carried[node], _at(node, carried[node]), strict=True):
            inputs[index] = scaled_copy(value, node)
        copy = ir.Node("", node.op_type, inputs, list(node.attributes.values()))
        copy.resize_outputs(len(node.outputs))
        notes = {**node.meta, marks.ORIGINS: marks.lineage(node)}
        Builder(model, before=node, prefix=f"{name_of(node)}/scaled", notes=notes).add(copy)
        copy.metadata_props.update(node.metadata_props)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.type, new.shape, scaled[old] = old.type, old.shape, new
        copies[node] = copy
    for gradient in gradients:
        graph.outputs[graph.outputs.index(gradient)] = scaled_copy(gradient, None)
        hand_over_name(model, gradient, scaled[gradient], "/unscaled")
    prune(graph)
    for node, copy in copies.items():
        if node.graph is None:  # the user's globs and the report should see the names they know
            copy.name = node.name
            for old, new in zip(results(node), copy.outputs, strict=False):
                new.name = new.name if old in gradients else old.name


def protect_seed(graph: ir.Graph, scale: ir.Value) -> None:
    """Keep fp32 the scaled values ahead of the first layer, and what they are made from.

    The scale alone may be past fp16's range, and a small loss weight below it.
    """
    early, late = {scale}, set[ir.Value]()
    region: list[ir.Node] = []
    for node in graph:
        sources = [value for value in reads(node) if value in early or value in late]
        if not sources or marks.role(node) is not Role.BACKWARD:
            continue
        if _is_past_the_seed(node) or any(value in late for value in sources):
            late.update(node.outputs)
        elif op_name(node) not in ops.SHAPE_READERS:
            early.update(node.outputs)
            region.append(node)
    needed = set()
    for node in reversed(region):  # a Transpose on the way into a MatMul may as well be 16-bit
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_last = all(is_heavy(reader) or reader in needed for reader in readers)
        if op_name(node) in ops.VIEWS | {"Transpose"} and readers and is_last:
            needed.add(node)
    kept = [node for node in region if node not in needed]

    def ends_region(value: ir.Value) -> bool:
        node = value.producer()
        return node is None or marks.role(node) is not Role.BACKWARD or _is_past_the_seed(node)

    mark(
        ancestors((v for n in kept for v in n.outputs), ends_region), marks.KEEP_FP32, _HOLDS_SCALE
    )


def _is_past_the_seed(node: ir.Node) -> bool:
    """Whether it is a product, or takes the gradient of logits or of a norm's result."""
    if marks.ON_LOGITS in node.meta:
        return marks.KEEP_FP32 not in node.meta
    origins = marks.lineage(node)[1:]
    is_of_norm = any(op_name(o) in ops.NORMS and marks.role(o) is Role.FORWARD for o in origins)
    return is_heavy(node) or is_of_norm


def keep_sums_exact(gradient: ir.Value) -> bool:
    """Keep fp32 the sum that gives a shared parameter its gradient. False if there is none."""
    pending, passed, is_summed = [gradient], list[ir.Node](), False
    while pending:
        node = pending.pop().producer()
        if node is None or marks.role(node) is not Role.BACKWARD:
            continue
        if op_name(node) in ("Add", "Sum"):
            is_summed = True
            mark([node, *passed], marks.KEEP_FP32, "master_grad sums gradients in fp32")
            passed = []
            pending += operands(node)
        elif op_name(node) in ops.VIEWS | {"Transpose"} and not is_summed:
            passed.append(node)
            pending.append(operands(node)[0])
    return is_summed


def _at(node: ir.Node, indices: Iterable[int]) -> list[ir.Value]:
    return [value for index in indices if (value := node.inputs[index]) is not None]


def _linear_operands(node: ir.Node, ranks: Mapping[ir.Value, _Rank]) -> list[int]:
    """The operands to scale so that the result is scaled. Empty if there are none such."""
    choices = ops.linear_operands(node)
    if len(choices) < 2:
        return choices[0] if choices else []
    return max(choices, key=lambda choice: ranks[operands(node)[choice[0]]])


def _is_zero(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    if node is not None and op_name(node) == "ConstantOfShape":
        return "value" not in node.attributes or not attribute(node, "value").numpy().any()
    if node is not None and op_name(node) in _REARRANGING:
        return _is_zero(node.inputs[0])
    if value is None or value.const_value is None or value.is_graph_input():
        return False
    return not value.const_value.numpy().any()


def _rank_values(graph: ir.Graph) -> dict[ir.Value, _Rank]:
    def leaf(value: ir.Value) -> _Rank:
        is_number = value.const_value is not None and value.const_value.size == 1
        is_read_forward = any(marks.role(node) is not Role.BACKWARD for node in value.consumers())
        is_backward = (is_number and not value.is_graph_input()) or not is_read_forward
        return _Rank(is_backward, 0, is_backward, -2)

    ranks = {value: leaf(value) for value in (*graph.inputs, *graph.initializers.values())}
    for position, node in enumerate(graph):
        sources = [ranks[value] for value in reads(node)]
        if op_name(node) == "Constant":
            rank = leaf(node.outputs[0])
        elif marks.role(node) is not Role.BACKWARD:
            rank = _Rank(False, 0, False, position)
        elif op_name(node) in _REARRANGING and node.inputs[0] and node.inputs[0].dtype in FLOATS:
            rank = sources[0]
        else:
            linear = [ranks[value] for value in _at(node, _linear_operands(node, ranks))]
            is_linear = all(source.is_linear for source in linear) and bool(linear)
            rank = _Rank(
                True,
                max((source.layers for source in sources), default=0) + is_heavy(node),
                is_linear or op_name(node) == "ConstantOfShape",
                max((-1, *(source.depth for source in sources))),
            )
        ranks.update(dict.fromkeys(node.outputs, rank))
    return ranks
