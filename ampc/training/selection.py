"""Choosing what is trained, and keeping the forward model as it was before training began."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import ancestors, name_of, values_by_name
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT, SMALL, detached, dtype_name
from ampc.support.errors import AmpcError, listing
from ampc.support.options.training import ChooseParameters
from ampc.support.patterns import select_aliased
from ampc.training import batch_norm, cautions, losses, parameters
from ampc.training.constants import find_constants
from ampc.training.draft import Draft
from ampc.training.importers import roles, tied_weights
from ampc.training.importers.origins import Recovery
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
    if not imported.gradients:
        _tie_output_layers(model, imported, note)
    named = imported.values_in(model)
    roots = [named[name] for name in imported.roots]
    choice = _choose(model, imported, roots, options, warn)
    if not imported.gradients:
        cautions.report_guesses(choice, imported.origins, options, warn, note)
        cautions.warn_of_frozen_norms(model, choice, roots, warn)
    statistics = [name_of(value) for value in batch_norm.running_statistics(model)]
    changing = _hoist(model, [*choice.trained, *imported.state, *statistics])
    return Draft(
        loss=imported.root,
        forward=_forward_model(model, imported, named[imported.root]),
        parameters={name: detached(changing[name].const_value) for name in choice.trained},
        changing=tuple(changing),
        frozen=tuple(choice.frozen),
        constants=choice.constants,
        origins=imported.origins,
        former=imported.former,
        adapters=imported.adapters,
        source=imported.source,
    )


def _tie_output_layers(model: ir.Model, imported: Imported, note: Callable[[str], None]) -> None:
    recovery = Recovery(model)
    for copy, table in tied_weights.output_layers(model):
        if copy.name not in imported.origins:
            recovery.tie_transposed(copy, table)
    for text in (*imported.notes, *recovery.notes):
        note(text)


def _choose(
    model: ir.Model,
    imported: Imported,
    roots: Sequence[ir.Value],
    options: ChooseParameters,
    warn: Callable[[str], None],
) -> cautions.Choice:
    stored, reached, origins = stored_values(model), parameters.influences(roots), imported.origins
    candidates = {
        name: value
        for name, value in stored.items()
        if value in reached and value.dtype == FLOAT and name not in imported.state
    }
    unset = [
        name_of(value) for value in model.graph.inputs if _looks_stored(model, imported, value)
    ]
    constants: dict[str, str] = {}
    if imported.gradients:
        default = names = list(imported.gradients)
    elif imported.artifacts:
        default, names = list(imported.artifacts.trainable), [*candidates, *unset]
    else:
        constants = find_constants(candidates, origins)
        default, names = [name for name in candidates if name not in constants], list(candidates)
    known = (*stored, *map(name_of, model.graph.inputs), *names)
    aliases = {name: origins[name].aliases if name in origins else () for name in known}
    freezable = dict.fromkeys(imported.absent, ()) | aliases
    frozen = select_aliased(options.freeze, freezable, "the freeze", "weight")
    if not imported.gradients and (missing := [name for name in unset if name not in frozen]):
        raise no_starting_value(missing)
    if not imported.gradients and not imported.artifacts:
        wanted = {name: value for name, value in stored.items() if name not in frozen}
        cut_off = parameters.cut_off(wanted, roots, reached)
        cut_off = cut_off if options.train or imported.adapters is None else {}
        cautions.warn_of_no_gradient(cut_off, origins, options, warn)
    is_whole = not options.train and imported.adapters is None
    unasked = default if is_whole else [name for name in imported.added if name in names]
    trained = _matching(default, unasked, {n: aliases[n] for n in names}, options.train, frozen)
    if missing := [name for name in trained if name not in stored]:
        raise no_starting_value(missing)
    for name in trained:
        _check_start(stored[name])
    choice = cautions.Choice(
        trained={name: stored[name] for name in trained},
        frozen=[name for name in default if name not in trained],
        constants={name: reason for name, reason in constants.items() if name not in trained},
    )
    biases = parameters.weights_by_bias({n: stored[n] for n in default if n in stored})
    cautions.warn_of_lone_biases(biases, aliases, options, warn)
    return choice


def _matching(
    default: Sequence[str],
    unasked: Sequence[str],
    candidates: Mapping[str, Sequence[str]],
    train: Sequence[str],
    frozen: set[str],
) -> list[str]:
    """What is trained. A ``train`` glob reaches past the defaults only if it matches none of them,
    so that ``encoder.*`` leaves the encoder's epsilons alone and ``temperature`` works."""
    chosen = set(unasked)
    for pattern in train:
        matched = select_aliased(
            [pattern], candidates, "the train", "weight that the loss depends on"
        )
        chosen |= matched.intersection(default) or matched
    chosen -= frozen
    if not chosen and frozen:
        raise AmpcError("there is nothing to train: every parameter is frozen")
    if not chosen:
        hint = f"; name any of {listing(candidates)} with --train" if candidates else ""
        raise AmpcError(
            "there is nothing to train: the loss depends on no float32 weight that the model "
            f"stores{hint or '; if its weights are inputs, give their values with --weights'}"
        )
    return [name for name in candidates if name in chosen]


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
