from __future__ import annotations

from collections.abc import Callable

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.training import ScaleLoss
from ampc.support.settings import Settings
from ampc.training.backward import scale_backward
from ampc.training.scaling import Scaler, choose_scaling


@register(
    "scale-loss",
    ScaleLoss,
    needs=(facts.GRADIENTS,),
    provides=(facts.SCALER,),
    preserves=(facts.RANGES,),
)
def run(context: Context, options: ScaleLoss) -> bool:
    """Multiply the backward pass by the loss scale, and mark what of it must stay fp32."""
    if context.holds(facts.SCALER) or context.holds(facts.LOWERING):
        raise AmpcError("the pass 'scale-loss' can run only once, and only before 'cast'")
    scaler, draft = (
        scaler_for(options, context.settings, context.warn),
        context.get(facts.GRADIENTS),
    )
    draft.master_grad = options.master_grad
    scale_backward(context.model, draft, scaler.scales)
    context.put(facts.SCALER, scaler)
    return True


def scaler_for(options: ScaleLoss, settings: Settings, warn: Callable[[str], None]) -> Scaler:
    return Scaler(
        *choose_scaling(
            settings, options.use_dynamic_loss_scaling, options.init_loss_scaling, warn
        ),
        options.incr_every_n_steps,
        options.decr_every_n_nan_or_inf,
        options.incr_ratio,
        options.decr_ratio,
    )
