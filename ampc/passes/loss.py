from __future__ import annotations

from collections.abc import Mapping, Sequence

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.training.draft import Draft
from ampc.training.prepare import Preparation
from ampc.training.request import DEFAULT_LOSS, Request
from ampc.training.weights import Weights


@register("loss", paths=("weights",))
def run(
    context: Context,
    *,
    loss: str = DEFAULT_LOSS,
    weights: Weights | None = None,
    train: Sequence[str] = (),
    freeze: Sequence[str] = (),
    grad: Mapping[str, str] | None = None,
    state: Mapping[str, str] | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> None:
    """Find or attach the loss, choose the parameters, and make them and all other state inputs."""
    if context.find(Draft) is not None:
        raise AmpcError("the pass 'loss' can run only once")
    request = Request(
        loss, weights, train, freeze, grad or {}, state or {}, ignore_index, label_smoothing
    )
    context.put(Preparation(context.model, request, context.warn, context.note).run())
