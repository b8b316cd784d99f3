from __future__ import annotations

from ampc.data.remembered import Remembered
from ampc.graph.query import name_of
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.training import CheckLabels


@register("check-labels", CheckLabels, needs=(facts.LOSS,), analysis=True)
def run(context: Context, options: CheckLabels) -> bool:
    """Warn if the first batch's labels are the input tokens, shifted too little or too much."""
    draft = context.get(facts.LOSS)
    objectives = [o for o in (draft.objective, *draft.terms) if o is not None and o.has_classes]
    if options.data is None or not objectives:
        return False
    # Imported here, so that a compilation that runs nothing does not load the runtime.
    from ampc.data.feeds import read_batches, required_inputs
    from ampc.trainer.labels import Labels

    model, data = context.model, options.data
    if isinstance(data, Remembered) and data.first:  # 'calibrate' has read it
        data = data.first
    inputs = [v for v in required_inputs(model.graph.inputs) if name_of(v) not in draft.state]
    try:
        batch = next(read_batches(data, inputs))
    except AmpcError:  # data need not hold labels, and 'calibrate' reports its other faults
        return False
    if mistake := Labels(model, objectives, {}).shift_mistake(batch):
        context.warn(mistake)
    return False
