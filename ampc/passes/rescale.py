from __future__ import annotations

from ampc.graph.tensors import LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.plan_file import PlanFile
from ampc.rewrite.journal import journal_of
from ampc.rewrite.rescaling.rescale import repeat_rescaling, rescale
from ampc.rewrite.rule import RESCALE
from ampc.rewrite.simplify.weights import share_weights
from ampc.support.errors import AmpcError, listing
from ampc.support.options.rewriting import Rescale

_RANGES = (facts.RANGES,)


@register("rescale", Rescale, uses=_RANGES, provides=_RANGES, preserves=_RANGES)
def run(context: Context, options: Rescale) -> bool:
    """Fold a power of two into the weights of a stream that overflows and ends in a norm."""
    if context.holds(facts.IMPORTED) or context.holds(facts.LOWERING):
        raise AmpcError("the pass 'rescale' changes weights, so it is for an fp32 inference model")
    model, ranges = context.model, context.find(facts.RANGES)
    journal = journal_of(model, options.without_rewrites)
    if RESCALE in journal.without or (ranges is None and options.plan is None):
        return False
    shared = share_weights(model)  # or one copy of a tied weight is scaled, and both are stored
    if options.plan is not None:
        scaled = repeat_rescaling(model, PlanFile.read(options.plan).rescaled, journal)
    else:
        assert ranges is not None
        dtype = LOW_TYPES[context.settings.dtype]
        scaled = rescale(model, ranges.highest(), dtype, ranges.headroom, journal)
    if scaled and ranges is not None:
        context.put(facts.RANGES, ranges.rescaled(scaled))
    if scaled:
        factors = " or ".join(f"2^-{bits}" for bits in sorted(set(journal.shifts.values())))
        large = listing(journal.shifts, 2)
        context.note(f"rescaled by {factors}, exactly, what would overflow: {large}")
    return bool(shared or scaled)
