"""What a model stores about the values that it expects: a norm's statistics, and a Log's floor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ampc.data.synthetic.scales import inverse_of
from ampc.data.synthetic.uses import uses_of
from ampc.graph import ops
from ampc.graph.query import attribute, operand, operands
from ampc.graph.tensors import Array, finite_bounds, is_constant, small_constant
from ampc.precision.rules.base import (
    Findings,
    RuleContext,
    because,
    is_light,
    is_square,
    rule,
    scalar_operands,
)
from ampc.precision.sites import Site

_FAR = 16  # deviations: rounding beside such a mean costs four bits
_FAR_FOR_A_PRODUCT = 32
_DEVIATIONS = 4
_LOWEST_ORDINARY_FLOOR = 1.001e-4
_PASSES_ON = ops.MOVES | {"Cast"}
_KEEPS_SMALL_VALUES = _PASSES_ON | {
    "Add", "Sum", "Mul", "Div", "Pow", "Sqrt", "Relu", "Max", "Clip", "ReduceSum", "ReduceMean",
    "AveragePool",
}  # fmt: skip
_MAGNITUDES = {"Abs", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_PROBABILITIES = {"Softmax", "Sigmoid", "Exp", "Softplus"}


@rule("mean")
def far_mean(context: RuleContext) -> Findings:
    """A value that is standardized must keep the digits in which it differs from its mean."""
    for sites, value, mean, deviation, weight in _standardizations(context):
        with np.errstate(all="ignore"):
            distance = np.linalg.norm(weight * mean / deviation) / np.linalg.norm(weight)
            reach = float(np.max(np.abs(mean) + _DEVIATIONS * deviation))
        name = sites[0].node.name
        if reach > context.limit:
            why = f"by the statistics of {name!r}, {value.name!r} reaches {reach:.3g}"
        elif distance > _FAR:
            why = f"{name!r} subtracts a mean of {distance:.3g} deviations"
        else:
            continue
        before = context.upstream([value], is_light)
        if reach > context.limit or distance > _FAR_FOR_A_PRODUCT:
            moved = context.upstream([value], lambda site: site.op in _PASSES_ON | {"Add", "Relu"})
            sources = [value, *(source for site in moved for source in site.inputs)]
            before += filter(None, map(context.site_graph.writer.get, sources))
        yield from because([*sites, *before], why)


def _standardizations(
    context: RuleContext,
) -> Iterator[tuple[list[Site], ir.Value, Array, Array, Array]]:
    """The sites, what they read, its mean and deviation, and how much each channel counts."""
    for site in context.forward("BatchNormalization"):
        x, scale, _, mean, variance = operands(site.node)
        if all(map(is_constant, (scale, mean, variance))):
            spread = np.abs(_numbers(variance)) + attribute(site.node, "epsilon", 1e-5)
            yield [site], x, _numbers(mean), np.sqrt(spread), _numbers(scale)
    for site in context.forward("Sub", "Add"):
        x, shift = operands(site.node)[0], inverse_of(site.node)
        if shift is None or not _is_input(context, x) or uses_of(x).is_mask:
            continue
        for reader in context.site_graph.readers.get(site.node.outputs[0], ()):
            if reader.op in ("Div", "Mul") and (scaling := inverse_of(reader.node)):
                centre, deviation = np.broadcast_arrays(shift.mean, np.abs(scaling.deviation))
                yield [site, reader], x, centre, deviation, np.ones(centre.shape)


def _numbers(value: ir.Value) -> Array:
    assert value.const_value is not None
    return value.const_value.numpy().astype(np.float64)


def _is_input(context: RuleContext, value: ir.Value) -> bool:
    moved = context.upstream([value], lambda site: site.op in _PASSES_ON)
    return any(v.is_graph_input() for v in (value, *(v for site in moved for v in site.inputs)))


@rule("floor")
def floor_of_a_logarithm(context: RuleContext) -> Findings:
    """A Log makes the smallest values count as much as the largest, down to its floor.

    No peak shows that they are lost. A spectrum loses them in its transform too, where rounding
    leaks a loud band into the quiet ones.
    """
    for log in context.forward("Log"):
        floor = _floor(context, log)
        if floor > _LOWEST_ORDINARY_FLOOR:
            continue
        path = context.upstream(log.inputs, _carries_small_values)
        reached = [context.site_graph.writer.get(v) for site in (log, *path) for v in site.inputs]
        ends = [site for site in reached if site is not None]
        magnitudes = [site for site in ends if _takes_a_magnitude(site)]
        if not floor and not magnitudes:
            continue
        kept = [log, *path, *magnitudes, *(site for site in ends if site.op in _PROBABILITIES)]
        for site in magnitudes:
            kept += _front_end(context, site)
        depth = f"its floor of {floor:.3g}" if floor else "zero"
        yield from because(kept, f"{log.node.name!r} tells values apart down to {depth}")


def _floor(context: RuleContext, log: Site) -> float:
    """The positive number that is added to the operand or bounds it from below, or else zero."""
    steps = context.upstream(log.inputs, lambda s: s.op in _PASSES_ON or bool(_bounds(s)))
    return max((bound for site in steps for bound in _bounds(site)), default=0.0)


def _bounds(site: Site) -> list[float]:
    if site.op == "Clip":
        least = small_constant(operand(site.node, 1))
        numbers = [attribute(site.node, "min", 0.0)] if least is None else least.ravel().tolist()
    else:
        numbers = scalar_operands(site) if site.op in ("Add", "Max", "Where") else []
    return [number for number in numbers if number > 0]


def _takes_a_magnitude(site: Site) -> bool:
    return site.op in _MAGNITUDES or is_square(site)


def _carries_small_values(site: Site) -> bool:
    if is_light(site):
        return site.op in _KEEPS_SMALL_VALUES and not is_square(site)
    weights = [value for value in site.inputs[:2] if is_constant(value)]
    return bool(weights) and finite_bounds(weights[0])[0] >= 0  # a filter bank


def _front_end(context: RuleContext, magnitude: Site) -> list[Site]:
    """All that leads to it, if at most one product lies between it and the model's inputs."""
    writer = context.site_graph.writer

    def back_to_products(sites: list[Site]) -> tuple[list[Site], list[Site]]:
        light = context.upstream([v for site in sites for v in site.inputs], is_light)
        reached = (writer.get(value) for site in (*sites, *light) for value in site.inputs)
        return light, [site for site in reached if site is not None and not is_light(site)]

    after, transforms = back_to_products([magnitude])
    before, earlier = back_to_products(transforms)
    return [] if earlier else [*after, *transforms, *before]
