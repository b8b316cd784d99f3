"""Measuring what each rounding of a plan adds to the error, by the gradient of the fp32 model.

With random signs ``r`` on the outputs ``y``, and ``g`` the gradient of ``r . y`` by some tensor,
the mean of ``(g . d) ** 2`` is the squared norm by which a change ``d`` of that tensor moves the
outputs. So one backward pass prices every rounding at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampc.graph import ops
from ampc.graph.opset import obstacle
from ampc.graph.query import op_name, results
from ampc.graph.shapes.seen import sizes_seen
from ampc.graph.tensors import (
    Array,
)
from ampc.precision.plan import Plan
from ampc.precision.rules.base import is_light
from ampc.precision.shares import Estimate
from ampc.runtime.calibration import Baseline
from ampc.runtime.compare import OutputError
from ampc.runtime.meters import Meters
from ampc.runtime.runner import Runner
from ampc.support.errors import AmpcError, one_line

_FEWEST_PROJECTIONS, _MOST_PROJECTIONS = 2, 4
_DISAGREEMENT = 0.25  # the part of the error that two projections may lay at different doors
_MOST_HELD = 8 * 2**30


@dataclass
class Sensitivity:
    """A search's estimator. After a call that gave None, ``obstacle`` says why."""

    baseline: Baseline
    progress: Callable[[str], None]
    runs: int = 0
    obstacle: str | None = None

    def __call__(self, plan: Plan, errors: list[list[OutputError]]) -> Estimate | None:
        if self.obstacle is None:
            try:
                return self._estimate(plan, errors)
            except AmpcError as error:
                self.obstacle = str(error)
            except Exception as error:  # it only saves time, so no fault in it stops a conversion
                self.obstacle = f"the gradient failed ({type(error).__name__}: {one_line(error)})"
            self.progress(f"no gradient to search by: {self.obstacle}")
        return None

    def _estimate(self, plan: Plan, errors: list[list[OutputError]]) -> Estimate:
        baseline = self.baseline
        ranked = sorted(range(len(errors)), key=lambda index: -baseline.worst(errors[index]))
        least = baseline.worst(errors[ranked[0]]) / 2
        batches = [index for index in ranked if baseline.worst(errors[index]) >= least]
        _require_a_gradient(plan)
        meters = Meters(plan, set(baseline.weights(batches[0])))
        runner = Runner(
            meters.model, baseline.device.for_reference(), prepared=True, as_written=True
        )
        rng, draws = np.random.default_rng(0), list[Array]()
        for index in itertools.islice(itertools.cycle(batches), _MOST_PROJECTIONS):
            if len(draws) == _FEWEST_PROJECTIONS and _agree(*draws):
                break
            feeds, expected = baseline.batch(index)
            weights = self._weights(index, errors[index])
            signs = {
                seed: _signs(rng, expected[name]) * np.float32(weights[name])
                for name, seed in meters.seeds.items()
            }
            self.runs += 1
            self.progress(f"gradient {self.runs}: estimating each node's share of the error")
            draws.append(meters.readings(runner.run({**feeds, **signs})))
        variances = list(meters.variances(np.mean(draws, axis=0)))
        return Estimate(variances, is_to_scale=baseline.criterion.metric is None)

    def _weights(self, index: int, errors: list[OutputError]) -> dict[str, float]:
        """The worst output decides, so many that are well within their tolerance must not."""
        worst = self.baseline.worst(errors)
        nearness = {e.name: self.baseline.worst([e]) / worst for e in errors if worst}
        return {
            name: w * nearness.get(name, 1.0) for name, w in self.baseline.weights(index).items()
        }


def _signs(rng: np.random.Generator, like: Array) -> Array:
    signs = rng.integers(2, size=like.shape, dtype=np.int8) * 2 - 1
    return np.asarray(signs * np.isfinite(like), np.float32)


def _agree(first: Array, second: Array) -> bool:
    left, right = first[:, 0], second[:, 0]
    return bool(np.abs(left - right).sum() <= _DISAGREEMENT * (left + right).sum())


def _require_a_gradient(plan: Plan) -> None:
    site_graph = plan.site_graph
    model, graph = site_graph.model, site_graph.model.graph
    if why := obstacle(model, site_graph.target.opsets.complete):
        raise AmpcError(f"the model has no gradient, since {why}")
    nested = (site for site in site_graph.sites if site.node.graph is not graph)
    if any(plan.is_low(site) and not is_light(site) for site in nested):
        raise AmpcError("the gradient does not tell apart the products inside an If, Loop or Scan")
    sizes = sizes_seen(model)
    computed = (v for node in graph if op_name(node) not in ops.VIEWS for v in results(node))
    if (held := 4 * sum(map(sizes.elements, computed))) > _MOST_HELD:
        raise AmpcError(f"a gradient would hold {held / 2**30:.0f} GB; give smaller batches")
