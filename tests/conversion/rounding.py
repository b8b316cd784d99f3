"""A second emulator, which shares no code with ampc's: the search cannot have tuned to it.

Every 16-bit value becomes an fp32 one that is cast down and up again. That is a runtime that fuses
nothing and computes in fp32 inside each kernel. It knows no target's quirks.
"""

import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, GraphProto, TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT
LOW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def with_rounding(model):
    """An fp32 model that rounds where ``model`` holds 16 bits. Run it without optimizations."""
    result = _typed(model)
    _rewrite(result.graph)
    return result


def _subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _graphs(graph):
    yield graph
    for node in graph.node:
        for subgraph in _subgraphs(node):
            yield from _graphs(subgraph)


def _types(graph):
    """The element type of each typed value of one scope; 0 for sequences and optionals."""
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for value in (*graph.value_info, *graph.input, *graph.output):
        kind = value.type.WhichOneof("value")
        if kind and (kind != "tensor_type" or value.type.tensor_type.elem_type):
            types[value.name] = value.type.tensor_type.elem_type
    return types


def _typed(model):
    """A copy with types from ONNX's inference. The model's own annotations only fill the gaps."""
    copy = onnx.inliner.inline_local_functions(model)
    declared = []
    for graph in _graphs(copy.graph):
        declared.append([helper.make_value_info(v.name, v.type) for v in graph.value_info])
        graph.ClearField("value_info")
    copy = onnx.shape_inference.infer_shapes(copy)
    for graph, values in zip(_graphs(copy.graph), declared, strict=True):
        known = _types(graph)
        graph.value_info.extend(value for value in values if value.name not in known)
    while _type_a_foreign_node(copy.graph):
        copy = onnx.shape_inference.infer_shapes(copy)
    return copy


def _type_a_foreign_node(graph):
    """If ONNX does not know the first untyped node's op, it takes its first float's type."""
    types = _types(graph)
    for node in graph.node:
        if untyped := [name for name in node.output if name and name not in types]:
            floats = [types[name] for name in node.input if types.get(name) in (FLOAT, *LOW)]
            if not floats or onnx.defs.has(node.op_type, node.domain):
                return False
            graph.value_info.extend(
                helper.make_tensor_value_info(name, floats[0], None) for name in untyped
            )
            return True
    return False


def _widen_tensor(tensor):
    if tensor.data_type in LOW:
        array = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _widen_type(proto):
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        _widen_type(getattr(proto, kind).elem_type)
    elif kind == "tensor_type" and proto.tensor_type.elem_type in LOW:
        proto.tensor_type.elem_type = FLOAT


def _widen_attribute(attribute):
    if attribute.type == AttributeProto.TENSOR:
        _widen_tensor(attribute.t)
    elif attribute.type == AttributeProto.SPARSE_TENSOR:
        _widen_tensor(attribute.sparse_tensor.values)
    elif attribute.type == AttributeProto.TYPE_PROTO:
        _widen_type(attribute.tp)
    elif attribute.name in TYPE_ATTRIBUTES and attribute.i in LOW:
        attribute.i = FLOAT


def _rewrite(graph):
    types, nodes = _types(graph), []
    for node in graph.node:
        nodes.append(node)
        for subgraph in _subgraphs(node):
            _rewrite(subgraph)
        for attribute in node.attribute:
            _widen_attribute(attribute)
        for index, name in enumerate(node.output):
            assert not name or name in types, f"the type of {name!r} ({node.op_type}) is unknown"
            if types.get(name) in LOW:
                exact, low = f"{name}::exact", f"{name}::low"
                node.output[index] = exact
                nodes.append(helper.make_node("Cast", [exact], [low], to=types[name]))
                nodes.append(helper.make_node("Cast", [low], [name], to=FLOAT))
    rewritten = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(rewritten.node)
    graph.ClearField("value_info")
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        _widen_tensor(tensor)
    for value in (*graph.input, *graph.output):
        _widen_type(value.type)
