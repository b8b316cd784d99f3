"""Noticing that a run cannot recover, and finding where its numbers first go wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from ampc.graph.query import describe
from ampc.graph.tensors import Array, convert_array, dtype_name
from ampc.runtime.feeds import Feeds
from ampc.runtime.trace import first_overflow
from ampc.training.step import Step

PATIENCE = 10
"""Skipped steps in a row, with a loss scale that can go no lower, after which a run stops."""


def diagnose(step: Step, state: Mapping[str, Array], batches: Iterable[Feeds]) -> str | None:
    manifest = step.manifest
    gradients = [p.gradient.tensor for p in manifest.parameters.values() if p.gradient]
    model = step.cut([manifest.loss, *manifest.exchange.tensors, *gradients])
    typed = {name: convert_array(array, step.state[name].dtype) for name, array in state.items()}
    for batch in batches:
        feeds = {v.name: (typed | batch).get(v.name or "") for v in model.graph.inputs}
        node = first_overflow(model, {k: v for k, v in feeds.items() if k and v is not None})
        causes = [
            f"the input {name!r} is not finite" for name in batch if not _is_finite(batch[name])
        ]
        causes += [
            f"the parameter {name!r} is not finite"
            for name, parameter in manifest.parameters.items()
            if not _is_finite(parameter.view(typed[parameter.state]))
        ]
        findings = causes[:1]
        if node is not None:
            dtype = node.outputs[0].dtype
            held = f", in {dtype_name(dtype)}" if dtype is not None else ""
            findings.append(f"the first to overflow is the {describe(node)}{held}")
        if findings:
            return "; ".join(findings)
    return None


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def reason_to_stop(loss: float, loss_scale: float, stuck_steps: int) -> str | None:
    """``stuck_steps`` counts the skips in a row that found the scale at its lowest."""
    if not math.isfinite(loss):
        return f"the loss is {loss}"
    if stuck_steps >= PATIENCE:
        return f"{stuck_steps} steps in a row overflowed at a loss scale of {loss_scale:g}"
    return None
