"""A residual sum and a bias, taken into the norm that follows them.

In a pre-norm block the next residual reads the sum too, and the fused op gives it as well.
"""

from __future__ import annotations

from collections.abc import Callable

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, element_type, results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.rewrite.fusions.biases import bias_objection, biased, without_bias
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import KERNELS, rewrite

_LAYER, _RMS = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"


def _pattern(fused: str, gives_sum: bool) -> Callable[..., Pattern | tuple[Pattern, Pattern]]:
    def pattern(
        op: Ops,
        x: Pattern,
        bias: Pattern,
        weight: Pattern,
        shape: Pattern,
        skip: Pattern,
        scale: Pattern,
        shift: Pattern,
    ) -> Pattern | tuple[Pattern, Pattern]:
        total = (biased(op, x, bias, weight, shape) + skip | x + skip).named("sum")
        scale, shift = scale.shaped("D"), shift.shaped("D")
        normed: Pattern
        if fused == _RMS:
            normed = op.one_of("RMSNormalization", "SimplifiedLayerNormalization")(total, scale)
        else:
            normed = op.LayerNormalization(total, scale, shift) | op.LayerNormalization(
                total, scale
            )
        return (normed, total) if gives_sum else normed

    return pattern


def _check(m: Match) -> str | None:
    term = m.get("biased") or m["x"]
    dims, added = dims_of(term), dims_of(m["skip"])
    if any(element_type(value) != FLOAT for value in (term, m["scale"])):
        return "it is not in fp32"
    if dims is None or len(dims) != 3 or None in dims:
        return "the sum is not of rank 3"
    if added not in (dims, dims[1:], (1, *dims[1:])):
        return "the two terms are not proved to have one shape, but for the batch"
    if m.attribute("axis", -1) not in (-1, 2) or dims[-1] != m.sizes["D"]:
        return "it does not normalize the last axis alone"
    if len(results(m.root)) > 1:
        return "its statistics are read"
    gives_sum = m["sum"] in m.outputs
    is_plain = added == dims and not gives_sum and m.get("bias") is None
    if m.root.op_type == "LayerNormalization" and is_plain:
        return "the runtime fuses it by itself"
    why = None if gives_sum else m.range_objection(m["sum"])
    return why or (bias_objection(m) if m.get("bias") else None)


def _replace(m: Match) -> list[Tensor]:
    is_layer, bias = m.root.op_type == "LayerNormalization", m.get("bias")
    affine = [m.scale, m.get("shift")] if is_layer else [m.scale]
    gives_sum = m["sum"] in m.outputs
    made = m.b.microsoft(
        _LAYER if is_layer else _RMS,
        4 if gives_sum else 1,
        without_bias(m) if bias else m.x,
        m.skip,
        *affine,
        bias,
        epsilon=attribute(m.root, "epsilon", 1e-5),
    )
    for statistic in made[1:3]:
        statistic.value.name = ""
    return [made[0], *made[3:]]


for _name, _fused in (("residual-layer-norm", _LAYER), ("residual-rms-norm", _RMS)):
    for _suffix in ("", "-and-sum"):
        rewrite(
            _name + _suffix,
            KERNELS,
            _pattern(_fused, gives_sum=bool(_suffix)),
            check=_check,
            builds=[f"com.microsoft.{_fused}"],
        )(_replace)
