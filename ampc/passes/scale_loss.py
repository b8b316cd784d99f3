from __future__ import annotations

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.training.backward import scale_backward
from ampc.training.draft import Draft
from ampc.training.optim.optimizers import require_flag
from ampc.training.scaling import Scaler, choose_scaling


@register("scale-loss", requires=("backward",))
def run(
    context: Context,
    *,
    use_dynamic_loss_scaling: bool | None = None,
    init_loss_scaling: float | None = None,
    incr_every_n_steps: int = Scaler.incr_every_n_steps,
    decr_every_n_nan_or_inf: int = Scaler.decr_every_n_nan_or_inf,
    incr_ratio: float = Scaler.incr_ratio,
    decr_ratio: float = Scaler.decr_ratio,
    master_grad: bool = False,
) -> None:
    """Multiply the backward pass by the loss scale, and mark what of it must stay fp32."""
    if context.find(Scaler) is not None or "cast" in context.done:
        raise AmpcError("the pass 'scale-loss' can run only once, and only before 'cast'")
    scaler = Scaler(
        *choose_scaling(
            context.settings, use_dynamic_loss_scaling, init_loss_scaling, context.warn
        ),
        incr_every_n_steps,
        decr_every_n_nan_or_inf,
        incr_ratio,
        decr_ratio,
    )
    draft = context.get(Draft)
    draft.master_grad = require_flag("master_grad", master_grad)
    scale_backward(context.model, draft, scaler.scales)
    context.put(scaler)
