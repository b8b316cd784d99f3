"""Dropping the facts that a pass has made stale, and keeping a pinned plan in their midst."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from ampc.graph.query import element_type, nodes
from ampc.passes.context import Context
from ampc.passes.facts import CLASSIFICATION, PINNED_PLAN, PLAN, Fact
from ampc.passes.registry import Pass
from ampc.precision.plan import Classification, Plan
from ampc.precision.plan_file import PlanFile
from ampc.support.errors import AmpcError

_PLANNING: tuple[Fact[Any], ...] = (CLASSIFICATION, PLAN, PINNED_PLAN)


def at_stake(context: Context, found: Pass) -> list[Fact[Any]]:
    """What expires if this pass modifies the graph."""
    if found.analysis:
        return []
    return [fact for fact in context.facts if not fact.lasting and fact not in found.preserves]


def outline(model: ir.Model) -> list[Any]:
    """Compares equal until a node, an edge, a name, a type or a weight is replaced."""
    graph = model.graph
    found: list[Any] = [dict(model.opset_imports), tuple(graph.inputs), tuple(graph.outputs)]
    for node in nodes(graph):
        ends = [_traits(value) for value in (*node.inputs, *node.outputs) if value is not None]
        found.append((node, node.op_type, tuple(node.attributes.values()), ends))
    return found


def _traits(value: ir.Value) -> tuple[Any, ...]:
    return value, value.name, element_type(value), id(value.const_value)


def guard_plan(context: Context, found: Pass) -> None:
    """Refuse a pass that would plan from scratch while the plan is pinned."""
    pinned = context.find(PINNED_PLAN)
    if pinned and PLAN not in found.needs and not set(found.provides).isdisjoint(_PLANNING):
        raise AmpcError(f"pass {found.name!r} would replace {pinned.title}; leave one of them out")


def expire(
    context: Context, found: Pass, stale: Collection[Fact[Any]], fresh: Collection[Fact[Any]]
) -> None:
    """After a pass: drop ``stale``, and all that was worked out from what it provided anew."""
    pinned = context.find(PINNED_PLAN)
    dropped = {fact for fact in stale if fact not in fresh}
    spared = {*fresh, *(_PLANNING if pinned else ())}

    def is_outdated(fact: Fact[Any]) -> bool:
        return fact not in spared and any(s in fresh or is_outdated(s) for s in fact.sources)

    for fact in dropped.union(filter(is_outdated, context.facts)):
        del context.facts[fact]
        context.expired[fact] = found.name
    if pinned and PINNED_PLAN in dropped and PLAN not in found.needs:  # else it was carried out
        _carry_over(context, pinned, found)


def pin(context: Context, saved: PlanFile, plan: Plan) -> None:
    """Make ``plan``, which is ``saved`` fitted to the model, the one that will be carried out."""
    ties = [sites for sites, _ in plan.site_graph.sequence_ties()]
    context.put(CLASSIFICATION, Classification(plan.site_graph, list(plan.decisions), ties))
    context.put(PLAN, plan)
    context.put(PINNED_PLAN, saved)


def _carry_over(context: Context, pinned: PlanFile, found: Pass) -> None:
    try:
        plan = pinned.carried_over(context.model)
    except AmpcError as error:
        raise AmpcError(
            f"pass {found.name!r} changed the graph, and now {error}; "
            "run that pass before the plan is made"
        ) from None
    pin(context, PlanFile.of(plan, pinned.settings, pinned.title), plan)
