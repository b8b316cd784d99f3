"""Lending a model to GraphSurgeon, and putting back what that round trip drops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ampc.graph.edit import forget_names
from ampc.graph.load import export_graphsurgeon, load_model
from ampc.graph.query import graphs, name_of, nodes, values
from ampc.graph.save import to_proto
from ampc.support.errors import listing

_MODEL_FIELDS = (
    "ir_version",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)


def edit_with_graphsurgeon(
    model: ir.Model, change: Callable[[Any], Any]
) -> tuple[ir.Model, list[str]]:
    """The changed model, and a description of each kind of thing that could not be put back."""
    import onnx_graphsurgeon as gs

    graph = gs.import_onnx(to_proto(model))
    returned = change(graph)
    graph = returned if isinstance(returned, gs.Graph) else graph
    edited = load_model(export_graphsurgeon(graph))
    for name in _MODEL_FIELDS:
        setattr(edited, name, getattr(model, name))
    edited.metadata_props.update(model.metadata_props)
    edited.meta.update(model.meta)
    forget_names(edited)
    _restore_inputs(model, edited)
    lost = _restore_notes(model, edited)
    return edited, [f"the notes on {listing(lost)}, which it removed or renamed"] if lost else []


def _restore_inputs(model: ir.Model, edited: ir.Model) -> None:
    """GraphSurgeon makes an input with a default a constant."""
    stored, listed = edited.graph.initializers, {value.name for value in edited.graph.inputs}
    for index, value in enumerate(model.graph.inputs):
        if value.is_initializer() and value.name in stored and value.name not in listed:
            stored[name_of(value)].shape = value.shape
            edited.graph.inputs.insert(index, stored[name_of(value)])


def _restore_notes(model: ir.Model, edited: ir.Model) -> list[str]:
    lost = []
    for members in (nodes, values, lambda graph: list(graphs(graph))):
        survivors: dict[Any, Any] = {item.name: item for item in members(edited.graph)}
        for old in members(model.graph):
            new = survivors.get(old.name)
            if new is not None:
                new.doc_string = new.doc_string or old.doc_string
                new.metadata_props.update({**old.metadata_props, **new.metadata_props})
                if isinstance(old, ir.Node):
                    new.meta.update(old.meta)
                elif isinstance(old, ir.Value):
                    new.type = new.type or old.type
            elif old.doc_string or old.metadata_props:
                lost.append(old.name or "")
    return lost
