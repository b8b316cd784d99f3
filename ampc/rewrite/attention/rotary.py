"""Rotary position embeddings: pairs of a head's features, turned by angles from two tables."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import element_type, op_name, operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.rewrite.attention.features import Expansion, Feature, Formula, identity
from ampc.rewrite.attention.find import outside_use
from ampc.rewrite.attention.layouts import Layout, View, is_view
from ampc.rewrite.attention.masks import spelling
from ampc.rewrite.attention.sizes import Sizes, is_shape_reader, sizes_in
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import ATTENTION, rewrite

_LONGEST_CHAIN = 6


class _Table(NamedTuple):
    value: ir.Value
    columns: range


@dataclass(frozen=True)
class _Rotation:
    x: ir.Value
    cos: _Table
    sin: _Table
    is_interleaved: bool
    result: ir.Value
    nodes: list[ir.Node]


def _pattern(op: Ops) -> Pattern:
    def adds_products(value: ir.Value) -> bool:
        node = value.producer()
        is_by_head = len(dims_of(value) or ()) > 3 and element_type(value) == FLOAT
        return node is not None and is_by_head and all(produced_by(v, "Mul") for v in node.inputs)

    return op.one_of("Add", "Sub")(...).where(adds_products)


def _results(value: ir.Value) -> Iterator[ir.Value]:
    """A sum, and what it is stacked and joined into."""
    for _ in range(_LONGEST_CHAIN):
        yield value
        readers = [node for node in value.consumers() if not is_shape_reader(node)]
        if len(readers) != 1 or not (is_view(readers[0]) or op_name(readers[0]) == "Concat"):
            return
        value = readers[0].outputs[0]


def _rotation(m: Match, result: ir.Value) -> _Rotation | None:
    sizes = sizes_in(m.scope)
    if len(sizes.of(result)) != 4:
        return None
    expansion = Expansion(result, sizes)
    formulas = expansion.formulas
    half = sum(formula.lone is None for formula in formulas) // 2
    if not half or m.root not in expansion.arithmetic:
        return None
    for x, own in expansion.moved.items():
        features = [feature for formula in own if (feature := formula.lone)]
        if len(features) != len(formulas) or own[2 * half :] != formulas[2 * half :]:
            continue
        for is_interleaved in (False, True) if len(sizes.of(x)) == 4 else ():
            pairs = [(2 * i, 2 * i + 1) if is_interleaved else (i, i + half) for i in range(half)]
            angles = [_angle(m, formulas, features, *pair) for pair in pairs]
            cos, sin = (_table([angle and angle[side] for angle in angles]) for side in (0, 1))
            if cos and sin:
                nodes = list(dict.fromkeys(expansion.arithmetic))
                return _Rotation(x, cos, sin, is_interleaved, result, nodes)
    return None


def _angle(
    m: Match, formulas: list[Formula], x: list[Feature], first: int, second: int
) -> tuple[Feature, Feature] | None:
    """The cosine and the sine, if the two results are those two features turned."""
    wanted = [(first, 1, first), (first, -1, second), (second, 1, second), (second, 1, first)]
    found = [_factor(formulas[place], sign, x[source]) for place, sign, source in wanted]
    factors = [factor for factor in found if factor]
    if len(factors) < 4:
        return None
    names = [identity(factor, sizes_in(m.scope), m.scope.memo) for factor in factors]
    return (factors[0], factors[1]) if names[:2] == names[2:] else None


def _factor(formula: Formula, sign: int, feature: Feature) -> Feature | None:
    for own, factors in formula.terms if len(formula.terms) == 2 else ():
        if own == sign and len(factors) == 2 and feature in factors:
            other = factors[1 - factors.index(feature)]
            return other if other.is_last else None
    return None


def _table(entries: list[Feature | None]) -> _Table | None:
    features = [entry for entry in entries if entry]
    if len(features) < len(entries) or len({feature.value for feature in features}) > 1:
        return None
    places = [feature.place for feature in features]
    step = max(int(np.diff(places).max(initial=1)), 1)
    columns = range(places[0], places[-1] + 1, step)
    return _Table(features[0].value, columns) if list(columns) == places else None


def _lead(table: _Table, sizes: Sizes) -> tuple[object, ...]:
    return (1, 1, 1, *sizes.of(table.value))[-4:-1]


def _source(rotation: _Rotation, sizes: Sizes) -> tuple[Layout, View, str] | None:
    """The heads are on the axis along which the tables do not change."""
    found = []
    for order in ("bhsd", "bshd"):
        axis = order.index("h")
        layout = Layout(sizes, dict(zip(order, dims_of(rotation.x) or (), strict=True)))
        is_shared = all(_lead(t, sizes)[axis] == 1 for t in (rotation.cos, rotation.sin))
        if is_shared and isinstance(layout.nominal["h"], int):
            views = [v for v in layout.sources(layout.view(rotation.x, order)) if v.factor == 1]
            found += [(layout, view, order) for view in [layout.best(views, "bshd")] if view]
    return max(found, key=lambda item: len(item[1].passed), default=None)


def _check(m: Match) -> str | None:
    results, sizes = list(_results(m.root.outputs[0]))[::-1], sizes_in(m.scope)
    rotation = next(filter(None, (_rotation(m, result) for result in results)), None)
    if rotation is None:
        return "it is not proved to turn pairs of features, both by one angle"
    if (source := _source(rotation, sizes)) is None:
        return "its angles differ from head to head"
    if any(len(sizes.of(table.value)) > 4 for table in (rotation.cos, rotation.sin)):
        return "its tables have too many axes"
    is_stretched = sizes.of(rotation.x) != sizes.of(rotation.result)
    if is_stretched and not sizes.can_compute(*(dims_of(rotation.result) or ())):
        return "its tables may have more rows than what they turn"
    m.scope.memo[m] = rotation, source
    why = outside_use(rotation.nodes, rotation.result, sizes) or m.range_objection(rotation.x)
    return why or m.extend(rotation.nodes, [rotation.result], shared=source[1].passed)


def _replace(m: Match) -> Tensor:
    rotation, (own, view, order) = m.scope.memo.pop(m)
    b, sizes = m.b, sizes_in(m.scope)
    layout = Layout(sizes, dict(zip(order, dims_of(rotation.result) or (), strict=True)))
    inside = [node.outputs[0] for node in m.nodes if node.outputs[0] is not rotation.result]
    sizes.release(m.scope.model, [*inside, rotation.x, *(n.inputs[0] for n in view.passed)])
    x = own.arranged(b, view, ("b", "s", "hd"), rotation.x)
    if own.nominal != layout.nominal:
        x = b.Expand(x, b.vector(*(sizes.read(b, layout.axes[name]) or 1 for name in "bs"), 1))
    width = 2 * len(rotation.cos.columns)
    tables = [_rows(m, table, x, order) for table in (rotation.cos, rotation.sin)]
    attributes = {
        "num_heads": layout.nominal["h"],
        "interleaved": int(rotation.is_interleaved) or None,
        "rotary_embedding_dim": None if width == layout.nominal["d"] else width,
    }
    if m.rewrite.is_standard:
        turned = b.RotaryEmbedding(x, *tables, **attributes)
    else:
        places = m.once(tables[0].value, lambda: _places(tables[0]))
        flat = (m.once((t.value, 2), functools.partial(b.Flatten, t, axis=2)) for t in tables)
        (turned,) = b.microsoft("RotaryEmbedding", 1, x, places, *flat, **attributes)
    turned.value.shape = ir.Shape(layout.dims(("b", "s", "hd")))
    moved = layout.transposed(turned, "bshd", order)
    return sizes.reshape(moved, dims_of(rotation.result) or (), turned.value)


def _rows(m: Match, table: _Table, x: Tensor, order: str) -> Tensor:
    """A table with a row for each of the batch's positions, built once for all layers."""
    b, sizes, (value, columns) = m.b, sizes_in(m.scope), table

    def build() -> Tensor:
        rows = b.wrap(value)
        if len(columns) != rows.shape[-1]:
            rows = b.Slice(rows, [columns.start], [columns.stop], [-1], [columns.step])
        dims = dict(zip(order, (1, 1, 1, *rows.shape)[-4:], strict=True))
        rows = sizes.reshape(rows, (dims["b"], dims["s"], dims["d"]), value)
        if (dims["b"], dims["s"]) == x.shape[:2]:
            return rows
        return b.Expand(rows, b.vector(b.shape(x, 0, 2), 1))

    key: Hashable = (spelling(value), columns, order, sizes.of(x.value)[:2])
    return m.once(key, build)


def _places(table: Tensor) -> Tensor:
    """The runtime's op looks its rows up, so each position is given its own."""
    b = table.builder
    plane = b.shape(table, 0, 2)
    return b.Reshape(b.Range(0, b.ReduceProd(plane, keepdims=0), 1), plane)


for _name, _op, _opset in (
    ("rotary-embedding", "RotaryEmbedding", 23),
    ("runtime-rotary-embedding", "com.microsoft.RotaryEmbedding", 13),
):
    rewrite(_name, ATTENTION, _pattern, check=_check, opset=_opset, builds=[_op])(_replace)


def _by_head(m: Match) -> tuple[Layout, View | None]:
    layout = Layout(sizes_in(m.scope), dict(zip("bhsd", dims_of(m["x"]) or (), strict=True)))
    views = layout.sources(layout.view(m["x"], "bhsd"))
    found = (view for view in views[::-1] if view.factor == 1 and layout.is_ordered(view, "bshd"))
    return layout, next(found, None)


def _check_layout(m: Match) -> str | None:
    dims = sizes_in(m.scope).of(m["x"])
    if element_type(m["x"]) != FLOAT or not dims or not all(type(d) is int for d in dims[1::2]):
        return "it is not in fp32, with heads of a known number and size"
    view = _by_head(m)[1]
    return None if view is not None and view.passed else "its operand was not transposed"


@rewrite(
    "rotary-by-row",
    ATTENTION,
    lambda op, x: op.RotaryEmbedding(x.shaped("B", "H", "S", "D"), ...),
    check=_check_layout,
    opset=23,
)
def rotary_by_row(m: Match) -> Tensor | None:
    """An exporter's own op moves ahead of the Transpose, which attention can then take away."""
    (layout, view), tables = _by_head(m), m.root.inputs[1:]
    if view is None:
        return None
    layout.sizes.release(m.scope.model, [m["x"], *(operands(n)[0] for n in view.passed)])
    x = layout.arranged(m.b, view, ("b", "s", "hd"), m["x"])
    attributes = {**m.root.attributes, "num_heads": layout.nominal["h"]}
    turned = m.b.RotaryEmbedding(x, *tables, **attributes)
    moved = layout.transposed(turned, "bshd", "bhsd")
    return layout.sizes.reshape(moved, layout.dims("bhsd"), turned.value)
