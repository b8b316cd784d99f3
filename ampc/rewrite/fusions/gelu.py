"""Gelu that is written out in small ops.

Exporters arrange the formula in many ways, so it is recognized by what it computes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import element_type, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, Array, scalar_constant
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Bindings, Pattern, changes_nothing
from ampc.rewrite.rule import FUSE, rewrite

_erf = np.vectorize(math.erf)
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Tanh": np.tanh,
    "Erf": _erf,
}  # fmt: skip
_POINTS = np.array([-1e4, -6.0, -2.5, -1.0, -0.3, 1e-4, 0.2, 0.7, 1.5, 3.0, 20.0, 1e4])
_EXPECTED = {
    "Erf": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    "Tanh": _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
}
_ALLOWED = 2e-5 * (np.minimum(np.abs(_POINTS), 1) + np.maximum(_POINTS, 0))
_DEEPEST = 9


@dataclass(eq=False)
class _Formula(Pattern):
    """Arithmetic on ``x`` and numbers, around an Erf or a Tanh that is named ``core``."""

    x: Pattern

    def roots(self) -> Collection[str]:
        return ("Add", "Mul", "Div")

    def neighbors(self) -> Collection[str]:
        return _FUNCTIONS

    def is_possible(self, present: Collection[str]) -> bool:
        return any(op in present for op in _EXPECTED)

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        for core in _behind([value], found):
            node = core.producer()
            if node is None or op_name(node) not in _EXPECTED:
                continue
            for x in _behind(operands(node), found):
                members: dict[ir.Node, None] = {}
                if _is_gelu(value, x, _EXPECTED[node.op_type], members):
                    named = found.with_nodes(list(members)).with_value("core", core)
                    yield from self.x.match(x, named)


def _behind(level: list[ir.Value], found: Bindings) -> Iterator[ir.Value]:
    """The tensors that are up to three steps of arithmetic behind these."""
    for _ in range(3):
        sources = (found.source(value)[0].producer() for value in level)
        producers = [node for node in sources if node and op_name(node) in _FUNCTIONS]
        level = [v for node in producers for v in operands(node) if v.const_value is None]
        for value in level:
            yield value
            if (source := found.source(value)[0]) is not value:
                yield source


def _is_gelu(result: ir.Value, x: ir.Value, expected: Array, members: dict[ir.Node, None]) -> bool:
    def evaluate(value: ir.Value, depth: int) -> Array | float:
        if value is x:
            return _POINTS
        if (number := scalar_constant(value)) is not None:
            return number if len(dims_of(value) or ()) <= len(dims_of(x) or ()) else math.nan
        node = value.producer()
        if node is None or depth > _DEEPEST:
            raise LookupError
        if changes_nothing(node):
            computed = evaluate(operands(node)[0], depth)
            if isinstance(computed, float):  # a copy of a number may serve others too
                return computed
        else:
            function = _FUNCTIONS[op_name(node)]
            computed = function(*(evaluate(v, depth + 1) for v in operands(node)))
        members[node] = None
        return computed

    try:
        with np.errstate(all="ignore"):
            return bool((np.abs(evaluate(result, 0) - expected) <= _ALLOWED).all())
    except LookupError:
        return False


def _check(m: Match) -> str | None:
    return None if element_type(m["x"]) == FLOAT else "it is not in fp32"


@rewrite("gelu", FUSE, lambda op, x: _Formula(x), check=_check, opset=20)
def gelu(m: Match) -> Tensor:
    return m.b.Gelu(m.x, approximate="none" if m.node("core").op_type == "Erf" else "tanh")
