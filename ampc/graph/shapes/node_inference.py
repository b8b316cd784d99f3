"""ONNX's type and shape inference for one node, remembered for nodes that look alike."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ampc.graph.io.protos import holds_map
from ampc.graph.query import element_type
from ampc.graph.schemas import onnx_schema, signature_of, tensor_type, type_name
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.shapes.rules import BROADCASTING
from ampc.graph.shapes.symbolic import known_ints
from ampc.graph.tensors import FLOAT, INT64, small_constant

Inferred = tuple[Any, Dims | None]
"""A type, or None, and a shape."""

_CACHE_LIMIT = 50_000
_FLOATS_DECIDE_SHAPE = {"Resize", "Upsample", "Range", "OneHot"}

_cache: dict[Hashable, tuple[list[Inferred], str | None]] = {}


def infer_outputs(node: ir.Node, opsets: Mapping[str, int]) -> tuple[list[Inferred], str | None]:
    """What is known of each output, and ONNX's complaint about the node, if it has one."""
    data = [_shape_data(node, value) for value in node.inputs]
    key = (
        node.domain,
        node.op_type,
        opsets.get(node.domain),
        tuple([_attribute_key(item) for item in node.attributes.data.values()]),
        tuple([value and (type_name(value.type), dims_of(value)) for value in node.inputs]),
        tuple([None if array is None else array.tobytes() for array in data]),
        tuple([value.name == "" for value in node.outputs]),
    )
    found = _cache.get(key)
    if found is None:
        if len(_cache) > _CACHE_LIMIT:
            _cache.clear()
        found = _cache[key] = _infer(node, opsets, data)
    return found


def _attribute_key(item: ir.Attr) -> Hashable:
    if item.type == ir.AttributeType.TENSOR:
        return item.name, item.value.dtype, item.value.shape.numpy()
    if item.type in (ir.AttributeType.INT, ir.AttributeType.STRING, ir.AttributeType.FLOAT):
        return item.name, item.value
    return item.name, repr(item.value)


def _shape_data(node: ir.Node, value: ir.Value | None) -> Any:
    if value is None or value.shape is None or len(value.shape) > 1 or node.op_type in BROADCASTING:
        return None
    dtype = element_type(value)
    if dtype == FLOAT and node.op_type in _FLOATS_DECIDE_SHAPE:
        return small_constant(value)
    if dtype in (INT64, ir.DataType.INT32) and (entries := known_ints(value)) is not None:
        array = np.array(entries, value.dtype.numpy())  # type: ignore[union-attr]
        return array if len(value.shape) else array.reshape(())
    return None


def _infer(
    node: ir.Node, opsets: Mapping[str, int], data: list[Any]
) -> tuple[list[Inferred], str | None]:
    schema = onnx_schema(node.domain, node.op_type, opsets.get(node.domain, 1))
    found: dict[str, onnx.TypeProto] = {}
    complaint = None
    if schema is not None and all(v is None or type_name(v.type) for v in node.inputs):
        for with_shapes in (True, False):  # a type may be right where shapes do not fit
            try:
                found = _ask_onnx(schema, node, opsets, data, with_shapes)
                break
            except Exception as error:
                complaint = complaint or str(error)
    sizes = {str(dim): dim for value in node.inputs for dim in dims_of(value) or ()}
    # Some of ONNX's rules read a symbol as 0.
    least = int("0" not in sizes and not all(isinstance(dim, int) for dim in sizes.values()))
    outputs = []
    for index in range(len(node.outputs)):
        proto = found.get(f"out{index}")
        kind, dims = None, None
        if proto is not None and not holds_map(proto):
            kind = ir.serde.deserialize_type_proto_for_type(proto)
            if (shape := ir.serde.deserialize_type_proto_for_shape(proto)) is not None:
                dims = tuple(
                    d if type(d) is int and d >= least else sizes.get(str(d)) for d in shape
                )
        if type_name(kind) in (None, "tensor(undefined)"):
            kind = _type_from_signature(node, index, opsets)
        outputs.append((kind, dims))
    return outputs, complaint


def _ask_onnx(
    schema: Any, node: ir.Node, opsets: Mapping[str, int], data: list[Any], with_shapes: bool
) -> dict[str, onnx.TypeProto]:
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.output.extend(f"out{i}" if v.name != "" else "" for i, v in enumerate(node.outputs))
    for item in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), item)
    types, tensors = {}, {}
    for index, (value, array) in enumerate(zip(node.inputs, data, strict=True)):
        name = "" if value is None else f"in{index}"
        proto.input.append(name)
        if value is not None and value.type is not None:
            types[name] = onnx.TypeProto()
            ir.serde.serialize_type_into(types[name], value.type)
            if with_shapes and (dims := dims_of(value)) is not None:
                ir.serde.serialize_shape_into(types[name], ir.Shape(dims))
            if with_shapes and array is not None:
                tensors[name] = onnx.numpy_helper.from_array(array, name)
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return onnx.shape_inference.infer_node_outputs(
        schema, proto, types, tensors, opset_imports=imports
    )


def _type_from_signature(node: ir.Node, index: int, opsets: Mapping[str, int]) -> Any:
    signature = signature_of(node, opsets)
    if signature is None:
        return None
    if node.op_type == "Cast" and "to" in node.attributes:
        return ir.TensorType(ir.DataType(node.attributes["to"].as_int()))
    variable = signature.output_variable(index)
    for position, value in enumerate(node.inputs):
        if value is not None and value.type and signature.input_variable(position) == variable:
            return None if variable in signature.mixed else value.type
    choices = signature.allowed.get(variable, frozenset({variable}))
    return tensor_type(next(iter(choices))) if len(choices) == 1 else None
