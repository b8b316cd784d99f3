from __future__ import annotations

import os
from typing import TYPE_CHECKING

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import reads, results
from ampc.graph.shapes.seen import Sizes, remember_sizes
from ampc.graph.tensors import LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.ranges import Ranges
from ampc.support.errors import AmpcError
from ampc.support.options.precision import Calibrate, Tolerances
from ampc.support.scripts import split_reference

if TYPE_CHECKING:
    from ampc.runtime.calibration import Baseline


@register(
    "calibrate",
    Calibrate,
    provides=(facts.CALIBRATION, facts.BASELINE, facts.RANGES),
    analysis=True,
)
def run(context: Context, options: Calibrate) -> bool:
    """Run the model on data, or on synthetic inputs, and record the range of every float tensor."""
    if options.data is None and not options.probe:
        return False
    is_step = _is_step(context)
    if context.holds(facts.LOWERING) and not is_step:  # it would be its own reference
        raise AmpcError("the pass 'calibrate' runs the fp32 model, so it must come before 'cast'")
    # Imported here, so that a conversion that runs nothing does not load the runtime.
    from ampc.runtime.calibration import CannotRun

    try:
        found = record(context, options, with_outputs=not is_step)
    except CannotRun as error:
        outcome = "ranges were not measured" if is_step else "the result is unchecked"
        context.warn(f"only the safety rules were applied, and {outcome}: {error}")
        return False
    if found is None:
        return False
    baseline, ranges = found
    context.put(facts.CALIBRATION, options)
    context.put(facts.RANGES, ranges)
    if not is_step:
        context.put(facts.BASELINE, baseline)
        sizes = Sizes.from_shapes(baseline.model, baseline.shapes, baseline.synthetic)
        remember_sizes(context.model, sizes)
    if baseline.batches_kept not in (0, baseline.batches_seen):
        context.note(f"errors were measured on the first {baseline.batches_kept} batches")
    return False


def record(
    context: Context, options: Calibrate, with_outputs: bool
) -> tuple[Baseline, Ranges] | None:
    """Run the model as it now is, or a step's forward part. None if it computes nothing."""
    from ampc.data.decoding.feeds import model_batches
    from ampc.data.feeds import data_files
    from ampc.runtime.calibration import record_baseline
    from ampc.runtime.devices import resolve_device
    from ampc.runtime.exploration import Explorer

    is_step = _is_step(context)
    device = resolve_device(options.device, context.settings.target, context.settings.dtype)
    model = _forward_part(context.model) if is_step else copy_model(context.model)
    if not model.graph.outputs:
        return None
    batches = None
    if options.data is not None:
        context.protect(*data_files(options.data))
        note = None if is_step else context.note  # a step's data also holds labels
        batches = model_batches(options.data, model, note)
    explorer = Explorer(LOW_TYPES[context.settings.dtype], with_outputs, guesses=not is_step)
    baseline = record_baseline(model, batches, device, context.progress, with_outputs, explorer)
    return baseline, explorer.ranges(baseline, options.headroom)


def baseline_of(context: Context) -> Baseline | None:
    """The outputs to compare with. A step has none: it no longer computes what its model did."""
    return None if context.holds(facts.IMPORTED) else context.find(facts.BASELINE)


def judging_baseline(context: Context, options: Tolerances) -> Baseline | None:
    """Likewise, with the user's idea of what is right."""
    if (baseline := baseline_of(context)) is None:
        return None
    from ampc.runtime.criterion import Criterion

    if isinstance(options.metric, str | os.PathLike):
        context.protect(split_reference(os.fspath(options.metric))[0])
    return baseline.judged_by(Criterion.of(baseline.model, context.settings.dtype, options))


def _is_step(context: Context) -> bool:
    return any(marks.role(node) != marks.Role.FORWARD for node in context.model.graph)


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
