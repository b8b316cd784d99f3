"""Finding Gelu where it is written out in small ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.query import element_type, is_self_contained, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, Array, scalar_constant

_erf = np.vectorize(math.erf)
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Tanh": np.tanh,
    "Erf": _erf,
}  # fmt: skip
_POINTS = np.array([-6.0, -2.5, -1.0, -0.3, 0.2, 0.7, 1.5, 3.0, 20.0])
_EXPECTED = {
    "Erf": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    "Tanh": _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
}
_DEEPEST = 9


@dataclass(frozen=True)
class Gelu:
    x: ir.Value
    approximate: str
    nodes: list[ir.Node]
    """The last gives the result."""

    op = "Gelu"
    opset = 20

    def build(self, b: Builder) -> ir.Value:
        return b.Gelu(self.x, approximate=self.approximate).value


def find_gelus(candidates: Iterable[ir.Node]) -> Iterator[Gelu]:
    """Exporters arrange the formula in many ways, so it is recognized by what it computes."""
    for node in candidates:
        if op_name(node) in _EXPECTED and element_type(node.outputs[0]) == FLOAT:
            found = (_match(node, end, x) for end in _ends(node) for x in _sources(node))
            if gelu := next(filter(None, found), None):
                yield gelu


def _ends(node: ir.Node) -> Iterator[ir.Node]:
    for distance in range(3):
        readers = node.outputs[0].consumers()
        if len(readers) != 1 or op_name(readers[0]) not in _FUNCTIONS:
            return
        node = readers[0]
        if distance:
            yield node


def _sources(node: ir.Node) -> Iterator[ir.Value]:
    level = operands(node)
    for _ in range(3):
        producers = [p for v in level if (p := v.producer()) and op_name(p) in _FUNCTIONS]
        level = [v for p in producers for v in operands(p) if scalar_constant(v) is None]
        yield from level


def _match(core: ir.Node, end: ir.Node, x: ir.Value) -> Gelu | None:
    members: dict[ir.Node, None] = {}

    def evaluate(value: ir.Value, depth: int) -> Array | float:
        if value is x:
            return _POINTS
        if (number := scalar_constant(value)) is not None:
            return number if len(dims_of(value) or ()) <= len(dims_of(x) or ()) else math.nan
        node = value.producer()
        if node is None or depth > _DEEPEST or op_name(node) not in _FUNCTIONS:
            raise LookupError
        result = _FUNCTIONS[node.op_type](*(evaluate(v, depth + 1) for v in operands(node)))
        members[node] = None
        return result

    try:
        with np.errstate(all="ignore"):
            computed = evaluate(end.outputs[0], 0)
    except LookupError:
        return None
    is_gelu = np.allclose(computed, _EXPECTED[core.op_type], rtol=2e-5, atol=2e-5)
    if not is_gelu or not is_self_contained(list(members)):
        return None
    return Gelu(x, "none" if core.op_type == "Erf" else "tanh", list(members))
