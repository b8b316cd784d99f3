"""Gradient clipping, on buckets of unscaled fp32 gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ampc.graph.builder import Builder, Tensor
from ampc.support.errors import AmpcError, require_number
from ampc.training.buckets import join, split
from ampc.training.gradient_norm import norm, shrink_for


@dataclass(frozen=True)
class _ByNorm:
    clip_norm: float

    def __post_init__(self) -> None:
        require_number("clip_norm", self.clip_norm, lambda x: x > 0, "above 0")

    def factor(self, b: Builder, shrunk_norm: Tensor, shrink: Tensor | None) -> Tensor:
        """What clips a gradient that was multiplied by ``shrink``, and now has this norm."""
        limit = float(self.clip_norm)
        return limit / b.Max(shrunk_norm, limit if shrink is None else shrink * limit)


@dataclass(frozen=True)
class ClipGradByGlobalNorm(_ByNorm):
    """Shrinks all gradients alike, so that their norm over all groups is at most ``clip_norm``."""

    kind: ClassVar[str] = "global_norm"


@dataclass(frozen=True)
class ClipGradByNorm(_ByNorm):
    """Shrinks each parameter's gradient, so that its own norm is at most ``clip_norm``."""

    kind: ClassVar[str] = "norm"

    def apply(self, b: Builder, bucket: Tensor, sizes: Sequence[int]) -> Tensor:
        def norms(pieces: Sequence[Tensor]) -> Tensor:
            return join(b, [b.Reshape(norm(b, piece), [1]) for piece in pieces])

        def times(pieces: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
            each = split(b, factors, [1] * len(sizes))
            return [piece * factor for piece, factor in zip(pieces, each, strict=True)]

        pieces = split(b, bucket, sizes)
        shrink = shrink_for(norms(pieces))
        shrunk = times(pieces, shrink)
        return join(b, times(shrunk, self.factor(b, norms(shrunk), shrink)))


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
