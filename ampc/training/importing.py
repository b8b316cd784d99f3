"""Reading a model for training: its weights, its loss, and its own gradients and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.io.load import SOURCES
from ampc.graph.opset import obstacle, raise_opset
from ampc.graph.query import name_of, values_by_name
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import FLOATS, LOW
from ampc.graph.widening import has_low_weights, widen
from ampc.step import manifest
from ampc.step.former import Former
from ampc.step.state_file import STORABLE
from ampc.support.errors import AmpcError, did_you_mean, listing
from ampc.support.options.lora import LoRA
from ampc.support.options.training import DEFAULT_LOSS, ImportTraining
from ampc.support.settings import choose
from ampc.training import batch_norm, parameters
from ampc.training.adapters import adapting
from ampc.training.adapters.peft_files import SavedAdapter, read_starting_values
from ampc.training.importers import ort_import, roles
from ampc.training.importers.origins import Origin, Recovery
from ampc.training.importers.recovering import recover_parameters
from ampc.training.loss_model import outputs_read, read_loss_model
from ampc.training.losses import KINDS
from ampc.training.weights import apply_weights, store

_ADAPTER_OPSET = 13


@dataclass(frozen=True)
class Imported:
    """What a model turned out to hold. Values are held by name, since passes replace them."""

    root: str
    """Where differentiation starts: the loss or, if ``loss_kind`` is set, the prediction."""
    loss_kind: str | None
    gradients: dict[str, str]
    """The model's own, by parameter."""
    state: dict[str, str]
    """Each input that the model updates, and what it becomes."""
    artifacts: ort_import.Artifacts | None
    overridable: tuple[str, ...]
    """The weights that were inputs too."""
    has_weights_file: bool
    source: str | None
    roots: tuple[str, ...]
    """Where the gradient enters the model: ``root``, or all the outputs that a loss model reads."""
    loss_model: ir.Model | None
    origins: dict[str, Origin]
    """What the exporter recorded of each stored tensor."""
    absent: tuple[str, ...]
    """The paths of parameters that it listed, and left out."""
    former: Former | None
    notes: tuple[str, ...]
    adapters: manifest.Adapters | None
    added: tuple[str, ...]
    """The parameters of new heads and of adapters, which train whatever else does."""

    def values_in(self, model: ir.Model) -> dict[str, ir.Value]:
        """The model's values by name, among which are all that this names."""
        named = values_by_name(model.graph)
        wanted = (*self.roots, *self.gradients.values(), *self.state.values())
        if gone := [name for name in wanted if name not in named]:
            raise AmpcError(f"a pass after 'import-training' removed {listing(gone)}")
        return named


def import_model(
    model: ir.Model, options: ImportTraining, opset: int, warn: Callable[[str], None]
) -> Imported:
    if manifest.METADATA_KEY in model.metadata_props:
        raise AmpcError("the model is a training step already; run it with 'ampc train'")
    overridable = tuple(name_of(value) for value in model.graph.inputs if value.is_initializer())
    source = next(map(str, model.meta.get(SOURCES, ())), None)
    artifacts = ort_import.strip_backward(model)
    if artifacts:
        infer_model(model)
        move_to_opset(model, opset)
        ort_import.expand_fused(model)
    _drop_stored_inputs(model)
    weights, files = (
        (None, []) if options.weights is None else read_starting_values(options.weights)
    )
    model.meta[SOURCES] = (*model.meta.get(SOURCES, ()), *files)
    if has_low_weights(model) or (weights and any(v.dtype in LOW for v in model.graph.inputs)):
        widen(model)
    saved = weights if isinstance(weights, SavedAdapter) else None
    if is_adapted := bool(options.lora or options.new_head or saved):
        move_to_opset(model, _ADAPTER_OPSET)
    recovery = Recovery(model)
    added = adapting.add_heads(recovery, options)
    named = values_by_name(model.graph)
    loss = artifacts.loss if artifacts and options.loss == DEFAULT_LOSS else options.loss
    loss_model = None
    if not isinstance(loss, str) or (loss not in named and loss.lower().endswith(".onnx")):
        loss_model = read_loss_model(loss)
        model.meta[SOURCES] = (*model.meta.get(SOURCES, ()), *loss_model.meta.get(SOURCES, ()))
        move_to_opset(loss_model, opset)
        roots = outputs_read(loss_model, model)
        root, kind = named[roots[0]], None
    else:
        root, kind = _resolve_loss(loss, named)
        roots = (name_of(root),)
    gradients: dict[str, ir.Value] = {}
    if kind is None and loss_model is None:
        _check_loss(root)
        gradients = roles.find_gradients(named, root, options.grad)
    elif options.grad:
        raise AmpcError(
            f"the model's own gradients cannot be those of the added loss {kind or 'model'}"
        )
    if batch_norm.has_older_training_norms(model):
        move_to_opset(model, batch_norm.TRAINING_MODE_OPSET)
    # A backward pass that the model brings has settled already what its parameters are.
    former = None if gradients else recover_parameters(recovery, bool(options.state))
    for text in recovery.warnings:
        warn(text)
    if is_adapted and (gradients or artifacts):
        raise AmpcError("adapters and new heads need a forward model; this has a backward pass")
    added += adapting.replace_heads(recovery, options)
    adapters = None
    if options.lora or saved:
        asked = LoRA(**options.lora) if isinstance(options.lora, Mapping) else None
        adapters, starts = adapting.adapt(recovery, roots, added, asked, saved, warn)
        added += (name for each in adapters.modules.values() for name in (each.down, each.up))
        weights = starts if saved else weights
    if weights is not None and not isinstance(weights, SavedAdapter):
        _store_weights(model, weights, gradients, recovery.origins, warn)
    _prepare_state(model, options.state, gradients, warn)
    return Imported(
        root=roots[0],
        loss_kind=kind,
        gradients={name: name_of(value) for name, value in gradients.items()},
        state=options.state,
        artifacts=artifacts,
        overridable=overridable,
        has_weights_file=weights is not None and saved is None,
        source=source,
        roots=roots,
        loss_model=loss_model,
        origins=recovery.origins,
        absent=tuple(recovery.absent),
        former=former,
        notes=tuple(recovery.notes),
        adapters=adapters,
        added=tuple(added),
    )


def move_to_opset(model: ir.Model, opset: int) -> None:
    if reason := obstacle(model, opset):
        raise AmpcError(f"a step needs opset {opset}, but {reason}; export the model again")
    raise_opset(model, opset)


def _resolve_loss(loss: str, named: Mapping[str, ir.Value]) -> tuple[ir.Value, str | None]:
    """The loss and None, or the prediction and the kind of loss to build on it."""
    name, kind = loss, None
    head, colon, tail = loss.partition(":")
    if loss not in named and colon and (head in KINDS or tail in named):
        name, kind = tail, choose("loss", head, KINDS)
    if name not in named:
        raise _unknown(name, kind, named)
    return named[name], kind


def _unknown(name: str, kind: str | None, named: Mapping[str, ir.Value]) -> AmpcError:
    outputs = [known for known, value in named.items() if value.is_graph_output()]
    if name in KINDS:
        return AmpcError(f"the loss {name!r} needs an output to judge, as in {name}:{outputs[0]}")
    hints = (did_you_mean(name, outputs), did_you_mean(name, named))
    hint = next((hint for hint in hints if hint.endswith("?")), hints[0])
    if kind is None and not any(roles.is_one_number(named[output]) for output in outputs):
        hint = f"; to add a loss, give {' or '.join(f'{k}:{outputs[0]}' for k in KINDS)}"
    return AmpcError(f"the model has no tensor {name!r} for the loss{hint}")


def _check_loss(loss: ir.Value) -> None:
    dims = dims_of(loss)
    if not isinstance(loss.type, ir.TensorType) or loss.dtype not in FLOATS:
        raise AmpcError(f"the loss {loss.name!r} is not a float tensor")
    if dims is not None and not roles.is_one_number(loss):
        raise AmpcError(
            f"the loss {loss.name!r} is not a scalar: it has shape {list(dims)}; reduce it, "
            f"or use a built-in loss such as cross_entropy:{loss.name} or mse:{loss.name}"
        )


def _store_weights(
    model: ir.Model,
    arrays: Mapping[str, Any],
    gradients: Mapping[str, ir.Value],
    origins: Mapping[str, Origin],
    warn: Callable[[str], None],
) -> None:
    inputs = list(map(name_of, model.graph.inputs))
    apply_weights(model, arrays, origins, warn)
    _drop_stored_inputs(model)
    if inputs and not model.graph.inputs and not set(inputs) <= gradients.keys():
        warn(f"the weights fix every input ({listing(inputs)}), so none is left for data")


def _drop_stored_inputs(model: ir.Model) -> None:
    fed = [value for value in model.graph.inputs if value.const_value is None]
    if len(fed) < len(model.graph.inputs):
        model.graph.inputs[:] = fed
        infer_model(model)  # shapes may follow from what is now constant


def _prepare_state(
    model: ir.Model,
    state: Mapping[str, str],
    gradients: Mapping[str, ir.Value],
    warn: Callable[[str], None],
) -> None:
    """Check each pair of ``state``, and give it a starting value."""
    named = values_by_name(model.graph)
    sources = {name: value for name, value in named.items() if value.producer() is None}
    for now, then in state.items():
        if now not in sources:
            raise AmpcError(f"the state {now!r} is no input{did_you_mean(now, sources)}")
        if then not in named:
            raise AmpcError(f"the state {then!r} is no output{did_you_mean(then, named)}")
        value, dims = sources[now], static_dims(sources[now])
        if not isinstance(value.type, ir.TensorType) or value.dtype not in STORABLE:
            raise AmpcError(f"the state {now!r} is not a tensor of numbers")
        if not gradients and parameters.is_layer_weight(value) and _is_matrix(value):
            raise AmpcError(
                f"the model updates {now!r} itself, but no gradient was found for it; "
                f"name it with --grad {now}=TENSOR"
            )
        if value.const_value is None:
            if now in gradients or dims is None:
                raise no_starting_value([now])
            warn(f"the state {now!r} has no starting value, so it starts at zero")
            store(model, value, np.zeros(dims, value.dtype.numpy()))
        roles.check_alike("next state", named[then], value)
    _drop_stored_inputs(model)


def _is_matrix(value: ir.Value) -> bool:
    return len(dims_of(value) or ()) > 1


def no_starting_value(names: Sequence[str]) -> AmpcError:
    return AmpcError(
        f"no starting value for {listing(names)}; give values with --weights FILE, "
        "or --freeze an input that is part of the batch"
    )
