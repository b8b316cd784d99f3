"""A decoder's cache: the inputs that come back as outputs, to be fed in again at the next step."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.control_flow import Read, ties
from ampc.graph.query import (
    attribute,
    element_type,
    name_of,
    nodes,
    op_name,
    operand,
    operands,
    produced_by,
    results,
    subgraphs,
)
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOATS, is_constant

_PAST_OPERANDS = {
    "Attention": (4, 5),
    "CausalConvWithState": (3,),
    "LinearAttention": (3,),
    "com.microsoft.Attention": (4,),
    "com.microsoft.CausalConvWithState": (3,),
    "com.microsoft.DecoderAttention": (6, 7),
    "com.microsoft.DecoderMaskedMultiHeadAttention": (5, 6),
    "com.microsoft.DecoderMaskedSelfAttention": (4,),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.LinearAttention": (3,),
    "com.microsoft.MultiHeadAttention": (6, 7),
    "com.microsoft.QAttention": (8,),
    "com.microsoft.SparseAttention": (3, 4),
}
"""The operands that an op gives back, brought up to date, as its results after the first."""
_OVERWRITES = {"TensorScatter": (0,), "ScatterND": (0,), "ScatterElements": (0,), "Where": (1, 2)}
_CARRIES = ops.REARRANGES | {"Cast", "Gather", "Split"}
_PRODUCTS = ("MatMul", "FusedMatMul", "Einsum")
_TENSE = re.compile("past_key_values?|present_key_values?|past|present")


class Update(enum.Enum):
    """How the present differs from the past."""

    APPENDED = enum.auto()
    SHIFTED = enum.auto()
    """Appended to, and cut back to a fixed length."""
    OVERWRITTEN = enum.auto()
    HELD = enum.auto()
    """Made once, as an encoder's keys are. A step returns it as it is, or empty."""


@dataclass(frozen=True)
class Cache:
    past: ir.Value
    present: ir.Value
    update: Update
    axis: int | None = None
    """The one that grows."""
    added: ir.Value | None = None
    """What a Concat appends."""


class _Path(NamedTuple):
    """From an output back to ``value``."""

    value: ir.Value
    writer: ir.Node | None = None
    """The node nearest to ``value`` that adds to it."""
    transposed: bool = False


def find_caches(graph: ir.Graph) -> list[Cache]:
    """In the order of the outputs. Names only pair what the graph leaves unconnected."""
    inputs = [v for v in graph.inputs if v.const_value is None and _could_be_cache(v)]
    outputs = [v for v in graph.outputs if _could_be_cache(v)]
    found: dict[ir.Value, Cache] = {}
    for present in outputs if inputs else ():
        paths = (path for path in _paths(present) if path.value in inputs)
        pairs = (_cache(path, present) for path in paths if path.value not in found)
        if cache := next(filter(None, pairs), None):
            found[cache.past] = cache
    has_news = any(v.const_value is None and v not in found for v in graph.inputs)
    if not has_news or all(cache.update is Update.HELD for cache in found.values()):
        return []
    paired = {cache.present for cache in found.values()}
    rest = _unconnected(
        [v for v in inputs if v not in found], [v for v in outputs if v not in paired]
    )
    return sorted([*found.values(), *rest], key=lambda cache: outputs.index(cache.present))


def one_way_ends(graph: ir.Graph, caches: Sequence[Cache]) -> list[ir.Value]:
    """Keys and values that pass between the two files of a decoder, and so have no other half.

    The file for the first step only gives its cache, and the other only takes an encoder's.
    """
    paired = {cache.past for cache in caches}
    ends = [v for v in graph.inputs if v.const_value is None] if caches else graph.outputs
    by_head = (v for v in ends if _could_be_cache(v) and len(dims_of(v) or ()) > 3)
    return [value for value in by_head if value not in paired and _holds_keys(value)]


def downstream(
    start: ir.Value, passes: Callable[[ir.Node, int], bool]
) -> Iterator[tuple[ir.Node, int]]:
    """Each read of the numbers in ``start``, and of what the nodes that ``passes`` make of them."""
    seen, pending, exits = {start}, [start], dict[ir.Value, list[ir.Value]]()
    while pending:
        value, following = pending.pop(), list[ir.Value]()
        for node, position in value.uses():
            if op_name(node) not in ops.SHAPE_READERS:
                yield node, position
                following += results(node) if passes(node, position) else ()
        if value.is_graph_output() and value.graph is not start.graph:
            exits = exits or _exits(start.graph)
            following += exits.get(value, ())
        pending += [item for item in dict.fromkeys(following) if item not in seen]
        seen.update(following)


def is_attention(node: ir.Node) -> bool:
    return node.op_type.endswith("Attention")


def heavy_readers(past: ir.Value) -> list[ir.Node]:
    """The products and attention ops that take it, moved about and scaled at most."""
    return [node for node, _ in _heavy_reads(past)]


def _heavy_reads(past: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    moves = ops.MOVES | {"Cast", "Mul", "Div", "TensorScatter"}
    for node, position in downstream(past, lambda node, _: op_name(node) in moves):
        if op_name(node) in ops.HEAVY or is_attention(node):
            yield node, position


def _exits(graph: Any) -> dict[ir.Value, list[ir.Value]]:
    """For each output of a branch, the results of the If that it becomes."""
    found: dict[ir.Value, list[ir.Value]] = {}
    for tie in (tie for node in nodes(graph) if op_name(node) == "If" for tie in ties(node)):
        for read in tie.reads:
            found.setdefault(read.value(), []).extend(tie.defined)
    return found


def _could_be_cache(value: ir.Value) -> bool:
    is_float = type(value.type) is ir.TensorType and element_type(value) in FLOATS
    return is_float and (value.shape is None or len(value.shape) >= 3)


def _paths(present: ir.Value) -> Iterator[_Path]:
    """To each input whose numbers it holds, first operands first."""
    seen, pending = set(), [_Path(present)]
    while pending:
        path = pending.pop()
        if path.value in seen:
            continue
        seen.add(path.value)
        if (node := path.value.producer()) is None:
            yield path
            continue
        op, index = op_name(node), path.value.index() or 0
        sources: list[ir.Value | None] = []
        if op == "Concat":
            sources += node.inputs[:-1] or node.inputs  # the last is what is appended
        elif op in _OVERWRITES:
            sources += (node.inputs[position] for position in _OVERWRITES[op])
        elif op in _PAST_OPERANDS and index:
            sources += (operand(node, at) for at in _PAST_OPERANDS[op][index - 1 : index])
        elif op == "If":
            sources += (branch.outputs[index] for branch in subgraphs(node))
        elif op in _CARRIES:
            sources.append(node.inputs[0])
        writes = op != "If" and op not in _CARRIES and len(node.inputs) > 1
        onward = (node if writes else path.writer, path.transposed or op == "Transpose")
        pending += [_Path(source, *onward) for source in reversed(sources) if source is not None]


def _cache(path: _Path, present: ir.Value) -> Cache | None:
    past, writer = path.value, path.writer
    if (dims := declared_dims(past)) is None or not _fits(present, past):
        return None
    if writer is None or op_name(writer) in _OVERWRITES:  # as many a model does to its input
        update = Update.HELD if writer is None else Update.OVERWRITTEN
        return Cache(past, present, update) if _is_attended_to(past) else None
    open_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
    if op_name(writer) != "Concat":
        if is_attention(writer) and "Linear" not in writer.op_type and len(dims) - 2 in open_axes:
            return Cache(past, present, Update.APPENDED, len(dims) - 2)
        return Cache(past, present, Update.OVERWRITTEN)
    added = operands(writer)[-1]
    if not heavy_readers(past) or is_constant(added):
        return None
    # Counted from the end, since a layer may first take its own part of a stacked cache.
    rank = len(dims_of(writer.outputs[0]) or dims)
    axis = attribute(writer, "axis", 1) % rank - rank + len(dims)
    if axis not in open_axes and path.transposed and any(open_axes):
        axis = open_axes[-1]
    if axis not in open_axes:
        return Cache(past, present, Update.SHIFTED)
    return Cache(past, present, Update.APPENDED, axis, added)


def _fits(present: ir.Value, past: ir.Value) -> bool:
    given, taken = dims_of(present), declared_dims(past)
    if given is None or taken is None:
        return True
    pairs = zip(given, taken, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(given) == len(taken) and not differ


def _is_attended_to(past: ir.Value) -> bool:
    for node, position in _heavy_reads(past):
        if is_attention(node) and position in (1, 2, *_PAST_OPERANDS.get(op_name(node), ())):
            return True
        if node.op_type in _PRODUCTS and not any(map(is_constant, operands(node))):
            return True
    return False


def _holds_keys(value: ir.Value) -> bool:
    """Or values, as opposed to the weights that attention gives them."""
    while node := produced_by(value, *ops.REARRANGES, "Cast", "Concat"):
        value = operands(node)[0]
    if (node := value.producer()) is not None and op_name(node) in _PAST_OPERANDS:
        return 0 < (value.index() or 0) <= len(_PAST_OPERANDS[op_name(node)])
    return not produced_by(value, "Softmax") and _is_attended_to(value)


def _unconnected(inputs: list[ir.Value], outputs: list[ir.Value]) -> list[Cache]:
    """One branch of a merged decoder computes the encoder's keys, and the other only reads them."""
    stems = {_stem(value): value for value in outputs if "present" in name_of(value)}
    named = (value for value in inputs if "past" in name_of(value) and _stem(value) in stems)
    pairs = {value: stems.pop(_stem(value)) for value in named}
    read = [value for value in inputs if value not in pairs and _is_attended_to(value)]
    made = [value for value in outputs if value not in pairs.values() and _is_made_once(value)]
    if len(read) == len(made):
        pairs.update(zip(read, made, strict=True))
    fitting = (pair for pair in pairs.items() if _fits(pair[1], pair[0]) or _is_made_once(pair[1]))
    return [Cache(past, present, Update.HELD) for past, present in fitting]


def _stem(value: ir.Value) -> str:
    return _TENSE.sub("", name_of(value))


def _is_made_once(present: ir.Value) -> bool:
    """Whether it is the result of an If, one branch of which gives only a stand-in."""
    if (node := produced_by(present, "If")) is None:
        return False
    given = map(Read.value, ties(node)[present.index() or 0].reads)
    return any(map(_is_stand_in, given))


def _is_stand_in(value: ir.Value) -> bool:
    while node := produced_by(value, "Identity", "Cast"):
        value = operands(node)[0]
    return is_constant(value) or produced_by(value, "Constant", "ConstantOfShape") is not None
