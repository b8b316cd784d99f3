"""Finding LayerNorm and RMSNorm where they are written out in small ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.query import (
    attribute,
    element_type,
    is_self_contained,
    op_name,
    operand,
    operands,
    produced_by,
)
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.symbolic import known_ints
from ampc.graph.tensors import FLOAT, scalar_constant


@dataclass(frozen=True)
class Norm:
    op: str
    x: ir.Value
    sizes: tuple[int, ...]
    """Of the trailing axes that it normalizes."""
    epsilon: float
    affine: list[ir.Value]
    """Nothing, a scale, or a scale and a bias."""
    nodes: list[ir.Node]
    """The last gives the result."""

    @property
    def opset(self) -> int:
        return 17 if self.op == "LayerNormalization" else 23

    def build(self, b: Builder) -> ir.Value:
        affine = self.affine or [b.constant(np.ones(self.sizes, np.float32)).value]
        return b.op(self.op, self.x, *affine, axis=-len(self.sizes), epsilon=self.epsilon).value


def find_norms(candidates: Iterable[ir.Node]) -> Iterator[Norm]:
    """``candidates`` should include each Sqrt and Pow."""
    return filter(None, map(_match, candidates))


def _match(root: ir.Node) -> Norm | None:
    power = 0.5 if op_name(root) == "Sqrt" else _exponent(root)
    add = produced_by(root.inputs[0], "Add") if power in (0.5, -0.5) else None
    if add is None or element_type(root.outputs[0]) != FLOAT:
        return None
    variance, guard = sorted(operands(add), key=lambda value: scalar_constant(value) is not None)
    epsilon, mean = scalar_constant(guard), produced_by(variance, "ReduceMean")
    square = produced_by(mean.inputs[0], "Pow", "Mul") if mean else None
    if epsilon is None or mean is None or square is None:
        return None
    centered, sizes = operands(square)[0], _reduced_sizes(mean)
    if not sizes or not (_exponent(square) == 2 or square.inputs[1] is centered):
        return None
    members, is_inverse = [square, mean, add, root], power == -0.5
    step = _only_reader(root)
    if step is not None and not is_inverse and _inverts(step):
        members.append(step)
        step, is_inverse = _only_reader(step), True
    if step is None or op_name(step) != ("Mul" if is_inverse else "Div"):
        return None
    divisor = members[-1].outputs[0]
    numerator = operands(step)[is_inverse and step.inputs[0] is divisor]
    op, x, subtractions = "RMSNormalization", centered, _centering(centered, numerator, sizes)
    if subtractions:
        op, x = "LayerNormalization", operands(subtractions[0])[0]
    elif numerator is not centered:
        return None
    members = [*subtractions, *members, step]
    affine = _take_affine(members, sizes, ("Mul", "Add") if subtractions else ("Mul",))
    same_rank = len(dims_of(members[-1].outputs[0]) or ()) == len(dims_of(x) or ())
    if not same_rank or not is_self_contained(members):
        return None
    return Norm(op, x, sizes, epsilon, affine, members)


def _exponent(node: ir.Node) -> float | None:
    return scalar_constant(operand(node, 1)) if op_name(node) == "Pow" else None


def _inverts(node: ir.Node) -> bool:
    is_one_over = op_name(node) == "Div" and scalar_constant(node.inputs[0]) == 1
    return is_one_over or op_name(node) == "Reciprocal"


def _only_reader(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    is_private = len(readers) == 1 and not node.outputs[0].is_graph_output()
    return readers[0] if is_private and readers[0].graph is node.graph else None


def _reduced_sizes(mean: ir.Node) -> tuple[int, ...] | None:
    """The sizes of the axes that a mean reduces, if they are known and are the last ones."""
    dims, axes = dims_of(mean.inputs[0]), attribute(mean, "axes") or known_ints(operand(mean, 1))
    if not dims or not axes or not attribute(mean, "keepdims", 1):
        return None
    is_trailing = sorted(axis % len(dims) for axis in axes) == list(range(len(dims)))[-len(axes) :]
    sizes = tuple(dim for dim in dims[-len(axes) :] if isinstance(dim, int))
    return sizes if is_trailing and len(sizes) == len(axes) else None


def _centering(centered: ir.Value, numerator: ir.Value, sizes: tuple[int, ...]) -> list[ir.Node]:
    """The mean and the one or two subtractions that give both values, or nothing."""
    first, second = produced_by(centered, "Sub"), produced_by(numerator, "Sub")
    if first is None or second is None or list(first.inputs) != list(second.inputs):
        return []
    mean = produced_by(first.inputs[1], "ReduceMean")
    if mean is None or mean.inputs[0] is not first.inputs[0] or _reduced_sizes(mean) != sizes:
        return []
    return list(dict.fromkeys([mean, first, second]))


def _take_affine(
    members: list[ir.Node], sizes: tuple[int, ...], ops: tuple[str, ...]
) -> list[ir.Value]:
    affine = []
    for op in ops:
        node, result = _only_reader(members[-1]), members[-1].outputs[0]
        if node is None or op_name(node) != op:
            break
        other = operands(node)[node.inputs[0] is result]
        if other is result or dims_of(other) != sizes:
            break
        affine.append(other)
        members.append(node)
    return affine
