from __future__ import annotations

import onnx_ir as ir

from ampc.graph.query import element_type, name_of
from ampc.graph.tensors import FLOAT, LOW, LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.classify import classify
from ampc.precision.op_lists import OpLists
from ampc.precision.sites import find_sites
from ampc.support.errors import AmpcError
from ampc.support.options.model import options_of
from ampc.support.options.precision import Classify, Lists
from ampc.support.patterns import select
from ampc.targets import find_target


@register(
    "classify", Classify, uses=(facts.RANGES,), provides=(facts.CLASSIFICATION,), analysis=True
)
def run(context: Context, options: Classify) -> bool:
    """Settle what kernels, the user's choices, safety rules and the op lists decide."""
    model, settings = context.model, context.settings
    if "ampc.step" in model.metadata_props:
        raise AmpcError(
            "this is a compiled step; compile its model again with the settings you want"
        )
    op_lists = OpLists(**{name: getattr(options, name) for name in options_of(Lists)})
    ends = {
        name_of(value)
        for value in (*model.graph.inputs, *model.graph.outputs)
        if isinstance(value.type, ir.TensorType) and element_type(value) in (FLOAT, *LOW)
    }
    chosen = select(options.low_io, ends, "low_io", "float input or output")
    chosen -= {name_of(v) for v in model.graph.inputs if element_type(v) in LOW}
    site_graph = find_sites(model, LOW_TYPES[settings.dtype], find_target(settings.target), chosen)
    found = classify(site_graph, settings.level, op_lists, context.find(facts.RANGES), context.warn)
    context.put(facts.CLASSIFICATION, found)
    return False
