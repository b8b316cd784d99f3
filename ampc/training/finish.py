"""The last touches to a step, once no pass will change it."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from ampc.graph import marks
from ampc.graph.edit import prune
from ampc.graph.query import values_by_name
from ampc.graph.widening import store_narrow, take_record
from ampc.step import former, forward
from ampc.step.manifest import Adapters
from ampc.step.step import Step
from ampc.training.draft import Draft
from ampc.training.importers.origins import Form


def finish_step(step: Step, draft: Draft) -> None:
    """Drop the outputs that only held values in place, and store the forward model."""
    model, manifest = step.model, step.manifest
    named = values_by_name(model.graph)
    results = (manifest.loss, manifest.found_inf, *draft.kept_outputs, *manifest.state.values())
    results += (manifest.grad_norm,)  # last, so that the others keep their places
    model.graph.outputs[:] = [named[name] for name in dict.fromkeys(results) if name in named]
    prune(model.graph)
    for key in (marks.PARAMETERS, marks.ANY_TYPE_OUTPUTS):
        model.meta.pop(key, None)
    store_narrow(model, take_record(model))

    changing = {*manifest.parameters, *manifest.statistics}
    weights = forward.large_weights(draft.forward, changing)
    digests = {name: forward.digest(tensor) for name, tensor in weights.items()}
    frozen = forward.locate(weights, digests, model)
    model.metadata_props[forward.METADATA_KEY] = forward.pack(draft.forward, {*changing, *frozen})
    if draft.loss_graph is not None:
        model.metadata_props[forward.LOSS_KEY] = forward.pack(draft.loss_graph, ())
    step.originals = {name: weights[name] for name in frozen}
    step.not_trained, step.constants = draft.frozen, draft.constants
    if draft.former is not None:
        model.metadata_props[former.METADATA_KEY] = draft.former.pack()
    origins = {
        name: draft.origins.get(name)
        for name in (*manifest.parameters, *draft.frozen, *draft.constants)
    }
    step.manifest = dataclasses.replace(
        manifest,
        model_id=forward.identity(draft.forward, changing, digests | _adapter_scale(draft)),
        source=draft.source and Path(draft.source).name,
        frozen=frozen,
        recomputes=draft.recomputes,
        lora=_adapters(draft),
        empty_cache=draft.empty_cache,
        paths={name: o.paths for name, o in origins.items() if o and o.paths not in ((), (name,))},
    )
    step.seal()


def _adapters(draft: Draft) -> Adapters | None:
    known = ((name, draft.origins.get(name)) for name in draft.parameters)
    transposed = tuple(name for name, origin in known if origin and origin.form is Form.TRANSPOSED)
    return draft.adapters and dataclasses.replace(draft.adapters, transposed=transposed)


def _adapter_scale(draft: Draft) -> dict[str, str]:
    """With another alpha, the same matrices make another model."""
    return {"ampc/lora_alpha": repr(draft.adapters.alpha)} if draft.adapters else {}
