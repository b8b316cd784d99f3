"""Makes a training step lean: shares common subexpressions, and applies local rewrites."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.dims import dims_of
from ampc.graph.edit import prune, replace_value
from ampc.graph.query import name_of, op_name, results, subgraphs
from ampc.graph.schemas import signature_of
from ampc.graph.tensors import small_constant
from ampc.rewrites.simplify_algebra import REWRITES
from ampc.rewrites.simplify_shapes import Sizes

RANDOM_OPS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)

_KEPT_MARKS = (marks.ROLE, marks.KEEP_FP32, marks.SUMS_GRADIENTS)
_COMMUTATIVE = {"Add", "Mul"}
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
    if _is_pure(model, node):
        b = _Recording(model, node)
        new = sizes.fold(b, node) or _rewrite(b, node)
        if new is not None and _redirect(model, node.outputs[0], new.value):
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


def _is_pure(model: ir.Model, node: ir.Node) -> bool:
    if marks.AT_INFERENCE in node.meta or node.domain or subgraphs(node) or not node.outputs:
        return False
    return node.op_type not in RANDOM_OPS and signature_of(node, model.opset_imports) is not None


def _rewrite(b: Builder, node: ir.Node) -> Tensor | None:
    for rewrite in REWRITES.get(op_name(node), ()):
        if (new := rewrite(b, node)) is not None:
            return new
    return None


def _redirect(model: ir.Model, old: ir.Value, new: ir.Value) -> bool:
    """An output is replaced only by a new value, so that no other name is lost."""
    if new.producer() is not None and dims_of(new) is None:
        new.shape = old.shape
    if not old.is_graph_output():
        old.replace_all_uses_with(new)
    elif new.uses() or new.producer() is None or new.is_graph_output():
        return False
    else:
        replace_value(model, old, new)
    return True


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
    )
    first = seen.setdefault(key, node)
    if first is node or any(value.is_graph_output() for value in node.outputs):
        return False
    if marks.role(first) not in (marks.role(node), marks.Role.FORWARD, marks.Role.LOSS):
        return False
    if marks.role(first) == marks.role(node):  # a user's choice for either holds for both
        first.meta[marks.ORIGINS] = (*first.meta.get(marks.ORIGINS, ()), *marks.lineage(node))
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
