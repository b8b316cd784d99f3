from __future__ import annotations

from ampc.graph.custom_ops import give_types
from ampc.graph.io.save import stored_bytes
from ampc.graph.normalize import normalize
from ampc.graph.opset import opset_of, restamp_opset
from ampc.graph.query import name_of
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.passes.writing_out import bound_opset
from ampc.support.errors import listing
from ampc.support.options.rewriting import Normalize
from ampc.targets import find_target


@register(
    "normalize",
    Normalize,
    provides=(facts.NORMAL_FORM, facts.ORIGINAL_SIZE),
    preserves=(facts.RANGES,),
)
def run(context: Context, options: Normalize) -> bool:
    """Sort the nodes, inline local functions, make names unique, and infer types and shapes."""
    inputs = context.model.graph.inputs
    if options.fold_weights and (stored := [name_of(v) for v in inputs if v.is_initializer()]):
        inputs[:] = [value for value in inputs if not value.is_initializer()]
        context.note(f"these inputs are now constants, and cannot be fed: {listing(stored)}")
    normalize(context.model)
    context.put(facts.NORMAL_FORM, True)
    if not context.holds(facts.ORIGINAL_SIZE):
        context.put(facts.ORIGINAL_SIZE, stored_bytes(context.model))
    before = opset_of(context.model)
    if options.max_opset is not None and bound_opset(context.model, options.max_opset):
        context.note(f"lowered the opset from {before} to {options.max_opset}")
    if options.custom_ops:
        give_types(context.model, options.custom_ops)
    # onnx stamps new models with an opset that the runtime refuses, though their ops are older.
    newest = find_target(context.settings.target).opsets.newest
    if newest is not None and restamp_opset(context.model, newest):
        context.note(f"set the opset to {opset_of(context.model)}, the newest the target loads")
    return True
