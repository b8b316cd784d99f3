"""Instance and group norms that are written out in small ops.

A group norm is an instance norm of a tensor whose second axis holds the groups.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, element_type, name_of
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.reductions import reduced_axes
from ampc.graph.tensors import FLOAT
from ampc.rewrite.fusions.norms import standardized
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import KERNELS, rewrite


def _pattern(op: Ops, x: Pattern, epsilon: Pattern, scale: Pattern, bias: Pattern) -> Pattern:
    normal, scale, bias = standardized(op, x, epsilon), scale.constant(), bias.constant()
    return normal * scale + bias | normal * scale | normal


def _check(m: Match) -> str | None:
    dims = dims_of(m["x"]) or ()
    if element_type(m["x"]) != FLOAT:
        return "it is not in fp32"
    if len(dims) < 3 or not isinstance(dims[1], int):
        return "it has no axis of channels whose size is known"
    for mean in map(m.node, ("mean", "variance")):
        if reduced_axes(mean) != list(range(2, len(dims))) or not attribute(mean, "keepdims", 1):
            return "it does not reduce all the axes after the channels"
    per_channel = (dims[1], *[1] * (len(dims) - 2))
    for value in filter(None, map(m.get, ("scale", "bias"))):
        if dims_of(value) not in (per_channel, (1, *per_channel)):
            return f"{name_of(value)!r} is not one number for each channel"
    return None


@rewrite("instance-norm-op", KERNELS, _pattern, check=_check, builds=["InstanceNormalization"])
def instance_norm(m: Match) -> Tensor:
    channels = m.x.shape[1]
    assert isinstance(channels, int)
    shape = (channels,)

    def vector(value: ir.Value | None, default: float) -> Tensor:
        given = default if value is None or value.const_value is None else value.const_value.numpy()
        return m.b.constant(np.broadcast_to(np.ravel(given), shape), FLOAT)

    scale, bias = vector(m.get("scale"), 1), vector(m.get("bias"), 0)
    return m.b.InstanceNormalization(m.x, scale, bias, epsilon=m.number("epsilon"))
