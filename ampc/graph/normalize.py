"""Brings any valid model into the one form that the other passes expect.

Afterwards nodes are sorted, local functions are inlined, each value has a name of its own in the
whole model, Constant nodes hold tensors, CastLike is Cast, values have inferred types, and
a pool whose windows ONNX would miscount has no ``ceil_mode``.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ampc.graph import marks
from ampc.graph.edit import (
    forget_names,
    fresh_name,
    remember_names,
    remove_node,
    set_attribute,
    value_like,
)
from ampc.graph.query import (
    attribute,
    describe,
    element_type,
    graphs,
    name_of,
    nodes,
    op_name,
    own_values,
    subgraphs,
)
from ampc.graph.query import values as all_values
from ampc.graph.shapes.inference import infer_model
from ampc.graph.shapes.windows import POOLS, floor_padding
from ampc.graph.tensors import SMALL, detached
from ampc.graph.verify import InvalidGraph, check_limits
from ampc.support.errors import one_line

_CONSTANT_FORMS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def normalize(model: ir.Model) -> None:
    forget_names(model)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    model.opset_imports.setdefault("", 13)  # for casts, in a model of ai.onnx.ml ops alone
    model.graph.name = model.graph.name or "main"
    if model.ir_version < 4:  # where every initializer had to be listed, yet none could be fed
        model.graph.inputs[:] = [v for v in model.graph.inputs if not v.is_initializer()]
        model.ir_version = 4
    for graph in list(graphs(model.graph))[1:]:
        _copy_outer_outputs(model, graph)
    if model.functions:
        _inline_functions(model)
    if not _is_sorted(model.graph, set()):
        _sort(model.graph)
    members = nodes(model.graph)
    _make_names_unique(model, members)
    casts, pools = [], []
    for node in members:
        if (op := op_name(node)) == "Constant":
            _simplify_constant(node)
        elif op == "CastLike":
            casts.append(node)
        elif op in POOLS and attribute(node, "ceil_mode"):
            pools.append(node)
        elif node.domain == "com.microsoft":  # ONNX Runtime's optimizer may omit the import
            model.opset_imports.setdefault(node.domain, 1)
    infer_model(model)
    for node in pools:
        if (pads := floor_padding(node)) is not None:
            set_attribute(node, "ceil_mode", 0)
            set_attribute(node, "pads", pads)
            node.attributes.pop("auto_pad", None)
    for node in casts:
        if (dtype := element_type(node.inputs[1])) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            set_attribute(node, "to", int(dtype))


def lift_constant(node: ir.Node, graph: ir.Graph) -> None:
    """Replace a Constant node that gives no graph output with an initializer of ``graph``."""
    old = node.outputs[0]
    stored = value_like(old, name_of(old))
    stored.const_value = detached(node.attributes["value"].as_tensor())
    old.replace_all_uses_with(stored)
    remove_node(node)
    graph.register_initializer(stored)


def _simplify_constant(node: ir.Node) -> None:
    for form, dtype in _CONSTANT_FORMS.items():
        if form in node.attributes:
            array = np.array(node.attributes.pop(form).value, dtype)
            set_attribute(node, "value", ir.Tensor(array))
    is_large = "value" in node.attributes and attribute(node, "value").size > SMALL
    if is_large and not node.outputs[0].is_graph_output():  # only initializers are streamed
        assert node.graph is not None
        lift_constant(node, node.graph)


def _copy_outer_outputs(model: ir.Model, graph: ir.Graph) -> None:
    """A subgraph that returns an outer value by name gets a node that produces it."""
    for index, value in enumerate(graph.outputs):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            outer = [v for v in all_values(model.graph) if v.name == value.name]
            if outer:
                copy = ir.node("Identity", outer[:1])
                copy.outputs[0].name = fresh_name(model, f"{value.name}/returned")
                graph.append(copy)
                graph.outputs[index] = copy.outputs[0]


def _inline_functions(model: ir.Model) -> None:
    measured: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(graph: ir.Graph, callers: tuple[ir.OperatorIdentifier, ...]) -> tuple[int, int]:
        """Nodes and nesting once inlined, found without inlining."""
        check_limits(0, len(callers))
        count, depth = len(graph), 0
        for node in graph:
            parts = [(n, d + 1) for n, d in (measure(g, callers) for g in subgraphs(node))]
            callee = node.op_identifier()
            if callee in callers:
                raise InvalidGraph(f"the local function {node.op_type!r} calls itself")
            if callee in model.functions:
                if callee not in measured:
                    measured[callee] = measure(model.functions[callee].graph, (*callers, callee))
                parts.append(measured[callee])
            count += sum(part[0] for part in parts)
            depth = max([depth, *(part[1] for part in parts)])
        return count, depth

    check_limits(*measure(model.graph, ()))
    _sort(model.graph)
    for function in model.functions.values():
        _sort(function.graph)
        # A function may name another opset, as long as its ops are the same in both.
        for domain in function.opset_imports.keys() & model.opset_imports.keys():
            function.opset_imports[domain] = model.opset_imports[domain]
    domains = {function.domain for function in model.functions.values()}
    try:
        InlinePass()(model)
    except Exception as error:
        cause = one_line(error.__cause__ or error)
        raise InvalidGraph(f"the model's local functions cannot be inlined: {cause}") from error
    model.functions.clear()
    for domain in domains - {"", *(node.domain for node in nodes(model.graph))}:
        model.opset_imports.pop(domain, None)
    forget_names(model)


def _is_sorted(graph: ir.Graph, done: set[ir.Node]) -> bool:
    for node in graph:
        for value in node.inputs:
            if value is not None and (source := value.producer()) and source not in done:
                return False
        if not all(_is_sorted(nested, done) for nested in subgraphs(node)):
            return False
        done.add(node)
    return True


def _sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError:
        raise InvalidGraph(f"the graph has a cycle{_locate_cycle(graph)}") from None


def _locate_cycle(graph: ir.Graph) -> str:
    import graphlib

    try:
        graphlib.TopologicalSorter({n: n.predecessors() for n in nodes(graph)}).prepare()
    except graphlib.CycleError as error:
        return f" through the {describe(error.args[1][0])}"
    return ""


def _make_names_unique(model: ir.Model, members: list[ir.Node]) -> None:
    scopes = list(graphs(model.graph))
    named = [value for scope in scopes for value in own_values(scope)]
    value_names, node_names = {value.name for value in named}, {node.name for node in members}
    remember_names(model, filter(None, (*value_names, *node_names)))
    if len(value_names) < len(named) or not all(value_names):
        _rename_repeats(model, named)  # the main graph comes first, and keeps its names
        value_names = {value.name for value in named}
    model.meta.setdefault(marks.GIVEN_NODES, members)
    model.meta.setdefault(marks.GIVEN_TENSORS, value_names)
    for graph in scopes:
        graph.name = graph.name or fresh_name(model, "graph")
        if len(node_names) < len(members) or not all(node_names):
            _rename_repeats(model, graph)


def _rename_repeats(model: ir.Model, items: Iterable[ir.Value] | Iterable[ir.Node]) -> None:
    seen: set[str | None] = set()
    for item in items:
        if not item.name or item.name in seen:
            hint = f"node_{item.op_type}" if isinstance(item, ir.Node) else "value"
            item.name = fresh_name(model, item.name or hint)
        seen.add(item.name)
