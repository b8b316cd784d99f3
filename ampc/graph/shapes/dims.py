"""Arithmetic on dimensions that are numbers, symbols, or products such as ``12*batch``."""

from __future__ import annotations

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

Dim = int | str | None
Dims = tuple[Dim, ...]

_PRODUCT = re.compile(r"\w+(\*\w+)*")
_CAPPED = re.compile(r"Min\((\d+), (.+)\)")
_UNKNOWN = "unk_"
_UNNAMED = frozenset({-1, "", "?", "-1", "None"})  # how exporters spell a size that equals no other


def dims_of(value: ir.Value | None) -> Dims | None:
    """None if even the rank is unknown."""
    shape: Any = None if value is None else value.shape
    if shape is None:
        return None
    return tuple(
        [None if (n := d if type(d) is int else d.value) in _UNNAMED else n for d in shape.dims]
    )


def static_dims(value: ir.Value | None) -> tuple[int, ...] | None:
    dims = dims_of(value)
    if dims is None or not all(isinstance(dim, int) for dim in dims):
        return None
    return dims  # type: ignore[return-value]


def unknown_symbol(value_name: str, axis: int) -> str:
    """A symbol of its own for a size that is known only at run time."""
    return f"{_UNKNOWN}{hashlib.blake2s(value_name.encode(), digest_size=5).hexdigest()}_{axis}"


@functools.lru_cache(maxsize=4096)
def _factors(dim: int | str) -> tuple[int, tuple[str, ...]] | None:
    if isinstance(dim, int):
        return dim, ()
    if not _PRODUCT.fullmatch(dim):
        return None
    number, symbols = 1, []
    for part in dim.split("*"):
        if part.isdecimal():
            number *= int(part)
        else:
            symbols.append(part)
    return number, tuple(symbols)


def _joined(number: int, symbols: Iterable[str]) -> Dim:
    parts = sorted(symbols)
    if not parts or number == 0:
        return number
    return None if number < 0 else "*".join([str(number)] * (number != 1) + parts)


def product(dims: Iterable[Dim]) -> Dim:
    terms = [dim for dim in dims if dim != 1]
    if len(terms) == 1:
        return terms[0]
    number, symbols = 1, list[str]()
    for dim in terms:
        factors = None if dim is None else _factors(dim)
        if factors is None:
            return None
        number *= factors[0]
        symbols += factors[1]
    return _joined(number, symbols)


def quotient(numerator: Dim, denominator: Dim) -> Dim:
    """None unless the division is exact whatever the symbols stand for."""
    if denominator == 1 or numerator is None:
        return numerator
    top, bottom = _factors(numerator), None if denominator is None else _factors(denominator)
    if top is None or bottom is None or bottom[0] == 0 or top[0] % bottom[0]:
        return None
    if Counter(bottom[1]) - Counter(top[1]):
        return None
    return _joined(top[0] // bottom[0], (Counter(top[1]) - Counter(bottom[1])).elements())


def capped(dim: str, limit: int) -> str:
    """The length of the first ``dim`` rows of a table of ``limit``."""
    return f"Min({limit}, {dim})"


def is_cap_of(dim: Dim, other: Dim) -> bool:
    """Whether ``dim`` is ``other`` capped. If the two broadcast together, they are then equal."""
    match = _CAPPED.fullmatch(dim) if isinstance(dim, str) else None
    return match is not None and match[2] == other and int(match[1]) > 1


def broadcast(shapes: Sequence[Dims]) -> Dims:
    return _broadcast(tuple(shapes))


@functools.lru_cache(maxsize=4096)
def _broadcast(shapes: tuple[Dims, ...]) -> Dims:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(functools.reduce(_broadcast_pair, column) for column in zip(*padded, strict=True))


def _broadcast_pair(left: Dim, right: Dim) -> Dim:
    if left == right or right == 1 or is_cap_of(right, left):
        return left
    if left == 1 or is_cap_of(left, right) or isinstance(right, int):
        return right
    return left if isinstance(left, int) else None


def common(left: Dims | None, right: Dims | None) -> Dims | None:
    """What two shapes agree on."""
    if left is None or right is None or len(left) != len(right):
        return None
    return tuple(a if a == b else None for a, b in zip(left, right, strict=True))
