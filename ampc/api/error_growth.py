"""Tracing a converted model's error along its graph, for the HTML report."""

from __future__ import annotations

import math

from ampc.graph.query import name_of, results
from ampc.passes import facts
from ampc.passes.calibrate import baseline_of
from ampc.passes.context import Context
from ampc.passes.manager import collector_paused
from ampc.report.conversion_view import ErrorGrowth
from ampc.support.errors import AmpcError

_MOST_TRACED = 1500  # about one to a pixel; each adds nine nodes to both models


def trace_error_growth(context: Context) -> ErrorGrowth | str:
    """Runs the model and its original once more. A string says why that could not be done."""
    if not context.holds(facts.CALIBRATION):
        return "the model was not run"
    baseline, graph = baseline_of(context), context.model.graph
    if not baseline:
        return "no outputs of the original model were kept"
    # Imported here, so that a conversion that runs nothing does not load the runtime.
    from ampc.runtime.divergence import trace_divergence

    names = (name_of(value) for node in graph for value in results(node))
    floats = [name for name in names if name in baseline.peaks]
    stride = max(math.ceil(len(floats) / _MOST_TRACED), 1)
    only = {*floats[::stride], *map(name_of, graph.outputs)} if stride > 1 else None
    try:
        with collector_paused():
            feeds = baseline.batch(0)[0]
            found = trace_divergence(baseline.model, context.model, feeds, baseline.device, only)
    except AmpcError as error:
        return f"it could not be traced through the graph: {error}"
    overflow = None if found.first_overflow is None else found.first_overflow.name
    return ErrorGrowth(found.errors, stride, overflow, baseline.synthetic, baseline.device.method)
