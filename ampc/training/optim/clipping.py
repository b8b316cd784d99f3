"""Gradient clipping, on buckets of unscaled fp32 gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.opset import opset_of
from ampc.graph.schemas import signature
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError, require_number
from ampc.targets import Target
from ampc.training.buckets import join, split
from ampc.training.scaling import is_finite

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

    def apply(self, b: Builder, bucket: Tensor, sizes: Sequence[int], target: Target) -> Tensor:
        def each_norm(whole: Tensor) -> Tensor:
            return join(b, [b.ReduceL2(piece) for piece in split(b, whole, sizes)])

        norms = _without_overflow(b, each_norm, bucket, target)
        factors = split(b, self.factor(b, norms), [1] * len(sizes))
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

    def apply(self, b: Builder, bucket: Tensor, sizes: Sequence[int], target: Target) -> Tensor:
        return b.Clip(bucket, float(self.lowest), float(self.max))


Clip = ClipGradByGlobalNorm | ClipGradByNorm | ClipGradByValue


def global_norm(
    b: Builder, buckets: Sequence[Tensor], bounded: Sequence[bool], target: Target
) -> Tensor:
    """The norm of all buckets together, which is finite exactly if every element is.

    The squares of a ``bounded`` bucket cannot overflow fp32.
    """
    norm = functools.partial(b.ReduceL2, keepdims=int(len(buckets) > 1))
    norms = [
        norm(bucket) if is_bounded else _without_overflow(b, norm, bucket, target)
        for bucket, is_bounded in zip(buckets, bounded, strict=True)
    ]
    if len(norms) == 1:
        return norms[0]
    dtype = _DOUBLE if any(part.dtype == _DOUBLE for part in norms) else FLOAT
    parts = join(b, [part.cast(dtype) for part in norms])
    total = functools.partial(b.ReduceL2, keepdims=0)
    return total(parts) if all(bounded) else _without_overflow(b, total, parts, target)


def _without_overflow(
    b: Builder, norm: Callable[[Tensor], Tensor], x: Tensor, target: Target
) -> Tensor:
    """``norm(x)`` in float64; or, on a target without it, in fp32 and capped at 2**126."""
    reduction = signature("", "ReduceL2", opset_of(b.model))
    if reduction and target.runs("ReduceL2", reduction, {"T": "tensor(double)"}):
        return norm(x.cast(_DOUBLE))
    plain, shrunk = norm(x), norm(x * 2.0**-80)
    capped = b.Min(shrunk, 2.0**46) * 2.0**80
    # Infinity and NaN stay as they are: a Min may drop either.
    return b.Where(is_finite(plain), plain, b.Where(is_finite(shrunk), capped, shrunk))
