"""Makes control flow return what its backward pass needs: carried values and random draws."""

from __future__ import annotations

import onnx_ir as ir

from ampc.autodiff.rules.random import second_result
from ampc.autodiff.shapes import zeros
from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.control_flow import ties
from ampc.graph.edit import fresh_name
from ampc.graph.ops import is_random
from ampc.graph.query import attribute, captured, name_of, nodes, subgraphs
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size
from ampc.graph.tensors import BOOL
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.rewrite.rule import GRADIENT, decomposition
from ampc.support.errors import AmpcError

SAVED = "ampc.saved"
"""In a node's ``meta``: for values of its subgraphs, the results of the node that hold them."""


def with_saved(b: Builder, node: ir.Node, wanted: list[ir.Value]) -> list[Tensor]:
    """Rebuild ``node`` to return ``wanted`` and its random draws too. Gives its old results."""
    wanted = [*wanted, *(draw for graph in subgraphs(node) for draw in _draws(b.model, graph))]
    inputs = list(node.inputs)
    slots: list[ir.Value] = list(node.outputs)
    if node.op_type == "If":
        for branch in subgraphs(node):
            inner = _inside(b.model, node, branch)
            for value in wanted:
                inner.output(inner.wrap(value) if value.graph is branch else _empty(inner, value))
        slots += wanted
    else:
        inputs += [None] * (2 - len(inputs)) if node.op_type == "Loop" else []
        _save_iterations(b, node, wanted, inputs, slots)
    attributes = dict(node.attributes)
    node.attributes.clear()  # the subgraphs move to the new node
    for key in ("scan_output_axes", "scan_output_directions"):
        if key in attributes:
            attributes[key] = ir.AttrInt64s(key, [*attributes[key].value, *[0] * len(wanted)])
    new = ir.Node("", node.op_type, inputs, attributes.values(), num_outputs=len(slots))
    b.add(new)
    new.name = node.name
    holder = dict(zip(slots, new.outputs, strict=True))
    new.meta[SAVED] = {value: holder[value] for value in wanted}
    return [b.wrap(holder[value]) for value in node.outputs]


def _inside(model: ir.Model, node: ir.Node, graph: ir.Graph) -> Builder:
    notes = {marks.ROLE: marks.role(node), marks.ORIGINS: marks.lineage(node)}
    return Builder(model, graph, prefix=name_of(node), notes=notes)


def _draws(model: ir.Model, graph: ir.Graph) -> list[ir.Value]:
    """The values of ``graph`` that hold the random numbers drawn in it, at any depth."""
    found = []
    for node in list(graph):
        if is_random(node):
            is_dropout = node.op_type == "Dropout"
            found.append(second_result(model, node, BOOL) if is_dropout else node.outputs[0])
        elif ties(node) and any(is_random(n) for g in subgraphs(node) for n in nodes(g)):
            m = Driver(model, [save_draws]).apply(node)
            assert m is not None
            found += m.built[-1].meta[SAVED].values()
    return found


@decomposition("save-draws", "If", "Loop", "Scan", stage=GRADIENT)
def save_draws(m: Match) -> list[Tensor]:
    return with_saved(m.b, m.root, [])


def _empty(b: Builder, like: ir.Value) -> Tensor:
    dtype = b.wrap(like).dtype
    if isinstance(like.type, ir.SequenceType):
        return b.SequenceEmpty(dtype=int(dtype))
    dims = dims_of(like)
    return zeros(b, b.vector([0] * (1 if dims is None else len(dims))), dtype)


def has_steady_shape(loop: ir.Node, value: ir.Value) -> bool:
    """Whether a value of a loop's body is known to have one shape in all iterations."""
    dims, outer = dims_of(value), [dims_of(read) or () for read in (*loop.inputs, *captured(loop))]
    steady = {name for shape in outer for d in shape if type(d) is Size for name in d.symbols()}
    return dims is not None and all(
        isinstance(dim, int) or (dim is not None and dim.symbols() <= steady) for dim in dims
    )


def _save_iterations(
    b: Builder,
    node: ir.Node,
    wanted: list[ir.Value],
    inputs: list[ir.Value | None],
    slots: list[ir.Value],
) -> None:
    """Stack values of steady shape; collect others in a sequence that the loop carries."""
    body, first = attribute(node, "body"), int(node.op_type == "Loop")
    inner, carried = _inside(b.model, node, body), sum(tie.carried for tie in ties(node))
    while len(body.outputs) > first + len(slots):
        body.outputs.pop()
    for value in wanted:
        if not isinstance(value.type, ir.TensorType):
            raise AmpcError(f"the sequence {value.name!r} cannot be saved for each iteration")
        if not first or has_steady_shape(node, value):
            inner.output(inner.wrap(value))
            slots.append(value)
            continue
        name = fresh_name(b.model, f"{value.name}/saved")
        body.inputs.append(ir.Value(name=name, type=ir.SequenceType(value.type)))
        inputs.append(b.SequenceEmpty(dtype=int(value.type.dtype)).value)
        body.outputs.insert(first + carried, inner.SequenceInsert(body.inputs[-1], value).value)
        slots.insert(carried, value)
        carried += 1
