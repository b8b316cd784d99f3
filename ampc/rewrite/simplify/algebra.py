"""Local rewrites. Each builds a cheaper form of a node's first result, or returns None."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import attribute, is_float_cast, op_name, operand, operands, produced_by
from ampc.graph.shapes.dims import Dims, broadcast, dims_of
from ampc.graph.shapes.symbolic import contents, known_ints
from ampc.graph.tensors import FLOATS, is_constant, scalar_constant

Rewrite = Callable[[Builder, ir.Node], Tensor | None]

REWRITES: dict[str, list[Rewrite]] = {}

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _rewrites(*op_types: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op_type in op_types:
            REWRITES.setdefault(op_type, []).append(rewrite)
        return rewrite

    return register


def _source(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The producer, if it is one of ``ops`` and may be looked through."""
    node = produced_by(value, *ops)
    return None if node is None or marks.AT_INFERENCE in node.meta else node


def _same(left: Dims | None, right: Dims | None) -> bool:
    return left is not None and None not in left and left == right


def _keeps_shape(node: ir.Node, value: ir.Value | None) -> bool:
    return _same(dims_of(value), dims_of(node.outputs[0]))


def _has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


@_rewrites("Identity", "Cast")
def _copy(b: Builder, node: ir.Node) -> Tensor | None:
    x = operands(node)[0]
    if is_float_cast(node) and marks.ORIGINS not in node.meta and not is_constant(x):
        return None  # the model's own Cast keeps its type, which the planner must get to see
    return b.wrap(x) if x.type is not None and x.type == node.outputs[0].type else None


@_rewrites(*_VIEWS, "Expand", "Tile")
def _unchanged_shape(b: Builder, node: ir.Node) -> Tensor | None:
    x = operands(node)[0]
    return b.wrap(x) if _keeps_shape(node, x) else None


@_rewrites("Pad")
def _no_padding(b: Builder, node: ir.Node) -> Tensor | None:
    widths = known_ints(node.inputs[1])
    return b.wrap(operands(node)[0]) if widths is not None and not any(widths) else None


@_rewrites("Concat", "Sum", "Max", "Min")
def _lone_operand(b: Builder, node: ir.Node) -> Tensor | None:
    return b.wrap(operands(node)[0]) if len(node.inputs) == 1 else None


@_rewrites("Add", "Sub", "Mul", "Div")
def _neutral_operand(b: Builder, node: ir.Node) -> Tensor | None:
    neutral, (left, right) = int(node.op_type in ("Mul", "Div")), operands(node)
    orders = [(left, right), (right, left)] if node.op_type in ("Add", "Mul") else [(left, right)]
    for x, other in orders:
        if scalar_constant(other) == neutral and _keeps_shape(node, x):
            return b.wrap(x)
    return None


@_rewrites("Neg")
def _double_negation(b: Builder, node: ir.Node) -> Tensor | None:
    inner = _source(node.inputs[0], "Neg")
    return None if inner is None else b.wrap(operands(inner)[0])


@_rewrites(*_VIEWS)
def _view_of_view(b: Builder, node: ir.Node) -> Tensor | None:
    inner = _source(node.inputs[0], *_VIEWS)
    if inner is None:
        return None
    x = operands(inner)[0]
    if _keeps_shape(node, x):
        return b.wrap(x)
    target = _constant_target(dims_of(x), dims_of(node.outputs[0]))
    if target is not None:
        return _reshaped(b, x, target, node)
    wanted = contents(operand(node, 1))
    copies_sizes = not attribute(node, "allowzero") and (not wanted or {0, None} & set(wanted))
    return None if node.op_type != "Reshape" or copies_sizes else _like(b, node, x, node.inputs[1])


@_rewrites("Reshape")
def _computed_target(b: Builder, node: ir.Node) -> Tensor | None:
    x, shape = operands(node)
    target = _constant_target(dims_of(x), dims_of(node.outputs[0]))
    return (
        None if target is None or known_ints(shape) is not None else _reshaped(b, x, target, node)
    )


@_rewrites("Reshape")
def _scale_after_view(b: Builder, node: ir.Node) -> Tensor | None:
    """The runtime folds a constant factor into a MatMul, but only from right beside it."""
    x, readers = operands(node)[0], node.outputs[0].consumers()
    scaling = _source(x, "Mul", "Div")
    if scaling is None or not _has_one_reader(x) or any(op_name(n) != "MatMul" for n in readers):
        return None
    unscaled, factor = operands(scaling)
    if not readers or scalar_constant(factor) is None or not _keeps_shape(scaling, unscaled):
        return None
    if marks.role(scaling) != marks.role(node) or marks.KEEP_FP32 in scaling.meta:
        return None
    view = _like(b, node, unscaled, node.inputs[1])
    return b.op(scaling.op_type, view, scalar_constant(factor))


def _constant_target(source: Dims | None, wanted: Dims | None) -> list[int] | None:
    """A target in which 0 copies sizes or -1 infers one. With both, empty tensors would fail."""
    if wanted is None or 0 in wanted:
        return None
    free = [axis for axis, dim in enumerate(wanted) if not isinstance(dim, int)]
    copied = source is not None and all(_same(source[a : a + 1], wanted[a : a + 1]) for a in free)
    if not copied and len(free) > 1:
        return None
    return [dim if isinstance(dim, int) else 0 if copied else -1 for dim in wanted]


def _reshaped(b: Builder, x: ir.Value, target: list[int], node: ir.Node) -> Tensor:
    result = b.Reshape(x, target)
    result.value.shape = node.outputs[0].shape
    return result


def _like(b: Builder, node: ir.Node, *inputs: ir.Value | Tensor | None) -> Tensor:
    """The node again, on other operands."""
    result = b.op(node.op_type, *inputs, **node.attributes)
    result.value.shape = node.outputs[0].shape or result.value.shape
    return result


def _order(transpose: ir.Node | None) -> list[int] | None:
    if transpose is None:
        return None
    order, dims = attribute(transpose, "perm"), dims_of(transpose.inputs[0])
    return list(order) if order is not None else (dims and list(range(len(dims)))[::-1]) or None


@_rewrites("Transpose")
def _transposes(b: Builder, node: ir.Node) -> Tensor | None:
    x, order = operands(node)[0], _order(node)
    if order is None:
        return None
    if order == sorted(order):
        return b.wrap(x)
    inner = _source(x, "Transpose")
    if inner is not None and (first := _order(inner)) is not None:
        return b.Transpose(inner.inputs[0], perm=[first[axis] for axis in order])
    dims = dims_of(x)
    if dims is not None and (moved := [a for a in order if dims[a] != 1]) == sorted(moved):
        target = _constant_target(dims, tuple(dims[axis] for axis in order))
        return None if target is None else _reshaped(b, x, target, node)  # only sizes of 1 move
    return None


@_rewrites("Transpose")
def _transposed_product(b: Builder, node: ir.Node) -> Tensor | None:
    x = operands(node)[0]
    gemm = _source(x, "Gemm")
    if gemm is None or operand(gemm, 2) is not None or not _has_one_reader(x):
        return None
    if gemm.graph is not node.graph or marks.role(gemm) != marks.role(node):
        return None
    flips = {"transA": 1 - attribute(gemm, "transB", 0), "transB": 1 - attribute(gemm, "transA", 0)}
    result = b.Gemm(gemm.inputs[1], gemm.inputs[0], alpha=attribute(gemm, "alpha"), **flips)
    product = result.value.producer()
    assert product is not None
    product.meta.update({**gemm.meta, marks.ORIGINS: marks.lineage(gemm)})
    return result


@_rewrites("Gemm", "MatMul")
def _transposed_factor(b: Builder, node: ir.Node) -> Tensor | None:
    factors = operands(node)
    if factors[0].dtype not in FLOATS or any(len(dims_of(x) or ()) != 2 for x in factors[:2]):
        return None
    attributes = {key: item.value for key, item in node.attributes.items()}
    for index, key in enumerate(("transA", "transB")):
        inner = _source(factors[index], "Transpose")
        if inner is not None and _order(inner) == [1, 0]:
            factors[index], attributes[key] = operands(inner)[0], 1 - attributes.get(key, 0)
            return b.Gemm(*factors, **attributes)
    return None


@_rewrites("ReduceSum")
def _bias_gradient(b: Builder, node: ir.Node) -> Tensor | None:
    """The column sums of a matrix that a Gemm reads: two launches on CUDA, but one as a Gemm."""
    x, dims, axes = operands(node)[0], dims_of(node.inputs[0]), known_ints(operand(node, 1))
    if marks.role(node) != marks.Role.BACKWARD or not dims or len(dims) < 3:
        return None
    follows_product = any(
        op_name(origin) == "Add" and any(produced_by(value, "MatMul") for value in origin.inputs)
        for origin in marks.lineage(node)[1:2]
    )
    if not follows_product or axes != list(range(len(dims) - 1)) or attribute(node, "keepdims", 1):
        return None
    rows = b.Flatten(x, axis=-1)
    ones = b.Expand(b.constant(1, rows.dtype), b.vector(1, b.size(rows, 0)))
    return b.Reshape(b.Gemm(ones, rows), [-1])


@_rewrites("Add")
def _scatter_into_sum(b: Builder, node: ir.Node) -> Tensor | None:
    """A tied embedding's rows can be added straight to its other gradient, with no blank table."""
    for scattered, other in (operands(node), operands(node)[::-1]):
        scatter = _source(scattered, "ScatterElements")
        if scatter is None or attribute(scatter, "reduction") != "add":
            continue
        blank = _source(scatter.inputs[0], "ConstantOfShape")
        fill = None if blank is None else attribute(blank, "value")
        is_blank = fill is not None and not fill.numpy().any() and _has_one_reader(scattered)
        if is_blank and _keeps_shape(node, other) and _keeps_shape(node, scattered):
            b.notes.update({**scatter.meta, marks.ORIGINS: marks.lineage(scatter)})
            return _like(b, scatter, other, *scatter.inputs[1:])
    return None


@_rewrites("Add", "Sub", "Mul", "Div", "Neg")
def _late_expand(b: Builder, node: ir.Node) -> Tensor | None:
    """Arithmetic broadcasts by itself, and is cheaper before an Expand than after it."""
    inputs, full = operands(node), dims_of(node.outputs[0])
    for index, value in enumerate(inputs):
        expand = _source(value, "Expand")
        if expand is None:
            continue
        others = [*inputs[:index], *inputs[index + 1 :]]
        narrow = [*inputs[:index], operands(expand)[0], *inputs[index + 1 :]]
        shapes = [dims for dims in map(dims_of, narrow) if dims is not None]
        if len(shapes) == len(narrow) and _same(broadcast(shapes), full):
            return _like(b, node, *narrow)
        if marks.role(node) == marks.Role.BACKWARD and all(dims_of(x) == () for x in others):
            small = b.op(node.op_type, *narrow)
            return _like(b, expand, small, expand.inputs[1])
    return None
