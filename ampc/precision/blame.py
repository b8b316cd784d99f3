"""Finding what to return to fp32 by trials alone, logarithmically many in the size of the graph."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence

from ampc.precision.plan import Classification, Groups, Plan
from ampc.precision.rules.base import is_light
from ampc.precision.sites import Site

_TRIALS_PER_HALVING = 4
_FOR_PRODUCTS = 0.85  # of the error allowed, so that the nodes between them can be lowered too

Unit = list[Site]
"""Sites that can only change together."""

Trial = Callable[[set[Site], float], float]
"""The error with these sites in fp32. It may stop measuring once that is above the number."""


def suspects(found: Classification, plan: Plan, for_weights: bool = False) -> list[Unit]:
    """The 16-bit sites that may return to fp32: all but those that the user lowered.

    ``for_weights`` adds those of which only the weights are 16-bit.
    """
    groups = Groups(len(plan.decisions), found.ties)
    units: dict[int, Unit] = {}
    for site in plan.site_graph.sites:
        if plan.is_low(site) or (for_weights and plan.has_low_weights(site)):
            units.setdefault(groups.leader(site.index), []).append(site)
    return [
        unit
        for unit in units.values()
        if all(plan.decisions[site.index].cause != "user" for site in unit)
    ]


def blame(
    units: Sequence[Unit],
    error_keeping: Trial,
    floor: float,
    aim: float,
    is_affordable: Callable[[set[Site]], bool],
) -> set[Site]:
    """Sites whose return to fp32 leaves an error within ``aim``. Returning all leaves ``floor``.

    Starting from all in fp32, stretches of the graph are lowered while the error allows, and
    halved where it does not. Matrix products go first, since they gain most. Every state that is
    kept has passed, so running out of trials only leaves more in fp32. The search gives up, with no
    sites, as soon as the products that it has to keep are not affordable.
    """
    kept = {site for unit in units for site in unit}
    heavy = [unit for unit in units if not all(map(is_light, unit))]
    light = [unit for unit in units if all(map(is_light, unit))]
    heavy_aim = floor + _FOR_PRODUCTS * (aim - floor) if light else aim
    for members, allowed in ((heavy, heavy_aim), (light, aim)):
        if not members:
            continue
        trials = _TRIALS_PER_HALVING * math.ceil(math.log2(len(members))) + 2
        stretches = [(-len(members), 0, len(members))]  # the longest first
        while stretches and trials:
            _, start, end = heapq.heappop(stretches)
            without = kept.difference(*members[start:end])
            trials -= 1
            if error_keeping(without, allowed) <= allowed:
                kept = without
            elif end - start > 1:
                middle = (start + end) // 2
                heapq.heappush(stretches, (start - middle, start, middle))
                heapq.heappush(stretches, (middle - end, middle, end))
        if stretches:
            untried = [unit for _, start, end in sorted(stretches) for unit in members[start:end]]
            kept = _without_longest_prefix(kept, untried, error_keeping, allowed)
        if not is_affordable(kept):
            return set()
    return kept


def _without_longest_prefix(
    kept: set[Site], units: Sequence[Unit], error_keeping: Trial, allowed: float
) -> set[Site]:
    """Where all add a little error and few fit, halving never gets down to a stretch that does."""
    fits, fails = 0, len(units) + 1
    while fails - fits > 1:
        middle = (fits + fails) // 2
        if error_keeping(kept.difference(*units[:middle]), allowed) <= allowed:
            fits = middle
        else:
            fails = middle
    return kept.difference(*units[:fits])
