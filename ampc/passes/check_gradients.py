from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from ampc.graph.edit import copy_model
from ampc.graph.io.save import stored_bytes
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.gradient_check import GradientCheck
from ampc.passes.registry import register
from ampc.precision.casting import apply_plan
from ampc.precision.plan import SUMMATION, Decision, Plan
from ampc.precision.plan_file import PlanFile
from ampc.precision.search import Search
from ampc.support.errors import AmpcError
from ampc.support.options.precision import Calibrate, CheckGradients

if TYPE_CHECKING:
    from ampc.data.feeds import Feeds
    from ampc.runtime.gradient_errors import GradientError, GradientErrors

_USABLE = 0.5
"""A gradient that is further off than this no longer points the way."""
_UNSAVED = Decision(False, "gradient", "in 16 bits no loss scale gave a usable gradient")

# In numbers. Unless a tolerance asks for more, the check stays small beside the rest of compiling.
_ACTIVATIONS = 2**25
_MOST_ACTIVATIONS = 2**28
_EXACT_GRADIENTS = 2**22
_MOST_GRADIENTS = 2**28
_MOST_WEIGHT_BYTES = 2**30


class _Unmeasured(AmpcError):
    """Why the gradient cannot be measured here."""


@register(
    "check-gradients",
    CheckGradients,
    needs=(facts.SCALER, facts.CLASSIFICATION, facts.PLAN),
    provides=(facts.PLAN, facts.PINNED_PLAN, facts.GRADIENT_CHECK),
    analysis=True,
)
def run(context: Context, options: CheckGradients) -> bool:
    """Measure the gradient's error, and return to fp32 what ruins it or exceeds the tolerance."""
    calibration, tolerance = context.find(facts.CALIBRATION), options.tolerance
    if calibration is None and tolerance is None:
        return False
    try:
        if calibration is None:
            raise _Unmeasured("the model was not run")
        check = _check(context, calibration, tolerance)
    except AmpcError as error:  # a step that cannot be run here may still train on real data
        check = GradientCheck(None, tolerance, str(error))
    context.put(facts.GRADIENT_CHECK, check)
    if not check.passed:
        outcome = "was not measured" if check.error is None else f"is {check.error:.2g}"
        context.warn(f"the tolerance of {tolerance:g} is not met: the gradient's error {outcome}")
    return False


def _check(context: Context, calibration: Calibrate, tolerance: float | None) -> GradientCheck:
    evaluator, check = _evaluator(context, calibration, tolerance)
    given, scaler = context.get(facts.PLAN), context.get(facts.SCALER)
    if tolerance is not None:
        plan, errors = _search(context, evaluator, tolerance)
    else:
        trial = copy_model(context.model)
        apply_plan(given.for_copy(trial))
        plan, errors = given, evaluator.errors(trial)
        if any(math.isinf(e.error) or (e.has_vanished and scaler.dynamic) for e in errors):
            plan, errors = _search(context, evaluator, _USABLE)
            returned = [
                site
                for site, decision in zip(plan.site_graph.sites, plan.decisions, strict=True)
                if decision.cause == "tolerance" and given.decisions[site.index].cause != SUMMATION
            ]
            plan = plan.keeping(returned, _UNSAVED)
    if plan.decisions != given.decisions:
        title = "the plan that 'check-gradients' repaired"
        context.put(facts.PLAN, plan)
        context.put(facts.PINNED_PLAN, PlanFile.of(plan, context.settings, title))
    worst, scale = max(errors, key=evaluator.worst), errors[-1].scale
    if worst.error > _USABLE and tolerance is None:
        problem = "is not finite" if math.isinf(worst.error) else f"is off by {worst.error:.0%}"
        context.warn(
            f"on {check.inputs}, the 16-bit gradient {problem}, most of all for {worst.worst!r}; "
            "a tolerance would return to fp32 what it takes, unless the op lists lower it"
        )
    elif scale < scaler.initial and not scaler.dynamic and calibration.data is not None:
        context.warn(f"the gradient overflows at the fixed loss scale, and not at {scale:g}")
    return replace(check, error=worst.error, parameter=worst.worst, loss_scale=scale)


def _search(
    context: Context, evaluator: GradientErrors, limit: float
) -> tuple[Plan, list[GradientError]]:
    found, level = context.get(facts.CLASSIFICATION), context.settings.level
    return Search(found, evaluator, limit, level, context.progress).settle(context.get(facts.PLAN))


def _evaluator(
    context: Context, calibration: Calibrate, tolerance: float | None
) -> tuple[GradientErrors, GradientCheck]:
    """One that holds the fp32 gradients of some batches, and how those were got."""
    # Imported here, so that a step that is not run does not load the runtime.
    from ampc.runtime.devices import resolve_device
    from ampc.runtime.gradient_errors import GradientErrors
    from ampc.runtime.session import RunError
    from ampc.runtime.step_batches import StepBatches

    model, draft, settings = context.model, context.get(facts.GRADIENTS), context.settings
    is_thorough = tolerance is not None
    if not is_thorough and stored_bytes(model) > _MOST_WEIGHT_BYTES:
        raise _Unmeasured("a model this large is run backward only for a tolerance")
    device = resolve_device(calibration.device, settings.target, settings.dtype)
    sizes = {name: math.prod(start.shape) for name, start in draft.parameters.items()}
    trained, gradients = sum(sizes.values()), draft.gradients
    sketched = not is_thorough and trained > _EXACT_GRADIENTS
    if sketched:  # a vocabulary's table would take more memory than all the rest
        gradients = {
            p: g for p, g in gradients.items() if sizes[p] <= _EXACT_GRADIENTS
        } or gradients
        device = replace(device, reuses_memory=False)
    scaler = context.get(facts.SCALER)
    evaluator = GradientErrors(model, gradients, draft.scale, scaler, device, sketched)
    source = StepBatches(model, draft.loss, draft.objective, device.for_reference())
    most_batches = max((_MOST_GRADIENTS if is_thorough else _EXACT_GRADIENTS) // max(trained, 1), 1)
    # A norm or a loss over the batch has no gradient on one row.
    fewest = 1 if draft.objective and not draft.state else 2

    def record(batches: list[Feeds]) -> bool:
        """Whether any batch was cut short."""
        room, is_cut = _ACTIVATIONS, False
        for whole in batches[:most_batches]:
            batch = source.within(whole, _MOST_ACTIVATIONS if is_thorough else _ACTIVATIONS, fewest)
            is_cut |= batch is not whole
            size = source.activations(batch)
            if not is_thorough and size > _MOST_ACTIVATIONS:
                raise _Unmeasured("a batch this large is run backward only for a tolerance")
            if not is_thorough and evaluator.batches and size > room:
                break
            room -= size
            evaluator.add(source.labelled(batch))
        return is_cut

    failure = "fp32 gave no finite gradient other than zero"
    batches, lacks_labels = source.given(calibration.data)
    if batches:
        inputs = "rows of " * record(batches) + "your data" + " with random labels" * lacks_labels
        if evaluator.not_finite:
            context.warn(f"on {inputs}, the gradient is not finite even in fp32")
    else:
        inputs = "synthetic inputs"
        for attempt in source.made_up():
            try:
                record(attempt)
            except RunError as error:
                failure = str(error)
            if evaluator.batches:
                break
    if not evaluator.batches:
        raise _Unmeasured(f"on {inputs}, {failure}")
    count = len(evaluator.batches)
    return evaluator, GradientCheck(
        None, tolerance, device.method, None, 1, count, inputs, sketched
    )
