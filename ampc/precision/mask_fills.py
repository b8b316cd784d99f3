"""Giving masked scores a fill that their type holds, once the plan has been carried out."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder
from ampc.graph.edit import prune
from ampc.graph.query import element_type, is_float_cast, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import largest, scalar_constant
from ampc.precision.sites import SiteGraph

_BFLOAT16_FLOOR = -(2.0**24)  # a kernel that rescales an empty row's maximum must not overflow


def adds_its_fill(node: ir.Node) -> bool:
    return bool((fill := node.meta.data.get(marks.FILLS_MASK)) and fill.is_added)


def fills_a_mask(node: ir.Node, value: ir.Value) -> bool:
    """Whether the node reads ``value`` only as a mask's fill, which no 16-bit node will see."""
    if (fill := node.meta.data.get(marks.FILLS_MASK)) is not None:
        return bool(node.inputs[fill.position] is value)
    if node.op_type != "Add" or value.const_value is None:
        return False
    readers, total = node.outputs[0].consumers(), node.outputs[0]
    return bool(readers) and all(n.op_type == "Where" and fills_a_mask(n, total) for n in readers)


def settle_mask_fills(site_graph: SiteGraph) -> None:
    """A selection that stays fp32 keeps the model's own fill, and so the model's own result."""
    model, dtype = site_graph.model, site_graph.dtype
    selections = [s.node for s in site_graph.with_op("Where") if marks.FILLS_MASK in s.node.meta]
    for node in selections:
        b, (position, number, is_added) = (
            Builder.replacing(model, node),
            node.meta[marks.FILLS_MASK],
        )
        fill, scores = operands(node)[position], b.wrap(operands(node)[3 - position])
        if _is_narrowed(node.outputs[0], dtype):
            if number < -largest(dtype):
                shape = () if is_added else (1,) * len(dims_of(fill) or ())
                lowest = np.full(shape, -largest(dtype), np.float32)
                node.replace_input_with(position, b.constant(lowest, scores.dtype).value)
        elif is_added:  # the sum may have been lowered by itself
            node.replace_input_with(position, (scores + number).value)
    if _deepen_floors(site_graph) or selections:
        prune(model.graph)


def _deepen_floors(site_graph: SiteGraph) -> bool:
    """In bf16, a fused attention's scores may grow past the floor that suits fp16."""
    sites = site_graph.with_op("Where", "Max") if site_graph.dtype == ir.DataType.BFLOAT16 else ()
    bounds = [site.node for site in sites if marks.FITS_16_BITS in site.node.meta]
    for node in filter(_reaches_bfloat16, bounds):
        for index, value in enumerate(operands(node)):
            if scalar_constant(value) == marks.MASK_FLOOR:
                b = Builder.replacing(site_graph.model, node)
                node.replace_input_with(index, b.constant(_BFLOAT16_FLOOR, value.dtype).value)
    return bool(bounds)


def _reaches_bfloat16(node: ir.Node) -> bool:
    value = node.outputs[0]
    after = (reader for reader in value.consumers() if op_name(reader) in ops.MOVES | {"Cast"})
    return element_type(value) == ir.DataType.BFLOAT16 or any(map(_reaches_bfloat16, after))


def _is_narrowed(value: ir.Value, dtype: ir.DataType) -> bool:
    """Whether it is 16-bit, or is cast to that on its way to the softmax."""
    casts = filter(is_float_cast, value.consumers())
    return element_type(value) == dtype or any(_is_narrowed(n.outputs[0], dtype) for n in casts)
