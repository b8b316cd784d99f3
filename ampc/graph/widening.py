"""Making a 16-bit model fp32, and giving it its own types again."""

from __future__ import annotations

import json
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder
from ampc.graph.edit import set_attribute, set_element_type
from ampc.graph.query import element_type, name_of, nodes, results, subgraphs, values
from ampc.graph.schemas import signature_of
from ampc.graph.shapes.inference import Inference
from ampc.graph.tensors import FLOAT, LOW, LOW_TYPES, SMALL, convert_array, dtype_name, retyped

KEY = "ampc.widened"
"""In a widened model's metadata: JSON that lists the values of each 16-bit type."""


def has_low_weights(model: ir.Model) -> bool:
    stored = (value.const_value for value in values(model.graph))
    return any(tensor is not None and tensor.dtype in LOW and tensor.size > 1 for tensor in stored)


def widen(model: ir.Model) -> None:
    """No number changes, no weight is read, and the nodes stay as they are, Casts too."""
    record: dict[str, list[str]] = {}
    for node in nodes(model.graph):
        if any(element_type(value) in LOW for value in node.outputs):
            retype_attributes(node, LOW, FLOAT)
    for value in values(model.graph):
        if (dtype := element_type(value)) is not None and dtype in LOW:
            record.setdefault(dtype_name(dtype), []).append(name_of(value))
            _retype(value, FLOAT)
    model.metadata_props[KEY] = json.dumps(record)


def take_record(model: ir.Model) -> dict[str, ir.DataType]:
    """The types that ``widen`` replaced, by value. The model no longer holds them afterwards."""
    record = json.loads(model.metadata_props.pop(KEY, "{}"))
    return {name: LOW_TYPES[dtype] for dtype, names in record.items() for name in names}


def narrow(model: ir.Model, types: dict[str, ir.DataType]) -> None:
    """Undo ``widen``. What was added since takes the type of what it is combined with."""
    for value in values(model.graph):
        if value.name in types:
            _retype(value, types[name_of(value)])
    inference = Inference(model.opset_imports)
    for node in nodes(model.graph):
        if low := [types[name_of(value)] for value in results(node) if value.name in types]:
            retype_attributes(node, [FLOAT], low[0])
        _match_constants(model, node)
        if len(low) < len(results(node)) and not subgraphs(node):
            inference.node(node)


def _match_constants(model: ir.Model, node: ir.Node) -> None:
    if (signature := signature_of(node, model.opset_imports)) is None or signature.mixed:
        return
    floats = [
        (signature.input_variable(index), value)
        for index, value in enumerate(node.inputs)
        if value is not None and value.dtype in (FLOAT, *LOW)
    ]
    computed = {variable: value.dtype for variable, value in floats if value.const_value is None}
    for variable, value in floats:
        if value.is_initializer() and (dtype := computed.get(variable)) and dtype != value.dtype:
            _retype(value, dtype)


def store_narrow(model: ir.Model, types: dict[str, ir.DataType]) -> None:
    """Store in 16 bits again each large weight that is read in fp32, and still fits them."""
    b = Builder(model, before=next(iter(model.graph), None), prefix="ampc/stored")
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if name not in types or value.dtype != FLOAT or tensor is None or tensor.size <= SMALL:
            continue
        array = tensor.numpy()
        if not value.is_graph_output() and np.array_equal(convert_array(array, types[name]), array):
            readers = list(value.uses())
            _retype(value, types[name])
            wide = b.wrap(value).cast(FLOAT).value
            for reader, index in readers:
                reader.replace_input_with(index, wide)


def _retype(value: ir.Value, dtype: ir.DataType) -> None:
    set_element_type(value, dtype)
    if value.const_value is not None:
        value.const_value = retyped(value.const_value, dtype)


def retype_attributes(node: ir.Node, old: Collection[ir.DataType], new: ir.DataType) -> None:
    """Those that name the type of the node's result, or hold the result."""
    for name, item in list(node.attributes.items()):
        if name in ops.TYPE_ATTRIBUTES and item.value in old:
            set_attribute(node, name, int(new))
        elif item.type == ir.AttributeType.TENSOR and item.value.dtype in old:
            node.attributes[name] = ir.AttrTensor(name, retyped(item.value, new))
        elif item.type == ir.AttributeType.TYPE_PROTO:
            holder = ir.Value(type=item.value.type)
            set_element_type(holder, new)
            kind = ir.TypeAndShape(holder.type, item.value.shape)
            node.attributes[name] = ir.AttrTypeProto(name, kind)
