"""Evaluating in fp32 whatever the step's precision: the model as export gives it, and the loss."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name, keep_outputs
from ampc.graph.normalize import normalize
from ampc.graph.opset import opset_of, raise_opset
from ampc.graph.query import values_by_name
from ampc.graph.tensors import Array
from ampc.step import forward
from ampc.step.step import Step
from ampc.support.errors import AmpcError, AmpcWarning, listing
from ampc.targets import find_target
from ampc.trainer.export import restore_frozen_weights
from ampc.trainer.step_graphs import hit_counts, switch_to_inference
from ampc.training.empty_cache import empty_cache
from ampc.training.importing import move_to_opset
from ampc.training.loss_model import graft, sources_of


def fp32_model(step: Step, state: Mapping[str, Array], needed: Collection[str]) -> ir.Model:
    """The forward model with the weights of ``state`` and the step's inputs, normalized."""
    restore_frozen_weights(step)
    if inexact := step.inexact_weights():
        warnings.warn(
            f"the frozen weights {listing(inexact, 3)} are evaluated as rounded to "
            f"{step.manifest.dtype}; for their exact values, give the model to step.restore",
            AmpcWarning,
            stacklevel=3,
        )
    model = step.forward_model(state)
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.const_value is None]
    normalize(model)
    if step.manifest.empty_cache:
        move_to_opset(model, find_target(step.manifest.target).opsets.complete)
        empty_cache(model, needed)
    return model


def fp32_evaluation(step: Step, state: Mapping[str, Array]) -> ir.Model:
    """With the outputs of ``step_graphs.evaluation``, and the weights of ``state`` stored."""
    manifest, objective = step.manifest, step.manifest.objective
    if forward.LOSS_KEY not in step.model.metadata_props:
        raise AmpcError("the step does not hold its loss in fp32; compile it again")
    loss = forward.unpack(step.model.metadata_props[forward.LOSS_KEY])
    normalize(loss)
    sources = sources_of(loss)
    model = fp32_model(step, state, set(sources.values()))
    graph = model.graph
    named = values_by_name(graph)
    # As outputs, these keep their names while the opset rises.
    graph.outputs[:] = dict.fromkeys(named[name] for name in sources.values())
    raise_opset(model, opset_of(loss))
    named = values_by_name(graph)
    results = graft(model, loss, {own: named[name] for own, name in sources.items()})
    b, outputs = Builder(model, prefix="ampc/evaluation"), []
    for name in filter(None, (manifest.loss, manifest.denominator)):
        outputs.append(b.Identity(results[name]).value)
        if namesake := values_by_name(graph).get(name):
            hand_over_name(model, namesake, outputs[-1], "/given")
        outputs[-1].name = name
    if objective is not None and objective.has_classes:
        scores, labels = results[objective.prediction], results[objective.labels]
        outputs.append(hit_counts(model, objective, scores, labels))
    keep_outputs(graph, outputs)
    switch_to_inference(model)
    keep_outputs(graph, list(graph.outputs))
    return model
