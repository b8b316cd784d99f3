"""Attention as one inner op, found from its Softmax by what the nodes around it compute."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph.opset import opset_of
from ampc.graph.query import (
    attribute,
    describe,
    element_type,
    name_of,
    op_name,
    operand,
    operands,
    produced_by,
    results,
)
from ampc.graph.shapes.dims import Dim, Dims, dims_of, product
from ampc.graph.shapes.size import common_factor, multiply, quotient
from ampc.graph.tensors import BOOL, FLOAT
from ampc.rewrite.attention.bands import uniform
from ampc.rewrite.attention.layouts import Layout, View, is_view
from ampc.rewrite.attention.scores import Masking, Scores, find_scores
from ampc.rewrite.attention.sizes import Sizes, is_shape_reader
from ampc.rewrite.pattern import changes_nothing

ROWS = "bshgd"
"""The order in which projections give their results, and fused kernels take them."""


@dataclass(frozen=True)
class Operand:
    layout: Layout
    views: list[View]
    """The operand of the product first, and then what it was rearranged from."""

    @property
    def depth(self) -> Dim:
        return self.layout.nominal["d"]

    @property
    def length(self) -> Dim:
        return self.layout.nominal["s"]


@dataclass(frozen=True)
class Attention:
    """``softmax(scale * query @ key.T, capped and then masked) @ value``."""

    query: Operand
    key: Operand
    value: Operand
    heads: int
    """Of the query."""
    group: int
    """How many of them share a head of the key and the value."""
    scores: Scores
    zeroes_empty_rows: bool
    """Whether a row that is all minus infinity gives zeros, and not NaN."""
    result: View
    """The last of the tensors that only rearrange the second product."""
    layout: Layout
    """Of the result."""
    nodes: list[ir.Node] = field(default_factory=list)
    """From the first product to the result."""
    is_causal: bool = False
    """For an op that says so. Masks that are causal are among the scores' steps."""


class _Axes(NamedTuple):
    """A product's operands and result, with a letter for each axis. Rows and columns come last."""

    left: str
    right: str
    result: str


def find_attention(model: ir.Model, node: ir.Node, sizes: Sizes) -> Attention | str:
    """The attention around a Softmax, or that of an Attention node; or else why there is none."""
    if element_type(node.outputs[0]) != FLOAT:
        return "it is not in fp32"
    if node.op_type == "Attention":
        return _of_op(node, sizes)
    dims = sizes.of(node.inputs[0])
    axis = attribute(node, "axis", -1 if opset_of(model) >= 13 else 1)
    if dims and axis not in (-1, len(dims) - 1):
        return "it is not over the last axis"
    scores = find_scores(operands(node)[0], sizes)
    if isinstance(scores, str):
        return scores
    weighing = _weighing(node, scores, sizes)
    if isinstance(weighing, str):
        return weighing
    after, is_guarded = weighing
    first, second = scores.product, after[-1]
    if any(not sizes.of(value) for n in (first, second) for value in (*n.inputs, *n.outputs)):
        return "the shapes of its products' operands are not known"
    weights = next(v for v in operands(second) if v.producer() in (node, *after))
    found = [
        attention
        for roles in _roles(first, second, weights, sizes)
        if (attention := _assembled(roles, second.outputs[0], scores, is_guarded, sizes))
    ]
    if not found:
        return "its products' axes are not a batch, a fixed number of heads, positions and features"
    best = max(found, key=_reach)
    inside = [*scores.nodes, node, *after]
    return _sealed(replace(best, nodes=[*inside, *best.result.passed]), sizes)


def _sealed(attention: Attention, sizes: Sizes) -> Attention | str:
    return outside_use(attention.nodes, attention.result.value, sizes) or attention


def outside_use(members: list[ir.Node], result: ir.Value, sizes: Sizes) -> str | None:
    """Why one node cannot stand for these, if more than the result is seen from outside."""
    inside = set(members)
    for node in members:
        if node.graph is not result.graph:
            return f"the {describe(node)} is in another graph"
        for value in (value for value in node.outputs if value is not result):
            if value.is_graph_output():
                return f"{name_of(value)!r} is an output of the graph"
            readers = _readers(value) if sizes.can_release(value) else value.consumers()
            if reader := next((node for node in readers if node not in inside), None):
                return f"{name_of(value)!r} is also read by the {describe(reader)}"
    return None


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not is_shape_reader(node)]


def _weighing(softmax: ir.Node, scores: Scores, sizes: Sizes) -> tuple[list[ir.Node], bool] | str:
    """The nodes up to the product that the probabilities weigh, and whether one zeroes NaN."""
    value, is_guarded, passed = softmax.outputs[0], False, list[ir.Node]()
    plane = sizes.of(value)[-2:]
    while readers := _readers(value):
        if products := [n for n in readers if op_name(n) in ("MatMul", "Einsum")]:
            if len(products[0].inputs) != 2 or products[0].inputs[0] is products[0].inputs[1]:
                break
            return [*passed, products[0]], is_guarded
        node = next((n for n in readers if op_name(n) != "IsNaN"), readers[0])
        if test := _nan_test(node, value):
            passed, is_guarded = [*passed, test], True
        elif _repeats_mask(node, value, scores):
            is_guarded = True
        elif not is_view(node) or sizes.of(node.outputs[0])[-2:] != plane:
            return f"its result goes to the {describe(node)}, and not straight into a product"
        value = node.outputs[0]
        passed.append(node)
    return "its result does not weigh values in a product"


def _nan_test(node: ir.Node, value: ir.Value) -> ir.Node | None:
    if op_name(node) != "Where" or node.inputs[2] is not value or uniform(node.inputs[1]) != 0:
        return None
    test = produced_by(node.inputs[0], "IsNaN")
    return test if test is not None and test.inputs[0] is value else None


def _repeats_mask(node: ir.Node, value: ir.Value, scores: Scores) -> bool:
    """Zeroing what the only mask filled with minus infinity changes just the empty rows."""
    if op_name(node) != "Where" or value not in node.inputs[1:] or len(scores.steps) != 1:
        return False
    keeps, (step,) = node.inputs[1] is value, scores.steps
    is_same = _source(operands(node)[0]) is _source(step.value) and keeps == step.keeps
    return is_same and step.fill == -math.inf and uniform(node.inputs[1 + keeps]) == 0


def _source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and changes_nothing(node):
        value = operands(node)[0]
    return value


class _Role(NamedTuple):
    """A tensor, the order of its logical axes, and their sizes."""

    value: ir.Value
    order: str
    axes: dict[str, Dim]


def _roles(
    first: ir.Node, second: ir.Node, weights: ir.Value, sizes: Sizes
) -> Iterator[list[_Role]]:
    """Each way to read the query, the key, the value and the result."""
    one, other = _axes(first), _axes(second)
    if one is None or other is None:
        return
    query, key = operands(first)
    if one.result[-2] in one.right:
        query, key, one = key, query, _Axes(one.right, one.left, one.result)
    if weights is second.inputs[1]:
        other = _Axes(other.right, other.left, other.result)
    value = next(v for v in operands(second) if v is not weights)
    if sizes.of(weights) != sizes.of(first.outputs[0]) and len(other.left) > 4:
        return
    orders = [
        _order(one.left, one.result, absent=-1),
        _order(one.right, one.result, absent=-2),
        _order(other.right, other.left, absent=-2),
        _order(other.result, other.left, absent=-1),
    ]
    tensors = (query, key, value, second.outputs[0])
    if None in orders or set(one.left) - set(one.result) != set(one.right) - set(one.result):
        return
    for heads in _head_counts(first.outputs[0], (query, key, value), sizes):
        for group in _group_sizes(key, heads, sizes):
            found = [
                _role(tensor, order or "", heads, group, sizes)
                for tensor, order in zip(tensors, orders, strict=True)
            ]
            if all(found):
                yield [role for role in found if role]


def _axes(node: ir.Node) -> _Axes | None:
    ranks = [len(dims_of(value) or ()) for value in (*node.inputs, *node.outputs)]
    if node.op_type == "MatMul":
        lead = "ABCDEFGH"[: ranks[0] - 2]
        is_batched = len(set(ranks)) == 1 and 2 < ranks[0] == len(lead) + 2
        return _Axes(lead + "ik", lead + "kj", lead + "ij") if is_batched else None
    given, _, result = attribute(node, "equation", "").replace(" ", "").partition("->")
    terms = [*given.split(","), result]
    if len(terms) != 3 or len(ranks) != 3:
        return None
    terms = [t.replace("...", "0123"[: n - len(t) + 3]) for t, n in zip(terms, ranks, strict=True)]
    is_plain = [len(set(term)) for term in terms] == ranks and max(ranks) <= 4
    return _Axes(*terms) if is_plain and len(set(ranks)) == 1 and ranks[0] > 2 else None


def _order(own: str, scores: str, absent: int) -> str | None:
    """A tensor's axes as s, d and the place of each leading axis of the scores."""
    names = {letter: str(axis) for axis, letter in enumerate(scores[:-2])}
    names[scores[-3 - absent]] = "s"
    order = "".join(names.get(letter, "d") for letter in own)
    is_whole = sorted(order) == sorted([*names.values(), "d"]) and scores[absent] not in own
    return order if is_whole else None


def _head_counts(scores: ir.Value, inputs: tuple[ir.Value, ...], sizes: Sizes) -> list[int]:
    """Where the batch and the heads share an axis, any division is right, and one is free."""
    lead = sizes.of(scores)[:-2]
    if len(lead) > 1:
        counts = [lead[-1], product(lead[-2:])][: len(lead) - 1]
        return [count for count in counts if isinstance(count, int)]
    most = common_factor(lead[0] or 1)
    seen = (dim for value in inputs for dim in _sizes_behind(value, sizes))
    return sorted({1, most, *(dim for dim in seen if most % dim == 0)})


def _group_sizes(key: ir.Value, heads: int, sizes: Sizes) -> list[int]:
    return sorted({1, heads, *(dim for dim in _sizes_behind(key, sizes) if heads % dim == 0)})


def _sizes_behind(value: ir.Value, sizes: Sizes) -> Iterator[int]:
    for _ in range(12):
        yield from (dim for dim in sizes.of(value) if isinstance(dim, int) and dim > 0)
        node = value.producer()
        if node is None or not node.inputs or op_name(node) in ("MatMul", "Gemm"):
            return
        value = max(operands(node)[:2], key=lambda source: len(sizes.of(source)))


def _role(value: ir.Value, order: str, heads: int, group: int, sizes: Sizes) -> _Role | None:
    dims = dict(zip(order, dims_of(value) or (), strict=True))
    lead = [dims[name] for name in sorted(order) if name.isdigit()]
    nominal: Dims = tuple(map(sizes.nominal, lead))
    axes: dict[str, Dim] = {"s": dims["s"], "d": sizes.nominal(dims["d"])}
    axes |= {"h": heads // group, "g": group}
    names = ["b", *[""] * (len(lead) - 2), "hg"]
    if len(lead) == 1:
        names, axes["b"] = ["bhg"], quotient(lead[0], heads) or quotient(nominal[0], heads)
    elif nominal[-1] == heads:
        axes["b"] = product(lead[:-1])
    elif len(lead) == 2 and nominal[-1] == 1 and group == heads:
        axes |= {"b": lead[0], "g": 1}
    elif len(lead) == 3 and nominal[1] == axes["h"] and nominal[2] in (1, group):
        axes |= {"b": lead[0], "g": nominal[2]}
    if axes.get("b") is None or not isinstance(axes["d"], int):
        return None
    return _Role(value, "".join(names[int(n)] if n.isdigit() else n for n in order), axes)


def _assembled(
    roles: list[_Role], product: ir.Value, scores: Scores, is_guarded: bool, sizes: Sizes
) -> Attention | None:
    layouts = [Layout(sizes, role.axes) for role in roles]
    starts = [layout.view(r.value, r.order) for layout, r in zip(layouts, roles, strict=True)]
    query, key, value = (
        Operand(layout, layout.sources(start))
        for layout, start in zip(layouts[:3], starts, strict=False)
    )
    value = replace(value, views=[view for view in value.views if view.factor == 1])
    layout, group = layouts[3], roles[0].axes["g"]
    if group != layout.axes["g"] or not isinstance(group, int):
        return None
    if group > 1 and not all(part.layout.best(part.views, "bshd") for part in (key, value)):
        return None
    batches = {own.nominal["b"] for own in layouts}
    if len(batches) > 1 and len(sizes.of(product)) != 4:
        return None
    heads = multiply(layout.axes["h"], group)
    assert isinstance(heads, int)
    result = _last_view(layout, starts[3])
    return Attention(query, key, value, heads, group, scores, is_guarded, result, layout)


def _last_view(layout: Layout, view: View) -> View:
    while len(readers := _readers(view.value)) == 1 and not view.value.is_graph_output():
        (node,), sizes = readers, layout.sizes
        later = layout.after(node, view) if node.graph is view.value.graph else None
        if later is None or len(results(node)) > 1 or not sizes.can_release(view.value):
            break
        own = {layout.axes["b"], layout.axes["s"]}
        if sum(not (sizes.can_compute(d) or d in own) for d in dims_of(later.value) or ()) > 1:
            break
        view = later
    return view


def _reach(attention: Attention) -> tuple[int, int, int]:
    """The best reading repeats the fewest keys, and then needs the fewest transposes."""
    parts = (attention.query, attention.key, attention.value)
    free = sum(any(p.layout.is_ordered(v, ROWS) for v in p.views) for p in parts)
    free += attention.layout.is_ordered(attention.result, ROWS)
    return attention.group, free, sum(len(part.views) for part in parts)


def _of_op(node: ir.Node, sizes: Sizes) -> Attention | str:
    """An exporter's own Attention op, which comes with transposes and repeated keys around it."""
    tensors, mask = [*operands(node)[:3], node.outputs[0]], operand(node, 3)
    query, key = sizes.of(tensors[0]), sizes.of(tensors[1])
    is_causal = bool(attribute(node, "is_causal"))
    known = {"scale", "softcap", "is_causal", "softmax_precision", "qk_matmul_output_mode"}
    is_plain = (
        all(len(sizes.of(value)) == 4 for value in tensors)
        and len(operands(node)) == 3 + (mask is not None)
        and len(results(node)) == 1
        and node.attributes.keys() <= known | {"q_num_heads", "kv_num_heads"}
        and (mask is None or (not is_causal and sizes.of(mask)[-1:] == key[2:3]))
        and (not is_causal or (dims_of(tensors[0]) or ())[2] == (dims_of(tensors[1]) or ())[2])
    )
    counts = [dim for dim in (*query[1::2], *key[1:2]) if isinstance(dim, int)]
    if not is_plain or len(counts) != 3:
        return "it is fused as it is"
    heads, depth, shared = counts
    dims = (*(dims_of(tensors[3]) or ())[:3], (dims_of(tensors[1]) or ())[2])
    steps = []
    if mask is not None:
        is_flags = element_type(mask) == BOOL
        steps = [Masking(mask, dims, fill=-math.inf) if is_flags else Masking(mask, dims)]
    scale = attribute(node, "scale", depth**-0.5)
    scores = Scores(node, scale, attribute(node, "softcap", 0.0), steps, [], [])
    found = []
    for group in _group_sizes(tensors[1], heads, sizes) if shared == heads else [heads // shared]:
        roles = []
        for value in tensors:
            batch, own, length, width = dims_of(value) or ()
            repeats = group if sizes.nominal(own) == heads else 1
            axes = {"b": batch, "h": heads // group, "g": repeats, "s": length, "d": width}
            roles.append(_Role(value, "bhgsd", axes))
        if attention := _assembled(roles, tensors[3], scores, True, sizes):
            found.append(attention)
    if not found:
        return "it is fused as it is"
    best = max(found, key=_reach)
    return _sealed(replace(best, nodes=[node, *best.result.passed], is_causal=is_causal), sizes)
