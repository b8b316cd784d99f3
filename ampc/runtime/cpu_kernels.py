"""Running on the CPU what its provider lacks from opset 22, or gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, remove_node, take_over
from ampc.graph.ops import NOT_ON_THE_CPU_FROM_22
from ampc.graph.opset import opset_of, restamp_opset
from ampc.graph.query import attribute, nodes, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import BOOL, FLOATS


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
    for node in nodes(copy.graph):
        if _races(node):
            _scatter_by_element(copy, node)
        elif still_lacks and op_name(node) == "RandomUniformLike":
            _draw_with_dropout(copy, node)
    return copy


def _races(node: ir.Node) -> bool:
    """The CPU's ScatterND shares its updates among threads, which lose those to a repeated row."""
    if op_name(node) != "ScatterND" or attribute(node, "reduction", "none") == "none":
        return False
    indices = dims_of(node.inputs[1])
    return indices is not None and isinstance(indices[-1], int) and node.outputs[0].dtype in FLOATS


def _scatter_by_element(model: ir.Model, node: ir.Node) -> None:
    b = Builder(model, before=node)
    data, indices, updates = (b.wrap(value) for value in operands(node))
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    sizes, table = b.Shape(data, end=depth), b.Flatten(data, axis=depth)
    places = b.Mod(b.Flatten(indices, axis=-1), sizes)  # negative ones count from the end
    rows = b.Gather(places, [0], axis=1)
    for axis in range(1, depth):
        rows = rows * b.Gather(sizes, [axis]) + b.Gather(places, [axis], axis=1)
    items = b.Flatten(updates, axis=indices.rank - 1)
    spread = b.Expand(rows, b.Shape(items))
    scattered = b.ScatterElements(table, spread, items, reduction=attribute(node, "reduction"))
    take_over(model, node.outputs[0], b.Reshape(scattered, b.Shape(data), allowzero=1).value)
    remove_node(node)


def _draw_with_dropout(model: ir.Model, noise: ir.Node) -> None:
    """``uniform >= ratio`` is a dropout mask, and Dropout does have a CPU kernel."""
    tests = noise.outputs[0].consumers()
    is_unit = (attribute(noise, "low", 0), attribute(noise, "high", 1)) == (0, 1)
    if not is_unit or [op_name(test) for test in tests] != ["GreaterOrEqual"]:
        return
    b, seed = Builder(model, before=tests[0]), attribute(noise, "seed")
    arguments = (operands(noise)[0], operands(tests[0])[1], b.constant(True, BOOL))
    _, mask = b.multi("Dropout", 2, *arguments, seed=None if seed is None else int(seed))
    take_over(model, tests[0].outputs[0], mask.value)
    remove_node(tests[0])
    remove_node(noise)
