"""Settles which sizes a backward pass may take to be equal, and has the rest checked when it runs.

A gradient must be summed wherever its value may have been broadcast, which costs a launch even when
it was not. Token ids, their types and their mask are declared alike and only ever broadcast, so
there the step relies on the declaration, and each batch is checked against it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ampc.autodiff.driver import dependents, differentiate
from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, hand_over_name
from ampc.graph.query import (
    element_type,
    name_of,
    op_name,
    operands,
    own_values,
    results,
    values_by_name,
)
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import Dim, dims_of, follows_from_inputs
from ampc.graph.shapes.equalities import Equalities, Pair
from ampc.graph.shapes.inference import CLAIMED_RANK, Inference, infer_model
from ampc.graph.shapes.required import record_sizes
from ampc.graph.shapes.rules import BROADCASTING
from ampc.graph.shapes.size import Size, Unknown, parse, rebuilt, substitute, symbol
from ampc.graph.tensors import FLOATS
from ampc.support.errors import AmpcError


def settle_sizes(model: ir.Model, loss: str, parameters: Sequence[str]) -> None:
    """For a model that has its loss, and no backward pass yet."""
    graph = model.graph
    if _free_unknowable_axes(graph):
        infer_model(model)
    if any(map(_has_claimed_rank, own_values(graph))) and not _has_gradient(
        model, loss, parameters
    ):
        _check_claimed_ranks(model)
        infer_model(model)
    named, names, equal = values_by_name(graph), _Names(graph), Equalities()
    relied_on = []
    for pair in _broadcasts(graph, dependents(graph, (named[name] for name in parameters))):
        own, whole = map(equal.resolve, pair)
        if own != whole and names.declare_equal(own, whole):
            equal.learn(own, whole)
            relied_on.append((own, whole))
    record_sizes(graph.inputs, relied_on)
    equal.apply(graph)


def _free_unknowable_axes(graph: ir.Graph) -> bool:
    """Labels are shaped like the prediction, which can be checked only if the inputs decide it."""
    changed = False
    for value in graph.inputs:
        dims = dims_of(value) or ()
        kept = tuple(d if type(d) is not Size or follows_from_inputs(d) else None for d in dims)
        if kept != dims:
            value.shape, changed = ir.Shape(kept), True
    return changed


def _has_claimed_rank(value: ir.Value) -> bool:
    is_tensor = type(value.type) is ir.TensorType
    return value.shape is None and is_tensor and CLAIMED_RANK in value.meta


def _has_gradient(model: ir.Model, loss: str, parameters: Sequence[str]) -> bool:
    """Whether the proved ranks are enough."""
    try:
        differentiate(copy_model(model), loss, parameters, warn=lambda _: None)
    except AmpcError:
        return False
    return True


def _check_claimed_ranks(model: ir.Model) -> None:
    """Where only a declaration gives a rank, add a view that fails if the rank is another."""
    members, outputs = list(model.graph), model.graph.outputs
    for node, following in zip(members, [*members[1:], None], strict=True):
        if any(value.shape is None for value in results(node)):
            Inference(model.opset_imports).node(node)
        for value in filter(_has_claimed_rank, results(node)):
            rank, readers = value.meta[CLAIMED_RANK], list(value.uses())
            prefix = f"{name_of(value)}/declared_to_have_rank_{rank}"
            b = Builder(
                model, before=following, prefix=prefix, notes={marks.ROLE: marks.role(node)}
            )
            view = b.Reshape(value, b.Reshape(b.Shape(value), [rank], allowzero=1), allowzero=1)
            hand_over_name(model, value, view.value, "/unchecked")
            for reader, index in readers:
                reader.replace_input_with(index, view.value)
            if value.is_graph_output():
                outputs[:] = [view.value if output is value else output for output in outputs]


def _broadcasts(graph: ir.Graph, active: set[ir.Value]) -> Iterator[Pair]:
    """Each size of an operand that gets a gradient, with the size that it is broadcast to."""
    for node in graph:
        op = op_name(node)
        if op in BROADCASTING or op in ("MatMul", "Expand"):
            end = -2 if op == "MatMul" else None
            whole = (dims_of(node.outputs[0]) or ())[:end]
            for value in filter(active.__contains__, operands(node)):
                yield from zip((dims_of(value) or ())[:end][::-1], whole[::-1], strict=False)


class _Names:
    """What the model calls the symbols of its inputs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._declared: dict[str, Dim] = {}
        self._of_integers: set[str] = set()
        for value in graph.inputs:
            for dim, name in zip(dims_of(value) or (), declared_dims(value) or (), strict=True):
                if type(dim) is Size and isinstance(name, str) and dim.symbols() == {str(dim)}:
                    self._declared.setdefault(str(dim), parse(name) or symbol(name))
                    if element_type(value) not in FLOATS:
                        self._of_integers.add(str(dim))

    def declare_equal(self, left: Dim, right: Dim) -> bool:
        """Whether the names make these equal, and an input of integers has a part in them."""
        symbols = {name for dim in (left, right) if type(dim) is Size for name in dim.symbols()}
        if not symbols <= self._declared.keys() or symbols.isdisjoint(self._of_integers):
            return False
        return (named := self._named(left)) is not None and named == self._named(right)

    def _named(self, dim: Dim) -> Dim:
        def replace(unknown: Unknown) -> Dim:
            return (
                rebuilt(unknown, self._named) if unknown.function else self._declared[unknown.text]
            )

        return substitute(dim, replace)
