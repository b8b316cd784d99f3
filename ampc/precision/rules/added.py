"""The safety rules that users add."""

from __future__ import annotations

import onnx_ir as ir

from ampc.precision.ranges import Ranges
from ampc.precision.rules.base import RULES, RuleContext
from ampc.precision.sites import find_sites
from ampc.targets import Target

BUILT_IN_RULES = frozenset(RULES)


def kept_by_added_rules(
    model: ir.Model, dtype: ir.DataType, target: Target, ranges: Ranges | None
) -> dict[ir.Node, str]:
    """The nodes that they name, each with its rule's name. Fused, a node would escape its rule."""
    added = {name: body for name, body in RULES.items() if name not in BUILT_IN_RULES}
    if not added:
        return {}
    context = RuleContext(find_sites(model, dtype, target), ranges)
    findings = ((subject, name) for name, body in added.items() for subject, _ in body(context))
    return {subject: name for subject, name in findings if isinstance(subject, ir.Node)}
