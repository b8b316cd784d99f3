"""Attaching the loss, and giving the graph the inputs and outputs of a step in the making."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name, prune
from ampc.graph.query import name_of, produced_by, values_by_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, detached
from ampc.step.manifest import Objective
from ampc.support.errors import AmpcError
from ampc.support.options.training import AttachLoss
from ampc.training import batch_norm, losses
from ampc.training.draft import Draft
from ampc.training.importers import roles
from ampc.training.importers.adopt import adopt_backward, own_output
from ampc.training.importing import Imported


def attach_loss(
    model: ir.Model,
    imported: Imported,
    draft: Draft,
    options: AttachLoss,
    warn: Callable[[str], None],
) -> None:
    """Write out the loss and the norms, and leave as outputs all that ``draft`` names."""
    graph, b = model.graph, Builder(model, prefix="training")
    objective = _objective(imported, options)
    gradients, state, named = imported.gradients, imported.state, imported.values_in(model)
    changing = {name: graph.initializers[name] for name in draft.changing}
    # Rewrites replace values, and keep only the names of outputs.
    others = [] if objective else [name_of(v) for v in graph.outputs if v.producer()]
    roots = dict.fromkeys([draft.loss, *gradients.values(), *state.values()])
    graph.outputs[:] = [named[name] for name in dict.fromkeys([*others, *roots])]
    graph.inputs.extend(changing.values())
    prune(graph)

    pending = batch_norm.decompose_norms(model)
    _write_loss(model, draft, objective, bool(gradients), warn)
    named = values_by_name(graph)
    draft.kept_outputs = tuple(name for name in others if name not in roots)
    for name, output in state.items():
        is_shared = output == draft.loss or output in draft.state.values()
        draft.state[name] = own_output(b, named[output], f"{name}/next", is_shared)
    for name, tensor in pending.items():
        if name in changing and name in named and name not in draft.state:
            draft.state[name] = b.output(tensor, f"{name}/next").name
    draft.starts = {name: detached(changing[name].const_value) for name in draft.state}
    if gradients:
        adopt_backward(b, draft, {name: named[g] for name, g in gradients.items()}, warn)
    named = values_by_name(graph)
    prediction = [draft.objective.prediction] if draft.objective else []
    denominator = [draft.denominator] if draft.denominator else []
    outputs = (
        *(name for name in others if name in (draft.loss, *draft.kept_outputs)),
        *(draft.loss, *draft.gradients.values(), *draft.state.values()),
        *prediction,
        *denominator,
    )
    graph.outputs[:] = [named[name] for name in dict.fromkeys(outputs)]
    is_fed = {*draft.parameters, *draft.state}
    graph.inputs[:] = [v for v in graph.inputs if v.const_value is None or v.name in is_fed]
    prune(graph)
    meta = model.meta
    meta[marks.PARAMETERS] = () if draft.own_update else tuple(draft.parameters)
    meta[marks.ANY_TYPE_OUTPUTS] = tuple(n for n in prediction if n not in draft.kept_outputs)


def _objective(imported: Imported, options: AttachLoss) -> Objective | None:
    """The loss to build, if the model does not compute its own."""
    kind, prediction = imported.loss_kind, imported.root
    if kind == losses.CROSS_ENTROPY:
        ignored = losses.IGNORE_INDEX if options.ignore_index is None else options.ignore_index
        return Objective(kind, prediction, losses.LABELS, ignored, options.label_smoothing)
    if options.ignore_index is not None or options.label_smoothing:
        raise AmpcError("ignore_index and label_smoothing need the loss cross_entropy:OUTPUT")
    return None if kind is None else Objective(kind, prediction, losses.LABELS)


def _write_loss(
    model: ir.Model,
    draft: Draft,
    objective: Objective | None,
    has_gradients: bool,
    warn: Callable[[str], None],
) -> None:
    """``draft.loss`` names the prediction so far, if the loss is a built-in one."""
    b = Builder(model, prefix="loss", notes=losses.NOTES)
    named = values_by_name(model.graph)
    value, count = named[draft.loss], None
    if objective is not None:
        if produced_by(value, "Softmax", "Sigmoid") and objective.kind not in ("mse", "l1"):
            warn(f"{value.name!r} holds probabilities, and the loss expects logits")
        loss, count, draft.objective = losses.attach_loss(model, objective, value)
        draft.loss = b.output(loss, "loss").name
    elif not has_gradients and (known := losses.recognize_loss(value)):
        count, draft.objective = losses.rebuild_loss(model, value, known), known
    else:
        roles.mark_loss(value)
        divisor = roles.find_denominator(value, (named[name] for name in draft.parameters))
        count = None if divisor is None else b.wrap(divisor)
        if dims_of(value) != () or value.dtype != FLOAT:
            scalar = b.Reshape(b.wrap(value).cast(FLOAT), []).value
            hand_over_name(model, value, scalar, "/given")
    draft.denominator = None if count is None else count.name
