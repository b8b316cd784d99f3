"""Attaching the loss, and giving the graph the inputs and outputs of a step in the making."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name, prune
from ampc.graph.query import ancestors, name_of, op_name, operands, values_by_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, detached
from ampc.step.manifest import CAUSAL_LM, CROSS_ENTROPY, Objective
from ampc.support.errors import AmpcError
from ampc.support.options.training import AttachLoss
from ampc.training import batch_norm, losses
from ampc.training.draft import Draft
from ampc.training.importers import roles
from ampc.training.importers.adopt import adopt_backward, own_output
from ampc.training.importing import Imported
from ampc.training.loss_model import append_loss_model, extract_loss
from ampc.training.stopping import stop_gradients
from ampc.training.weighing import Weighing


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
    in_forward = values_by_name(draft.forward.graph)
    given = {
        value: name
        for name, value in values_by_name(graph).items()
        if name in in_forward and (value.producer() or name in draft.changing)
    }
    if imported.loss_model is not None:
        draft.loss = append_loss_model(model, imported.loss_model).name
    if options.stop_gradient:
        if imported.gradients:
            raise AmpcError("stop_gradient cannot change the model's own backward pass")
        stop_gradients(model, draft, options.stop_gradient)
    gradients, state, named = imported.gradients, imported.state, imported.values_in(model)
    changing = {name: graph.initializers[name] for name in draft.changing}
    # Rewrites replace values, and keep only the names of outputs.
    is_added = objective is not None or imported.loss_model is not None
    others = [] if is_added else [name_of(v) for v in graph.outputs if v.producer()]
    roots = dict.fromkeys([draft.loss, *gradients.values(), *state.values()])
    graph.outputs[:] = [named[name] for name in dict.fromkeys([*others, *roots])]
    graph.inputs.extend(changing.values())
    prune(graph)

    _write_loss(model, draft, objective, options, bool(gradients), warn)
    draft.loss_graph = _loss_graph(model, draft, given)
    pending = batch_norm.decompose_norms(model)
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
    judged = [*filter(None, [draft.objective]), *draft.terms]
    prediction = [term.prediction for term in judged]
    denominator = [draft.denominator] if draft.denominator else []
    # The Trainer reads these, though the loss may not, or not once it is simplified.
    labels = [term.labels for term in judged if not named[term.labels].is_graph_input()]
    upstream = ancestors([named[draft.loss]])
    apart = [name for name in denominator if named[name].producer() not in upstream]
    draft.kept_outputs = tuple(dict.fromkeys([*draft.kept_outputs, *labels, *apart]))
    outputs = (
        *(name for name in others if name in (draft.loss, *draft.kept_outputs)),
        *(draft.loss, *draft.gradients.values(), *draft.state.values()),
        *prediction,
        *denominator,
        *labels,
    )
    graph.outputs[:] = [named[name] for name in dict.fromkeys(outputs)]
    is_fed = {*draft.parameters, *draft.state}
    graph.inputs[:] = [v for v in graph.inputs if v.const_value is None or v.name in is_fed]
    prune(graph)
    meta = model.meta
    meta[marks.PARAMETERS] = () if draft.own_update else tuple(draft.parameters)
    meta[marks.ANY_TYPE_OUTPUTS] = tuple(n for n in prediction if n not in draft.kept_outputs)


def _loss_graph(model: ir.Model, draft: Draft, given: dict[ir.Value, str]) -> ir.Model:
    """For evaluation in fp32. ``given`` has the names that values have in the forward model."""
    scored = (draft.objective.prediction, draft.objective.labels) if draft.objective else ()
    outputs = [name for name in (draft.loss, draft.denominator, *scored) if name]
    return extract_loss(model, outputs, {name_of(v): name for v, name in given.items() if v.graph})


def _objective(imported: Imported, options: AttachLoss) -> Objective | None:
    """The loss to build, if the model does not compute its own."""
    kind, prediction = imported.loss_kind, imported.root
    if kind in (CROSS_ENTROPY, CAUSAL_LM):
        ignored = losses.IGNORE_INDEX if options.ignore_index is None else options.ignore_index
        smoothing, axis = options.label_smoothing, options.class_axis
        return Objective(kind, prediction, losses.LABELS, ignored, smoothing, class_axis=axis)
    needs = "need the loss cross_entropy:OUTPUT or causal_lm:OUTPUT"
    if options.ignore_index is not None or options.label_smoothing:
        raise AmpcError(f"ignore_index and label_smoothing {needs}")
    if options.class_axis != -1 or options.class_weights:
        raise AmpcError(f"class_axis and class_weights {needs}")
    return None if kind is None else Objective(kind, prediction, losses.LABELS)


def _write_loss(
    model: ir.Model,
    draft: Draft,
    objective: Objective | None,
    options: AttachLoss,
    has_gradients: bool,
    warn: Callable[[str], None],
) -> None:
    """``draft.loss`` names the prediction so far, if the loss is a built-in one."""
    b = Builder(model, prefix="loss", notes=losses.NOTES)
    named = values_by_name(model.graph)
    value = named[draft.loss]
    weighing = Weighing(b, [named[name] for name in draft.parameters])
    draft.unsplittable = weighing.mixing(value)
    for logits in _taken_for_logits(model.graph, value, objective):
        if source := losses.probabilities_behind(logits):
            warn(
                f"{logits.name!r} holds probabilities, and the loss expects logits; "
                f"give it {operands(source)[0].name!r}, the input of the {source.op_type}"
            )
    if objective is not None:
        weights = options.class_weights
        loss, count, draft.objective = losses.attach_loss(model, objective, value, weights)
        count = count or weighing.elements(value)
        draft.loss = b.output(loss, "loss").name
    elif not has_gradients and (known := losses.recognize_loss(value)):
        count, draft.objective = losses.rebuild_loss(model, value, known), known
    else:
        roles.mark_loss(value)
        count, reason = weighing.own_loss(value)
        draft.unsplittable = reason or draft.unsplittable
        terms, last = losses.class_losses(model.graph, value), value.producer()
        while last is not None and op_name(last) == "Identity":
            last = operands(last)[0].producer()
        draft.objective = terms.pop(last, None) if last else None
        draft.terms = tuple(terms.values())
        if dims_of(value) != () or value.dtype != FLOAT:
            scalar = b.Reshape(b.wrap(value).cast(FLOAT), []).value
            hand_over_name(model, value, scalar, "/given")
    draft.denominator = None if count is None else count.name


def _taken_for_logits(
    graph: ir.Graph, root: ir.Value, objective: Objective | None
) -> list[ir.Value]:
    if objective is not None:
        return [] if objective.kind in ("mse", "l1") else [root]
    upstream = ancestors([root])
    readers = [n for n in graph if op_name(n) in ("SoftmaxCrossEntropyLoss", "LogSoftmax")]
    return [operands(node)[0] for node in readers if node in upstream]
