"""Lending a model to GraphSurgeon, and putting back what that round trip drops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from ampc.graph.edit import forget_names
from ampc.graph.io.load import export_graphsurgeon, load_model
from ampc.graph.io.protos import proto_graphs
from ampc.graph.io.save import to_proto
from ampc.graph.query import describe, graphs, name_of, nodes, op_name, values
from ampc.graph.shapes.declared import DECLARED, OWN_SYMBOLS, forget_proofs, interface
from ampc.support.errors import AmpcError, listing

_MODEL_FIELDS = (
    "ir_version",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)
_QUANTIZATION = "quant_parameter_tensor_names"  # where onnx-ir keeps a value's annotation
_Kind = onnx.AttributeProto

Shapes = dict[ir.Value, ir.Shape | None]
Hidden = dict[str, list[str]]
"""Per node, the attributes that GraphSurgeon was not shown."""


def edit_with_graphsurgeon(
    model: ir.Model, change: Callable[[Any], Any]
) -> tuple[ir.Model, list[str]]:
    """The changed model, and a description of each kind of thing that could not be put back."""
    import onnx_graphsurgeon as gs

    for node in nodes(model.graph):
        if any(item.type == ir.AttributeType.GRAPHS for item in node.attributes.values()):
            raise AmpcError(f"GraphSurgeon cannot hold the list of graphs in the {describe(node)}")
    forget_proofs(model)
    proto, written = to_proto(model), dict(interface(model))
    hidden = _hide_what_it_cannot_hold(proto)
    graph = gs.import_onnx(proto)
    returned = change(graph)
    edited = load_model(export_graphsurgeon(returned if isinstance(returned, gs.Graph) else graph))
    for name in _MODEL_FIELDS:
        setattr(edited, name, getattr(model, name))
    edited.metadata_props.update(model.metadata_props)
    edited.meta.update(model.meta)
    forget_names(edited)
    _restore_weights(model.graph, edited.graph)
    _restore_inputs(model.graph, edited.graph)
    lost = {
        "attributes of": list(_restore_attributes(model.graph, edited.graph, hidden)),
        "notes on": list(_restore_notes(model.graph, edited.graph, written)),
    }
    return edited, [
        f"the {what} {listing(names)}, which it removed or renamed"
        for what, names in lost.items()
        if names
    ]


def _hide_what_it_cannot_hold(proto: onnx.ModelProto) -> Hidden:
    hidden: Hidden = {}
    for graph, _ in proto_graphs(proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if not value.type.HasField("tensor_type"):
                value.ClearField("type")
        for node in graph.node:
            for index in reversed(range(len(node.attribute))):
                if not _survives(node.attribute[index]):
                    hidden.setdefault(node.name, []).append(node.attribute.pop(index).name)
    return hidden


def _survives(attribute: onnx.AttributeProto) -> bool:
    """GraphSurgeon decodes every string, and infers a list's type from its first item."""
    try:
        for text in (attribute.s, *attribute.strings):
            text.decode()
    except UnicodeDecodeError:
        return False
    is_single = attribute.type in (_Kind.FLOAT, _Kind.INT, _Kind.STRING, _Kind.TENSOR, _Kind.GRAPH)
    return is_single or bool(attribute.floats or attribute.ints or attribute.strings)


def _restore_weights(old: ir.Graph, new: ir.Graph) -> None:
    """GraphSurgeon reorders weights, and copies one into every subgraph that reads it."""
    for subgraph in list(graphs(new))[1:]:
        for name in [name for name in subgraph.initializers if name in old.initializers]:
            copy = subgraph.initializers[name]
            if not copy.is_graph_output():
                del subgraph.initializers[name]
                if name in new.initializers:
                    copy.replace_all_uses_with(new.initializers[name])
                else:
                    new.register_initializer(copy)
    order = {name: index for index, name in enumerate(old.initializers)}
    for name in sorted(new.initializers, key=lambda name: order.get(name, len(order))):
        new.register_initializer(new.initializers.pop(name))


def _restore_inputs(old: ir.Graph, new: ir.Graph) -> None:
    """GraphSurgeon makes an input with a default a constant, and drops one that nothing reads."""
    listed = {value.name: value for value in new.inputs}
    for index, value in enumerate(old.inputs):
        name = name_of(value)
        if name in listed:
            if not value.is_initializer():  # a trained parameter holds its starting value
                listed[name].const_value = value.const_value
        elif value.is_initializer():
            if name not in new.initializers and not value.uses():
                unread = ir.Value(name=name, type=value.type, const_value=value.const_value)
                new.register_initializer(unread)
            if name in new.initializers:
                new.initializers[name].shape = value.shape
                new.inputs.insert(index, new.initializers[name])


def _restore_attributes(old: ir.Graph, new: ir.Graph, hidden: Hidden) -> Iterator[str]:
    """Yields the nodes whose hidden attributes have nowhere to go."""
    survivors = {(node.name, op_name(node)): node for node in nodes(new)}
    for node in nodes(old):
        survivor, names = survivors.get((node.name, op_name(node))), hidden.get(name_of(node), [])
        if survivor is None:
            yield from [name_of(node)] if names else []
            continue
        for name, attribute in node.attributes.items():
            if name in survivor.attributes:  # put back last, which restores the order too
                survivor.attributes[name] = survivor.attributes.pop(name)
                survivor.attributes[name].doc_string = attribute.doc_string
            elif name in names:
                survivor.attributes[name] = attribute


def _restore_notes(old_graph: ir.Graph, new_graph: ir.Graph, written: Shapes) -> Iterator[str]:
    """Yields the names of what had notes and is gone."""
    for members in (nodes, values, lambda graph: list(graphs(graph))):
        survivors: dict[Any, Any] = {item.name: item for item in members(new_graph)}
        for old in members(old_graph):
            new = survivors.get(old.name)
            if new is None:
                if old.doc_string or old.metadata_props or _QUANTIZATION in old.meta:
                    yield old.name or ""
                continue
            new.doc_string = new.doc_string or old.doc_string
            new.metadata_props.update({**old.metadata_props, **new.metadata_props})
            if isinstance(old, ir.Node):
                new.meta.update(old.meta)
            elif isinstance(old, ir.Value):
                _restore_value(old, new, written)


def _restore_value(old: ir.Value, new: ir.Value, written: Shapes) -> None:
    was_hidden = new.type is None and not isinstance(old.type, ir.TensorType)
    if was_hidden or (new.type, new.shape) == (old.type, written.get(old, old.shape)):
        new.type, new.shape = old.type, old.shape  # with their denotations
    elif new.type is None and (new.is_graph_input() or new.is_graph_output()):
        new.type = old.type
    for key in (_QUANTIZATION, DECLARED, OWN_SYMBOLS):
        if key in old.meta:
            new.meta[key] = old.meta[key]
