from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.training import CallBack
from ampc.support.scripts import split_reference
from ampc.training.callbacks import call_back, load_callback


@register("call-back", CallBack, needs=(facts.SCALER,), preserves=(facts.RANGES,))
def run(context: Context, options: CallBack) -> bool:
    """Hand each parameter's gradient to the user's functions, which may replace it."""
    if not options.callbacks:
        return False
    if context.holds(facts.LOWERING):
        raise AmpcError("the pass 'call-back' must come before 'cast'")
    context.protect(*(split_reference(str(c))[0] for c in options.callbacks if not callable(c)))
    callbacks = list(map(load_callback, options.callbacks))
    call_back(context.model, context.get(facts.GRADIENTS), callbacks)
    return True
