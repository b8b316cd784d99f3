from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ampc.graph.query import element_type, name_of
from ampc.graph.tensors import FLOAT, LOW, LOW_TYPES
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.classify import classify
from ampc.precision.op_lists import OpLists
from ampc.precision.ranges import Ranges
from ampc.precision.sites import find_sites
from ampc.support.config import as_names
from ampc.support.errors import AmpcError
from ampc.support.patterns import select
from ampc.targets import find_target


@register("classify", analysis=True)
def run(
    context: Context,
    *,
    low: Sequence[str] = (),
    fp32: Sequence[str] = (),
    gray: Sequence[str] = (),
    fp32_nodes: Sequence[str] = (),
    fp32_tensors: Sequence[str] = (),
    only: Sequence[str] = (),
    low_io: Sequence[str] = (),
) -> None:
    """Settle what kernels, the user's choices, safety rules and the op lists decide."""
    model, settings = context.model, context.settings
    if "ampc.step" in model.metadata_props:
        raise AmpcError(
            "this is a compiled step; compile its model again with the settings you want"
        )
    op_lists = OpLists(low, fp32, gray, fp32_nodes, fp32_tensors, only)
    ends = {
        name_of(value)
        for value in (*model.graph.inputs, *model.graph.outputs)
        if isinstance(value.type, ir.TensorType) and element_type(value) in (FLOAT, *LOW)
    }
    chosen = select(as_names(low_io, "low_io"), ends, "low_io", "float input or output")
    chosen -= {name_of(v) for v in model.graph.inputs if element_type(v) in LOW}
    site_graph = find_sites(model, LOW_TYPES[settings.dtype], find_target(settings.target), chosen)
    context.put(classify(site_graph, settings.level, op_lists, context.find(Ranges), context.warn))
