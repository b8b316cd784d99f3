from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ampc.passes import facts
from ampc.passes.calibrate import record
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError


@register("measure-ranges", provides=(facts.RANGES,), analysis=True)
def run(context: Context) -> bool:
    """Measure the ranges again on calibrate's inputs, and keep the outputs that it recorded."""
    options, baseline = context.find(facts.CALIBRATION), context.find(facts.BASELINE)
    if options is None or context.holds(facts.RANGES):
        return False
    from ampc.runtime.calibration import CannotRun

    try:
        if isinstance(options.data, Iterator):
            if not baseline:
                raise CannotRun("the data could be read only once; give it as a list")
            options = replace(options, data=baseline.given())
        found = record(context, options, with_outputs=False)
    except (CannotRun, AmpcError) as error:  # the inputs may no longer be those of the data
        context.warn(f"only the safety rules were applied, since the ranges expired: {error}")
        return False
    if found is not None:
        context.put(facts.RANGES, found[1])
    return False
