"""The heads of a packed query, key and value, moved by one Transpose in each direction.

The keys also have their last axes swapped. That is left to the products, which do it for nothing.
"""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import prune
from ampc.graph.query import op_name, operands, produced_by
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.tensors import scalar_constant
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.match import Match
from ampc.rewrite.rule import HEADS, of_stage, rewrite
from ampc.rewrite.simplify.shapes import keeps_shape, same
from ampc.rewrite.simplify.views import is_literal, order_of, swapping

_HEADS_FIRST, _AND_SWAPPED, _SWAPPED_BACK = [0, 2, 1, 3], [0, 2, 3, 1], [0, 3, 1, 2]


def move_heads_together(model: ir.Model, journal: Journal | None = None) -> int:
    """For a simplified step, which is to be simplified again. Returns the number of rewrites."""
    driver = Driver(model, of_stage(HEADS), journal)
    count = driver.sweep(lambda node: marks.role(node) is not marks.Role.LOSS)  # which a step names
    prune(model.graph)
    return count


def _only_reader(value: ir.Value, op: str) -> ir.Node | None:
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or op_name(reader := readers[0]) != op:
        return None
    return reader if reader.graph is value.graph else None


def head_size(rows: ir.Value, heads: ir.Value) -> int | None:
    """If ``heads`` is a batch of sequences, ``rows``, with its last axis cut in known sizes."""
    whole, cut = dims_of(rows) or (), dims_of(heads) or ()
    if len(whole) != 3 or len(cut) != 4 or not same(whole[:2], cut[:2]):
        return None
    count, size = cut[2:]
    return size if isinstance(count, int) and isinstance(size, int) and count * size else None


def _count(heads: ir.Value) -> int:
    count = (dims_of(heads) or ())[2]
    assert isinstance(count, int)
    return count


def _view(x: Tensor, shape: Tensor, dims: Dims | None = None) -> Tensor:
    result = x.builder.Reshape(x, shape, allowzero=1)
    if dims is not None:
        result.value.shape = ir.Shape(dims)
    return result


def _check_split(m: Match) -> str | None:
    if m.attribute("axis", 0) not in (-1, 2) or len(m.root.outputs) < 2:
        return "it does not cut the last axis"
    views = [view for part in m.root.outputs if (view := _only_reader(part, "Reshape"))]
    moves = [move for view in views if (move := _only_reader(view.outputs[0], "Transpose"))]
    sizes = {head_size(operands(view)[0], view.outputs[0]) for view in views}
    if len(moves) != len(m.root.outputs) or len(sizes) != 1 or None in sizes:
        return "its parts are not all cut into heads of one size"
    for move in moves:
        is_keys = order_of(move) == _AND_SWAPPED and _ends_in_products(move.outputs[0])
        if not (is_keys or order_of(move) == _HEADS_FIRST):
            return "its parts are not all moved alike"
        if marks.role(move) is not marks.role(m.root):
            return "its parts go into another part of the step"
    return m.extend([*views, *moves], [move.outputs[0] for move in moves])


@rewrite("split-after-heads", HEADS, lambda op, x: op.Split(x, ...), check=_check_split, opset=15)
def split_after_heads(m: Match) -> list[Tensor]:
    m.anchor = m.root
    moves = [move for value in m.outputs if (move := value.producer())]
    cuts = [operands(move)[0] for move in moves]
    batch, length, _, size = dims_of(cuts[0]) or ()
    assert isinstance(size, int)
    b, counts = m.b, [_count(cut) for cut in cuts]
    rows, steps = b.size(m.x, 0), b.size(m.x, 1)
    heads = _view(m.x, b.vector(rows, steps, sum(counts), size), (batch, length, sum(counts), size))
    # Without a view here, the runtime moves the Transpose back behind the Split.
    flat = _view(b.Transpose(heads, perm=_HEADS_FIRST), b.vector(rows, sum(counts), steps * size))
    parts = b.multi("Split", len(counts), flat, counts, axis=1)
    results = []
    for move, part, count in zip(moves, parts, counts, strict=True):
        moved = _view(part, b.vector(rows, count, steps, size), (batch, count, length, size))
        results.append(moved if order_of(move) == _HEADS_FIRST else _with_a_swap(moved))
    return results


def _moves_into(concat: ir.Node) -> list[tuple[ir.Node, ir.Node]]:
    """The Transpose and the Reshape of each operand that has them to itself."""
    found = []
    for part in operands(concat):
        view = produced_by(part, "Reshape")
        move = view and produced_by(view.inputs[0], "Transpose")
        if (
            view
            and move
            and _only_reader(part, "Concat")
            and _only_reader(move.outputs[0], "Reshape")
        ):
            found.append((move, view))
    return found


def _check_concat(m: Match) -> str | None:
    if m.attribute("axis") not in (-1, 2) or len(set(m.root.inputs)) < max(len(m.root.inputs), 2):
        return "it does not join several tensors along the last axis"
    found = _moves_into(m.root)
    sizes = {head_size(view.outputs[0], move.outputs[0]) for move, view in found}
    if len(found) != len(m.root.inputs) or len(sizes) != 1 or None in sizes:
        return "its parts are not all made of heads of one size"
    for move, _ in found:
        is_keys = order_of(move) == _SWAPPED_BACK and _is_own_product(operands(move)[0])
        if not (is_keys or order_of(move) == _HEADS_FIRST):
            return "its parts are not all moved alike"
        if marks.role(move) is not marks.role(m.root):
            return "its parts come from another part of the step"
    return m.extend([node for pair in found for node in pair], m.outputs)


@rewrite("concat-before-heads", HEADS, lambda op: op.Concat(...), check=_check_concat, opset=15)
def concat_before_heads(m: Match) -> Tensor:
    b, parts = m.b, []
    for move, _ in _moves_into(m.root):
        part = operands(move)[0]
        parts.append(b.wrap(part) if order_of(move) == _HEADS_FIRST else _swapped(b, part))
    heads = b.Transpose(b.Concat(*parts, axis=1), perm=_HEADS_FIRST)
    width = b.size(heads, 2) * b.size(heads, 3)
    return _view(heads, b.vector(b.shape(heads, 0, 2), width))


@rewrite("swap-of-swap", HEADS, lambda op, x: op.Transpose(x), opset=15)
def swap_of_swap(m: Match) -> Tensor | None:
    """The backward pass swaps the keys back, behind a view and perhaps a factor."""
    source = _passed(m["x"])[-1].producer()
    if not _is_swap(m.root) or source is None or not _is_swap(source):
        return None
    return _swapped(m.b, m["x"])


def _is_swap(node: ir.Node) -> bool:
    order = order_of(node) if op_name(node) == "Transpose" else None
    return order is not None and len(order) > 1 and order == swapping(len(order))


def _keeps_matrices(node: ir.Node) -> bool:
    """Whether it only scales the matrices of its first operand, or views their batch anew."""
    if op_name(node) in ("Mul", "Div"):
        return scalar_constant(node.inputs[1]) is not None and keeps_shape(node, node.inputs[0])
    if op_name(node) != "Reshape":
        return False
    before, after = dims_of(node.inputs[0]) or (), dims_of(node.outputs[0]) or ()
    return len(after) > 1 and same(before[-2:], after[-2:]) and is_literal(node)


def _passed(value: ir.Value) -> list[ir.Value]:
    """The value, and those before it that hold the same matrices."""
    found = [value]
    while (node := found[-1].producer()) and _keeps_matrices(node):
        found.append(operands(node)[0])
    return found


def _ends_in_products(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        op_name(node) == "MatMul"
        or ((_keeps_matrices(node) or _is_swap(node)) and _ends_in_products(node.outputs[0]))
        for node in value.consumers()
    )


def _is_own_product(value: ir.Value) -> bool:
    """Whether it is a product of matrices that nothing else reads."""
    chain = _passed(value)
    product = produced_by(chain[-1], "MatMul")
    if product is None or any(len(dims_of(x) or ()) < 2 for x in operands(product)):
        return False
    return all(len(each.uses()) == 1 and not each.is_graph_output() for each in chain)


def _with_a_swap(x: Tensor) -> Tensor:
    return x.builder.Transpose(x, perm=swapping(x.rank))


def _swapped(b: Builder, value: ir.Value) -> Tensor:
    """``value`` with its last axes swapped, right at the swap or the product that it comes from."""
    node, dims = value.producer(), dims_of(value)
    assert node is not None and dims is not None
    inputs, order = operands(node), swapping(len(dims))
    if _is_swap(node):
        return b.wrap(inputs[0])
    own = b.noting(Builder.replacing(b.model, node).notes)
    if op_name(node) == "MatMul":
        result = _with_a_swap(own.wrap(value))  # for swapped-product to take in
    else:
        other = own.Gather(inputs[1], order) if op_name(node) == "Reshape" else inputs[1]
        result = own.op(node.op_type, _swapped(b, inputs[0]), other, **node.attributes)
    result.value.shape = ir.Shape([dims[axis] for axis in order])
    return b.wrap(result)
