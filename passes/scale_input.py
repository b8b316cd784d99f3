"""A pass written on GraphSurgeon.

    ampc run-passes models/conv.onnx -o conv.fp16.onnx --plugin passes/scale_input.py \
        --passes scale-input,cast,clean --set scale-input.divisor=16
"""

import numpy as np
import onnx_graphsurgeon as gs

import ampc


@ampc.graphsurgeon_pass("scale-input")
def scale_input(graph: gs.Graph, *, divisor: float = 255.0) -> None:
    """Divide the first input inside the model, so that callers can feed raw pixels."""
    raw = graph.inputs[0]
    scaled = gs.Variable(f"{raw.name}/scaled")
    for reader in list(raw.outputs):
        reader.inputs = [scaled if tensor is raw else tensor for tensor in reader.inputs]
    constant = gs.Constant(f"{raw.name}/divisor", np.array(divisor, raw.dtype))
    graph.nodes.append(gs.Node("Div", "scale_input", inputs=[raw, constant], outputs=[scaled]))
