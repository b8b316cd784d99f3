"""Removing casts that change nothing."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.edit import remove_node
from ampc.graph.query import attribute, element_type, is_float_cast, nodes, operands
from ampc.graph.tensors import FLOAT, LOW


def remove_redundant_casts(model: ir.Model) -> bool:
    """Casts to a value's own type, narrowings of what was just widened, and repeats, if any."""
    changed = False
    made: dict[tuple[ir.Graph | None, ir.Value, int], ir.Value] = {}
    for node in nodes(model.graph):
        if node.op_type != "Cast" or not is_float_cast(node):
            continue
        source, result, to = operands(node)[0], node.outputs[0], attribute(node, "to")
        before = source.producer()
        if before is not None and is_float_cast(before) and element_type(source) == FLOAT:
            narrow = operands(before)[0]
            if element_type(narrow) in LOW:  # widening is exact
                node.replace_input_with(0, source := narrow)
                changed = True
        key = (node.graph, source, to)
        same = source if element_type(source) == to else made.setdefault(key, result)
        changed |= same is not result
        if same is not result and not result.is_graph_output():
            result.replace_all_uses_with(same)
            remove_node(node)
        elif same is source:
            node.op_type = "Identity"
            node.attributes.clear()
    return changed
