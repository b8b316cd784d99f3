"""The cheapest sites to return to fp32, so that the estimated error fits a budget.

Error is given a price, which makes it one more cost in placement's minimum cut. The price is then
bisected, and what the best cut leaves of the budget is spent site by site.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ampc.graph.shapes.seen import sizes_seen
from ampc.precision.blame import Unit
from ampc.precision.costs import cost_terms, work
from ampc.precision.cut import Term, When, cheapest, fixed
from ampc.precision.fusions import fused_groups
from ampc.precision.plan import Decision, Groups, Plan
from ampc.precision.rules.base import is_light
from ampc.precision.shares import Estimate
from ampc.precision.sites import Site

_PRICES = (1e-6, 1e2)  # of the whole budget, over all that 16 bits can save
_BISECTIONS = 10
_CASTS_OF_A_PRODUCT = 3


class _Rounding(NamedTuple):
    """A ``Cause``, in the leaders of the groups that are decided together."""

    ends: frozenset[int]
    unless: int | None

    def is_made(self, low: set[int]) -> bool:
        return self.unless not in low and not low.isdisjoint(self.ends)

    def terms(self, candidates: set[int], cost: int) -> Iterator[Term]:
        if self.unless is None or self.unless not in candidates:
            yield Term(When.ANY_LOW, tuple(sorted(self.ends & candidates)), cost)
        else:  # the two add up to the same, plus a constant
            yield Term(When.ANY_LOW, (self.unless, *sorted(self.ends & candidates)), cost)
            yield Term(When.ANY_FP32, (self.unless,), cost)


class Budget:
    """Each of ``units`` stays as it is in ``plan``, or is decided as ``returned``."""

    def __init__(
        self, plan: Plan, units: Sequence[Unit], returned: Decision, estimate: Estimate, level: str
    ) -> None:
        self._plan, self._level = plan, level
        free = {site for unit in units for site in unit}
        as_one_op = filter(free.issuperset, fused_groups(plan.site_graph, pairs=False))
        groups = Groups(len(plan.decisions), [*units, *as_one_op])
        self._fused = list(fused_groups(plan.site_graph, pairs=True))
        self._leader = {site.index: groups.leader(site.index) for site in free}
        all_kept = plan.keeping(free, returned)
        self._floor = estimate.error(all_kept) ** 2
        self._variances: dict[_Rounding, float] = {}
        for cause, size in estimate.variances:
            ends = frozenset(self._leader[i] for i in cause.sites if i in self._leader)
            unless = None if cause.unless is None else self._leader.get(cause.unless)
            is_open = cause.applies(plan) or (unless is not None and unless not in ends)
            if size and ends and is_open and not cause.applies(all_kept):
                rounding = _Rounding(ends, unless)
                self._variances[rounding] = self._variances.get(rounding, 0.0) + size

    def kept_for(self, error: float) -> set[Site]:
        """The sites to return."""
        room = error**2 - self._floor
        too_dear = (
            r.ends for r, size in self._variances.items() if size > room and r.unless is None
        )
        candidates = set(self._leader.values()).difference(*too_dear)
        low = self._lowered(candidates, room) if room > 0 else set()
        sites = self._plan.site_graph.sites
        return {sites[index] for index, leader in self._leader.items() if leader not in low}

    def _lowered(self, candidates: set[int], room: float) -> set[int]:
        savings = list(self._savings(candidates))
        scale = sum(term.cost for term in savings) / room
        fitting, exceeding = set[int](), candidates
        cheap, dear = _PRICES
        for _ in range(_BISECTIONS):
            price = math.sqrt(cheap * dear)
            terms = list(savings)
            for rounding, size in self._variances.items():
                terms += rounding.terms(candidates, int(size * price * scale))
            low = {end for end, is_low in cheapest(terms).items() if is_low}
            if self._variance(self._variances, low) <= room:
                fitting, dear = low, price
            else:
                exceeding, cheap = low, price
        return self._filled(fitting, sorted(exceeding - fitting), room)

    def _variance(self, roundings: Iterable[_Rounding], low: set[int]) -> float:
        return sum(self._variances[rounding] for rounding in roundings if rounding.is_made(low))

    def _savings(self, candidates: set[int]) -> Iterator[Term]:
        """A product is worth its casts, as the op lists say, and a byte for each multiplication."""
        plan, site_graph = self._plan, self._plan.site_graph
        sizes, casts = (
            sizes_seen(site_graph.model),
            _CASTS_OF_A_PRODUCT * site_graph.target.costs.launch,
        )
        ends = [fixed(plan.is_low(site)) for site in site_graph.sites]
        for index, leader in sorted(self._leader.items()):
            ends[index] = leader if leader in candidates else fixed(False)
            if leader in candidates and not is_light(site := site_graph.sites[index]):
                yield Term(When.ANY_FP32, (leader,), casts + int(work(site.node, sizes)))
        for sites in self._fused:  # parting a product from its bias beats returning both
            members = tuple(ends[site.index] for site in sites)
            yield Term(When.MIXED, members, site_graph.target.costs.launch)
        yield from cost_terms(site_graph, self._level, ends)

    def _filled(self, low: set[int], more: Iterable[int], room: float) -> set[int]:
        """Many sites that are alike change sides at one price. Neighbours share their casts."""
        room -= self._variance(self._variances, low)
        touching: dict[int | None, list[_Rounding]] = {}
        for rounding in self._variances:
            for end in (*rounding.ends, rounding.unless):
                touching.setdefault(end, []).append(rounding)
        for leader in more:
            near = touching.get(leader, [])
            before = self._variance(near, low)
            low.add(leader)
            if (added := self._variance(near, low) - before) <= room:
                room -= added
            else:
                low.remove(leader)
        return low
