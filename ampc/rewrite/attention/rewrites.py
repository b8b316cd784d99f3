"""The rewrites that put a fused op in the place of an attention, and their choice of op."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import name_of, nodes, op_name
from ampc.graph.tensors import dtype_name
from ampc.rewrite.attention.bias import can_build
from ampc.rewrite.attention.facts import Facts
from ampc.rewrite.attention.find import find_attention
from ampc.rewrite.attention.levels import MODERATE, levels_of
from ampc.rewrite.attention.lowering import LOWERINGS, Lowering
from ampc.rewrite.attention.site import Site, is_fused
from ampc.rewrite.attention.sizes import sizes_in
from ampc.rewrite.journal import journal_of
from ampc.rewrite.legalize import has_kernel
from ampc.rewrite.match import Match, Scope
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import ATTENTION, rewrite

EXACT, LOOSE = "attention", "masked-attention"
"""The second is tried first. It is cheaper, and changes the rows that have no key to attend to."""

_ROOTS = ("Softmax", "Attention")
_OLDEST_OPSET = min(lowering.opset for lowering in LOWERINGS.values())


def _pattern(op: Ops) -> Pattern:
    return op.one_of(*_ROOTS)(...).where(lambda value: not is_fused(value))


def wanted_opsets(scope: Scope) -> Iterator[int]:
    """The opset of the best op for each attention."""
    for node in nodes(scope.model.graph):
        if op_name(node) not in _ROOTS or node in scope.spoken_for:
            continue
        if isinstance(facts := _facts(scope, node), str):
            continue
        if not isinstance(lowering := _choice(scope, facts, may_raise=True), str):
            yield from (lowering.opset, _OLDEST_OPSET)


def unfused(model: ir.Model) -> dict[str, str]:
    """Why each Softmax that was tried is still one, by its name."""
    journal, found = journal_of(model), {}
    left_out = f"the rewrite {EXACT!r} is left out" if EXACT in journal.without else None
    for node in (node for node in nodes(model.graph) if op_name(node) == "Softmax"):
        reasons = (journal.reason(EXACT, name_of(origin)) for origin in marks.lineage(node))
        if why := journal.unfused.get(name_of(node)) or next(filter(None, reasons), left_out):
            found[name_of(node)] = why
    return found


def _facts(scope: Scope, node: ir.Node) -> Facts | str:
    attention = find_attention(scope.model, node, sizes_in(scope))
    if isinstance(attention, str):
        return attention
    facts = Facts(attention)
    assert scope.target is not None
    policy = scope.target.attention
    if policy.is_by_head:
        facts.caches = []
    gains = facts.caches or (facts.has_rows and not policy.is_by_head)
    if node.op_type == "Attention" and not gains:
        return "it is fused as it is"
    for part in facts.parts:
        if not isinstance(part.depth, int) or not policy.takes_head(part.depth):
            return (
                f"its heads have {part.depth} features, and fused kernels take multiples of "
                f"{policy.head_multiple} from {policy.smallest_head} to {policy.largest_head}"
            )
    if attention.key.length != attention.value.length and attention.key.length == 1:
        return "one key stands for all the values"
    if not can_build(attention, facts.mask):
        return "the shape of its mask is not known"
    return _range_objection(scope, facts) or facts


def _range_objection(scope: Scope, facts: Facts) -> str | None:
    """A tensor that is fused away is out of the safety rules' sight."""
    scores = facts.attention.scores
    for value in (*(view.value for part in facts.parts for view in part.views), *scores.unmasked):
        if why := scope.range_objection(value):
            return why
    terms = [step.value for step in facts.mask.steps if step.fill is None]
    moderate = [t for t in terms if all(max(-lo, hi) <= MODERATE for lo, hi in levels_of(t))]
    for value in (*scores.unmasked[-1:], *moderate) if facts.mask.may_hide else ():
        if (peak := scope.peaks.get(name_of(value), 0.0)) > MODERATE:
            return f"{name_of(value)!r} reaches {peak:.3g}, where a masked entry could win"
    return None


def _choice(scope: Scope, facts: Facts, may_raise: bool = False) -> Lowering | str:
    """The first of the target's ops that suits the attention, or else that can stand for it."""
    target, opset = scope.target, opset_of(scope.model)
    assert target is not None
    kind = "standard attention op" if scope.standard_ops else "attention op"
    able, why = [], f"the target has no {kind} in {dtype_name(scope.dtype)}"
    for op in target.attention.ops_for(scope.dtype):
        lowering = LOWERINGS[op]
        if "." in op and scope.standard_ops:
            continue
        if not has_kernel(target, op, max(opset, lowering.opset), scope.dtype):
            continue
        if lowering.opset > opset and not may_raise:
            why = f"{op} needs opset {lowering.opset}, and the model stays at {opset}"
        elif objection := lowering.objection(facts, target.attention):
            why = objection
        else:
            able.append(lowering)
    return next((found for found in able if found.suits(facts)), able[-1]) if able else why


def _check(m: Match) -> str | None:
    facts = _facts(m.scope, m.root)
    if isinstance(facts, str):
        return facts
    is_loose = m.rewrite.name == LOOSE
    if is_loose and not facts.mask.may_swallow_rows:
        return "its mask leaves no row with nothing to attend to"
    if is_loose and facts.caches:
        return "a decoder's batches are padded on the left, so it will have such rows"
    if is_loose and facts.mask.deep_masks > 1:
        return "a row that all its masks hide still attends to the keys that only one hides"
    facts.is_exact = facts.mask.may_swallow_rows and not is_loose
    lowering = _choice(m.scope, facts)
    if isinstance(lowering, str):
        return lowering
    m.scope.memo[m] = facts, lowering
    feeding = [node for part in facts.parts for node in part.views[-1].passed]
    feeding += [node for part in facts.projections if part for node in part.nodes]
    return m.extend(facts.attention.nodes, [facts.attention.result.value], shared=feeding)


def _replace(m: Match) -> Tensor:
    facts, lowering = m.scope.memo.pop(m)
    inside = (value for node in m.nodes for value in node.outputs if value not in m.outputs)
    feeding = (view.value for part in facts.operands for view in part.views)
    copies = (copy.outputs[0] for cache in facts.caches for copy in cache.copies)
    facts.sizes.release(m.scope.model, [*inside, *feeding, *copies])
    result: Tensor = lowering.build(Site(m, facts))
    return result


rewrite(LOOSE, ATTENTION, _pattern, check=_check)(_replace)
rewrite(EXACT, ATTENTION, _pattern, check=_check)(_replace)
