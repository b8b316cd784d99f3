"""Carries out a plan: the only code that changes a type."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder
from ampc.graph.control_flow import Read
from ampc.graph.edit import fresh_name, hand_over_name, set_attribute, set_element_type
from ampc.graph.query import attribute, element_type, name_of, operands, produced_by
from ampc.graph.schemas import onnx_schema
from ampc.graph.tensors import FLOAT, SMALL, dtype_name, is_constant, retyped
from ampc.precision.mask_fills import settle_mask_fills
from ampc.precision.plan import Plan
from ampc.precision.sites import Site
from ampc.rewrite.hazards import hide_casts_of_transposes


def apply_plan(plan: Plan) -> None:
    site_graph = plan.site_graph
    model, dtype = site_graph.model, site_graph.dtype
    for site in filter(plan.is_low, site_graph.sites):
        for value in site.writes:
            set_element_type(value, dtype)
        _retype_attributes(model, site, dtype)
    for value in filter(site_graph.enters_low, model.graph.inputs):
        _store_as(value, dtype)
    for value, reads in site_graph.reads.items():
        wanted = [(r, plan.is_low(end) if isinstance(end, Site) else end) for r, end in reads]
        is_free = is_constant(value) or site_graph.is_parameter(value)
        if is_free and all(
            low or _takes_low_weight(plan, value, end)
            for (_, low), (_, end) in zip(wanted, reads, strict=True)
        ):
            _store_as(value, dtype)
        is_low = value.dtype == dtype
        if others := [read for read, low in wanted if low != is_low]:
            _supply(model, value, FLOAT if is_low else dtype, others)
    if site_graph.target.fuses_widened_factors:
        for site in filter(plan.has_low_weights, site_graph.with_op("MatMul", "Gemm")):
            _round_factors(model, site.node, dtype)
        for site in site_graph.with_op(*ops.RECURRENT):
            if not plan.is_low(site):
                _hide_widening(model, site.node)
    settle_mask_fills(site_graph)
    if transposes := [site.node for site in site_graph.with_op("Transpose")]:
        hide_casts_of_transposes(model, transposes)


def _round_factors(model: ir.Model, product: ir.Node, dtype: ir.DataType) -> None:
    """Let both come from 16 bits, so that the target keeps its 16-bit kernel, with fp32 sums."""
    b = Builder(model, before=product, prefix=name_of(product))
    b.notes[marks.ROLE] = marks.role(product)
    for index, factor in enumerate(operands(product)[:2]):
        cast = produced_by(factor, "Cast")
        if cast is None or element_type(cast.inputs[0]) != dtype:
            product.replace_input_with(index, b.wrap(factor).cast(dtype).cast(FLOAT).value)


def _hide_widening(model: ir.Model, recurrence: ir.Node) -> None:
    """TensorRT would fuse a Cast ahead of the loop with a product inside it, and then fail."""
    x = operands(recurrence)[0]
    if x.producer() is not None and not produced_by(x, "Add"):
        b = Builder(model, before=recurrence, prefix=name_of(recurrence))
        recurrence.replace_input_with(0, b.Add(x, 0.0).value)


def _takes_low_weight(plan: Plan, value: ir.Value, reader: Site | bool) -> bool:
    """Whether an fp32 site reads it through a Cast, which the runtime folds when it loads."""
    tensor = value.const_value
    is_weight = tensor is not None and is_constant(value) and tensor.size > SMALL
    return is_weight and isinstance(reader, Site) and plan.has_low_weights(reader)


def _retype_attributes(model: ir.Model, site: Site, dtype: ir.DataType) -> None:
    node = site.node
    if site.op == "ConstantOfShape":
        fill = attribute(node, "value", ir.Tensor(np.zeros(1, np.float32)))
        node.attributes["value"] = ir.AttrTensor("value", retyped(fill, dtype))
    elif site.writes and (not site.reads or node.attributes):
        schema = onnx_schema(node.domain, node.op_type, model.opset_imports[node.domain])
        for name in ops.TYPE_ATTRIBUTES:
            is_default = not site.reads and schema is not None and name in schema.attributes
            if is_default or attribute(node, name) == FLOAT:
                set_attribute(node, name, int(dtype))


def _store_as(value: ir.Value, dtype: ir.DataType) -> None:
    set_element_type(value, dtype)
    if value.const_value is not None:
        value.const_value = retyped(value.const_value, dtype)
        if (constant := value.producer()) is not None:
            constant.attributes["value"] = ir.AttrTensor("value", value.const_value)


def _supply(model: ir.Model, value: ir.Value, dtype: ir.DataType, reads: list[Read]) -> None:
    """Give ``reads`` one copy of ``value`` in ``dtype``, made in the scope that defines it."""
    graph, producer, tensor = value.graph, value.producer(), value.const_value
    assert graph is not None
    stem = name_of(value)
    copy = ir.val("", dtype, value.shape)
    if any(read.owner is model.graph for read in reads):
        hand_over_name(model, value, copy, f"/{dtype_name(value.dtype or FLOAT)}")
    else:
        copy.name = fresh_name(model, f"{stem}/{dtype_name(dtype)}")
    if tensor is not None and is_constant(value) and tensor.size <= SMALL:
        # A large weight is stored once instead; the runtime folds its Cast when it loads the model.
        copy.const_value = retyped(tensor, dtype)
        graph.register_initializer(copy)
    else:
        name = fresh_name(model, f"{stem}/Cast")
        cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[copy], name=name)
        if producer is not None:
            cast.meta[marks.ROLE] = marks.role(producer)
            producer.append(cast)
        elif (first := next(iter(graph), None)) is not None:
            first.prepend(cast)
        else:
            graph.append(cast)
    for read in reads:
        read.redirect(copy)
