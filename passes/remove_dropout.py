"""A pass written on onnx-ir.

    ampc run-passes models/mlp.onnx -o mlp.fp16.onnx \
        --plugin passes/remove_dropout.py --passes remove-dropout,cast,clean
"""

import fnmatch

import onnx_ir as ir

import ampc


@ampc.ir_pass("remove-dropout")
def remove_dropout(model: ir.Model, *, nodes: str = "*") -> None:
    """Turn Dropout into Identity, in a model that was exported in training mode."""
    for node in model.graph.all_nodes():
        if node.op_type != "Dropout" or not fnmatch.fnmatchcase(node.name, nodes):
            continue
        if any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
            continue
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.resize_outputs(1)
