"""The graphs that a Trainer runs, cut from a step."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import (
    keep_outputs,
    prune,
    remove_node,
    replace_value,
    set_attribute,
    set_inputs,
)
from ampc.graph.query import (
    ancestors,
    attribute,
    name_of,
    nodes,
    op_name,
    operands,
    produced_by,
    values,
    values_by_name,
)
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT, scalar_constant
from ampc.rewrite.legalize import write_out_unsupported
from ampc.rewrite.pieces import limit_pieces
from ampc.runtime.devices import Device
from ampc.step.manifest import STEP_COUNT, Manifest, Objective
from ampc.step.step import Step
from ampc.training.losses import targets

HITS = "ampc/hits"
"""An output of ``evaluation`` for cross-entropy: right predictions, and labels that count."""

VERDICT = "ampc/verdict"
"""An output of the update, which one copy brings to the host: whether a gradient overflowed, the
gradient's norm, and the next loss scale."""


def kept_on_overflow(manifest: Manifest) -> set[str]:
    """The state inputs that a skipped step leaves as they are."""
    kept = {span.tensor for _, span in manifest.held()} | set(manifest.statistics.values())
    return kept | {name for role, name in manifest.counters.items() if role == STEP_COUNT}


def fitted(model: ir.Model, device: Device) -> ir.Model:
    """``model`` within the device's limits, even if the step was made for another target."""
    if not device.emulates:
        write_out_unsupported(model, device.target)
        limit_pieces(model, device.target.limits)
    return model


def whole_step(step: Step) -> ir.Model:
    manifest = step.manifest
    outputs = (manifest.loss, manifest.found_inf, manifest.grad_norm, *manifest.state.values())
    return with_verdict(_ungated(step.cut(filter(None, outputs)), manifest), manifest)


def update_half(step: Step) -> ir.Model:
    return with_verdict(_ungated(step.update_graph(), step.manifest), step.manifest)


def with_verdict(model: ir.Model, manifest: Manifest) -> ir.Model:
    """Add the output ``VERDICT``, in place of the outputs that only it needs."""
    graph, b = model.graph, Builder(model, prefix=VERDICT)
    named = values_by_name(graph)
    next_scale = manifest.state.get(manifest.loss_scale or "")
    parts = [
        b.Reshape(b.wrap(named[name]).cast(FLOAT), [1]) if name else b.constant([otherwise])
        for name, otherwise in (
            (manifest.found_inf, 0.0),
            (manifest.grad_norm, 0.0),
            (next_scale, 1.0),
        )
    ]
    b.output(b.Concat(*parts, axis=0), VERDICT)
    unwanted = (manifest.found_inf, manifest.grad_norm)
    graph.outputs[:] = [value for value in graph.outputs if value.name not in unwanted]
    return model


def _ungated(model: ir.Model, manifest: Manifest) -> ir.Model:
    """Drop each ``Where(finite, new, old)`` that serves only to keep the state on a skipped step.

    The Trainer gets the same effect by not swapping the buffers of ``kept_on_overflow``.
    """
    graph = model.graph
    negation = produced_by(values_by_name(graph).get(manifest.found_inf or ""), "Not")
    if negation is None:
        return model
    discarded = {manifest.state[name] for name in kept_on_overflow(manifest)}
    still_read = ancestors(value for value in graph.outputs if value.name not in discarded)
    finite = operands(negation)[0]
    for gate in finite.consumers():
        if op_name(gate) == "Where" and gate.graph is graph and gate not in still_read:
            condition, new, _ = operands(gate)
            shape = static_dims(new)
            if condition is finite and shape is not None and shape == static_dims(gate.outputs[0]):
                readers = gate.outputs[0].consumers()
                replace_value(model, gate.outputs[0], new)
                remove_node(gate)
                for product in readers if scalar_constant(new) == 1 else ():
                    if op_name(product) == "Mul" and product.inputs[1] is new:
                        replace_value(model, product.outputs[0], operands(product)[0])
    prune(graph)
    return model


def at_inference(step: Step) -> ir.Model:
    """A copy of the step whose forward pass is not in training mode. The caller cuts it down."""
    model = step.cut(map(name_of, step.model.graph.outputs))
    for name, stand_in in step.manifest.at_inference.items():
        _substitute(model, name, stand_in)
    switch_to_inference(model)
    return model


def evaluation(step: Step) -> ir.Model:
    """The forward pass at inference, in the step's precision."""
    manifest, objective, model = step.manifest, step.manifest.objective, at_inference(step)
    wanted = [name for name in (manifest.loss, manifest.denominator) if name]
    if objective is not None and objective.has_classes:
        named = values_by_name(model.graph)
        scores, labels = named[objective.prediction], named[objective.labels]
        wanted.append(name_of(hit_counts(model, objective, scores, labels)))
    named = values_by_name(model.graph)
    keep_outputs(model.graph, (named[name] for name in wanted))
    return model


def _substitute(model: ir.Model, name: str, stand_in: str) -> None:
    """Names stay as they are, since one substitute may stand on another."""
    named = {name_of(value): value for value in values(model.graph)}
    node = named[name].producer() if name in named else None
    if node is not None and stand_in in named:
        b = Builder(model, before=node)
        new = b.wrap(named[stand_in]).cast(b.wrap(named[name]).dtype)
        node.op_type = "Identity"
        node.attributes.clear()
        set_inputs(node, [new.value])


def hit_counts(
    model: ir.Model, objective: Objective, prediction: ir.Value, given: ir.Value
) -> ir.Value:
    """Add the output ``HITS``, for a prediction and its labels."""
    b = Builder(model, prefix="ampc/accuracy")
    scores, labels = b.wrap(prediction), b.wrap(given)
    guessed = b.ArgMax(scores.cast(FLOAT), axis=objective.class_axis, keepdims=0)
    if labels.dtype.is_floating_point():  # a probability for each class
        labels = b.ArgMax(labels.cast(FLOAT), axis=-1, keepdims=0)
    labels = b.Reshape(targets(b, objective, labels), b.Shape(guessed))
    ignored = objective.ignore_index
    counted = b.Equal(labels, labels) if ignored is None else ~b.Equal(labels, ignored)
    masks = (b.Equal(guessed, labels) & counted, counted)
    counts = [b.ReduceSum(b.Reshape(mask.cast(FLOAT), [-1])) for mask in masks]
    return b.output(b.Concat(*counts, axis=0), HITS).value


def switch_to_inference(model: ir.Model) -> None:
    """Turn Dropout off, and make BatchNormalization use its running statistics."""
    for node in nodes(model.graph):
        if op_name(node) == "Dropout":
            node.resize_inputs(1)
        elif op_name(node) == "BatchNormalization" and len(node.outputs) > 1:
            running = operands(node)[3:5] * 2  # before opset 14 there were saved statistics too
            for updated, stored in zip(node.outputs[1:], running, strict=False):
                if updated.name and (updated.uses() or updated.is_graph_output()):
                    replace_value(model, updated, stored)
            node.resize_outputs(1)
        if op_name(node) == "BatchNormalization" and attribute(node, "training_mode"):
            set_attribute(node, "training_mode", 0)


def weighted_sum(shapes: Iterable[tuple[int, ...]]) -> ir.Model:
    """``sum_N = keep * mean_N + share * new_N``. Each sum may be written over its mean."""
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="mean"), ir_version=10)
    b = Builder(model)
    keep, share = b.input("keep", FLOAT, []), b.input("share", FLOAT, [])
    for index, shape in enumerate(shapes):
        mean, new = b.input(f"mean_{index}", FLOAT, shape), b.input(f"new_{index}", FLOAT, shape)
        b.output(keep * mean + share * new, f"sum_{index}")
    return model
