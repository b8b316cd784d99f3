from __future__ import annotations

from ampc.graph.query import element_type, name_of
from ampc.graph.tensors import LOW, LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.classify import classify
from ampc.precision.interface import cache_ends, fp32_caches, named_ends
from ampc.precision.op_lists import OpLists
from ampc.precision.sites import find_sites
from ampc.support.errors import AmpcError, listing
from ampc.support.options.model import options_of
from ampc.support.options.precision import Classify, Lists
from ampc.targets import find_target


@register(
    "classify", Classify, uses=(facts.RANGES,), provides=(facts.CLASSIFICATION,), analysis=True
)
def run(context: Context, options: Classify) -> bool:
    """Settle what kernels, the user's choices, safety rules and the op lists decide."""
    model, settings = context.model, context.settings
    if "ampc.step" in model.metadata_props:
        raise AmpcError(
            "this is a compiled step; compile its model again with the settings you want"
        )
    op_lists = OpLists(**{name: getattr(options, name) for name in options_of(Lists)})
    chosen = _low_io(context, options)
    site_graph = find_sites(model, LOW_TYPES[settings.dtype], find_target(settings.target), chosen)
    found = classify(site_graph, settings.level, op_lists, context.find(facts.RANGES), context.warn)
    context.put(facts.CLASSIFICATION, found)
    return False


def _low_io(context: Context, options: Classify) -> set[str]:
    graph, settings = context.model.graph, context.settings
    chosen = named_ends(graph, options.low_io, context.note)
    could_gain = settings.level != "O0" and not context.holds(facts.IMPORTED)
    if options.low_cache:
        dtype, ranges = LOW_TYPES[settings.dtype], context.find(facts.RANGES)
        chosen |= cache_ends(graph, chosen, dtype, ranges, context.warn)
    elif could_gain and (wide := fp32_caches(graph, chosen)):
        context.note(
            f"the cache ({listing((name_of(cache.past) for cache in wide), 2)}) goes in and "
            "out as fp32; --low-cache halves its size and spares its casts"
        )
    return chosen - {name_of(v) for v in graph.inputs if element_type(v) in LOW}
