from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import reads, results
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.ranges import DEFAULT_HEADROOM, Ranges
from ampc.support.errors import require_number


@register("calibrate", analysis=True, paths=("data",))
def run(
    context: Context,
    *,
    data: Any = None,
    probe: bool = True,
    headroom: float | None = DEFAULT_HEADROOM,
    device: str = "auto",
) -> None:
    """Run the model on data, or on synthetic inputs, and record the range of every float tensor."""
    headroom = DEFAULT_HEADROOM if headroom is None else headroom
    require_number("headroom", headroom, lambda factor: factor >= 1, "a factor of at least 1")
    is_step = any(marks.role(node) != marks.Role.FORWARD for node in context.model.graph)
    if data is None and not probe:
        return
    # Imported here, so that a conversion that runs nothing does not load the runtime.
    from ampc.data.feeds import data_files, read_batches
    from ampc.runtime.calibration import CannotRun, record_baseline
    from ampc.runtime.devices import resolve_device

    resolved = resolve_device(device, context.settings.target, context.settings.dtype)
    model = _forward_part(context.model) if is_step else copy_model(context.model)
    if not model.graph.outputs:
        return
    batches = None
    if data is not None:
        context.protect(*data_files(data))
        note = None if is_step else context.note  # a step's data also holds labels
        batches = read_batches(data, list(model.graph.inputs), note)
    try:
        baseline = record_baseline(model, batches, resolved, context.progress, not is_step)
    except CannotRun as error:
        outcome = "ranges were not measured" if is_step else "the result is unchecked"
        context.warn(f"only the safety rules were applied, and {outcome}: {error}")
        return
    context.put(Ranges(baseline.peaks, baseline.batches_seen, baseline.synthetic, headroom))
    if not is_step:
        context.put(baseline)
    if len(baseline) not in (0, baseline.batches_seen):
        context.note(f"errors were measured on the first {len(baseline)} batches")


def _forward_part(step: ir.Model) -> ir.Model:
    """Gradients are left out: the loss scale, not the plan, keeps them in range."""
    model = copy_model(step)
    forward: dict[ir.Node | None, None] = {None: None}  # None produces inputs and weights
    for node in model.graph:
        sources = (value.producer() for value in reads(node))
        if marks.role(node) == marks.Role.FORWARD and all(source in forward for source in sources):
            forward[node] = None
    ends = [
        value
        for node in filter(None, forward)
        for value in results(node)
        if value.type is not None and forward.keys().isdisjoint(value.consumers())
    ]
    keep_outputs(model.graph, ends)
    return model
