"""Gradient clipping, on buckets of unscaled fp32 gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError, require_number
from ampc.training.buckets import join, split

_DOUBLE = ir.DataType.DOUBLE


@dataclass(frozen=True)
class _ByNorm:
    clip_norm: float

    def __post_init__(self) -> None:
        require_number("clip_norm", self.clip_norm, lambda x: x > 0, "above 0")

    def factor(self, b: Builder, norm: Tensor) -> Tensor:
        return (float(self.clip_norm) / b.Max(norm, float(self.clip_norm))).cast(FLOAT)


@dataclass(frozen=True)
class ClipGradByGlobalNorm(_ByNorm):
    """Shrinks all gradients alike, so that their norm over all groups is at most ``clip_norm``."""

    kind: ClassVar[str] = "global_norm"


@dataclass(frozen=True)
class ClipGradByNorm(_ByNorm):
    """Shrinks each parameter's gradient, so that its own norm is at most ``clip_norm``."""

    kind: ClassVar[str] = "norm"

    def apply(self, b: Builder, bucket: Tensor, sizes: Sequence[int]) -> Tensor:
        norms = [b.ReduceL2(piece) for piece in split(b, bucket.cast(_DOUBLE), sizes)]
        factors = split(b, self.factor(b, join(b, norms)), [1] * len(sizes))
        pieces = split(b, bucket, sizes)
        return join(b, [piece * factor for piece, factor in zip(pieces, factors, strict=True)])


@dataclass(frozen=True)
class ClipGradByValue:
    """Limits each element to lie from ``min``, which defaults to ``-max``, to ``max``."""

    kind: ClassVar[str] = "value"
    max: float
    min: float | None = None

    def __post_init__(self) -> None:
        require_number("the clip's max", self.max, lambda _: True, "a finite number")
        require_number("the clip's min", self.lowest, lambda _: True, "a finite number")
        if self.lowest >= self.max:
            raise AmpcError(f"the clip's min ({self.lowest}) must be below its max ({self.max})")

    @property
    def lowest(self) -> float:
        return -self.max if self.min is None else self.min

    def apply(self, b: Builder, bucket: Tensor, sizes: Sequence[int]) -> Tensor:
        return b.Clip(bucket, float(self.lowest), float(self.max))


Clip = ClipGradByGlobalNorm | ClipGradByNorm | ClipGradByValue


def global_norm(b: Builder, buckets: Sequence[Tensor], bounded: Sequence[bool]) -> Tensor:
    """The norm of all buckets together, which is finite exactly if every element is.

    The squares of a ``bounded`` bucket cannot overflow fp32. The others are summed in float64.
    """
    norms = [
        b.ReduceL2(bucket if is_bounded else bucket.cast(_DOUBLE), keepdims=int(len(buckets) > 1))
        for bucket, is_bounded in zip(buckets, bounded, strict=True)
    ]
    if len(norms) == 1:
        return norms[0]
    dtype = FLOAT if all(bounded) else _DOUBLE
    return b.ReduceL2(join(b, [norm.cast(dtype) for norm in norms]), keepdims=0)
