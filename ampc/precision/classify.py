"""Settles what can be settled site by site: kernels, then the user, safety rules, and the lists."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.marks import Role
from ampc.graph.query import find_true_post_op
from ampc.graph.tensors import dtype_name
from ampc.precision.choices import Choices
from ampc.precision.op_lists import OpLists, default_lists
from ampc.precision.plan import SUMMATION, Classification, Decision, Groups
from ampc.precision.ranges import Ranges
from ampc.precision.record import read_record
from ampc.precision.rules import RULES, RuleContext
from ampc.precision.sites import Site, SiteGraph
from ampc.support.errors import listing

# The wide rules give their reasons after the specific ones. "extreme" prices what the others left,
# and any other reason comes before the one that lets the weights be rounded.
_TURN = {"floor": 1, "length": 1, "mean": 1, "unrun": 1, "extreme": 2, SUMMATION: 3}


def classify(
    site_graph: SiteGraph,
    level: str,
    op_lists: OpLists,
    ranges: Ranges | None,
    warn: Callable[[str], None],
) -> Classification:
    choices = Choices(site_graph, op_lists)
    if level == "O0":
        return Classification(
            site_graph, [Decision(False, "level", "O0 lowers nothing")] * len(site_graph.sites), []
        )
    lists = default_lists(dtype_name(site_graph.dtype))
    unsafe = _apply_rules(site_graph, ranges)
    record = read_record(site_graph.model)
    is_repeat = record and (record.dtype, record.level) == (dtype_name(site_graph.dtype), level)
    earlier = record.kept if record and is_repeat else {}
    overridden: dict[str, list[Site]] = {}

    def decide(site: Site) -> Decision | None:
        if site.obstacle:
            return Decision(False, *site.obstacle)
        if why := _requirement(site.node):
            return Decision(False, "training", why)
        if why := choices.objection(site):
            return Decision(False, "user", why)
        moved = choices.moved_to(site)
        if moved == "low":
            if site in unsafe:
                overridden.setdefault(unsafe[site].cause, []).append(site)
            return Decision(True, "user", f"{site.op} was moved to the low list")
        if earlier and site.key in earlier:
            return earlier[site.key]
        member_of = moved or lists.get(site.op)
        if member_of == "fp32" and choices.frees(site):
            member_of = "gray"
        if marks.ON_LOGITS in site.node.meta.data:
            member_of = "gray"
        return unsafe.get(site) or _by_list(site.op, member_of, level)

    decisions = [decide(site) for site in site_graph.sites]
    _keep_masked_softmaxes(site_graph, decisions)
    _follow_logits(site_graph, decisions)
    for cause, sites in overridden.items():
        names = listing(site.node.name or "" for site in sites)
        why = unsafe[sites[0]].detail
        warn(f"the low list overrides the safety rule {cause!r} for {names} ({why})")
    return Classification(site_graph, decisions, _tie_sequences(site_graph, decisions))


def _keep_masked_softmaxes(site_graph: SiteGraph, decisions: list[Decision | None]) -> None:
    """A mask that stays fp32, for whatever reason, keeps a fill that 16 bits would not hold."""
    kept = Decision(False, "mask", "it reads scores that are masked in fp32")
    for site in site_graph.with_op("Where"):
        decision = decisions[site.index]
        if marks.FILLS_MASK in site.node.meta and decision and not decision.low:
            for node in find_true_post_op(site.node.outputs[0]):
                for reader in site_graph.of_node.get(node, ()):
                    decisions[reader.index] = decisions[reader.index] or kept


def _follow_logits(site_graph: SiteGraph, decisions: list[Decision | None]) -> None:
    """A cross-entropy's softmax has the type of its logits, unless its kernel would lose terms.

    Placement would weigh casts by a guess at the batch, and knows nothing of peak memory.
    """
    for site in site_graph.with_op("Softmax"):
        if marks.ON_LOGITS not in site.node.meta.data or decisions[site.index]:
            continue
        source: Site | None = site
        while source and not decisions[source.index]:
            writers = (site_graph.writer.get(value) for value in source.inputs)
            source = next((w for w in writers if w and w.index < source.index), None)
        decision = decisions[source.index] if source else None
        if decision is None or not decision.low:
            decisions[site.index] = Decision(False, "training", "it reads fp32 logits")
        elif site in site_graph.arithmetic:
            decisions[site.index] = Decision(False, "training", "its kernel adds in 16 bits")
        else:
            decisions[site.index] = Decision(True, "training", "it reads 16-bit logits")


def _by_list(op: str, member_of: str | None, level: str) -> Decision | None:
    if member_of is None:
        return Decision(False, "unknown", f"{op} is on no op list")
    if member_of == "low":
        return Decision(True, "list", f"{op} is on the low list")
    if level == "OD":
        return Decision(False, "level", "OD lowers only the low list")
    if member_of == "fp32" and level == "O1":
        return Decision(False, "list", f"{op} is on the fp32 list")
    return None


def _requirement(node: ir.Node) -> str | None:
    """Why a node of a training step is fp32 whatever the settings."""
    if not node.meta.data:
        return None
    role, reason = marks.role(node), node.meta.data.get(marks.KEEP_FP32)
    if marks.ON_LOGITS in node.meta.data:
        return reason
    if role in (Role.LOSS, Role.UPDATE):
        return f"it is part of the {role.value}"
    if role == Role.BACKWARD and any(marks.role(o) == Role.LOSS for o in marks.lineage(node)):
        return "it differentiates the loss"
    return reason


def _apply_rules(site_graph: SiteGraph, ranges: Ranges | None) -> dict[Site, Decision]:
    unsafe: dict[Site, Decision] = {}
    context = RuleContext(site_graph, ranges, unsafe)
    for name, rule in sorted(RULES.items(), key=lambda item: _TURN.get(item[0], 0)):
        for subject, why in rule(context):
            if isinstance(subject, ir.Value):
                ends = [site_graph.writer.get(subject), *site_graph.readers.get(subject, ())]
                sites = [site for site in ends if site is not None]
            else:
                sites = (
                    [subject] if isinstance(subject, Site) else site_graph.of_node.get(subject, [])
                )
            for site in sites:
                unsafe.setdefault(site, Decision(False, name, why))
    by_name = {site.node.name: found for site, found in unsafe.items() if not site.carried}
    for site in site_graph.sites if by_name else ():
        if site not in unsafe and marks.role(site.node) == Role.BACKWARD:
            for origin in marks.lineage(site.node)[1:]:
                if found := by_name.get(origin.name):
                    unsafe[site] = found._replace(detail=f"in its forward node, {found.detail}")
                    break
    return unsafe


def _tie_sequences(site_graph: SiteGraph, decisions: list[Decision | None]) -> list[list[Site]]:
    """Give all the sites around a sequence one decision, in which fp32 wins."""
    found = list(site_graph.sequence_ties())
    groups = Groups(len(decisions), (sites for sites, _ in found))
    members: dict[int, dict[Site, None]] = {}
    for sites, _ in found:
        for site in sites:
            members.setdefault(groups.leader(site.index), {})[site] = None
    fixed = {groups.leader(sites[0].index) for sites, is_fixed in found if sites and is_fixed}
    for leader, group in members.items():
        settled = [d for site in group if (d := decisions[site.index]) is not None]
        kept = leader in fixed or any(not decision.low for decision in settled)
        for site in group if kept or settled else ():
            own = decisions[site.index]
            if own is None or own.low == kept:
                kind = "fp32" if kept else "16-bit"
                decisions[site.index] = Decision(
                    not kept, "tie", f"it shares a sequence that is {kind}"
                )
    return [list(group) for group in members.values()]
