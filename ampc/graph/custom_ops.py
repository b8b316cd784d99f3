"""Ops that only the user's runtime defines, such as TensorRT's plugins, and the types they take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import fresh_name, hand_over_name, set_element_type, value_like
from ampc.graph.query import describe, element_type, name_of, nodes, op_name, results
from ampc.graph.schemas import onnx_schema
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import FLOAT, FLOATS, is_constant, retyped
from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.options.rewriting import operand_types

_IS_NAMED = "ampc.is_named_custom_op"


def is_named(node: ir.Node) -> bool:
    """Whether the user named its types, and so says that the runtime has it."""
    return _IS_NAMED in node.meta.data


def give_types(model: ir.Model, named: Mapping[str, str]) -> None:
    """Cast around each node of these ops, so that it has the named types whatever the plan is."""
    others = [n for n in nodes(model.graph) if not _is_standard(n, model)]
    chosen: dict[ir.Node, str] = {}
    for op, text in named.items():
        found = [node for node in others if op in (node.op_type, op_name(node))]
        if not found:
            hint = did_you_mean(op, sorted({node.op_type for node in others}))
            raise AmpcError(f"custom_ops names {op!r}, which is no custom op of the model{hint}")
        chosen |= {node: text for node in found if not is_named(node)}
    for node, text in chosen.items():
        node.meta[_IS_NAMED] = True
        given = results(node)
        for value, dtype in zip(given, _each(node, given, operand_types(text)[1]), strict=True):
            _give_result(model, node, value, dtype)
    infer_model(model)
    for node, text in chosen.items():
        for index, dtype in enumerate(_each(node, node.inputs, operand_types(text)[0])):
            _give_operand(model, node, index, dtype)


def _is_standard(node: ir.Node, model: ir.Model) -> bool:
    return not node.domain and onnx_schema("", node.op_type, model.opset_imports[""]) is not None


def _each(
    node: ir.Node, ends: Sequence[ir.Value | None], words: Sequence[str] | str
) -> list[ir.DataType | None]:
    """One word alone stands for every float, and for each result whose type is not declared."""
    if isinstance(words, str):
        kinds = map(element_type, ends)
        return [ir.DataType[words] if kind in (None, *FLOATS) else None for kind in kinds]
    if len(words) != len(ends):
        raise AmpcError(
            f"the {describe(node)} has {len(node.inputs)} operands and {len(results(node))} "
            "results, and custom_ops must name one type for each"
        )
    return [ir.DataType[word] for word in words]


def _give_result(
    model: ir.Model, node: ir.Node, value: ir.Value, dtype: ir.DataType | None
) -> None:
    if dtype is None:
        return
    if value.type is None:
        value.type = ir.TensorType(FLOAT if dtype in FLOATS else dtype)
    if value.dtype == dtype:
        return
    outer = value_like(value, "")
    hand_over_name(model, value, outer, f"/{dtype.name.lower()}")
    value.replace_all_uses_with(outer, replace_graph_outputs=True)
    name = fresh_name(model, f"{outer.name}/Cast")
    node.append(ir.node("Cast", [value], {"to": int(outer.dtype or 0)}, outputs=[outer], name=name))
    set_element_type(value, dtype)


def _give_operand(model: ir.Model, node: ir.Node, index: int, dtype: ir.DataType | None) -> None:
    value = node.inputs[index]
    if value is None or dtype in (None, element_type(value)):
        return
    assert dtype is not None
    if is_constant(value) and value.const_value is not None:
        name = fresh_name(model, f"{name_of(value)}/{dtype.name.lower()}")
        copy = ir.val(name, dtype, value.shape, const_value=retyped(value.const_value, dtype))
        model.graph.register_initializer(copy)
    else:
        copy = Builder(model, before=node, prefix=name_of(node)).Cast(value, to=int(dtype)).value
    node.replace_input_with(index, copy)
