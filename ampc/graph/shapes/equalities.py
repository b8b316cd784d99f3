"""Sizes that ops make equal: a run in which they differed would fail."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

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
    common_factor,
    from_unknowns,
    is_never_one,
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
        yield from _unstretched(tuple(shapes))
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
def _unstretched(shapes: tuple[Dims, ...]) -> list[Pair]:
    """Sizes that broadcast together are equal if neither can be 1."""
    pairs: list[Pair] = []
    for members in map(broadcast_members, columns(shapes)):
        ordered = sorted(members, key=str)
        pairs += itertools.pairwise(filter(is_never_one, ordered))
        pairs += ((dim, size) for dim in ordered if (size := uncapped(dim, members)) is not None)
    return pairs


class Equalities:
    """Gives equal sizes one form, by putting a formula in the place of an unknown."""

    def __init__(self, margins: Iterable[Dim] = ()) -> None:
        self.margins = set(margins)
        """Formulas that are never negative in a run that works. They can decide a ``Min``."""
        self._solved: dict[Unknown, Dim] = {}
        self._resolved: dict[Dim, Dim] = {}
        self._shapes: dict[Dims, Dims] = {}

    def apply(self, graph: ir.Graph) -> None:
        """Bring the shapes and contents of all values into that form."""
        shape_of = functools.cache(functools.partial(ir.Shape, frozen=True))
        for value in values(graph) if self._solved or self.margins else ():
            if (dims := dims_of(value)) and (resolved := self.resolve_all(dims)) != dims:
                value.shape = shape_of(resolved)
            if entries := value.meta.data.get(CONTENTS):
                value.meta[CONTENTS] = self.resolve_all(entries)

    def resolve_all(self, dims: Dims) -> Dims:
        if not self._solved and not self.margins:
            return dims
        if (found := self._shapes.get(dims)) is None:
            found = self._shapes[dims] = tuple(map(self.resolve, dims))
        return found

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
        if (smaller := smaller_operand(unknown, self.margins)) is not None:
            return self.resolve(smaller)
        dim = rebuilt(unknown, self.resolve)
        return dim if dim == unknown.text else self.resolve(dim)

    def learn(self, left: Dim, right: Dim) -> None:
        if left == right:
            return
        difference = subtract(self.resolve(left), self.resolve(right))
        if type(difference) is Size:
            difference = quotient(difference, common_factor(difference))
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
                self._shapes.clear()
                return


def smaller_operand(unknown: Unknown, margins: Collection[Dim]) -> Dim:
    """The value of a ``Min``, if one of the margins decides it."""
    if unknown.function == "Min":
        for small, large in itertools.permutations(unknown.operands):
            if any(at_least(subtract(large, small), margin) for margin in margins):
                return small
    return None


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
