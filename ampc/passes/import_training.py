from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.training import ImportTraining
from ampc.targets import find_target
from ampc.training.importing import import_model


@register("import-training", ImportTraining, provides=(facts.IMPORTED,))
def run(context: Context, options: ImportTraining) -> bool:
    """Load the starting weights, and find the loss and any gradients and state the model has."""
    if context.holds(facts.IMPORTED):
        raise AmpcError("the pass 'loss' can run only once, as can each of its parts")
    opset = find_target(context.settings.target).opsets.complete
    context.put(facts.IMPORTED, import_model(context.model, options, opset, context.warn))
    return True
