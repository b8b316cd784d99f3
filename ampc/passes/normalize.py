from __future__ import annotations

from ampc.graph.normalize import normalize
from ampc.graph.opset import opset_of
from ampc.graph.save import stored_bytes
from ampc.passes.context import Context
from ampc.passes.facts import Original
from ampc.passes.registry import register
from ampc.rewrites.legalize import lower_opset_stamp
from ampc.targets import find_target


@register("normalize", requires=())
def run(context: Context) -> None:
    """Sort the nodes, inline local functions, make names unique, and infer types and shapes."""
    normalize(context.model)
    if context.find(Original) is None:
        context.put(Original(stored_bytes(context.model)))
    if lower_opset_stamp(context.model, find_target(context.settings.target)):
        context.note(f"set the opset to {opset_of(context.model)}, the newest ONNX Runtime loads")
