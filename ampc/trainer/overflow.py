"""Noticing that a run cannot recover, and finding where its numbers first go wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ampc.data.feeds import Feeds
from ampc.graph.query import describe, name_of
from ampc.graph.tensors import dtype_name
from ampc.runtime.devices import Device, emulating
from ampc.runtime.trace import first_overflow
from ampc.step import checkpoint
from ampc.step.checkpoint import Reader
from ampc.step.step import Step

PATIENCE = 10
"""Skipped steps in a row, with a loss scale that can go no lower, after which a run stops."""


def diagnose(step: Step, read: Reader, batches: Iterable[Feeds], device: Device) -> str | None:
    """Words for the first thing that is not finite: in the state, an input, or a node's result."""
    if spoilt := checkpoint.first_not_finite(step, read):
        return f"{spoilt!r} is no longer finite"
    manifest = step.manifest
    gradients = [p.gradient.tensor for p in manifest.parameters.values() if p.gradient]
    for batch in batches:
        model = step.cut([manifest.loss, *manifest.exchange.tensors, *gradients])
        names = [name_of(value) for value in model.graph.inputs]
        state = {name: read(name) for name in names if name in step.state}
        findings = [
            f"the input {name!r} is not finite"
            for name, array in batch.items()
            if not np.isfinite(array).all()
        ][:1]
        if (
            node := first_overflow(model, state | batch, emulating(device.target.name))
        ) is not None:
            dtype = node.outputs[0].dtype
            held = f", in {dtype_name(dtype)}" if dtype is not None else ""
            findings.append(f"the first to overflow is the {describe(node)}{held}")
        if findings:
            return "; ".join(findings)
    return None


def reason_to_stop(loss: float, loss_scale: float, stuck_steps: int) -> str | None:
    """``stuck_steps`` counts the skips in a row that found the scale at its lowest."""
    if not math.isfinite(loss):
        return f"the loss is {loss}"
    if stuck_steps >= PATIENCE:
        return f"{stuck_steps} steps in a row overflowed at a loss scale of {loss_scale:g}"
    return None
