"""Putting what a rewrite built in the place of what it matched."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.edit import hand_over_name, remove_node
from ampc.graph.query import describe, element_type, name_of
from ampc.graph.schemas import type_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOATS
from ampc.rewrite.match import Match
from ampc.support.errors import AmpcError

_MOST_ORIGINS = 64  # keeps the work linear where thousands of nodes merge into one


def misfit(m: Match, new: Sequence[Tensor | None]) -> bool:
    """Whether these results cannot stand for the match. Raises where the rewrite is at fault."""
    if m.rewrite.stage.fuses and (fault := _fault(m, new)):
        raise AmpcError(f"rewrite {m.rewrite.name!r} failed on the {describe(m.root)}: {fault}")
    return not m.rewrite.stage.keeps_names and any(
        tensor is not None and _is_known_outside(old) and not _is_new(m, tensor.value)
        for old, tensor in zip(m.outputs, new, strict=False)
    )


def splice(m: Match, new: Sequence[Tensor | None]) -> None:
    """A new value takes the name of the old one, and with it the range that calibration saw."""
    model, keeps_names = m.scope.model, m.rewrite.stage.keeps_names
    for old, tensor in zip(m.outputs, new, strict=False):
        if not old.name or tensor is None:
            continue
        value = tensor.value
        if not _is_new(m, value) or value in m.replaced.values():
            if not keeps_names:
                old.replace_all_uses_with(value)
                _inherit(value.producer(), m.root)
                continue
            value = m.b.Identity(value).value
        if old.shape is not None and (value.shape is None or keeps_names or old.is_graph_output()):
            value.shape = old.shape
        value.type = value.type or old.type
        hand_over_name(model, old, value, "/replaced")
        old.replace_all_uses_with(value, replace_graph_outputs=True)
        m.replaced[old] = value
    if m.successor is not None:
        m.successor.name, m.successor.doc_string = m.root.name, m.root.doc_string
        m.successor.metadata_props.update(m.root.metadata_props)
    for node in m.nodes if keeps_names or m.successor else ():
        remove_node(node)


def _is_new(m: Match, value: ir.Value) -> bool:
    source = value.producer()
    if source is None or source is m.root:
        return False
    return source in m.built or (m.rewrite.stage.keeps_names and m.root in marks.lineage(source))


def _is_known_outside(value: ir.Value) -> bool:
    """Whether something outside the graph finds the value by its name."""
    is_prediction = any(marks.role(node) == marks.Role.LOSS for node in value.consumers())
    return value.is_graph_output() or is_prediction


def _inherit(heir: ir.Node | None, node: ir.Node) -> None:
    """Let a user's choice for a node that goes hold for the one that stands for it."""
    if heir is None or marks.role(heir) != marks.role(node):
        return
    if element_type(node.outputs[0]) in FLOATS:
        origins = (*heir.meta.get(marks.ORIGINS, ()), *marks.lineage(node))
        heir.meta[marks.ORIGINS] = tuple(dict.fromkeys(origins))[:_MOST_ORIGINS]


def _fault(m: Match, new: Sequence[Tensor | None]) -> str | None:
    if len(new) > len(m.outputs):
        return f"it gave {len(new)} results for {len(m.outputs)}"
    given = {old: tensor.value for old, tensor in zip(m.outputs, new, strict=False) if tensor}
    inside = set(m.nodes)
    for value in (*given.values(), *(v for node in m.built for v in node.inputs)):
        if value is not None and value.producer() in inside:
            return f"it uses {name_of(value)!r}, which it replaces"
    for old in (value for node in m.nodes for value in node.outputs if value not in given):
        if old.is_graph_output() or not inside.issuperset(old.consumers()):
            return f"it gave nothing for {name_of(old)!r}, which is still needed"
    for old, value in given.items():
        if old.type is not None and value.type is not None and old.type != value.type:
            return f"it gave a {type_name(value.type)} for a {type_name(old.type)}"
        before, after = dims_of(old), dims_of(value)
        if before is None or after is None:
            continue
        pairs = zip(before, after, strict=False)
        if len(before) != len(after) or any(type(a) is type(b) is int and a != b for a, b in pairs):
            return f"it gave the shape {list(after)} for {list(before)}"
    return None
