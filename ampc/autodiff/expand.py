"""Rewrites a forward node that has no rule of its own into ops that have."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

import onnx
import onnx_ir as ir

from ampc.autodiff.copying import copy_nodes
from ampc.autodiff.table import EXPANSIONS, RULES
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, operand, results
from ampc.graph.schemas import onnx_schema
from ampc.graph.shapes.inference import Inference, infer_model
from ampc.rewrite.decompositions import quantized
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match, Scope, matches, objection
from ampc.rewrite.pattern import ANYTHING
from ampc.rewrite.rule import GRADIENT, rewrite


def expand(
    model: ir.Model, node: ir.Node, warn: Callable[[str], None], active: Container[ir.Value] = ()
) -> dict[ir.Value, ir.Value]:
    """Replace the node, if there is a need and a way. Returns what became of its results."""
    name = op_name(node)
    is_covered = name in RULES and not any(operand(node, i) in active for i in RULES[name].fixed)
    if is_covered and name not in EXPANSIONS:
        return {}
    m = Driver(model, [EXPANSIONS.get(name, function_body)], warn=warn).apply(node)
    return {} if m is None else m.replaced


def refusal(model: ir.Model, node: ir.Node) -> str:
    """Why a node that has no rule was not expanded."""
    found = EXPANSIONS.get(op_name(node))
    reasons = map(objection, matches(Scope(model), found, node)) if found else ()
    return next(filter(None, reasons), "the op has no gradient rule")


def dequantize_products(model: ir.Model) -> int:
    """Make each product of integers one of dequantized factors, which a gradient can pass."""
    return Driver(model, quantized.IN_FLOATS).sweep()


def write_out_fused(model: ir.Model, fused: Iterable[ir.Node], warn: Callable[[str], None]) -> None:
    """Expand these ahead of the backward pass, so that their parts are planned like any others."""
    replaced: dict[ir.Value, ir.Value] = {}
    for node in fused:
        infer_missing(model, node)
        replaced |= expand(model, node, warn)
    if replaced:
        infer_model(model)


def infer_missing(model: ir.Model, node: ir.Node) -> None:
    """An expansion may reveal the rank of a result, and so of all that follows from it."""
    if any(value.shape is None for value in results(node)):
        Inference(model.opset_imports).node(node)


@rewrite("function-body", GRADIENT, lambda op: ANYTHING)
def function_body(m: Match) -> list[Tensor | None] | None:
    """The ops that the standard defines this one by."""
    node, opset = m.root, m.scope.model.opset_imports.get(m.root.domain, 1)
    schema = onnx_schema(node.domain, node.op_type, opset)
    proto = schema and _function_proto(schema, node, opset)
    if not proto:
        return None
    declared, made = list(proto.output), {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name for name in declared if name in made]  # not those left unasked
    function = ir.serde.deserialize_function(proto)
    defaults = {key: item.default_value for key, item in schema.attributes.items()}
    given = {k: ir.serde.deserialize_attribute(v) for k, v in defaults.items() if v.name}
    given |= node.attributes
    for inner in function.all_nodes():
        for key, item in list(inner.attributes.items()):
            if item.is_ref():
                del inner.attributes[key]
                if (source := given.get(item.ref_attr_name or "")) is not None:
                    inner.attributes[key] = ir.Attr(key, source.type, source.value)
    actual = [*node.inputs, *[None] * len(function.inputs)]
    copies = dict(zip(function.inputs, actual, strict=False))
    copy_nodes(m.b, function.graph, copies)
    built = {value.name: copies[value] for value in function.outputs}
    return [m.b.wrap(new) if (new := built.get(name)) else None for name in declared]


def _function_proto(schema: Any, node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    plain, tailored = (
        schema.function_opset_versions,
        schema.context_dependent_function_opset_versions,
    )
    version = max((v for v in (*plain, *tailored) if v <= opset), default=None)
    if version is None:
        return None
    if version in plain:
        data = schema.get_function_with_opset_version(version)
    else:
        types = [onnx.TypeProto() for _ in node.inputs]
        for kind, value in zip(types, node.inputs, strict=True):
            if value is not None and value.type is not None:
                ir.serde.serialize_type_into(kind, value.type)
                if value.shape is not None:
                    ir.serde.serialize_shape_into(kind, value.shape)
        data = schema.get_context_dependent_function_with_opset_version(
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    return onnx.FunctionProto.FromString(data) if data else None
