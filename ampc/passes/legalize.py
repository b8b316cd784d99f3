from __future__ import annotations

from ampc.graph.edit import prune
from ampc.graph.opset import opset_of
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.op_lists import LOW_OPS
from ampc.rewrites.legalize import raise_for_bfloat16, replace_unsupported
from ampc.targets import find_target


@register("legalize")
def run(context: Context, *, keep_opset: bool = False) -> bool:
    """Move to an opset with bf16 kernels, and write out the ops that have no kernel there."""
    model, settings = context.model, context.settings
    target, before = find_target(settings.target), opset_of(model)
    if settings.dtype == "bfloat16" and settings.level != "O0" and not keep_opset:
        if stopped := raise_for_bfloat16(model, target, LOW_OPS):
            context.warn(f"some ops stay fp32 for want of a newer opset: {stopped}")
        if opset_of(model) > before:
            context.note(f"raised the opset from {before} to {opset_of(model)}, for bf16 kernels")
    if replaced := replace_unsupported(model, target):
        prune(model.graph)
    return replaced > 0 or opset_of(model) > before
