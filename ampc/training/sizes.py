"""Settles which sizes a backward pass may take to be equal, and has the rest checked when it runs.

A gradient must be summed wherever its value may have been broadcast, which costs a launch even when
it was not. Token ids, their types and their mask are declared alike and only ever broadcast, so
there the step relies on the declaration, and each batch is checked against it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ampc.autodiff.driver import dependents
from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name
from ampc.graph.query import element_type, name_of, op_name, operands, results, values_by_name
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import Dim, dims_of, follows_from_inputs
from ampc.graph.shapes.equalities import Equalities, Pair
from ampc.graph.shapes.inference import CLAIMED_RANK, Inference, infer_model
from ampc.graph.shapes.required import record_sizes
from ampc.graph.shapes.rules import BROADCASTING
from ampc.graph.shapes.size import Size, Unknown, parse, rebuilt, substitute, symbol
from ampc.graph.tensors import FLOATS


def settle_sizes(model: ir.Model, parameters: Iterable[str]) -> None:
    """For a model that has its loss, and no backward pass yet."""
    graph = model.graph
    if _free_unknowable_axes(graph) | _check_claimed_ranks(model):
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


def _check_claimed_ranks(model: ir.Model) -> bool:
    """Where only a declaration gives a rank, add a view that fails if the rank is another."""
    members, changed = list(model.graph), False
    for node, following in zip(members, [*members[1:], None], strict=True):
        if changed and any(value.shape is None for value in results(node)):
            Inference(model.opset_imports).node(node)
        for value in results(node):
            rank = value.meta.data.get(CLAIMED_RANK)
            if value.shape is None and rank is not None and type(value.type) is ir.TensorType:
                prefix = f"{name_of(value)}/declared_to_have_rank_{rank}"
                b = Builder(model, before=following, prefix=prefix, notes=node.meta)
                readers, outputs = list(value.uses()), model.graph.outputs
                view = b.Reshape(value, b.Reshape(b.Shape(value), [rank], allowzero=1), allowzero=1)
                hand_over_name(model, value, view.value, "/unchecked")
                for reader, index in readers:
                    reader.replace_input_with(index, view.value)
                outputs[:] = [view.value if output is value else output for output in outputs]
                changed = True
    return changed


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
