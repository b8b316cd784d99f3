"""A product's bias, which costs a launch of its own unless the next kernel takes it."""

from __future__ import annotations

from collections.abc import Callable

from ampc.graph.builder import Tensor
from ampc.graph.query import element_type, name_of
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import KERNELS, rewrite


def biased(op: Ops, x: Pattern, bias: Pattern, weight: Pattern, shape: Pattern) -> Pattern:
    """``x + bias``, or a Gemm of ``x`` with that bias, perhaps reshaped."""
    vector = bias.constant().shaped("D")
    gemm = op.Gemm(x, weight, vector, beta=1.0).named("gemm")
    forms = x.shaped(..., "D") + vector | gemm | op.Reshape(gemm, shape)
    return forms.shaped(..., "D").named("biased")


def without_bias(m: Match) -> Tensor:
    if m.get("gemm") is None:
        return m.x
    product = m.b.Gemm(m.x, m.weight, **m.node("gemm").attributes)
    if m.get("shape") is None:
        return product
    reshaped = m.b.Reshape(product, m.shape, **m.node("biased").attributes)
    reshaped.value.shape = m["biased"].shape
    return reshaped


def bias_objection(m: Match) -> str | None:
    gemm = m.get("gemm")
    if gemm is not None and (dims_of(gemm) or [None])[-1] != m.sizes["D"]:
        return f"{name_of(m['bias'])!r} is not one number for each column"
    return m.range_objection(m["biased"])


def _gelu(approximate: str) -> Callable[..., Pattern]:
    def pattern(op: Ops, x: Pattern, bias: Pattern, weight: Pattern, shape: Pattern) -> Pattern:
        return op.Gelu(biased(op, x, bias, weight, shape), approximate=approximate)

    return pattern


def _check(m: Match) -> str | None:
    return "it is not in fp32" if element_type(m["x"]) != FLOAT else bias_objection(m)


@rewrite("bias-into-gelu", KERNELS, _gelu("none"), check=_check, builds=["com.microsoft.BiasGelu"])
def bias_gelu(m: Match) -> list[Tensor]:
    return m.b.microsoft("BiasGelu", 1, without_bias(m), m.bias)


@rewrite(
    "bias-into-fast-gelu", KERNELS, _gelu("tanh"), check=_check, builds=["com.microsoft.FastGelu"]
)
def bias_fast_gelu(m: Match) -> list[Tensor]:
    return m.b.microsoft("FastGelu", 1, without_bias(m), m.bias)
