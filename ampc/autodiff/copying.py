"""Copies the nodes of a function or a subgraph to another place."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import fresh_name, value_like
from ampc.graph.query import name_of, op_name
from ampc.graph.tensors import detached

Copies = dict[ir.Value, ir.Value | None]
"""What stands for each value in the copy. A value that is not listed stands for itself."""

Substitute = Callable[[Builder, ir.Node], bool]
"""May build something else for a node and list its results in the copies; says if it did."""


def copy_nodes(
    b: Builder, graph: ir.Graph, copies: Copies, substitute: Substitute | None = None
) -> None:
    """Build the nodes of ``graph`` with ``b``. Its inputs must be in ``copies`` already."""
    _share_initializers(b.model, graph, copies)
    for node in graph:
        here = b
        if node.name:  # those of a standard function have no names, and no settings to inherit
            kept = {key: node.meta[key] for key in (marks.KEEP_FP32,) if key in node.meta}
            here = b.noting({**kept, marks.ORIGINS: marks.lineage(node)})
        if substitute is None or not substitute(here, node):
            copy_node(here, node, copies, lambda g, at=here: copy_graph(at, g, copies, substitute))  # type: ignore[misc]


def copy_node(
    b: Builder, node: ir.Node, copies: Copies, nested: Callable[[ir.Graph], ir.Graph]
) -> ir.Node:
    inputs = [value and copies.get(value, value) for value in node.inputs]
    op_type, attributes = node.op_type, list(map(_as_tensor, node.attributes.values()))
    if op_name(node) == "CastLike" and inputs[1] is not None and inputs[1].dtype is not None:
        op_type, attributes = "Cast", [ir.AttrInt64("to", int(inputs[1].dtype))]
        del inputs[1]
    for index, item in enumerate(attributes):
        if item.type == ir.AttributeType.GRAPH:
            attributes[index] = ir.AttrGraph(item.name, nested(item.value))
    outputs = [ir.Value(name=None if value.name else "") for value in node.outputs]
    copy = ir.Node(node.domain, op_type, inputs, attributes, outputs=outputs)
    b.add(copy)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.type = new.type or old.type
        new.shape = new.shape if old.shape is None else old.shape
        copies[old] = new
    return copy


def copy_graph(
    b: Builder, graph: ir.Graph, copies: Copies, substitute: Substitute | None = None
) -> ir.Graph:
    return fill_graph(start_graph(b, graph, copies), graph, copies, substitute)


def start_graph(b: Builder, graph: ir.Graph, copies: Copies) -> Builder:
    """A builder for a new subgraph that has the inputs of ``graph``."""
    inner = b.nested("body")
    for value in graph.inputs:
        new = copies[value] = value_like(value, fresh_name(b.model, name_of(value)))
        inner.graph.inputs.append(new)
    return inner


def fill_graph(
    inner: Builder, graph: ir.Graph, copies: Copies, substitute: Substitute | None
) -> ir.Graph:
    copy_nodes(inner, graph, copies, substitute)
    for value in graph.outputs:
        inner.output(inner.wrap(copies.get(value) or value))
    return inner.graph


def _share_initializers(model: ir.Model, graph: ir.Graph, copies: Copies) -> None:
    """Move a subgraph's weights to the main graph, where the copy can read them too."""
    for name, value in list(graph.initializers.items()):
        if value.is_graph_output():
            new = copies[value] = value_like(value, fresh_name(model, name))
            new.const_value = detached(value.const_value)
            model.graph.register_initializer(new)
        elif not value.is_graph_input():
            del graph.initializers[name]
            model.graph.register_initializer(value)


def _as_tensor(item: ir.Attr) -> ir.Attr:
    """A Constant's number or list, in the form that normalized graphs have."""
    if item.name not in ("value_int", "value_ints", "value_float", "value_floats"):
        return item
    dtype = np.int64 if "int" in item.name else np.float32
    return ir.AttrTensor("value", ir.Tensor(np.array(item.value, dtype)))
