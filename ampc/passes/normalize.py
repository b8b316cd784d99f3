from __future__ import annotations

from ampc.graph.io.save import stored_bytes
from ampc.graph.normalize import normalize
from ampc.graph.opset import opset_of, restamp_opset
from ampc.passes.context import Context
from ampc.passes.facts import Original
from ampc.passes.registry import register
from ampc.targets import find_target


@register("normalize", requires=())
def run(context: Context) -> None:
    """Sort the nodes, inline local functions, make names unique, and infer types and shapes."""
    normalize(context.model)
    if context.find(Original) is None:
        context.put(Original(stored_bytes(context.model)))
    # onnx stamps new models with an opset that the runtime refuses, though their ops are older.
    newest = find_target(context.settings.target).opsets.newest
    if newest is not None and restamp_opset(context.model, newest):
        context.note(f"set the opset to {opset_of(context.model)}, the newest ONNX Runtime loads")
