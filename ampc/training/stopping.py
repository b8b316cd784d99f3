"""Stopping the gradient at some tensors, as ``detach()`` did before the exporter dropped it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ampc.autodiff.driver import dependents
from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.query import ancestors, name_of, reads, results, values_by_name
from ampc.precision.choices import labels
from ampc.support.errors import AmpcError, listing
from ampc.support.patterns import select
from ampc.training.draft import Draft


def stop_gradients(model: ir.Model, draft: Draft, patterns: Sequence[str]) -> None:
    """Freeze the parameters that are cut off, and mark where the others' gradients stop."""
    graph, named = model.graph, values_by_name(model.graph)
    stopped, loss = _matching(graph, patterns), named[draft.loss]
    readers = ancestors([loss], stop=stopped.__contains__)
    reached = {loss, *(value for node in readers for value in reads(node))} - stopped
    cut_off = [name for name in draft.parameters if named[name] not in reached]
    if len(cut_off) == len(draft.parameters):
        raise AmpcError("there is nothing to train: stop_gradient cuts off every parameter")
    draft.frozen = (*draft.frozen, *cut_off)
    for name in cut_off:
        del draft.parameters[name]
    active = dependents(graph, (named[name] for name in draft.parameters))
    for node in list(graph):
        for value in results(node):
            if value in stopped and value in active and _is_read(value, readers):
                draft.stopped = (*draft.stopped, _add_stop(model, node, value))


def _is_read(value: ir.Value, readers: set[ir.Node]) -> bool:
    return any(node in readers or node.graph is not value.graph for node in value.consumers())


def _matching(graph: ir.Graph, patterns: Sequence[str]) -> set[ir.Value]:
    """The tensors that are named, and the results of the nodes and scopes that are."""
    by_label = {name: [value] for name, value in values_by_name(graph).items()}
    for node in graph:
        for label in labels(node):
            by_label.setdefault(label, []).extend(results(node))
    noun = "tensor, node or scope of the main graph"
    return {
        v for label in select(patterns, by_label, "stop_gradient", noun) for v in by_label[label]
    }


def _add_stop(model: ir.Model, producer: ir.Node, value: ir.Value) -> str:
    uses = list(value.uses())
    b = Builder(model, prefix=f"{name_of(value)}/stop_gradient", notes={marks.STOPS_GRADIENT: True})
    copy = b.Identity(value).value
    (node,) = b.built
    producer.append(node)
    for reader, index in uses:
        reader.replace_input_with(index, copy)
    return name_of(node)


def stops_in(graph: ir.Graph, draft: Draft) -> list[ir.Node]:
    """The nodes that ``stop_gradients`` added, none of which a pass may have taken away."""
    found = {name_of(node): node for node in graph if marks.STOPS_GRADIENT in node.meta.data}
    if lost := [name for name in draft.stopped if name not in found]:
        raise AmpcError(f"a pass before 'backward' removed {listing(lost)}; run it afterwards")
    return list(found.values())
