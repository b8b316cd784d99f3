"""Masked scores that the 16-bit type's lowest number would not outrank."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.query import find_true_post_op, operands
from ampc.precision.rules.base import Findings, RuleContext, rule
from ampc.rewrite.fusions.mask_values import swallows


@rule("mask")
def outranked_fill(context: RuleContext) -> Findings:
    for site in context.site_graph.with_op("Where"):
        if (fill := site.node.meta.get(marks.FILLS_MASK)) is None:
            continue
        scores = operands(site.node)[3 - fill.position]
        if fill.is_added and not swallows(fill.number, scores):
            why = f"{scores.name!r} holds another mask or a large bias, which a fill would erase"
        elif (peak := context.peak(scores) or 0) * 2 > context.limit:
            why = f"{scores.name!r} reaches {peak:.3g}, where a masked entry could win"
        else:
            continue
        yield from ((node, why) for node in (site.node, *find_true_post_op(site.node.outputs[0])))
