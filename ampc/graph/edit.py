"""Small edits that keep a graph well formed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.query import graphs, name_of, nodes, subgraphs, values
from ampc.graph.tensors import FLOAT, DerivedTensor, detached

_NAMES = "ampc.names"
_GIVEN_NAME = "ampc.given_name"


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name


def fresh_name(model: ir.Model, hint: str) -> str:
    """A name that no value or node of the model has, in any scope."""
    if _NAMES not in model.meta:
        items: list[ir.Value | ir.Node] = [*values(model.graph), *nodes(model.graph)]
        remember_names(model, map(name_of, items))
    names: Names = model.meta[_NAMES]
    return names.fresh(hint)


def remember_names(model: ir.Model, taken: Iterable[str]) -> None:
    """Give ``fresh_name`` all the model's names, so that it need not look for them."""
    model.meta[_NAMES] = Names(taken)


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        if node.inputs[index] is not value:
            node.replace_input_with(index, value)


def set_element_type(value: ir.Value, dtype: ir.DataType) -> None:
    """Type objects may be shared between values, so this makes a new one."""
    value.type = _with_element(value.type, dtype)


def _with_element(kind: Any, dtype: ir.DataType) -> Any:
    if type(kind) in (ir.SequenceType, ir.OptionalType):
        return type(kind)(_with_element(kind.elem_type, dtype), denotation=kind.denotation)
    return ir.TensorType(dtype, denotation=None if kind is None else kind.denotation)


def value_like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape)


def scaled_constant(model: ir.Model, value: ir.Value, factors: Any) -> ir.Value:
    """A stored fp32 tensor times ``factors``. It is computed when read, so it stays on disk."""
    tensor = value.const_value
    assert tensor is not None
    scaled = DerivedTensor(lambda: np.asarray(tensor.numpy() * factors), tensor)
    scaled.name = fresh_name(model, f"{name_of(value)}/scaled")
    made = ir.val(scaled.name, FLOAT, value.shape, const_value=scaled)
    made.meta[_GIVEN_NAME] = given_name(value)
    model.graph.register_initializer(made)
    return made


def rename(model: ir.Model, value: ir.Value, hint: str) -> None:
    value.meta[_GIVEN_NAME] = name_of(value)
    value.name = fresh_name(model, hint)


def hand_over_name(model: ir.Model, old: ir.Value, new: ir.Value, suffix: str) -> None:
    """Give ``new`` the name and notes of ``old``, which is renamed with ``suffix``."""
    name = name_of(old)
    rename(model, old, f"{name}{suffix}")
    new.name, new.doc_string = name, old.doc_string
    new.metadata_props.update(old.metadata_props)


def given_name(value: ir.Value) -> str:
    """The name that the value had before it was renamed, or that its source has."""
    name: str = value.meta.get(_GIVEN_NAME, name_of(value))
    return name


def replace_value(model: ir.Model, old: ir.Value, new: ir.Value) -> None:
    """Make everything that reads the node output ``old`` read ``new``. Outputs keep their names."""
    if old.is_graph_output():
        producer, source = old.producer(), new.producer()
        assert producer is not None
        if source is None or new.is_graph_output() or new.graph is not old.graph:
            copy = ir.node("Identity", [new], name=fresh_name(model, f"{old.name}/Identity"))
            copy.outputs[0].name = copy.name
            copy.meta.update(producer.meta)
            producer.append(copy)
            new = copy.outputs[0]
        new.type, new.shape = old.type, old.shape
        hand_over_name(model, old, new, "/replaced")
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_over(model: ir.Model, old: ir.Value, new: ir.Value) -> None:
    """Replace a node's result with a newly built one, which gets its name."""
    is_output = old.is_graph_output()
    replace_value(model, old, new)
    if not is_output:
        new.shape = old.shape if new.shape is None else new.shape
        hand_over_name(model, old, new, "/replaced")


def remove_node(node: ir.Node) -> None:
    """Take a node out, so that it no longer counts as a reader of anything."""
    for member in (node, *(inner for graph in subgraphs(node) for inner in nodes(graph))):
        member.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node)


def prune(graph: ir.Graph) -> bool:
    """Remove the nodes and initializers of a sorted graph that no output depends on, if any."""
    kept, size, changed = set(graph.outputs), len(graph) + len(graph.initializers), False
    for node in reversed(graph):
        if any(map(ir.Value.uses, node.outputs)) or not kept.isdisjoint(node.outputs):
            for nested in subgraphs(node):
                changed |= prune(nested)
        else:
            remove_node(node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value in kept or value.is_graph_input()):
            del graph.initializers[name]
    return changed or len(graph) + len(graph.initializers) < size


def make_input(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Turn an initializer or a node's result into an input of the same name, and return that."""
    if value.producer() is None:
        if value.is_initializer():
            del graph.initializers[name_of(value)]
        value.const_value = None
        if not value.is_graph_input():
            graph.inputs.append(value)
        return value
    fed = value_like(value, name_of(value))
    value.name = f"{value.name}/unused"
    graph.inputs.append(fed)
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    return fed


def keep_outputs(graph: ir.Graph, outputs: Iterable[ir.Value]) -> None:
    """Cut the graph down to what ``outputs`` need, inputs included."""
    graph.outputs[:] = list(dict.fromkeys(outputs))
    prune(graph)
    graph.inputs[:] = [v for v in graph.inputs if v.uses() or v.is_graph_output()]
    prune(graph)


def copy_model(model: ir.Model) -> ir.Model:
    """A copy of a sorted model that shares only its weights' data."""
    copy = model.clone()
    for graph in graphs(copy.graph):
        for value in graph.initializers.values():
            value.const_value = detached(value.const_value)
    copy.meta.update({key: item for key, item in model.meta.items() if key != _NAMES})
    return copy


def forget_names(model: ir.Model) -> None:
    """Call after code that may have named things without ``fresh_name``."""
    model.meta.pop(_NAMES, None)
