"""Writing a model, one tensor at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from ampc.graph.io import wire
from ampc.graph.io.load import HAD_EXTERNAL_DATA, SOURCES
from ampc.graph.io.protos import proto_graphs, restore_maps, sparse_proto
from ampc.graph.query import graphs, name_of, subgraphs
from ampc.graph.shapes.declared import as_declared
from ampc.graph.tensors import SMALL, SparseTensor
from ampc.support.files import PathLike, writing

_EMBEDDED_LIMIT = 2**31 - 2**27  # protobuf's limit, less room for the graph itself
_ALIGNMENT = 4096

Typed = tuple[ir.Value, Any, ir.Shape | None]
Filler = Callable[[onnx.TensorProto, Any, bool], None]
"""Given an initializer without data, its tensor, and whether it is in the main graph."""


def stored_bytes(model: ir.Model) -> int:
    """The size of all weights and constants."""
    return _graph_bytes(model.graph)


def _graph_bytes(graph: ir.Graph) -> int:
    total, tensors = 0, [value.const_value for value in graph.initializers.data.values()]
    for node in graph:
        if node.op_type == "Constant":
            tensors.append(node.outputs[0].const_value)
        elif nested := subgraphs(node):
            total += sum(map(_graph_bytes, nested))
    for tensor in tensors:
        if type(tensor) is SparseTensor:
            total += tensor.values.nbytes + tensor.indices.nbytes
        elif tensor is not None and tensor.dtype != ir.DataType.STRING:
            total += tensor.nbytes
    return total


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights, in memory."""
    return serialize(model, lambda proto, tensor, _: _embed(proto, tensor))


def to_skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without the data of its large initializers."""
    return serialize(model, lambda *_: None)


def serialize(model: ir.Model, fill: Filler) -> onnx.ModelProto:
    """The model as a proto, in which ``fill`` decides what becomes of each large initializer."""
    all_graphs = list(graphs(model.graph))
    stored = [[(v, v.const_value) for v in graph.initializers.values()] for graph in all_graphs]
    plain = [_plain_values(graph) for graph in all_graphs]
    try:  # onnx-ir passes over what has no data or no type, which is then added far more cheaply
        for value, _ in itertools.chain(*stored):
            value.const_value = None
        for value, _, _ in itertools.chain(*plain):
            value.type = value.shape = None
        with as_declared(model):
            proto = ir.serde.serialize_model(model)
    finally:
        for value, tensor in itertools.chain(*stored):
            value.const_value = tensor
        for value, kind, shape in itertools.chain(*plain):
            value.type, value.shape = kind, shape
    targets = proto_graphs(proto.graph) if len(all_graphs) > 1 else [(proto.graph, 0)]
    for tensors, typed, (target, depth) in zip(stored, plain, targets, strict=True):
        restore_maps(target)
        target.MergeFromString(_value_infos(typed))
        for value, tensor in tensors:
            if tensor is not None:
                _add_initializer(target, name_of(value), tensor, fill, depth == 0)
    return proto


def _add_initializer(
    graph: onnx.GraphProto, name: str, tensor: Any, fill: Filler, in_main_graph: bool
) -> None:
    if type(tensor) is SparseTensor:
        graph.sparse_initializer.append(sparse_proto(tensor, name))
        return
    proto = graph.initializer.add(name=name, data_type=tensor.dtype, dims=tensor.shape.dims)
    if tensor.doc_string:
        proto.doc_string = tensor.doc_string
    for key, note in tensor.metadata_props.items():
        proto.metadata_props.add(key=key, value=note)
    if tensor.dtype == ir.DataType.STRING:
        proto.string_data.extend(tensor.string_data())
    elif tensor.size > SMALL:
        fill(proto, tensor, in_main_graph)
    else:
        _embed(proto, tensor)


def _plain_values(graph: ir.Graph) -> list[Typed]:
    """The inner tensors that have nothing to save but a type and a shape, which mostly repeat."""
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    return [
        (value, value.type, value.shape)
        for value in inner
        if type(value.type) is ir.TensorType
        and not (value.is_graph_output() or value.is_graph_input())
        and not (value.doc_string or value.metadata_props)
    ]


def _value_infos(typed: list[Typed]) -> bytes:
    """Encodes each distinct type once, where onnx-ir would build a message for every value."""
    encoded: dict[Hashable, bytes] = {}
    fields = []
    for value, kind, shape in typed:
        if value.name and not value.is_initializer():  # which states its own type
            key = (kind.dtype, id(shape))
            if key not in encoded:
                info = ir.serde.serialize_value(ir.Value(name="", type=kind, shape=shape))
                encoded[key] = onnx.ValueInfoProto(type=info.type).SerializeToString()
            name = value.name.encode()
            body = wire.field_header(wire.VALUE_NAME, len(name)) + name + encoded[key]
            fields.append(wire.field_header(wire.GRAPH_VALUE_INFO, len(body)) + body)
    return b"".join(fields)


def output_files(model: ir.Model, path: PathLike) -> list[Path]:
    """The files that saving writes: external data, if any, and then the model."""
    target = Path(path)
    if model.meta.get(HAD_EXTERNAL_DATA) or stored_bytes(model) > _EMBEDDED_LIMIT:
        tensors = (v.const_value for g in graphs(model.graph) for v in g.initializers.values())
        if any(tensor is not None and tensor.size > SMALL for tensor in tensors):
            return [target.with_name(target.name + ".data"), target]
    return [target]


def save_model(model: ir.Model, path: PathLike) -> None:
    """Write ``path``, with ``path.data`` if the model came with external data or needs it."""
    files = output_files(model, path)
    with writing(*files, inputs=model.meta.get(SOURCES, ())) as streams:
        write_model(model, files, streams)


def write_model(model: ir.Model, files: list[Path], streams: list[BinaryIO]) -> None:
    """Fill the streams that were opened for ``output_files``."""
    if len(files) == 1:
        _write_embedded(model, streams[0])
        return
    data = streams[0]

    def externalize(proto: onnx.TensorProto, tensor: Any, _: bool) -> None:
        data.write(bytes(-data.tell() % _ALIGNMENT))
        place = {"location": files[0].name, "offset": data.tell(), "length": tensor.nbytes}
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, value in place.items():
            proto.external_data.add(key=key, value=str(value))
        data.write(_raw(tensor))

    streams[1].write(serialize(model, externalize).SerializeToString())


def _write_embedded(model: ir.Model, stream: BinaryIO) -> None:
    streamed: dict[str, Any] = {}

    def defer(proto: onnx.TensorProto, tensor: Any, in_main_graph: bool) -> None:
        if in_main_graph:
            streamed[proto.name] = tensor
        else:
            _embed(proto, tensor)

    proto = serialize(model, defer)
    initializers = []
    for initializer in proto.graph.initializer if streamed else ():
        head, tensor = initializer.SerializeToString(), streamed.get(initializer.name)
        length = 0 if tensor is None else tensor.nbytes
        if tensor is not None:
            head += wire.field_header(wire.TENSOR_RAW_DATA, length)
        head = wire.field_header(wire.GRAPH_INITIALIZER, len(head) + length) + head
        initializers.append((head, tensor, length))
    if streamed:
        proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    total = len(graph) + sum(len(head) + length for head, _, length in initializers)
    # The graph goes last, so that a file cut short anywhere fails to parse.
    stream.write(proto.SerializeToString() + wire.field_header(wire.MODEL_GRAPH, total) + graph)
    for head, tensor, _ in initializers:
        stream.write(head)
        if tensor is not None:
            stream.write(_raw(tensor))


def _raw(tensor: Any) -> Any:
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _embed(proto: onnx.TensorProto, tensor: Any) -> None:
    proto.raw_data = tensor.tobytes()
