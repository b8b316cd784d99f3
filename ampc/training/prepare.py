"""From a model as it was given to one with a loss, trained inputs and state."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, hand_over_name, keep_outputs, prune
from ampc.graph.io.load import SOURCES
from ampc.graph.opset import obstacle, raise_opset
from ampc.graph.query import ancestors, name_of, produced_by, values_by_name
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import FLOAT, FLOATS, SMALL, detached, dtype_name
from ampc.step import manifest
from ampc.step.manifest import Objective
from ampc.step.state_file import STORABLE
from ampc.support.errors import AmpcError, did_you_mean, listing
from ampc.support.patterns import select
from ampc.training import batch_norm, losses, parameters
from ampc.training.draft import Draft
from ampc.training.importers import ort_import, roles, tied_weights
from ampc.training.importers.adopt import adopt_backward, own_output
from ampc.training.request import Request
from ampc.training.weights import apply_weights, hoist, read_weights, store, stored_values

OPSET = 21
"""The newest at which CUDA still has MaxPool and Dropout."""


@dataclass
class Preparation:
    """Holds what the stages of ``run`` find. Each stage changes the model in place."""

    model: ir.Model
    request: Request
    warn: Callable[[str], None]
    note: Callable[[str], None]
    objective: Objective | None = None
    artifacts: ort_import.Artifacts | None = None
    gradients: dict[str, ir.Value] = field(default_factory=dict)
    state: dict[str, ir.Value] = field(default_factory=dict)

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def run(self) -> Draft:
        if manifest.METADATA_KEY in self.model.metadata_props:
            raise AmpcError("the model is a training step already; run it with 'ampc train'")
        overridable = [name_of(value) for value in self.graph.inputs if value.is_initializer()]
        source = next(map(str, self.model.meta.get(SOURCES, ())), None)
        self.artifacts = ort_import.strip_backward(self.model)
        if self.artifacts:
            infer_model(self.model)
            self._raise_opset()
            ort_import.expand_fused(self.model)
        self._drop_stored_inputs()
        named = values_by_name(self.graph)
        target, self.objective = self.request.resolve_loss(named, self.artifacts)
        if self.objective is None:
            _check_loss(target)
            self.gradients = roles.find_gradients(named, target, self.request.grad)
        if not self.gradients and not self.request.state:
            tied_weights.separate_fresh_copies(self.model)
        self._store_weights()
        self._find_state(values_by_name(self.graph))
        trained, frozen = self._choose_parameters(target)
        statistics = [name_of(value) for value in batch_norm.running_statistics(self.model)]
        changing = self._hoist([*trained, *self.state, *statistics])
        draft = Draft(
            loss=name_of(target),
            forward=self._forward_model(target, overridable),
            parameters={name: detached(changing[name].const_value) for name in trained},
            frozen=tuple(frozen),
            source=source,
        )
        self._raise_opset()
        self._rebuild(draft, changing)
        return draft

    def _raise_opset(self) -> None:
        if reason := obstacle(self.model, OPSET):
            raise AmpcError(f"a step needs opset {OPSET}, but {reason}; export the model again")
        raise_opset(self.model, OPSET)

    def _store_weights(self) -> None:
        if self.request.weights is None:
            return
        arrays, files = read_weights(self.request.weights)
        self.model.meta[SOURCES] = (*self.model.meta.get(SOURCES, ()), *files)
        inputs = list(map(name_of, self.graph.inputs))
        apply_weights(self.model, arrays, self.warn)
        self._drop_stored_inputs()
        if inputs and not self.graph.inputs and not set(inputs) <= self.gradients.keys():
            self.warn(f"the weights fix every input ({listing(inputs)}), so none is left for data")

    def _drop_stored_inputs(self) -> None:
        fed = [value for value in self.graph.inputs if value.const_value is None]
        if len(fed) < len(self.graph.inputs):
            self.graph.inputs[:] = fed
            infer_model(self.model)  # shapes may follow from what is now constant

    def _find_state(self, named: Mapping[str, ir.Value]) -> None:
        sources = {name: value for name, value in named.items() if value.producer() is None}
        for now, then in self.request.state.items():
            if now not in sources:
                raise AmpcError(f"the state {now!r} is no input{did_you_mean(now, sources)}")
            if then not in named:
                raise AmpcError(f"the state {then!r} is no output{did_you_mean(then, named)}")
            value, dims = sources[now], static_dims(sources[now])
            if not isinstance(value.type, ir.TensorType) or value.dtype not in STORABLE:
                raise AmpcError(f"the state {now!r} is not a tensor of numbers")
            if not self.gradients and parameters.is_layer_weight(value) and _is_matrix(value):
                raise AmpcError(
                    f"the model updates {now!r} itself, but no gradient was found for it; "
                    f"name it with --grad {now}=TENSOR"
                )
            if value.const_value is None:
                if now in self.gradients or dims is None:
                    raise _missing([now])
                self.warn(f"the state {now!r} has no starting value, so it starts at zero")
                store(self.model, value, np.zeros(dims, value.dtype.numpy()))
            roles.check_alike("next state", named[then], value)
            self.state[now] = named[then]
        self._drop_stored_inputs()

    def _choose_parameters(self, target: ir.Value) -> tuple[list[str], list[str]]:
        """What is trained, and what is frozen."""
        request = self.request
        if not self.gradients:
            tied_weights.tie_transposed_copies(self.model, self.note)
        stored, reached = stored_values(self.model), parameters.influences(target)
        candidates = {
            name: value
            for name, value in stored.items()
            if value in reached and value.dtype == FLOAT and name not in self.state
        }
        unset = [name_of(value) for value in self.graph.inputs if self._looks_stored(value)]
        cut_off = []
        if self.gradients:
            default = names = list(self.gradients)
        elif self.artifacts:
            default, names = list(self.artifacts.trainable), [*candidates, *unset]
        else:
            default, names = parameters.default_parameters(candidates), list(candidates)
            cut_off = parameters.cut_off(stored, target, reached)
        known = [*stored, *map(name_of, self.graph.inputs)]
        frozen = select(request.freeze, known, "the freeze", "weight")
        if not self.gradients and (missing := [name for name in unset if name not in frozen]):
            raise _missing(missing)
        if not request.train and (cut_off := [name for name in cut_off if name not in frozen]):
            self.warn(
                f"no gradient reaches {listing(cut_off)}, past integers or rounding, "
                "so they are not trained"
            )
        trained = parameters.choose(default, names, request.train, frozen)
        if missing := [name for name in trained if name not in stored]:
            raise _missing(missing)
        for name in trained:
            _check_start(stored[name])
        return trained, [name for name in default if name not in trained]

    def _looks_stored(self, value: ir.Value) -> bool:
        """Whether an input with no value must be a weight rather than part of the batch."""
        if self.artifacts and value.name in self.artifacts.trainable:
            return True
        if not self.artifacts and self.request.weights is None:
            return False
        is_fixed = static_dims(value) is not None and value is not self.graph.inputs[0]
        return is_fixed and parameters.is_layer_weight(value)

    def _hoist(self, names: Sequence[str]) -> dict[str, ir.Value]:
        """Bring these, where stored, and all large weights into the main graph."""
        stored = stored_values(self.model)
        hoisted = {name: hoist(self.model, stored.pop(name)) for name in names if name in stored}
        for value in stored.values():
            if value.const_value is not None and value.const_value.size > SMALL:
                hoist(self.model, value)
        return hoisted

    def _forward_model(self, target: ir.Value, overridable: Sequence[str]) -> ir.Model:
        forward = copy_model(self.model)
        graph = forward.graph
        named = values_by_name(graph)
        if self.gradients:
            late = roles.descendants(self.graph, self.gradients.values())
            late |= ancestors(self.gradients.values()) - ancestors([target])
            early = [value for value in self.graph.outputs if value.producer() not in late]
            kept = [v for v in early if v not in (*self.gradients.values(), *self.state.values())]
            keep_outputs(graph, (named[name_of(value)] for value in (target, *kept)))
        elif self.artifacts and (objective := losses.recognize_loss(target)):
            keep_outputs(graph, [named[objective.prediction], *graph.outputs[1:]])
        graph.inputs.extend(graph.initializers[n] for n in overridable if n in graph.initializers)
        return forward

    def _rebuild(self, draft: Draft, changing: Mapping[str, ir.Value]) -> None:
        """Write out the loss and the norms, and leave as outputs all that ``draft`` names."""
        graph, b = self.graph, Builder(self.model, prefix="training")
        # Rewrites replace values, and keep only the names of outputs.
        gradients = {name: name_of(value) for name, value in self.gradients.items()}
        state = {name: name_of(value) for name, value in self.state.items()}
        others = [] if self.objective else [name_of(v) for v in graph.outputs if v.producer()]
        roots = dict.fromkeys([draft.loss, *gradients.values(), *state.values()])
        named = values_by_name(graph)
        graph.outputs[:] = [named[name] for name in dict.fromkeys([*others, *roots])]
        graph.inputs.extend(changing.values())
        prune(graph)

        pending = batch_norm.decompose_norms(self.model)
        self._finish_loss(draft)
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
            adopt_backward(b, draft, {name: named[g] for name, g in gradients.items()}, self.warn)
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
        meta = self.model.meta
        meta[marks.PARAMETERS] = () if draft.own_update else tuple(draft.parameters)
        meta[marks.ANY_TYPE_OUTPUTS] = tuple(n for n in prediction if n not in draft.kept_outputs)

    def _finish_loss(self, draft: Draft) -> None:
        """``draft.loss`` names the prediction so far, if the loss is a built-in one."""
        b = Builder(self.model, prefix="loss", notes=losses.NOTES)
        named = values_by_name(self.graph)
        target, count = named[draft.loss], None
        if self.objective is not None:
            if produced_by(target, "Softmax", "Sigmoid") and self.objective.kind not in (
                "mse",
                "l1",
            ):
                self.warn(f"{target.name!r} holds probabilities, and the loss expects logits")
            loss, count, draft.objective = losses.attach_loss(self.model, self.objective, target)
            draft.loss = b.output(loss, "loss").name
        elif not self.gradients and (objective := losses.recognize_loss(target)):
            count, draft.objective = losses.rebuild_loss(self.model, target, objective), objective
        else:
            roles.mark_loss(target)
            divisor = roles.find_denominator(target, (named[name] for name in draft.parameters))
            count = None if divisor is None else b.wrap(divisor)
            if dims_of(target) != () or target.dtype != FLOAT:
                scalar = b.Reshape(b.wrap(target).cast(FLOAT), []).value
                hand_over_name(self.model, target, scalar, "/given")
        draft.denominator = None if count is None else count.name


def _is_matrix(value: ir.Value) -> bool:
    return len(dims_of(value) or ()) > 1


def _check_loss(loss: ir.Value) -> None:
    dims = dims_of(loss)
    if not isinstance(loss.type, ir.TensorType) or loss.dtype not in FLOATS:
        raise AmpcError(f"the loss {loss.name!r} is not a float tensor")
    if dims is not None and not roles.is_one_number(loss):
        raise AmpcError(
            f"the loss {loss.name!r} is not a scalar: it has shape {list(dims)}; reduce it, "
            f"or use a built-in loss such as cross_entropy:{loss.name} or mse:{loss.name}"
        )


def _check_start(value: ir.Value) -> None:
    tensor = value.const_value
    assert tensor is not None
    if tensor.dtype != FLOAT:
        kind = dtype_name(tensor.dtype)
        raise AmpcError(f"the parameter {value.name!r} is {kind}; compile the float32 model")
    if tensor.size == 0 or not math.isfinite(float(np.abs(tensor.numpy()).max())):
        raise AmpcError(f"the parameter {value.name!r} is empty, or starts with inf or NaN")


def _missing(names: Sequence[str]) -> AmpcError:
    return AmpcError(
        f"no starting value for {listing(names)}; give values with --weights FILE, "
        "or --freeze an input that is part of the batch"
    )
