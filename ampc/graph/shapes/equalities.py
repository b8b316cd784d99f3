"""Sizes that ops make equal: a run in which they differed would fail."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import onnx_ir as ir

from ampc.graph.query import attribute, values
from ampc.graph.shapes.dims import Dims, columns, dims_of, follows_from_inputs, product
from ampc.graph.shapes.rules import BROADCASTING, listed
from ampc.graph.shapes.size import (
    Dim,
    Size,
    Unknown,
    at_least,
    broadcast_members,
    from_unknowns,
    multiply,
    quotient,
    rebuilt,
    substitute,
    subtract,
    uncapped,
)
from ampc.graph.shapes.symbolic import CONTENTS

Pair = tuple[Dim, Dim]

_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_DEMANDING = {"MatMul", "Gemm", "Concat", *_LOSSES, *BROADCASTING}


def demanded_by(node: ir.Node) -> Iterator[Pair]:
    """The pairs of sizes that a standard op needs to be equal."""
    op = node.op_type
    if op not in _DEMANDING or len(node.inputs) < 2:
        return
    shapes = [dims for dims in map(dims_of, node.inputs) if dims is not None]
    if len(shapes) < len(node.inputs):
        return
    first, second = shapes[:2]
    if op in BROADCASTING:
        yield from _caps(tuple(shapes))
    elif op == "MatMul" and first and second:
        yield first[-1], second[-2:][0]
    elif op == "Gemm" and len(first) == len(second) == 2:
        yield first[not attribute(node, "transA")], second[bool(attribute(node, "transB"))]
    elif op == "Concat" and first and all(len(dims) == len(first) for dims in shapes):
        joined = attribute(node, "axis", 1) % len(first)
        for dims in shapes[1:]:
            yield from (p for a, p in enumerate(zip(first, dims, strict=True)) if a != joined)
    elif op in _LOSSES and len(first) == len(second) + 1:
        yield from zip(first[:1] + first[2:], second, strict=True)


def demanded_by_reshape(node: ir.Node, resolve: Callable[[Dims], Dims]) -> Iterator[Pair]:
    """A Reshape keeps the count, which tells something once later ops have fixed its -1."""
    source, result, wanted = dims_of(node.inputs[0]), dims_of(node.outputs[0]), listed(node, 1)
    if source is None or result is None or -1 not in (wanted or ()):
        return
    before, after = product(resolve(source)), product(resolve(result))
    if before != after and wanted is not None:
        for dim, asked in zip(resolve(result), wanted, strict=True):  # beside a -1, none is 0
            if (asked != -1 or at_least(dim, 1)) and (rest := quotient(before, dim)) is not None:
                before, after = rest, quotient(after, dim)
        yield before, after


@functools.lru_cache(maxsize=4096)
def _caps(shapes: tuple[Dims, ...]) -> list[Pair]:
    met = map(broadcast_members, columns(shapes))
    pairs = [(dim, uncapped(dim, members)) for members in met for dim in sorted(members, key=str)]
    return [pair for pair in pairs if pair[1] is not None]


class Equalities:
    """Gives equal sizes one form, by putting a formula in the place of an unknown."""

    def __init__(self) -> None:
        self._solved: dict[Unknown, Dim] = {}
        self._resolved: dict[Dim, Dim] = {}

    def apply(self, graph: ir.Graph) -> None:
        """Bring the shapes and contents of all values into that form."""
        shape_of = functools.cache(functools.partial(ir.Shape, frozen=True))
        for value in values(graph) if self._solved else ():
            if (dims := dims_of(value)) and (resolved := self.resolve_all(dims)) != dims:
                value.shape = shape_of(resolved)
            if entries := value.meta.data.get(CONTENTS):
                value.meta[CONTENTS] = self.resolve_all(entries)

    def resolve_all(self, dims: Dims) -> Dims:
        return tuple(map(self.resolve, dims)) if self._solved else dims

    def resolve(self, dim: Dim) -> Dim:
        if type(dim) is not Size:
            return dim
        if dim not in self._resolved:
            self._resolved[dim] = dim  # ends a cycle
            if (simpler := substitute(dim, self._replacement)) is not None:
                self._resolved[dim] = simpler
        return self._resolved[dim]

    def _replacement(self, unknown: Unknown) -> Dim:
        if unknown in self._solved:
            return self.resolve(self._solved[unknown])
        dim = rebuilt(unknown, self.resolve)
        return dim if dim == unknown.text else self.resolve(dim)

    def learn(self, left: Dim, right: Dim) -> None:
        if left == right:
            return
        difference = subtract(self.resolve(left), self.resolve(right))
        if type(difference) is not Size:
            return
        unknowns = list(difference.unknowns())
        lone = {
            factors[0]: sign
            for factors, sign in difference.terms.items()
            if len(factors) == abs(sign) == 1 and unknowns.count(factors[0]) == 1
        }
        for unknown in sorted(lone, key=_complexity, reverse=True):
            formula = subtract(from_unknowns([unknown]), multiply(difference, lone[unknown]))
            if _may_replace(unknown, formula):
                self._solved[unknown] = formula
                self._resolved.clear()
                return


def _is_input_axis(unknown: Unknown) -> bool:
    size = from_unknowns([unknown])
    return not unknown.function and type(size) is Size and follows_from_inputs(size)


def _complexity(unknown: Unknown) -> tuple[bool, int, str]:
    return not _is_input_axis(unknown), len(unknown.text), unknown.text


def _may_replace(unknown: Unknown, formula: Dim) -> bool:
    """An input's open axis stays open, and can still be told from the other inputs."""
    if not _is_input_axis(unknown):
        return formula is not None
    is_plain = type(formula) is Size and all(map(_is_input_axis, formula.unknowns()))
    return is_plain and at_least(formula, 0)
