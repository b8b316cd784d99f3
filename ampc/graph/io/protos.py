"""What onnx-ir cannot hold (sparse tensors, map types, leftover notes), carried around it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from ampc.graph.query import CONTROL_FLOW, graphs
from ampc.graph.tensors import SparseTensor

_MAP_DOMAIN = "ampc.map"

LEFTOVER_NOTES = "ampc.leftover_notes"
"""In ``model.meta``, by name: the metadata of values that another tool removed from the graph,
and left described. A quantizer does so with the weights that it replaces."""


def proto_graphs(graph: onnx.GraphProto, depth: int = 0) -> Iterator[tuple[onnx.GraphProto, int]]:
    """A graph and those nested in it, with their depths, in the order of ``query.graphs``."""
    yield graph, depth
    for node in graph.node:
        for attribute in node.attribute if node.op_type in CONTROL_FLOW or node.domain else ():
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from proto_graphs(attribute.g, depth + 1)
            for nested in attribute.graphs:
                yield from proto_graphs(nested, depth + 1)


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """``proto`` as a working model. It is left unchanged, but shares its tensors."""
    if not any(_needs_help(graph) for graph, _ in proto_graphs(proto.graph)):
        return _deserialize(proto)
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    sparse = [_disguise(graph) for graph, _ in proto_graphs(copy.graph)]
    model = _deserialize(copy)
    for graph, tensors in zip(graphs(model.graph), sparse, strict=True):
        for tensor in tensors:
            graph.initializers[str(tensor.name)].const_value = tensor
    return model


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    """onnx-ir lets what is declared for an output replace the shape of an input of that name."""
    model = ir.serde.deserialize_model(proto)
    for value, declared in zip(model.graph.inputs, proto.graph.input, strict=True):
        if value.is_graph_output():
            value.shape = ir.serde.deserialize_type_proto_for_shape(declared.type)
    noted = [info for info in proto.graph.value_info if info.metadata_props]
    model.meta[LEFTOVER_NOTES] = {
        info.name: {entry.key: entry.value for entry in info.metadata_props}
        for info in noted
        if info.name not in model.graph.initializers
    }
    return model


def restore_maps(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.HasField("opaque_type") and value.type.opaque_type.domain == _MAP_DOMAIN:
            value.type.ParseFromString(bytes.fromhex(value.type.opaque_type.name))


def sparse_proto(tensor: SparseTensor, name: str) -> onnx.SparseTensorProto:
    return onnx.SparseTensorProto(
        values=numpy_helper.from_array(tensor.values, name),
        indices=numpy_helper.from_array(tensor.indices),
        dims=tensor.shape.numpy(),
    )


def holds_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return holds_map(getattr(kind, which).elem_type)
    return bool(which == "map_type")


def _sparse_constants(graph: onnx.GraphProto) -> Iterator[onnx.AttributeProto]:
    for node in graph.node:
        if node.op_type == "Constant":
            yield from (item for item in node.attribute if item.name == "sparse_value")


def _needs_help(graph: onnx.GraphProto) -> bool:
    values = (*graph.input, *graph.output, *graph.value_info)
    return (
        len(graph.sparse_initializer) > 0
        or any(holds_map(value.type) for value in values)
        or any(True for _ in _sparse_constants(graph))
    )


def _from_sparse(proto: onnx.SparseTensorProto) -> SparseTensor:
    values, indices = numpy_helper.to_array(proto.values), numpy_helper.to_array(proto.indices)
    return SparseTensor(values, indices, list(proto.dims), proto.values.name)


def _disguise(graph: onnx.GraphProto) -> list[SparseTensor]:
    for value in (*graph.input, *graph.output, *graph.value_info):
        if holds_map(value.type):
            encoded = value.type.SerializeToString().hex()
            value.type.opaque_type.domain, value.type.opaque_type.name = _MAP_DOMAIN, encoded
    for attribute in _sparse_constants(graph):  # the op's result is dense anyway
        dense = numpy_helper.from_array(_from_sparse(attribute.sparse_tensor).numpy())
        attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    tensors = [_from_sparse(sparse) for sparse in graph.sparse_initializer]
    for tensor in tensors:
        graph.initializer.add(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    return tensors
