"""What the target's kernels do that no tensor shows, such as rounding a statistic or a setting."""

from __future__ import annotations

import math

import numpy as np

from ampc.graph import ops
from ampc.graph.query import constant_nodes, op_name
from ampc.graph.shapes.dims import static_dims
from ampc.graph.spread import reads_flat_rows
from ampc.graph.tensors import SMALL, convert_array, is_constant, smallest_normal
from ampc.precision.rules.base import Findings, RuleContext, rule
from ampc.targets.arithmetic import Holds
from ampc.targets.formulas.norms import epsilon_of

_TOLERABLE_LOSS = 1e-2
_MAKES_FLOATS = ops.RANDOM | ops.named("BlackmanWindow EyeLike HammingWindow HannWindow")


@rule("host")
def left_to_the_cpu(context: RuleContext) -> Findings:
    for site, found in context.site_graph.arithmetic.items():
        if found.is_on_host:
            yield site, "the provider runs it on the CPU, in fp32"


@rule("loading")
def makes_floats_from_none(context: RuleContext) -> Findings:
    for site in context.site_graph.with_op(*_MAKES_FLOATS) if context.has_narrow_range else ():
        if not site.reads:
            yield site, "in fp16 the model would not load on the CPU provider"


@rule("folding")
def folded_on_loading(context: RuleContext) -> Findings:
    """A node that reads a large weight itself is left, since that would be stored in fp32."""
    site_graph = context.site_graph
    for node in constant_nodes(site_graph.model.graph):
        for site in site_graph.of_node.get(node, ()) if op_name(node) not in ops.MOVES else ():
            large = [v for v in site.inputs if math.prod(static_dims(v) or ()) > SMALL]
            if large and not any(map(is_constant, large)):
                yield site, "it is constant, and the runtime computes it once only in fp32"


@rule("setting")
def rounded_setting(context: RuleContext) -> Findings:
    dtype = context.site_graph.dtype
    for site, found in context.site_graph.arithmetic.items():
        for name, number in found.constants.items():
            if math.isinf(number) and context.has_narrow_range:
                yield site, f"its kernel rounds its {name}, which depends on the input"
            elif abs(number) < smallest_normal(dtype) or context.limit < abs(number) < math.inf:
                rounded = float(convert_array(np.array(number, np.float32), dtype))
                if abs(rounded - number) > _TOLERABLE_LOSS * abs(number):
                    yield (
                        site,
                        f"its kernel would round its {name} of {number:.3g} to {rounded:.3g}",
                    )


@rule("variance")
def rounded_variance(context: RuleContext) -> Findings:
    ranges = context.ranges
    for site, found in context.site_graph.arithmetic.items() if context.has_narrow_range else ():
        x = site.node.inputs[0]
        if x is None:
            continue
        if Holds.VARIANCE in found.holds:
            peak = context.peak_on_data(x)
            if not ranges or peak is None or peak**2 * ranges.headroom > context.limit:
                yield (
                    site,
                    "its kernel rounds the variance, which overflows past a deviation of 256",
                )
        if Holds.INVERSE_DEVIATION in found.holds:
            overflows = epsilon_of(site.node) * context.limit**2 < 1
            if overflows and reads_flat_rows(site.node):
                yield site, "its kernel rounds 1 / sqrt(epsilon), which overflows on a flat row"
