from __future__ import annotations

from ampc.graph import marks
from ampc.graph.opset import opset_of
from ampc.graph.tensors import LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.foresight import spoken_for
from ampc.passes.registry import register
from ampc.precision.rules.added import kept_by_added_rules
from ampc.rewrite.attention.rewrites import LOOSE
from ampc.rewrite.fuse import beyond_the_standard, fuse, fuse_kernels, fuse_rotations
from ampc.rewrite.journal import journal_of
from ampc.rewrite.rule import FUSE, of_stage
from ampc.rewrite.simplify.weights import share_weights
from ampc.support.options.rewriting import Fuse
from ampc.targets import find_target


@register("fuse", Fuse, preserves=(facts.RANGES,))
def run(context: Context, options: Fuse) -> bool:
    """Replace patterns with the ops that compute them, and keep one copy of a tied weight."""
    model, target = context.model, find_target(context.settings.target).within(options.max_opset)
    standard_ops = options.standard_ops or not target.opsets.allows_runtime_ops
    before = opset_of(model)
    may_raise_opset = not options.keep_opset and target.opsets.raises_to_fuse
    journal = journal_of(model, options.without_rewrites)
    if standard_ops:
        journal.without.update(beyond_the_standard())
    count = fuse(model, target, may_raise_opset, journal)
    for rewrite in of_stage(FUSE):
        if not rewrite.is_built_in and rewrite.name not in journal.without:
            context.note(journal.account(rewrite.name))
    if marks.PARAMETERS not in model.meta:  # a step finds its frozen weights by name
        count += share_weights(model)
    if context.find(facts.IMPORTED) is None:
        dtype = LOW_TYPES[context.settings.dtype]
        ranges = context.find(facts.RANGES)
        kept, peaks = (
            kept_by_added_rules(model, dtype, target, ranges),
            ranges.peaks if ranges else {},
        )
        count += fuse_kernels(
            model, target, dtype, may_raise_opset, journal, kept, peaks, spoken_for(context)
        )
        if any(entry.rewrite == LOOSE for entry in journal.applied):
            context.note(
                "where a mask leaves a row of attention nothing to attend to, as for a padding "
                "token ahead of a causal model's text, the fused op gives other finite numbers; "
                f"--without-rewrite {LOOSE} keeps them, for a launch more in each layer"
            )
    else:
        count += fuse_rotations(
            model, target, LOW_TYPES[context.settings.dtype], may_raise_opset, journal
        )
    if opset_of(model) > before:
        context.note(f"raised the opset from {before} to {opset_of(model)}, for fused ops")
    return count > 0 or opset_of(model) > before
