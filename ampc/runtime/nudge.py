"""How far an fp32 model is from itself when only its last bits change."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model
from ampc.graph.query import element_type, nodes, op_name
from ampc.graph.tensors import FLOAT

_ONE_STEP_UP = np.nextafter(np.float32(1), np.float32(2))


def nudged(model: ir.Model) -> ir.Model:
    """A copy in which each product's result is off in its last bit or two.

    Another order of summation, as on another CPU or a GPU, moves it at least as far.
    """
    copy = copy_model(model)
    for node in nodes(copy.graph):
        result = node.outputs[0] if op_name(node) in ops.HEAVY else None
        if result is not None and element_type(result) == FLOAT and (uses := result.uses()):
            b = Builder(copy, node.graph, prefix="nudge")
            moved = b.Mul(result, b.constant(_ONE_STEP_UP, FLOAT)).value
            if (product := moved.producer()) is not None:
                node.append(product)
            for reader, index in uses:
                reader.replace_input_with(index, moved)
    return copy
