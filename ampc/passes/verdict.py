"""Saying whether a conversion was worth it, what decided that, and what would change it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import element_type, is_float_cast, name_of, nodes
from ampc.graph.shapes.seen import sizes_seen
from ampc.graph.tensors import FLOAT
from ampc.passes import facts
from ampc.passes.calibrate import baseline_of, judging_baseline
from ampc.passes.context import Context
from ampc.passes.measurement import Measurement
from ampc.precision.costs import low_share, run_cost, work
from ampc.precision.plan import SUMMATION, Plan
from ampc.runtime.compare import OutputError
from ampc.support.errors import listing
from ampc.support.options.precision import Measure

_LITTLE = 0.5  # of the work in 16 bits
_SENSITIVE = 0.25  # of the tolerance
_FEW_LAUNCHES = 8
_ASKED_FOR = ("user", "level")
_REMEDIES = {
    "overflow": "--dtype bfloat16 has fp32's range, and a smaller --headroom allows more",
    "underflow": "--dtype bfloat16 has fp32's range",
    "extreme": "--dtype bfloat16 has fp32's range",
    "length": "--dtype bfloat16 has fp32's range",
    "unrun": "--data that reaches those nodes lets them be lowered",
    "kernel": "another --dtype or --target may have the kernel",
    "host": "another --target may run it on the device",
    "placement": "--low {op} lowers it all the same",
    "unknown": "--low {op} lowers it",
}
_OVERRIDE = "--low {op} overrides that"


def review(context: Context) -> None:
    """Leave the estimated cost, and warn of a result that fails or is hardly worth having."""
    lowering = context.find(facts.LOWERING)
    if lowering is None or context.holds(facts.IMPORTED):
        return
    target = lowering.plan.site_graph.target
    check, share = context.find(facts.MEASUREMENT), low_share(context.model, target)
    is_little = share is not None and share < _LITTLE
    cause, why = _why_little(context, lowering.plan) if is_little else (None, "")
    if cause is not None and cause not in _ASKED_FOR:
        context.warn(f"only {share:.1%} of MatMul and Conv work is in 16 bits: {why}")
    fails = check is not None and not replace(check, validation=None).passed
    is_sensitive = False
    if fails or cause == "tolerance" or context.holds(facts.UNDONE):
        is_sensitive = _warn_if_sensitive(context)
    if check is not None and not check.passed and not is_sensitive:
        context.warn(_why_failed(context, lowering.plan) if fails else _NOT_GENERAL)
    is_asked_for = context.settings.level == "O0" or cause is not None
    if not target.fuses_widened_factors:  # the estimate takes each Cast for a kernel
        _weigh(context, is_explained=is_asked_for)
    if (fed := _fed_weights(context.model)) and context.settings.level != "O0":
        context.note(
            f"{len(fed)} weight{'s' * (len(fed) > 1)} listed among the inputs, such as {fed[0]!r}, "
            "can be fed, and so stay fp32 and are cast on every run; "
            "--fold-weights makes them constants"
        )


_NOT_GENERAL = (
    "the result holds on the inputs that it was tuned to, but not on the validation data; "
    "give --data more inputs like those"
)


def _why_little(context: Context, plan: Plan) -> tuple[str | None, str]:
    """The cause that keeps most work in fp32, and an account of it."""
    sizes = sizes_seen(context.model)
    kept = {
        site: work(site.node, sizes)
        for site in plan.site_graph.with_op(*ops.HEAVY)
        if not plan.is_low(site) and site.node.graph is not None
    }
    if not kept:
        return None, ""
    totals: Counter[str] = Counter()
    for site, amount in kept.items():
        totals[plan.decisions[site.index].cause] += int(amount)
    cause = totals.most_common(1)[0][0]
    site = max((s for s in kept if plan.decisions[s.index].cause == cause), key=kept.__getitem__)
    untuned = context.find(facts.UNTUNED)
    if cause in ("tolerance", SUMMATION) and untuned is not None and untuned.worst.error:
        search = context.find(facts.SEARCH)
        hurried = "; the search ran out of --max-trials" * bool(search and search.cut_short)
        return "tolerance", _account_of(untuned.worst) + hurried
    remedy = _REMEDIES.get(cause, _OVERRIDE).format(op=site.node.op_type)
    if site.obstacle and cause != "kernel":
        remedy = "no flag changes that"
    detail = plan.decisions[site.index].detail
    return (
        cause,
        f"most stays fp32 for {cause}, such as {name_of(site.node)!r} ({detail}); {remedy}",
    )


def _account_of(worst: OutputError) -> str:
    """What the search had to mend, and the flags that would have let it be."""
    name = worst.name
    near = "above" if not worst.passed else "too near"
    found = worst.problem or f"has an error of {worst.error:.2g}, {near} {worst.tolerance:g}"
    if worst.scale == "metric":
        return f"with more lowered, the metric {name} {found}; a larger --tolerance allows that"
    if worst.scale == "mismatch" and "shape" not in found:
        remedy = f"--tolerances {name}=SHARE lets a share of its values differ"
    elif worst.problem:
        remedy = "--metric FILE.py:NAME judges it in your own way"
    else:
        remedy = f"--tolerances {name}=ERROR or --metric FILE.py:NAME changes what counts as right"
    return (
        f"with more lowered, the output {name!r} {found}; {remedy}, "
        f"and --ignore-outputs {name} leaves it out"
    )


def _warn_if_sensitive(context: Context) -> bool:
    options = context.options.get("measure") or context.options.get("meet-tolerance", {})
    judging = {name: given for name, given in options.items() if name != "max_trials"}
    if (baseline := judging_baseline(context, Measure(**judging))) is None:
        return False
    from ampc.runtime.nudge import nudged

    context.progress("checking fp32 against itself")
    found = Measurement.of(baseline.errors(nudged(baseline.model)), baseline)
    worst = found.worst
    if worst.used < _SENSITIVE:
        return False
    effect = worst.problem or f"moves by {worst.error:.2g}, where {worst.tolerance:g} is allowed"
    remedy = "judge it by what matters in it, with --metric FILE.py:NAME"
    if worst.scale == "metric":
        remedy = "a --tolerance well above that lets more be lowered, and holds on other devices"
    context.warn(
        "the model is so sensitive that fp32 differs from itself: with the last bit of each "
        f"product changed, as another device would, {worst.name!r} {effect}; {remedy}"
    )
    return True


def _why_failed(context: Context, plan: Plan) -> str:
    if "meet-tolerance" not in context.options:
        return "nothing was returned to fp32, since the pass 'meet-tolerance' did not run"
    forced = {s.op for s in plan.site_graph.sites if plan.decisions[s.index][:2] == (True, "user")}
    if forced:
        return f"what --low names is never returned to fp32; try without {listing(sorted(forced))}"
    if plan.site_graph.low_io:
        if context.options.get("classify", {}).get("low_cache"):
            return "the cache stays 16-bit whatever the error; try without --low-cache"
        return "what --low-io names stays 16-bit whatever the error; try with fewer"
    if any(decision.low for decision in plan.decisions):
        return (
            "the search found no plan within the tolerance; a larger --tolerance accepts this one"
        )
    return "no node was lowered, so the error comes from a pass that changed the fp32 graph"


def _weigh(context: Context, is_explained: bool) -> None:
    model, baseline = context.model, baseline_of(context)
    sizes, launch = (
        sizes_seen(model),
        context.get(facts.LOWERING).plan.site_graph.target.costs.launch,
    )
    after, before = run_cost(model, sizes), run_cost(model, sizes, in_fp32=True)
    if baseline is not None:  # the runtime would fuse much of what ampc did, so that is no gain
        before = min(before, run_cost(baseline.model, sizes), key=lambda cost: cost.total(launch))
    if not before.launches:
        return
    ratio = after.total(launch) / before.total(launch)
    context.put(facts.COST, ratio)
    if ratio < 1 or is_explained:
        return
    casts = sum(node.op_type == "Cast" and is_float_cast(node) for node in nodes(model.graph))
    opening = f"the result is estimated to cost no less than its input ({ratio:.2f} of it)"
    has_no_gain = after.traffic >= before.traffic and before.traffic > launch
    if not has_no_gain and after.launches - before.launches <= _FEW_LAUNCHES:
        context.note(
            "it is estimated to cost no less than its input: "
            "it is too small, so kernel launches dominate"
        )
    elif _fed_weights(model):
        context.warn(f"{opening}: weights that are inputs are cast on each run; see --fold-weights")
    elif casts:
        context.warn(
            f"{opening}: its {casts} casts take what 16 bits save; --low-io spares those of "
            "inputs and outputs, and 'ampc explain' shows why the others are there"
        )
    else:
        context.warn(
            f"{opening}: nothing was lowered that would gain; --low OP lowers an op anyway"
        )


def _fed_weights(model: ir.Model) -> list[str]:
    return [
        name_of(value)
        for value in model.graph.inputs
        if element_type(value) == FLOAT and value.const_value is not None and value.uses()
        if value.const_value.size > 1
    ]
