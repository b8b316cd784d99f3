"""What each input of a decoder is for, read from what the graph does with it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ampc.data.feeds import required_inputs
from ampc.data.synthetic.uses import uses_of
from ampc.graph import ops
from ampc.graph.caches import Cache, Update, downstream, find_caches, heavy_readers, is_attention
from ampc.graph.query import (
    ancestors,
    attribute,
    captured,
    element_type,
    name_of,
    nodes,
    op_name,
    operand,
    operands,
    produced_by,
)
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOATS, scalar_constant

_GROUPED = "com.microsoft.GroupQueryAttention"
_ORDERINGS = ops.COMPARISONS - {"Equal"}
_COUNTS = frozenset({"CumSum", "ReduceSum"})  # these make positions of a mask
_INDEXED_BY_POSITION = frozenset({"Gather", "ScatterND", "ScatterElements", "OneHot"})


class Role(enum.Enum):
    MASK = enum.auto()
    """Over the cached tokens and the new ones."""
    POSITIONS = enum.auto()
    """Of each new token."""
    PAST_LENGTH = enum.auto()
    TOTAL_LENGTH = enum.auto()
    LAST_POSITION = enum.auto()
    SWITCH = enum.auto()
    """Chooses the branch that reads the cache."""


@dataclass(frozen=True)
class Control:
    """An input whose values follow from the prompt's length and the cache's."""

    value: ir.Value
    role: Role
    on: float = 1
    off: float = 0
    """What a mask holds for a token that counts and for one that does not. Likewise a switch."""


@dataclass(frozen=True)
class Decoder:
    inputs: list[ir.Value]
    caches: list[Cache]
    controls: list[Control]
    lead: ir.Value | None
    """The new tokens or their embeddings, by row and then by position."""
    scores: ir.Value | None
    """The output from which the next token follows: scores over the vocabulary, or the token."""
    vocabulary: int = 0

    @property
    def generates(self) -> bool:
        return self.scores is not None

    def control(self, role: Role) -> Control | None:
        return next((control for control in self.controls if control.role is role), None)


def find_decoder(model: ir.Model) -> Decoder | None:
    """None for a model without a cache. It must be normalized."""
    graph = model.graph
    if not (caches := find_caches(graph)):
        return None
    cached = {value for cache in caches for value in (cache.past, cache.present)}
    inputs = [
        value
        for value in required_inputs(graph.inputs)
        if value not in cached and type(value.type) is ir.TensorType
    ]
    outputs = [v for v in graph.outputs if v not in cached and type(v.type) is ir.TensorType]
    own = [cache for cache in caches if cache.update is not Update.HELD]
    tokens, vocabulary = _tokens(inputs, outputs)
    weighing = {node for cache in own for node in _weighing(cache.past)}
    found = (
        _switch(value, graph, own) or _lengths(value) or _mask(value, weighing, tokens)
        for value in inputs
        if value is not tokens
    )
    controls = [control for control in found if control]
    rest = [value for value in inputs if all(value is not c.value for c in controls)]
    lead = tokens or _embeddings(rest, own[0])
    controls += filter(None, (_positions(value, lead) for value in rest if value is not lead))
    scores = _scores(outputs, vocabulary) if tokens else None
    return Decoder(list(graph.inputs), caches, controls, lead, scores, vocabulary)


def _rank(value: ir.Value) -> int:
    return len(declared_dims(value) or ())


def _is_integer(value: ir.Value) -> bool:
    return (dtype := element_type(value)) is not None and dtype.is_integer()


def _width(value: ir.Value) -> int:
    last = (dims_of(value) or (None,))[-1]
    return last if isinstance(last, int) else 0


def _tokens(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> tuple[ir.Value | None, int]:
    """The ids whose table has as many rows as an output has columns, or else the most rows."""
    widths, found = set(map(_width, outputs)), []
    for value in inputs:
        if _is_integer(value) and _rank(value) in (1, 2) and "pos" not in name_of(value):
            sizes = (table.rows for table in uses_of(value).tables)
            found += [(value, rows) for rows in sizes if isinstance(rows, int)]
    return max(found, key=lambda pair: (pair[1] in widths, pair[1]), default=(None, 0))


def _scores(outputs: Sequence[ir.Value], vocabulary: int) -> ir.Value | None:
    floats = [value for value in outputs if element_type(value) in FLOATS]
    choices = (
        *(value for value in floats if _width(value) == vocabulary),
        *(value for value in floats if "logits" in name_of(value)),
        *(value for value in outputs if _is_integer(value) and _is_chosen(value)),
        *(value for value in floats if not _width(value)),  # an If may hide it
    )
    return next(iter(choices), None)


def _is_chosen(value: ir.Value) -> bool:
    while node := produced_by(value, *ops.REARRANGES, "Cast"):
        value = operands(node)[0]
    return produced_by(value, "ArgMax", "TopK") is not None


def _embeddings(inputs: Sequence[ir.Value], first: Cache) -> ir.Value | None:
    """An encoder's states have the same form, but the first layer's keys do not come from them."""
    sources = ancestors([first.added or first.present])
    for value in inputs:
        is_shaped = element_type(value) in FLOATS and _rank(value) == 3
        if is_shaped and not sources.isdisjoint(value.consumers()):
            return value
    return None


def _is_light(node: ir.Node, _: int) -> bool:
    return op_name(node) not in ops.HEAVY | {"Softmax"} and not is_attention(node)


def _weighing(past: ir.Value) -> set[ir.Node]:
    """The nodes that turn the scores against these keys into weights."""
    found = set()
    for reader in heavy_readers(past):
        if is_attention(reader):
            found.add(reader)
        else:
            after = downstream(reader.outputs[0], _is_light)
            found.update(node for node, _ in after if op_name(node) == "Softmax")
    return found


def _mask(value: ir.Value, weighing: set[ir.Node], tokens: ir.Value | None) -> Control | None:
    """An encoder's mask reaches other scores, and stays as it is."""
    name, dtype = name_of(value), element_type(value)
    if _rank(value) < 2 or "pos" in name or ("mask" not in name and _says_where(value)):
        return None
    if weighing.isdisjoint(node for node, _ in downstream(value, _is_light)):
        return None
    if dtype in FLOATS and tokens is None and _feeds_a_layer(value):
        return None
    moves = ops.REARRANGES | {"Cast"}
    for node, position in downstream(value, lambda node, _: op_name(node) in moves):
        is_bias = op_name(node) == "Add" or is_attention(node)
        if dtype in FLOATS and is_bias and all(scalar_constant(v) is None for v in node.inputs):
            return Control(value, Role.MASK, 0, -1e4)
        is_choice = (op_name(node), position) == ("Where", 0)
        if is_choice and (scalar_constant(operand(node, 1)) or 0) < -1:  # true marks the padding
            return Control(value, Role.MASK, 0, 1)
    return Control(value, Role.MASK)


def _feeds_a_layer(value: ir.Value) -> bool:
    reads = downstream(value, _is_light)
    return any(op_name(node) in ops.LAYERS or (is_attention(node) and not at) for node, at in reads)


def _says_where(value: ir.Value) -> bool:
    """Whether integers become angles, rows of a table, places to write at, or a causal mask."""
    if not _is_integer(value):
        return False

    def passes(node: ir.Node, position: int) -> bool:
        is_outer_product = op_name(node) in ("MatMul", "Einsum") and _inner_size(node) == 1
        return is_outer_product or (_is_light(node, position) and op_name(node) not in _COUNTS)

    for node, position in downstream(value, passes):
        op = op_name(node)
        if (
            op in ("Sin", "Cos", "Range")
            or (node.op_type == "RotaryEmbedding" and position > 0)
            or (op, position) in (("TensorScatter", 2), (_GROUPED, 9))
            or (op in _INDEXED_BY_POSITION and position == 1)
            or (op in _ORDERINGS and all(scalar_constant(v) is None for v in node.inputs))
        ):
            return True
    return False


def _inner_size(node: ir.Node) -> int:
    return 1 if node.op_type == "Einsum" else _width(operands(node)[0]) or 1


def _positions(value: ir.Value, lead: ir.Value | None) -> Control | None:
    name, dims = name_of(value), declared_dims(value)
    is_a_kind = "type" in name or "segment" in name  # these index a table, just as positions do
    if dims is None or not _is_integer(value) or is_a_kind or "mask" in name:
        return None
    if "pos" not in name and not _says_where(value):
        return None
    rows = (declared_dims(lead) or (None,))[0] if lead else None
    is_for_each_token = len(dims) > 1 or (dims and dims[0] != 1 and dims[0] != (rows or 1))
    return Control(value, Role.POSITIONS if is_for_each_token else Role.PAST_LENGTH)


def _lengths(value: ir.Value) -> Control | None:
    slots = {(_GROUPED, 5): Role.LAST_POSITION, (_GROUPED, 6): Role.TOTAL_LENGTH}
    for node, position in downstream(value, lambda node, _: op_name(node) in ops.VIEWS | {"Cast"}):
        if role := slots.get((op_name(node), position)):
            return Control(value, role)
    return None


def _switch(value: ir.Value, graph: ir.Graph, caches: Sequence[Cache]) -> Control | None:
    if _rank(value) > 1:
        return None
    for node in (node for node in nodes(graph) if op_name(node) == "If"):
        condition, is_negated = operands(node)[0], False
        while step := produced_by(condition, *ops.VIEWS, "Cast", "Not"):
            condition, is_negated = operands(step)[0], is_negated ^ (step.op_type == "Not")
        if condition is not value:
            continue
        for past in {cache.past for cache in caches}.intersection(captured(node)):
            readers = {reader for reader, _ in downstream(past, lambda *_: False)}
            then, otherwise = (
                not readers.isdisjoint(nodes(attribute(node, branch)))
                for branch in ("then_branch", "else_branch")
            )
            if then != otherwise:
                return Control(value, Role.SWITCH, then != is_negated, then == is_negated)
    return None
