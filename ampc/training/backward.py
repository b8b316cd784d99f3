"""Giving a draft its gradients, multiplied by the loss scale."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ampc.autodiff import differentiate
from ampc.autodiff.table import RULES, has_built_in_rule
from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, hand_over_name, keep_outputs, prune
from ampc.graph.query import name_of, op_name, values_by_name
from ampc.graph.tensors import FLOAT
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import journal_of
from ampc.rewrite.rule import of_stage
from ampc.rewrite.simplify.heads import FORWARD
from ampc.support.errors import AmpcError, listing
from ampc.training.draft import Draft
from ampc.training.scaled_backward import keep_sums_exact, protect_seed, scale_gradients
from ampc.training.sizes import settle_sizes
from ampc.training.stopping import stops_in


def add_backward(model: ir.Model, draft: Draft, scaled: bool, warn: Callable[[str], None]) -> None:
    stops = stops_in(model.graph, draft)
    settle_sizes(model, draft.loss, list(draft.parameters))
    _simplify_forward(model)
    seed = _add_scale(model, draft) if scaled else None
    found = differentiate(model, draft.loss, list(draft.parameters), seed=seed, warn=warn)
    for node in stops:
        del node.meta[marks.STOPS_GRADIENT]
    if not found:
        raise AmpcError(f"no gradient reaches {listing(draft.parameters)} from the loss")
    if unreached := [name for name in draft.parameters if name not in found]:
        warn(f"no gradient reaches {listing(unreached)}, which will not be trained")
        for name in unreached:
            del draft.parameters[name]
            model.graph.inputs.remove(model.graph.initializers[name])
        model.meta[marks.PARAMETERS] = tuple(draft.parameters)
    b = Builder(model, prefix="gradients", notes={marks.ROLE: marks.Role.BACKWARD})
    for name, gradient in found.items():
        producer = gradient.producer()
        if producer is not None and marks.role(producer) is not marks.Role.BACKWARD:
            gradient = b.Identity(gradient).value  # a forward value keeps its name
        draft.gradients[name] = b.output(b.wrap(gradient), f"{name}_grad").name
    prune(model.graph)


def _simplify_forward(model: ir.Model) -> None:
    driver = Driver(model, of_stage(FORWARD), journal_of(model))
    driver.scope.spoken_for = {
        node: "has a gradient rule of yours"
        for node in model.graph
        if op_name(node) in RULES and not has_built_in_rule(node)
    }
    driver.sweep()


def scale_backward(model: ir.Model, draft: Draft, scaled: bool) -> None:
    graph = model.graph
    if draft.scale is not None and not scaled:  # what is left of the input is the constant 1
        graph.inputs.remove(graph.initializers[draft.scale])
        draft.scale = None
    if draft.scale is None and scaled:
        named = values_by_name(graph)
        gradients = [named[name] for name in draft.gradients.values()]
        scale_gradients(model, gradients, _add_scale(model, draft))
    named = values_by_name(graph)
    if draft.scale is not None:
        protect_seed(graph, named[draft.scale])
    if draft.own_update:
        _reconnect_update(model, draft)
    else:
        names = draft.gradients.values()
        free = [name for name in names if not (draft.master_grad and keep_sums_exact(named[name]))]
        model.meta[marks.ANY_TYPE_OUTPUTS] = (*model.meta.get(marks.ANY_TYPE_OUTPUTS, ()), *free)


def _add_scale(model: ir.Model, draft: Draft) -> ir.Value:
    """Until the step is finished, it is 1 unless fed, so calibration sees true gradients."""
    scale = Builder(model).input("loss_scale", FLOAT, []).value
    scale.const_value = ir.Tensor(np.ones((), np.float32), name=scale.name)
    model.graph.register_initializer(scale)
    draft.scale = name_of(scale)
    return scale


def _reconnect_update(model: ir.Model, draft: Draft) -> None:
    """Have the model's own update read the gradients, unscaled in fp32."""
    graph, named = model.graph, values_by_name(model.graph)
    b = Builder(model, prefix="unscale", notes={marks.ROLE: marks.Role.UPDATE})
    for name, stand_in in draft.own_update.items():
        gradient = b.wrap(named[draft.gradients[name]])
        if draft.master_grad:
            keep_sums_exact(gradient.value)
        if draft.scale is not None:
            gradient = b.output(gradient / named[draft.scale])
        named[stand_in].replace_all_uses_with(gradient.value)
        graph.inputs.remove(named[stand_in])
        draft.own_update[name] = gradient.name
    graph.sort()


def standalone_gradients(model: ir.Model, draft: Draft, scale: float) -> ir.Model:
    """A copy of a model after the cast pass that gives its loss and unscaled fp32 gradients."""
    copy = copy_model(model)
    named, b = values_by_name(copy.graph), Builder(copy, prefix="unscale")
    if draft.scale is not None:
        named[draft.scale].const_value = ir.Tensor(np.array(scale, np.float32), name=draft.scale)
    outputs = [named[draft.loss]]
    for name in draft.gradients.values():
        gradient = b.wrap(named[name]).cast(FLOAT)
        if draft.scale is not None:
            gradient = gradient / named[draft.scale]
        if gradient.value is not named[name]:
            hand_over_name(copy, named[name], gradient.value, "/scaled")
        outputs.append(gradient.value)
    keep_outputs(copy.graph, outputs)
    return copy
