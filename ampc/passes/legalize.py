from __future__ import annotations

from ampc.graph import marks, ops
from ampc.graph.edit import prune
from ampc.graph.opset import opset_of, restamp_opset
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.op_lists import LOW_OPS
from ampc.rewrite.legalize import (
    LAST_WITH_ALL_KERNELS,
    lacking_kernels,
    raise_for_bfloat16,
    replace_unsupported,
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
            restamp_opset(model, LAST_WITH_ALL_KERNELS)
        if is_bfloat16 and (stopped := raise_for_bfloat16(model, target, LOW_OPS)):
            context.warn(f"some ops stay fp32 for want of a newer opset: {stopped}")
    if opset_of(model) != before:
        context.note(f"changed the opset from {before} to {opset_of(model)}, which has the kernels")
    unsupported = lacking_kernels(model, target)
    if not is_bfloat16 and marks.PARAMETERS not in model.meta:
        # Written out, these would no longer load on the CPU provider, as the rest of fp16 does.
        unsupported = [node for node in unsupported if not ops.is_random(node)]
    if replaced := replace_unsupported(model, unsupported):
        prune(model.graph)
    return replaced > 0 or opset_of(model) != before
