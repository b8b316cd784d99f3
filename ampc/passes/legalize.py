from __future__ import annotations

from ampc.graph import marks, ops
from ampc.graph.edit import prune
from ampc.graph.opset import opset_of, restamp_opset
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.passes.writing_out import write_out_refused
from ampc.rewrite.journal import journal_of
from ampc.rewrite.legalize import (
    lacking_kernels,
    overlapping_pools,
    raise_for_bfloat16,
    raise_for_float16,
    raise_to_write_out,
    unsupported,
    write_out,
)
from ampc.support.errors import AmpcError
from ampc.support.options.rewriting import Legalize
from ampc.targets import find_target


@register("legalize", Legalize, preserves=(facts.RANGES,))
def run(context: Context, options: Legalize) -> bool:
    """Move to an opset at which the target has the kernels, and write out the ops it lacks."""
    model, settings = context.model, context.settings
    target, before = find_target(settings.target).within(options.max_opset), opset_of(model)
    is_step = marks.PARAMETERS in model.meta
    if is_step and not target.opsets.allows(before):
        raise AmpcError(f"a step needs opset {before}, and max_opset is {options.max_opset}")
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
    if is_step and not target.limits.scatters_add:
        chosen = list(dict.fromkeys([*chosen, *overlapping_pools(model)]))
    if not is_bfloat16 and not is_step:
        # Written out, these would no longer load on the CPU provider, as the rest of fp16 does.
        chosen = [node for node in chosen if not ops.is_random(node)]
    journal = journal_of(model, options.without_rewrites)
    if replaced := write_out(model, target, chosen, journal):
        prune(model.graph)
    if not target.falls_back and not is_step:  # a step's nodes first get their gradients
        replaced += write_out_refused(model, target, journal, is_cast=False)
    if is_bfloat16 and target.falls_back and options.max_opset is not None:
        context.warn("an older ONNX Runtime may lack bfloat16 kernels that this model uses")
    return replaced > 0 or opset_of(model) != before
