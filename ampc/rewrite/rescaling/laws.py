"""How an op's results follow when its operands are multiplied by powers of a positive number.

A value that is multiplied by ``c**d`` has the *degree* ``d``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, element_type, op_name, operand, operands, results
from ampc.graph.tensors import FLOAT, scalar_constant


@dataclass(frozen=True)
class Law:
    """Operands are given by position. Any other must keep its value."""

    factors: Mapping[int, float] = field(default_factory=dict)
    """The node's degree is the sum of theirs, each times its power."""
    terms: Mapping[int, float] = field(default_factory=dict)
    """Each must have the node's degree, times its power."""
    scaled: tuple[ir.Value, ...] = ()
    """The results that have the node's degree. The others do not change."""
    is_norm: bool = False
    epsilon: float = 0.0
    """The default of a norm's attribute, which is added to a square."""


# Not linear, but a positive factor changes no choice that they make.
_CHOOSE_IN_FIRST = ops.named(
    "Abs GlobalMaxPool LeakyRelu MaxPool PRelu ReduceL1 ReduceL2 ReduceMax ReduceMin Relu"
)
_CHOOSE_AMONG_ALL = ops.named("Clip Max Min")
_STORED_LEVELS = ("min", "max", "value")  # attributes of Clip and Pad before opset 11
_POWERS = {"Reciprocal": -1.0, "ReduceSumSquare": 2.0, "Sqrt": 0.5}
_BLIND = ops.SHAPE_READERS | ops.named("ArgMax ArgMin IsNaN Sign")


def law_of(node: ir.Node) -> Law:
    op = op_name(node)
    if op in _BLIND:
        return Law(terms={0: 1})
    if op in ops.NORMS:
        return _norm_law(node)
    scaled = tuple(value for value in results(node) if element_type(value) == FLOAT)
    if not scaled or any(attribute(node, name) for name in _STORED_LEVELS if op in ("Clip", "Pad")):
        return Law()
    if op == "Cast" and element_type(node.inputs[0]) != FLOAT:
        return Law()
    if op == "Div":
        return Law({0: 1, 1: -1}, scaled=scaled)
    power = scalar_constant(node.inputs[1]) if op == "Pow" else _POWERS.get(op)
    if power is not None:
        return Law({0: power}, scaled=scaled) if power in (-2, -1, -0.5, 0.5, 1, 2) else Law()
    if op in _CHOOSE_IN_FIRST | _CHOOSE_AMONG_ALL:
        count = 1 if op in _CHOOSE_IN_FIRST else len(node.inputs)
        return Law(terms=_present(node, *range(count)), scaled=scaled)
    choices = ops.linear_operands(node)
    if op in ops.PRODUCTS and choices:
        factors = {choice[0]: 1.0 for choice in choices}
        return Law(factors, _present(node, *choices[0][1:]), scaled)
    return Law(terms=_present(node, *choices[0]), scaled=scaled) if choices else Law()


def _norm_law(node: ir.Node) -> Law:
    op = op_name(node)
    if element_type(operands(node)[0]) != FLOAT:
        return Law()
    if op in ops.SKIP_NORM_BIAS and not any(value.name for value in node.outputs[1:3]):
        terms, total = _present(node, 0, 1, ops.SKIP_NORM_BIAS[op]), tuple(results(node)[1:])
        return Law(terms=terms, scaled=total, is_norm=True, epsilon=1e-12)
    if op == "LpNormalization":
        return Law(terms={0: 1}, is_norm=True)
    if op not in ops.AFFINE_NORMS or len(results(node)) > 1:  # its statistics would change
        return Law()
    statistics = {3: 1, 4: 2} if op == "BatchNormalization" else {}
    return Law(terms={0: 1, **statistics}, is_norm=True, epsilon=1e-5)


def _present(node: ir.Node, *positions: int) -> dict[int, float]:
    return {position: 1 for position in positions if operand(node, position) is not None}
