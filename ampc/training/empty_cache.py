"""Running a decoder on whole sequences: with an empty cache, which is then no input."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ampc.autodiff.copying import Copies, copy_nodes
from ampc.data.decoding.roles import Decoder, Role, find_decoder
from ampc.graph.builder import Builder, Tensor
from ampc.graph.caches import Cache, Update, is_attention
from ampc.graph.edit import remove_node, replace_value, take_over
from ampc.graph.query import attribute, name_of, op_name, operands
from ampc.graph.shapes.declared import DECLARED, declared_dims
from ampc.graph.shapes.inference import infer_model


def empty_cache(model: ir.Model, needed: Collection[str] = ()) -> dict[str, str]:
    """Returns each input that held it, and the output, which goes too unless it is ``needed``."""
    decoder, graph = find_decoder(model), model.graph
    if decoder is None or decoder.lead is None:
        return {}
    # A cache of fixed length is masked in a way of its own, and an encoder's is data, unless a
    # branch computes it.
    kinds = {Update.APPENDED, *([Update.HELD] if decoder.control(Role.SWITCH) else [])}
    caches = [cache for cache in decoder.caches if cache.update in kinds]
    if not caches or any(name_of(cache.past) in needed for cache in caches):
        return {}
    pairs = {name_of(cache.past): name_of(cache.present) for cache in caches}
    unneeded = {cache.present for cache in caches if cache.present.name not in needed}
    graph.outputs[:] = [value for value in graph.outputs if value not in unneeded]
    b = Builder(model, before=graph[0], prefix="empty_cache")
    lead = b.wrap(decoder.lead)
    stand_ins = {cache.past: _nothing(cache, lead) for cache in caches} | _controls(decoder, lead)
    if switch := decoder.control(Role.SWITCH):
        _take_branches(model, switch.value, bool(switch.off))
    for cache in caches:
        _bypass(model, cache.past)
    for value, stand_in in stand_ins.items():
        value.replace_all_uses_with(stand_in.value)
        graph.inputs.remove(value)
    _shorten_mask(decoder)
    infer_model(model)
    return pairs


def _nothing(cache: Cache, lead: Tensor) -> Tensor:
    b, dims = lead.builder, declared_dims(cache.past) or ()
    open_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
    length = cache.axis if cache.axis is not None else max(open_axes, default=None)
    sizes = (
        0 if axis == length else dim if isinstance(dim, int) else b.size(lead, 0)
        for axis, dim in enumerate(dims)
    )
    return b.Expand(b.constant(0, cache.past.dtype), b.vector(*sizes))


def _controls(decoder: Decoder, lead: Tensor) -> dict[ir.Value, Tensor]:
    """The inputs that only say how much is cached."""
    b, made = lead.builder, {}
    for control in decoder.controls:
        if control.role in (Role.MASK, Role.POSITIONS):
            continue
        if control.role in (Role.SWITCH, Role.PAST_LENGTH):
            number = b.constant(np.array(control.off), control.value.dtype)
        else:
            length = b.Squeeze(b.size(lead, 1)) - int(control.role is Role.LAST_POSITION)
            number = length.cast(b.wrap(control.value).dtype)
        rows = 1 if control.role in (Role.SWITCH, Role.TOTAL_LENGTH) else b.size(lead, 0)
        dims = declared_dims(control.value) or ()
        shape = b.vector(*(dim if isinstance(dim, int) else rows for dim in dims))
        made[control.value] = b.Expand(number, shape)
    return made


def _take_branches(model: ir.Model, switch: ir.Value, holds: bool) -> None:
    """A merged decoder has a branch for prompts. Within an If, it would be run twice in a step."""
    for node in switch.consumers():
        if op_name(node) == "If" and node.graph is model.graph:
            branch, copies = attribute(node, "then_branch" if holds else "else_branch"), Copies()
            copy_nodes(Builder.replacing(model, node), branch, copies)
            for result, inner in zip(node.outputs, branch.outputs, strict=True):
                own = Builder(model, before=node).Identity(copies.get(inner, inner))
                take_over(model, result, own.value)
            remove_node(node)


def _bypass(model: ir.Model, past: ir.Value) -> None:
    """Spare the copies that appending to nothing would cost."""
    for node, index in list(past.uses()):
        others = [value for value in operands(node) if value is not past]
        if op_name(node) == "Concat" and len(others) == 1:
            replace_value(model, node.outputs[0], others[0])
            remove_node(node)
        elif node.domain and is_attention(node):
            node.replace_input_with(index, None)


def _shorten_mask(decoder: Decoder) -> None:
    """The mask covered the cached tokens too. Now it is as long as the new ones."""
    mask, tokens = decoder.control(Role.MASK), decoder.lead and declared_dims(decoder.lead)
    if mask and tokens and len(tokens) > 1 and DECLARED in mask.value.meta:
        *others, last = mask.value.meta[DECLARED].dims
        if isinstance(tokens[1], str) and not isinstance(last, int):
            mask.value.meta[DECLARED] = ir.Shape([*others, tokens[1]])
