"""Makes a training step lean, by applying the simplifications in running order."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.edit import prune
from ampc.graph.ops import is_random
from ampc.graph.query import results, subgraphs
from ampc.graph.schemas import signature_of
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.rule import SIMPLIFY, of_stage
from ampc.rewrite.simplify.sharing import SEEN, fold_sizes, share_subexpression
from ampc.rewrite.simplify.sizes import Sizes

_ROUNDS = 2  # a rewrite that needs a value to have one reader sees that only after a pruning


def simplify(model: ir.Model, journal: Journal | None = None) -> None:
    """Simplify a normalized fp32 model. Its outputs and its parameters stay as they are."""
    local = [r for r in of_stage(SIMPLIFY) if r not in (fold_sizes, share_subexpression)]
    driver = Driver(model, [fold_sizes, *local, share_subexpression], journal)
    prune(model.graph)
    for _ in range(_ROUNDS):
        before = driver.count
        driver.survey()
        _simplify_graph(driver, model.graph, Sizes())
        if not prune(model.graph) and driver.count == before:
            break


def _simplify_graph(driver: Driver, graph: ir.Graph, sizes: Sizes) -> None:
    """Subexpressions are shared within a scope only, so that no branch's work leaves it."""
    outer, driver.scope.memo = driver.scope.memo, {SEEN: {}, Sizes: sizes}
    sizes.learn(graph.inputs)
    pending = list(reversed(graph))
    while pending:
        node = pending.pop()
        for nested in subgraphs(node):
            _simplify_graph(driver, nested, sizes.nested())
        if _may_change(driver.scope.model, node) and (m := driver.apply(node)):
            pending += reversed(m.built)
        else:
            sizes.learn(results(node))
    driver.scope.memo = outer


def _may_change(model: ir.Model, node: ir.Node) -> bool:
    if node.domain or subgraphs(node):
        return False
    if marks.role(node) == marks.Role.LOSS:  # a step names these tensors, and the prediction
        return False
    return not is_random(node) and signature_of(node, model.opset_imports) is not None
