"""Makes a training step lean: shares common subexpressions, and applies local rewrites."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import prune, take_over
from ampc.graph.ops import is_random
from ampc.graph.query import element_type, name_of, op_name, results, subgraphs
from ampc.graph.schemas import signature_of
from ampc.graph.tensors import FLOATS, small_constant
from ampc.rewrite.simplify.algebra import REWRITES
from ampc.rewrite.simplify.sizes import Sizes

_KEPT_MARKS = (marks.ROLE, marks.KEEP_FP32, marks.SUMS_GRADIENTS)
_COMMUTATIVE = {"Add", "Mul"}
_MOST_ORIGINS = 64  # keeps the work linear where thousands of nodes merge into one
_ROUNDS = 2  # a rewrite that needs a value to have one reader sees that only after a pruning


def simplify(model: ir.Model) -> None:
    """Simplify a normalized fp32 model. Its outputs and its parameters stay as they are."""
    for _ in range(_ROUNDS):
        prune(model.graph)
        _simplify_graph(model, model.graph, Sizes())
    prune(model.graph)


def _simplify_graph(model: ir.Model, graph: ir.Graph, sizes: Sizes) -> None:
    """Subexpressions are shared within a scope only, so that no branch's work leaves it."""
    seen: dict[Hashable, ir.Node] = {}
    sizes.learn(graph.inputs)
    for node in list(graph):
        pending = [node]
        while pending:
            pending += reversed(_visit(model, pending.pop(), seen, sizes))


def _visit(
    model: ir.Model, node: ir.Node, seen: dict[Hashable, ir.Node], sizes: Sizes
) -> list[ir.Node]:
    """Simplify one node. Returns the nodes that were built in its place."""
    for graph in subgraphs(node):
        _simplify_graph(model, graph, sizes.nested())
    if _may_change(model, node):
        b = _Recording(model, node)
        new = sizes.fold(b, node) or _rewrite(b, node)
        if new is not None and _redirect(b, node, new.value):
            return b.built
        if _share(model, node, seen):
            return []
    sizes.learn(results(node))
    return []


class _Recording(Builder):
    """Builds in the place of a node, with its marks, and lists what it built."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        notes = {key: node.meta[key] for key in _KEPT_MARKS if key in node.meta}
        notes[marks.ORIGINS] = marks.lineage(node)
        super().__init__(model, before=node, prefix=name_of(node), notes=notes)
        self.built: list[ir.Node] = []

    def add(self, node: ir.Node) -> str | None:
        self.built.append(node)
        return super().add(node)


def _may_change(model: ir.Model, node: ir.Node) -> bool:
    if marks.AT_INFERENCE in node.meta or node.domain or subgraphs(node) or not node.outputs:
        return False
    if marks.role(node) == marks.Role.LOSS:  # a step names these tensors, and the prediction
        return False
    return not is_random(node) and signature_of(node, model.opset_imports) is not None


def _rewrite(b: Builder, node: ir.Node) -> Tensor | None:
    for rewrite in REWRITES.get(op_name(node), ()):
        if (new := rewrite(b, node)) is not None:
            return new
    return None


def _redirect(b: _Recording, node: ir.Node, new: ir.Value) -> bool:
    """A new value takes the old one's name. One whose name matters is replaced by no other kind."""
    old, source = node.outputs[0], new.producer()
    if source in b.built:
        take_over(b.model, old, new)
    elif _is_named(old):
        return False
    else:
        old.replace_all_uses_with(new)
        if source is not None:
            _inherit(source, node)
    return True


def _is_named(value: ir.Value) -> bool:
    """Whether something outside the graph finds the value by its name."""
    is_prediction = any(marks.role(node) == marks.Role.LOSS for node in value.consumers())
    return value.is_graph_output() or is_prediction


def _inherit(heir: ir.Node, node: ir.Node) -> None:
    """Let a user's choice for a node that goes hold for the one that stands for it."""
    if marks.role(heir) == marks.role(node) and element_type(node.outputs[0]) in FLOATS:
        origins = (*heir.meta.get(marks.ORIGINS, ()), *marks.lineage(node))
        heir.meta[marks.ORIGINS] = tuple(dict.fromkeys(origins))[:_MOST_ORIGINS]


def _share(model: ir.Model, node: ir.Node, seen: dict[Hashable, ir.Node]) -> bool:
    """Use an earlier node that computes the same. Forward nodes are earlier than backward ones."""
    if node.op_type == "Constant":
        return False
    inputs = [_operand_key(value) for value in node.inputs]
    key = (
        node.op_type,
        frozenset(inputs) if node.op_type in _COMMUTATIVE else tuple(inputs),
        frozenset(map(_attribute_key, node.attributes.values())),
        tuple(bool(value.name) for value in node.outputs),
        marks.KEEP_FP32 in node.meta,
        marks.SUMS_GRADIENTS in node.meta,
        marks.FILLS_MASK in node.meta,
    )
    first = seen.setdefault(key, node)
    if first is node or any(map(_is_named, node.outputs)):
        return False
    if marks.role(first) not in (marks.role(node), marks.Role.FORWARD):
        return False
    _inherit(first, node)
    for old, new in zip(node.outputs, first.outputs, strict=True):
        old.replace_all_uses_with(new)
    return True


def _operand_key(value: ir.Value | None) -> Hashable:
    array = small_constant(value)
    if array is None or array.dtype.kind in "OSU":
        return value
    return array.dtype.name, array.shape, array.tobytes()


def _attribute_key(item: ir.Attr) -> Hashable:
    if item.type == ir.AttributeType.TENSOR:
        return item.name, item.value.dtype, item.value.shape.numpy(), item.value.tobytes()
    return item.name, repr(item.value)
