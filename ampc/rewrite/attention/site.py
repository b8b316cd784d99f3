"""Building the operands of a fused attention op, and putting its result in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import attribute, operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import quotient
from ampc.rewrite.attention.bias import Bias, build_bias
from ampc.rewrite.attention.facts import Facts
from ampc.rewrite.attention.find import ROWS, Operand
from ampc.rewrite.attention.masks import key_of
from ampc.rewrite.attention.projections import Projection, joined_bias, joined_weight
from ampc.rewrite.match import Match

BY_HEAD = ("b", "hg", "s", "d")


def is_fused(value: ir.Value) -> bool:
    """Whether it is the result of an attention op that a rewrite built."""
    return (node := value.producer()) is not None and marks.FUSES_ATTENTION in node.meta


class Site:
    """Builds what the fused ops have in common."""

    def __init__(self, m: Match, facts: Facts) -> None:
        self.m, self.facts, self.attention = m, facts, facts.attention
        self.b = m.b
        self.scale = self.attention.scores.scale
        self.late_bias: Tensor | None = None
        self.bias: Bias | None = None

    def inheriting(self, nodes: Sequence[ir.Node]) -> Builder:
        """A builder whose nodes take a user's choices for these."""
        origins = tuple(origin for node in nodes for origin in marks.lineage(node))
        return self.b.noting({marks.ORIGINS: origins})

    def absorb(self, nodes: Sequence[ir.Node]) -> None:
        self.b = self.inheriting([*nodes, *self.b.notes[marks.ORIGINS]])

    def arranged(self, part: Operand, groups: Sequence[str]) -> Tensor:
        view = part.layout.best(part.views, "".join(groups))
        assert view is not None
        self.scale *= view.factor
        self.absorb(view.passed)
        x = part.layout.arranged(self.b, view, groups, part.views[0].value)
        return self.broadcast(x, part, groups)

    def broadcast(self, x: Tensor, part: Operand, groups: Sequence[str]) -> Tensor:
        """A fused op stretches no operand to the batch, or the queries, of another."""
        layout, wanted = self.attention.layout, []
        for group in groups:
            is_shared = group == "b" or (group == "s" and part is self.attention.query)
            is_short = is_shared and part.layout.nominal[group] != layout.nominal[group]
            wanted.append(is_short and layout.sizes.read(self.b, layout.axes[group]))
        if not any(wanted):
            return x
        return self.b.Expand(x, self.b.vector(*(size or 1 for size in wanted)))

    def rows(self, index: int) -> Tensor:
        """The query, the key or the value, as ``[batch, positions, heads * features]``.

        A key's bias adds one number to a row of scores, and a value's comes through unchanged.
        """
        part, projection = self.facts.parts[index], self.facts.projections[index]
        groups = ("b", "s", "hd" if index else "hgd")
        keeps_bias = index == 0 or (index == 1 and bool(self.attention.scores.cap))
        if projection is None or (projection.is_whole and (keeps_bias or not projection.bias)):
            return self.arranged(part, groups)
        self.scale *= projection.view.factor
        self.absorb(projection.view.passed)
        b = self.inheriting(projection.nodes)
        x = projection.rows(b) @ self.stored(joined_weight, [projection])
        if projection.bias is not None and keeps_bias:
            x = x + self.stored(joined_bias, [projection])
        elif projection.bias is not None and index == 2:
            group = self.attention.group
            by_head = projection.read_bias().reshape(self.attention.heads // group, 1, -1)
            self.late_bias = b.constant(by_head.repeat(group, 1).reshape(-1))
        return self.broadcast(x, part, groups)

    def stored(self, join: Callable[..., Tensor], parts: Sequence[Projection]) -> Tensor:
        """Layers that share their weights still do."""
        key = (join, *((part.key, part.bias) for part in parts))
        if key not in (memo := self.m.scope.memo):
            memo[key] = join(self.b, parts)
        return self.b.wrap(memo[key])

    def mask(self, query: Tensor, key: Tensor, past: ir.Value | None = None) -> ir.Value | None:
        if not self.facts.needs_bias(past):
            return None
        facts, memo = self.facts, self.m.scope.memo
        rows = facts.is_exact, facts.is_exact and self.attention.zeroes_empty_rows
        op_zeroes = past is not None  # only the standard op is given one
        name = (self.m.root.graph, rows, op_zeroes, key_of(self.attention, facts.mask))
        if name not in memo:
            b = self.m.b
            # Not from the query if that can be helped, since it may yet be replaced.
            queries = facts.sizes.read(b, self.attention.layout.axes["s"]) or b.size(query, -2)
            keys = b.size(key, -2)
            keys = keys if past is None else b.wrap(keys) + b.size(b.wrap(past), 2)
            plane = b.vector(queries, keys)
            memo[name] = build_bias(b, self.attention, facts.mask, plane, facts.is_exact, op_zeroes)
        bias: Bias = memo[name]
        self.bias = bias
        return bias.term

    def silenced(self, query: Tensor) -> Tensor:
        """With zeros for the rows whose scores the mask swallowed, so that they attend evenly."""
        flags = self.bias and self.bias.shows_scores
        turn = produced_by(query.value, "RotaryEmbedding") if query.rank == 3 else None
        if flags is None or turn is None or (dims_of(flags) or ())[1] != 1:
            return self.times_flags(query, flags)
        x, *tables = operands(turn)
        if len(tables) > 2 or attribute(turn, "rotary_embedding_dim"):
            return self.times_flags(query, flags)
        # Zeros in the rotation's tables do that for all layers at once.
        b = self.inheriting([turn])
        by_row = self.m.once((flags, 3), lambda: b.Squeeze(flags, [1]))
        zeroed = [self.m.once((flags, t), functools.partial(b.Mul, t, by_row)) for t in tables]
        return b.RotaryEmbedding(x, *zeroed, **turn.attributes)

    def times_flags(self, x: Tensor, flags: ir.Value | None) -> Tensor:
        if flags is None:
            return x
        b, heads = self.b, self.attention.heads
        if x.rank == 4:
            return b.Mul(x, flags)
        by_row = self.m.once(flags, lambda: b.Transpose(flags, perm=[0, 2, 1, 3]))
        width = self.facts.sizes.of(x.value)[-1]
        return b.Reshape(
            b.Reshape(x, [0, 0, heads, quotient(width, heads)]) * by_row, [0, 0, width]
        )

    def finished(self, y: Tensor, order: str = ROWS) -> Tensor:
        """The fused op's result, laid out as the tensor that it replaces."""
        layout, result = self.attention.layout, self.attention.result
        for node in filter(None, [y.value.producer()]):
            node.meta[marks.FUSES_ATTENTION] = True
        y.value.shape = ir.Shape(layout.dims(("b", "s", "hgd") if order == ROWS else BY_HEAD))
        y = y if self.late_bias is None else y + self.late_bias
        y = self.times_flags(y, self.bias and self.bias.has_keys)
        moved = layout.transposed(y, order, layout.order(result) or "", y.value)
        return layout.sizes.reshape(moved, dims_of(result.value) or (), y.value)
