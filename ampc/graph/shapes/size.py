"""Sizes that are known only at run time, and arithmetic on them.

A ``Size`` is a polynomial with whole coefficients, in one canonical form. Its unknowns are symbols,
and the few functions that do not expand: ``Min``, ``Div`` (which rounds down) and ``Broadcast``.
No unknown is negative. Sizes that compare equal are equal in every run; others may or may not be.

Each function here takes numbers too, and gives None if an operand is None or nothing can be said.
"""

from __future__ import annotations

import ast
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

_LONGEST = 240  # characters; a deep graph could otherwise double a formula at every node


@dataclass(frozen=True, order=True)
class Unknown:
    """A symbol, or a function of sizes."""

    text: str
    function: str = field(default="", compare=False)
    operands: tuple[int | Size, ...] = field(default=(), compare=False)


Terms = Mapping[tuple[Unknown, ...], int]
"""The coefficient of each sorted product of unknowns. The empty product holds the constant."""


class Size(ir.SymbolicDim):
    """Made by ``symbol``, ``parse`` and arithmetic. It stands in an ``ir.Shape`` as it is."""

    __slots__ = ("terms",)

    def __init__(self, text: str, terms: Terms) -> None:
        super().__init__(text)
        self.terms = terms

    @property
    def unknown(self) -> Unknown | None:
        """The unknown, if the size is one and nothing more."""
        (factors, coefficient), *others = self.terms.items()
        return factors[0] if coefficient == len(factors) == 1 and not others else None

    def unknowns(self) -> Iterator[Unknown]:
        """At every depth."""
        for factors in self.terms:
            for factor in factors:
                yield factor
                for operand in factor.operands:
                    if not isinstance(operand, int):
                        yield from operand.unknowns()

    def symbols(self) -> set[str]:
        return {unknown.text for unknown in self.unknowns() if not unknown.function}

    def __add__(self, other: Any) -> Any:
        return add(self, other)

    def __sub__(self, other: Any) -> Any:
        return subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return subtract(other, self)

    def __mul__(self, other: Any) -> Any:
        return multiply(self, other)

    def __floordiv__(self, other: Any) -> Any:
        return floor_divide(self, other)

    def __mod__(self, other: Any) -> Any:
        return remainder(self, other)

    def __neg__(self) -> Any:
        return multiply(self, -1)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return str(self)


Dim: TypeAlias = int | Size | None


@functools.lru_cache(maxsize=4096)
def symbol(name: str) -> Size:
    return Size(name, {(Unknown(name),): 1})


def from_unknowns(factors: Iterable[Unknown]) -> Dim:
    return _polynomial({tuple(sorted(factors)): 1})


def _call(function: str, *operands: Dim) -> Dim:
    known = tuple(operand for operand in operands if operand is not None)
    text = f"{function}({', '.join(map(str, known))})"
    return from_unknowns([Unknown(text, function, known)]) if known == operands else None


def _terms(dim: int | Size) -> Terms:
    return {(): dim} if isinstance(dim, int) else dim.terms


def _polynomial(terms: Terms) -> Dim:
    order = sorted(terms, key=lambda factors: (terms[factors] < 0, not factors, factors))
    kept = {factors: terms[factors] for factors in order if terms[factors]}
    if not any(kept):
        return kept.get((), 0)
    text = ""
    for factors, coefficient in kept.items():
        number = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        text += " - " if coefficient < 0 else " + "
        text += "*".join(number + [factor.text for factor in factors])
    text = text[3:] if text[1] == "+" else f"-{text[3:]}"
    return Size(text, kept) if len(text) <= _LONGEST else None


@functools.lru_cache(maxsize=4096)
def add(left: Dim, right: Dim) -> Dim:
    if left is None or right is None:
        return None
    total = Counter(_terms(left))
    total.update(_terms(right))
    return _polynomial(total)


def subtract(left: Dim, right: Dim) -> Dim:
    return add(left, multiply(right, -1))


@functools.lru_cache(maxsize=4096)
def multiply(left: Dim, right: Dim) -> Dim:
    if left is None or right is None:
        return None
    total = Counter[tuple[Unknown, ...]]()
    for first, a in _terms(left).items():
        for second, b in _terms(right).items():
            total[tuple(sorted(first + second))] += a * b
    return _polynomial(total)


@functools.lru_cache(maxsize=4096)
def quotient(numerator: Dim, denominator: Dim) -> Dim:
    """None unless the division is exact whatever the symbols stand for."""
    if numerator is None or denominator is None or denominator == 0:
        return None
    divisor, scale = _leading(denominator)
    result: Dim = 0
    while numerator is not None and numerator != 0:
        factors, coefficient = _leading(numerator)
        if coefficient % scale or Counter(divisor) - Counter(factors):
            return None
        left = (Counter(factors) - Counter(divisor)).elements()
        step = multiply(from_unknowns(left), coefficient // scale)
        result, numerator = add(result, step), subtract(numerator, multiply(step, denominator))
    return None if numerator is None else result


def _leading(dim: int | Size) -> tuple[tuple[Unknown, ...], int]:
    return max(_terms(dim).items(), key=lambda term: (len(term[0]), term[0][::-1]))


@functools.lru_cache(maxsize=4096)
def floor_divide(numerator: Dim, denominator: Dim) -> Dim:
    if numerator is None or denominator is None or denominator == 0:
        return None
    if (exact := quotient(numerator, denominator)) is not None:
        return exact
    if not isinstance(denominator, int):
        return _divided_by_size(numerator, denominator)
    if denominator < 0:
        return floor_divide(multiply(numerator, -1), -denominator)
    terms = _terms(numerator)
    whole = _polynomial({factors: n // denominator for factors, n in terms.items()})
    rest = {factors: n % denominator for factors, n in terms.items() if n % denominator}
    if not any(rest):
        return whole
    shared = math.gcd(denominator, *(n for factors, n in rest.items() if factors))
    rest = {factors: n // shared for factors, n in rest.items()}
    return add(whole, _divided(rest, denominator // shared))


def _divided_by_size(numerator: int | Size, denominator: Size) -> Dim:
    if not (at_least(numerator, 0) and at_least(denominator, 0)):
        return None
    for unknown in next(iter(_terms(numerator))):
        # A broadcast size is a multiple of each of its operands, so factors may be taken out.
        whole = from_unknowns([unknown])
        for part in unknown.operands if unknown.function == "Broadcast" else ():
            if factor := quotient(quotient(numerator, whole), quotient(denominator, part)):
                return multiply(factor, _call("Div", whole, part))
    shared = math.gcd(common_factor(numerator), common_factor(denominator))
    return _call("Div", quotient(numerator, shared), quotient(denominator, shared))


def _divided(terms: Terms, denominator: int) -> Dim:
    """Joins a division of a division, so that a stack of strided layers stays short."""
    for factors, coefficient in terms.items():
        if coefficient == len(factors) == 1 and factors[0].function == "Div":
            top, bottom = factors[0].operands
            if isinstance(bottom, int):
                others = _polynomial({**terms, factors: 0})
                return floor_divide(add(top, multiply(others, bottom)), bottom * denominator)
    return _call("Div", _polynomial(terms), denominator)


def ceil_divide(numerator: Dim, denominator: int) -> Dim:
    return floor_divide(add(numerator, denominator - 1), denominator)


def remainder(numerator: Dim, denominator: Dim) -> Dim:
    return subtract(numerator, multiply(floor_divide(numerator, denominator), denominator))


@functools.lru_cache(maxsize=4096)
def minimum(left: Dim, right: Dim) -> Dim:
    if (difference := subtract(left, right)) is None:
        return None
    if at_least(left, right):
        return right
    if at_least(right, left):
        return left
    # What both have is taken out, which leaves two operands that are never negative.
    ahead = _polynomial({factors: max(n, 0) for factors, n in _terms(difference).items()})
    behind = subtract(ahead, difference)
    return add(subtract(left, ahead), _call("Min", *sorted((ahead, behind), key=str)))


def maximum(left: Dim, right: Dim) -> Dim:
    return subtract(add(left, right), minimum(left, right))


def common_factor(dim: int | Size) -> int:
    """The greatest number that is sure to divide ``dim``."""
    return math.gcd(*_terms(dim).values())


def is_never_one(dim: Dim) -> bool:
    """If so, broadcasting cannot stretch it."""
    return dim is not None and (common_factor(dim) != 1 or at_least(dim, 2))


def at_least(left: Dim, right: Dim) -> bool:
    """Whether ``left >= right`` is certain."""
    return _is_never_negative(subtract(left, right), 3)


@functools.lru_cache(maxsize=4096)
def _is_never_negative(dim: Dim, depth: int) -> bool:
    if dim is None:
        return False
    terms = _terms(dim)
    if all(coefficient >= 0 for coefficient in terms.values()):
        return True
    for factors, coefficient in terms.items() if depth else ():
        if len(factors) != 1 or factors[0].function not in ("Min", "Div"):
            continue
        rest, operands = _polynomial({**terms, factors: 0}), factors[0].operands
        bounds = [add(rest, multiply(operand, coefficient)) for operand in operands]
        if factors[0].function == "Min":  # it is one of its operands, and at most either
            holds = (_is_never_negative(bound, depth - 1) for bound in bounds)
            if any(holds) if coefficient < 0 else all(holds):
                return True
        elif coefficient < 0 and _is_never_negative(bounds[0], depth - 1):
            return True
    return False


@functools.lru_cache(maxsize=4096)
def broadcast_size(*dims: Dim) -> Dim:
    """The size that these broadcast to. Of two symbols it is neither, since either may be 1."""
    members = broadcast_members(dims) - {1}
    if certain := [dim for dim in members if is_never_one(dim)]:
        return min(certain, key=lambda dim: (not isinstance(dim, int), str(dim)))
    if None in members:
        return None
    members = {dim for dim in members if uncapped(dim, members) is None}
    if len(members) < 2:
        return members.pop() if members else 1
    return _call("Broadcast", *sorted(members, key=str))


def broadcast_members(dims: Iterable[Dim]) -> set[Dim]:
    members: set[Dim] = set()
    for dim in dims:
        unknown = None if dim is None or isinstance(dim, int) else dim.unknown
        members.update(unknown.operands if unknown and unknown.function == "Broadcast" else [dim])
    return members


def uncapped(dim: Dim, others: set[Dim]) -> Dim:
    """The ``S`` among ``others``, if ``dim`` is like ``Min(512, S)``.

    Such a pair broadcasts only where it is equal, as with the rows of a table of positions.
    """
    unknown = None if dim is None or isinstance(dim, int) else dim.unknown
    if unknown is not None and unknown.function == "Min":
        for limit, size in (unknown.operands, unknown.operands[::-1]):
            if isinstance(limit, int) and limit > 1 and size in others:
                return size
    return None


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Broadcast": broadcast_size,
    "Div": floor_divide,
    "Max": maximum,
    "Min": minimum,
}
_OPERATORS: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: add,
    ast.Sub: subtract,
    ast.Mult: multiply,
    ast.FloorDiv: floor_divide,
    ast.Mod: remainder,
}


def substitute(dim: Dim, replace: Callable[[Unknown], Dim]) -> Dim:
    """``dim``, with each of its outermost unknowns replaced."""
    if dim is None or isinstance(dim, int):
        return dim
    total: Dim = 0
    for factors, coefficient in dim.terms.items():
        term: Dim = coefficient
        for factor in factors:
            term = multiply(term, replace(factor))
        total = add(total, term)
    return total


def rebuilt(unknown: Unknown, convert: Callable[[Dim], Dim]) -> Dim:
    """The same function, of converted operands."""
    if not unknown.function:
        return symbol(unknown.text)
    return _FUNCTIONS[unknown.function](*map(convert, unknown.operands))


def evaluate(dim: Dim, symbols: Mapping[str, int]) -> int | None:
    """None if a symbol is missing."""

    def number(unknown: Unknown) -> Dim:
        if not unknown.function:
            return symbols.get(unknown.text)
        operands = [evaluate(operand, symbols) for operand in unknown.operands]
        return None if None in operands else _FUNCTIONS[unknown.function](*operands)

    result = substitute(dim, number)
    return result if isinstance(result, int) else None


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Dim:
    """A size as it prints, or as exporters write one: ``past + 2*sequence``. None if neither."""
    try:
        return _parsed(ast.parse(text.strip(), mode="eval").body) if len(text) <= _LONGEST else None
    except (SyntaxError, ValueError):
        return None


def _parsed(node: ast.expr) -> Dim:
    match node:
        case ast.Constant(value=int(number)):
            return int(number)
        case ast.Name(id=name):
            return symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return multiply(_parsed(operand), -1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_parsed(left), _parsed(right))
        case ast.Call(func=ast.Name(id=name), args=[first, *others]) if name in _FUNCTIONS:
            return functools.reduce(_FUNCTIONS[name], map(_parsed, others), _parsed(first))
    return None
