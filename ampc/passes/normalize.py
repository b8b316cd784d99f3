from __future__ import annotations

from ampc.graph.io.save import stored_bytes
from ampc.graph.normalize import normalize
from ampc.graph.opset import opset_of, restamp_opset
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.targets import find_target


@register("normalize", provides=(facts.NORMAL_FORM, facts.ORIGINAL_SIZE), preserves=(facts.RANGES,))
def run(context: Context) -> bool:
    """Sort the nodes, inline local functions, make names unique, and infer types and shapes."""
    normalize(context.model)
    context.put(facts.NORMAL_FORM, True)
    if not context.holds(facts.ORIGINAL_SIZE):
        context.put(facts.ORIGINAL_SIZE, stored_bytes(context.model))
    # onnx stamps new models with an opset that the runtime refuses, though their ops are older.
    newest = find_target(context.settings.target).opsets.newest
    if newest is not None and restamp_opset(context.model, newest):
        context.note(f"set the opset to {opset_of(context.model)}, the newest ONNX Runtime loads")
    return True
