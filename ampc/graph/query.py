"""Questions about a graph: what is in it, and who produces and reads each value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from ampc.graph.tensors import FLOATS, is_constant

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def op_name(node: ir.Node) -> str:
    """``Add`` for a standard op, ``com.microsoft.Gelu`` for another."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    return f"{op_name(node)} node {name_of(node)!r}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that are present."""
    return [value for value in node.outputs if value.name]


def produced_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The producer of ``value``, if it is one of ``ops``."""
    node = value.producer() if value is not None else None
    return node if node is not None and op_name(node) in ops else None


def element_type(value: ir.Value | None) -> ir.DataType | None:
    """The type of a tensor, or of the tensors in a sequence or an optional."""
    kind = None if value is None else value.type
    # Types and tensors in onnx-ir are protocols, for which isinstance is very slow.
    return None if kind is None or type(kind) is ir.OpaqueType else kind.dtype


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    if node.op_type not in CONTROL_FLOW and not node.domain:
        return []
    found = []
    for item in node.attributes.values():
        if item.type == _GRAPH and not item.is_ref():
            found.append(item.value)
        elif item.type == _GRAPHS and not item.is_ref():
            found.extend(item.value)
    return found


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and all graphs nested in it, outermost first."""
    yield graph
    for node in [node for node in graph if node.op_type in CONTROL_FLOW or node.domain]:
        for nested in subgraphs(node):
            yield from graphs(nested)


def nodes(graph: ir.Graph) -> list[ir.Node]:
    """All nodes in running order; one with subgraphs comes before the nodes inside it."""
    found = []
    for node in graph:
        found.append(node)
        if node.op_type in CONTROL_FLOW or node.domain:
            for nested in subgraphs(node):
                found += nodes(nested)
    return found


def values(graph: ir.Graph) -> list[ir.Value]:
    """Every named value, in all scopes."""
    return [value for scope in graphs(graph) for value in own_values(scope)]


def own_values(graph: ir.Graph) -> list[ir.Value]:
    """The named values of this scope alone."""
    found = list(graph.inputs)
    found += [value for value in graph.initializers.data.values() if not value.is_graph_input()]
    return found + [value for node in graph for value in node.outputs if value.name]


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for value in own_values(graph)}


def captured(node: ir.Node) -> list[ir.Value]:
    """The values of enclosing scopes that a node's subgraphs read."""
    found: dict[ir.Value, None] = {}
    for graph in subgraphs(node):
        for inner in graph:
            found.update((value, None) for value in reads(inner) if value.graph is not graph)
    return list(found)


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what its subgraphs capture."""
    return operands(node) + captured(node)


def ancestors(
    roots: Iterable[ir.Value], stop: Callable[[ir.Value], bool] | None = None
) -> set[ir.Node]:
    """The nodes that ``roots`` depend on, not looking past values for which ``stop`` is true."""
    found: set[ir.Node] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in found and not (stop and stop(value)):
            found.add(node)
            pending += reads(node)
    return found


def constant_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Those that depend on stored tensors alone, which a runtime can compute as it loads."""
    found: set[ir.Node] = set()
    for node in nodes(graph):
        for value in node.inputs:
            if value is not None and value.producer() not in found and not is_constant(value):
                break
        else:
            if node.inputs and not subgraphs(node):
                found.add(node)
    return found


def is_self_contained(members: list[ir.Node]) -> bool:
    """Whether the nodes share a scope, and nothing else sees any result but the last one's."""
    inside = set(members)
    return all(
        node.graph is members[-1].graph
        and not value.is_graph_output()
        and inside.issuperset(value.consumers())
        for node in members[:-1]
        for value in node.outputs
    )


def is_float_cast(node: ir.Node) -> bool:
    return (
        op_name(node) == "Cast"
        and element_type(node.inputs[0]) in FLOATS
        and attribute(node, "to") in FLOATS
    )


def find_true_prev_op(value: ir.Value) -> ir.Node | None:
    """The node that computes ``value``, in any scope, looking through float-to-float casts.

    None for an input or an initializer.
    """
    node = value.producer()
    while node is not None and is_float_cast(node):
        node = operands(node)[0].producer()
    return node


def find_true_post_op(value: ir.Value) -> list[ir.Node]:
    """The nodes that read ``value``, in any scope, looking through float-to-float casts."""
    found: list[ir.Node] = []
    pending = list(reversed(value.consumers()))
    while pending:
        node = pending.pop()
        if is_float_cast(node):
            pending += reversed(node.outputs[0].consumers())
        else:
            found.append(node)
    return list(dict.fromkeys(found))
