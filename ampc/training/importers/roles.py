"""Finding the parts of a graph that came with its own loss, backward pass or update."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import ancestors, nodes, op_name, reads, subgraphs
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.tensors import FLOATS
from ampc.support.errors import AmpcError, did_you_mean
from ampc.training.losses import NOTES

_GRADIENT_NAMES = ("{}_grad", "{}.grad", "grad_{}", "{}@GRAD")


def with_nested(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for graph in subgraphs(node) for inner in nodes(graph))]


def is_heavy(node: ir.Node) -> bool:
    """Whether a node is, or holds, a MatMul or its like."""
    return any(op_name(member) in ops.HEAVY for member in with_nested(node))


def mark(found: Iterable[ir.Node], key: str, note: object) -> None:
    for node in found:
        for member in with_nested(node):
            member.meta[key] = note


def descendants(graph: ir.Graph, roots: Iterable[ir.Value]) -> set[ir.Node]:
    reached, found = set(roots), set()
    for node in graph:
        if any(value in reached for value in reads(node)):
            found.add(node)
            reached.update(node.outputs)
    return found


def mark_loss(loss: ir.Value) -> None:
    """Mark what lies between the last MatMul-like op and the loss. The reduction stays fp32."""
    forward = ancestors([loss])
    layers = ancestors(value for node in forward if is_heavy(node) for value in node.outputs)
    mark(forward - layers, marks.ROLE, marks.Role.LOSS)
    reduction = ancestors([loss], stop=lambda value: not is_one_number(value))
    mark(
        (node for node in reduction if not is_heavy(node)), marks.KEEP_FP32, NOTES[marks.KEEP_FP32]
    )


def is_one_number(value: ir.Value) -> bool:
    dims = dims_of(value)
    return dims is not None and all(dim == 1 for dim in dims)


def find_gradients(
    named: Mapping[str, ir.Value], loss: ir.Value, given: Mapping[str, str]
) -> dict[str, ir.Value]:
    """By the input or weight that it belongs to, each gradient that the graph computes."""
    sources = {
        name: value
        for name, value in named.items()
        if value.dtype in FLOATS and (value.producer() is None or value.const_value is not None)
    }
    forward = ancestors([loss])
    found = {}
    for name in sources:
        spelled = (named.get(form.format(name)) for form in _GRADIENT_NAMES)
        # What the loss itself reads, such as a gradient penalty's, is part of the forward pass.
        usable = [value for value in spelled if value and value.producer() not in forward]
        if usable:
            found[name] = max(usable, key=lambda value: value.is_graph_output())
    for name, tensor in given.items():
        if name not in sources:
            hint = did_you_mean(name, sources)
            raise AmpcError(f"a gradient is named for {name!r}, which is no input or weight{hint}")
        if tensor not in named:
            hint = did_you_mean(tensor, named)
            raise AmpcError(f"the gradient {tensor!r} of {name!r} is not in the model{hint}")
        found[name] = named[tensor]
    return {name: found[name] for name in sources if name in found}


def check_alike(what: str, value: ir.Value, like: ir.Value) -> None:
    """Refuse a gradient or a next state that differs from what it belongs to."""
    dims, needed = dims_of(value), static_dims(like) or ()
    fits = dims is None or (
        len(dims) == len(needed)
        and all(a == b or not isinstance(a, int) for a, b in zip(dims, needed, strict=True))
    )
    if not fits or value.dtype not in (None, like.dtype):
        raise AmpcError(
            f"the {what} {value.name!r} is {value.dtype}{list(dims or ())}, "
            f"but {like.name!r} is {like.dtype}{list(needed)}"
        )
