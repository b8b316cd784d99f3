"""Walks a graph backwards, applying each node's rule."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from ampc.autodiff.cross_entropy import cross_entropies
from ampc.autodiff.expand import dequantize_products, expand, infer_missing, refusal
from ampc.autodiff.ranks import reveal_ranks
from ampc.autodiff.shapes import assume_shape, reshape_like, unbroadcast
from ampc.autodiff.table import NO_GRADIENT, RULES, Forward, Joint, as_list
from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.quantization import QUANTIZERS, integer_readers, quantizer_of
from ampc.graph.query import (
    ancestors,
    captured,
    describe,
    element_type,
    name_of,
    op_name,
    reads,
    results,
    values_by_name,
)
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.tensors import FLOATS
from ampc.support.errors import AmpcError, AmpcWarning, did_you_mean, listing

Warn = Callable[[str], None]


class NoGradient(AmpcError):
    """A node that the gradient cannot pass."""

    def __init__(self, node: ir.Node, cause: str) -> None:
        original = marks.lineage(node)[-1]
        part = "" if op_name(original) == op_name(node) else f" (its {op_name(node)})"
        super().__init__(f"cannot differentiate the {describe(original)}{part}: {cause}")
        self.node = node


def _warn(message: str) -> None:
    warnings.warn(message, AmpcWarning, stacklevel=2)


def differentiate(
    model: ir.Model,
    loss: str,
    parameters: Sequence[str],
    *,
    seed: ir.Value | None = None,
    warn: Warn = _warn,
) -> dict[str, ir.Value]:
    """Append the backward pass to a normalized model, and return the parameters' gradients.

    ``seed`` is the loss's own gradient, 1 by default. A parameter that gets no gradient is left
    out. Forward nodes may be replaced by others, whose results keep their names. The caller makes
    the gradients outputs, and prunes.
    """
    dequantize_products(model)
    known = values_by_name(model.graph)
    for name in (loss, *parameters):
        if name not in known:
            raise AmpcError(f"the graph has no tensor {name!r}{did_you_mean(name, known)}")
        if not is_real(known[name]):
            raise AmpcError(f"{name!r} is not a float tensor, so it has no gradient")
    dims = dims_of(known[loss])
    if any(isinstance(dim, int) and dim != 1 for dim in dims or ()):
        raise AmpcError(f"the loss {loss!r} must have one element, but has shape {dims}")
    b = Builder(model, prefix=f"{loss}/grad", notes={marks.ROLE: marks.Role.BACKWARD})
    b.notes[marks.KEEP_FP32] = "holds the loss scale"
    target = b.wrap(known[loss])
    first = b.constant(1.0, target.dtype) if seed is None else b.wrap(seed).cast(target.dtype)
    sources = [known[name] for name in parameters]
    try:
        found = backpropagate(b, [(target.value, reshape_like(first, target))], sources, warn)
    except NoGradient as error:
        upstream = {value for node in ancestors(reads(error.node)) for value in reads(node)}
        upstream.update(reads(error.node))
        cut = listing(name_of(value) for value in sources if value in upstream)
        raise AmpcError(
            f"{error}. That cuts off the parameters {cut}; freeze them, or add a gradient rule"
        ) from None
    return {name_of(value): found[value].value for value in sources if value in found}


def is_real(value: ir.Value) -> bool:
    """Whether a value can have a gradient. One of unknown type might."""
    return element_type(value) in FLOATS or value.type is None


def dependents(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """``sources``, and the values of ``graph`` that vary smoothly with them."""
    active = set(sources)
    for node in graph:
        if _is_active(node, active):
            active.update(filter(is_real, results(node)))
    return active


def _is_active(node: ir.Node, active: set[ir.Value]) -> bool:
    is_open = op_name(node) not in NO_GRADIENT and marks.STOPS_GRADIENT not in node.meta.data
    return is_open and not active.isdisjoint(_differentiated(node))


def _differentiated(node: ir.Node) -> list[ir.Value | None]:
    """What the node's rule gives gradients for: its operands, or what was quantized for it."""
    if (quantizer := quantizer_of(node)) is not None:
        return [quantizer.inputs[0]]
    return [*node.inputs, *captured(node)]


def _require_straight_through(graph: ir.Graph, needed: set[ir.Node], active: set[ir.Value]) -> None:
    """A gradient that ended at a quantizer, and went on along a residual, would be wrong unseen."""
    for node in graph:
        is_passed = op_name(node) in QUANTIZERS and node in needed and node.inputs[0] in active
        if is_passed and (reader := next((n for n in integer_readers(node) if n in needed), None)):
            cause = f"the {describe(reader)} computes with its integers, and has no gradient"
            raise NoGradient(node, cause)


def backpropagate(
    b: Builder, seeds: Sequence[tuple[ir.Value, Tensor]], sources: Sequence[ir.Value], warn: Warn
) -> dict[ir.Value, Tensor]:
    """The gradients of ``sources``, given those of some values in the graph that ``b`` builds."""
    roots = [value for value, _ in seeds]
    _expand_all(b, roots, sources, warn)
    joints = list(cross_entropies(b, ancestors(roots), dependents(b.graph, sources), roots))
    joint_of = {node: joint for joint in joints for node in joint.nodes}
    active = dependents(b.graph, sources)
    forward = list(b.graph)
    gradients: dict[ir.Value, Tensor] = {}
    for root, (_, seed) in zip(roots, seeds, strict=True):
        if root in active:
            _accumulate(b, gradients, root, seed)
    for node in reversed(forward):
        if joint := joint_of.get(node):
            if node is joint.nodes[0]:
                _apply_joint_rule(_builder_for(b, node), joint, gradients)
        elif any(value in gradients for value in node.outputs) and _is_active(node, active):
            op = Forward(node, _builder_for(b, node), active, warn, gradients, roots)
            try:
                _apply_rule(op, gradients)
            except NoGradient as error:  # inside a subgraph
                error.node = node
                raise
            except AmpcError as error:
                raise NoGradient(node, str(error)) from None
    return {value: gradients[value] for value in sources if value in gradients}


def _expand_all(b: Builder, roots: list[ir.Value], sources: Sequence[ir.Value], warn: Warn) -> None:
    """Rewrite what lies between ``sources`` and ``roots`` into ops that have rules."""
    while True:
        active = dependents(b.graph, sources)
        needed = ancestors(root for root in roots if root in active)
        replaced: dict[ir.Value, ir.Value] = {}
        has_new_ranks = False
        for node in list(b.graph):
            if node in needed and _is_active(node, active):
                has_new_ranks |= reveal_ranks(b.model, node)
            if replaced or has_new_ranks:
                infer_missing(b.model, node)
            try:
                if node in needed and _is_active(node, active):
                    replaced |= expand(b.model, node, warn, active)
            except AmpcError as error:
                raise NoGradient(node, str(error)) from None
        if not (replaced or has_new_ranks):
            _require_straight_through(b.graph, needed, active)
            return
        roots[:] = [replaced.get(root, root) for root in roots]


def _builder_for(b: Builder, node: ir.Node) -> Builder:
    return Builder(b.model, b.graph, prefix=f"{name_of(node)}/grad", notes=_notes(node))


def _notes(node: ir.Node) -> dict[str, Any]:
    notes: dict[str, Any] = {marks.ROLE: marks.Role.BACKWARD, marks.ORIGINS: marks.lineage(node)}
    if marks.ON_LOGITS in node.meta:
        notes[marks.ON_LOGITS] = True
    if marks.KEEP_FP32 in node.meta:
        return {**notes, marks.KEEP_FP32: node.meta[marks.KEEP_FP32]}
    if all(_is_single(value) for value in (*reads(node), *results(node))):
        return {**notes, marks.KEEP_FP32: "holds the loss scale"}  # 65536 is past fp16's range
    return notes


def _is_single(value: ir.Value) -> bool:
    dims = static_dims(value)
    return dims is not None and math.prod(dims) == 1


def _apply_rule(op: Forward, gradients: dict[ir.Value, Tensor]) -> None:
    node, b = op.node, op.b
    rule = RULES.get(op_name(node))
    if rule is None:
        raise AmpcError(refusal(b.model, node))
    incoming = [
        assume_shape(b.wrap(gradients[value]), value) if value in gradients else None
        for value in node.outputs
    ]
    while incoming[-1] is None:
        incoming.pop()
    if len(incoming) > 1:
        try:
            inspect.signature(rule.body).bind(op, *incoming)
        except TypeError:
            name = node.outputs[len(incoming) - 1].name
            raise AmpcError(f"its rule does not cover the result {name!r}") from None
    operands = _differentiated(node)
    outgoing = as_list(rule.body(op, *incoming))
    if len(outgoing) > len(operands):
        raise AmpcError(f"its rule gave {len(outgoing)} gradients for {len(operands)} operands")
    for value, gradient in zip(operands, outgoing, strict=False):
        if value is not None and gradient is not None and value in op.active:
            if rule.broadcasts and not _decides_shape(node, value):
                gradient = unbroadcast(assume_shape(b.wrap(gradient), op.y.value), b.wrap(value))
            _accumulate(b, gradients, value, gradient)


def _apply_joint_rule(b: Builder, joint: Joint, gradients: dict[ir.Value, Tensor]) -> None:
    incoming = [b.wrap(gradients[value]) if value in gradients else None for value in joint.results]
    if any(incoming):
        _accumulate(b, gradients, joint.operand, joint.rule(b, *incoming))


def _decides_shape(node: ir.Node, value: ir.Value) -> bool:
    """Whether all other operands are scalars, which settles it even where no rank is known."""
    return all(other is value or dims_of(other) == () for other in reads(node))


def _accumulate(b: Builder, gradients: dict[ir.Value, Tensor], of: ir.Value, part: Tensor) -> None:
    if of.dtype is not None and part.dtype != of.dtype:
        raise AmpcError(f"the gradient of {of.name!r} is {part.dtype}, not {of.dtype}")
    assume_shape(part, of)
    if of in gradients:
        part = assume_shape(b.noting({marks.SUMS_GRADIENTS: True}).Add(gradients[of], part), of)
    gradients[of] = part
