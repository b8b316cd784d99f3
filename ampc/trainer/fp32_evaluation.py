"""Evaluating in fp32 whatever the step's precision: the model as export gives it, and the loss."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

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
from ampc.trainer.export import restore_frozen_weights
from ampc.trainer.step_graphs import hit_counts, switch_to_inference
from ampc.training.loss_model import graft, sources_of


def fp32_evaluation(step: Step, state: Mapping[str, Array]) -> ir.Model:
    """With the outputs of ``step_graphs.evaluation``, and the weights of ``state`` stored."""
    manifest, objective = step.manifest, step.manifest.objective
    if forward.LOSS_KEY not in step.model.metadata_props:
        raise AmpcError("the step does not hold its loss in fp32; compile it again")
    restore_frozen_weights(step)
    if inexact := step.inexact_weights():
        warnings.warn(
            f"the frozen weights {listing(inexact, 3)} are evaluated as rounded to "
            f"{manifest.dtype}; for their exact values, give the model to step.restore",
            AmpcWarning,
            stacklevel=2,
        )
    model, loss = (
        step.forward_model(state),
        forward.unpack(step.model.metadata_props[forward.LOSS_KEY]),
    )
    graph = model.graph
    graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
    normalize(loss)
    normalize(model)
    named, sources = values_by_name(graph), sources_of(loss)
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
