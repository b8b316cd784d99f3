"""What is done to the product of queries and keys on its way to the Softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph.query import attribute, describe, name_of, op_name, operand, operands, produced_by
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.shapes.rules import listed
from ampc.graph.tensors import is_constant
from ampc.rewrite.attention.bands import scaling, uniform
from ampc.rewrite.attention.layouts import is_view
from ampc.rewrite.attention.levels import HIDING
from ampc.rewrite.attention.sizes import Sizes

_LONGEST_CHAIN = 16
_LEAST = -1e30


class Masking(NamedTuple):
    """A term that is added to the scores, or a condition that selects among them."""

    value: ir.Value
    dims: Dims
    """Of the scores at that point."""
    factor: float = 1.0
    """Of a term."""
    fill: float | None = None
    """Of a selection."""
    keeps: bool = True
    """The condition's value where the score stays."""


@dataclass(frozen=True)
class Scores:
    product: ir.Node
    scale: float
    cap: float
    """If not zero, the scaled product becomes ``cap * tanh(product / cap)``."""
    steps: list[Masking]
    nodes: list[ir.Node]
    unmasked: list[ir.Value]
    """The tensors from the product up to the first step."""
    floor: float | None = None
    """A huge negative number that the masked scores are kept above."""


def find_scores(value: ir.Value, sizes: Sizes, depth: int = _LONGEST_CHAIN) -> Scores | str:
    """How ``value`` comes of a product of two activations, or why it does not."""
    node, dims = value.producer(), dims_of(value) or ()
    if node is None or not depth:
        return f"{name_of(value)!r} is not a product of queries and keys"
    op, inputs = op_name(node), operands(node)
    if op in ("MatMul", "Einsum") and len(inputs) == 2 and not is_constant(inputs[1]):
        return Scores(node, 1.0, 0.0, [], [node], [value])
    why = f"it reads the result of the {describe(node)}, which is no scale, mask or bias of scores"
    if op in ("MatMul", "Gemm", "Conv") or len(sizes.of(value)) < 3:
        return f"{name_of(value)!r} is not a batched product of queries and keys, of known shape"

    def earlier(source: ir.Value, *more: ir.Node) -> Scores | str:
        found = find_scores(source, sizes, depth - 1)
        if isinstance(found, str):
            return found
        if 1 in sizes.of(source)[-2:] and sizes.of(source)[-2:] != sizes.of(value)[-2:]:
            return why
        return replace(found, nodes=[*found.nodes, *more, node])

    if op in ("Add", "Sub", "Where"):
        if op == "Sub" and (peak := _row_maximum(node)):
            return earlier(inputs[0], peak)
        reasons = []
        for source, step in _maskings(node, dims):
            if not isinstance(found := earlier(source), str):
                return replace(found, steps=[*found.steps, step])
            reasons.append((len(sizes.of(source)), sizes.of(source) == sizes.of(value), found))
        return max(reasons)[2] if reasons else f"the {describe(node)} fills in no huge negative"
    scaled, floored = scaling(node), _floored(node)
    if scaled and scaled[1] > 0:
        source = scaled[0]
    elif op == "Tanh" or (is_view(node) and sizes.of(inputs[0])[-2:] == sizes.of(value)[-2:]):
        source = inputs[0]
    elif floored:
        source = floored[0]
    else:
        return why
    if isinstance(found := earlier(source), str):
        return found
    if scaled:
        found = _times(found, scaled[1])
        if any((step.fill or HIDING) > HIDING for step in found.steps):
            return f"the {describe(node)} shrinks a mask's fill until it hides nothing"
    elif floored:
        found = replace(found, floor=floored[1])
    elif op == "Tanh":
        if found.steps or found.cap:
            return f"the {describe(node)} caps scores that are already masked"
        found = replace(found, cap=1.0)
    return found if found.steps else replace(found, unmasked=[*found.unmasked, value])


def _maskings(node: ir.Node, dims: Dims) -> list[tuple[ir.Value, Masking]]:
    """Each operand that may hold the scores, and what the node would then do to them."""
    if node.op_type != "Where":
        left, right = operands(node)
        if node.op_type == "Sub":
            return [(left, Masking(right, dims, -1.0))]
        return [(left, Masking(right, dims)), (right, Masking(left, dims))]
    condition, yes, no = operands(node)
    return [
        (scores, Masking(condition, dims, fill=fill, keeps=keeps))
        for scores, fill, keeps in ((yes, uniform(no), True), (no, uniform(yes), False))
        if fill is not None and fill <= HIDING
    ]


def _times(found: Scores, factor: float) -> Scores:
    steps = [
        step._replace(factor=step.factor * factor)
        if step.fill is None
        else step._replace(fill=step.fill * factor)
        for step in found.steps
    ]
    return replace(found, scale=found.scale * factor, cap=found.cap * factor, steps=steps)


def _row_maximum(node: ir.Node) -> ir.Node | None:
    """The ReduceMax, if the node takes each row's maximum off it, as a Softmax does itself."""
    peak = produced_by(node.inputs[1], "ReduceMax")
    if peak is None or peak.inputs[0] is not node.inputs[0] or not attribute(peak, "keepdims", 1):
        return None
    last = len(dims_of(node.inputs[0]) or ()) - 1
    return peak if listed(peak, 1, "axes") in ((-1,), (last,)) else None


def _floored(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The scores and the bound, if the node only keeps sums of masks finite."""
    op, inputs = op_name(node), operands(node)
    if len(inputs) != 2 or op not in ("Clip", "Max") or operand(node, 1) is None:
        return None
    for scores, bound in (inputs, inputs[::-1])[: 1 + (op == "Max")]:
        if -math.inf < (number := uniform(bound) or 0) < _LEAST:
            return scores, number
    return None
