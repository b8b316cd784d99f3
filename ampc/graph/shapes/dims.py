"""A value's proved shape: numbers, ``Size`` formulas, and None for a size that equals no other."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from ampc.graph.shapes.size import Dim as Dim
from ampc.graph.shapes.size import Size, add, broadcast_size, multiply, symbol

Dims = tuple[Dim, ...]

RUN_TIME_PREFIX = "unk_at_"


def dims_of(value: ir.Value | None) -> Dims | None:
    """None if even the rank is unknown. A name that was only declared proves nothing."""
    shape: Any = None if value is None else value.shape
    if shape is None:
        return None
    return tuple(
        [d if (type(d) is int and d >= 0) or type(d) is Size else None for d in shape.dims]
    )


def static_dims(value: ir.Value | None) -> tuple[int, ...] | None:
    dims = dims_of(value)
    if dims is None or not all(isinstance(dim, int) for dim in dims):
        return None
    return dims  # type: ignore[return-value]


def run_time_size(value_name: str, axis: int) -> Size:
    """A symbol of its own, for a size that does not follow from the inputs' sizes."""
    digest = hashlib.blake2s(value_name.encode(), digest_size=6).hexdigest()
    return symbol(f"{RUN_TIME_PREFIX}{digest}_{axis}")


def follows_from_inputs(size: Size) -> bool:
    return not any(name.startswith(RUN_TIME_PREFIX) for name in size.symbols())


def product(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(multiply, [1, *dims])


def total(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(add, [0, *dims])


def columns(shapes: Sequence[Dims]) -> list[Dims]:
    """The sizes that meet on each axis when these shapes are broadcast."""
    rank = max(map(len, shapes))
    return list(zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True))


def broadcast(shapes: Sequence[Dims]) -> Dims:
    return _broadcast(tuple(shapes))


@functools.lru_cache(maxsize=4096)
def _broadcast(shapes: tuple[Dims, ...]) -> Dims:
    return tuple(broadcast_size(*column) for column in columns(shapes))


def common(left: Dims | None, right: Dims | None) -> Dims | None:
    """What two shapes agree on."""
    if left is None or right is None or len(left) != len(right):
        return None
    return tuple(a if a == b else None for a, b in zip(left, right, strict=True))
