"""If, Loop and Scan. The backward pass runs each subgraph again, and differentiates that copy.

A rule's operands are the node's inputs, then the values that its subgraphs capture.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ampc.autodiff.copying import Copies
from ampc.autodiff.driver import backpropagate, dependents, is_real
from ampc.autodiff.expand import expand, infer_missing
from ampc.autodiff.replay import one_iteration, replay
from ampc.autodiff.rules.sequences import stack_appended
from ampc.autodiff.saving import SAVED, with_saved
from ampc.autodiff.shapes import assume_shape, flip, move_axes, reshape_like, zeros_like
from ampc.autodiff.table import Forward, Gradients, expansion, gradient_rule
from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.control_flow import Tie, ties
from ampc.graph.query import ancestors, captured, nodes, op_name, reads, subgraphs
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import BOOL, INT64


def _through(
    op: Forward,
    inner: Builder,
    graph: ir.Graph,
    copies: Copies,
    seeds: Sequence[tuple[ir.Value, Tensor]],
    sources: Sequence[ir.Value],
) -> dict[ir.Value, Tensor]:
    """Gradients within one run of ``graph``, by the values of the original."""
    replay(inner, graph, copies)
    twins = {value: copies.get(value) or value for value in sources}
    roots = [(copies.get(value) or value, seed) for value, seed in seeds]
    found = backpropagate(inner, roots, list(twins.values()), op.warn)
    return {value: found[twin] for value, twin in twins.items() if twin in found}


@gradient_rule("If")
def branch(op: Forward, *given: Tensor | None) -> Gradients:
    outer, saved = captured(op.node), op.node.meta.pop(SAVED)
    sources = [value for value in outer if value in op.active]
    sides = {}
    for key in ("then_branch", "else_branch"):
        graph, inner = op.attribute(key), op.b.nested(key)
        copies: Copies = {
            value: assume_shape(inner.Identity(whole), value).value
            for value, whole in saved.items()
            if value.graph is graph
        }
        seeds = [(y, inner.Identity(dy)) for y, dy in zip(graph.outputs, given, strict=False) if dy]
        sides[key] = inner, _through(op, inner, graph, copies, seeds, sources)
    reached = [value for value in sources if any(value in found for _, found in sides.values())]
    if not reached:
        return None
    for inner, found in sides.values():
        for value in reached:
            inner.output(found.get(value) or zeros_like(inner.wrap(value)))
    branches = {key: inner.graph for key, (inner, _) in sides.items()}
    gradients = dict(zip(reached, op.b.multi("If", len(reached), op.x, **branches), strict=True))
    return [None, *map(gradients.get, outer)]


@gradient_rule("Loop", "Scan")
def loop(op: Forward, *given: Tensor | None) -> Gradients:
    """One Loop over the iterations, last first. It carries gradients, and sums captured values'."""
    b, node, body = op.b, op.node, op.attribute("body")
    outer, saved = captured(node), node.meta.pop(SAVED)
    incoming = {y: dy for y, dy in zip(node.outputs, given, strict=False) if dy}
    scanned = [tie for tie in ties(node) if not tie.carried and tie.reads[0].owner is node]
    stacked = [tie for tie in ties(node) if not tie.carried and tie.reads[0].owner is body]
    sources = [value for value in outer if value in op.active]
    sources += (tie.defined[0] for tie in scanned if tie.reads[0].value() in op.active)
    carried = _live_carried(op, sources, incoming)
    # Identity keeps a tensor that is both scanned and captured from counting twice.
    inputs = [
        _in_order(op, b.Identity(t.reads[0].value()), "input", n) for n, t in enumerate(scanned)
    ]
    trips = b.Squeeze(b.Shape(inputs[0] if inputs else saved[body.inputs[0]], end=1), [0])

    inner = b.nested("body")
    step, going = (
        inner.input(f"{b.prefix}/step", INT64, ()),
        inner.input(f"{b.prefix}/go", BOOL, ()),
    )
    index = inner.wrap(trips - 1) - step
    copies: Copies = {v: one_iteration(inner, whole, index, v).value for v, whole in saved.items()}
    if node.op_type == "Loop":
        copies[body.inputs[1]] = inner.constant(True).value
    for tie, whole in zip(scanned, inputs, strict=True):
        copies[tie.defined[0]] = one_iteration(inner, whole.value, index, tie.defined[0]).value
    seeds = [(y, _input_like(inner, y)) for y in (tie.reads[1].value() for tie in carried)]
    for n, tie in enumerate(stacked):
        if tie.defined[0] in incoming:
            y, whole = tie.reads[0].value(), _in_order(op, incoming[tie.defined[0]], "output", n)
            seeds.append((y, one_iteration(inner, whole.value, index, y)))
    found = _through(op, inner, body, copies, seeds, [*sources, *(t.defined[0] for t in carried)])
    if not found:
        return None

    inner.output(going)
    initial = [incoming.get(t.defined[1]) or zeros_like(b.wrap(t.defined[1])) for t in carried]
    for before in (tie.defined[0] for tie in carried):
        inner.output(found.get(before) or zeros_like(inner.wrap(copies[before] or before)))
    summed = [value for value in outer if value in found]
    for value in summed:
        initial.append(zeros_like(b.wrap(value)))
        adder = inner.noting({marks.SUMS_GRADIENTS: True})
        inner.output(adder.Add(_input_like(inner, value), found[value]))
    sliced = {n: tie for n, tie in enumerate(scanned) if tie.defined[0] in found}
    for tie in sliced.values():
        inner.output(found[tie.defined[0]])
    number = len(initial) + len(sliced)
    results = iter(b.multi("Loop", number, trips, True, *initial, body=inner.graph))

    by_input = {tie.reads[0].position: next(results) for tie in carried}
    by_capture = {value: next(results) for value in summed}
    for n, tie in sliced.items():
        by_input[tie.reads[0].position] = _as_scanned(op, next(results), tie, n)
    return [*map(by_input.get, range(len(node.inputs))), *map(by_capture.get, outer)]


def _live_carried(
    op: Forward, sources: list[ir.Value], incoming: Mapping[ir.Value, Tensor]
) -> list[Tie]:
    """The carried values that, in some iteration, lie between a parameter and the loss."""
    body, everything = op.attribute("body"), ties(op.node)
    carried = [tie for tie in everything if tie.carried and is_real(tie.defined[0])]
    varying = {tie for tie in carried if tie.reads[0].value() in op.active}
    while True:
        active = dependents(body, [*sources, *(tie.defined[0] for tie in varying)])
        if not (more := {tie for tie in carried if tie.reads[1].value() in active} - varying):
            break
        varying |= more
    used = {tie for tie in everything if tie.defined[-1] in incoming}
    while True:
        roots = [tie.reads[-1].value() for tie in used]
        upstream = {*roots, *(value for node in ancestors(roots) for value in reads(node))}
        if not (more := {tie for tie in carried if tie.defined[0] in upstream} - used):
            return [tie for tie in carried if tie in varying and tie in used]
        used |= more


def _input_like(inner: Builder, value: ir.Value) -> Tensor:
    return inner.input(f"{value.name}/grad", inner.wrap(value).dtype, dims_of(value))


def _layout(op: Forward, side: str, n: int, rank: int) -> tuple[int, list[int]]:
    """The axis along which a Scan reads or writes a tensor, and ``[0]`` if it goes backwards."""
    axes, directions = op.attribute(f"scan_{side}_axes"), op.attribute(f"scan_{side}_directions")
    return axes[n] % rank if axes else 0, [0] if directions and directions[n] else []


def _in_order(op: Forward, whole: Tensor, side: str, n: int) -> Tensor:
    """A scanned or stacked tensor, with the iterations along its first axis."""
    if op.node.op_type == "Loop":
        return whole
    axis, backwards = _layout(op, side, n, whole.rank)
    return flip(move_axes(whole, [axis], 0), backwards)


def _as_scanned(op: Forward, last_first: Tensor, tie: Tie, n: int) -> Tensor:
    whole = op.b.wrap(tie.reads[0].value())
    axis, backwards = _layout(op, "input", n, whole.rank)
    shaped = reshape_like(last_first, move_axes(whole, [axis], 0))  # no iterations, no shape
    return move_axes(shaped if backwards else flip(shaped, [0]), [0], axis)


@expansion("If", "Loop", "Scan")
def save_for_backward(op: Forward) -> Gradients:
    if SAVED in op.node.meta:
        return None
    # An item of an outer sequence must be read from its tensor, so that the node captures that.
    for inner in [inner for graph in subgraphs(op.node) for inner in nodes(graph)]:
        if op_name(inner) in ("SequenceAt", "ConcatFromSequence"):
            expand(op.b.model, inner, op.warn)
    infer_missing(op.b.model, op.node)
    if op.node.op_type == "Loop" and (stacking := stack_appended(op)):
        return stacking
    wanted = [tie.defined[0] for tie in ties(op.node) if tie.carried]
    if op.node.op_type == "Loop":
        wanted.append(op.attribute("body").inputs[0])  # whose stack tells the number of iterations
    return with_saved(op.b, op.node, wanted)
