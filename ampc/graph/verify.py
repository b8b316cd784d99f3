"""The check that runs between passes: scopes, order, names and types."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from ampc.graph.control_flow import ties
from ampc.graph.query import attribute, describe, element_type, subgraphs
from ampc.graph.schemas import Signature, signature_of, type_name
from ampc.support.errors import AmpcError

MAX_NODES = 1_000_000
MAX_NESTING = 24


class InvalidGraph(AmpcError):
    """A graph that no runtime would load."""


def check_limits(node_count: int, depth: int) -> None:
    if node_count > MAX_NODES:
        raise AmpcError(f"the model has {node_count:,} nodes, past the limit of {MAX_NODES:,}")
    if depth > MAX_NESTING:
        raise AmpcError(f"the model nests {depth} levels deep, past the limit of {MAX_NESTING}")


def verify(model: ir.Model) -> None:
    """Raise ``InvalidGraph`` at the first fault."""
    _verify_graph(model.graph, {}, model.opset_imports)


def _verify_graph(graph: ir.Graph, visible: dict[str, ir.Value], opsets: Mapping[str, int]) -> None:
    outer_count = len(visible)

    def define(value: ir.Value) -> None:
        if (name := value.name) and visible.setdefault(name, value) is not value:
            raise InvalidGraph(f"the name {name!r} is defined twice")

    for value in (*graph.inputs, *graph.initializers.values()):
        define(value)
        tensor = value.const_value
        if tensor is not None and element_type(value) not in (None, tensor.dtype):
            raise InvalidGraph(f"{value.name!r} is declared {value.dtype} but holds {tensor.dtype}")
    for node in graph:
        for read in node.inputs:
            if read is not None and visible.get(read.name or "") is not read:
                raise InvalidGraph(f"{describe(node)} reads {read.name!r}, which is not defined")
        if node.domain not in opsets:
            raise InvalidGraph(f"{describe(node)} is from a domain that the model does not import")
        nested = subgraphs(node)
        for subgraph in nested:
            _verify_graph(subgraph, visible, opsets)
        fault = _carried_fault(node) if nested else type_fault(node, opsets)
        if fault:
            raise InvalidGraph(f"{describe(node)} {fault}")
        for value in node.outputs:
            define(value)
    for value in graph.outputs:
        if visible.get(value.name or "") is not value:
            raise InvalidGraph(f"nothing produces the output {value.name!r}")
    while len(visible) > outer_count:
        visible.popitem()


def type_fault(node: ir.Node, opsets: Mapping[str, int]) -> str | None:
    signature = signature_of(node, opsets)
    if signature is None:
        return None
    if len(node.inputs) not in signature.input_counts:
        return f"has {len(node.inputs)} inputs, which its op does not allow"
    if node.op_type == "Cast":
        result = element_type(node.outputs[0])
        if result is not None and result != attribute(node, "to"):
            return "has a result whose type is not the one it casts to"
    inputs = tuple([value and type_name(value.type) for value in node.inputs])
    outputs = tuple([type_name(value.type) if value.name else None for value in node.outputs])
    return _binding_fault(signature, inputs, outputs)


@functools.lru_cache(maxsize=4096)
def _binding_fault(
    signature: Signature, inputs: tuple[str | None, ...], outputs: tuple[str | None, ...]
) -> str | None:
    typed = [(signature.input_variable(i), name) for i, name in enumerate(inputs)]
    typed += [(signature.output_variable(i), name) for i, name in enumerate(outputs)]
    bound: dict[str, str] = {}
    for variable, name in typed:
        if name is None:
            continue
        if not signature.allows(variable, name):
            return f"does not take {name} for {variable}"
        if variable not in signature.mixed and bound.setdefault(variable, name) != name:
            return f"mixes {bound[variable]} and {name}"
    return None


def _carried_fault(node: ir.Node) -> str | None:
    for tie in ties(node):
        kinds = {element_type(value) for value in tie.values()} - {None}
        if len(kinds) > 1:
            return f"passes {tie.defined[0].name!r} in types that differ"
    return None
