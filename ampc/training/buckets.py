"""Packing parameters into flat buckets, so that one op updates many."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import name_of
from ampc.graph.tensors import FLOAT, LOW, convert_array


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter as the cast pass left it."""

    value: ir.Value
    """The input that the forward and backward passes read."""
    gradient: ir.Value
    start: Any

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def size(self) -> int:
        return int(self.start.size)

    @property
    def is_low(self) -> bool:
        return self.value.dtype in LOW

    @property
    def kind(self) -> tuple[bool, bool]:
        """Sorts the 16-bit reads first, and within each the 16-bit gradients."""
        return not self.is_low, self.gradient.dtype not in LOW


def fill_buckets(members: Iterable[Member], capacity: int) -> list[list[Member]]:
    """Buckets of at most ``capacity`` elements, or of one larger parameter.

    Mixing types in a bucket saves launches and costs copies, so only a lone bucket does it.
    Members of one size are neighbours, since one op splits many even pieces and few uneven ones.
    """
    ordered = sorted(members, key=lambda member: (member.kind, min(member.size, capacity)))
    if sum(member.size for member in ordered) <= capacity:
        return [ordered] if ordered else []
    buckets: list[list[Member]] = []
    for _, alike in itertools.groupby(ordered, key=lambda member: member.kind):
        filling, room = list[Member](), -1
        for member in alike:
            if member.size > capacity // 2:  # alone, it needs no copy in or out
                buckets.append([member])
                continue
            if member.size > room:
                filling, room = [], capacity
                buckets.append(filling)
            filling.append(member)
            room -= member.size
    return buckets


def split(b: Builder, flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    if len(sizes) == 1:
        return [flat]
    pieces = b.multi("Split", len(sizes), flat, list(sizes), axis=0)
    for piece, size in zip(pieces, sizes, strict=True):
        piece.value.shape = ir.Shape([size])  # inference does not read a long list of sizes
    return pieces


def join(b: Builder, pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else b.Concat(*pieces, axis=0)


def pack_gradients(b: Builder, members: Sequence[Member]) -> Tensor:
    """The members' gradients as one new fp32 vector. Each run of 16-bit ones is widened once."""
    runs = itertools.groupby(members, key=lambda member: member.gradient.dtype)
    flat = ([b.Reshape(member.gradient, [member.size]) for member in run] for _, run in runs)
    pieces: list[Tensor] = []
    for run in flat:
        pieces += run if run[0].dtype == FLOAT else [join(b, run).cast(FLOAT)]
    return join(b, pieces)


def packed_start(members: Sequence[Member], dtype: ir.DataType) -> Any:
    """The members' starting values as one vector, which is built each time it is read.

    A weight of -0.0 starts as 0.0. It is the one number that subtracting a zero can change, as a
    skipped step does, and the update never makes it from another.
    """
    size = sum(member.size for member in members)

    def build() -> Any:
        flat, offset = np.empty(size, dtype.numpy()), 0
        for member in members:
            start = member.start.numpy().ravel() + np.float32(0)
            flat[offset : offset + member.size] = convert_array(start, dtype)
            offset += member.size
        return ir.Tensor(flat)

    return ir.LazyTensor(build, dtype=dtype, shape=ir.Shape([size]))


def zeros(size: int) -> Any:
    return ir.LazyTensor(lambda: ir.Tensor(np.zeros(size, np.float32)), FLOAT, ir.Shape([size]))
