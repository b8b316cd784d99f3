"""Launches that the layers on either side of a fused attention can save."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, op_name, operand, operands
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.tensors import Array, largest
from ampc.rewrite.attention.find import Operand
from ampc.rewrite.attention.layouts import Layout
from ampc.rewrite.attention.projections import (
    Projection,
    constant_behind,
    derived,
    find_projection,
    joined_bias,
    joined_weight,
    stored,
)
from ampc.rewrite.attention.site import is_fused
from ampc.rewrite.attention.sizes import is_shape_reader, sizes_in
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import ATTENTION, KERNELS, rewrite

_BETWEEN = ops.VIEWS | ops.AFFINE_NORMS | {"Add", "Cast", "Mul", "RotaryEmbedding", "Transpose"}
_LONGEST_CHAIN = 8
_MARGIN = 16


def _late_bias(
    op: Ops, x: Pattern, early: Pattern, shape: Pattern, weight: Pattern, bias: Pattern
) -> Pattern:
    total = x.where(is_fused) + early.constant().shaped("K")
    rows = (total | op.Reshape(total, shape)).shaped(..., "K").named("rows")
    weight, bias = weight.where(constant_behind), bias.where(constant_behind).shaped("D")
    gemm = op.Gemm(rows, weight, bias, alpha=1.0, beta=1.0, transA=0)
    return rows @ weight.shaped("K", "D") + bias | gemm


def _joined_bias(m: Match) -> Array:
    weight = stored(m["weight"])
    weight = weight.T if m.attribute("transB") else weight
    return np.asarray(stored(m["early"]).astype(float) @ weight + stored(m["bias"]), np.float32)


def _check_bias(m: Match) -> str | None:
    peak = float(np.abs(_joined_bias(m)).max(initial=0))
    is_safe = peak * _MARGIN < largest(m.scope.dtype)
    return None if is_safe else f"the bias would reach {peak:.3g}, near the type's limit"


@rewrite("value-bias-into-output", ATTENTION, _late_bias, check=_check_bias)
def value_bias_into_output(m: Match) -> Tensor:
    array, rows = _joined_bias(m), m.x
    bias = derived(m.b, m["bias"], list(array.shape), lambda: array)
    if m.get("shape") is not None:
        rows = m.b.Reshape(rows, m.shape, allowzero=attribute(m.node("rows"), "allowzero"))
        rows.value.shape = m["rows"].shape
    if m.root.op_type == "Gemm":
        return m.b.Gemm(rows, m.weight, bias, **m.root.attributes)
    return rows @ m.weight + bias


def _decoding_step(value: ir.Value) -> ir.Node | None:
    """The attention with a cache that the value goes into, and nowhere else."""
    for _ in range(_LONGEST_CHAIN):
        readers = [node for node in value.consumers() if not is_shape_reader(node)]
        if len(readers) != 1:
            return None
        (node,) = readers
        if marks.FUSES_ATTENTION in node.meta:
            return node if op_name(node) == "Attention" and operand(node, 4) else None
        if op_name(node) not in _BETWEEN:
            return None
        value = node.outputs[0]
    return None


def _siblings(m: Match) -> list[Projection]:
    sizes, step, found = sizes_in(m.scope), _decoding_step(m.root.outputs[0]), []
    for node in operands(m.root)[0].consumers():
        if op_name(node) != "MatMul" or _decoding_step(value := node.outputs[0]) is not step:
            continue
        sums = [n for n in value.consumers() if op_name(n) == "Add"]
        value = sums[0].outputs[0] if sums else value
        layout = Layout(sizes, dict(zip("bsd", dims_of(value) or (), strict=False)))
        if len(sizes.of(value)) != 3 or node.outputs[0].is_graph_output():
            continue
        part = find_projection(Operand(layout, [layout.view(value, "bsd")]), "d")
        if part is not None and sizes.can_release(node.outputs[0]):
            found.append(part)
    return found


def _check_packing(m: Match) -> str | None:
    parts = _siblings(m)
    if len(parts) < 3 or all(m.root not in part.nodes for part in parts):
        return "the query, the key and the value are not projections of one tensor"
    if any(len(part.weight.uses()) > 1 or not static_dims(part.weight) for part in parts):
        return "a weight is read elsewhere, and would be stored twice"
    members, outputs = [n for part in parts for n in part.nodes], [p.view.value for p in parts]
    why = next(filter(None, map(m.range_objection, outputs)), None)
    return why or m.extend(members, outputs)


@rewrite(
    "packed-projections",
    KERNELS,
    lambda op, x, weight: op.MatMul(x, weight).where(_decoding_step),
    check=_check_packing,
    opset=13,
)
def packed_projections(m: Match) -> list[Tensor]:
    """A decoding step has few rows, so its time goes to launches and not to the Split's bytes."""
    parts = _siblings(m)
    sizes_in(m.scope).release(m.scope.model, [part.nodes[0].outputs[0] for part in parts])
    m.anchor = next(node for node in m.root.graph or () if node in m.nodes)
    packed = m.x @ joined_weight(m.b, parts)
    if any(part.bias is not None for part in parts):
        packed = packed + joined_bias(m.b, parts)
    return m.b.multi("Split", len(parts), packed, [len(p.columns) for p in parts], axis=-1)
