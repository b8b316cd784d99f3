"""Choosing what is trained, and keeping the forward model as it was before training began."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import ancestors, name_of, values_by_name
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT, SMALL, detached, dtype_name
from ampc.support.errors import AmpcError, listing
from ampc.support.options.training import ChooseParameters
from ampc.support.patterns import select
from ampc.training import batch_norm, losses, parameters
from ampc.training.draft import Draft
from ampc.training.importers import roles, tied_weights
from ampc.training.importing import Imported, no_starting_value
from ampc.training.weights import hoist, stored_values


def choose_parameters(
    model: ir.Model,
    imported: Imported,
    options: ChooseParameters,
    warn: Callable[[str], None],
    note: Callable[[str], None],
) -> Draft:
    """A draft whose ``loss`` is still the prediction, if a loss is to be attached."""
    root = imported.values_in(model)[imported.root]
    if not imported.gradients:
        tied_weights.tie_transposed_copies(model, note)
    trained, frozen = _trained_and_frozen(model, imported, root, options, warn)
    statistics = [name_of(value) for value in batch_norm.running_statistics(model)]
    changing = _hoist(model, [*trained, *imported.state, *statistics])
    return Draft(
        loss=name_of(root),
        forward=_forward_model(model, imported, root),
        parameters={name: detached(changing[name].const_value) for name in trained},
        changing=tuple(changing),
        frozen=tuple(frozen),
        source=imported.source,
    )


def _trained_and_frozen(
    model: ir.Model,
    imported: Imported,
    root: ir.Value,
    options: ChooseParameters,
    warn: Callable[[str], None],
) -> tuple[list[str], list[str]]:
    stored, reached = stored_values(model), parameters.influences(root)
    candidates = {
        name: value
        for name, value in stored.items()
        if value in reached and value.dtype == FLOAT and name not in imported.state
    }
    unset = [
        name_of(value) for value in model.graph.inputs if _looks_stored(model, imported, value)
    ]
    cut_off = []
    if imported.gradients:
        default = names = list(imported.gradients)
    elif imported.artifacts:
        default, names = list(imported.artifacts.trainable), [*candidates, *unset]
    else:
        default, names = parameters.default_parameters(candidates), list(candidates)
        cut_off = parameters.cut_off(stored, root, reached)
    known = [*stored, *map(name_of, model.graph.inputs)]
    frozen = select(options.freeze, known, "the freeze", "weight")
    if not imported.gradients and (missing := [name for name in unset if name not in frozen]):
        raise no_starting_value(missing)
    if not options.train and (cut_off := [name for name in cut_off if name not in frozen]):
        warn(
            f"no gradient reaches {listing(cut_off)}, past integers or rounding, "
            "so they are not trained"
        )
    trained = parameters.choose(default, names, options.train, frozen)
    if missing := [name for name in trained if name not in stored]:
        raise no_starting_value(missing)
    for name in trained:
        _check_start(stored[name])
    return trained, [name for name in default if name not in trained]


def _looks_stored(model: ir.Model, imported: Imported, value: ir.Value) -> bool:
    """Whether an input with no value must be a weight rather than part of the batch."""
    if imported.artifacts and value.name in imported.artifacts.trainable:
        return True
    if not imported.artifacts and not imported.has_weights_file:
        return False
    is_fixed = static_dims(value) is not None and value is not model.graph.inputs[0]
    return is_fixed and parameters.is_layer_weight(value)


def _hoist(model: ir.Model, names: Sequence[str]) -> dict[str, ir.Value]:
    """Bring these, where stored, and all large weights into the main graph."""
    stored = stored_values(model)
    hoisted = {name: hoist(model, stored.pop(name)) for name in names if name in stored}
    for value in stored.values():
        if value.const_value is not None and value.const_value.size > SMALL:
            hoist(model, value)
    return hoisted


def _forward_model(model: ir.Model, imported: Imported, root: ir.Value) -> ir.Model:
    forward = copy_model(model)
    graph = forward.graph
    named = values_by_name(graph)
    if imported.gradients:
        own = imported.values_in(model)
        gradients = [own[name] for name in imported.gradients.values()]
        updates = [own[name] for name in imported.state.values()]
        late = roles.descendants(model.graph, gradients)
        late |= ancestors(gradients) - ancestors([root])
        early = [value for value in model.graph.outputs if value.producer() not in late]
        kept = [v for v in early if v not in (*gradients, *updates)]
        keep_outputs(graph, (named[name_of(value)] for value in (root, *kept)))
    elif imported.artifacts and (known := losses.recognize_loss(root)):
        keep_outputs(graph, [named[known.prediction], *graph.outputs[1:]])
    graph.inputs.extend(
        graph.initializers[n] for n in imported.overridable if n in graph.initializers
    )
    return forward


def _check_start(value: ir.Value) -> None:
    tensor = value.const_value
    assert tensor is not None
    if tensor.dtype != FLOAT:
        kind = dtype_name(tensor.dtype)
        raise AmpcError(f"the parameter {value.name!r} is {kind}; compile the float32 model")
    if tensor.size == 0 or not math.isfinite(float(np.abs(tensor.numpy()).max())):
        raise AmpcError(f"the parameter {value.name!r} is empty, or starts with inf or NaN")
