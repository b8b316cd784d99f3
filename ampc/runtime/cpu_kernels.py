"""Running on the CPU what its provider lacks from opset 22, or gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.edit import copy_model
from ampc.graph.ops import NOT_ON_THE_CPU_FROM_22
from ampc.graph.opset import opset_of, restamp_opset
from ampc.graph.query import attribute, nodes, op_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import BOOL, FLOATS
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import CPU, decomposition, rewrite


def with_cpu_kernels(model: ir.Model) -> ir.Model:
    """``model``, or an equivalent copy that the CPU provider can load and computes rightly."""
    members = nodes(model.graph)
    lacks_kernels = opset_of(model) >= 22 and any(
        op_name(node) in NOT_ON_THE_CPU_FROM_22 for node in members
    )
    if not lacks_kernels and not any(map(_races, members)):
        return model
    copy = copy_model(model)
    still_lacks = lacks_kernels and not restamp_opset(copy, 21)
    rewrites = [scatter_by_element, draw_with_dropout] if still_lacks else [scatter_by_element]
    Driver(copy, rewrites).sweep()
    return copy


def _races(node: ir.Node) -> bool:
    """The CPU's ScatterND shares its updates among threads, which lose those to a repeated row."""
    if op_name(node) != "ScatterND" or attribute(node, "reduction", "none") == "none":
        return False
    indices = dims_of(node.inputs[1])
    return indices is not None and isinstance(indices[-1], int) and node.outputs[0].dtype in FLOATS


@decomposition("scatter-by-element", "ScatterND", stage=CPU)
def scatter_by_element(m: Match) -> Tensor | None:
    if not _races(m.root):
        return None
    b, (data, indices, updates) = m.b, m.operands
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    sizes, table = b.Shape(data, end=depth), b.Flatten(data, axis=depth)
    places = b.Mod(b.Flatten(indices, axis=-1), sizes)  # negative ones count from the end
    rows = b.Gather(places, [0], axis=1)
    for axis in range(1, depth):
        rows = rows * b.Gather(sizes, [axis]) + b.Gather(places, [axis], axis=1)
    items = b.Flatten(updates, axis=indices.rank - 1)
    spread = b.Expand(rows, b.Shape(items))
    scattered = b.ScatterElements(table, spread, items, reduction=m.attribute("reduction"))
    return b.Reshape(scattered, b.Shape(data), allowzero=1)


def _random_mask(op: Ops, x: Pattern, ratio: Pattern) -> Pattern:
    return op.GreaterOrEqual(op.RandomUniformLike(x, low=0, high=1).named("noise"), ratio)


@rewrite("draw-with-dropout", CPU, _random_mask)
def draw_with_dropout(m: Match) -> Tensor:
    """``uniform >= ratio`` is a dropout mask, and Dropout does have a CPU kernel."""
    seed, training = attribute(m.node("noise"), "seed"), m.b.constant(True, BOOL)
    seed = None if seed is None else int(seed)
    return m.b.multi("Dropout", 2, m.x, m.ratio, training, seed=seed)[1]
