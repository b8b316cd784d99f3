"""What decides which op an attention is written as: its cache, its layers and its mask."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.query import attribute, operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.rewrite.attention.find import Attention, Operand
from ampc.rewrite.attention.layouts import Layout, View
from ampc.rewrite.attention.masks import Mask, analyze
from ampc.rewrite.attention.projections import (
    Projection,
    find_projection,
)
from ampc.rewrite.attention.sizes import is_shape_reader
from ampc.rewrite.pattern import changes_nothing


@dataclass(frozen=True)
class Cache:
    """A key or a value that is a past with the new positions appended."""

    past: ir.Value
    added: Operand
    present: View
    copies: list[ir.Node]
    """Nodes that only pass the present on, as to an output."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [*self.present.passed, *filter(None, [self.present.value.producer()])]


class Facts:
    """What the lowerings ask about an attention."""

    def __init__(self, attention: Attention) -> None:
        self.attention, self.sizes = attention, attention.layout.sizes
        self.parts = (attention.query, attention.key, attention.value)
        self.mask: Mask = analyze(attention)
        self.is_exact = False
        """Whether empty rows need nodes of their own to stay as they were."""

    @functools.cached_property
    def caches(self) -> list[Cache]:
        found = [cache for part in self.parts[1:] if (cache := self._cache(part))]
        is_pair = len({cache.present.value for cache in found}) == 2
        return found if is_pair and found[0].added.length == found[1].added.length else []

    @property
    def operands(self) -> list[Operand]:
        return [*self.parts, *(cache.added for cache in self.caches)]

    def _cache(self, part: Operand) -> Cache | None:
        view = part.views[-1]
        node, dims = produced_by(view.value, "Concat"), self.sizes.of(view.value)
        if node is None or len(node.inputs) != 2 or attribute(node, "axis") not in (2, -2):
            return None
        if dims != tuple(part.layout.nominal[name] for name in "bhsd"):
            return None
        past, added = operands(node)
        if not part.layout.is_ordered(view, "bhsd") or not self.sizes.of(added):
            return None
        copies = _copies(view.value)
        shown = [view.value, *(copy.outputs[0] for copy in copies)]
        if not all(self._is_unread(value, self.spent | set(copies)) for value in shown):
            return None
        if any(member.graph is not self.attention.result.value.graph for member in (node, *copies)):
            return None
        if dims[0] != self.attention.layout.nominal["b"]:
            return None
        layout = Layout(self.sizes, dict(zip("bhsd", dims_of(added) or (), strict=True)))
        views = layout.sources(layout.view(added, "bhsd"))
        return Cache(past, Operand(layout, [v for v in views if v.factor == 1]), view, copies)

    @functools.cached_property
    def spent(self) -> set[ir.Node]:
        """The nodes that serve this attention alone."""
        views = [part.views[-1] for part in self.parts]
        pending = {node for view in views for node in view.passed}
        pending.update(node for view in views if (node := view.value.producer()))
        found = set(self.attention.nodes)
        while done := {node for node in pending - found if self._serves(node, found)}:
            found |= done
        return found

    def _serves(self, node: ir.Node, readers: set[ir.Node]) -> bool:
        return all(not v.is_graph_output() and self._is_unread(v, readers) for v in node.outputs)

    def _is_unread(self, value: ir.Value, besides: set[ir.Node]) -> bool:
        is_inside = all(node in besides or is_shape_reader(node) for node in value.consumers())
        return is_inside and self.sizes.can_release(value)

    @functools.cached_property
    def projections(self) -> list[Projection | None]:
        """Of the query, the key and the value, where the layer serves nothing else."""
        found = map(find_projection, self.parts, ("hgd", "hd", "hd"))
        return [p if p is not None and self._owns(p) else None for p in found]

    def _owns(self, projection: Projection) -> bool:
        product, *sums = projection.nodes
        is_private = not sums or self._serves(product, set(sums))
        return is_private and projection.nodes[-1] in self.spent

    @property
    def has_rows(self) -> bool:
        """Whether the key and the value can be had by position, without a Transpose."""
        return all(
            projection or any(part.layout.is_ordered(view, "bshd") for view in part.views)
            for part, projection in zip(self.parts[1:], self.projections[1:], strict=True)
        )

    def is_causal(self, past: ir.Value | None = None) -> bool:
        """Whether an op's flag can stand for all the masks."""
        shift = 0 if past is None else self.sizes.of(past)[2]
        if self.attention.is_causal:
            return True
        return self.sizes.nominal(self.mask.causal_shift) == shift

    def needs_bias(self, past: ir.Value | None = None) -> bool:
        return bool(self.mask.steps) and not self.is_causal(past)


def _copies(value: ir.Value) -> list[ir.Node]:
    direct = filter(changes_nothing, value.consumers())
    return [node for copy in direct for node in (copy, *_copies(copy.outputs[0]))]
