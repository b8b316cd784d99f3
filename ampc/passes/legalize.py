from __future__ import annotations

from ampc.graph import marks, ops
from ampc.graph.edit import prune
from ampc.graph.opset import opset_of, restamp_opset
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.journal import journal_of
from ampc.rewrite.legalize import (
    lacking_kernels,
    raise_for_bfloat16,
    raise_for_float16,
    raise_to_write_out,
    unsupported,
    write_out,
)
from ampc.support.options.rewriting import Legalize
from ampc.targets import find_target


@register("legalize", Legalize, preserves=(facts.RANGES,))
def run(context: Context, options: Legalize) -> bool:
    """Move to an opset at which the target has the kernels, and write out the ops it lacks."""
    model, settings = context.model, context.settings
    target, before = find_target(settings.target), opset_of(model)
    is_bfloat16 = settings.dtype == "bfloat16" and settings.level != "O0"
    if not options.keep_opset:
        if lacking_kernels(model, target):
            restamp_opset(model, target.opsets.complete)
        if is_bfloat16 and (stopped := raise_for_bfloat16(model, target)):
            context.warn(f"some ops stay fp32 for want of a newer opset: {stopped}")
        if not is_bfloat16 and settings.level != "O0" and target.opsets.raises_to_fuse:
            raise_for_float16(model, target)
        raise_to_write_out(model, target)
    if opset_of(model) != before:
        context.note(f"changed the opset from {before} to {opset_of(model)}, which has the kernels")
    chosen = unsupported(model, target)
    if not is_bfloat16 and marks.PARAMETERS not in model.meta:
        # Written out, these would no longer load on the CPU provider, as the rest of fp16 does.
        chosen = [node for node in chosen if not ops.is_random(node)]
    if replaced := write_out(model, target, chosen, journal_of(model, options.without_rewrites)):
        prune(model.graph)
    return replaced > 0 or opset_of(model) != before
