"""Holds what was inferred of a model to what ONNX Runtime computes."""

import numpy as np
import onnx
import onnxruntime

from ampc.graph.query import results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size, evaluate
from ampc.graph.shapes.symbolic import flat_contents


def run(proto, feeds, optimize=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def all_values(proto, feeds):
    """Every value of the main graph, from a copy that declares no size."""
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    graph = bare.graph
    del graph.value_info[:], graph.output[:]
    graph.output.extend(
        onnx.ValueInfoProto(name=n) for node in graph.node for n in node.output if n
    )
    for value in graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return feeds | run(bare, feeds)


def assert_inferred(model, arrays):
    """Each proved rank, size and entry is the true one. Returns how many formulas were compared."""
    values = [*model.graph.inputs, *(v for node in model.graph for v in results(node))]
    claims, symbols = [], {}
    for value in values:
        array, dims = arrays.get(value.name), dims_of(value)
        if isinstance(array, np.ndarray) and dims is not None:
            assert len(dims) == array.ndim, (value.name, dims, array.shape)
            claims += [(value.name, *pair) for pair in zip(dims, array.shape, strict=True)]
            if entries := flat_contents(value):
                claims += [(value.name, *pair) for pair in zip(entries, array.flat, strict=True)]
    for _, dim, number in claims:
        if type(dim) is Size and dim.symbols() == {str(dim)}:
            symbols.setdefault(str(dim), int(number))
    for name, dim, number in claims:
        assert dim is None or evaluate(dim, symbols) == number, (name, dim, number, symbols)
    return sum(type(dim) is Size and dim.symbols() != {str(dim)} for _, dim, _ in claims)
