"""LayerNorm and RMSNorm that are written out in small ops. Their kernels work in fp32 inside."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, element_type, name_of, operand, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.symbolic import known_ints
from ampc.graph.tensors import FLOAT
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import FUSE, rewrite


def _over_root_mean_square(op: Ops, top: Pattern, x: Pattern, epsilon: Pattern) -> Pattern:
    guarded = op.ReduceMean(op.Pow(x, 2) | x * x, ...).named("variance") + epsilon.scalar()
    root = op.Sqrt(guarded) | op.Pow(guarded, 0.5)
    return top / root | top * (op.Pow(guarded, -0.5) | op.Reciprocal(root) | 1 / root)


def standardized(op: Ops, x: Pattern, epsilon: Pattern) -> Pattern:
    mean = op.ReduceMean(x, ...).named("mean")
    return _over_root_mean_square(op, x - mean, x - mean, epsilon)  # some exports subtract twice


def _layer_norm(op: Ops, x: Pattern, epsilon: Pattern, scale: Pattern, bias: Pattern) -> Pattern:
    normal = standardized(op, x, epsilon)
    return normal * scale + bias | normal * scale | normal


def _rms_norm(op: Ops, x: Pattern, epsilon: Pattern, scale: Pattern) -> Pattern:
    normal = _over_root_mean_square(op, x, x, epsilon)
    return normal * scale | normal


def _check(m: Match) -> str | None:
    sizes = _reduced_sizes(m.node("variance"))
    if element_type(m["x"]) != FLOAT:
        return "it is not in fp32"
    if sizes is None:
        return "the axes that it reduces are not the last ones, or their sizes are unknown"
    if m.get("mean") and _reduced_sizes(m.node("mean")) != sizes:
        return "its mean and its variance are over different axes"
    for value in _affine(m):
        if dims_of(value) != sizes:
            return f"{name_of(value)!r} does not have the shape of the normalized axes"
    return None


def _check_rms(m: Match) -> str | None:
    centering = produced_by(m["x"], "Sub")
    mean = produced_by(centering.inputs[1], "ReduceMean") if centering else None
    is_centered = centering and mean and mean.inputs[0] is centering.inputs[0]
    if mean and is_centered and _reduced_sizes(mean) == _reduced_sizes(m.node("variance")):
        return _check(m) or "it is part of a LayerNorm"
    return _check(m)


@rewrite("layer-norm", FUSE, _layer_norm, check=_check, opset=17)
def layer_norm(m: Match) -> Tensor:
    return _norm(m, "LayerNormalization")


@rewrite("rms-norm", FUSE, _rms_norm, check=_check_rms, opset=23)
def rms_norm(m: Match) -> Tensor:
    return _norm(m, "RMSNormalization")


def _norm(m: Match, op_type: str) -> Tensor:
    sizes = _reduced_sizes(m.node("variance"))
    assert sizes is not None
    affine = _affine(m) or [m.b.constant(np.ones(sizes, np.float32)).value]
    return m.b.op(op_type, m.x, *affine, axis=-len(sizes), epsilon=m.number("epsilon"))


def _affine(m: Match) -> list[ir.Value]:
    return [value for name in ("scale", "bias") if (value := m.get(name))]


def _reduced_sizes(mean: ir.Node) -> tuple[int, ...] | None:
    """The sizes of the axes that a mean reduces, if they are known and are the last ones."""
    dims, axes = dims_of(mean.inputs[0]), attribute(mean, "axes") or known_ints(operand(mean, 1))
    if not dims or not axes or not attribute(mean, "keepdims", 1):
        return None
    is_trailing = sorted(axis % len(dims) for axis in axes) == list(range(len(dims)))[-len(axes) :]
    sizes = tuple(dim for dim in dims[-len(axes) :] if isinstance(dim, int))
    return sizes if is_trailing and len(sizes) == len(axes) else None
